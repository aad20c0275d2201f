// An answer's sentences with their verdicts, each beside the passage that it was compared with.
import { count, sentence } from "../format.js";
import { html } from "../view.js";
import { Badge, Card, Notice, toneOf } from "./basics.js";

const MEANINGS = {
  supported: "A model judges that the passage says this.",
  unclear: "A model cannot tell whether the passage says this.",
  unchecked: "No number, date or identifier in it is new. Whether it follows was not judged.",
};
const UNCHECKED = {
  "no-evidence": "This run had no evidence, so no sentence of the answer was checked.",
  "too-large": "The answer or its evidence was too large, so no sentence of it was checked.",
};

/** The text at `place`, with each claim marked. Their offsets count code points. */
export function Marked({ text, place, claims = [] }) {
  const letters = Array.from(text);
  const pieces = [];
  let done = 0;
  for (const { start, end, verdict } of claims.filter((claim) => claim.place === place)) {
    if (start < done) continue;
    const said = letters.slice(start, end).join("");
    pieces.push(
      letters.slice(done, start).join(""),
      html`<span class="claim ${verdict} ${toneOf(verdict)}" title=${verdict}>${said}</span>`,
    );
    done = end;
  }
  return html`<span class="text">${pieces}${letters.slice(done).join("")}</span>`;
}

export function NotChecked({ check }) {
  const why = check ? UNCHECKED[check.status] : "The answer's sentences were not checked.";
  return why && html`<${Notice} tone=${check ? "warn" : "plain"}>${why}<//>`;
}

function Claim({ claim, evidence }) {
  const { text, verdict, by, cause, score, passage, source_id: id, retrieval } = claim;
  const tool = evidence.find((item) => item.tool && id?.startsWith(item.source_id))?.tool;
  const how = by === "model" ? `a model's judgement${score == null ? "" : `, ${score.toFixed(2)}`}` : "exact terms";
  return html`
    <article class="record compared">
      <div class="halves">
        <div>
          <p>
            <${Badge} word=${verdict} />${" "}
            <span class="quiet small">${verdict !== "unchecked" && `by ${how}`}</span>
          </p>
          <p class="text">${text}</p>
          <p class="quiet small">${sentence(cause) || MEANINGS[verdict]}</p>
        </div>
        <div>
          <p class="quiet small">
            ${passage ? `Compared with ${tool ? `the result of ${tool}` : id}` : "It was compared with no one passage"}
            ${retrieval && ` (${retrieval})`}
          </p>
          ${passage && html`<blockquote class="text">${passage}</blockquote>`}
        </div>
      </div>
    </article>
  `;
}

export function Claims({ claims = [], evidence = [], check }) {
  if (!claims.length) return null;
  const tally = ["unsupported", "unclear", "unchecked", "supported"]
    .map((verdict) => [claims.filter((claim) => claim.verdict === verdict).length, verdict])
    .filter(([some]) => some)
    .map((pair) => pair.join(" "))
    .join(", ");
  const model = check?.model ? `. The model is ${check.model.name}` : "";
  return html`
    <${Card} title="Sentences" aside="${count(claims.length, "claim")}: ${tally}${model}">
      ${claims.map((claim) => html`<${Claim} claim=${claim} evidence=${evidence} />`)}
    <//>
  `;
}
