"""Outgoing HTTP: pooled, with no redirects, cookies, proxies or compression, and a cap on replies.

Requests go straight to an httpx transport. A client on top would only add what is unwanted here.
"""

import codecs
import functools
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

NETWORK_ERRORS = (httpx.HTTPError, aiohttp.ClientError, OSError)

CONNECT_TIMEOUT_S = 10.0

_IDLE_S = 1.5
"""Shorter than servers keep an idle connection, so that no request meets a closing one."""
_parsed = functools.lru_cache(maxsize=512)(httpx.URL)
"""Parsing a URL is a tenth of what a whole call to an agent costs."""


class TooLarge(Exception):
    def __init__(self, cap: int) -> None:
        super().__init__(f"the reply is over the cap of {cap} bytes")


class NoCredentials(Exception):
    """A request was not sent for want of a token. Without `wait_s`, asking again will not help."""

    def __init__(self, cause: str, wait_s: float | None) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


def pool(tls: ssl.SSLContext | None = None) -> httpx.AsyncBaseTransport:
    limits = httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_S)
    return AiohttpTransport(verify=tls or _default_tls(), limits=limits)


@functools.cache
def _default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


@asynccontextmanager
async def exchange(
    transport: httpx.AsyncBaseTransport,
    method: str,
    url: str | httpx.URL,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
) -> AsyncIterator[httpx.Response]:
    """One request, and its response with the body still unread. The caller sets the deadline."""
    sent = httpx.Headers({"Accept-Encoding": "identity", **(headers or {})}, encoding="utf-8")
    limits = {"timeout": {"connect": CONNECT_TIMEOUT_S}}
    request = httpx.Request(method, _parsed(url), headers=sent, content=body, extensions=limits)
    response = await transport.handle_async_request(request)
    response.headers.encoding = "latin-1"  # or httpx decodes every header to guess
    try:
        yield response
    finally:
        await response.aclose()


def never_sent(error: BaseException) -> bool:
    """Whether a network error came before the request could have reached its server."""
    unconnected = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
    return isinstance(error.__cause__ or error, (*unconnected, ConnectionRefusedError))


def describe(error: BaseException) -> str:
    """A network error in plain words, with none of the bytes that the server sent."""
    cause = error if isinstance(error, aiohttp.ClientError) else error.__cause__ or error
    if isinstance(cause, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({cause.certificate_error})"
    if isinstance(cause, aiohttp.ClientConnectorError):
        refused = isinstance(cause.os_error, ConnectionRefusedError)
        return "the connection is refused" if refused else f"no connection ({cause.os_error})"
    if isinstance(cause, aiohttp.ClientResponseError):
        return "what it sends is not HTTP"
    if isinstance(cause, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
        return "it closed the connection before its reply ended"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)


async def read(response: httpx.Response, cap: int) -> bytes:
    return b"".join([chunk async for chunk in _chunks(response, cap)])


async def sse_data(response: httpx.Response, cap: int) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event. The cap is on the whole stream."""
    partial: list[bytes] = []
    data: list[bytes] = []
    after_cr = False
    async for chunk in _chunks(response, cap):
        # The space keeps a last, empty piece after a line's end, which `splitlines` would drop.
        *lines, rest = ((chunk.removeprefix(b"\n") if after_cr else chunk) + b" ").splitlines()
        after_cr = chunk.endswith(b"\r")
        for end in lines:
            line, partial = b"".join((*partial, end)).removeprefix(codecs.BOM_UTF8), []
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif not line and data:
                event, data = b"\n".join(data), []
                if event:
                    yield event
        partial.append(rest[:-1])


async def _chunks(response: httpx.Response, cap: int) -> AsyncIterator[bytes]:
    if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise httpx.DecodingError("the reply is compressed, which was not asked for")
    size = 0
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for chunk in response.stream:
        size += len(chunk)
        if size > cap:
            raise TooLarge(cap)
        yield chunk
