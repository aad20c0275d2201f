import { words } from "../format.js";
import { Badge, Card, Empty, Facts, List, More, Page, Table } from "../parts/basics.js";
import { Graph } from "../parts/graph.js";
import { Loaded, useGet } from "../parts/loading.js";
import { Value } from "../parts/value.js";
import { link } from "../router.js";
import { html } from "../view.js";

const TIERS = {
  witnessed: "Only what it read through the harness counts.",
  contract: "It declares its schemas and what its answers rest on.",
  plain: "It declares nothing, and is governed as it is.",
  unknown: "Its card cannot be read just now.",
  deterministic: "The same input gives the same verdict.",
  judgement: "Another agent's opinion, which the harness does not verify.",
};

const Checks = ({ of }) =>
  of.length
    ? html`
        <${List}
          items=${of.map(
            ({ by, rules, mode }) => html`
              ${by}${" "}
              <span class="quiet">
                ${rules.join(", ")}${mode === "observe" && " (only recorded)"}
              </span>
            `,
          )}
        />
      `
    : html`<p class="quiet">None.</p>`;

const Name = ({ item }) => html`
  <a href=${link("agents", item.name)}>${item.name}</a>
`;

const Entry = ({ item }) => html`
  ${
    item.workflow &&
    html`
      <${Card} title="Steps" aside="A dashed step is optional.">
        <${Graph} steps=${item.workflow.steps} />
      <//>
    `
  }
  <div class="halves">
    <${Card} title="What it is">
      <${Facts}
        of=${{
          Kind: `${item.kind}, ${item.tier}. ${TIERS[item.tier]}`,
          Version: item.version,
          "Action class": item.action_class,
          Takes: item.consumes.join(", "),
          Gives: item.emits.join(", "),
          "Rests on":
            item.knowledge_flow?.grounding_mode && words(item.knowledge_flow.grounding_mode),
          Sources: item.knowledge_packs.flatMap((pack) => pack.snapshot_refs ?? []).join(", "),
          Models:
            item.model_fit &&
            [words(item.model_fit.model_call), ...item.model_targets.map((one) => one.name)].join(
              ", ",
            ),
          Checks: item.applies_to.join(", "),
        }}
      />
    <//>
    <${Card} title="How it is checked">
      <h3>What goes in</h3>
      <${Checks} of=${item.input_verification} />
      <h3>What comes out</h3>
      <${Checks} of=${item.output_verification} />
    <//>
  </div>
  <${Card}>
    <${More} title="Its whole entry in the catalogue"><${Value} of=${item} /><//>
  <//>
`;

function Catalogue({ items }) {
  const [agents, gates] = [false, true].map((gate) =>
    items.filter((item) => (item.kind === "gate") === gate),
  );
  return html`
    <${Card} title="Agents and workflows">
      ${
        agents.length
          ? html`
              <${Table}
                label="Agents"
                rows=${agents}
                columns=${{
                  Name: (item) => html`<${Name} item=${item} />`,
                  Kind: (item) => html`
                    <${Badge}
                      word=${item.kind === "workflow" ? item.kind : item.tier}
                      title=${TIERS[item.tier]}
                    />
                  `,
                  Card: (item) => html`<${Badge} word=${item.available ? "available" : "down"} />`,
                  "Action class": (item) => item.action_class,
                  "In its own words": (item) => html`<span class="text">${item.description}</span>`,
                }}
              />
            `
          : html`<${Empty}>The profile permits no agent. Ask a steward to add one.<//>`
      }
    <//>
    ${agents
      .filter((item) => item.workflow)
      .map(
        (item) => html`
          <${Card} title=${item.name} aside="A dashed step is optional.">
            <${Graph} steps=${item.workflow.steps} />
          <//>
        `,
      )}
    <${Card} title="Gates">
      <${Table}
        label="Gates"
        rows=${gates}
        columns=${{
          Name: (item) => html`<${Name} item=${item} />`,
          "What it does": (item) => html`<span class="text">${item.description}</span>`,
          "Applies to": (item) =>
            item.applies_to.join(", ") ||
            html`<span class="quiet">not in use</span>`,
        }}
      />
    <//>
  `;
}

export default function Agents({ id }) {
  const catalogue = useGet("api/harnesses");
  if (!id) {
    return html`
      <${Page} title="Agents" about="What the profile permits, and the gates that check it.">
        <${Loaded} from=${catalogue}>
          ${({ items }) => html`<${Catalogue} items=${items} />`}
        <//>
      <//>
    `;
  }
  const item = catalogue.data?.items.find(({ name }) => name === id);
  const actions =
    item?.kind !== "gate" &&
    html`
      <a class="button" href=${link("runs", null, { agent: id })}>Its runs</a>
      ${
        item &&
        html`<a class="button" href=${link("try", null, { agent: id })}>Try it</a>`
      }
    `;
  return html`
    <${Page}
      title=${id}
      about=${item?.description}
      actions=${actions}
      back=${{ name: "Agents", href: link("agents") }}
    >
      <${Loaded} from=${catalogue}>
        ${() =>
          item
            ? html`<${Entry} item=${item} />`
            : html`
                <${Empty}>
                  The profile in force does not permit this agent. A steward can propose it.
                <//>
              `}
      <//>
    <//>
  `;
}
