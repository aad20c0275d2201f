// An agent's own words. It may cut them into tokens, as parts, chunks or status messages.
import { html } from "../view.js";
import { More } from "./basics.js";
import { Parts } from "./value.js";

const OF_TOOLS = [
  ...["function_call", "function_response", "tool_call", "tool_response"],
  ...["executable_code", "code_execution_result"],
];
const THOUGHT_MARKS = ["thought", "adk_thought", "kagent_thought"];
const TYPE_MARKS = ["type", "adk_type", "kagent_type"];
const UNSPACED = "\\u0e00-\\u0eff\\u3040-\\u30ff\\u3400-\\u9fff";
const CUT = new RegExp(`^( .|. |[\\p{L}\\d][.,;:!?)]|[${UNSPACED}][${UNSPACED}。、，])`, "su");

/** A framework's thought, or its own account of a tool call. See `is_aside` in the harness. */
export const isAside = ({ metadata, data, text }) =>
  THOUGHT_MARKS.some((name) => metadata?.[name] === true) ||
  (text === undefined && TYPE_MARKS.some((name) => OF_TOOLS.includes(metadata?.[name]))) ||
  (data != null && Object.keys(data).join() === "tool_results");

/** Neighbouring texts as one. */
function runOn(parts) {
  const whole = [];
  for (const part of parts) {
    const last = whole.at(-1);
    if (last?.text === undefined || part.text === undefined) whole.push({ ...part });
    else last.text += part.text;
  }
  return whole;
}

/** They run on if any two meet as no statements do, such as at a space. See `joined` in the harness. */
function joined(all) {
  const parts = all.filter(({ text }) => text !== "");
  const cut = ({ text }, n) => text && parts[n - 1]?.text && CUT.test(parts[n - 1].text.at(-1) + text[0]);
  return parts.some(cut) ? runOn(parts) : parts;
}

/** `messages` and `artifacts` are lists of whatever has `parts`. */
export function Speech({ messages = [], artifacts = [] }) {
  const [said, asides] = [false, true].map((aside) => {
    const of = (holder) => (holder?.parts ?? []).filter((part) => isAside(part) === aside);
    return [...joined(messages.flatMap(of)), ...joined(artifacts.flatMap((one) => runOn(of(one))))];
  });
  return html`
    <${Parts} of=${said} />
    ${
      asides.length > 0 &&
      html`<${More} title="Thoughts and tool calls, as the agent tells them"><${Parts} of=${asides} /><//>`
    }
  `;
}

/** What is in a stored `reply`, as `Speech` takes it. `carried` names earlier turns' artifacts. */
export const speechOf = (reply, carried = []) => ({
  messages: [...(reply?.history ?? []), reply?.message].filter(Boolean),
  artifacts: (reply?.artifacts ?? []).filter(({ artifactId }) => !carried.includes(artifactId)),
});

export const partsIn = ({ messages, artifacts }) =>
  [...messages, ...artifacts].flatMap((holder) => holder.parts ?? []);
