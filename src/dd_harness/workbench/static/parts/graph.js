// A workflow's steps from left to right, each one column beyond the last that it waits for.
import { html } from "../view.js";

const [WIDTH, HEIGHT, ACROSS, DOWN, LETTERS] = [184, 50, 56, 18, 24];

const fitted = (text) => (text.length > LETTERS ? `${text.slice(0, LETTERS - 1)}…` : text);

function placed(steps) {
  const [byId, places, rows] = [new Map(steps.map((step) => [step.id, step])), new Map(), []];
  function place(id) {
    if (!places.has(id)) {
      const column = Math.max(-1, ...byId.get(id).needs.map((need) => place(need).column)) + 1;
      const row = (rows[column] = (rows[column] ?? -1) + 1);
      places.set(id, { column, x: 1 + column * (WIDTH + ACROSS), y: 1 + row * (HEIGHT + DOWN) });
    }
    return places.get(id);
  }
  steps.forEach((step) => place(step.id));
  return places;
}

function arrow(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const bend = x2 - ACROSS;
  // Past other columns it runs in the gap below their boxes, or it would seem to join them.
  const gap = from.y + HEIGHT + DOWN / 2;
  const [y, past] =
    bend > x1
      ? [gap, `C${x1 + 28},${y1} ${x1 + 28},${gap} ${x1 + ACROSS},${gap} H${bend}`]
      : [y1, ""];
  return `M${x1},${y1} ${past} C${bend + 28},${y} ${bend + 20},${y2} ${x2},${y2} m-7,-4 l7,4 l-7,4`;
}

export function Graph({ steps }) {
  const places = placed(steps);
  const furthest = (axis) => Math.max(...[...places.values()].map((place) => place[axis]));
  const said = steps
    .map(({ id, needs }) => (needs.length ? `${id} after ${needs.join(" and ")}` : id))
    .join("; ");
  return html`
    <div class="scroll" role="group" aria-label="The workflow's graph" tabindex="0">
      <svg
        class="graph"
        role="img"
        aria-label=${said}
        width=${furthest("x") + WIDTH + 2}
        height=${furthest("y") + HEIGHT + DOWN}
      >
        ${steps.flatMap(({ id, needs }) =>
          needs.map(
            (need) => html`<path d=${arrow(places.get(need), places.get(id))} />`,
          ),
        )}
        ${steps.map(
          ({ id, agents, optional }) => html`
            <g
              class=${optional && "optional"}
              transform="translate(${places.get(id).x} ${places.get(id).y})"
            >
              <title>${id}${optional && " (optional)"}: ${agents.join(", ")}</title>
              <rect width=${WIDTH} height=${HEIGHT} rx="7" />
              <text x="12" y="21">${fitted(id)}</text>
              <text x="12" y="38">${fitted(agents.join(", "))}</text>
            </g>
          `,
        )}
      </svg>
    </div>
  `;
}
