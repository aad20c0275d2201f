"""An issuer's signing keys, found through discovery and kept for a while."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx
from joserfc import jwk
from joserfc.errors import JoseError

from dd_harness import outbound
from dd_harness.background import Background
from dd_harness.errors import HarnessError, Refused
from dd_harness.urls import secure_url
from dd_sdk.documents import DocumentError, Json, parse

FETCH_TIMEOUT_S = 5.0
"""For discovery and keys together."""
MAX_DOCUMENT_BYTES = 2**20
MAX_KEYS = 100
MIN_RSA_BITS = 2048
COOL_DOWN_S = 5.0
"""Between fetches, so that made-up key ids cannot turn the harness on its issuer."""
FRESH_S = 300.0
"""Older keys still serve while new ones are fetched behind the call."""
STALE_S = 3600.0
"""Older keys are not trusted, even if the issuer is down: it may have withdrawn them."""

log = logging.getLogger(__name__)


class Issuer:
    def __init__(self, url: str, clock: Callable[[], float]) -> None:
        self.url = url
        self.discovery_url = f"{url.rstrip('/')}/.well-known/openid-configuration"
        self._clock = clock
        self._pool = outbound.pool()
        self._background = Background()
        self._fetching: asyncio.Task[None] | None = None
        self._keys: tuple[jwk.Key, ...] = ()
        self._fetched = self._tried = -math.inf
        self._fault: str | None = None

    async def keys(self) -> tuple[jwk.Key, ...]:
        """The keys to trust now. It is the same tuple for as long as the issuer keeps them."""
        if self._age() > FRESH_S:
            self._refresh()
            if self._age() > STALE_S:
                return await self.newest_keys()
        return self._keys

    async def newest_keys(self) -> tuple[jwk.Key, ...]:
        """The keys, fetched again unless that was just done."""
        self._refresh()
        await self._background.wait(None)  # a caller who hangs up does not end the fetch
        if self._fault or self._age() > STALE_S:
            raise Refused("issuer-unavailable", self._fault or "the issuer's keys were not read")
        return self._keys

    async def fetch(self) -> tuple[jwk.Key, ...]:
        """What the issuer publishes now, or `HarnessError` with the cause."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                jwks_uri = self._jwks_uri(await self._get(self.discovery_url))
                listed = (await self._get(jwks_uri)).get("keys")
        except TimeoutError:
            cause = f"the issuer {self.url} did not answer within {FETCH_TIMEOUT_S:g} s"
            raise HarnessError(cause) from None
        if not isinstance(listed, list) or len(listed) > MAX_KEYS:
            raise HarnessError(f"{jwks_uri} is not a key set of at most {MAX_KEYS} keys")
        if keys := tuple(key for entry in listed if (key := _signing_key(entry)) is not None):
            return keys
        remedy = f"publish an EC or Ed25519 key, or an RSA key of {MIN_RSA_BITS} bits or more"
        raise HarnessError(f"{jwks_uri} holds no usable signing key", remedy)

    async def close(self) -> None:
        await self._background.close()
        await self._pool.aclose()

    def _age(self) -> float:
        return _since(self._fetched, self._clock())

    def _refresh(self) -> None:
        idle = self._fetching is None or self._fetching.done()
        if idle and _since(self._tried, self._clock()) >= COOL_DOWN_S:
            self._fetching = self._background.spawn(self._replace_keys())

    async def _replace_keys(self) -> None:
        try:
            keys = await self.fetch()
        except HarnessError as error:
            if str(error) != self._fault:
                log.warning("the issuer's keys cannot be read: %s", error)
            self._fault = str(error)
        else:
            if [key.as_dict() for key in keys] != [key.as_dict() for key in self._keys]:
                self._keys = keys
            self._fetched, self._fault = self._clock(), None
        finally:
            self._tried = self._clock()

    def _jwks_uri(self, discovery: Json) -> str:
        if (named := discovery.get("issuer")) != self.url:
            cause = f"DD_OIDC_ISSUER is {self.url!r}, but the provider calls itself {named!r:.300}"
            raise HarnessError(cause, "they must be the same to the last character")
        jwks_uri = discovery.get("jwks_uri")
        if not isinstance(jwks_uri, str):
            raise HarnessError(f"{self.discovery_url} names no jwks_uri")
        try:
            return secure_url(jwks_uri)
        except ValueError as error:
            raise HarnessError(f"the issuer's jwks_uri is {jwks_uri!r:.300}", str(error)) from None

    async def _get(self, url: str) -> Json:
        headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        try:
            async with outbound.exchange(self._pool, "GET", url, headers) as response:
                if response.status_code != 200:
                    remedy = "redirects are not followed" if response.is_redirect else ""
                    raise HarnessError(f"{url} answered HTTP {response.status_code}", remedy)
                document = parse(await outbound.read(response, MAX_DOCUMENT_BYTES))
        except (outbound.TooLarge, DocumentError) as error:
            raise HarnessError(f"{url} cannot be read: {error}") from None
        except (*outbound.NETWORK_ERRORS, httpx.InvalidURL, UnicodeError) as error:
            cause = str(error) or type(error).__name__
            raise HarnessError(f"{url} cannot be reached ({cause})") from None
        if not isinstance(document, dict):
            raise HarnessError(f"{url} is not a JSON object")
        return document


def _since(then: float, now: float) -> float:
    """A clock that was set back makes things old, or keys would be kept until it caught up."""
    return now - then if now >= then else math.inf


def _signing_key(entry: Any) -> jwk.Key | None:
    """One entry of a key set. An unusable one is left out, and does not spoil the rest."""
    if isinstance(entry, dict) and entry.get("kty") in ("RSA", "EC", "OKP"):
        with suppress(JoseError, ValueError, TypeError, LookupError):
            key = jwk.import_key(entry)
            key.check_use("sig")
            key.check_key_op("verify")
            if not isinstance(key, jwk.RSAKey) or key.public_key.key_size >= MIN_RSA_BITS:
                return key
    return None
