import { post, Problem } from "../api.js";
import { count, number } from "../format.js";
import { Badge, Card, Hash, More, Notice, Page, RunLink, Table, When } from "../parts/basics.js";
import { merged, useKept } from "../parts/draft.js";
import { Field, Form } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { Agents, Approvals, Roles, Rules, tidied } from "../parts/profile-forms.js";
import { Value } from "../parts/value.js";
import { go, link } from "../router.js";
import { html, useRef, useState } from "../view.js";

const IN_FORMS = [
  "profile_id",
  "version",
  "agents",
  "actions_requiring_approval",
  "roles",
  "rules",
];
const RUNS = { n500: "the newest 500 runs", n5000: "the newest 5,000 runs" };

const nextVersion = (version) => (/^\d+$/.test(version) ? String(+version + 1) : version);

function Consequences({ found: { same, different, unreplayable, items, warnings } }) {
  const compared = same + different;
  return html`
    <${Notice}
      role="status"
      tone=${different ? "warn" : compared ? "good" : "plain"}
      title=${compared ? `${number(different)} of ${count(compared, "run")} would have gone otherwise` : "There is no run to try it on"}
    >
      ${unreplayable > 0 && `${number(unreplayable)} more could not be replayed. `}
      ${different > items.length && `The newest ${items.length} are listed.`}
      ${warnings.map(
        (warning) => html`<p>Perhaps a slip: ${warning}.</p>`,
      )}
    <//>
    ${
      items.length > 0 &&
      html`
        <${Table}
          label="Runs that would have gone otherwise"
          rows=${items}
          columns=${{
            Run: (one) => html`<${RunLink} id=${one.invocation_id} />`,
            Agent: (one) => one.agent_id,
            Began: (one) => html`<${When} at=${one.started} />`,
            "As it is now": (one) => html`<${Badge} word=${one.was} />`,
            "Would be": (one) => html`<${Badge} word=${one.would_be} />`,
            Why: (one) => html`<span class="text">${one.why}</span>`,
          }}
        />
      `
    }
  `;
}

/** The fields stand outside the forms that send them, so the browser does not check them itself. */
function checkFilled(fields) {
  const wrong = fields.querySelector("input:invalid, textarea:invalid");
  if (!wrong) return;
  wrong.reportValidity();
  const field = `${wrong.closest("fieldset").ariaLabel}: “${wrong.labels[0].textContent}”`;
  const detail = wrong.value ? `${field}: ${wrong.validationMessage}` : `${field} is empty`;
  throw new Problem(0, { title: "The draft is not complete", detail });
}

function Editor({ inForce: { document: original, policy_digest: digest, agents }, me }) {
  const [kept, keep] = useKept(me);
  const [tried, setTried] = useState({});
  const fields = useRef();
  const now = kept ?? { of: digest, base: original, draft: original };
  const { draft } = now;
  const stale = now.of !== digest;
  const change = (keys) => keep({ ...now, draft: { ...draft, ...keys } });
  const carryOver = () =>
    keep({ of: digest, base: original, draft: merged(now.base, draft, original), note: now.note });
  const trial = JSON.stringify([digest, draft]);
  async function replay({ runs }) {
    checkFilled(fields.current);
    const found = await post("profile/replay", { profile: tidied(draft), runs: +runs.slice(1) });
    setTried({ trial, found });
  }
  async function propose({ version, note }) {
    checkFilled(fields.current);
    const release = await post("releases", {
      base: "current",
      edited_from: now.of,
      profile: { ...tidied(draft), version },
      note,
    });
    keep(null);
    go(link("releases", release.id));
  }
  const rest = Object.entries(original).filter(([key]) => !IN_FORMS.includes(key));
  const parts = { draft, change, known: agents, original };
  return html`
    ${
      kept &&
      html`
        <${Notice}
          tone=${stale ? "warn" : "info"}
          title=${stale ? "The profile has changed since you began this draft" : "This is a draft, and nothing is in force until it is published"}
        >
          <p>
            ${stale ? "Proposing it as it is would undo that change." : "It is kept in this browser until you propose or discard it."}
          </p>
          <div class="row">
            ${
              stale &&
              html`<button type="button" onClick=${carryOver}>Make my changes to the new profile</button>`
            }
            <button type="button" class="link" onClick=${() => keep(null)}>Discard the draft</button>
          </div>
        <//>
      `
    }
    <fieldset ref=${fields} class="stack" disabled=${!me.oversees} aria-label="The profile">
      <${Agents} ...${parts} />
      <${Approvals} ...${parts} />
      <${Roles} ...${parts} />
      <${Rules} ...${parts} />
    </fieldset>
    ${
      rest.length > 0 &&
      html`
        <${Card}>
          <${More} title="The rest of the profile, which stays as it is">
            <${Value} of=${Object.fromEntries(rest)} />
          <//>
        <//>
      `
    }
    ${
      me.oversees &&
      !stale &&
      html`
        <${Card}
          title="What would have gone otherwise"
          aside="Stored runs are judged under the draft and under what is in force. No agent is called."
        >
          <${Form}
            inline
            act=${replay}
            buttons=${{ replay: "Try it on past runs" }}
            busy="Replaying…"
          >
            <${Field} label="Among" name="runs" options=${RUNS} />
          <//>
          ${
            tried.trial === trial &&
            html`<${Consequences} found=${tried.found} />`
          }
        <//>
      `
    }
    ${
      me.is("steward") &&
      !stale &&
      html`
        <${Card}
          title="Propose it as a release"
          aside="It is then evaluated, and another person publishes it."
        >
          <${Form} act=${propose} buttons=${{ propose: "Propose" }}>
            <${Field}
              label="Version"
              name="version"
              value=${now.version ?? nextVersion(original.version)}
              onValue=${(version) => keep({ ...now, version })}
              required
            />
            <${Field}
              label="What changes, and why"
              name="note"
              value=${now.note}
              onValue=${(note) => keep({ ...now, note })}
              rows="2"
              required
              maxlength="2000"
            />
          <//>
        <//>
      `
    }
  `;
}

export default function Profile({ me }) {
  const profile = useGet("profile");
  const { policy_bundle_ref: ref, policy_digest: digest, release } = profile.data ?? {};
  const from = release
    ? html`<a href=${link("releases", release)}>release ${release}</a>`
    : "the server's files";
  return html`
    <${Page}
      title="Profile"
      about=${
        ref &&
        html`
          In force: ${ref}${" "}
          <${Hash} of=${digest} />
          , from ${from}.
        `
      }
    >
      <${Loaded} from=${profile}>
        ${(data) => html`<${Editor} inForce=${data} me=${me} />`}
      <//>
    <//>
  `;
}
