import { at, post } from "../api.js";
import { count, percent, short } from "../format.js";
import {
  Badge,
  Card,
  Empty,
  List,
  More,
  Notice,
  Page,
  Table,
  Tabs,
  When,
  Who,
} from "../parts/basics.js";
import { Field, Form } from "../parts/forms.js";
import { Loaded, Paged, useGet } from "../parts/loading.js";
import { Scores, Verdict } from "../parts/scores.js";
import { go, here, link } from "../router.js";
import { html } from "../view.js";

const CASES_AT_ONCE = 100;

const failed = (result) => ["FAILED", "ERROR"].includes(result?.verdict);
const KINDS = {
  failed: (one) => failed(one.candidate),
  regressed: (one) => one.baseline?.verdict === "PASSED" && failed(one.candidate),
  mended: (one) => failed(one.baseline) && one.candidate.verdict === "PASSED",
  all: () => true,
};

const Result = ({ of }) =>
  of &&
  html`
    <${Badge} word=${of.verdict} />
    ${of.misses.map(
      ({ field, expected, found }) => html`
        <p class="text small">${field}: expected ${expected}, found ${found}</p>
      `,
    )}
    ${
      of.admission &&
      html`
        <p class="text small">
          Ended at admission: ${of.admission.decision}${of.admission.unperformed && `, and not performed: ${of.admission.unperformed}`}
        </p>
      `
    }
  `;

function Cases({ report: { cases, baseline }, query }) {
  if (!cases)
    return html`
      <${Empty}>The cases are not shown: the dataset is blind, or the evaluation has not ended.<//>
    `;
  const kinds = baseline ? Object.keys(KINDS) : ["failed", "all"];
  const [kind, from] = [
    kinds.includes(query.cases) ? query.cases : "failed",
    Math.max(0, +query.from || 0),
  ];
  const chosen = cases.filter(KINDS[kind]);
  const tabs = kinds.map((id) => ({
    id,
    name: `${id} (${cases.filter(KINDS[id]).length})`,
    href: here({ cases: id, from: null }),
  }));
  return html`
    <${Tabs} label="Cases" current=${kind} tabs=${tabs} />
    ${
      chosen.length
        ? html`
            <${Table}
              label="Cases"
              rows=${chosen.slice(from, from + CASES_AT_ONCE)}
              columns=${{
                Case: (one) => html`
                  ${one.id}${" "}
                  <p class="quiet small">${one.scenario}</p>
                `,
                Input: (one) => html`<code class="text">${one.input}</code>`,
                Candidate: (one) => html`<${Result} of=${one.candidate} />`,
                Baseline:
                  baseline &&
                  ((one) => html`<${Result} of=${one.baseline} />`),
              }}
            />
          `
        : html`<${Empty}>No case ${kind}.<//>`
    }
    ${
      from + CASES_AT_ONCE < chosen.length &&
      html`
        <div class="pager">
          <a class="button" href=${here({ from: from + CASES_AT_ONCE })}>Next cases</a>
        </div>
      `
    }
  `;
}

function Evaluation({ id, query }) {
  const loaded = useGet(at`evaluations/${id}`);
  const report = loaded.data;
  const about =
    report &&
    html`
      <${Verdict} report=${report} />
      ${" "}${report.dataset.name}, ${count(report.dataset.cases, "case")} ·${" "}
      <${Who} is=${report.by} />
      ${" "}·${" "}
      <${When} at=${report.started} />
    `;
  return html`
    <${Page}
      title="Evaluation ${short(id)}"
      about=${about}
      back=${{ name: "Evaluations", href: link("evaluations") }}
    >
      <${Loaded} from=${loaded}>
        ${() => html`
          ${
            report.reasons.length > 0 &&
            html`
              <${Notice} tone="bad" title="Why it did not pass">
                <${List} items=${report.reasons} />
              <//>
            `
          }
          <${Card} title="Scores"><${Scores} report=${report} /><//>
          <${Card} title="Cases"><${Cases} report=${report} query=${query} /><//>
        `}
      <//>
    <//>
  `;
}

export default function Evaluations({ id, query, me }) {
  if (id)
    return html`<${Evaluation} id=${id} query=${query} />`;
  const run = async ({ dataset }) =>
    go(link("evaluations", (await post("evaluations", { dataset: dataset.trim() })).id));
  return html`
    <${Page} title="Evaluations" about="How a configuration did on frozen cases.">
      <${Card}>
        <${Paged}
          path="evaluations"
          empty="There are none yet. Evaluate a release, or the server's files."
        >
          ${(items) => html`
            <${Table}
              label="Evaluations"
              rows=${items}
              columns=${{
                Evaluation: (one) => html`
                  <a class="mono" href=${link("evaluations", one.id)}>${short(one.id)}</a>
                `,
                Verdict: (one) => html`<${Verdict} report=${one} />`,
                Dataset: (one) => one.dataset.name,
                Candidate: (one) => html`
                  ${percent(one.total?.candidate.rate)}${" "}
                  <span class="quiet">${one.candidate.label}</span>
                `,
                Baseline: (one) =>
                  one.baseline
                    ? html`
                        ${percent(one.total?.baseline?.rate)}${" "}
                        <span class="quiet">${one.baseline.label}</span>
                      `
                    : "–",
                Began: (one) => html`<${When} at=${one.started} />`,
              }}
            />
          `}
        <//>
        ${
          me.is("steward", "publisher", "admin") &&
          html`
            <${More} title="Evaluate the server's files">
              <${Form} act=${run} buttons=${{ run: "Evaluate" }} busy="Running the cases…">
                <${Field}
                  label="Dataset"
                  name="dataset"
                  required
                  hint="The name of a file in the deployment's evals_dir, without its ending."
                />
              <//>
            <//>
          `
        }
      <//>
    <//>
  `;
}
