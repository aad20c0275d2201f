import { at, call, changed, get, stream } from "../api.js";
import { Input } from "../parts/answer.js";
import { Badge, Card, Empty, Page } from "../parts/basics.js";
import { Action, Field, Form } from "../parts/forms.js";
import { Loaded, useGet, useLoad } from "../parts/loading.js";
import { documentOf, SchemaFields } from "../parts/schema-form.js";
import { Speech } from "../parts/speech.js";
import { Answered, Asked, Turn } from "../parts/turn.js";
import { go, here, link } from "../router.js";
import { randomId } from "../session.js";
import { html, useEffect, useRef, useState } from "../view.js";

const SPEC = "urn:dd-harness:agent-spec:1";
const PLAIN = {
  Message: {
    properties: { message_text: { type: "string", title: "Message" } },
    required: ["message_text"],
  },
};

const OPEN = ["submitted", "working", "waiting", "input-required", "auth-required"];

/** A reply as it stands after one more event of its stream. */
function advanced(reply, { task, statusUpdate, artifactUpdate, message }) {
  const event = task ?? statusUpdate ?? artifactUpdate ?? message ?? {};
  const next = { ...reply, artifacts: new Map(reply.artifacts) };
  next.task_id = task?.id ?? event.taskId ?? reply.task_id;
  next.context_id = event.contextId ?? reply.context_id;
  if (message) next.state = "completed";
  if (event.status)
    next.state = event.status.state.replace("TASK_STATE_", "").replace("_", "-").toLowerCase();
  if (event.status?.message && next.state === "working")
    next.messages = [...reply.messages, event.status.message];
  // Not the artifacts of a task, which may be those of its earlier turns.
  if (artifactUpdate && event.artifact.name !== "envelope") {
    const { artifactId, parts } = event.artifact;
    const before = (event.append && next.artifacts.get(artifactId)?.parts) || [];
    next.artifacts.set(artifactId, { parts: [...before, ...parts] });
  }
  return next;
}

/** The visitor's own turns, with the state of the last. A first turn may not be recorded yet. */
async function turnsOf(conversation, me, signal) {
  const turns = [];
  const query = { principal: me.acting_for.principal_id, limit: 200 };
  try {
    for (let more = conversation; more; more = query.cursor) {
      const page = await get(at`conversations/${conversation}`, query, signal);
      turns.push(...page.items.filter((run) => !run.parent));
      query.cursor = page.next;
    }
  } catch (error) {
    if (error.status !== 404) throw error;
  }
  return { turns, state: turns.at(-1)?.state };
}

/** The turn that this page has sent, until the ledger has its end. */
const Live = ({ reply: { request, state, messages, artifacts } }) => html`
  <${Asked} about="You"><${Input} request=${request} /><//>
  <${Answered} about=${html`<${Badge} word=${state} /> So far`}>
    <${Speech} messages=${messages} artifacts=${[...artifacts.values()]} />
  <//>
`;

function Ask({ agent, card, conversation, me }) {
  const spec = card.capabilities.extensions?.find(({ uri }) => uri === SPEC)?.params;
  const accepts = spec?.accepts ?? PLAIN;
  // A plain agent is called as itself, since only there is its text passed on as it comes.
  const endpoint = spec ? "a2a" : at`agents/${agent}/a2a`;
  const [kind, setKind] = useState(Object.keys(accepts)[0]);
  const [reply, setReply] = useState(null);
  const [taken, setTaken] = useState();
  const sending = useRef();
  useEffect(() => () => sending.current?.abort(), []);
  const recorded = useLoad(conversation ?? "", (signal) => turnsOf(conversation, me, signal));
  const all = recorded.data?.turns ?? [];
  const queued = reply && !reply.context_id;
  const sent = reply && !queued && reply.context_id === conversation ? reply : null;
  const own = sent && all.find((run) => run.task_id === sent.task_id && !sent.after.has(run.invocation_id));
  const live = sent && (own ? own.state === "working" && !sent.over : true) ? sent : null;
  const turns = all.filter((run) => !live || run !== own);
  const last = live ?? turns.at(-1);
  const asksMore = last?.state === "input-required";

  async function send(values) {
    const input = { ...documentOf(accepts[kind], values), schema_class: kind };
    const parts = [spec ? { data: { agent_id: agent, input } } : { text: input.message_text }];
    const message = { messageId: randomId(), role: "ROLE_USER", parts, contextId: conversation };
    message.metadata = { "dd.attended": true };
    if (asksMore) message.taskId = last.task_id;
    const request = { input, message: spec ? null : message };
    const after = new Set(all.map((run) => run.invocation_id));
    let now = { request, after, state: "submitted", messages: [], artifacts: new Map() };
    const { signal } = (sending.current = new AbortController());
    try {
      for await (const event of stream(endpoint, "SendStreamingMessage", { message }, signal)) {
        const first = !now.context_id;
        setReply((now = advanced(now, event)));
        if (first && now.context_id && !conversation)
          location.replace(here({ agent, conversation: now.context_id }));
        if (!spec && !["submitted", "rejected"].includes(now.state)) setTaken(message.messageId);
        if (now.state === "auth-required") break; // a steward may take days
      }
    } catch (error) {
      if (!signal.aborted) throw error;
      return "Cancelled while it was queued.";
    } finally {
      setReply(now.context_id ? { ...now, over: true } : null);
      changed();
    }
  }
  const cancel = () => call(endpoint, "CancelTask", { id: last.task_id });
  return html`
    ${
      conversation &&
      html`
        <${Loaded} from=${recorded}>
          ${() =>
            turns.map(
              (run) => html`<${Turn} key=${run.invocation_id} summary=${run} whole=${run === last} />`,
            )}
        <//>
      `
    }
    ${live && html`<${Live} reply=${live} />`}
    ${
      queued &&
      html`
        <${Asked} about="You"><${Input} request=${reply.request} /><//>
        <${Answered} about=${html`<${Badge} word="queued" />`}>
          It waits for its turn. Leaving this page cancels it.
        <//>
        <div class="row"><${Action} act=${() => sending.current.abort()}>Cancel the call<//></div>
      `
    }
    ${
      !queued &&
      OPEN.includes(last?.state) &&
      html`<div class="row"><${Action} key=${last.task_id} act=${cancel}>Cancel the run<//></div>`
    }
    <${Card} key="form">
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
        shows=${taken}
        act=${send}
        buttons=${{ send: asksMore ? "Reply" : "Send" }}
        busy="Waiting for the agent…"
      >
        <${SchemaFields} schema=${accepts[kind]} />
      <//>
    <//>
  `;
}

function Chosen({ agent, names, conversation, me }) {
  const card = useGet(at`agents/${agent}/.well-known/agent-card.json`);
  const choose = (name) => go(link("try", null, { agent: name }));
  return html`
    <${Card}><${Field} label="Agent" options=${names} value=${agent} onValue=${choose} /><//>
    <${Loaded} from=${card}>
      ${(data) => html`<${Ask} key=${agent} agent=${agent} card=${data} conversation=${conversation} me=${me} />`}
    <//>
  `;
}

export default function Try({ query, me }) {
  const catalogue = useGet("api/harnesses");
  return html`
    <${Page}
      title="Try an agent"
      about="This is a real call: the profile applies, and the run is recorded in your name."
      actions=${
        query.conversation &&
        html`<a class="button" href=${here({ conversation: null })}>New conversation</a>`
      }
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
              conversation=${query.conversation}
              me=${me}
            />
          `;
        }}
      <//>
    <//>
  `;
}
