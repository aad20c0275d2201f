import { get, save } from "../api.js";
import { cost, count, duration, moment, number, tokens } from "../format.js";
import { Badge, Card, Empty, Facts, Figure, More, Page, Table, Tabs, When } from "../parts/basics.js";
import { Action } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { howMany } from "../parts/waiting.js";
import { link } from "../router.js";
import { html } from "../view.js";
import { STATUSES } from "../vocabulary.js";

const PERIODS = { day: "24 hours", week: "7 days", month: "30 days" };
const OUTCOMES = [...STATUSES, "working"];

const sum = (values) => values.reduce((a, b) => a + b, 0);
const total = (bucket) => sum(Object.values(bucket.counts));
const filter = (outcome) => (outcome === "working" ? { state: outcome } : { status: outcome });

/** Every bucket of the period. The server sends only those that hold a run. */
function everyBucket({ buckets, bucket_s, bucket_count }) {
  const width = bucket_s * 1000;
  const filled = new Map(buckets.map(({ start, counts }) => [Date.parse(start), counts]));
  const last = Math.max(Math.floor(Date.now() / width) * width, ...filled.keys());
  return Array.from({ length: bucket_count }, (_, position) => {
    const start = last - (bucket_count - 1 - position) * width;
    const [since, until] = [start, start + width].map((time) => new Date(time).toISOString());
    return { since, until, counts: filled.get(start) ?? {} };
  });
}

function Chart({ buckets }) {
  const most = Math.max(...buckets.map(total));
  if (!most)
    return html`
      <${Empty}>
        No run began in this period.${" "}
        <a href=${link("try")}>Try an agent</a>
      <//>
    `;
  const totals = OUTCOMES.map((name) => [
    name,
    sum(buckets.map(({ counts }) => counts[name] ?? 0)),
  ]);
  const present = totals.filter(([, runs]) => runs);
  const columns = present.map(([name]) => [`#${name}`, ({ counts }) => number(counts[name] ?? 0)]);
  return html`
    <div class="row legend">
      ${present.map(
        ([name, runs]) => html`
          <a href=${link("runs", null, { ...filter(name), since: buckets[0].since })}>
            <i class="is-${name}"></i>
            ${name}${" "}
            <strong>${number(runs)}</strong>
          </a>
        `,
      )}
    </div>
    <div aria-hidden="true">
      <span class="quiet small">${count(most, "run")}</span>
      <div class="chart">
        ${buckets.map(
          ({ since, until, counts }) => html`
            <a
              tabindex="-1"
              href=${link("runs", null, { since, until })}
              title="${moment(since)}: ${count(total({ counts }), "run")}"
            >
              ${OUTCOMES.map(
                (name) =>
                  counts[name] &&
                  html`
                    <i
                      class="is-${name}"
                      style=${{ height: `${(counts[name] / most) * 100}%` }}
                    ></i>
                  `,
              )}
            </a>
          `,
        )}
      </div>
      <div class="axis quiet small">
        <span>${moment(buckets[0].since)}</span>
        <span>now</span>
      </div>
    </div>
    <${More} title="As a table">
      <${Table}
        label="Runs over time"
        rows=${buckets.filter(total)}
        columns=${{
          From: ({ since, until }) => html`
            <a href=${link("runs", null, { since, until })}><${When} at=${since} /></a>
          `,
          ...Object.fromEntries(columns),
        }}
      />
    <//>
  `;
}

function Health({ sampled }) {
  const catalogue = useGet("api/harnesses");
  const figure =
    (name, show = number) =>
    (agent) =>
      Object.hasOwn(sampled, agent.name) ? show(sampled[agent.name][name]) : "–";
  return html`
    <${Loaded} from=${catalogue}>
      ${({ items }) => {
        const agents = items.filter((item) => item.kind !== "gate");
        if (!agents.length)
          return html`<${Empty}>The profile permits no agent yet.<//>`;
        return html`
          <${Table}
            label="Agents"
            rows=${agents}
            columns=${{
              Agent: ({ name }) => html`<a href=${link("runs", null, { agent: name })}>${name}</a>`,
              Card: ({ available }) => html`<${Badge} word=${available ? "available" : "down"} />`,
              "#Runs": figure("runs"),
              "#Faults": figure("faults"),
              "#Withheld": figure("withheld"),
              "#Median": figure("median_ms", duration),
              "#p95": figure("p95_ms", duration),
            }}
          />
        `;
      }}
    <//>
  `;
}

export default function Overview({ query, me, waiting }) {
  const period = Object.hasOwn(PERIODS, query.period) ? query.period : "day";
  const figures = useGet("overview", { period });
  const tabs = Object.entries(PERIODS).map(([id, name]) => ({
    id,
    name,
    href: link("overview", null, { period: id }),
  }));
  const keepCheckpoint = async () => save("checkpoint.jws", (await get("checkpoint")).checkpoint);
  return html`
    <${Page}
      title="Overview"
      about=${me.oversees ? "Every run that you oversee." : "Your own runs."}
      actions=${html`<${Tabs} label="Period" current=${period} tabs=${tabs} />`}
    >
      <${Loaded} from=${figures}>
        ${(data) => {
          const [buckets, { sample }] = [everyBucket(data), data];
          const runs = sum(buckets.map(total));
          const among =
            runs > sample.runs ? `in the newest ${number(sample.runs)} runs` : "in this period";
          return html`
            <div class="figures">
              <${Figure}
                name="Runs"
                value=${number(runs)}
                href=${link("runs", null, { since: buckets[0].since })}
              >
                ${number(data.total.refused)} refused,${" "}
                <a href=${link("runs", null, { withheld: true, since: buckets[0].since })}>
                  ${number(data.total.withheld)} withheld
                </a>
              <//>
              <${Figure} name="Waiting for a person" value=${waiting ? howMany(waiting) : "–"}>
                ${waiting?.map(
                  ({ noun, some, more, href }, position) =>
                    html`${position > 0 && ", "}<a href=${href}>${more && "over "}${count(some, noun)}</a>`,
                )}
              <//>
              <${Figure} name="Median latency" value=${duration(sample.median_ms)}>
                p95 ${duration(sample.p95_ms)} ${among}
              <//>
              <${Figure} name="Model cost" value=${cost(data.total)} href=${link("report")}>
                Tokens: ${tokens(data.total)}
              <//>
            </div>
            <${Card} title="Runs by outcome"><${Chart} buckets=${buckets} /><//>
            <div class="mostly">
              <${Card} title="Agents" aside="Faults and times ${among}"><${Health} sampled=${data.agents} /><//>
              <${Card} title="Ledger">
                <${Facts}
                  of=${{
                    State: html`
                      <${Badge}
                        word=${data.ledger_writable ? "takes entries" : "cannot be written"}
                        tone=${data.ledger_writable ? "good" : "bad"}
                      />
                    `,
                    Id: html`<code>${data.ledger_id}</code>`,
                  }}
                />
                <p class="quiet">
                  A checkpoint that you keep elsewhere shows any later change to what is recorded.
                </p>
                <div class="row"><${Action} act=${keepCheckpoint}>Download a checkpoint<//></div>
              <//>
            </div>
          `;
        }}
      <//>
    <//>
  `;
}
