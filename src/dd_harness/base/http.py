"""Outgoing HTTP: pooled, with no redirects, cookies, proxies or compression, and a cap on replies.

Requests go to aiohttp's connector, writer and parser. Its session would add a task and several
objects to each, for the very features that are unwanted here, at about a fifteenth of the cost of a
governed call. A test may give an httpx transport in place of a pool, to answer in memory.
"""

import asyncio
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
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter

NETWORK_ERRORS = (httpx.HTTPError, aiohttp.ClientError, OSError)

CONNECT_TIMEOUT_S = 10.0

_IDLE_S = 1.5
"""Shorter than servers keep an idle connection, so that no request meets a closing one."""
_TIMEOUT = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S)
_REMEMBERED_URLS = 512
_IDEMPOTENT = frozenset({"GET", "HEAD", "PUT", "DELETE"})


class TooLarge(Exception):
    def __init__(self, cap: int) -> None:
        super().__init__(f"the reply is over the cap of {cap} bytes")


class _NotHttp(aiohttp.ClientError):
    def __init__(self) -> None:
        super().__init__("what it sends is not HTTP")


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
        self._connector: aiohttp.TCPConnector | None = None
        self._target = functools.lru_cache(_REMEMBERED_URLS)(self._read_url)

    async def send(
        self, method: str, url: str | httpx.URL, headers: Mapping[str, str], body: bytes
    ) -> Response:
        target = self._target(url)
        try:
            return await self._send(method, target, headers, body)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            if method not in _IDEMPOTENT or isinstance(error, aiohttp.ClientConnectorError):
                raise
        return await self._send(method, target, headers, body)  # it may have met a closing one

    async def aclose(self) -> None:
        if self._connector:
            await self._connector.close()

    def _read_url(self, url: str | httpx.URL) -> aiohttp.ClientRequest:
        """httpx reads every URL that is checked against a list of hosts, so it reads these too."""
        parsed = yarl.URL(str(httpx.URL(url)), encoded=True)
        if parsed.scheme not in ("http", "https"):
            raise aiohttp.NonHttpUrlClientError(parsed)
        unwanted, loop = ("User-Agent", "Accept"), asyncio.get_running_loop()
        return aiohttp.ClientRequest("GET", parsed, skip_auto_headers=unwanted, loop=loop)

    async def _send(
        self, method: str, target: aiohttp.ClientRequest, headers: Mapping[str, str], body: bytes
    ) -> Response:
        sent = target.headers.copy()
        sent.update(headers)
        if body or method == "POST":
            sent["Content-Length"] = str(len(body))
        connection = await self._connect(target)
        try:
            protocol = connection.protocol
            assert protocol is not None
            protocol.set_response_params(
                skip_payload=method == "HEAD", read_until_eof=True, auto_decompress=False
            )
            writer = StreamWriter(protocol, target.loop)
            await writer.write_headers(f"{method} {target.url.raw_path_qs} HTTP/1.1", sent)
            await writer.write(body, drain=False)  # a refusal may come before it is all sent
            head, content = await protocol.read()
            while 100 <= head.code < 200 and head.code != 101:
                head, content = await protocol.read()
        except BaseException as error:
            _close(connection)
            if isinstance(error, HttpProcessingError):
                raise _NotHttp from None
            raise
        release = functools.partial(_release, connection)
        return Response(head.code, head.headers, content.iter_any(), release)

    async def _connect(self, target: aiohttp.ClientRequest) -> Connection:
        if self._connector is None:
            self._connector = aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_S, ssl=self._tls
            )
        try:
            while True:
                connection = await self._connector.connect(target, [], _TIMEOUT)
                assert connection.protocol is not None
                if len(connection.protocol) == 0:
                    return connection
                # A reply came while it was idle. Each caller would get the answer of the last.
                connection.close()
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError from error


async def _release(connection: Connection) -> None:
    """The connector closes one whose reply was not whole, and cannot see that of a request."""
    if connection.transport and connection.transport.get_write_buffer_size():
        _close(connection)
    connection.release()


def _close(connection: Connection) -> None:
    """Closing alone would go on sending the request, and hold it until the server reads it."""
    if connection.transport and connection.transport.get_write_buffer_size():
        connection.transport.abort()
    connection.close()


Transport = Pool | httpx.AsyncBaseTransport


def pool(tls: ssl.SSLContext | None = None) -> Transport:
    return Pool(tls)


@functools.cache
def _default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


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
        return await transport.send(method, url, sent, body or b"")
    response = await transport.handle_async_request(
        httpx.Request(method, url, headers=sent, content=body)
    )
    assert isinstance(response.stream, httpx.AsyncByteStream)
    return Response(response.status_code, response.headers, response.stream, response.aclose)


def never_sent(error: BaseException) -> bool:
    """Whether a network error came before the request could have reached its server."""
    unconnected = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
    cause = error if isinstance(error, aiohttp.ClientError) else error.__cause__ or error
    return isinstance(cause, (*unconnected, ConnectionRefusedError))


def describe(error: BaseException) -> str:
    """A network error in plain words, with none of the bytes that the server sent."""
    cause = error if isinstance(error, aiohttp.ClientError) else error.__cause__ or error
    if isinstance(cause, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({cause.certificate_error})"
    if isinstance(cause, aiohttp.ClientConnectorError):
        refused = isinstance(cause.os_error, ConnectionRefusedError)
        return "the connection is refused" if refused else f"no connection ({cause.os_error})"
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
