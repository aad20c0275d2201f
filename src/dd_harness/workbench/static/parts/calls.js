// The tool calls and model calls that the harness made for a run.
import { at, get } from "../api.js";
import { duration, instant, money, number, words } from "../format.js";
import { link } from "../router.js";
import { html } from "../view.js";
import { Badge, Card, Outcome, Table } from "./basics.js";
import { Loaded, useLoad } from "./loading.js";
import { Value } from "./value.js";

const MAX_READ = 60;
const TIES = { tracestate: "tracestate", "only-run": "the agent's only run" };

const isTool = ({ name }) => name === "execute_tool" || name === "tool_refused";
const isModel = ({ name, attributes }) => name.endsWith("_refused") || "dd.model.target" in attributes;

function Callee({ span }) {
  const told = span.attributes;
  const [target, model] = [told["dd.model.target"], told["gen_ai.request.model"]];
  const id = told["dd.invocation_id"];
  return html`
    <span class="quiet">${isTool(span) ? "tool" : "model"}</span>${" "}
    ${id ? html`<a href=${link("runs", id)}>${told["gen_ai.tool.name"]}</a>` : target}
    ${span.name === "embeddings" && " (embeddings)"}
    ${model && model !== target && html` <span class="quiet">${" "}${model}</span>`}
  `;
}

function Fate({ told, run }) {
  if (told["error.type"]) return html`<${Badge} word=${words(told["error.type"])} tone="bad" />`;
  if (told["dd.model.refused"]) return html`<${Badge} word="declined" tone="warn" />`;
  if (told["dd.outcome"] !== "referred") return html`<${Badge} word="succeeded" />`;
  const status = run?.envelope?.outcome.status;
  return html`
    <${Outcome} state=${run?.state ?? "referred"} status=${status} answer=${run?.answer} />
    ${" "}<a href=${link("reviews", told["dd.invocation_id"])}>review</a>
  `;
}

const ofModel = (show) => (span) => "dd.model.target" in span.attributes && show(span.attributes);
const tokens = (way) =>
  ofModel((told) => {
    const counted = told[`gen_ai.usage.${way}_tokens`];
    return counted == null ? "unknown" : number(counted);
  });
const amount = (told, prefix) =>
  told[`${prefix}.amount`] && money({ [told[`${prefix}.currency`]]: told[`${prefix}.amount`] });

function cost(told) {
  const ceiling = amount(told, "dd.at_most.cost");
  return ceiling ? `at most ${ceiling}` : (amount(told, "dd.cost") ?? "unknown");
}

export function Calls({ run }) {
  const spans = run.spans.filter((s) => s.origin === "witnessed" && (isTool(s) || isModel(s)));
  const ids = [...new Set(spans.map((span) => span.attributes["dd.invocation_id"]))].filter(Boolean);
  const runs = useLoad(run.invocation_id + run.updated, async (signal) => {
    const read = ids.slice(0, MAX_READ).map((id) => get(at`runs/${id}`, {}, signal));
    return new Map((await Promise.all(read)).map((one) => [one.invocation_id, one]));
  }, { once: !run.envelope?.awaits });
  if (!spans.length) return null;
  const models = !spans.every(isTool);
  return html`
    <${Card} title="Tool calls and model calls" aside="The harness made them for the agent.">
      <${Loaded} from=${runs}>
        ${(read) => {
          const runOf = (span) => read.get(span.attributes["dd.invocation_id"]);
          return html`
            <${Table}
              label="Tool calls and model calls"
              rows=${spans}
              columns=${{
                Call: (span) => html`<${Callee} span=${span} />`,
                Arguments:
                  ids.length > 0 &&
                  ((span) => runOf(span)?.request && html`<${Value} of=${runOf(span).request.input} />`),
                Outcome: (span) => html`<${Fate} told=${span.attributes} run=${runOf(span)} />`,
                "Tied by": (span) => TIES[span.attributes["dd.tied_by"]] ?? "the run's grant",
                "#Tokens in": models && tokens("input"),
                "#Tokens out": models && tokens("output"),
                "#Cost": models && ofModel(cost),
                "#Time": (span) => duration(instant(span.end) - instant(span.start)),
              }}
            />
          `;
        }}
      <//>
    <//>
  `;
}
