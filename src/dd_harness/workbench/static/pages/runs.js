import { download } from "../api.js";
import { Card, Page } from "../parts/basics.js";
import { Field, Form } from "../parts/forms.js";
import { Paged, useGet } from "../parts/loading.js";
import { RunTable } from "../parts/run-table.js";
import { go, link } from "../router.js";
import { html } from "../view.js";
import { STATES, STATUSES } from "../vocabulary.js";

const FILTERS = [
  "run",
  "agent",
  "withheld",
  "status",
  "state",
  "principal",
  "app",
  "source",
  "conversation",
  "since",
  "until",
];
const BUTTONS = { filter: "Filter", export: "Export as CSV" };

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
  async function apply({ since, until, content, ...chosen }, button) {
    const typed = Object.entries({ ...chosen, since: inUtc(since), until: inUtc(until) })
      .map(([name, value]) => [name, value.trim()])
      .filter(([, value]) => value);
    const wanted = { ...Object.fromEntries(typed), withheld: chosen.withheld && true };
    go(link("runs", null, wanted));
    if (button !== "export") return;
    await download("runs.csv", "exports", { ...wanted, content: Boolean(content), format: "csv" });
  }
  // A filter that only a link sets gets its field too, so that none is on unseen.
  const field = (label, name, offered) =>
    (offered || query[name]) && html`<${Field} key=${name} label=${label} name=${name} value=${query[name]} />`;
  const actions = filtered && html`<a class="button" href=${link("runs")}>Clear the filter</a>`;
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
          buttons=${BUTTONS}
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
          ${field("Person", "principal", me.oversees)} ${field("App", "app")}
          ${field("Run", "run", true)} ${field("Cited record", "source", true)}
          ${field("Conversation", "conversation")}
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
          <${Field} label="Withheld only" name="withheld" type="checkbox" value=${query.withheld === "true"} />
          <${Field} label="Export with content" name="content" type="checkbox" />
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
