import { at, post } from "../api.js";
import { count, sentence, short, words } from "../format.js";
import { Input, Message } from "../parts/answer.js";
import {
  Badge,
  Card,
  Facts,
  List,
  More,
  Notice,
  Outcome,
  Page,
  RunLink,
  When,
  Who,
} from "../parts/basics.js";
import { Claims } from "../parts/claims.js";
import { Action, Decide } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { Speech } from "../parts/speech.js";
import { Answered, Asked } from "../parts/turn.js";
import { Value } from "../parts/value.js";
import { link } from "../router.js";
import { html } from "../view.js";

function ground(name) {
  if (name === "claims") return "the check of the answer's sentences";
  const [, kind, which] = name.match(/^([^:]*):?(.*)/s);
  return (
    { rule: `the rule ${which}`, action: `the action class ${which}, which needs approval` }[
      kind
    ] ?? `the review of ${kind}`
  );
}

/** The workflow, or the delegating agent, that made the request. */
function Parent({ id }) {
  const name = useGet(at`runs/${id}`).data?.agent_id;
  return html`${name && `${name}, run `}<${RunLink} id=${id} />`;
}

const Answer = ({ outcome, payload, claims }) => html`
  ${outcome?.statement && html`<p class="text">${outcome.statement}</p>`}
  ${
    payload?.schema_class === "Message"
      ? html`<${Message} payload=${payload} claims=${claims} />`
      : payload && html`<${Value} of=${payload} without=${["schema_class"]} />`
  }
`;

function Earlier({ turn: { invocation_id: id, asked, answered } }) {
  const request = Array.isArray(asked) ? { message: { parts: asked } } : { input: asked };
  return html`
    <${Asked} about="Asked">${asked ? html`<${Input} request=${request} />` : "The run was erased."}<//>
    <${Answered} about=${html`Run <${RunLink} id=${id} />`}>
      ${
        Array.isArray(answered)
          ? html`<${Speech} messages=${[{ parts: answered }]} />`
          : answered
            ? html`<${Answer} ...${answered} />`
            : "It has no answer."
      }
    <//>
  `;
}

function Decision({ review, me }) {
  const path = at`reviews/${review.invocation_id}`;
  // The form is keyed by these two, so a reason typed for one thing never decides another.
  const { asked_at, accept } = review;
  const decide = (body) => post(path, { ...body, asked_at, accept });
  const claimed = me.made(review.claimed_by);
  if (review.why_not) {
    return html`
      <${Notice} tone="warn" title="You cannot decide this">
        ${me.made(review.acting_for) ? "It is your own request, so another steward must decide it." : sentence(review.why_not)}
      <//>
    `;
  }
  return html`
    ${
      review.changes.length > 0 &&
      html`
        <${Notice} tone="warn" title="What governs this call has changed since it was referred">
          <${List} items=${review.changes} />
          Approving lets it go on as things now stand.
        <//>
      `
    }
    <${Decide}
      key="${asked_at} ${accept}"
      buttons=${{ approve: "Approve", reject: "Reject" }}
      act=${decide}
      hint="It is recorded, and the requester can read it."
    />
    <div class="row quiet">
      <${Action} act=${() => post(`${path}/${claimed ? "release" : "claim"}`)}>
        ${claimed ? "Give up the claim" : "Claim"}
      <//>
      A claim keeps other stewards off it for 30 minutes.
    </div>
  `;
}

function Content({ review, me }) {
  const { input, parts, held, assessment, decisions, tool_of, led_by } = review;
  const waiting = review.review === "waiting";
  const { claims, claims_check, ...result } = held ?? {};
  const { earlier, earlier_omitted: omitted } = review;
  return html`
    ${
      earlier.length > 0 &&
      html`
        <${Card} title="The turns before" aside=${omitted > 0 && `after ${count(omitted, "older turn")}`}>
          ${earlier.map((turn) => html`<${Earlier} key=${turn.invocation_id} turn=${turn} />`)}
        <//>
      `
    }
    <div class="halves">
      <div class="stack">
        <${Card} title="What is asked" aside=${tool_of ? "a tool call" : input?.schema_class}>
          ${
            tool_of &&
            html`<p>To call <code>${review.agent_id}</code> once, with exactly these arguments:</p>`
          }
          ${
            input
              ? html`<${Input} request=${{ input, message: { parts }, tool_of }} />`
              : "The run was erased."
          }
        <//>
        ${
          led_by &&
          html`
            <${Card}
              title="The request that led to it"
              aside=${html`to ${led_by.agent_id}, run <${RunLink} id=${led_by.invocation_id} />`}
            >
              <${Input} request=${led_by} />
            <//>
          `
        }
      </div>
      <${Card} title="Why it was referred">
        <p class="text">${review.reason}</p>
        <${Facts}
          of=${{
            "Referred by": review.grounds.map(ground).join("; "),
            "Asked by": html`
              <${Who} is=${review.acting_for} />${" "}
              <span class="quiet">${review.acting_for?.principal_id}</span>
            `,
            Agent: html`
              <a href=${link("agents", tool_of ?? review.agent_id)}>${tool_of ?? review.agent_id}</a>
              , ${tool_of ? "which was told that the call waits" : review.stage === "result" ? "which has answered" : "which is called only after approval"}
            `,
            "Part of":
              review.parent &&
              html`<${Parent} id=${review.parent} />`,
            Project:
              review.project &&
              html`<a href=${link("projects", review.project)}>${review.project}</a>`,
            Asked: html`<${When} at=${review.asked_at} />`,
            Expires:
              waiting &&
              html`<${When} at=${review.expires_at} />`,
            "Claimed by":
              review.claimed_by &&
              html`<${Who} is=${review.claimed_by} />`,
            "Changed since approval": review.changed.map(words).join(", "),
            Run: html`
              <${RunLink} id=${review.invocation_id} />${" "}
              <${Outcome} state=${review.state} />${" "}
              <span class="quiet">${words(review.problem ?? "")}</span>
            `,
          }}
        />
      <//>
    </div>
    ${
      Object.keys(review.metadata ?? {}).length > 0 &&
      html`<${Card} title="Metadata that the agent gets"><${Value} of=${review.metadata} /><//>`
    }
    ${
      review.project_as_asked &&
      html`
        <${Card} title="The project, as the agent gets it">
          <${Value} of=${review.project_as_asked} />
        <//>
      `
    }
    ${
      held &&
      html`
        <${Card} title="The held result" aside="The requester sees it only after approval.">
          <${Answer} ...${held} />
          ${
            held.messages?.length > 0 &&
            html`
              <h3>Said on the way</h3>
              <${Speech} messages=${held.messages} />
            `
          }
          <${More} title="All of it, with its evidence"><${Value} of=${result} /><//>
        <//>
        <${Claims} claims=${claims} evidence=${held.evidence} check=${claims_check} />
      `
    }
    ${
      assessment &&
      html`
        <${Card} title="The assessor's opinion" aside="The harness has not verified it.">
          <${Value} of=${assessment} />
        <//>
      `
    }
    <${Card} title="Decision">
      ${decisions.map(
        (one) => html`
          <div role="status">
            <p>
              <${Badge} word=${one.decision === "approve" ? "approved" : "rejected"} />
              ${" "}by ${
                one.by
                  ? html`<${Who} is=${one.by} />`
                  : "the assessor"
              },${" "}
              <${When} at=${one.at} />
            </p>
            <p class="text">${one.reason}</p>
          </div>
        `,
      )}
      ${
        waiting
          ? html`<${Decision} review=${review} me=${me} />`
          : !decisions.length &&
            html`<p>Nobody decided: it is ${review.review}.</p>`
      }
    <//>
  `;
}

export default function Review({ id, me }) {
  const review = useGet(at`reviews/${id}`);
  return html`
    <${Page}
      title="Review ${short(id)}"
      back=${{ name: "Reviews", href: link("reviews") }}
      about=${
        review.data &&
        html`
          <${Badge} word=${review.data.review} />
          ${" "}${review.data.agent_id}
        `
      }
    >
      <${Loaded} from=${review}>
        ${(data) => html`<${Content} review=${data} me=${me} />`}
      <//>
    <//>
  `;
}
