// Signing in: the authorization code flow with PKCE (RFC 7636).
//
// The tab's storage holds the verifier while the browser is at the issuer, and a mark that somebody
// was signed in. It never holds a token, so a reload asks the issuer again, with prompt=none.
import { actAs, get, post, Problem } from "./api.js";

const HOME = new URL("./", import.meta.url).href;
const PENDING = `${HOME} pending`;
const SIGNED_IN = `${HOME} signed-in`;
const SIGNED_OUT = `${HOME} signed-out`;

const base64url = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

export const randomId = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

function take(name) {
  const value = sessionStorage.getItem(name);
  sessionStorage.removeItem(name);
  return value;
}

const failed = (detail) => new Problem(0, { title: "You are not signed in", detail });

/** Who is at this page: null if they must sign in, undefined while the browser leaves for that. */
export async function begin() {
  const answer = new URLSearchParams(location.search);
  const pending = JSON.parse(take(PENDING));
  history.replaceState(null, "", HOME + (location.hash || (pending?.hash ?? "")));
  const way = await get("workbench/sign-in");
  if (!way.issuer) return whoami(false);
  if (pending && answer.has("error")) {
    // Before the state is checked, since some issuers leave it out of a refusal.
    if (pending.prompt === "none") return null;
    throw failed(`The issuer said: ${answer.get("error_description") ?? answer.get("error")}`);
  }
  if (!answer.has("code")) return take(SIGNED_IN) ? signIn("none") : null;
  if (answer.get("state") !== pending?.state || (answer.get("iss") ?? way.issuer) !== way.issuer) {
    throw failed("That answer does not belong to a sign-in that this tab began.");
  }
  const proof = { code: answer.get("code"), code_verifier: pending.verifier, redirect_uri: HOME };
  actAs((await post("workbench/sign-in", proof)).id_token);
  const me = await whoami(true);
  take(SIGNED_OUT);
  sessionStorage.setItem(SIGNED_IN, "yes");
  return me;
}

async function whoami(signedIn) {
  const me = await get("whoami");
  const is = (...roles) => roles.some((role) => me.roles.includes(role));
  const made = (by) =>
    [by, by?.via].some((one) => one?.principal_id === me.acting_for.principal_id);
  return { ...me, signedIn, is, made, oversees: is("auditor", "steward") };
}

/** After signing out the issuer is told to ask again, or it would let the same person back in. */
export async function signIn(prompt = sessionStorage.getItem(SIGNED_OUT) && "login") {
  if (!isSecureContext) throw failed("Signing in needs HTTPS, or a server on this machine.");
  const way = await get("workbench/sign-in");
  const [state, verifier] = [randomId(), randomId()];
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier));
  const asked = {
    response_type: "code",
    client_id: way.client_id,
    redirect_uri: HOME,
    scope: way.scope,
    state,
    code_challenge: base64url(digest),
    code_challenge_method: "S256",
    nonce: base64url(digest), // the harness checks it, for an issuer that ignores PKCE
    ...(prompt && { prompt }),
  };
  const page = new URL(way.authorization_endpoint);
  for (const [name, value] of Object.entries(asked)) page.searchParams.set(name, value);
  take(SIGNED_IN);
  sessionStorage.setItem(PENDING, JSON.stringify({ state, verifier, prompt, hash: location.hash }));
  if (prompt === "none") location.replace(page);
  else location.assign(page);
}

export function signOut() {
  actAs(null);
  take(SIGNED_IN);
  sessionStorage.setItem(SIGNED_OUT, "yes");
}
