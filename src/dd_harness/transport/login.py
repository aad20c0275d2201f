"""Signs a person in from a terminal: by device code (RFC 8628), or by a browser (RFC 8252)."""

import asyncio
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from dd_harness.base import http
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.urls import secure_url
from dd_harness.transport.oidc import MAX_DOCUMENT_BYTES, unverified
from dd_harness.transport.saved_tokens import Session, TokenKind
from dd_harness.upstream.oauth import code_challenge, form_request
from dd_sdk.documents import DocumentError, Json, parse

TIMEOUT_S = 30
WAIT_S = 600
"""For the person."""
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


class _Declined(HarnessError):
    def __init__(self, code: object, description: object = None) -> None:
        said = f"{code}: {description}" if description else str(code)
        unknown = code == "invalid_client"
        remedy = "if the client has a secret, set DD_OIDC_CLIENT_SECRET" if unknown else ""
        super().__init__(f"the provider answered {said!r:.300}", remedy)
        self.code = code


class _Unavailable(HarnessError):
    """The provider did not answer this time."""


@dataclass(frozen=True)
class Provider:
    """An issuer's discovery document."""

    document: Json

    @classmethod
    def discover(cls, issuer: str) -> "Provider":
        url = f"{_secure('issuer', issuer).rstrip('/')}/.well-known/openid-configuration"
        if (document := _ask(url)).get("issuer") != issuer:
            raise HarnessError(f"{url} does not describe the issuer {issuer}")
        return cls(document)

    def endpoint(self, name: str) -> str:
        return _secure(f"{name}_endpoint", self.document.get(f"{name}_endpoint"))

    def session(self, client_id: str, kind: TokenKind) -> Session:
        """One with no token yet. HTTP Basic is the default, which ORCID does not list."""
        session = Session(token_endpoint=self.endpoint("token"), client_id=client_id, kind=kind)
        listed = self.document.get("token_endpoint_auth_methods_supported")
        if isinstance(listed, list) and session.secret_by not in listed:
            session.secret_by = "client_secret_post"
        return session

    @property
    def takes_devices(self) -> bool:
        return bool(self.document.get("device_authorization_endpoint"))

    @property
    def usual_scope(self) -> str:
        offered = self.document.get("scopes_supported") or ["profile"]
        return " ".join(["openid", *(s for s in ("profile", "offline_access") if s in offered)])


def by_device(
    provider: Provider, session: Session, asked: Json, show: Callable[[str, str], None]
) -> Session:
    """`asked` holds the scope and any audience. `show` gets an address, and the code to enter."""
    url = provider.endpoint("device_authorization")
    session.public = True  # Entra refuses a secret here, though the workbench needs the same one
    verifier, pkce = _pkce()  # a Keycloak client can require it, and other providers ignore it
    begun = _ask_as(session, url, asked | pkce)
    try:
        page = begun.get("verification_uri") or begun["verification_url"]  # Google's spelling
        pause, code = max(0.1, float(begun.get("interval", 5))), begun["device_code"]
        deadline = time.monotonic() + min(WAIT_S, float(begun.get("expires_in", WAIT_S)))
        show(begun.get("verification_uri_complete") or page, begun["user_code"])
    except (KeyError, TypeError, ValueError):
        raise HarnessError(f"{url} gave no usable device code", "try --browser") from None
    wait, ending = pause, HarnessError("nobody signed in before the code expired", "try again")
    why = ending
    while time.monotonic() + wait < deadline:
        time.sleep(wait)
        try:
            proof = {"device_code": code, "code_verifier": verifier}
            return _fetched(session, grant_type=_DEVICE_GRANT, **proof)
        except _Declined as declined:
            if declined.code not in ("authorization_pending", "slow_down"):
                raise
            pause += 5 if declined.code == "slow_down" else 0
            wait, why = pause, ending
        except _Unavailable as unavailable:  # RFC 8628 3.5: go on, less often
            wait, why = max(pause, min(2 * wait, TIMEOUT_S)), unavailable
    raise why


def by_browser(
    provider: Provider, session: Session, asked: Json, port: int, show: Callable[[str], None]
) -> Session:
    state = secrets.token_urlsafe(24)
    verifier, pkce = _pkce()
    with _callback(port, state) as (back, answers):
        page = provider.endpoint("authorization")
        query = {"response_type": "code", "client_id": session.client_id, "redirect_uri": back}
        show(
            page
            + ("&" if "?" in page else "?")
            + urlencode(query | asked | pkce | {"state": state})
        )
        try:
            answer = answers.get(timeout=WAIT_S)
        except Empty:
            raise HarnessError(f"nobody signed in within {WAIT_S} s", "try again") from None
    if "code" not in answer:
        raise _Declined(answer.get("error"), answer.get("error_description"))
    if answer.get("iss", provider.document["issuer"]) != provider.document["issuer"]:  # RFC 9207
        raise HarnessError("the browser came back from another issuer")
    return redeemed(session, answer["code"], verifier, back)


def redeemed(session: Session, code: str, verifier: str, redirect_uri: str) -> Session:
    proof = {"code": code, "code_verifier": verifier, "redirect_uri": redirect_uri}
    return _fetched(session, grant_type="authorization_code", **proof)


def renewed(session: Session) -> Session:
    return _fetched(session, grant_type="refresh_token", refresh_token=session.refresh_token)


def _pkce() -> tuple[str, Json]:
    """A verifier, and the fields that commit to it."""
    verifier = secrets.token_urlsafe(48)
    return verifier, {"code_challenge": code_challenge(verifier), "code_challenge_method": "S256"}


def _fetched(session: Session, **grant: Any) -> Session:
    tokens = _ask_as(session, session.token_endpoint, grant)
    if not isinstance(token := tokens.get(session.kind), str):
        raise HarnessError(f"the provider gave no {session.kind}")
    refresh = tokens.get("refresh_token") or session.refresh_token
    try:
        expires = unverified(token.encode())[1].get("exp")  # it is for the server to verify
        fresh = {"token": token, "refresh_token": refresh, "expires": expires}
        return Session.model_validate(session.model_dump() | fresh)
    except (Refused, ValueError):
        raise HarnessError(f"the provider's {session.kind} is not a signed JWT") from None


def _secure(name: str, url: object) -> str:
    try:
        return secure_url(url if isinstance(url, str) else "")
    except ValueError as error:
        raise HarnessError(f"the provider's {name} is {url!r:.300}", str(error)) from None


def _ask_as(client: Session, url: str, form: Json) -> Json:
    """Sends a form as the client, and notes it if a public one is asked for its secret."""
    secret = os.environ.get("DD_OIDC_CLIENT_SECRET")
    if client.public and secret:
        try:
            return _ask(url, *form_request(client.client_id, None, client.secret_by, form))
        except _Declined as declined:
            if declined.code not in ("invalid_client", "unauthorized_client", "invalid_request"):
                raise
            client.public = False
    return _ask(url, *form_request(client.client_id, secret, client.secret_by, form))


def _ask(url: str, headers: dict[str, str] | None = None, body: bytes | None = None) -> Json:
    """The provider's document, or its answer to a form. No error quotes a token."""
    headers = headers or {"Accept": "application/json"}

    async def exchange() -> tuple[http.Response, bytes]:
        async with (
            asyncio.timeout(TIMEOUT_S),
            aclosing(http.Client(proxied=True)) as issuer,
            issuer.exchange("POST" if body else "GET", url, headers, body) as reply,
        ):
            return reply, await http.read(reply, MAX_DOCUMENT_BYTES)

    try:
        reply, raw = http.blocking(exchange())
        answer = parse(raw)
    except http.TooLarge:
        raise HarnessError(f"{url} answered with over {MAX_DOCUMENT_BYTES} bytes") from None
    except http.NETWORK_ERRORS as error:
        raise _Unavailable(f"{url} cannot be reached ({http.describe(error)})") from None
    except DocumentError:
        answer = None
    code = answer.get("error") if isinstance(answer, dict) else None
    busy = reply.status_code >= 500 or (reply.status_code in (408, 429) and code != "slow_down")
    if busy or code == "temporarily_unavailable":
        raise _Unavailable(f"{url} is unavailable (HTTP {reply.status_code})")
    if isinstance(answer, dict) and code:
        raise _Declined(code, answer.get("error_description"))
    if not (reply.is_success and isinstance(answer, dict)):
        raise HarnessError(f"{url} answered HTTP {reply.status_code}, and not as OAuth prescribes")
    return answer


@contextmanager
def _callback(port: int, state: str) -> Iterator[tuple[str, SimpleQueue[dict[str, str]]]]:
    """Listens on loopback. A request without the state is not the browser's, and is ignored."""
    answers = SimpleQueue[dict[str, str]]()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            answer = dict(parse_qsl(urlsplit(self.path).query))
            ours = secrets.compare_digest(answer.get("state", "").encode(), state.encode())
            text = b"You can close this page, and go back to the terminal." if ours else b""
            self.send_response(200 if ours else 404)
            self.send_header("Content-Type", "text/plain")
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)
            if ours:
                answers.put(answer)

        def log_message(self, *_: Any, **__: Any) -> None:
            """The request's line holds the code."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        cause = f"cannot listen on port {port} ({error.strerror})"
        raise HarnessError(cause, "try another --port") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/callback", answers
        finally:
            server.shutdown()
