"""OAuth as a client: its form requests, PKCE, and tokens by the client credentials grant."""

import asyncio
import hashlib
import time
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote_plus, urlencode

from dd_harness.base import http
from dd_harness.base.jobs import Flight
from dd_harness.base.retry import LOST, REFUSED, retry_after
from dd_sdk.documents import DocumentError, Json, parse

if TYPE_CHECKING:
    from dd_harness.upstream.credentials import OAuth

TOKEN_TIMEOUT_S = 10.0
MAX_REPLY_BYTES = 2**16
MAX_TOKEN_LENGTH = 16384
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


def form_request(
    client_id: str, secret: str | None, method: str, fields: Mapping[str, str | None]
) -> tuple[dict[str, str], bytes]:
    """The headers and body of a client's POST to its issuer. Empty fields are left out."""
    headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
    if secret and method == "client_secret_basic":
        pair = f"{quote_plus(client_id)}:{quote_plus(secret)}"  # RFC 6749, section 2.3.1
        headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
    else:
        fields = {**fields, "client_id": client_id, "client_secret": secret}
    return headers, urlencode({name: value for name, value in fields.items() if value}).encode()


def code_challenge(verifier: str) -> str:
    """PKCE's S256 (RFC 7636)."""
    return urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).rstrip(b"=").decode()


class Tokens:
    """Keeps one token, and fetches the next before it expires."""

    def __init__(self, options: "OAuth", secret: Callable[[], str], client: http.Client) -> None:
        self._options = options
        self._secret = secret
        self._client = client
        self._token = ""
        self._renew_at = self._expires_at = 0.0
        self._fetching = Flight(self._fetch)

    async def current(self) -> str:
        """Raises `http.NoCredentials`."""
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
        await self._client.aclose()

    async def _fetch(self) -> str:
        asked_at, reply = time.monotonic(), await self._ask()
        token = reply.get("access_token")
        usable = isinstance(token, str) and token.isascii() and token.isprintable()
        if not usable or not 0 < len(str(token)) <= MAX_TOKEN_LENGTH:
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
        fields = {
            "grant_type": "client_credentials",
            "scope": " ".join(options.scopes),
            "audience": options.audience,
            "resource": options.resource,
        }
        headers, form = form_request(options.client_id, self._secret(), options.method, fields)
        try:
            async with (
                asyncio.timeout(TOKEN_TIMEOUT_S),
                self._client.exchange("POST", options.token_url, headers, form) as reply,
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
