// A draft of the profile, kept in this browser for the person who began it.
import { useEffect, useState } from "../view.js";

const HOME = new URL("../", import.meta.url).href;

/** What is kept, or null, and the function that replaces it. That person's other tabs follow. */
export function useKept(me) {
  const name = `${HOME} draft ${JSON.stringify([me.tenant, me.acting_for.principal_id])}`;
  const read = () => JSON.parse(localStorage.getItem(name));
  const [kept, setKept] = useState(read);
  useEffect(() => {
    const follow = ({ key }) => key === name && setKept(read());
    addEventListener("storage", follow);
    return () => removeEventListener("storage", follow);
  }, [name]);
  function keep(next) {
    setKept(next);
    if (next) localStorage.setItem(name, JSON.stringify(next));
    else localStorage.removeItem(name);
  }
  return [kept, keep];
}

const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const idOf = (item) => item.id ?? JSON.stringify(item);
const byId = (list = []) => Object.fromEntries(list.map((item) => [idOf(item), item]));

/** What `mine` and `theirs` each changed in `base`, together. Where both did, mine stands. */
export function merged(base, mine, theirs) {
  if (same(base, mine)) return theirs;
  if (same(base, theirs) || typeof mine !== "object" || typeof theirs !== "object") return mine;
  if (!Array.isArray(mine)) {
    const keys = Object.keys({ ...theirs, ...mine });
    const all = keys.map((key) => [key, merged(base?.[key], mine[key], theirs[key])]);
    return Object.fromEntries(all.filter(([, value]) => value !== undefined));
  }
  const items = merged(byId(base), byId(mine), byId(theirs));
  const [was, own, other] = [base ?? [], mine, theirs].map((list) => list.map(idOf));
  const shared = (a, b) => a.filter((id) => b.includes(id));
  const moved = !same(shared(was, own), shared(own, was));
  const [order, rest] = moved ? [own, other] : [other, own];
  rest.forEach((id, n) => {
    const next = rest.slice(n + 1).find((later) => order.includes(later));
    if (!order.includes(id)) order.splice(next ? order.indexOf(next) : order.length, 0, id);
  });
  return order.filter((id) => id in items).map((id) => items[id]);
}
