// Summaries of runs.
import { duration, instant, words } from "../format.js";
import { html } from "../view.js";
import { Outcome, RunLink, Table, When, Who } from "./basics.js";

const took = (run) =>
  ["working", "waiting"].includes(run.state)
    ? null
    : instant(run.updated) - instant(run.started) || null;

/** `query` is the list's filter, which each run's page keeps for the way back. */
export const RunTable = ({ runs, query }) => html`
  <${Table}
    label="Runs"
    rows=${runs}
    columns=${{
      Run: (run) => html`<${RunLink} id=${run.invocation_id} query=${query} />`,
      Outcome: (run) => html`
        <${Outcome} ...${run} />${" "}
        <span class="quiet">${words(run.problem ?? "")}</span>
      `,
      Agent: (run) => html`
        ${run.agent_id}${
          run.parent &&
          html`<span class="quiet"> · child run</span>`
        }
      `,
      For: (run) => html`<${Who} is=${run.acting_for} />`,
      Began: (run) => html`<${When} at=${run.started} />`,
      "#Took": (run) => duration(took(run)),
    }}
  />
`;
