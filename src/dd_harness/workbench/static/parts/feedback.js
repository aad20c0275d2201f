// Ratings and corrections: giving them, and verifying them.
import { at, post, Problem } from "../api.js";
import { lines, sentence } from "../format.js";
import { html } from "../view.js";
import { Input, Said } from "./answer.js";
import { Badge, Card, More, Notice, RunLink, When, Who } from "./basics.js";
import { Action, Decide, Field, Form } from "./forms.js";
import { Loaded, useGet } from "./loading.js";
import { Value } from "./value.js";

const given = (expect) =>
  Object.fromEntries(
    Object.entries(expect).filter(([, value]) => value !== null && JSON.stringify(value) !== "{}"),
  );

function Exchange({ id }) {
  return html`
    <${Loaded} from=${useGet(at`runs/${id}`, {}, { once: true })}>
      ${({ request, envelope, reply, carried }) =>
        request &&
        html`
          <div class="halves">
            <div class="stack"><h4>The question</h4><${Input} request=${request} /></div>
            <div class="stack"><h4>The answer</h4><${Said} run=${{ envelope, reply, carried }} /></div>
          </div>
        `}
    <//>
  `;
}

function Contradicted({ id }) {
  return html`
    <${Notice} tone="warn" title="It contradicts a verified correction">
      <${Loaded} from=${useGet(at`feedback/${id}`)}>
        ${(other) => html`
          <p>
            Reject this one, or first retire that of <${Who} is=${other.by} /> on${" "}
            <${RunLink} id=${other.invocation_id} />, which expects:
          </p>
          <${Value} of=${given(other.expect)} />
        `}
      <//>
    <//>
  `;
}

/** `onItsRun` where the page shows the question and the answer already. */
export function Remark({ remark, me, onItsRun }) {
  const decide = (body) => post(at`feedback/${remark.id}`, body);
  const { contradicts, left_out } = remark;
  return html`
    <article class="record">
      <header>
        <h3>
          ${remark.expect ? "Correction" : remark.rating === "up" ? "Helpful" : "Not helpful"}
        </h3>
        <span class="quiet">
          <${RunLink} id=${remark.invocation_id} />
          ${" "}of ${remark.agent_id} ·${" "}
          <${Who} is=${remark.by} />
          ${" "}·${" "}
          <${When} at=${remark.at} />
        </span>
        ${
          remark.expect &&
          html`<${Badge} word=${remark.state} />`
        }
      </header>
      ${
        !onItsRun &&
        html`<${Exchange} id=${remark.invocation_id} />`
      }
      ${
        remark.comment &&
        html`<p class="text">${remark.comment}</p>`
      }
      ${
        remark.expect &&
        html`
          <h4>It should have been</h4>
          <${Value} of=${given(remark.expect)} />
        `
      }
      ${contradicts.map((id) => html`<${Contradicted} key=${id} id=${id} />`)}
      ${
        left_out &&
        html`<${Notice} title="Releases are not measured on it">${sentence(left_out)}<//>`
      }
      ${remark.steps.map(
        (step) => html`
          <p class="quiet">
            <${Who} is=${step.by} />
            ${" "}chose to ${step.action}: ${step.reason ?? step.release}
          </p>
        `,
      )}
      ${
        remark.state === "open" &&
        me.is("steward") &&
        (me.made(remark.by)
          ? html`<${Notice}>You reported this, so another steward must verify it.<//>`
          : html`
              <${Decide}
                buttons=${{ ...(!contradicts.length && { verify: "Verify" }), reject: "Reject" }}
                act=${decide}
                hint=${left_out || contradicts.length ? undefined : "Once verified, releases are measured on it."}
              />
            `)
      }
      ${
        ["verified", "resolved"].includes(remark.state) &&
        me.is("steward") &&
        !me.made(remark.by) &&
        html`
          <${More} title="It no longer holds">
            <${Decide} buttons=${{ retire: "Retire" }} act=${decide} />
          <//>
        `
      }
    </article>
  `;
}

/** See `why_no_case` in the harness, which refuses the correction. */
function whyNoCase({ task_id, project, message }) {
  if (task_id) return "A later turn of a task cannot be corrected. Rate it, or correct the first.";
  if (project || message?.parts?.some((part) => !("text" in part)))
    return "A run with files, data parts or a project can be rated, but not corrected.";
}

export function Feedback({ id, request, me }) {
  const whyNot = whyNoCase(request);
  const remarks = useGet("feedback", { run: id, limit: 200 });
  const send = (body) => post(at`runs/${id}/feedback`, body);
  async function correct({ outcome, cited, comment }) {
    const expect = { ...(outcome && { outcome }), ...(cited.trim() && { cited: lines(cited) }) };
    if (!Object.keys(expect).length) {
      const detail = "Choose the right outcome, or name the records to cite";
      throw new Problem(0, { title: "Nothing is corrected yet", detail });
    }
    await send({ expect, comment: comment.trim() || null });
    return "Sent. A steward will look at it.";
  }
  const outcomes = {
    "": "any",
    succeeded: "an answer",
    abstained: "an abstention",
    referred: "a referral",
    failed: "a refusal or failure",
  };
  return html`
    <${Card} title="Feedback">
      <div class="row">
        <${Action} act=${() => send({ rating: "up" })}>Helpful<//>
        <${Action} act=${() => send({ rating: "down" })}>Not helpful<//>
      </div>
      ${
        whyNot
          ? html`<p class="quiet">${whyNot}</p>`
          : html`
              <${More} title="Say what the answer should have been">
                <${Form} act=${correct} buttons=${{ send: "Send correction" }}>
                  <${Field} label="The right outcome" name="outcome" options=${outcomes} />
                  <${Field} label="The records to cite" name="cited" rows="2" hint="One id a line." />
                  <${Field} label="Comment" name="comment" rows="2" maxlength="2000" />
                <//>
              <//>
            `
      }
      <${Loaded} from=${remarks}>
        ${({ items }) =>
          items.map(
            (remark) => html`
              <${Remark} key=${remark.id} remark=${remark} me=${me} onItsRun />
            `,
          )}
      <//>
    <//>
  `;
}
