import { at, download, get, save } from "../api.js";
import { count, money, number, short } from "../format.js";
import {
  Answer,
  Findings,
  Input,
  Said,
  Unanswered,
  Waits,
  Withheld,
} from "../parts/answer.js";
import {
  Badge,
  Card,
  Facts,
  Hash,
  More,
  Notice,
  Outcome,
  Page,
  RunLink,
  Table,
  When,
  Who,
} from "../parts/basics.js";
import { Calls } from "../parts/calls.js";
import { Claims } from "../parts/claims.js";
import { Feedback } from "../parts/feedback.js";
import { Action } from "../parts/forms.js";
import { Loaded, useLoad } from "../parts/loading.js";
import { Steps, Waterfall } from "../parts/trace.js";
import { Value } from "../parts/value.js";
import { link } from "../router.js";
import { html } from "../view.js";

function spent({ model_calls, input_tokens, output_tokens, cost }) {
  const tokens =
    input_tokens == null || output_tokens == null
      ? "unknown"
      : number(input_tokens + output_tokens);
  const amounts = cost?.map(({ currency, amount }) => money({ [currency]: amount })).join(" + ");
  return `${count(model_calls, "call")}, ${tokens} tokens, ${amounts ?? "cost unknown"}`;
}

function Particulars({ run, me }) {
  const { envelope } = run;
  const who = envelope?.acting_for;
  const caller = run.request?.tool_of;
  const whose = { principal: who?.principal_id, app: who?.via?.principal_id };
  return html`
    <${Facts}
      of=${{
        For:
          who &&
          html`
            <a href=${link("runs", null, whose)}><${Who} is=${who} /></a>${" "}
            <span class="quiet">${who.assurance}</span>
          `,
        Tool:
          caller &&
          html`${run.agent_id} ${envelope?.agent_version && html`<${Hash} of=${envelope.agent_version} />`}`,
        Agent: html`
          <a href=${link("agents", caller ?? run.agent_id)}>${caller ?? run.agent_id}</a>
          ${" "}${!caller && envelope?.agent_version}
        `,
        Profile:
          envelope &&
          html`
            ${envelope.policy_bundle_ref}${" "}
            <${Hash} of=${envelope.policy_digest} />
          `,
        Release:
          envelope?.release && me.seesReleases
            ? html`<a class="mono" href=${link("releases", envelope.release)}>${envelope.release}</a>`
            : envelope?.release,
        Models: envelope?.usage
          ? spent(envelope.usage)
          : envelope && "none through the harness; any other use is unknown",
        "Part of":
          run.parent &&
          html`<${RunLink} id=${run.parent} />`,
        Conversation:
          run.context_id &&
          html`
            <a class="mono" href=${link("conversations", run.context_id, whose)}>
              ${short(run.context_id)}
            </a>
          `,
        Run: html`<code>${run.invocation_id}</code>`,
        Trace:
          envelope &&
          html`<code>${envelope.telemetry.trace_id}</code>`,
      }}
    />
  `;
}

function Judgements({ run: { envelope, decisions: reviews } }) {
  const { checks, redactions, invocation_id } = envelope;
  const others = Object.entries({ rules: checks.rules, guards: checks.guards, redactions }).filter(
    ([, some]) => some,
  );
  if (!reviews.length && !others.length) return null;
  return html`
    <${Card}
      title="Rules and reviews"
      aside=${
        reviews.length > 0 &&
        html`<a href=${link("reviews", invocation_id)}>Open the review</a>`
      }
    >
      ${reviews.map(
        (review) => html`
          <p>
            <${Badge} word=${review.decision === "approve" ? "approved" : "rejected"} />${" "}
            ${review.by && html`by <${Who} is=${review.by} />:${" "}`}
            <span class="text">${review.reason}</span>
          </p>
        `,
      )}
      ${
        others.length > 0 &&
        html`<${Value} of=${Object.fromEntries(others)} />`
      }
    <//>
  `;
}

const WorkflowSteps = ({ steps }) => html`
  <${Card} title="Workflow">
    <${Table}
      label="The workflow's steps"
      rows=${steps}
      columns=${{
        Step: (step) => step.id,
        Status: (step) => html`<${Badge} word=${step.status} />`,
        Why: (step) => html`<span class="text">${step.why}</span>`,
        Receipts: (step) =>
          step.receipts?.length > 0 &&
          html`
            <${More} title=${count(step.receipts.length, "call")}>
              <${Value} of=${step.receipts} />
            <//>
          `,
      }}
    />
  <//>
`;

function Content({ run, me }) {
  const { envelope, withheld, invocation_id: id } = run;
  const findings = envelope?.checks.grounding ?? [];
  return html`
    ${
      run.erased &&
      html`
        <${Notice} title="This run was erased">The ledger keeps only its ids, states and times.<//>
      `
    }
    ${
      run.state === "working" &&
      html`
        <${Notice} tone="info" role="status" title="The agent is working">This page follows it.<//>
      `
    }
    ${
      envelope &&
      html`<${Steps} run=${run} />`
    }
    ${
      run.state === "canceled" &&
      envelope &&
      !envelope.problem &&
      html`<${Notice} title="The task was cancelled">The agent had asked for more, and takes no reply now.<//>`
    }
    ${
      envelope?.problem &&
      html`<${Unanswered} run=${run} />`
    }
    ${
      run.state === "waiting" &&
      envelope &&
      html`<${Waits} envelope=${envelope} />`
    }
    ${
      findings.length > 0 &&
      html`
        <${Card}
          title="What the checks found"
          aside=${!me.oversees && envelope.problem && "A steward can see what the agent said."}
        >
          <${Findings} findings=${findings} />
          ${
            withheld?.findings?.some((one) => one.found) &&
            html`
              <${More} title="The values that were found">
                <${Value} of=${withheld.findings.map(({ rule, found }) => ({ rule, ...found }))} />
              <//>
            `
          }
        <//>
      `
    }
    ${
      withheld &&
      html`
        <${Withheld} envelope=${envelope} withheld=${withheld} />
        <${Claims} claims=${withheld.claims} check=${envelope.checks.claims_check} />
      `
    }
    ${
      envelope &&
      !envelope.problem &&
      run.state !== "waiting" &&
      (run.request?.tool_of
        ? html`<${Card} title="The tool's result"><${Said} run=${run} /><//>`
        : html`<${Answer} run=${run} />`)
    }
    ${
      envelope &&
      html`
        <${Calls} run=${run} />
        <${Card} title="Trace"><${Waterfall} run=${run} /><//>
        <${Judgements} run=${run} />
      `
    }
    ${
      envelope?.workflow?.steps &&
      html`<${WorkflowSteps} steps=${envelope.workflow.steps} />`
    }
    <div class="halves">
      <div class="stack">
        ${
          run.request &&
          html`
            <${Card} title="Request" aside=${run.request.input?.schema_class}>
              <${Input} request=${run.request} />
            <//>
          `
        }
        ${
          envelope?.outcome.final &&
          html`<${Feedback} id=${id} request=${run.request} me=${me} />`
        }
      </div>
      <${Card} title="Record">
        <${Particulars} run=${run} me=${me} />
        ${
          envelope &&
          html`
            <${More} title="The envelope as JSON">
              <pre>${JSON.stringify(envelope, null, 2)}</pre>
            <//>
          `
        }
      <//>
    </div>
  `;
}

export default function Run({ id, query, me }) {
  async function read(signal) {
    const run = await get(at`runs/${id}`, {}, signal);
    const mayHold = me.oversees && run.envelope?.problem;
    return { ...run, withheld: mayHold && (await get(at`runs/${id}/withheld`, {}, signal)) };
  }
  const loaded = useLoad(id, read);
  const run = loaded.data;
  const about =
    run &&
    html`
      <${Outcome} ...${run} status=${run.envelope?.outcome.status} />
      ${" "}${run.agent_id} ·${" "}
      <${When} at=${run.started} />
    `;
  const actions =
    run?.receipt &&
    html`
      <${Action} act=${() => save(`${run.invocation_id}.receipt.jws`, run.receipt)}>Download receipt<//>
      <${Action} act=${() => download(`${run.invocation_id}.crate.zip`, at`runs/${id}/crate`)}>Download crate<//>
    `;
  return html`
    <${Page}
      title="Run ${short(id)}"
      about=${about}
      actions=${actions}
      back=${{ name: "Runs", href: link("runs", null, query) }}
    >
      <${Loaded} from=${loaded}>
        ${() => html`<${Content} run=${run} me=${me} />`}
      <//>
    <//>
  `;
}
