"""Outgoing HTTP: pooled, with no redirects, cookies, proxies or compression, and a cap on replies.

Requests go straight to aiohttp, since httpx on top of it adds a tenth to the cost of a governed
call. A test may give an httpx transport in place of a pool, to answer in memory.
"""

import codecs
import functools
import ssl
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
)
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import aiohttp
import httpx
import yarl

NETWORK_ERRORS = (httpx.HTTPError, aiohttp.ClientError, OSError)

CONNECT_TIMEOUT_S = 10.0

_IDLE_S = 1.5
"""Shorter than servers keep an idle connection, so that no request meets a closing one."""


class TooLarge(Exception):
    def __init__(self, cap: int) -> None:
        super().__init__(f"the reply is over the cap of {cap} bytes")


class NoCredentials(Exception):
    """A request was not sent for want of a token. Without `wait_s`, asking again will not help."""

    def __init__(self, cause: str, wait_s: float | None) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


@dataclass(slots=True)
class Response:
    """With its body still unread. `aclose` gives its connection back."""

    status_code: int
    headers: Mapping[str, str]
    """Found in any case."""
    chunks: AsyncIterable[bytes]
    aclose: Callable[[], Awaitable[None]]

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status_code < 400


class Pool:
    """Long-lived connections. They are made on first use, since that needs the running loop."""

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        self._tls = tls or _default_tls()
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_S, ssl=self._tls),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
                skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
                auto_decompress=False,
            )
        return self._session

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


Transport = Pool | httpx.AsyncBaseTransport


def pool(tls: ssl.SSLContext | None = None) -> Transport:
    return Pool(tls)


@functools.cache
def _default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


@functools.lru_cache(maxsize=512)
def _parsed(url: str | httpx.URL) -> yarl.URL:
    """httpx reads every URL that is checked against a list of hosts, so it reads this one too."""
    return yarl.URL(str(httpx.URL(url)), encoded=True)


@asynccontextmanager
async def exchange(
    transport: Transport,
    method: str,
    url: str | httpx.URL,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
) -> AsyncIterator[Response]:
    """One request and its response. The caller sets the deadline."""
    async with aclosing(await send(transport, method, url, headers, body)) as response:
        yield response


async def send(
    transport: Transport,
    method: str,
    url: str | httpx.URL,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
) -> Response:
    """As `exchange`, for a caller that closes the response itself."""
    sent = {"Accept-Encoding": "identity", **(headers or {})}
    if isinstance(transport, Pool):
        data = aiohttp.BytesPayload(body) if body else None
        got = await transport.session.request(
            method, _parsed(url), headers=sent, data=data, allow_redirects=False
        )
        close = functools.partial(got.__aexit__, None, None, None)
        return Response(got.status, got.headers, got.content.iter_any(), close)
    response = await transport.handle_async_request(
        httpx.Request(method, url, headers=sent, content=body)
    )
    assert isinstance(response.stream, httpx.AsyncByteStream)
    return Response(response.status_code, response.headers, response.stream, response.aclose)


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


async def read(response: Response, cap: int) -> bytes:
    body = bytearray()
    async for chunk in _uncompressed(response):
        if len(body) + len(chunk) > cap:
            raise TooLarge(cap)
        body += chunk
    return bytes(body)


async def sse_data(response: Response, cap: int) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event. The cap is on the whole stream."""
    partial: list[bytes] = []
    data: list[bytes] = []
    after_cr, size = False, 0
    async for chunk in _uncompressed(response):
        if (size := size + len(chunk)) > cap:
            raise TooLarge(cap)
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


def _uncompressed(response: Response) -> AsyncIterable[bytes]:
    if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise httpx.DecodingError("the reply is compressed, which was not asked for")
    return response.chunks
