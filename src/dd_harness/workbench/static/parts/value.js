// Any JSON value, as nested text.
import { number } from "../format.js";
import { html, useState } from "../view.js";

const AT_FIRST = { items: 50, characters: 2000 };

/** `quotes` are marked where they occur, as rule Q1 reads them. `without` names keys to leave out. */
export function Value({ of, quotes = [], without = [] }) {
  const [whole, setWhole] = useState(false);
  const rest = (total) => html`
    <button type="button" class="link" onClick=${() => setWhole(true)}>
      Show all ${total}
    </button>
  `;
  if (typeof of === "string" && of) {
    const cut = !whole && !quotes.length && of.length > AT_FIRST.characters;
    return html`
      <span class="text">
        ${marked(cut ? `${of.slice(0, AT_FIRST.characters)}… ` : of, quotes)}
      </span>
      ${cut && rest(`${number(of.length)} characters`)}
    `;
  }
  if (of === null || typeof of !== "object")
    return html`<code>${JSON.stringify(of)}</code>`;
  const entries = Object.entries(of).filter(([key]) => !without.includes(key));
  if (!entries.length)
    return html`<span class="quiet">none</span>`;
  const shown = whole || quotes.length ? entries : entries.slice(0, AT_FIRST.items);
  const inner = (value) => html`<${Value} of=${value} quotes=${quotes} without=${without} />`;
  const deep = (value) => value && typeof value === "object" && Object.keys(value).length > 0;
  return html`
    ${
      Array.isArray(of)
        ? html`
            <ul class="values">
              ${shown.map(
                ([, value]) => html`<li>${inner(value)}</li>`,
              )}
            </ul>
          `
        : html`
            <dl class="value">
              ${shown.map(
                ([key, value]) => html`
                  <dt class=${deep(value) && "deep"}>${key}</dt>
                  <dd class=${deep(value) && "deep"}>${inner(value)}</dd>
                `,
              )}
            </dl>
          `
    }
    ${shown.length < entries.length && rest(number(entries.length))}
  `;
}

function marked(text, quotes) {
  const literal = (word) => word.replaceAll(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const patterns = quotes
    .map((quote) => quote.normalize("NFC").trim())
    .filter(Boolean)
    .sort((a, b) => b.length - a.length)
    .map((quote) => quote.split(/\s+/).map(literal).join("\\s+"));
  if (!patterns.length) return text;
  const pieces = text.normalize("NFC").split(new RegExp(`(${patterns.join("|")})`));
  return pieces.map((piece, position) =>
    position % 2
      ? html`<mark>${piece}</mark>`
      : piece,
  );
}

/** The parts of A2A messages or artifacts. A file is named, and never fetched. */
export const Parts = ({ of }) =>
  of.map((part) => {
    const file = {
      file: part.filename ?? "unnamed",
      type: part.mediaType ?? null,
      url: part.url ?? null,
    };
    return html`<div><${Value} of=${part.text ?? part.data ?? file} /></div>`;
  });
