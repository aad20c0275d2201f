import { at, post } from "../api.js";
import { lines, words } from "../format.js";
import {
  Badge,
  Card,
  Empty,
  Facts,
  List,
  More,
  Notice,
  Page,
  RunLink,
  Table,
  Tabs,
  When,
  Who,
} from "../parts/basics.js";
import { Remark } from "../parts/feedback.js";
import { Decide, Field, Form } from "../parts/forms.js";
import { Loaded, Paged, useGet } from "../parts/loading.js";
import { link } from "../router.js";
import { html, useState } from "../view.js";

const Referrals = ({ state, me }) => html`
  <${Paged}
    path="reviews"
    query=${{ state }}
    empty=${state === "waiting" ? "Nothing waits. A request comes here when the profile asks for a second person." : "No review has ended yet."}
  >
    ${(items) => html`
      <${Table}
        label="Reviews"
        rows=${items}
        columns=${{
          Review: (one) => html`
            <a href=${link("reviews", one.invocation_id)}>
              ${one.agent_id}: the ${one.stage ?? "run"}
            </a>
          `,
          "Asked by": (one) => html`<${Who} is=${one.acting_for} />`,
          Why: (one) => html`<span class="text">${one.reason}</span>`,
          Asked: (one) => html`<${When} at=${one.asked_at} />`,
          Standing: (one) => html`
            <${Badge} word=${one.review} />${" "}
            ${
              one.review === "waiting" &&
              html`<span class="quiet">${whoseTurn(one, me)}</span>`
            }
          `,
        }}
      />
    `}
  <//>
`;

function whoseTurn({ acting_for, claimed_by, why_not }, me) {
  if (me.made(acting_for)) return "your own request";
  return claimed_by ? `claimed by ${claimed_by.name}` : !why_not && "you can decide";
}

function Exception({ one, me }) {
  const decide = (body) => post(at`exceptions/${one.id}`, body);
  const own = me.made(one.proposed_by) || me.made({ principal_id: one.principal });
  const open = one.state === "proposed";
  const buttons = open && !own ? { approve: "Approve", reject: "Reject" } : { revoke: "Revoke" };
  return html`
    <article class="record">
      <header>
        <h3>${one.rule}</h3>
        <span class="quiet">for <bdi>${one.principal_name ?? one.principal}</bdi></span>
        <${Badge} word=${one.state} />
      </header>
      <${Facts}
        of=${{
          Reason: html`<span class="text">${one.reason}</span>`,
          Evidence: html`<${List} items=${one.evidence} />`,
          For: html`<span class="text">${one.principal}</span>`,
          Agent: one.agent,
          Used: html`
            ${one.used} of ${one.uses} times, until${" "}
            <${When} at=${one.expires_at} />
          `,
          "Proposed by": html`<${Who} is=${one.proposed_by} />`,
        }}
      />
      ${
        !one.principal_name &&
        ["proposed", "approved"].includes(one.state) &&
        html`<${Notice} tone="warn">Nobody has called with this id. Check that it is right.<//>`
      }
      ${
        one.state === "lapsed" &&
        html`<p class="quiet">Its rule changed, which ended it for good.</p>`
      }
      ${one.decisions.map(
        ({ by, decision, reason }) => html`
          <p class="quiet">
            <${Who} is=${by} />
            ${" "}chose to ${decision}: ${reason}
          </p>
        `,
      )}
      ${
        open &&
        own &&
        html`
          <${Notice}>You proposed this, or it is for you, so another steward must approve it.<//>
        `
      }
      ${
        me.is("steward") &&
        ["proposed", "approved", "spent", "lapsed"].includes(one.state) &&
        html`<${Decide} key=${one.state} buttons=${buttons} act=${decide} />`
      }
    </article>
  `;
}

function Proposing({ choices: { rules, people } }) {
  const [picked, pick] = useState();
  const rule = rules.find(({ id }) => id === picked) ?? rules[0];
  if (!rule) return html`<${Empty}>No rule in force admits exceptions.<//>`;
  if (!people.length) return html`<${Empty}>Nobody has called yet.<//>`;
  const whom = people.map((one) => [one.principal_id, `${one.name} (${one.principal_id})`]);
  const agents = rule.agents.map((name) => [name, name]);
  async function propose({ days, uses, evidence, agent, ...named }) {
    const bounds = { agent: agent || null, days: +days, uses: +uses };
    await post("exceptions", { ...named, ...bounds, evidence: lines(evidence) });
    return "Proposed. Another steward must approve it.";
  }
  return html`
    <${Form} act=${propose} buttons=${{ propose: "Propose" }}>
      <div class="halves">
        <${Field}
          label="Rule"
          name="rule"
          options=${rules.map(({ id }) => id)}
          value=${rule.id}
          onValue=${pick}
          hint=${rule.reason}
        />
        <${Field}
          label="For"
          name="principal"
          required
          options=${Object.fromEntries([["", "Choose a person"], ...whom])}
          hint="Recent callers, with those who were denied first."
        />
      </div>
      <div class="inline" key=${rule.id}>
        <${Field} label="Agent" name="agent" options=${Object.fromEntries([["", "any"], ...agents])} />
        <${Field}
          label="Days, up to ${rule.max_days}"
          name="days"
          type="number"
          min="1"
          max=${rule.max_days}
          value=${Math.min(7, rule.max_days)}
          required
        />
        <${Field}
          label="Uses, up to ${rule.max_uses}"
          name="uses"
          type="number"
          min="1"
          max=${rule.max_uses}
          value="1"
          required
        />
      </div>
      <${Field} label="Why" name="reason" rows="2" required maxlength="2000" />
      <${Field}
        label="Evidence"
        name="evidence"
        rows="2"
        required
        hint="One item a line, such as a ticket's address."
      />
    <//>
  `;
}

/** Read once, so that the lists do not move under the steward's choice. */
const Propose = () => html`
  <${Loaded} from=${useGet("exception-choices", {}, { once: true })}>
    ${(choices) => html`<${Proposing} choices=${choices} />`}
  <//>
`;

const Exceptions = ({ me }) => html`
  <${Paged}
    path="exceptions"
    empty="There are none. A rule admits exceptions only if the profile gives it a ceiling."
  >
    ${(items) => items.map((one) => html`<${Exception} key=${one.id} one=${one} me=${me} />`)}
  <//>
  ${
    me.is("steward") &&
    html`<${More} title="Propose an exception"><${Propose} /><//>`
  }
`;

const Corrections = ({ state, me }) => html`
  <${Paged}
    path="feedback"
    query=${{ state }}
    empty="No correction is ${words(state)}. One is made on a run's page, under Feedback."
  >
    ${(items) => items.map((one) => html`<${Remark} key=${one.id} remark=${one} me=${me} />`)}
  <//>
`;

function Circuits({ me }) {
  const open = useGet("circuits");
  const reset =
    (id) =>
    ({ reason }) =>
      post(at`circuits/${id}/reset`, { reason });
  return html`
    <${Loaded} from=${open}>
      ${({ items }) =>
        items.length
          ? items.map(
              (one) => html`
                <article class="record" key=${one.id}>
                  <p>
                    <${Who} is=${one.acting_for} />
                    ${" "}may not call ${one.agent_id} until${" "}
                    <${When} at=${one.open_until} />
                    .${" "} The last denial was${" "}
                    <${RunLink} id=${one.id} />
                    .
                  </p>
                  ${
                    me.is("steward") &&
                    (me.made(one.acting_for)
                      ? html`<${Notice}>This stops you, so another steward must lift it.<//>`
                      : html`<${Decide} buttons=${{ reset: "Let them go on" }} act=${reset(one.id)} />`)
                  }
                </article>
              `,
            )
          : html`<${Empty}>Nobody is stopped. A caller who is denied too often comes here.<//>`}
    <//>
  `;
}

const TABS = [
  { id: "waiting", name: "Waiting", List: Referrals, state: "waiting" },
  { id: "closed", name: "Ended", List: Referrals, state: "closed" },
  { id: "corrections", name: "Corrections", List: Corrections, state: "open" },
  { id: "cases", name: "Verified", List: Corrections, state: "verified" },
  { id: "exceptions", name: "Exceptions", List: Exceptions, overseers: true },
  { id: "circuits", name: "Stopped callers", List: Circuits, overseers: true },
];

export default function Reviews({ query, me }) {
  const tabs = TABS.filter((tab) => me.oversees || !tab.overseers);
  const tab = tabs.find(({ id }) => id === query.tab) ?? tabs[0];
  return html`
    <${Page} title="Reviews" about="What needs a second person. Nobody decides on their own work.">
      <${Tabs}
        label="Kind"
        current=${tab.id}
        tabs=${tabs.map((one) => ({ ...one, href: link("reviews", null, { tab: one.id }) }))}
      />
      <${Card} title=${tab.name}><${tab.List} key=${tab.id} state=${tab.state} me=${me} /><//>
    <//>
  `;
}
