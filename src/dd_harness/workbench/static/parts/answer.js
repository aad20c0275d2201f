// What a run answered, beside the records that it cites; or why it did not.
import { at } from "../api.js";
import { sentence } from "../format.js";
import { link } from "../router.js";
import { html } from "../view.js";
import { Badge, Card, Empty, Hash, More, Notice, RunLink, Table } from "./basics.js";
import { Claims, Marked, NotChecked } from "./claims.js";
import { Loaded, useGet } from "./loading.js";
import { isAside, partsIn, Speech, speechOf } from "./speech.js";
import { Parts, Value } from "./value.js";

const MEANINGS = {
  verified: "The record is the same as the pinned copy. That says nothing of the answer's sentences.",
  witnessed: "The harness served it to the agent itself.",
  claimed: "The agent says that it read it.",
  unresolved: "Its source is not pinned here, so it was not compared.",
  missing: "The pinned copy has no such record.",
  mismatch: "What the agent gave or quoted differs from the pinned record.",
};
const MESSAGE = "/payload/message_text";
const PLUMBING = ["grounded_on", "schema_class"];

export const slugOf = (envelope) => envelope?.problem?.type.split("/").pop();

/** `grounded_on` may stand at any depth. A withheld payload may have any shape. */
function references(value) {
  if (!value || typeof value !== "object") return [];
  const own = Array.isArray(value.grounded_on)
    ? value.grounded_on.filter((ref) => ref?.source_id)
    : [];
  return [...own, ...Object.values(value).flatMap(references)];
}

const quotesOf = (payload, id) =>
  references(payload)
    .filter((ref) => ref.source_id === id && typeof ref.quote === "string")
    .map((ref) => ref.quote);

/** As JSON, with the characters that would be invisible, or would reorder the rest, escaped. */
function Arguments({ of }) {
  const unit = (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const text = JSON.stringify(of, null, 2).replaceAll(/\p{Cf}/gu, (found) =>
    found.split("").map(unit).join(""),
  );
  return html`
    <pre>${text}</pre>
    ${
      text.includes(" removed]") &&
      html`<p class="quiet">Where the ledger removed personal data, the tool may get the real value.</p>`
    }
  `;
}

/** All of it but its class, since a steward may approve what this shows. Arguments are exact. */
export function Input({ request: { message, input, tool_of } }) {
  if (tool_of) return html`<${Arguments} of=${input} />`;
  const { schema_class, ...fields } = input ?? {};
  return message?.parts
    ? html`<${Parts} of=${message.parts} />`
    : html`<${Value} of=${fields} />`;
}

/** A workflow waits for the reviews of its steps; any other run for its own. */
const ReviewLinks = ({ envelope }) =>
  (envelope.awaits ?? [envelope.invocation_id]).map(
    (id) => html`
      <a href=${link("reviews", id)}>Open the review</a>${" "}
    `,
  );

export const Waits = ({ envelope }) => html`
  <${Notice} tone="warn" title="It waits for a steward">
    ${envelope.outcome.statement}${" "}
    <${ReviewLinks} envelope=${envelope} />
  <//>
`;

const WhyNot = ({ problem }) => html`
  <${Notice} tone="bad" title=${problem.title}>
    <p>
      ${sentence(problem.detail)} ${problem.instead} ${problem.retryable && "It may work if it is sent again."}
    </p>
  <//>
`;

/** Why a run failed, and whatever its caller had been told by then. */
export function Unanswered({ run: { envelope, reply, carried } }) {
  const [speech, { statement }] = [speechOf(reply, carried), envelope.outcome];
  const remark = statement !== envelope.problem.detail && statement;
  return html`
    <${WhyNot} problem=${envelope.problem} />
    ${
      (remark || partsIn(speech).length > 0) &&
      html`
        <div class="record">
          <p class="quiet small">What the agent said before the run ended. It is not a checked answer.</p>
          ${remark && html`<p class="text">${remark}</p>`}
          <${Speech} ...${speech} />
        </div>
      `
    }
  `;
}

/** A plain agent's answer is one text, which the harness has put together. */
export function Message({ payload: { message_text: text, parts }, claims, history = [] }) {
  const thoughts = history.flatMap((message) => message.parts).filter(isAside);
  return html`
    ${text && html`<div><${Marked} text=${text} place=${MESSAGE} claims=${claims} /></div>`}
    <${Speech} messages=${[{ parts: thoughts }]} artifacts=${[{ parts }]} />
  `;
}

export function Said({ run }) {
  const { outcome, payload, problem, checks, grounding_mode } = run.envelope;
  const { claims = [] } = checks;
  if (problem) return html`<${Unanswered} run=${run} />`;
  if (!grounding_mode && payload?.schema_class === "Message")
    return html`<${Message} payload=${payload} claims=${claims} history=${run.reply?.history} />`;
  return html`
    ${
      outcome.statement &&
      html`
        <p class="statement">
          <${Marked} text=${outcome.statement} place="/outcome/statement" claims=${claims} />
        </p>
      `
    }
    ${
      outcome.degraded &&
      html`
        <p>
          <${Badge} word="degraded" />
          ${" "}An optional part is lacking.
        </p>
      `
    }
    ${
      payload &&
      html`<${Value} of=${payload} without=${PLUMBING} />`
    }
  `;
}

function Citation({ id, snapshot, check, children }) {
  const marks = [check?.status, check?.retrieval].filter(Boolean);
  return html`
    <article class="record">
      <header>
        <h3>${id}</h3>
        <span class="quiet">${snapshot}</span>
        ${marks.map(
          (word) => html`<${Badge} word=${word} title=${MEANINGS[word]} />`,
        )}
      </header>
      ${children}
      <p class="quiet small">${marks.map((word) => MEANINGS[word]).join(" ")}</p>
    </article>
  `;
}

function Citations({ envelope: { evidence = [], payload, checks, grounding_mode } }) {
  const own = [...new Set(references(payload).map((ref) => ref.source_id))].filter((id) =>
    /^(input|invocation):/.test(id),
  );
  const results = evidence.filter((item) => item.tool);
  if (!checks.sources.length && !own.length && !results.length)
    return html`<${Empty}>${grounding_mode ? "It cites no record." : "It read nothing through the harness."}<//>`;
  return html`
    ${checks.sources.map((check) => {
      const { source_id: id, snapshot_ref: snapshot } = check;
      const item = evidence.find((one) => one.source_id === id && one.snapshot_ref == snapshot);
      const quotes = quotesOf(payload, id);
      return html`
        <${Citation} id=${id} snapshot=${snapshot} check=${check}>
          ${
            item?.content == null
              ? quotes.map(
                  (quote) => html`<p><mark>${quote}</mark></p>`,
                )
              : html`<${Value} of=${item.content} quotes=${quotes} />`
          }
        <//>
      `;
    })}
    ${results.map(
      ({ tool, retrieval, content }) => html`
        <${Citation} id=${tool} snapshot="a tool's result" check=${{ retrieval }}>
          ${
            content == null
              ? html`<${Empty}>It is too large to be listed here.<//>`
              : html`<${Value} of=${content.text ?? content.data ?? content} />`
          }
        <//>
      `,
    )}
    ${own.map((id) =>
      id.startsWith("input:")
        ? html`<p>It rests on the request itself.</p>`
        : html`
            <p>
              It rests on the child run${" "}
              <${RunLink} id=${id.slice("invocation:".length)} />
              .
            </p>
          `,
    )}
  `;
}

export const Answer = ({ run, run: { envelope } }) => html`
  ${
    envelope.outcome.final &&
    envelope.awaits &&
    html`
      <${Notice} tone="warn" title="A tool call was left for a steward">
        It was not made during this run.${" "}
        <${ReviewLinks} envelope=${envelope} />
      <//>
    `
  }
  <div class="halves">
    <${Card} title="Answer" aside=${envelope.grounding_mode && envelope.payload?.schema_class}>
      <${Said} run=${run} />
      <${NotChecked} check=${envelope.checks.claims_check} />
    <//>
    <${Card} title=${envelope.grounding_mode ? "Cited records" : "What was read"}>
      <${Citations} envelope=${envelope} />
    <//>
  </div>
  <${Claims}
    claims=${envelope.checks.claims}
    evidence=${envelope.evidence}
    check=${envelope.checks.claims_check}
  />
`;

export const Findings = ({ findings }) => html`
  <${Table}
    label="Findings"
    rows=${findings}
    columns=${{
      Rule: (one) => html`
        <span class="badge ${one.severity === "error" ? "bad" : "warn"}">${one.rule}</span>
      `,
      Where: (one) => html`<code>${one.place}</code>`,
      Why: (one) => sentence(one.cause),
      Remedy: (one) => sentence(one.remedy),
      Found:
        findings.some((one) => one.found) &&
        ((one) =>
          one.found &&
          html`<${Value} of=${one.found} />`),
    }}
  />
`;

function Pinned({ check, quotes }) {
  const found = useGet(at`sources/${check.snapshot_ref}/records`, { source_id: check.source_id });
  const search = link("sources", check.snapshot_ref, { q: check.source_id });
  if (found.error?.status === 404)
    return html`<${Empty}>This source is not pinned for you now.<//>`;
  return html`
    <${Loaded} from=${found}>
      ${({ items: [record] }) =>
        record
          ? html`
              <${Value} of=${record.content} quotes=${quotes} />
              <p class="quiet small">
                Hash${" "}
                <${Hash} of=${record.content_hash} />
              </p>
            `
          : html`
              <${Empty}>
                No record has this id.${" "}
                <a href=${search}>Search the source</a>
              <//>
            `}
    <//>
  `;
}

/** For an auditor or a steward: what the agent said, and what it cited against what is pinned. */
export function Withheld({ envelope, withheld: { reply, sources = [], found, late } }) {
  const speech = speechOf(reply);
  const parts = partsIn(speech);
  const result = parts.find((part) => part.data?.result)?.data.result;
  const evidence = Array.isArray(result?.evidence) ? result.evidence : [];
  if (!parts.length && !found && !late.length) return null;
  return html`
    <${Card} title="What was withheld" aside="The caller saw none of this. Do not rely on it.">
      ${
        result
          ? [result.outcome?.statement, result.payload].map(
              (said) =>
                said != null &&
                html`<${Value} of=${said} without=${PLUMBING} />`,
            )
          : html`<${Speech} ...${speech} />`
      }
      ${
        found &&
        html`<${Value} of=${found} />`
      }
      ${sources.map((check, position) => {
        // By its place, since two items may bear one id. The envelope lists the same checks.
        const place = envelope.checks.sources[position]?.place ?? "";
        const item = evidence[place.match(/^\/evidence\/(\d+)$/)?.[1]];
        const quotes = quotesOf(result?.payload, check.source_id);
        return html`
          <${Citation} id=${check.source_id} snapshot=${check.snapshot_ref} check=${check}>
            <div class="halves">
              <div>
                <h4>As cited</h4>
                ${
                  item?.content == null
                    ? html`<${Empty}>The agent gave only the id.<//>`
                    : html`
                        <${Value} of=${item.content} quotes=${quotes} />
                        <p class="quiet small">
                          Hash${" "}
                          <${Hash} of=${String(item.content_hash)} />
                        </p>
                      `
                }
                ${quotes.map(
                  (quote) => html`
                    <p>
                      Quoted:${" "}
                      <q class="text">${quote}</q>
                    </p>
                  `,
                )}
              </div>
              <div>
                <h4>As pinned now</h4>
                ${
                  check.snapshot_ref
                    ? html`<${Pinned} check=${check} quotes=${quotes} />`
                    : html`<${Empty}>The agent named no source.<//>`
                }
              </div>
            </div>
          <//>
        `;
      })}
      ${
        reply &&
        html`<${More} title="The whole reply"><${Value} of=${reply} /><//>`
      }
      ${
        late.length > 0 &&
        html`<${More} title="Answers that came too late"><${Value} of=${late} /><//>`
      }
    <//>
  `;
}
