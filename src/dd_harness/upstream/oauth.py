"""Access tokens by the OAuth client credentials grant."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.client import DEFAULT_HEADERS
from authlib.oauth2.rfc6749.parameters import prepare_token_request

from dd_harness.base import http
from dd_harness.base.jobs import Flight
from dd_harness.base.retry import LOST, REFUSED, retry_after
from dd_harness.upstream.credentials import MAX_SECRET_BYTES, OAuth
from dd_sdk.documents import DocumentError, Json, parse

TOKEN_TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 2**16
DEFAULT_LIFETIME_S = 300.0
"""Of a token that comes without `expires_in`."""

_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
    "invalid_target",
)
"""The standard ones. Nothing else of the issuer's reply is repeated, since it may quote ours."""


class Tokens:
    """Keeps one token, and fetches the next before it expires."""

    def __init__(
        self, options: OAuth, secret: Callable[[], str], transport: http.Transport
    ) -> None:
        self._options = options
        self._secret = secret
        self._transport = transport
        self._token = ""
        self._renew_at = self._expires_at = 0.0
        self._fetching = Flight(self._fetch)

    async def current(self) -> str:
        """Raises `outbound.NoCredentials`."""
        now = time.monotonic()
        if now >= self._expires_at:
            return await self._fetching.result()
        if now >= self._renew_at:
            self._renew_at = now + 1  # so an issuer that is down is asked once a second
            self._fetching.start()
        return self._token

    def forget(self) -> None:
        self._expires_at = 0.0

    async def close(self) -> None:
        self._fetching.cancel()
        await self._transport.aclose()

    async def _fetch(self) -> str:
        asked_at, reply = time.monotonic(), await self._ask()
        token = reply.get("access_token")
        usable = isinstance(token, str) and token.isascii() and token.isprintable()
        if not usable or not 0 < len(str(token)) <= MAX_SECRET_BYTES:
            raise self._failed("its reply holds no access_token")
        if str(reply.get("token_type", "bearer")).lower() != "bearer":
            raise self._failed("its token is not a bearer token")
        lifetime = DEFAULT_LIFETIME_S
        with suppress(KeyError, TypeError, ValueError):
            lifetime = min(86400.0, float(reply["expires_in"]))  # some issuers send a string
        self._renew_at, self._expires_at = asked_at + 0.75 * lifetime, asked_at + 0.95 * lifetime
        self._token = str(token)
        return self._token

    async def _ask(self) -> Json:
        options = self._options
        form = prepare_token_request(
            "client_credentials",
            scope=" ".join(options.scopes) or None,
            audience=options.audience,
            resource=options.resource,
        )
        client: Any = ClientAuth(options.client_id, self._secret(), options.method)
        url, headers, form = client.prepare("POST", options.token_url, dict(DEFAULT_HEADERS), form)
        try:
            async with (
                asyncio.timeout(TOKEN_TIMEOUT_S),
                http.exchange(self._transport, "POST", url, headers, form.encode()) as reply,
            ):
                raw = await http.read(reply, MAX_REPLY_BYTES)
        except http.TooLarge as error:
            raise self._failed(str(error)) from None
        except http.NETWORK_ERRORS as error:
            raise self._failed(http.describe(error), wait_s=0) from None
        body = None
        with suppress(DocumentError):
            body = parse(raw)
        body = body if isinstance(body, dict) else {}
        if reply.is_success:
            return body
        code = f" ({body['error']})" if body.get("error") in _ERROR_CODES else ""
        passing = reply.status_code in REFUSED | LOST
        wait_s = (retry_after(reply.headers) or 0) if passing else None
        raise self._failed(f"it answers HTTP {reply.status_code}{code}", wait_s)

    def _failed(self, cause: str, wait_s: float | None = None) -> http.NoCredentials:
        return http.NoCredentials(f"{self._options.token_url} gives no token: {cause}", wait_s)
