// How a run went: its seven steps, and its spans on a time line with those of its children.
import { at, get } from "../api.js";
import { count, duration, instant, words } from "../format.js";
import { link } from "../router.js";
import { html } from "../view.js";
import { slugOf } from "./answer.js";
import { Empty } from "./basics.js";
import { Loaded, useLoad } from "./loading.js";

const MAX_CHILDREN = 60;
const MAX_ROWS = 500;
const STEPS = ["Admit", "Check input", "Call", "Lint", "Check sources", "Validate", "Record"];
const SIGNS = { good: "✓", bad: "✕", warn: "…", plain: "–" };
const NOT_REACHED = ["plain", "not reached"];

/** A tone and a few words for each step, from what the record shows. */
function stepsOf({ envelope, spans, state, request }) {
  const slug = slugOf(envelope);
  const held = envelope.reviews?.some((review) => review.stage === "result");
  const took = (name) =>
    held || spans.some((span) => span.origin === "harness" && span.name === name);
  const stop = slug ? ["bad", words(slug)] : state === "waiting" && ["warn", "waits for a steward"];
  const after = (...steps) => [
    ...steps,
    ...Array(6 - steps.length).fill(NOT_REACHED),
    ["good", "in the ledger"],
  ];
  const [admitted, accepted] = [
    ["good", "permitted"],
    ["good", "accepted"],
  ];
  if (!took("call")) {
    if (slug === "agent-unavailable") return after(admitted, NOT_REACHED, stop);
    if (["input-not-accepted", "privacy-refused"].includes(slug)) return after(admitted, stop);
    if (slug?.startsWith("run-")) return after(...Array(2).fill(["plain", "not kept"]), stop);
    return after(stop || admitted);
  }
  const { grounding, sources } = envelope.checks;
  const stepFailed = slug && envelope.workflow?.steps.some((step) => step.status === "failed");
  const noAnswer = (envelope.awaits && !envelope.outcome.final) || stepFailed || /^(agent|run|input)-/.test(slug ?? "");
  if (noAnswer && !grounding.length && !sources.length) return after(admitted, accepted, stop);
  // An answer that was held for a steward has passed, but its checks are told only with it.
  const untold = (state === "waiting" || (held && slug)) && ["good", "no finding"];
  const judged = (ofSources, otherwise) => {
    const found = grounding.filter(({ rule }) => /^[ST]/.test(rule) === ofSources);
    if (!found.length) return otherwise;
    const error = found.find((one) => one.severity === "error");
    const more = found.length > 1 ? `, and ${found.length - 1} more` : "";
    return [error ? "bad" : "warn", (error ?? found[0]).cause + more];
  };
  const verified = sources.filter((check) => check.status === "verified").length;
  // By the findings, since an envelope from an older release says `verified` beside them.
  const unlike = sources.length && grounding.some(({ rule }) => rule === "E1" || rule === "Q1");
  const compared = unlike ? ["bad", "not as pinned"] : verified && ["good", `${count(verified, "record")} verified`];
  const kind = request?.tool_of ? "a tool" : "a plain agent";
  const unsupported = envelope.checks.claims_check?.counts?.unsupported;
  const released = unsupported ? ["warn", `released, ${unsupported} unsupported`] : ["good", "released"];
  return after(
    admitted,
    accepted,
    ["good", "answered"],
    judged(false, envelope.grounding_mode ? ["good", "no finding"] : ["plain", kind]),
    judged(true, compared || untold || ["plain", "none compared"]),
    slug === "grounding-violation" ? ["plain", "nothing released"] : stop || released,
  );
}

export const Steps = ({ run }) => html`
  <ol class="steps" aria-label="The seven steps">
    ${stepsOf(run).map(
      ([tone, said], position) => html`
        <li class=${tone}>
          <span class="sign" aria-hidden="true">${SIGNS[tone]}</span>
          <strong>${STEPS[position]}</strong>${" "}
          <span class="quiet">${said}</span>
        </li>
      `,
    )}
  </ol>
`;

/** The rows of a run and of the runs below it. `budget.left` bounds how many are read. */
async function rowsOf(run, depth, budget, signal) {
  const { children: ended = [], awaits = [] } = run.envelope ?? {};
  const ids = [...new Set([...ended, ...awaits])];
  const read = ids.slice(0, budget.left);
  budget.left -= read.length;
  budget.unread += ids.length - read.length;
  const children = await Promise.all(
    read.map(async (id) =>
      rowsOf(await get(at`runs/${id}`, {}, signal), depth + 2, budget, signal),
    ),
  );
  const spans = run.spans
    .map(({ name, origin, start, end, attributes = {} }) => ({
      name,
      origin,
      about: attributes.source_id ?? attributes["gen_ai.request.model"] ?? attributes["gen_ai.tool.name"],
      start: instant(start),
      end: instant(end),
      depth: depth + (origin === "harness" ? 1 : 2),
    }))
    .filter((span) => span.end >= span.start);
  const own = spans.filter((span) => span.origin === "harness");
  const whole = {
    name: run.agent_id,
    origin: "run",
    href: depth > 0 && link("runs", run.invocation_id),
    start: Math.min(...own.map((span) => span.start), own.length ? Infinity : instant(run.started)),
    end: Math.max(...own.map((span) => span.end), instant(run.updated)),
    depth,
  };
  const groups = [...spans.map((span) => [span]), ...children];
  // Whatever an agent's clock says, its spans stand under the call.
  const call = own.find((span) => span.name === "call") ?? whole;
  // So do the children that a workflow ran before it waited, though its spans begin after the wait.
  for (const [child] of children) if (child.end < whole.start) child.about = "before the wait";
  const order = ([row]) =>
    ["claimed", "run"].includes(row.origin)
      ? Math.min(Math.max(row.start, call.start), call.end)
      : row.start;
  return [whole, ...groups.sort((a, b) => order(a) - order(b)).flat()];
}

export function Waterfall({ run }) {
  const trace = useLoad(run.invocation_id + run.updated, async (signal) => {
    const budget = { left: MAX_CHILDREN, unread: 0 };
    return { rows: await rowsOf(run, 0, budget, signal), unread: budget.unread };
  }, { once: !run.envelope?.awaits });
  return html`
    <${Loaded} from=${trace}>
      ${({ rows, unread }) => {
        if (rows.length < 2)
          return html`<${Empty}>No step was timed.<//>`;
        // The run sets the scale: an agent's own spans may come from a clock that is wrong.
        const { start, end } = rows[0];
        const place = (time) =>
          Math.min(100, Math.max(0, ((time - start) / (end - start || 1)) * 100));
        const hidden = Math.max(0, rows.length - MAX_ROWS);
        return html`
          <ol class="waterfall">
            ${rows.slice(0, MAX_ROWS).map((row) => {
              const bar = {
                left: `${place(row.start)}%`,
                width: `${place(row.end) - place(row.start)}%`,
              };
              return html`
                <li>
                  <span class="name" style=${{ paddingLeft: `${row.depth * 0.9}rem` }}>
                    ${
                      row.href
                        ? html`<a href=${row.href}>${row.name}</a>`
                        : row.name
                    }
                    <span class="quiet">
                      ${" "}${String(row.about ?? "")} ${/claimed|witnessed/.test(row.origin) && `· ${row.origin}`}
                    </span>
                  </span>
                  <span class="track"><span class="bar by-${row.origin}" style=${bar}></span></span>
                  <span class="number quiet">${duration(row.end - row.start)}</span>
                </li>
              `;
            })}
          </ol>
          ${
            unread + hidden > 0 &&
            html`
              <p class="quiet small">
                Not
                drawn: ${count(unread, "child run")} and ${count(hidden, "span")}.
              </p>
            `
          }
        `;
      }}
    <//>
  `;
}
