// The frame: who is signed in, the navigation, and the page that the address names.
import { Empty, Notice, Page } from "./parts/basics.js";
import { Action } from "./parts/forms.js";
import { Failure, Loaded, useLoad } from "./parts/loading.js";
import { howMany, useWaiting } from "./parts/waiting.js";
import { link, useRoute } from "./router.js";
import { begin, signIn, signOut, whenSignedOutElsewhere } from "./session.js";
import { html, render, useEffect, useErrorBoundary, useRef, useState } from "./view.js";

// `shown` only tidies the navigation: the routes decide. `one` is the module for an address with an id.
const PAGES = {
  overview: { name: "Overview" },
  runs: { name: "Runs", one: "run" },
  report: { name: "Report" },
  conversations: { name: "Conversations" },
  try: { name: "Try an agent" },
  reviews: { name: "Reviews", one: "review", opens: "Decide" },
  profile: { name: "Profile", shown: (me) => me.seesReleases },
  evaluations: { name: "Evaluations", shown: (me) => me.oversees || me.is("publisher", "admin") },
  releases: { name: "Releases", shown: (me) => me.seesReleases },
  agents: { name: "Agents", opens: "Look up" },
  sources: { name: "Sources", shown: (me) => me.oversees },
  projects: { name: "Projects" },
};

const Brand = () => html`
  <div class="brand">
    <img src="icon.svg" alt="" />
    ${" "}dd-harness
  </div>
`;

function Count({ of = [], page }) {
  const own = of.filter((queue) => queue.page === page);
  return own.length > 0 && html`<span class="badge warn">${howMany(own)} waiting</span>`;
}

function Shown({ route, me, waiting }) {
  const [error, retry] = useErrorBoundary();
  const known = Object.hasOwn(PAGES, route.page);
  const file = (known && route.id && PAGES[route.page].one) || route.page;
  const module = useLoad(file, async () => known && import(`./pages/${file}.js`), { once: true });
  if (error)
    return html`
      <${Page} title="This page cannot be shown"><${Failure} error=${error} retry=${retry} /><//>
    `;
  if (!known) {
    return html`
      <${Page} title="There is no such page">
        <${Empty}>
          Check the link, or go to the${" "}
          <a href="#/">overview</a>
          .
        <//>
      <//>
    `;
  }
  // A browser does not ask again for a module that it failed to load.
  return html`
    <${Loaded} from=${{ ...module, reload: () => location.reload() }}>
      ${({ default: Content }) => html`<${Content} id=${route.id} query=${route.query} me=${me} waiting=${waiting} />`}
    <//>
  `;
}

function Frame({ me }) {
  const route = useRoute();
  const waiting = useWaiting(me);
  const [menu, setMenu] = useState(false);
  const [main, before] = [useRef(), useRef()];
  const place = `${route.page}/${route.id}`;
  useEffect(() => {
    if (before.current) main.current.focus();
    before.current = place;
    scrollTo(0, 0);
  }, [place]);
  function leave() {
    signOut();
    clear();
  }
  return html`
    <div class="frame">
      <header class="side ${menu ? "opened" : ""}">
        <button class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
        <${Brand} />
        <button class="menu" aria-expanded=${menu} onClick=${() => setMenu(!menu)}>Menu</button>
        <nav aria-label="Workbench" onClick=${() => setMenu(false)}>
          ${Object.entries(PAGES)
            .filter(([, { shown }]) => !shown || shown(me))
            .map(
              ([page, { name, opens }]) => html`
                ${
                  opens &&
                  html`<span class="group">${opens}</span>`
                }
                <a href=${link(page)} aria-current=${page === route.page && "page"}>
                  ${name} <${Count} of=${waiting} page=${page} />
                </a>
              `,
            )}
        </nav>
        <div class="me">
          <strong title=${me.acting_for.principal_id}>${me.acting_for.name}</strong>
          <span class="quiet">
            ${[me.roles.join(", ") || "no role", me.tenant].filter(Boolean).join(" · ")}
          </span>
          ${
            me.signedIn
              ? html`<button onClick=${leave}>Sign out</button>`
              : html`
                  <span class="quiet small">
                    Nobody signs in here: whoever opens this page acts as this party.
                  </span>
                `
          }
        </div>
      </header>
      <main ref=${main} tabindex="-1"><${Shown} key=${place} route=${route} me=${me} waiting=${waiting} /></main>
    </div>
  `;
}

const Gate = ({ error }) => html`
  <main class="gate">
    <${Brand} />
    <${Page}
      title="Workbench"
      about="See what agents were asked, what their answers rest on, and what waits for you."
    />
    ${
      error &&
      html`<${Notice} tone="bad" role="alert" title=${error.title}>${error.message}<//>`
    }
    <div class="row"><${Action} main act=${() => signIn()}>Sign in<//></div>
  </main>
`;

const show = (me, error) =>
  render(
    me
      ? html`<${Frame} me=${me} />`
      : html`<${Gate} error=${error} />`,
    document.getElementById("app"),
  );

function clear() {
  history.replaceState(null, "", location.pathname);
  show(null);
}

whenSignedOutElsewhere(clear);
begin().then(
  (me) => me === undefined || show(me),
  (error) => show(null, error),
);
