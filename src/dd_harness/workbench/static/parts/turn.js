// One turn of a conversation: what was asked, and what became of it.
import { at, get } from "../api.js";
import { html } from "../view.js";
import { Answer, Input, Said, Waits } from "./answer.js";
import { Outcome, RunLink, When, Who } from "./basics.js";
import { Loaded, useLoad } from "./loading.js";

export const Asked = ({ about, children }) => html`
  <article class="card asked">
    <p class="quiet small">${about}</p>
    ${children}
  </article>
`;

export const Answered = ({ about, children }) => html`
  <article class="card answered">
    <p class="quiet small" role="status">${about}</p>
    ${children}
  </article>
`;

function Result({ run }) {
  if (run.erased) return "The run was erased.";
  if (!run.envelope) return "It has not answered yet.";
  if (run.state === "waiting") return html`<${Waits} envelope=${run.envelope} />`;
  return html`<${Said} run=${run} />`;
}

/** The list that gives `summary` follows the server. With `whole`, an answer has its evidence. */
export function Turn({ summary, whole }) {
  const { invocation_id: id, state, updated, erased } = summary;
  const read = (signal) => get(at`runs/${id}`, {}, signal);
  const loaded = useLoad([id, state, updated, erased].join(), read, { once: true });
  const asker = html`<${Who} is=${summary.acting_for} /> · <${When} at=${summary.started} />`;
  const about = html`${summary.agent_id} · <${RunLink} id=${id} /> <${Outcome} ...${summary} />`;
  return html`
    <${Loaded} from=${loaded}>
      ${(run) => html`
        <${Asked} about=${asker}>${run.request && html`<${Input} request=${run.request} />`}<//>
        ${
          whole && run.envelope?.outcome.final && !run.envelope.problem
            ? html`<p class="quiet small" role="status">${about}</p><${Answer} run=${run} />`
            : html`<${Answered} about=${about}><${Result} run=${run} /><//>`
        }
      `}
    <//>
  `;
}
