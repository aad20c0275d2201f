import { download } from "../api.js";
import { Card, Page } from "../parts/basics.js";
import { Action, Field, Form } from "../parts/forms.js";
import { Paged, useGet } from "../parts/loading.js";
import { RunTable } from "../parts/run-table.js";
import { go, link } from "../router.js";
import { html } from "../view.js";
import { STATES, STATUSES } from "../vocabulary.js";

const FILTERS = [
  "agent",
  "status",
  "state",
  "principal",
  "app",
  "source",
  "conversation",
  "since",
  "until",
];
const RUN_ID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

const anyOf = (values) => ({
  "": "any",
  ...Object.fromEntries(values.map((value) => [value, value])),
});

// The address holds UTC, so that a link means the same to everyone. The fields show local time.
const inUtc = (local) => local && new Date(local).toISOString();

function inLocalTime(stamp) {
  const time = new Date(stamp);
  return isNaN(time)
    ? ""
    : new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

export default function Runs({ query, me }) {
  const filters = Object.fromEntries(
    FILTERS.filter((name) => query[name]).map((name) => [name, query[name]]),
  );
  const filtered = Object.keys(filters).length > 0;
  const agents = useGet("api/harnesses").data?.items.filter((item) => item.kind !== "gate") ?? [];
  function apply({ since, until, source, ...chosen }) {
    if (RUN_ID.test(source.trim())) return go(link("runs", source.trim().toLowerCase()));
    go(
      link("runs", null, {
        ...filters,
        ...chosen,
        source: source.trim(),
        since: inUtc(since),
        until: inUtc(until),
      }),
    );
  }
  const actions = html`
    ${
      filtered &&
      html`<a class="button" href=${link("runs")}>Clear the filter</a>`
    }
    <${Action}
      busy="Exporting…"
      act=${() => download("runs.csv", "exports", { ...filters, format: "csv" })}
    >
      Export as CSV
    <//>
  `;
  return html`
    <${Page}
      title="Runs"
      about="Newest first. The address keeps the filter, so you can pass it on."
      actions=${actions}
    >
      <${Card}>
        <${Form}
          inline
          shows=${JSON.stringify(filters)}
          act=${apply}
          buttons=${{ filter: "Filter" }}
        >
          <${Field} label="Agent" name="agent" value=${query.agent} list="agents" />
          <datalist id="agents">
            ${agents.map(
              ({ name }) => html`<option value=${name} />`,
            )}
          </datalist>
          <${Field}
            label="Outcome"
            name="status"
            value=${query.status}
            options=${anyOf(STATUSES)}
          />
          <${Field} label="State" name="state" value=${query.state} options=${anyOf(STATES)} />
          ${
            me.oversees &&
            html`<${Field} label="Principal's id" name="principal" value=${query.principal} />`
          }
          <${Field} label="Cited or run id" name="source" value=${query.source} />
          <${Field}
            wide
            label="Since"
            name="since"
            type="datetime-local"
            value=${inLocalTime(query.since)}
          />
          <${Field}
            wide
            label="Until"
            name="until"
            type="datetime-local"
            value=${inLocalTime(query.until)}
          />
        <//>
        <${Paged}
          path="runs"
          query=${filters}
          empty=${
            filtered
              ? "No run matches. Widen the filter, or clear it."
              : html`
                  There are no runs yet.${" "}
                  <a href=${link("try")}>Try an agent</a>
                `
          }
        >
          ${(runs) => html`<${RunTable} runs=${runs} query=${query} />`}
        <//>
      <//>
    <//>
  `;
}
