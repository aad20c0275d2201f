"""The server's half of the authorization code flow.

The page keeps the PKCE verifier and the token. The code is redeemed from here, so that the page
talks to no other origin and the issuer needs no CORS. Nothing is kept, so any replica can end
a sign-in that another began.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, Field
from starlette.responses import Response
from starlette.routing import BaseRoute

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.transport import http, login
from dd_harness.transport.oidc import FRESH_S, unverified
from dd_harness.transport.rest.operations import Given, Operations
from dd_harness.upstream.oauth import code_challenge

MAX_AT_ONCE = 4
"""Requests to the issuer. The routes are public, and must not turn the harness on it."""

T = TypeVar("T")


class WayIn(BaseModel):
    issuer: str | None = Field(None, description="Null where nobody signs in.")
    authorization_endpoint: str | None = None
    client_id: str | None = None
    scope: str | None = None


class Redemption(Given):
    code: str = Field(min_length=1, max_length=8192)
    code_verifier: str = Field(pattern=r"^[A-Za-z0-9._~-]{43,128}$")
    redirect_uri: str = Field(max_length=2048, pattern=r"^https?://[^?#]+/workbench/$")


class Token(BaseModel):
    id_token: str


class _Issuer:
    def __init__(self, url: str, client_id: str) -> None:
        self._url, self._client_id = url, client_id
        self._provider, self._found = login.Provider({}), -math.inf
        self._asking = asyncio.Semaphore(MAX_AT_ONCE)

    async def way_in(self) -> WayIn:
        page = await self._read(lambda provider: provider.endpoint("authorization"))
        scope = self._provider.usual_scope.removesuffix(" offline_access")
        return WayIn(
            issuer=self._url, authorization_endpoint=page, client_id=self._client_id, scope=scope
        )

    async def redeem(self, asked: Redemption) -> Token:
        session = await self._read(lambda provider: provider.session(self._client_id, "id_token"))
        proof = asked.code, asked.code_verifier, asked.redirect_uri
        redeemed = await self._ask("unauthenticated", lambda: login.redeemed(session, *proof))
        # An issuer may ignore PKCE, and this route would then lend the client's secret to whoever
        # has seen a code. So the page sends its challenge as the nonce too.
        nonce = unverified(redeemed.token.encode())[1].get("nonce")
        if nonce != code_challenge(asked.code_verifier):
            raise Refused("unauthenticated", "the token's nonce is not that of this sign-in")
        return Token(id_token=redeemed.token)

    async def _read(self, part: Callable[[login.Provider], T]) -> T:
        if not self._client_id:
            raise Refused("not-found", "people sign in as a client; set DD_OIDC_CLIENT_ID")
        if time.monotonic() - self._found > FRESH_S:
            found = await self._ask(
                "issuer-unavailable", lambda: login.Provider.discover(self._url)
            )
            self._provider, self._found = found, time.monotonic()
        try:
            return part(self._provider)
        except HarnessError as error:
            raise Refused("issuer-unavailable", str(error)) from None

    async def _ask(self, slug: str, ask: Callable[[], T]) -> T:
        if self._asking.locked():
            raise Refused("overloaded", "others are signing in; try again")
        async with self._asking:
            try:
                return await asyncio.to_thread(ask)
            except HarnessError as error:
                raise Refused(slug, str(error)) from None


def routes(site: http.Site) -> list[BaseRoute]:
    api, url = Operations(site), site.settings.oidc_issuer
    issuer = _Issuer(url, site.settings.oidc_client_id or "") if url else None
    path, refuses = "/workbench/sign-in", ["not-found", "issuer-unavailable", "overloaded"]

    @api.route(
        "GET", path, "Say how a browser signs in", who="public", reply=WayIn, refuses=refuses
    )
    async def get_way_in() -> WayIn:
        return await issuer.way_in() if issuer else WayIn()

    @api.route(
        "POST",
        path,
        "Redeem an authorization code",
        who="public",
        reply=Token,
        refuses=[*refuses, "unauthenticated"],
    )
    async def redeem_code(body: Redemption) -> Response:
        if issuer is None:
            raise Refused("not-found", "nobody signs in to this server")
        token = await issuer.redeem(body)
        return http.json_response(token.model_dump(), headers={"Cache-Control": "no-store"})

    return api.routes
