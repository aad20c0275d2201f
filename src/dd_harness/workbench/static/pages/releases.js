import { at, post } from "../api.js";
import { sentence } from "../format.js";
import { Badge, Card, Empty, List, More, Notice, Page, Table, When, Who } from "../parts/basics.js";
import { Action, Decide, Field, Form } from "../parts/forms.js";
import { Loaded, Paged, useGet } from "../parts/loading.js";
import { Scores } from "../parts/scores.js";
import { Value } from "../parts/value.js";
import { link } from "../router.js";
import { html, useState } from "../view.js";

const ACTS = { publish: "publication", rollback: "rollback", withdraw: "withdrawal" };

const Measured = ({ of }) => html`
  <${Badge}
    word=${!of ? "not evaluated" : !of.evaluation ? "not ended" : of.passed ? "passed" : "failed"}
  />
`;

const ReleaseLink = ({ id }) => html`<a class="mono" href=${link("releases", id)}>${id}</a>`;

function Report({ id }) {
  const report = useGet(at`evaluations/${id}`, {}, { once: true });
  return html`
    <${Loaded} from=${report}>
      ${(data) => html`
        <${Scores} report=${data} />
        <p><a href=${link("evaluations", id)}>See its cases</a></p>
      `}
    <//>
  `;
}

function Publishing({ release, me }) {
  const [warnings, setWarnings] = useState([]);
  async function act(action, body) {
    setWarnings((await post(at`releases/${release.id}/${action}`, body)).warnings);
  }
  const rollBack = ({ decision, reason }) =>
    act("rollback", { reason, withdraw: decision === "withdraw" });
  const earlier = release.rolls_back_to;
  const ways = {
    ...(earlier && { back: `Roll back to ${earlier}` }),
    withdraw: "Withdraw, leaving none",
  };
  return html`
    <p role="status">
      ${
        release.in_force === release.id
          ? "This release is in force."
          : release.in_force
            ? html`The release in force is <${ReleaseLink} id=${release.in_force} />.`
            : "No release is in force."
      }
    </p>
    ${release.changes.map(
      (change) => html`
        <p>
          <${Badge}
            word=${change.release === release.id ? "went live" : "ceased"}
            tone=${change.release === release.id ? "good" : "plain"}
          />
          ${" "} in a ${ACTS[change.action]} by${" "}
          <${Who} is=${change.by} />
          ,${" "}
          <${When} at=${change.at} />
          .${" "}
          <span class="text">${change.reason}</span>
        </p>
      `,
    )}
    ${
      warnings.length > 0 &&
      html`
        <${Notice} tone="warn" title="About what is now in force"><${List} items=${warnings} /><//>
      `
    }
    ${
      release.state === "published"
        ? me.is("publisher") &&
          html`
            <${More} title="Take it out of force">
              <div class="stack">
                ${
                  !earlier &&
                  html`<p>It replaced no release, so there is none to roll back to.</p>`
                }
                <${Decide} act=${rollBack} buttons=${ways} />
              </div>
            <//>
          `
        : release.why_not
          ? html`<${Notice} title="You cannot publish this now">${sentence(release.why_not)}<//>`
          : html`
              <${Form}
                act=${({ reason }) => act("publish", { reason: reason.trim() || null })}
                buttons=${{ publish: "Publish" }}
              >
                <${Field}
                  label="Reason"
                  name="reason"
                  rows="2"
                  maxlength="2000"
                  hint="Optional. New runs use the release at once."
                />
              <//>
            `
    }
  `;
}

function Changes({ release }) {
  const { against, statements, loosens, as_published, earlier, warnings } = release;
  const base = against ? html`release <${ReleaseLink} id=${against} />` : "the server's files";
  const rest = statements.filter((one) => !loosens.includes(one));
  return html`
    <${Card}
      title=${as_published ? "What it changed" : "What it changes"}
      aside=${html`<span>Against ${base}, in force ${as_published ? "before it" : "now"}.</span>`}
    >
      ${
        release.note &&
        html`<p class="statement text">${release.note}</p>`
      }
      ${
        loosens.length > 0 &&
        html`<${Notice} tone="warn" title="These may loosen a safeguard"><${List} items=${loosens} /><//>`
      }
      ${
        rest.length > 0 &&
        html`<${List} items=${rest} />`
      }
      ${
        statements.length === 0 &&
        html`<p class="quiet">It freezes that configuration just as it is.</p>`
      }
      ${
        warnings.length > 0 &&
        html`<${Notice} tone="warn" title="Perhaps a slip"><${List} items=${warnings} /><//>`
      }
      ${earlier.map(
        (one) => html`
          <p class="quiet">
            <${Who} is=${one.by} /> proposed the same before, <${When} at=${one.at} />.${" "}
            <span class="text">${one.note}</span>
          </p>
        `,
      )}
      <${More} title="All that it freezes"><${Value} of=${release.manifest} /><//>
    <//>
  `;
}

function Content({ release, me }) {
  const { id, measured, state } = release;
  return html`
    <${Changes} release=${release} />
    <${Card}
      title="Evaluation"
      aside=${html`<${Measured} of=${measured} />`}
    >
      ${
        measured?.reasons.length > 0 &&
        html`
          <${Notice} tone="bad" title="Why it did not pass">
            <${List} items=${measured.reasons} />
          <//>
        `
      }
      ${
        measured?.notes.length > 0 &&
        html`<${Notice} title="What did not count"><${List} items=${measured.notes} /><//>`
      }
      ${
        measured?.evaluation
          ? html`<${Report} id=${measured.evaluation} />`
          : html`<${Empty}>It must pass the deployment's cases before it can be published.<//>`
      }
      ${
        state !== "published" &&
        me.is("steward", "publisher") &&
        html`
          <div class="row">
            <${Action}
              main=${!measured}
              busy="Running the cases…"
              act=${() => post(at`releases/${id}/evaluate`)}
            >
              ${measured ? "Evaluate again" : "Evaluate"}
            <//>
          </div>
        `
      }
    <//>
    <${Card} title="Publication"><${Publishing} release=${release} me=${me} /><//>
  `;
}

function Release({ id, me }) {
  const loaded = useGet(at`releases/${id}`);
  const release = loaded.data;
  const about =
    release &&
    html`
      <${Badge} word=${release.state} />
      ${" "}${release.policy_bundle_ref} · proposed by${" "}
      <${Who} is=${release.proposed_by} />
      ${" "}·${" "}
      <${When} at=${release.proposed_at} />
    `;
  return html`
    <${Page}
      title="Release ${id}"
      about=${about}
      back=${{ name: "Releases", href: link("releases") }}
    >
      <${Loaded} from=${loaded}>
        ${() => html`<${Content} release=${release} me=${me} />`}
      <//>
    <//>
  `;
}

export default function Releases({ id, me }) {
  if (id)
    return html`<${Release} id=${id} me=${me} />`;
  return html`
    <${Page}
      title="Releases"
      about="A frozen configuration: one person proposes it, cases measure it, another person publishes it."
    >
      <${Card}>
        <${Paged}
          path="releases"
          empty=${html`
            There are none yet. A steward proposes one from the${" "}
            <a href=${link("profile")}>profile</a>
            .
          `}
        >
          ${(items) => html`
            <${Table}
              label="Releases"
              rows=${items}
              columns=${{
                Release: (one) => html`<${ReleaseLink} id=${one.id} />`,
                State: (one) => html`<${Badge} word=${one.state} />`,
                Evaluation: (one) => html`<${Measured} of=${one.measured} />`,
                Note: (one) => html`<span class="text">${one.note}</span>`,
                "Proposed by": (one) => html`<${Who} is=${one.proposed_by} />`,
                When: (one) => html`<${When} at=${one.proposed_at} />`,
              }}
            />
          `}
        <//>
      <//>
    <//>
  `;
}
