// Signing in: the authorization code flow with PKCE (RFC 7636).
//
// The tab's storage holds the verifier while the browser is at the issuer, and who was signed in.
// It never holds a token, so a reload asks the issuer again, with prompt=none. The issuer has one
// session for all tabs, so its answer may be for somebody else, and is then not taken.
import { actAs, get, post, Problem } from "./api.js";

const HOME = new URL("./", import.meta.url).href;
const PENDING = `${HOME} pending`;
const SIGNED_IN = `${HOME} signed-in`;
// These two are in the storage that all tabs share.
const LAST_SIGN_OUT = `${HOME} last-sign-out`;
const ASK_WHO = `${HOME} ask-who`;

/** This page's `{ person, since }`. It ends once `since` is no longer the last sign-out. */
let session = null;

const lastSignOut = () => localStorage.getItem(LAST_SIGN_OUT);
const holds = (one) => Boolean(one?.person) && one.since === lastSignOut();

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
  if (!answer.has("code")) {
    const before = JSON.parse(take(SIGNED_IN));
    return holds(before) ? signIn("none", before) : null;
  }
  if (answer.get("state") !== pending?.state || (answer.get("iss") ?? way.issuer) !== way.issuer) {
    throw failed("That answer does not belong to a sign-in that this tab began.");
  }
  const proof = { code: answer.get("code"), code_verifier: pending.verifier, redirect_uri: HOME };
  actAs((await post("workbench/sign-in", proof)).id_token);
  const me = await whoami(true);
  const person = JSON.stringify([me.tenant, me.acting_for.principal_id]);
  const { before } = pending;
  if (before && !(holds(before) && before.person === person)) {
    actAs(null);
    localStorage.setItem(ASK_WHO, "yes");
    throw failed("Somebody else has signed in or out in this browser. Sign in again.");
  }
  if (pending.prompt === "login") localStorage.removeItem(ASK_WHO);
  session = { person, since: lastSignOut() };
  sessionStorage.setItem(SIGNED_IN, JSON.stringify(session));
  return me;
}

async function whoami(signedIn) {
  const me = await get("whoami");
  const is = (...roles) => roles.some((role) => me.roles.includes(role));
  const made = (by) =>
    [by, by?.via].some((one) => one?.principal_id === me.acting_for.principal_id);
  const oversees = is("auditor", "steward");
  const seesReleases = me.of_release_tenant && (oversees || is("publisher"));
  return { ...me, signedIn, is, made, oversees, seesReleases };
}

/**
 * After a sign-out the issuer is told to ask who it is, or it would let the last person back in.
 * Otherwise it may ask nothing, so a tab that had a person takes only that person back.
 */
export async function signIn(
  prompt = localStorage.getItem(ASK_WHO) && "login",
  before = prompt === "login" ? null : session,
) {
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
  const pending = { state, verifier, prompt, before, hash: location.hash };
  sessionStorage.setItem(PENDING, JSON.stringify(pending));
  if (prompt === "none") location.replace(page);
  else location.assign(page);
}

function end() {
  actAs(null);
  take(SIGNED_IN);
  session = null;
}

export function signOut() {
  end();
  localStorage.setItem(ASK_WHO, "yes");
  localStorage.setItem(LAST_SIGN_OUT, randomId());
}

/** A page that the Back button restores has heard no storage event, so it looks for itself. */
export function whenSignedOutElsewhere(then) {
  function look() {
    if (!session || holds(session)) return;
    end();
    then();
  }
  addEventListener("storage", look);
  addEventListener("pageshow", look);
}
