// An evaluation's scores: the candidate beside its baseline.
import { duration, money, number, percent } from "../format.js";
import { html } from "../view.js";
import { Badge, Table } from "./basics.js";

export const Verdict = ({ report: { state, passed } }) => html`
  <${Badge} word=${state === "finished" ? (passed ? "passed" : "failed") : state} />
`;

const Rate = ({ of: { rate, passed, measured, interval } }) => html`
  <strong>${percent(rate)}</strong>${" "}
  <span class="quiet">
    ${number(passed)} of ${number(measured)}${interval && ` (${interval.map((edge) => Math.round(edge * 100)).join("–")}%)`}
  </span>
`;

function cost({ spend }) {
  if (spend.cost) return `${spend.unmetered_runs ? "at least " : ""}${money(spend.cost)}`;
  return spend.model_calls || spend.unmetered_runs ? "unknown" : "–";
}

export function Scores({ report: { scenarios, total, baseline, candidate, dataset } }) {
  const named = Object.entries(scenarios).map(([name, row]) => ({
    ...row,
    name,
    needs: dataset.min_pass_rates[name] ?? dataset.min_pass_rate,
  }));
  const both = (show) => (row) =>
    [row.candidate, row.baseline].filter(Boolean).map(show).join(" / ");
  return html`
    <p class="quiet">
      The candidate
      is ${candidate.label}. ${baseline ? `The baseline is ${baseline.label}.` : "There is no baseline."}${" "}
      In brackets: the 95% interval.
    </p>
    <${Table}
      label="Scores"
      rows=${[
        ...named,
        ...(total
          ? [
              {
                ...total,
                name: html`<strong>All</strong>`,
              },
            ]
          : []),
      ]}
      columns=${{
        Scenario: (row) => row.name,
        "#Needs": (row) => row.needs && percent(row.needs),
        Candidate: (row) => html`<${Rate} of=${row.candidate} />`,
        Baseline:
          baseline &&
          ((row) =>
            row.baseline &&
            html`<${Rate} of=${row.baseline} />`),
        "#Regressed":
          baseline &&
          ((row) =>
            row.regressions
              ? html`<span class="badge bad">${row.regressions}</span>`
              : 0),
        "#Mended": baseline && ((row) => row.mended),
        "#Admission only":
          (total?.candidate.admission_only > 0 || total?.baseline?.admission_only > 0) &&
          both((score) => score.admission_only),
        "#Median": both((score) => duration(score.median_ms)),
        "#Cost": both(cost),
      }}
    />
  `;
}
