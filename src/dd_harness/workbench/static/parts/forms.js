// Fields, and forms that write.
import { html, useEffect, useId, useRef, useState } from "../view.js";
import { Failure } from "./loading.js";

/** A labelled input; a select with `options` (a list, or names by value), a textarea with `rows`. */
export function Field({ label, hint, options, value, onValue, wide, ...rest }) {
  const id = useId();
  const box = rest.type === "checkbox";
  const held = onValue ? (box ? "checked" : "value") : box ? "defaultChecked" : "defaultValue";
  const shared = {
    id,
    "aria-describedby": hint && `${id}-hint`,
    onInput: onValue && (({ target }) => onValue(box ? target.checked : target.value)),
    ...rest,
  };
  const named = Array.isArray(options) ? options.map((o) => [o, o]) : Object.entries(options ?? {});
  const control = options
    ? html`
        <select ...${shared} ...${onValue && { value }}>
          ${named.map(
            ([key, name]) => html`
              <option value=${key} defaultSelected=${key === value}>${name}</option>
            `,
          )}
        </select>
      `
    : html`<${rest.rows ? "textarea" : "input"} ...${shared} ...${{ [held]: value ?? "" }} />`;
  return html`
    <div class="field ${box ? "box" : ""} ${wide ? "wide" : ""}">
      <label for=${id}>${label}</label>
      ${control} ${
        hint &&
        html`<small id="${id}-hint">${hint}</small>`
      }
    </div>
  `;
}

function useAction() {
  const [state, setState] = useState({});
  async function run(act) {
    if (state.busy) return;
    setState({ busy: true });
    try {
      setState({ said: await act() });
    } catch (error) {
      setState(error.name === "AbortError" ? {} : { error });
    }
  }
  return [state, run];
}

/**
 * `act(values, button)` may return a sentence to show. A refusal is shown, and what was typed stays.
 * `buttons` maps each button's value to its name; the first is the main one.
 * When `shows` changes, the fields go back to the values that they are given.
 */
export function Form({ act, buttons, busy = "Working…", inline, shows, children }) {
  const [state, run] = useAction();
  const [form, shown] = [useRef(), useRef(shows)];
  useEffect(() => {
    if (shown.current !== shows) form.current.reset();
    shown.current = shows;
  }, [shows]);
  function submit(event) {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    run(() => act(values, event.submitter?.value));
  }
  return html`
    <form ref=${form} class=${inline ? "inline" : "stack"} onSubmit=${submit}>
      ${children}
      <div class="row">
        ${Object.entries(buttons).map(
          ([value, name], position) => html`
            <button value=${value} class=${position ? "" : "main"} aria-disabled=${state.busy}>
              ${name}
            </button>
          `,
        )}
        <span role="status" class="quiet">
          ${state.busy ? busy : typeof state.said === "string" && state.said}
        </span>
      </div>
      ${
        state.error &&
        html`<${Failure} error=${state.error} />`
      }
    </form>
  `;
}

/** A button that does one thing, and says so if it fails. */
export function Action({ act, busy, main, children }) {
  const [state, run] = useAction();
  return html`
    <button
      type="button"
      class=${main && "main"}
      aria-disabled=${state.busy}
      onClick=${() => run(act)}
    >
      ${(state.busy && busy) || children}
    </button>
    ${
      state.error &&
      html`<${Failure} error=${state.error} />`
    }
  `;
}

/** A reason, and a button for each decision. Enter makes a new line, so it decides nothing. */
export const Decide = ({ buttons, hint = "It is recorded.", act }) => html`
  <${Form} buttons=${buttons} act=${({ reason }, decision) => act({ decision, reason })}>
    <${Field} label="Reason" name="reason" rows="2" required maxlength="2000" hint=${hint} />
  <//>
`;
