"""Where nobody signs in, only the server's own machine holds the configured principal's roles."""

import functools
import hmac
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from dd_harness.base.urls import is_loopback
from dd_harness.settings import Settings
from dd_harness.transport.http import bearer

_OF_A_PROXY = frozenset(
    {b"forwarded", b"via", b"x-real-ip"}
    | {b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"}
)


class MarkRemote:
    """Sets `dd.remote` in the scope of each request that may come from another machine.

    A proxy on this machine connects from loopback, and need add no header. So where `harness_url`
    says that there is one, only the operator's token shows that a request is local.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._proxied = settings.is_public
        self._token = settings.operator_token().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._proxied or not _is_local(scope):
            given = (bearer(Request(scope)) or "").encode("latin-1")
            scope["dd.remote"] = not hmac.compare_digest(given, self._token)
        await self._app(scope, receive, send)


def _is_local(scope: Scope) -> bool:
    peer = scope.get("client")
    if not (peer and is_loopback(peer[0])):
        return False
    for name, value in scope["headers"]:
        if name in _OF_A_PROXY or (name == b"host" and not _names_this_machine(value)):
            return False
    return True


@functools.lru_cache(16)
def _names_this_machine(host: bytes) -> bool:
    try:
        name = urlsplit(f"//{host.decode('latin-1')}").hostname or ""
    except ValueError:
        return False
    return name in ("0.0.0.0", "::") or is_loopback(name)
