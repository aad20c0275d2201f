// The components that every page is made of. Whatever they are given is shown as text.
import { moment, short, words } from "../format.js";
import { link } from "../router.js";
import { html, useEffect, useState } from "../view.js";

const TONES = {
  good: "succeeded verified approved passed published available witnessed ready added resolved supported",
  bad: "failed missing mismatch rejected error stopped down withheld removed revoked required objected unsupported",
  warn: "waiting referred unresolved claimed proposed open stale changed recommended degraded unclear",
  info: "working suspended submitted running workflow",
};

export const toneOf = (word) =>
  Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(word)) ?? "plain";

export const Badge = ({ word, tone = toneOf(word.toLowerCase()), title }) => html`
  <span class="badge ${tone}" title=${title}>${words(word.toLowerCase())}</span>
`;

/** What became of a run, in a word. */
export function Outcome({ state, status, answer }) {
  if (answer === "withheld") return html`<${Badge} word="withheld" />`;
  const ownWord = ["waiting", "working", "rejected", "canceled"].includes(state);
  return html`<${Badge} word=${ownWord ? state : (status ?? state)} />`;
}

export function Page({ title, about, back, actions, children }) {
  useEffect(() => void (document.title = `${title} · Workbench`), [title]);
  return html`
    <header class="head">
      <div>
        ${
          back &&
          html`<a class="back" href=${back.href}>← ${back.name}</a>`
        }
        <h1>${title}</h1>
        ${
          about &&
          html`<p class="quiet">${about}</p>`
        }
      </div>
      ${
        actions &&
        html`<div class="row">${actions}</div>`
      }
    </header>
    ${children}
  `;
}

export const Card = ({ title, aside, children }) => html`
  <section class="card">
    ${
      title &&
      html`
        <header>
          <h2>${title}</h2>
          <div class="row quiet">${aside}</div>
        </header>
      `
    }
    ${children}
  </section>
`;

export const Figure = ({ name, value, href, children }) => html`
  <div class="card figure">
    <span class="quiet">
      ${
        href
          ? html`<a href=${href}>${name}</a>`
          : name
      }
    </span>
    <strong>${value}</strong>
    <span class="quiet small">${children}</span>
  </div>
`;

export const Notice = ({ tone = "plain", title, role, children }) => html`
  <div class="notice ${tone}" role=${role}>
    ${
      title &&
      html`<strong>${title}</strong>`
    }
    <div>${children}</div>
  </div>
`;

export const Empty = ({ children }) => html`
  <p class="empty">${children}</p>
`;

export const List = ({ items }) => html`
  <ul>
    ${items.map(
      (item) => html`<li>${item}</li>`,
    )}
  </ul>
`;

/** `of` maps each label to its value. One with no value is left out. */
export const Facts = ({ of }) => html`
  <dl class="facts">
    ${Object.entries(of)
      .filter(([, value]) => value || value === 0)
      .map(
        ([label, value]) => html`
          <dt>${label}</dt>
          <dd>${value}</dd>
        `,
      )}
  </dl>
`;

/** `columns` maps each heading to a function of the row. A heading that begins with # is a number's. */
export function Table({ label, columns, rows, rowKey }) {
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const kind = (head) => (head.startsWith("#") ? "number" : undefined);
  return html`
    <div class="scroll" role="group" aria-label=${label} tabindex="0">
      <table>
        <thead>
          <tr>
            ${shown.map(
              ([head]) => html`<th scope="col" class=${kind(head)}>${head.replace("#", "")}</th>`,
            )}
          </tr>
        </thead>
        <tbody>
          ${rows.map(
            (row) => html`
              <tr key=${rowKey?.(row)}>
                ${shown.map(
                  ([head, cell]) => html`<td class=${kind(head)}>${cell(row)}</td>`,
                )}
              </tr>
            `,
          )}
        </tbody>
      </table>
    </div>
  `;
}

export const Tabs = ({ label, current, tabs }) => html`
  <nav class="tabs" aria-label=${label}>
    ${tabs.map(
      ({ id, name, href }) => html`
        <a href=${href} aria-current=${id === current && "page"}>${name}</a>
      `,
    )}
  </nav>
`;

export const When = ({ at }) => html`
  <time datetime=${at} title=${at.replace(/\.\d+/, "")}>${moment(at)}</time>
`;

export const Who = ({ is }) =>
  is
    ? html`
        <bdi title="${is.principal_id} (${is.assurance})">${is.name}</bdi>
        ${
          is.via &&
          html`
            <span class="quiet">
              ${" "}through${" "}
              <bdi>${is.via.name}</bdi>
            </span>
          `
        }
      `
    : html`<span class="quiet">erased</span>`;

export const Hash = ({ of }) => html`
  <code title=${of}>${of.slice(0, 12)}</code>
`;

export const RunLink = ({ id, query }) => html`
  <a class="mono" href=${link("runs", id, query)}>${short(id)}</a>
`;

/** Builds its content only once it is opened. */
export function More({ title, children }) {
  const [open, setOpen] = useState(false);
  return html`
    <details onToggle=${(event) => setOpen(event.target.open)}>
      <summary>${title}</summary>
      ${open && children}
    </details>
  `;
}
