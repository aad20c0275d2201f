// The address is #/page/id?name=value, so links work under any path prefix and reach no log.
import { useEffect, useState } from "./view.js";

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const link = (page, id, query) =>
  withQuery(id == null ? `#/${page}` : `#/${page}/${encodeURIComponent(id)}`, query);

export function go(address) {
  location.hash = address;
}

export function currentRoute() {
  const [, page, id, search] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)/s);
  const query = Object.fromEntries(new URLSearchParams(search));
  try {
    return { page: page || "overview", id: id ? decodeURIComponent(id) : null, query };
  } catch {
    return { page: "unknown", id: null, query };
  }
}

/** This page's address, with some of its query changed. */
export function here(changes) {
  const { page, id, query } = currentRoute();
  return link(page, id, { ...query, ...changes });
}

export function useRoute() {
  const [route, setRoute] = useState(currentRoute);
  useEffect(() => {
    const follow = () => setRoute(currentRoute());
    follow();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}
