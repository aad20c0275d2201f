// Everything that waits for a person, counted for the navigation and the overview alike.
import { get } from "../api.js";
import { link } from "../router.js";
import { useLoad } from "./loading.js";

const QUEUES = [
  { noun: "review", path: "reviews", query: { state: "waiting" } },
  { noun: "correction", path: "feedback", query: { state: "open" }, tab: "corrections" },
  { noun: "exception", path: "exceptions", query: { state: "proposed" }, tab: "exceptions", needs: "oversees" },
  { noun: "stopped caller", path: "circuits", tab: "circuits", needs: "oversees" },
  { noun: "release", path: "releases", only: "proposed", page: "releases", needs: "seesReleases" },
];

async function counted({ noun, path, query, only, tab, page = "reviews" }, signal) {
  const { items, next } = await get(path, query, signal);
  const some = items.filter(({ state }) => !only || state === only).length;
  return { noun, page, href: link(page, null, { tab }), some, more: Boolean(next && !only) };
}

/** The queues that are not empty. Each is counted up to its first page, and then has `more`. */
export function useWaiting(me) {
  const queues = QUEUES.filter(({ needs }) => !needs || me[needs]);
  const { data } = useLoad("waiting", (signal) => Promise.all(queues.map((one) => counted(one, signal))));
  return data?.filter(({ some }) => some);
}

export const howMany = (queues) =>
  `${queues.reduce((sum, { some }) => sum + some, 0)}${queues.some(({ more }) => more) ? "+" : ""}`;
