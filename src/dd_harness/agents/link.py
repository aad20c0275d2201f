"""HTTP to one agent: the harness's credentials go out, and none of them comes back in."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import quote

from dd_harness import outbound
from dd_harness.agents.registry import AgentEntry
from dd_harness.credentials.headers import Credentials
from dd_harness.credentials.options import Auth
from dd_harness.scrub import scrub
from dd_sdk.documents import DocumentError, parse


class Link:
    def __init__(self, entry: AgentEntry, transport: outbound.Transport | None) -> None:
        auth, tls = (Auth(), None) if entry.disabled else (entry.auth, entry.tls)
        self._transport = transport or outbound.pool(tls.context() if tls else None)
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
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> outbound.Response:
        """A request that meets 401 is sent once more if its credentials could be renewed."""
        own = await self._credentials.headers()
        reply = await outbound.send(self._transport, method, url, {**headers, **own}, body)
        if reply.status_code != 401:
            return reply
        async with AsyncExitStack() as unwanted:
            unwanted.push_async_callback(reply.aclose)
            if not await self._credentials.renewed(own):
                unwanted.pop_all()
                return reply
        own = await self._credentials.headers()
        return await outbound.send(self._transport, method, url, {**headers, **own}, body)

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

    def status(self, reply: outbound.Response) -> str:
        """An unwelcome status for the operator, with what to do about it."""
        said = f"HTTP {reply.status_code}"
        if 300 <= reply.status_code < 400:
            target = self.excerpt(reply.headers.get("location", ""))
            return f"{said}, to {target}; redirects are not followed, so correct url or endpoint"
        return f"{said}; check auth in agents.yaml" if reply.status_code in (401, 403) else said

    async def close(self) -> None:
        await self._credentials.close()
        await self._transport.aclose()
