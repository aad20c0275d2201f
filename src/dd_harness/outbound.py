"""Outgoing HTTP: pooled, with no redirects, cookies, proxies or compression, and a cap on replies.

Requests go straight to an httpx transport. A client on top would only add what is unwanted here.
"""

import functools
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

NETWORK_ERRORS = (httpx.HTTPError, aiohttp.ClientError, OSError)

_IDLE_S = 1.5
"""Shorter than servers keep an idle connection, so that no request meets a closing one."""
_LINE_END = re.compile(rb"\r\n|\r|\n")


class TooLarge(Exception):
    def __init__(self, cap: int) -> None:
        super().__init__(f"the reply is over the cap of {cap} bytes")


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
    request = httpx.Request(method, url, headers=headers, content=body)
    response = await transport.handle_async_request(request)
    try:
        yield response
    finally:
        await response.aclose()


def never_sent(error: BaseException) -> bool:
    """Whether a network error came before the request could have reached its server."""
    return isinstance(
        error.__cause__ or error, aiohttp.ClientConnectorError | ConnectionRefusedError
    )


async def read(response: httpx.Response, cap: int) -> bytes:
    return b"".join([chunk async for chunk in _chunks(response, cap)])


async def sse_data(response: httpx.Response, cap: int) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event. The cap is on the whole stream."""
    partial: list[bytes] = []
    data: list[bytes] = []
    after_cr = False
    async for chunk in _chunks(response, cap):
        *lines, rest = _LINE_END.split(chunk.removeprefix(b"\n") if after_cr else chunk)
        after_cr = chunk.endswith(b"\r")
        for end in lines:
            line, partial = b"".join((*partial, end)), []
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif not line and data:
                event, data = b"\n".join(data), []
                if event:
                    yield event
        partial.append(rest)


async def _chunks(response: httpx.Response, cap: int) -> AsyncIterator[bytes]:
    size = 0
    assert isinstance(response.stream, httpx.AsyncByteStream)
    async for chunk in response.stream:
        size += len(chunk)
        if size > cap:
            raise TooLarge(cap)
        yield chunk
