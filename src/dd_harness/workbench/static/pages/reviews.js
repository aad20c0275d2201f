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

function Exception({ one, me, reload }) {
  const decide = (body) => post(at`exceptions/${one.id}`, body).then(reload);
  const own = me.made(one.proposed_by) || me.made({ principal_id: one.principal });
  const open = one.state === "proposed";
  const buttons = open && !own ? { approve: "Approve", reject: "Reject" } : { revoke: "Revoke" };
  return html`
    <article class="record">
      <header>
        <h3>${one.rule}</h3>
        <span class="quiet">for ${one.principal}</span>
        <${Badge} word=${one.state} />
      </header>
      <${Facts}
        of=${{
          Reason: html`<span class="text">${one.reason}</span>`,
          Evidence: html`<${List} items=${one.evidence} />`,
          Agent: one.agent,
          Used: html`
            ${one.used} of ${one.uses} times, until${" "}
            <${When} at=${one.expires_at} />
          `,
          "Proposed by": html`<${Who} is=${one.proposed_by} />`,
        }}
      />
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
        (open || one.state === "approved") &&
        html`<${Decide} key=${one.state} buttons=${buttons} act=${decide} />`
      }
    </article>
  `;
}

function Exceptions({ me }) {
  const [round, setRound] = useState(0);
  async function propose({ days, uses, evidence, agent, ...named }) {
    await post("exceptions", {
      ...named,
      agent: agent || null,
      days: +days,
      uses: +uses,
      evidence: lines(evidence),
    });
    setRound(round + 1);
    return "Proposed. Another steward must approve it.";
  }
  return html`
    <${Paged}
      key=${round}
      path="exceptions"
      empty="There are none. A rule admits exceptions only if the profile gives it a ceiling."
    >
      ${(items, reload) =>
        items.map(
          (one) => html`<${Exception} key=${one.id} one=${one} me=${me} reload=${reload} />`,
        )}
    <//>
    ${
      me.is("steward") &&
      html`
        <${More} title="Propose an exception">
          <${Form} act=${propose} buttons=${{ propose: "Propose" }}>
            <div class="inline">
              <${Field} label="Rule's id" name="rule" required />
              <${Field} wide label="Principal's id" name="principal" required />
              <${Field} label="Agent, if just one" name="agent" />
              <${Field}
                label="Days"
                name="days"
                type="number"
                min="1"
                max="366"
                value="7"
                required
              />
              <${Field} label="Uses" name="uses" type="number" min="1" value="1" required />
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
        <//>
      `
    }
  `;
}

const Corrections = ({ state, me }) => html`
  <${Paged}
    path="feedback"
    query=${{ state }}
    empty="No correction is ${words(state)}. One is made on a run's page, under Feedback."
  >
    ${(items, reload) =>
      items.map(
        (remark) => html`<${Remark} key=${remark.id} remark=${remark} me=${me} reload=${reload} />`,
      )}
  <//>
`;

function Circuits({ me }) {
  const open = useGet("circuits");
  const reset =
    (id) =>
    ({ reason }) =>
      post(at`circuits/${id}/reset`, { reason }).then(open.reload);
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
                    html`<${Decide} buttons=${{ reset: "Let them go on" }} act=${reset(one.id)} />`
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
