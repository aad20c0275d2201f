"""Keeps other web sites from driving the server through a visitor's browser."""

import re
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from dd_harness.errors import Refused
from dd_harness.transport.http import problem_response
from dd_harness.urls import is_loopback, origin

_CARD = re.compile(r"(/agents/[^/]+)?/\.well-known/agent-card\.json")
_REMEDY = "if that is its public address, set DD_HARNESS_URL"


class OwnSiteOnly:
    """`urls` are the server's own addresses.

    A site can point its own name at 127.0.0.1, and is then the server's origin as a browser sees
    it. So a server checks `Host` too, unless it listens beyond loopback and callers sign in. Beyond
    loopback any IP address passes, since no site can point one elsewhere.
    """

    def __init__(
        self, app: ASGIApp, urls: Iterable[str | None], *, loopback: bool, signed_in: bool = False
    ) -> None:
        own = [url for url in urls if url]
        self._app = app
        self._origins = {origin(url) for url in own}
        self._names = {urlsplit(url).hostname for url in own} if loopback or not signed_in else None
        self._loopback = loopback
        self._passed: bytes | None = None
        """The last `Host` that passed. Nearly every request has the same."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A card is for anyone, and nothing in it comes from the request.
        is_card = scope["method"] == "GET" and _CARD.fullmatch(scope["path"])
        objection = None if is_card else self._objection(scope["headers"])
        answer = problem_response(Refused("forbidden", objection)) if objection else self._app
        await answer(scope, receive, send)

    def _objection(self, headers: Iterable[tuple[bytes, bytes]]) -> str | None:
        host, site = b"", None
        for name, value in headers:
            if name == b"host":
                host = value
                if value != self._passed and not self._is_own_host(
                    named := value.decode("latin-1")
                ):
                    return f"this server does not answer to the host {named[:100]!r}; {_REMEDY}"
                self._passed = value
            elif name == b"origin":
                site = value.decode("latin-1")
        if site is None or self._is_own_site(site, host.decode("latin-1")):
            return None
        return f"a page of {site[:100]!r} may not call this server; {_REMEDY}"

    def _is_own_host(self, host: str) -> bool:
        if self._names is None:
            return True
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in self._names or is_loopback(name):
                return True
            ip_address(name)
        except ValueError:
            return False
        return not self._loopback

    def _is_own_site(self, site: str, host: str) -> bool:
        try:
            return origin(site) in self._origins or (bool(host) and urlsplit(site).netloc == host)
        except ValueError:
            return False
