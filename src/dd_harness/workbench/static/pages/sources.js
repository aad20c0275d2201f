import { at } from "../api.js";
import { number } from "../format.js";
import { Badge, Card, Empty, Facts, Hash, Notice, Page, Table } from "../parts/basics.js";
import { Field, Form } from "../parts/forms.js";
import { Loaded, useGet } from "../parts/loading.js";
import { Value } from "../parts/value.js";
import { go, here, link } from "../router.js";
import { html } from "../view.js";

const SHOWN = 25;

/** Versions of one source share what stands before the last colon of their refs. */
const family = (ref) => ref.replace(/:[^:]*$/, "");

const CitedBy = ({ id }) => html`
  <a href=${link("runs", null, { source: id })}>Runs that cite it</a>
`;

function Records({ id, q }) {
  const found = useGet(at`sources/${id}/records`, { q, limit: SHOWN }, { once: true });
  return html`
    <${Card}
      title="Records"
      aside=${q ? `The best ${SHOWN} matches at most.` : `The first ${SHOWN} by id. Search for others.`}
    >
      <${Form}
        inline
        shows=${q}
        act=${({ q }) => go(here({ q: q.trim() }))}
        buttons=${{ search: "Search" }}
      >
        <${Field} label="Words, or a record's id" name="q" type="search" value=${q} />
      <//>
      <${Loaded} from=${found}>
        ${({ items }) =>
          items.length
            ? html`
                <div class="halves">
                  ${items.map(
                    (record) => html`
                      <article class="record" key=${record.source_id}>
                        <header>
                          <h3>${record.source_id}</h3>
                          <span class="quiet"><${Hash} of=${record.content_hash} /></span>
                          <${CitedBy} id=${record.source_id} />
                        </header>
                        <${Value} of=${record.content} />
                      </article>
                    `,
                  )}
                </div>
              `
            : html`<${Empty}>No record matches. Try fewer words.<//>`}
      <//>
    <//>
  `;
}

function Changes({ id, against }) {
  const compared = useGet(at`sources/${id}/changes`, { against }, { once: true });
  return html`
    <${Loaded} from=${compared}>
      ${({ counts, items }) =>
        items.length
          ? html`
              <p>
                From ${against} to ${id}: ${Object.entries(counts)
                  .map(([kind, n]) => `${number(n)} ${kind}`)
                  .join(", ")}.
              </p>
              <${Table}
                label="Changes"
                rows=${items}
                columns=${{
                  Record: (one) => html`
                    <a
                      href=${link("sources", one.kind === "removed" ? against : id, { q: one.source_id })}
                    >
                      ${one.source_id}
                    </a>
                  `,
                  Change: (one) => html`<${Badge} word=${one.kind} />`,
                  Fields: (one) => one.fields.join(", "),
                  Runs: (one) => html`<${CitedBy} id=${one.source_id} />`,
                }}
              />
            `
          : html`<${Empty}>The two hold the same records.<//>`}
    <//>
  `;
}

function Source({ id, sources, query }) {
  const source = sources.find((one) => one.snapshot_refs.includes(id));
  if (!source)
    return html`<${Empty}>No source is pinned under this name. Choose one from the list.<//>`;
  const others = sources.filter((one) => one !== source).map((one) => one.snapshot_refs[0]);
  const versions = others.filter((ref) => family(ref) === family(id));
  return html`
    ${
      source.stale &&
      html`<${Notice} tone="warn">${source.stale}<//>`
    }
    <div class="halves">
      <${Card} title="The pinned copy">
        <${Facts}
          of=${{
            Records: number(source.records),
            Date: source.date,
            Licence: source.licence,
            Origin: source.origin,
            "SHA-256": html`<code>${source.sha256}</code>`,
          }}
        />
      <//>
      <${Card} title="Other versions">
        ${versions.map(
          (ref) => html`
            <p>
              <a href=${link("sources", ref)}>${ref}</a>
              ${" "}·${" "}
              <a href=${here({ against: ref })}>what changed from it to this</a>
            </p>
          `,
        )}
        ${
          !versions.length &&
          html`
            <p class="quiet">
              No other is pinned. An operator adds one with${" "}
              <code>dd-harness source update</code>
              .
            </p>
          `
        }
      <//>
    </div>
    ${
      query.against &&
      html`
        <${Card} title="What changed" aside="The first 200 by id.">
          <${Changes} id=${id} against=${query.against} />
        <//>
      `
    }
    <${Records} id=${id} q=${query.q} />
  `;
}

const Listed = ({ sources }) => html`
  <${Card}>
    ${
      sources.length
        ? html`
            <${Table}
              label="Sources"
              rows=${sources}
              columns=${{
                Source: ({ snapshot_refs: refs, stale }) => html`
                  <a href=${link("sources", refs[0])}>${refs.join(", ")}</a>
                  ${" "}${
                    stale &&
                    html`<${Badge} word="stale" />`
                  }
                `,
                "#Records": (one) => number(one.records),
                Date: (one) => one.date ?? "–",
                Licence: (one) => one.licence ?? "–",
                Origin: (one) => html`<span class="text">${one.origin}</span>`,
                "SHA-256": (one) => html`<${Hash} of=${one.sha256} />`,
              }}
            />
          `
        : html`
            <${Empty}>
              Nothing is pinned. An operator adds a source with${" "}
              <code>dd-harness source add</code>
              .
            <//>
          `
    }
  <//>
`;

export default function Sources({ id, query }) {
  const sources = useGet("sources");
  return html`
    <${Page}
      title=${id ?? "Sources"}
      about=${!id && "The pinned copies against which citations are checked."}
      back=${id && { name: "Sources", href: link("sources") }}
    >
      <${Loaded} from=${sources}>
        ${({ items }) =>
          id
            ? html`<${Source} id=${id} sources=${items} query=${query} />`
            : html`<${Listed} sources=${items} />`}
      <//>
    <//>
  `;
}
