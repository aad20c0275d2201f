import { at } from "../api.js";
import { number, short } from "../format.js";
import { Card, Outcome, Page, Table, When, Who } from "../parts/basics.js";
import { Paged } from "../parts/loading.js";
import { Turn } from "../parts/turn.js";
import { link } from "../router.js";
import { html } from "../view.js";

const TURNS = 20;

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
                    ? html`
                        <a class="text" href=${address(one)}>${one.title ?? one.last.agent_id}</a>${" "}
                        <span class="mono quiet" title=${one.context_id}>${short(one.context_id)}</span>
                      `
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
