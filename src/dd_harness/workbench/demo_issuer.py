"""An OpenID provider for `dd-harness demo`, where anyone may be any of five people.

Only the demo starts it, on loopback. No setting or option of `serve` leads here.
"""

import secrets
import time
from dataclasses import replace
from html import escape
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwk, jwt
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from dd_harness.base.urls import is_loopback
from dd_harness.domain.principal import Identity, Principal
from dd_harness.upstream.oauth import code_challenge
from dd_harness.workbench.files import HEADERS, STATIC
from dd_sdk.documents import Json

CLIENT_ID = "workbench"
PEOPLE = {
    "researcher": ("Example researcher", [], "Asks agents, and sees their own runs."),
    "steward": (
        "First steward",
        ["steward"],
        "Sees every run, decides reviews, proposes releases.",
    ),
    "second-steward": ("Second steward", ["steward"], "Decides what the first steward asked for."),
    "publisher": ("Example publisher", ["publisher"], "Publishes what a steward has proposed."),
    "auditor": ("Example auditor", ["auditor"], "Reads every run and the report. Decides nothing."),
}
TOKEN_S = 8 * 3600
CODE_S = 60
MAX_CODES = 100
MAX_FORM_BYTES = 8192

_COOKIE = "dd-demo-person"
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>Demo sign-in</title>
<link rel="stylesheet" href="style.css"><link rel="icon" href="icon.svg">
<main class="gate"><h1>Who would you like to be?</h1>
<p class="quiet">This is the demo's own issuer, so there are no passwords.</p>
<ul class="people">{}</ul></main></html>"""


class DemoIssuer:
    def __init__(self, url: str) -> None:
        self.url = url
        self._key = jwk.ECKey.generate_key("P-256", auto_kid=True)
        self._codes: dict[str, tuple[float, dict[str, str]]] = {}
        # Cookies are shared between ports, so a later demo must not take this one's for its own.
        self._sessions = {secrets.token_urlsafe(): subject for subject in PEOPLE}
        self.app = Starlette(
            routes=[
                Route("/.well-known/openid-configuration", self._describe),
                Route("/keys", self._keys),
                Route("/authorize", self._authorize),
                Route("/token", self._token, methods=["POST"]),
                Route("/style.css", _static),
                Route("/icon.svg", _static),
            ]
        )

    async def _describe(self, request: Request) -> Response:
        return JSONResponse(
            {
                "issuer": self.url,
                "authorization_endpoint": f"{self.url}/authorize",
                "token_endpoint": f"{self.url}/token",
                "jwks_uri": f"{self.url}/keys",
                "response_types_supported": ["code"],
                "subject_types_supported": ["public"],
                "id_token_signing_alg_values_supported": ["ES256"],
                "code_challenge_methods_supported": ["S256"],
            }
        )

    async def _keys(self, request: Request) -> Response:
        return JSONResponse({"keys": [self._key.as_dict(private=False)]})

    async def _authorize(self, request: Request) -> Response:
        asked = dict(request.query_params)
        if not _is_the_workbench(asked):
            return Response("Sign in from the demo's workbench.", 400, media_type="text/plain")
        answer = {"state": asked.get("state", ""), "iss": self.url}
        if asked.get("prompt") == "none":
            asked["person"] = self._sessions.get(request.cookies.get(_COOKIE, ""), "")
        elif asked.get("person") not in PEOPLE:
            return HTMLResponse(_choices(asked), headers=HEADERS)
        if asked["person"]:
            answer["code"] = secrets.token_urlsafe()
            self._codes[answer["code"]] = time.monotonic() + CODE_S, asked
            if len(self._codes) > MAX_CODES:
                del self._codes[next(iter(self._codes))]
        else:
            answer["error"] = "login_required"
        response = RedirectResponse(f"{asked['redirect_uri']}?{urlencode(answer)}", 303)
        for session, subject in self._sessions.items():
            if subject == asked["person"]:
                response.set_cookie(_COOKIE, session, path="/authorize", httponly=True)
        return response

    async def _token(self, request: Request) -> Response:
        size = request.headers.get("content-length", "")
        raw = await request.body() if size.isdecimal() and int(size) <= MAX_FORM_BYTES else b""
        form = dict(parse_qsl(raw.decode("latin-1")))
        until, asked = self._codes.pop(form.get("code", ""), (0, {}))
        verifier = form.get("code_verifier", "")
        if (
            time.monotonic() > until
            or form.get("redirect_uri") != asked["redirect_uri"]
            or not verifier.isascii()
            or code_challenge(verifier) != asked["code_challenge"]
        ):
            return JSONResponse({"error": "invalid_grant"}, 400)
        token = self.token_for(asked["person"], asked.get("nonce"))
        return JSONResponse({"id_token": token, "access_token": token, "token_type": "Bearer"})

    def token_for(self, person: str, nonce: str | None = None) -> str:
        (name, roles, _), issued = PEOPLE[person], int(time.time())
        claims = {"iss": self.url, "aud": CLIENT_ID, "iat": issued, "exp": issued + TOKEN_S}
        claims |= {"sub": person, "name": name, "roles": roles}
        claims |= {} if nonce is None else {"nonce": nonce}
        return jwt.encode({"alg": "ES256", "kid": self._key.kid}, claims, self._key)


class DemoIdentity:
    """A call with no token acts for the starter's principal, so that `curl` works as it is."""

    def __init__(self, oidc: Identity, otherwise: Principal) -> None:
        self._oidc = oidc
        self._otherwise = otherwise

    async def authenticate(self, token: str | None) -> Principal:
        if token is None:
            return self._otherwise
        person = await self._oidc.authenticate(token)
        # The ids of the starter's profile, which cannot know the issuer's port.
        return replace(person, id=f"urn:example:{person.id.rpartition('/')[2]}")

    def security_schemes(self) -> Json:
        return {}

    async def close(self) -> None:
        await self._oidc.close()


def _is_the_workbench(asked: dict[str, str]) -> bool:
    try:
        back = urlsplit(asked.get("redirect_uri", ""))
    except ValueError:
        return False
    return (
        asked.get("redirect_uri") == f"http://{back.netloc}/workbench/"
        and back.username is None
        and is_loopback(back.hostname or "")
        and (asked.get("client_id"), asked.get("code_challenge_method")) == (CLIENT_ID, "S256")
        and bool(asked.get("code_challenge"))
    )


def _choices(asked: dict[str, str]) -> str:
    return _PAGE.format(
        "".join(
            f'<li><a href="?{escape(urlencode(asked | {"person": subject}))}">'
            f"<strong>{name}</strong> <span>{about}</span></a></li>"
            for subject, (name, _, about) in PEOPLE.items()
        )
    )


async def _static(request: Request) -> Response:
    name = "style.css" if request.url.path.endswith(".css") else "icon.svg"
    kind = "text/css" if name == "style.css" else "image/svg+xml"
    return Response((STATIC / name).read_bytes(), media_type=kind)
