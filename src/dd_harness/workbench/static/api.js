// Every request to the harness. The token is in this module's memory and nowhere else.
import { withQuery } from "./router.js";

const ROOT = new URL("../", import.meta.url);

let token = null;
let identity = new AbortController();

/** Changes whom requests are made for, and cancels those made for the one before. */
export function actAs(next) {
  identity.abort();
  identity = new AbortController();
  token = next;
}

export class Problem extends Error {
  constructor(status, { title, detail }) {
    super(detail);
    Object.assign(this, { status, title });
  }
}

/** A path whose values are percent-encoded: at`runs/${id}`. */
export const at = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

async function request(path, { body, signal } = {}) {
  const headers = { "A2A-Version": "1.0" };
  if (token) headers.Authorization = `Bearer ${token}`;
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(new URL(path, ROOT), {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers,
    signal: signal ? AbortSignal.any([signal, identity.signal]) : identity.signal,
  }).catch((error) => {
    if (error.name === "AbortError") throw error;
    const detail = "Check your connection, and that the server is running.";
    throw new Problem(0, { title: "The harness cannot be reached", detail });
  });
  if (response.ok) return response;
  const said = await response.json().catch(() => ({}));
  throw new Problem(response.status, {
    title: said.title ?? `The server answered HTTP ${response.status}`,
    detail: said.detail ?? said.error?.message ?? "",
  });
}

export const get = async (path, query, signal) =>
  (await request(withQuery(path, query), { signal })).json();

const tabs = new BroadcastChannel(ROOT.href);
const followers = new Set();
const tell = () => followers.forEach((follower) => follower());
tabs.addEventListener("message", tell);

/** Calls `follower` when any tab may have changed something. Returns the function that ends that. */
export function whenChanged(follower) {
  followers.add(follower);
  return () => followers.delete(follower);
}

export function changed() {
  tell();
  tabs.postMessage(null);
}

/** A refusal counts as a change too: it often means that the page was behind. */
export const post = async (path, body = {}) =>
  (await request(path, { body }).finally(changed)).json();

/** The results of a streamed A2A call, one by one. An empty one says that the stream is open. */
export async function* stream(path, method, params, signal) {
  const response = await request(path, { body: { jsonrpc: "2.0", id: 1, method, params }, signal });
  if (!response.headers.get("content-type").startsWith("text/event-stream")) {
    return yield resultOf(await response.json());
  }
  yield {};
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield resultOf(JSON.parse(line.slice(5)));
    }
  }
}

export const call = async (path, method, params) =>
  resultOf(await post(path, { jsonrpc: "2.0", id: 1, method, params }));

function resultOf({ result, error }) {
  if (error) throw new Problem(400, { title: "The call was refused", detail: error.message });
  return result;
}

export function save(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

export const download = async (name, path, body) =>
  save(name, await (await request(path, { body })).blob());
