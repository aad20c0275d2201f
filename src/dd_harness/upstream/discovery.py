"""Reaches an A2A agent over HTTP, finds its card and its endpoint, and keeps them fresh."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import orjson

from dd_harness.base import http
from dd_harness.base.jobs import Flight
from dd_harness.base.scrub import scrub
from dd_harness.base.urls import as_sent, http_url, origin, without_query
from dd_harness.domain.a2a import DIALECTS, Dialect
from dd_harness.domain.card import BadCard, Card
from dd_harness.domain.events import AgentFailed
from dd_harness.upstream.agents_file import AgentEntry
from dd_harness.upstream.credentials import Auth, Credentials
from dd_sdk.documents import DocumentError, Json, parse

CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
"""The second is where agents kept their cards before A2A 0.3."""
CARD_TIMEOUT_S = 5.0
MAX_CARD_BYTES = 2**20

_REFRESH_AGAIN_S = 5.0
_ITSELF = frozenset({"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"})
"""What a server calls itself when nobody has told it its name."""

log = logging.getLogger(__name__)


class Link:
    """Requests to one agent, with its credentials, which are removed from what it sends back."""

    def __init__(self, entry: AgentEntry, transport: http.Transport | None) -> None:
        auth, tls = (Auth(), None) if entry.disabled else (entry.auth, entry.tls)
        context, external = tls.context() if tls else None, entry.boundary == "external"
        self._transport = transport or http.Client(context, proxied=external)
        self._credentials = Credentials(auth, tls)
        self._plain: tuple[str, ...] = ()
        self._forms: tuple[str, ...] = ()

    @property
    def secrets(self) -> tuple[str, ...]:
        """Each as it is sent, and as it would stand in a URL."""
        if (plain := self._credentials.secrets) is not self._plain:
            forms = (form for s in plain for form in (s, quote(s), quote(s, safe="")))
            self._plain, self._forms = plain, tuple(dict.fromkeys(forms))
        return self._forms

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | Json | None = None
    ) -> http.Response:
        """A request that meets 401 is sent once more if its credentials could be renewed.

        JSON is written anew for each attempt, so that its bytes are not held while an agent works.
        """

        def written() -> bytes | None:
            return orjson.dumps(body) if isinstance(body, dict) else body

        own = await self._credentials.headers()
        reply = await self._transport.send(method, url, {**headers, **own}, written())
        if reply.status_code != 401:
            return reply
        with ExitStack() as unwanted:
            unwanted.callback(reply.close)
            if not await self._credentials.renewed(own):
                unwanted.pop_all()
                return reply
        own = await self._credentials.headers()
        return await self._transport.send(method, url, {**headers, **own}, written())

    def parse(self, raw: bytes) -> Any:
        """What the agent sent, less any secret. Raises `DocumentError`."""
        if not self.secrets:
            return parse(raw)
        try:
            return scrub(parse(raw), self.secrets)
        except DocumentError as error:  # its excerpt may end in the middle of a secret
            raise DocumentError(error.cause) from None

    def excerpt(self, text: str) -> str:
        """The beginning of something that the agent sent, less any secret, on one line."""
        return ascii(scrub(text, self.secrets)[:300])

    def status(self, reply: http.Response) -> str:
        """An unwelcome status for the operator, with what to do about it."""
        said = f"HTTP {reply.status_code}"
        if reply.is_redirect:
            target = self.excerpt(reply.headers.get("location", ""))
            return f"{said}, to {target}; redirects are not followed, so correct url or endpoint"
        return f"{said}; check auth in agents.yaml" if reply.status_code in (401, 403) else said

    async def close(self) -> None:
        await self._credentials.close()
        await self._transport.aclose()


@dataclass(frozen=True)
class Endpoint:
    card: Card
    url: str
    dialect: Dialect
    tenant: str | None
    streams: bool


class _NotServed(Exception):
    """No card came, which says nothing against the one that is known."""


class Discovery:
    def __init__(self, entry: AgentEntry, link: Link) -> None:
        self.known: Endpoint | None = None
        """The last usable card, however old."""
        self.reachable: bool | None = None
        """Whether the agent could be used when last asked. `None` before that."""
        self._entry = entry
        self._link = link
        self._published = b""
        self._fetched = False
        """The last fetch succeeded, so that a failure is news."""
        self._refresh_at = self._usable_until = 0.0
        self._fetching = Flight(self._fetch)

    async def endpoint(self) -> Endpoint:
        """A card that has aged is fetched again without holding up the call, within its grace."""
        now = time.monotonic()
        if self.known is None or now >= self._usable_until:
            return await self._fetching.result()
        if now >= self._refresh_at:
            self._refresh_at = now + min(self._entry.card_refresh_s, _REFRESH_AGAIN_S)
            self._fetching.start()
        return self.known

    @property
    def current(self) -> Endpoint | None:
        """The known one, while there is no need to fetch it again."""
        now = time.monotonic()
        return self.known if now < self._refresh_at and now < self._usable_until else None

    async def fresh(self) -> Endpoint:
        return await self._fetching.result()

    def lost(self) -> None:
        """The agent went away. It may come back as another version, so its card is read first."""
        self.reachable, self._usable_until = False, 0.0

    def close(self) -> None:
        self._fetching.cancel()

    async def _fetch(self) -> Endpoint:
        try:
            published = await self._download()
            if self.known is None or published != self._published:
                # Compiling its schemas takes long enough to stall other calls.
                self.known = await asyncio.to_thread(self._read, published)
        except _NotServed as error:
            raise self._failed("the agent cannot be reached", str(error)) from None
        except (BadCard, DocumentError, http.TooLarge, http.Compressed) as error:
            self.known = None
            cause = f"the card of {without_query(self._entry.url)} is unusable: {error}"
            raise self._failed("the agent's card is unusable", cause) from None
        if self.reachable is False:
            log.info("%r is available", self._entry.name)
        self.reachable, self._published, self._fetched = True, published, True
        self._refresh_at = time.monotonic() + self._entry.card_refresh_s
        self._usable_until = self._refresh_at + self._entry.card_grace_s
        return self.known

    def _failed(self, detail: str, cause: str) -> AgentFailed:
        if self._fetched:
            log.warning("the card of %r was not refreshed: %s", self._entry.name, cause)
        self._fetched = False
        self.reachable = self.known is not None and time.monotonic() < self._usable_until
        return AgentFailed("agent-unavailable", detail, found={"error": cause})

    async def _download(self) -> bytes:
        urls = _card_urls(self._entry.url)
        headers = {"A2A-Version": "1.0", "Accept": "application/json"}
        try:
            async with asyncio.timeout(CARD_TIMEOUT_S):
                for url in urls:
                    with closing(await self._link.send("GET", url, headers)) as reply:
                        if reply.is_success:
                            return await http.read(reply, MAX_CARD_BYTES)
                    if reply.status_code != 404:
                        raise _NotServed(f"{without_query(url)} answers {self._link.status(reply)}")
        except http.NoCredentials as error:
            raise _NotServed(error) from None
        except http.Compressed:
            raise
        except http.NETWORK_ERRORS as error:
            raise _NotServed(
                f"{without_query(url)} cannot be read: {http.describe(error)}"
            ) from None
        raise _NotServed(f"{without_query(urls[0])} answers HTTP 404; check url")

    def _read(self, published: bytes) -> Endpoint:
        card = Card.read(self._link.parse(published))
        refusal = None
        for (binding, major), dialect in DIALECTS.items():
            for offered in card.document.get("supportedInterfaces", ()):
                version = offered.get("protocolVersion", "1").partition(".")[0]
                if (offered.get("protocolBinding", "").upper(), version) == (binding, major):
                    try:
                        url = self._entry.endpoint or self._permitted(offered.get("url", ""))
                    except BadCard as error:
                        refusal = refusal or error
                    else:
                        streams = self._entry.streaming and card.can("streaming")
                        return Endpoint(card, url, dialect, offered.get("tenant"), streams)
        raise refusal or BadCard("it offers neither JSON-RPC nor HTTP+JSON, in A2A 1.0 or 0.3")

    def _permitted(self, offered: str) -> str:
        """The URL to call for one that the card offers."""
        entry = self._entry
        try:
            url = str(as_sent(http_url(urljoin(entry.url, offered))))
        except ValueError:
            raise BadCard("its endpoint is not an HTTP URL; set endpoint in agents.yaml") from None
        if origin(url) in {origin(str(as_sent(u))) for u in (entry.url, *entry.allow_origins)}:
            return url
        theirs = urlsplit(url)
        if theirs.hostname in _ITSELF:
            # Read as the registered host, so that nothing is sent anywhere new.
            meant = str(as_sent(url).with_host(as_sent(entry.url).raw_host or ""))
            if origin(meant) == origin(str(as_sent(entry.url))):
                return meant
        cause = f"its endpoint {without_query(url)[:200]!r} is on another origin"
        raise BadCard(f"{cause}; in agents.yaml, list that in allow_origins or set endpoint")


def _card_urls(url: str) -> list[str]:
    parts = urlsplit(url)
    if parts.path.endswith(".json"):
        return [url]
    base = parts.path.rstrip("/")
    usual = [parts._replace(path=base + path).geturl() for path in CARD_PATHS]
    return [*usual, url] if base else usual
