import { at } from "../api.js";
import { count, number, sentence, size } from "../format.js";
import {
  Badge,
  Card,
  Empty,
  Facts,
  More,
  Notice,
  Page,
  Table,
  When,
  Who,
} from "../parts/basics.js";
import { Loaded, Paged, useGet } from "../parts/loading.js";
import { RunTable } from "../parts/run-table.js";
import { link } from "../router.js";
import { html, useState } from "../view.js";

const FILES_AT_ONCE = 200;

/** An inventory is stored in parts, and shown a slice of a part at a time. */
function Files({ id, parts }) {
  const [[part, from], setPlace] = useState([0, 0]);
  const listed = useGet(at`projects/${id}/parts/${parts[part]}`);
  return html`
    <${Loaded} from=${listed}>
      ${({ files }) => {
        const next =
          from + FILES_AT_ONCE < files.length
            ? [part, from + FILES_AT_ONCE]
            : part + 1 < parts.length && [part + 1, 0];
        return html`
          <${Table}
            label="Files"
            rows=${files.slice(from, from + FILES_AT_ONCE)}
            columns=${{
              Path: (file) => html`<span class="text">${file.path}</span>`,
              Type: (file) => file.media_type,
              "#Size": (file) => size(file.size),
              "Columns, or why it was not read": (file) => html`
                <span class="text">${file.unread ?? file.columns?.join(", ")}</span>
              `,
            }}
          />
          <div class="pager">
            ${
              part + from > 0 &&
              html`<button onClick=${() => setPlace([0, 0])}>First files</button>`
            }
            ${
              next &&
              html`<button onClick=${() => setPlace(next)}>Next files</button>`
            }
          </div>
        `;
      }}
    <//>
  `;
}

const Content = ({ project }) => html`
  <${Card} title="What is missing for deposit">
    ${
      project.ready &&
      html`<${Notice} tone="good">Nothing that is required is missing.<//>`
    }
    ${
      project.missing.length > 0 &&
      html`
        <${Table}
          label="What is missing"
          rows=${project.missing}
          columns=${{
            What: (gap) => html`
              ${gap.name}${" "}
              <span class="quiet">${gap.kind}</span>
            `,
            Level: (gap) => html`<${Badge} word=${gap.level} />`,
            Why: (gap) => html`<span class="text">${sentence(gap.cause)} ${gap.note}</span>`,
            "The rule is from":
              project.missing.some((gap) => gap.page) &&
              ((gap) => html`<span class="text quiet">${gap.page}</span>`),
          }}
        />
      `
    }
  <//>
  <div class="halves">
    <${Card} title="Description">
      <${Facts}
        of=${{
          Owner: html`<${Who} is=${project.owner} />`,
          Updated: html`<${When} at=${project.updated} />`,
          Repository: project.repository?.name ?? project.repository?.re3data ?? "none chosen",
          Id: html`<code>${project.id}</code>`,
        }}
      />
    <//>
    <${Card} title="Fields">
      ${
        Object.keys(project.fields).length
          ? html`
              <${Facts}
                of=${Object.fromEntries(Object.entries(project.fields).map(([name, values]) => [name, values.join("; ")]))}
              />
            `
          : html`
              <p class="quiet">
                None yet. Add them with${" "}
                <code>dd-harness project describe</code>
                .
              </p>
            `
      }
    <//>
  </div>
  <${Card} title="Inventory">
    ${
      project.inventories.length === 0 &&
      html`
        <${Empty}>
          No files are listed. Add a folder with${" "}
          <code>dd-harness project add-inventory</code>
          .
        <//>
      `
    }
    ${project.inventories.map(
      (one) => html`
        <article class="record">
          <header>
            <h3>${one.name}</h3>
            <span class="quiet">
              ${count(one.files, "file")}, ${size(one.bytes)}${one.unread > 0 && `; ${number(one.unread)} not read`}
            </span>
          </header>
          ${
            one.parts.length > 0 &&
            html`<${More} title="Its files"><${Files} id=${project.id} parts=${one.parts} /><//>`
          }
        </article>
      `,
    )}
  <//>
  ${
    project.runs.length > 0 &&
    html`
      <${Card} title="Runs" aside="The newest of ${number(project.run_count)}.">
        <${RunTable} runs=${project.runs} />
      <//>
    `
  }
`;

function Project({ id }) {
  const project = useGet(at`projects/${id}`);
  const { title = "Project", ready } = project.data ?? {};
  return html`
    <${Page}
      title=${title}
      back=${{ name: "Projects", href: link("projects") }}
      about=${
        project.data &&
        html`<${Badge} word=${ready ? "ready" : "not ready"} />`
      }
    >
      <${Loaded} from=${project}>
        ${(data) => html`<${Content} project=${data} />`}
      <//>
    <//>
  `;
}

export default function Projects({ id }) {
  if (id)
    return html`<${Project} id=${id} />`;
  return html`
    <${Page} title="Projects" about="Research data on its way to a repository.">
      <${Card}>
        <${Paged}
          path="projects"
          empty=${html`
            There are none yet. Begin one with${" "}
            <code>dd-harness project</code>
            , on the machine that holds the files.
          `}
        >
          ${(items) => html`
            <${Table}
              label="Projects"
              rows=${items}
              columns=${{
                Project: (one) => html`
                  <a class="text" href=${link("projects", one.id)}>${one.title}</a>
                `,
                Owner: (one) => html`<${Who} is=${one.owner} />`,
                Created: (one) => html`<${When} at=${one.created} />`,
              }}
            />
          `}
        <//>
      <//>
    <//>
  `;
}
