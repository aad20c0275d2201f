"""The one HTTP client: an aiohttp session with no cookies, redirects or compression.

aiohttp sends a request again by itself only if its method is idempotent, so never a POST.
"""

import asyncio
import codecs
import functools
import ssl
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Mapping,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Protocol, TypeVar
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from yarl import URL

from dd_harness.base.room import BURST, ON_THE_LOOP_BYTES, Share
from dd_harness.base.urls import as_sent, is_loopback

NETWORK_ERRORS = (aiohttp.ClientError, OSError)
CONNECT_TIMEOUT_S = 10.0

_HEADERS = {"User-Agent": f"dd-harness/{version('dd-harness')}", "Accept-Encoding": "identity"}
_IDLE_S = 1.5
"""Shorter than servers keep an idle connection, so that no request meets a closing one."""
_LARGE_BODY = 2**17
"""A larger body is sent as a stream, of which aiohttp keeps no copy while the server works."""
_SHORT_EVENT = 2**10
"""Most of such an event is wrapping, which is not kept."""

T = TypeVar("T")


class TooLarge(Exception):
    def __init__(self, cap: int) -> None:
        super().__init__(f"the reply is over the cap of {cap} bytes")
        self.cap = cap


class Compressed(aiohttp.ClientError):
    def __init__(self) -> None:
        super().__init__("the reply is compressed, which was not asked for")


class _Unsendable(aiohttp.ClientError):
    """The request's URL, or its proxy's, is unusable."""


class NoCredentials(Exception):
    """A request was not sent for want of a token. Without `wait_s`, asking again will not help."""

    def __init__(self, cause: str, wait_s: float | None) -> None:
        super().__init__(cause)
        self.wait_s = wait_s


@dataclass(slots=True)
class Response:
    """With its body still unread. `close` gives its connection back."""

    status_code: int
    headers: Mapping[str, str]
    """Header names are case-insensitive."""
    chunks: AsyncIterable[bytes]
    close: Callable[[], object]

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    @property
    def is_redirect(self) -> bool:
        return 300 <= self.status_code < 400


class Transport(Protocol):
    """A `Client`, or something that answers in memory in its place."""

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> Response: ...

    async def aclose(self) -> None: ...


class Client:
    """Keeps its connections until it is closed. Only connecting has a time limit of its own."""

    def __init__(
        self, tls: ssl.SSLContext | None = None, *, proxied: bool, decompress: bool = False
    ) -> None:
        """`proxied`: obey the proxy variables. Without `tls`, trust the system's authorities."""
        self._tls = tls or _system_tls()
        self._proxies = getproxies_environment() if proxied else {}
        self._decompress = decompress
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def exchange(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> AsyncIterator[Response]:
        """One request and its response. Raises one of `NETWORK_ERRORS`."""
        with closing(await self.send(method, url, headers, body)) as response:
            yield response

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Response:
        """As `exchange`, for a caller that closes the response itself."""
        try:
            target = as_sent(url)
        except ValueError:
            raise _Unsendable("its URL is malformed") from None
        data: bytes | AsyncIterator[bytes] | None = body or None
        if body and len(body) > _LARGE_BODY:
            data, headers = _streamed(body), {**(headers or {}), "Content-Length": str(len(body))}
        del body
        reply = await self._opened().request(
            method,
            target,
            headers=headers,
            data=data,
            proxy=self._proxy_for(target),
            allow_redirects=False,
        )
        return Response(reply.status, reply.headers, reply.content.iter_any(), reply.release)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _opened(self) -> aiohttp.ClientSession:
        """The session is made on first use, since that needs the running loop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=_Connector(limit=0, keepalive_timeout=_IDLE_S, ssl=self._tls),
                headers=_HEADERS,
                skip_auto_headers=("Accept", "Content-Type"),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
                auto_decompress=self._decompress,
            )
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the client is closed")
        return self._session

    def _proxy_for(self, url: URL) -> str | None:
        """aiohttp's `trust_env` would also send passwords from `.netrc`, and proxy loopback."""
        proxy = self._proxies.get(url.scheme) or self._proxies.get("all")
        if not proxy or is_loopback(url.host or "") or proxy_bypass(f"{url.raw_host}:{url.port}"):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not proxy.lower().startswith(("http://", "https://")):
            raise _Unsendable("the proxy variables name a proxy that is not HTTP or HTTPS")
        return proxy


async def _streamed(body: bytes) -> AsyncIterator[bytes]:
    """In one piece. A server that refuses early would fail a second write, and go unheard."""
    yield body


class _Connector(aiohttp.TCPConnector):
    """Closes two gaps in the stock connector, for which aiohttp has no option."""

    async def connect(self, *args: Any, **kwargs: Any) -> Any:
        connection = await super().connect(*args, **kwargs)
        # A reply that came while the connection was idle would be taken for the next answer.
        while connection.protocol is not None and len(connection.protocol):
            connection.close()
            connection = await super().connect(*args, **kwargs)
        # Closing alone would go on sending a request that was given up.
        if wire := connection.transport:
            connection.add_callback(lambda: wire.abort() if wire.get_write_buffer_size() else None)
        return connection


@functools.cache
def _system_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def blocking(requests: Coroutine[Any, Any, T]) -> T:
    """Run requests from synchronous code, whether or not its thread has a running loop."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(requests)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # so that Ctrl-C does not wait for the server


def never_sent(error: BaseException) -> bool:
    """Whether a network error came before the request could have reached its server."""
    unconnected = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
    unusable = aiohttp.ClientHttpProxyError, aiohttp.InvalidURL, _Unsendable
    return isinstance(error, (*unconnected, *unusable))


def describe(error: BaseException) -> str:
    """A network error in plain words. aiohttp's own may quote the URL, or what the server sent."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not trusted ({error.certificate_error})"
        case aiohttp.ClientProxyConnectionError():
            return f"the proxy {error.host}:{error.port} cannot be reached"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answers HTTP {error.status}"
        case aiohttp.ClientConnectorError():
            refused = isinstance(error.os_error, ConnectionRefusedError)
            return "the connection is refused" if refused else f"no connection ({error.os_error})"
        case aiohttp.ClientResponseError():
            return "what it sends is not HTTP"
        case aiohttp.InvalidURL():
            return "its URL, or the proxy's, is malformed"
        case TimeoutError():
            return "no answer in time"
        case aiohttp.ClientPayloadError() | aiohttp.ClientConnectionError():
            return "it closed the connection before its reply ended"
    return str(error)


async def read(response: Response, cap: int, share: Share | None = None) -> bytes:
    body = bytearray()
    async for chunk in _uncompressed(response):
        if len(body) + len(chunk) > cap:
            raise TooLarge(cap)
        if share:
            await share.take(len(chunk))
        body += chunk
    whole, body = bytes(body), bytearray()
    if share:
        await share.take_values(whole)
    return whole


async def sse_data(
    response: Response, cap: int, share: Share | None = None
) -> AsyncGenerator[bytes, None]:
    """The data of each server-sent event. The cap is on the whole stream."""
    partial: list[bytes] = []
    data: list[bytes] = []
    after_cr, size, burst = False, 0, 0
    async for chunk in _uncompressed(response):
        if (size := size + len(chunk)) > cap:
            raise TooLarge(cap)
        if share:
            await share.take(len(chunk))
        # The space keeps a last, empty piece after a line's end, which `splitlines` would drop.
        *lines, rest = ((chunk.removeprefix(b"\n") if after_cr else chunk) + b" ").splitlines()
        after_cr = chunk.endswith(b"\r")
        for end in lines:
            line, partial = b"".join((*partial, end)).removeprefix(codecs.BOM_UTF8), []
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif not line and data:
                event, data = b"\n".join(data), []
                if share and len(event) > _SHORT_EVENT:
                    await share.take_values(event)
                if event:
                    yield event
                burst += max(len(event), ON_THE_LOOP_BYTES // BURST)
                if burst >= ON_THE_LOOP_BYTES:  # what is buffered comes with no wait
                    burst = 0
                    await asyncio.sleep(0)
        partial.append(rest[:-1])


def _uncompressed(response: Response) -> AsyncIterable[bytes]:
    if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
        raise Compressed
    return response.chunks
