// The forms for a profile's parts. Each gets the draft and `change`, which merges keys into it.
// What the forms do not show, such as budgets and guards, passes through untouched.
import { html } from "../view.js";
import { Card, Empty } from "./basics.js";
import { Field } from "./forms.js";

const ROLES = {
  steward: "Read every run, decide reviews, propose releases.",
  auditor: "Read every run.",
  publisher: "Publish releases.",
  admin: "Reload, erase, rotate keys.",
};

const without = (object, key) =>
  Object.fromEntries(Object.entries(object).filter(([name]) => name !== key));

/** A list that is edited as lines. Blank ones stay while typing, and go when the draft is sent. */
const Lines = ({ list, onList, ...rest }) => html`
  <${Field}
    rows="2"
    value=${(list ?? []).join("\n")}
    onValue=${(text) => onList(text.split("\n"))}
    ...${rest}
  />
`;

export function Agents({ draft: { agents = {} }, change, known, original }) {
  const set = (name, terms) =>
    change({ agents: terms ? { ...agents, [name]: terms } : without(agents, name) });
  const names = [...new Set([...known, ...Object.keys(original.agents ?? {})])];
  return html`
    <${Card} title="Agents" aside="An agent that is not permitted is refused.">
      ${
        names.length === 0 &&
        html`<${Empty}>No agent is configured. Add one to agents.yaml.<//>`
      }
      ${names.map((name) => {
        const terms = Object.hasOwn(agents, name) && agents[name];
        const edit = (key) => (value) => set(name, { ...terms, [key]: value });
        return html`
          <fieldset class="inline agent" key=${name} aria-label=${name}>
            <${Field}
              type="checkbox"
              label=${name}
              value=${!!terms}
              onValue=${(on) => set(name, on && (original.agents?.[name] ?? { action_class: "" }))}
            />
            ${
              terms &&
              html`
                <${Field}
                  label="Action class"
                  value=${terms.action_class}
                  onValue=${edit("action_class")}
                  required
                />
                <${Field}
                  type="checkbox"
                  label="Only witnessed reads count"
                  value=${terms.witnessed}
                  onValue=${edit("witnessed")}
                />
                <${Field}
                  type="checkbox"
                  label="A steward reviews each result"
                  value=${terms.review_results}
                  onValue=${edit("review_results")}
                />
              `
            }
          </fieldset>
        `;
      })}
    <//>
  `;
}

export function Approvals({
  draft: { agents = {}, actions_requiring_approval: gated = [] },
  change,
}) {
  const classes = [
    ...new Set([...Object.values(agents).map((terms) => terms.action_class), ...gated]),
  ].filter(Boolean);
  const set = (name) => (on) =>
    change({
      actions_requiring_approval: on ? [...gated, name] : gated.filter((one) => one !== name),
    });
  return html`
    <${Card} title="Approvals" aside="These calls wait for a steward, whatever a rule allows.">
      <div class="inline">
        ${classes.map(
          (name) => html`
            <${Field}
              key=${name}
              type="checkbox"
              label="Calls of the class ${name}"
              value=${gated.includes(name)}
              onValue=${set(name)}
            />
          `,
        )}
      </div>
    <//>
  `;
}

export const Roles = ({ draft: { roles = {} }, change }) => html`
  <${Card} title="Roles" aside="One principal's id a line. The issuer may give roles too.">
    <div class="halves">
      ${Object.entries(ROLES).map(
        ([role, may]) => html`
          <${Lines}
            label="${role[0].toUpperCase()}${role.slice(1)}s"
            hint=${may}
            list=${roles[role]}
            onList=${(ids) => change({ roles: { ...roles, [role]: ids } })}
          />
        `,
      )}
    </div>
  <//>
`;

function Rule({ rule, onRule, children }) {
  const field = (key) => ({
    value: rule[key],
    onValue: (value) => onRule({ ...rule, [key]: value }),
  });
  const ceiling = (key) => ({
    type: "number",
    min: 1,
    required: Object.values(rule.exceptions ?? {}).some(Boolean),
    value: rule.exceptions?.[key],
    onValue: (text) =>
      onRule({ ...rule, exceptions: { ...rule.exceptions, [key]: text ? +text : undefined } }),
  });
  return html`
    <div class="inline">
      <${Field} label="Id" required ...${field("id")} />
      <${Field}
        label="Looks at"
        options=${{ request: "the request", result: "the result" }}
        ...${field("on")}
        value=${rule.on ?? "request"}
      />
      <${Field}
        label="Then"
        options=${{ deny: "deny", refer: "refer to a steward", allow: "allow" }}
        ...${field("then")}
      />
      <${Field}
        label="Mode"
        options=${{ enforce: "enforce", observe: "only record" }}
        ...${field("mode")}
        value=${rule.mode ?? "enforce"}
      />
    </div>
    <div class="halves">
      <${Field}
        label="When"
        rows="2"
        class="mono"
        required
        ...${field("when")}
        hint="CEL, such as: has(input.text) && size(input.text) > 500"
      />
      <${Lines}
        label="Only for these agents"
        hint="One a line. Empty: every agent."
        list=${rule.agents}
        onList=${field("agents").onValue}
      />
      <${Field} label="Reason that is given" required ...${field("reason")} />
      <${Field} label="What to do instead" ...${field("instead")} />
    </div>
    <div class="inline">
      <${Field} label="Exceptions: days at most" ...${ceiling("max_days")} />
      <${Field} label="Exceptions: uses at most" ...${ceiling("max_uses")} />
      ${children}
    </div>
  `;
}

export function Rules({ draft: { rules = [] }, change }) {
  const set = (next) => change({ rules: next });
  const swap = (a, b) => () => set(rules.with(a, rules[b]).with(b, rules[a]));
  return html`
    <${Card} title="Rules" aside="In order: the first that holds decides.">
      ${rules.map(
        (rule, n) => html`
          <fieldset class="record" aria-label="Rule ${n + 1}">
            <${Rule} rule=${rule} onRule=${(next) => set(rules.with(n, next))}>
              <button type="button" disabled=${n === 0} onClick=${swap(n, n - 1)}>Move up</button>
              <button type="button" disabled=${n === rules.length - 1} onClick=${swap(n, n + 1)}>
                Move down
              </button>
              <button type="button" onClick=${() => set(rules.toSpliced(n, 1))}>Remove</button>
            <//>
          </fieldset>
        `,
      )}
      <div class="row">
        <button
          type="button"
          onClick=${() => set([...rules, { id: "", when: "", then: "deny", reason: "" }])}
        >
          Add a rule
        </button>
      </div>
    <//>
  `;
}

/** The draft as a profile: without the blanks that typing leaves. */
export function tidied({ roles = {}, rules = [], ...rest }) {
  const filled = (list = []) => list.map((line) => line.trim()).filter(Boolean);
  const holders = Object.entries(roles).map(([role, ids]) => [role, filled(ids)]);
  return {
    ...rest,
    roles: Object.fromEntries(holders.filter(([, ids]) => ids.length)),
    rules: rules.map(({ agents, instead, exceptions, ...rule }) => ({
      ...rule,
      ...(filled(agents).length > 0 && { agents: filled(agents) }),
      ...(instead && { instead }),
      ...((exceptions?.max_days || exceptions?.max_uses) && { exceptions }),
    })),
  };
}
