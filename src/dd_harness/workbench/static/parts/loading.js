// Reading from the harness, with its loading, empty and error states.
import { get } from "../api.js";
import { sentence } from "../format.js";
import { currentRoute, here } from "../router.js";
import { signIn } from "../session.js";
import { html, useLayoutEffect, useState } from "../view.js";
import { Empty, Notice } from "./basics.js";

/**
 * The result of `load(signal)`, for as long as `key` stays the same. Leaving cancels it.
 * `again(data)` may give the milliseconds after which to read once more.
 */
export function useLoad(key, load, again) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  const reload = () => setRound((before) => before + 1);
  // Not useEffect, which would wait for the next paint before it asks.
  useLayoutEffect(() => {
    const reading = new AbortController();
    let timer;
    const settle = (result) => reading.signal.aborted || setState({ key, ...result });
    load(reading.signal).then(
      (data) => {
        const pause = !reading.signal.aborted && again?.(data);
        if (pause) timer = setTimeout(reload, pause);
        settle({ data });
      },
      (error) => error.name === "AbortError" || settle({ error }),
    );
    return () => (reading.abort(), clearTimeout(timer));
  }, [key, round]);
  return { ...(state.key === key && state), reload };
}

export const useGet = (path, query, again) =>
  useLoad(JSON.stringify([path, query]), (signal) => get(path, query, signal), again);

export function Failure({ error, retry }) {
  const { status } = error;
  return html`
    <${Notice} tone="bad" role="alert" title=${error.title ?? "Something went wrong"}>
      <p>${sentence(error.message)}</p>
      ${
        status === 401 &&
        html`<button type="button" onClick=${() => signIn()}>Sign in again</button>`
      }
      ${
        status === 403 &&
        retry &&
        html`<p>Ask whoever keeps the profile for the role.</p>`
      }
      ${
        status === 404 &&
        retry &&
        html`<p>Check the link, and whether it is yours to see.</p>`
      }
      ${
        retry &&
        ![401, 403, 404].includes(status) &&
        html`<button type="button" onClick=${retry}>Try again</button>`
      }
    <//>
  `;
}

/** Its child is a function of the data. */
export function Loaded({ from, children }) {
  if (from.error)
    return html`<${Failure} error=${from.error} retry=${from.reload} />`;
  if (from.data === undefined)
    return html`<p class="loading" role="status">Loading…</p>`;
  return children(from.data);
}

/** One page of a list; the cursor is in the address. Its child gets the items, and `reload`. */
export function Paged({ path, query, empty, children }) {
  const { cursor } = currentRoute().query;
  const list = useGet(path, { ...query, cursor });
  return html`
    <${Loaded} from=${list}>
      ${({ items, next }) => html`
        ${
          items.length
            ? children(items, list.reload)
            : html`<${Empty}>${empty}<//>`
        }
        ${
          (cursor || next) &&
          html`
            <nav class="pager" aria-label="Pages">
              ${
                cursor &&
                html`<a class="button" href=${here({ cursor: null })}>First page</a>`
              }
              ${
                next &&
                html`
                  <a class="button" href=${here({ cursor: next })} onClick=${() => scrollTo(0, 0)}>
                    Next page
                  </a>
                `
              }
            </nav>
          `
        }
      `}
    <//>
  `;
}
