import { at } from "../api.js";
import { number } from "../format.js";
import { Input, Said } from "../parts/answer.js";
import { Card, Outcome, Page, RunLink, Table, When, Who } from "../parts/basics.js";
import { Loaded, Paged, useGet } from "../parts/loading.js";
import { link } from "../router.js";
import { html } from "../view.js";

const TURNS = 20;

function Turn({ summary }) {
  const run = useGet(at`runs/${summary.invocation_id}`);
  return html`
    <${Loaded} from=${run}>
      ${({ request, envelope, reply, erased }) => html`
        <article class="card asked">
          <p class="quiet small">
            <${Who} is=${summary.acting_for} />
            ${" "}·${" "}
            <${When} at=${summary.started} />
          </p>
          ${
            request &&
            html`<${Input} request=${request} />`
          }
        </article>
        <article class="card answered">
          <p class="quiet small">
            ${summary.agent_id} ·${" "}
            <${RunLink} id=${summary.invocation_id} />${" "}
            <${Outcome} ...${summary} />
          </p>
          ${
            envelope
              ? html`<${Said} envelope=${envelope} reply=${reply} />`
              : !erased && "It has not answered yet."
          }
        </article>
      `}
    <//>
  `;
}

function address({ context_id, last: { acting_for: who } }) {
  return link("conversations", context_id, {
    principal: who?.principal_id,
    app: who?.via?.principal_id,
  });
}

export default function Conversations({ id, query: { principal, app } }) {
  if (id) {
    return html`
      <${Page}
        title="Conversation"
        about=${id}
        back=${{ name: "Conversations", href: link("conversations") }}
      >
        <${Paged}
          path=${at`conversations/${id}`}
          query=${{ principal, app, limit: TURNS }}
          empty="It has no runs."
        >
          ${(runs) =>
            runs.map(
              (run) => html`<${Turn} key=${run.invocation_id} summary=${run} />`,
            )}
        <//>
      <//>
    `;
  }
  return html`
    <${Page}
      title="Conversations"
      about="One person's runs under one context, with whichever agents."
    >
      <${Card}>
        <${Paged}
          path="conversations"
          empty=${html`
            There are none yet.${" "}
            <a href=${link("try")}>Try an agent</a>
          `}
        >
          ${(items) => html`
            <${Table}
              label="Conversations"
              rows=${items}
              columns=${{
                Conversation: (one) =>
                  one.context_id
                    ? html`<a class="mono" href=${address(one)}>${one.context_id}</a>`
                    : "erased",
                With: (one) => html`<${Who} is=${one.last.acting_for} />`,
                "Last run": (one) => html`
                  <${Outcome} ...${one.last} />
                  ${" "}${one.last.agent_id}
                `,
                Updated: (one) => html`<${When} at=${one.updated} />`,
                "#Runs": (one) => number(one.runs),
              }}
            />
          `}
        <//>
      <//>
    <//>
  `;
}
