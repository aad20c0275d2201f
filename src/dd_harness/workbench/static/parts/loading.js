// Reading from the harness, with its loading, empty and error states.
import { get, whenChanged } from "../api.js";
import { sentence } from "../format.js";
import { currentRoute, here } from "../router.js";
import { signIn } from "../session.js";
import { Fragment, html, useLayoutEffect, useState } from "../view.js";
import { Empty, Notice } from "./basics.js";

const PAUSE_MS = { usual: 5000, busy: 1000 };
const PAUSE_PER_MS_TAKEN = 10;
const BUSY = ["working", "running"];

/**
 * The result of `load(signal)` for `key`, kept up to date. Leaving cancels it.
 *
 * It is read again after a write in any tab, and otherwise after a pause, which is longer for a
 * slow read. A hidden tab waits until it is shown. If the server fails or the token expires, the
 * last data stays beside the error, so that nothing typed is lost. With `once`, it is read once.
 */
export function useLoad(key, load, { once } = {}) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  const reload = () => setRound((before) => before + 1);
  // Not useEffect, which would wait for the next paint before it asks.
  useLayoutEffect(() => {
    const [reading, began] = [new AbortController(), performance.now()];
    const { signal } = reading;
    const again = () =>
      document.hidden
        ? document.addEventListener("visibilitychange", reload, { signal })
        : reload();
    const unfollow = once ? null : whenChanged(again);
    let timer;
    function settle({ data, error }) {
      if (signal.aborted || error?.name === "AbortError") return;
      const gone = [403, 404].includes(error?.status);
      setState((before) => ({
        key,
        error,
        data: error && !gone && before.key === key ? before.data : data,
      }));
      if (error?.status === 401) return unfollow?.();
      if (once || gone || error?.status === 400) return;
      const least = BUSY.includes(data?.state) ? PAUSE_MS.busy : PAUSE_MS.usual;
      timer = setTimeout(again, Math.max(least, PAUSE_PER_MS_TAKEN * (performance.now() - began)));
    }
    load(signal).then(
      (data) => settle({ data }),
      (error) => settle({ error }),
    );
    return () => (reading.abort(), clearTimeout(timer), unfollow?.());
  }, [key, round]);
  return { ...(state.key === key && state), reload };
}

export const useGet = (path, query, options) =>
  useLoad(JSON.stringify([path, query]), (signal) => get(path, query, signal), options);

export function Failure({ error, retry, stale }) {
  const { status } = error;
  return html`
    <${Notice} tone="bad" role="alert" title=${error.title ?? "Something went wrong"}>
      <p>${sentence(error.message)} ${stale && "What follows may be out of date."}</p>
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
export function Loaded({ from: { data, error, reload }, children }) {
  if (data === undefined && !error)
    return html`<p class="loading" role="status">Loading…</p>`;
  return html`
    ${error && html`<${Failure} error=${error} retry=${reload} stale=${data !== undefined} />`}
    ${data !== undefined && html`<${Fragment}>${children(data)}<//>`}
  `;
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
