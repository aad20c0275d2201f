import { post } from "../api.js";
import { count, number } from "../format.js";
import { Badge, Card, Hash, More, Notice, Page, RunLink, Table, When } from "../parts/basics.js";
import { Field, Form } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { Agents, Approvals, Roles, Rules, tidied } from "../parts/profile-forms.js";
import { Value } from "../parts/value.js";
import { go, link } from "../router.js";
import { html, useEffect, useState } from "../view.js";

const IN_FORMS = [
  "profile_id",
  "version",
  "agents",
  "actions_requiring_approval",
  "roles",
  "rules",
];
const RUNS = { n500: "the newest 500 runs", n5000: "the newest 5,000 runs" };

/** By who is signed in, so that a draft outlasts a look at another page and not a change of identity. */
const drafts = new WeakMap();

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
            Was: (one) => html`<${Badge} word=${one.was} />`,
            "Would be": (one) => html`<${Badge} word=${one.would_be} />`,
            Why: (one) => html`<span class="text">${one.why}</span>`,
          }}
        />
      `
    }
  `;
}

function Editor({ inForce: { document: original, policy_digest: digest, agents }, me }) {
  const [kept, setKept] = useState(drafts.get(me));
  const [tried, setTried] = useState({});
  const keep = (next) => (drafts.set(me, next), setKept(next));
  const draft = kept?.draft ?? original;
  const change = (keys) => keep({ of: kept?.of ?? digest, draft: { ...draft, ...keys } });
  useEffect(() => {
    const warn = (event) => drafts.get(me) && event.preventDefault();
    addEventListener("beforeunload", warn);
    return () => removeEventListener("beforeunload", warn);
  }, []);
  async function replay({ runs }) {
    setTried({
      draft,
      found: await post("profile/replay", { profile: tidied(draft), runs: +runs.slice(1) }),
    });
  }
  async function propose({ version, note }) {
    const release = await post("releases", {
      base: "current",
      profile: { ...tidied(draft), version },
      note,
    });
    keep(undefined);
    go(link("releases", release.id));
  }
  const rest = Object.entries(original).filter(([key]) => !IN_FORMS.includes(key));
  const parts = { draft, change, known: agents, original };
  return html`
    ${
      kept &&
      html`
        <${Notice}
          tone=${kept.of === digest ? "info" : "warn"}
          title=${kept.of === digest ? "This is a draft, and nothing is in force until it is published" : "The profile has changed since you began this draft"}
        >
          <button type="button" class="link" onClick=${() => keep(undefined)}>
            Discard the draft
          </button>
        <//>
      `
    }
    <fieldset class="stack" disabled=${!me.oversees} aria-label="The profile">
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
      html`
        <${Card}
          title="What would have gone otherwise"
          aside="Stored runs are judged again. No agent is called."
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
            tried.draft === draft &&
            html`<${Consequences} found=${tried.found} />`
          }
        <//>
      `
    }
    ${
      me.is("steward") &&
      html`
        <${Card}
          title="Propose it as a release"
          aside="It is then evaluated, and another person publishes it."
        >
          <${Form} act=${propose} buttons=${{ propose: "Propose" }}>
            <${Field}
              label="Version"
              name="version"
              value=${nextVersion(original.version)}
              required
            />
            <${Field}
              label="What changes, and why"
              name="note"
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
