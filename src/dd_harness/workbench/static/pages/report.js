import { download } from "../api.js";
import { cost, count, number, tokens, words } from "../format.js";
import { Card, Empty, Figure, Page, Table, Tabs } from "../parts/basics.js";
import { Field, Form } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { go, link, withQuery } from "../router.js";
import { html } from "../view.js";

const CHARTED = 12;
const DAY_MS = 86_400_000;
const BUTTONS = { show: "Show", csv: "Download CSV", html: "Download as a page", json: "Download JSON" };

const day = (time) => (isNaN(time) ? "" : new Date(time).toISOString().slice(0, 10));

function periods(now = new Date()) {
  const first = (month) => day(Date.UTC(now.getUTCFullYear(), month));
  const month = now.getUTCMonth();
  return {
    "This month": { since: first(month) },
    "Last month": { since: first(month - 1), until: first(month) },
    "This year": { since: first(0) },
    "All time": { since: "1970-01-01" },
  };
}

const agentOf = (row) => row.agent_id ?? "(no agent)";

function nameOf({ principal_id: id, name, app, pseudonym }) {
  if (id == null) return pseudonym ? `(pseudonym ${pseudonym.slice(0, 12)})` : "(not known)";
  return app ? `${name} through ${app}` : name;
}

const listed = (counts) =>
  Object.entries(counts)
    .map(([name, some]) => `${name} ${number(some)}`)
    .join(", ");

/** `of` lists names with their counts, the largest first. */
function Bars({ title, of, tone, empty }) {
  const some = of.filter(([, value]) => value);
  return html`
    <${Card} title=${title} aside=${some.length > CHARTED && `the first ${CHARTED} of ${some.length}`}>
      ${
        some.length
          ? html`
              <ol class="bars">
                ${some.slice(0, CHARTED).map(
                  ([name, value]) => html`
                    <li>
                      <bdi>${name}</bdi>
                      <span><i class="is-${tone}" style=${{ width: `${(value / some[0][1]) * 100}%` }}></i></span>
                      <span class="number">${number(value)}</span>
                    </li>
                  `,
                )}
              </ol>
            `
          : html`<${Empty}>${empty}<//>`
      }
    <//>
  `;
}

const TOTALS = {
  "#Runs": (row) => number(row.runs),
  "#Refused": (row) => number(row.refused),
  "#Withheld": (row) => number(row.withheld),
  "#Approved": (row) => number(row.approved),
  "#Tokens": tokens,
  "#Cost": cost,
};

const Listing = ({ title, rows, columns }) =>
  rows.length > 0 &&
  html`<${Card} title=${title}><${Table} label=${title} rows=${rows} columns=${columns} /><//>`;

function Content({ report, period }) {
  const { total, by_agent: agents, by_principal: people } = report;
  const runs = (filter) => link("runs", null, { ...filter, ...period });
  const reasons = (counts) => Object.entries(counts).map(([slug, some]) => [words(slug), some]);
  const person = (row) => html`<bdi title=${row.principal_id}>${nameOf(row)}</bdi>`;
  const none = "No run began in this period.";
  return html`
    <div class="figures">
      <${Figure} name="Runs" value=${number(total.runs)} href=${runs()}>with tool calls and steps<//>
      <${Figure} name="Refused" value=${number(total.refused)}>with or without a run<//>
      <${Figure} name="Withheld" value=${number(total.withheld)} href=${runs({ withheld: true })}>
        answers that no caller got
      <//>
      <${Figure} name="Approved" value=${number(total.approved)}>by a steward or the assessor<//>
      <${Figure} name="Model cost" value=${cost(total)}>${count(total.unmetered_runs, "unmetered run")}<//>
    </div>
    <div class="halves">
      <${Bars} title="Runs by agent" tone="working" empty=${none} of=${agents.map((row) => [agentOf(row), row.runs])} />
      <${Bars} title="Runs by person" tone="working" empty=${none} of=${people.map((row) => [nameOf(row), row.runs])} />
      <${Bars} title="Why calls were refused" tone="failed" empty="None was." of=${reasons(report.refused_for)} />
      <${Bars} title="Why answers were withheld" tone="referred" empty="None was." of=${reasons(report.withheld_for)} />
    </div>
    <${Listing}
      title="By agent"
      rows=${agents}
      columns=${{
        Agent: (row) => (row.runs ? html`<a href=${runs({ agent: row.agent_id })}>${agentOf(row)}</a>` : agentOf(row)),
        ...TOTALS,
      }}
    />
    <${Listing}
      title="By person"
      rows=${people}
      columns=${{
        Person: (row) =>
          row.principal_id
            ? html`<a href=${runs({ principal: row.principal_id, app: row.app })}>${person(row)}</a>`
            : person(row),
        ...TOTALS,
        Agents: (row) => html`<span class="text">${listed(row.agents)}</span>`,
      }}
    />
    <${Listing}
      title="Approvals"
      rows=${report.by_approver}
      columns=${{ Approver: person, Approved: (row) => listed(row.agents) }}
    />
  `;
}

export default function Report({ query: { since, until }, me }) {
  const usual = periods();
  const period = since || until ? { since, until } : usual["This month"];
  const report = useGet("report", period);
  const address = (one) => link("report", null, one);
  const tabs = Object.entries(usual).map(([name, one]) => ({ id: address(one), name, href: address(one) }));
  // People name the last day that they want, and the route the first that they do not.
  async function choose({ first, last }, format) {
    const typed = { since: first || usual["All time"].since, until: day(Date.parse(last) + DAY_MS) };
    go(address(typed));
    if (format !== "show") await download(`report.${format}`, withQuery("report", { ...typed, format }));
  }
  return html`
    <${Page}
      title="Report"
      about="${me.oversees ? "Every run that you oversee" : "Your own runs"}, by the day in UTC on which each began."
      actions=${html`<${Tabs} label="Period" current=${address(period)} tabs=${tabs} />`}
    >
      <${Card}>
        <${Form} inline shows=${address(period)} act=${choose} buttons=${BUTTONS}>
          <${Field} label="First day" name="first" type="date" value=${day(Date.parse(period.since))} />
          <${Field} label="Last day" name="last" type="date" value=${day(Date.parse(period.until) - 1)} />
        <//>
      <//>
      <${Loaded} from=${report}>${(data) => html`<${Content} report=${data} period=${period} />`}<//>
    <//>
  `;
}
