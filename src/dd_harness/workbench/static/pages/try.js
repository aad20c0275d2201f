import { at, call, get, stream } from "../api.js";
import { Answer, ReviewLinks, WhyNot } from "../parts/answer.js";
import { Badge, Card, Empty, Notice, Page, RunLink } from "../parts/basics.js";
import { Action, Field, Form } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { documentOf, SchemaFields } from "../parts/schema-form.js";
import { Parts } from "../parts/value.js";
import { go, link } from "../router.js";
import { randomId } from "../session.js";
import { html, useEffect, useRef, useState } from "../view.js";

const SPEC = "urn:dd-harness:agent-spec:1";
const PLAIN = {
  Message: {
    properties: { message_text: { type: "string", title: "Message" } },
    required: ["message_text"],
  },
};

/** A reply as it stands after one more event of its stream. */
function advanced(reply, { task, statusUpdate, artifactUpdate, message }) {
  const event = task ?? statusUpdate ?? artifactUpdate ?? message ?? {};
  const next = { ...reply, artifacts: new Map(reply.artifacts) };
  next.taskId = task?.id ?? event.taskId ?? reply.taskId;
  next.contextId = event.contextId ?? reply.contextId;
  next.run = event.metadata?.["dd.invocation_id"] ?? reply.run;
  if (message) next.state = "completed";
  if (event.status) next.state = event.status.state.replace("TASK_STATE_", "").toLowerCase();
  if (event.status?.message && next.state === "working")
    next.progress = [...reply.progress, ...event.status.message.parts];
  for (const { artifactId, name, parts } of task?.artifacts ??
    (artifactUpdate ? [event.artifact] : [])) {
    if (name !== "envelope")
      next.artifacts.set(
        artifactId,
        joined(event.append ? (next.artifacts.get(artifactId) ?? []) : [], parts),
      );
  }
  return next;
}

/** Chunks of text run on from one another. */
function joined(before, parts) {
  const [last, [first, ...rest]] = [before.at(-1), parts];
  if (last?.text === undefined || first?.text === undefined) return [...before, ...parts];
  return [...before.slice(0, -1), { text: last.text + first.text }, ...rest];
}

function Reply({ reply, endpoint }) {
  const { envelope, run, state, progress } = reply;
  const waits = envelope?.outcome.status === "referred" && !envelope.outcome.final;
  const cancel = () => call(endpoint, "CancelTask", { id: reply.taskId });
  return html`
    <div class="row" role="status">
      <${Badge}
        word=${waits ? "waiting" : state === "completed" && envelope ? envelope.outcome.status : state}
      />
      ${
        run &&
        html`
          <span>
            Run${" "}
            <${RunLink} id=${run} />
          </span>
        `
      }
      ${
        state === "working" &&
        html`<${Action} act=${cancel}>Cancel the run<//>`
      }
    </div>
    ${
      !envelope &&
      progress.length + reply.artifacts.size > 0 &&
      html`
        <${Card} title="So far">
          <${Parts} of=${[...progress, ...[...reply.artifacts.values()].flat()]} />
        <//>
      `
    }
    ${
      waits
        ? html`
            <${Notice} tone="warn" title="It waits for a steward">
              ${envelope.outcome.statement}${" "}
              <${ReviewLinks} envelope=${envelope} />
            <//>
          `
        : envelope &&
          (envelope.problem
            ? html`<${WhyNot} problem=${envelope.problem} />`
            : html`<${Answer} envelope=${envelope} reply=${reply.released} />`)
    }
  `;
}

function Ask({ agent, card }) {
  const spec = card.capabilities.extensions?.find(({ uri }) => uri === SPEC)?.params;
  const accepts = spec?.accepts ?? PLAIN;
  // A plain agent is called as itself, since only there is its text passed on as it comes.
  const endpoint = spec ? "a2a" : at`agents/${agent}/a2a`;
  const [kind, setKind] = useState(Object.keys(accepts)[0]);
  const [reply, setReply] = useState(null);
  const leaving = useRef(new AbortController()).current;
  useEffect(() => () => leaving.abort(), []);
  const asksMore = reply?.state === "input_required";
  async function send(values) {
    const input = { ...documentOf(accepts[kind], values), schema_class: kind };
    const message = {
      messageId: randomId(),
      role: "ROLE_USER",
      parts: [spec ? { data: { agent_id: agent, input } } : { text: input.message_text }],
      contextId: reply?.contextId,
      taskId: asksMore ? reply.taskId : undefined,
    };
    let now = { state: "submitted", progress: [], artifacts: new Map() };
    for await (const event of stream(endpoint, "SendStreamingMessage", { message }, leaving.signal)) {
      setReply((now = advanced(now, event)));
      if (now.state === "auth_required") break; // a steward may take days
    }
    if (!now.run) return;
    const { envelope, reply: released } = await get(at`runs/${now.run}`, {}, leaving.signal);
    setReply({ ...now, envelope, released });
  }
  return html`
    <${Card}>
      <p class="quiet">${card.description}</p>
      ${
        Object.keys(accepts).length > 1 &&
        html`
          <${Field}
            label="Kind of request"
            options=${Object.keys(accepts)}
            value=${kind}
            onValue=${setKind}
          />
        `
      }
      <${Form}
        key=${kind}
        act=${send}
        buttons=${{ send: asksMore ? "Reply" : "Send" }}
        busy="Waiting for the agent…"
      >
        <${SchemaFields} schema=${accepts[kind]} />
      <//>
    <//>
    ${
      reply &&
      html`<${Reply} reply=${reply} endpoint=${endpoint} />`
    }
  `;
}

function Chosen({ agent, names }) {
  const card = useGet(at`agents/${agent}/.well-known/agent-card.json`);
  const choose = (name) => go(link("try", null, { agent: name }));
  return html`
    <${Card}><${Field} label="Agent" options=${names} value=${agent} onValue=${choose} /><//>
    <${Loaded} from=${card}>
      ${(data) => html`<${Ask} key=${agent} agent=${agent} card=${data} />`}
    <//>
  `;
}

export default function Try({ query }) {
  const catalogue = useGet("api/harnesses");
  return html`
    <${Page}
      title="Try an agent"
      about="This is a real call: the profile applies, and the run is recorded in your name."
    >
      <${Loaded} from=${catalogue}>
        ${({ items }) => {
          const names = items.filter((item) => item.kind !== "gate").map((item) => item.name);
          if (!names.length)
            return html`<${Empty}>The profile permits no agent. Ask a steward to add one.<//>`;
          return html`
            <${Chosen}
              agent=${names.includes(query.agent) ? query.agent : names[0]}
              names=${names}
            />
          `;
        }}
      <//>
    <//>
  `;
}
