"""The HTTP server: uvicorn, the limits on its connections, and its middleware.

Uvicorn times only the silence after a reply, and one byte cancels that. It bounds neither a head,
nor queued pipelined requests, nor a body that follows its reply, nor a reply that nobody reads.
Its `limit_concurrency` counts idle connections, so with it they would lock everyone else out.
It loses the body of a request that offers an upgrade, as Java's client and `curl --http2` do.
"""

import asyncio
import logging
import os
import re
import resource
import socket
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from ipaddress import ip_address
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import httptools
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dd_harness.base import trace
from dd_harness.base.clock import random_hex
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.trace import TRACEPARENT
from dd_harness.base.urls import is_loopback, origin
from dd_harness.settings import Settings
from dd_harness.transport.http import problem_response
from dd_harness.transport.metrics import Traffic

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 128
MIN_PROGRESS_BYTES = 16 * 1024
"""What a body or a reply must advance by within each `client_timeout_s`."""
MAX_UNWANTED_BYTES = 32 * 2**20
"""Read and thrown away after a refusal: many clients read nothing until they have sent it all."""

_REFUSALS = {
    "slow-request": Refused("request-timeout", "the request arrived too slowly"),
    "head-too-large": Refused(
        "head-too-large", f"a request may have {MAX_HEADERS} headers, in {MAX_HEAD_BYTES} bytes"
    ),
    "malformed": Refused("invalid-request", "this is not an HTTP/1.1 request"),
    "too-many-connections": Refused("overloaded", "the harness has too many connections open"),
    "too-many-bytes": Refused("overloaded", "the harness is reading too many requests at once"),
}


class Connections:
    """One server's connections. At a limit, the one that has kept it waiting longest goes."""

    def __init__(self, settings: Settings, traffic: Traffic) -> None:
        self.traffic = traffic
        self.limit = settings.max_connections
        self.timeout_s = settings.client_timeout_s
        self.open: set[Connection] = set()
        self.waiting: OrderedDict[Connection, float] = OrderedDict()
        """Those whose turn it is to send, and since when. The longest wait comes first."""
        self._reading: dict[Connection, int] = {}
        self._reading_bytes = 0
        self._max_reading_bytes = max(settings.max_reading_bytes, 2 * settings.max_body_bytes)

    def add(self, connection: "Connection") -> None:
        if len(self.open) >= self.limit and self.waiting:
            next(iter(self.waiting)).drop("too-many-connections")
        self.open.add(connection)
        self.wait_for(connection)
        self.traffic.connections = len(self.open)

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.waiting.pop(connection, None)
        self.release(connection)
        self.traffic.connections = len(self.open)

    def wait_for(self, connection: "Connection") -> None:
        if connection in self.open:
            self.waiting[connection] = monotonic()
            self.waiting.move_to_end(connection)

    def hold(self, connection: "Connection", size: int) -> None:
        self._reading[connection] = self._reading.get(connection, 0) + size
        self._reading_bytes += size
        # One request alone is bounded by its route, which can say more exactly what is wrong.
        while self._reading_bytes > self._max_reading_bytes and len(self._reading) > 1:
            next(iter(self._reading)).drop("too-many-bytes")

    def release(self, connection: "Connection") -> None:
        self._reading_bytes -= self._reading.pop(connection, 0)

    def sweep(self) -> None:
        """One look at all of them now and then costs less than a timer for each request."""
        now = monotonic()
        for connection in list(self.open):
            connection.look(now)

    def abort(self) -> None:
        for connection in list(self.open):
            connection.transport.abort()


class _Stop(Exception):
    """Raised in a callback, it is the only way to stop the parser within a piece of data."""


class Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **given: Any) -> None:
        super().__init__(**given)
        self._all = connections
        self._arriving = False
        """A request has begun, and is not yet whole."""
        self._in_body = False
        self._deaf = False
        """Nothing more will be parsed."""
        self._plain_head = b""
        """The head of a request that offers an upgrade, without the offer, to be parsed again."""
        self._head_bytes = self._progress = self._unwanted = 0
        self._unread: tuple[float, int] | None = None
        """Since when a reply has waited to be read, and how much of it was left then."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._deaf or (self._in_body and self.cycle.response_complete):
            self._unwanted += len(data)
            if self._unwanted > MAX_UNWANTED_BYTES:
                self.drop("unwanted-body")
            if self._deaf:
                return
        self._head_bytes += len(data)  # until the parser shows that they were something else
        super().data_received(b"")  # only stops its timer: it would not say where an upgrade began
        self._parse(data)
        if self._deaf or not self._arriving:
            return
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADERS:
            self._refuse("head-too-large")
        elif not (self._in_body and self.cycle.response_complete):
            self._all.hold(self, len(data))

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("")
        except httptools.HttpParserUpgrade as upgrade:
            if head := self._plain_head:  # a server may ignore the offer (RFC 9110, 7.8)
                self._plain_head, self.parser = b"", httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
                self._parse(head + data[upgrade.args[0] :])

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            # Pipelined. The connection closes after this reply, which tells a client to resend.
            self.cycle.keep_alive, self._deaf = False, True
            raise _Stop
        self._arriving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS or (
            self._head_bytes > MAX_HEAD_BYTES
            and len(self.url) + sum(len(n) + len(v) for n, v in self.headers) > MAX_HEAD_BYTES
        ):
            self._refuse("head-too-large")
        elif len(self._all.open) > self._all.limit:
            self._refuse("too-many-connections")
        if self._deaf:
            raise _Stop
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            first = b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())
            kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([first, *kept, b"", b""])
            return
        super().on_headers_complete()
        self._in_body, self._head_bytes, self._progress = True, 0, 0
        self._all.wait_for(self)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._progress += len(body)
        if self._progress >= MIN_PROGRESS_BYTES and not self.cycle.response_complete:
            self._progress = 0
            self._all.wait_for(self)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._plain_head:
            return
        self._arriving = self._in_body = False
        self._head_bytes = self._unwanted = 0
        self._all.release(self)
        if not self.cycle.response_complete:
            self._all.waiting.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._all.release(self)
        self._all.wait_for(self)
        self.cycle.body = bytearray()  # what the route did not read
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unread = None
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        if not self._deaf:
            self._refuse("malformed")

    def look(self, now: float) -> None:
        """Drop the connection if it has kept the server waiting for too long."""
        overdue = now - self._all.timeout_s
        if left := self.transport.get_write_buffer_size():
            if self._unread is None or left <= self._unread[1] - MIN_PROGRESS_BYTES:
                self._unread = now, left
            elif self._unread[0] < overdue:
                self.drop("unread-reply")
        else:
            self._unread = None
        if self not in self._all.waiting:
            return
        if left or self._is_held_up():
            self._all.wait_for(self)
        elif self._all.waiting[self] < overdue:
            self.drop("slow-request" if self._arriving else "idle")

    def drop(self, reason: str) -> None:
        """Close now, and say why if a request is waiting for an answer."""
        unread = self.transport.get_write_buffer_size()
        if not self._deaf:
            self._refuse(reason)
        self._all.remove(self)
        if unread:
            self.transport.abort()  # closing would wait for the reader
        else:
            self.transport.close()

    def _is_held_up(self) -> bool:
        """The route has not yet asked for the body, which is not the caller's fault."""
        asked = not (self.flow.read_paused or (self.cycle and self.cycle.waiting_for_100_continue))
        return self._in_body and not asked and not self._deaf and not self.cycle.response_started

    def _refuse(self, reason: str) -> None:
        """Answer, and hear no more. Closing on unread data would reset the answer away."""
        self._deaf = True
        self._all.release(self)
        self._all.wait_for(self)
        self._all.traffic.dropped[reason] += 1
        answered = self.cycle.response_started if self._in_body else False
        if self.cycle and not self.cycle.response_complete:
            answered = answered or not self._in_body
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.transport.is_closing():
            return
        if reason in _REFUSALS and not answered and (self._arriving or not self.cycle):
            self.transport.write(_reply(_REFUSALS[reason]))
        self.transport.write_eof()
        self.flow.resume_reading()


def _reply(refused: Refused) -> bytes:
    response = problem_response(refused)
    response.headers["x-trace-id"] = os.urandom(16).hex()
    status = HTTPStatus(response.status_code)
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    lines += [b"%b: %b" % header for header in response.raw_headers]
    return b"\r\n".join([*lines, b"", bytes(response.body)])


_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")


class Edge:
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._replies = traffic.replies
        self._streams: set[asyncio.Task[Any]] = set()
        self._ended: set[asyncio.Task[Any]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current, task = trace.enter(_trace_id(scope)), asyncio.current_task()
        assert task

        async def traced(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._replies[message["status"]] += 1
                headers = message["headers"]
                message["headers"] = [*headers, (b"x-trace-id", current.trace_id.encode())]
                if _EVENT_STREAM in headers:
                    self._streams.add(task)
            elif not message.get("more_body"):
                self._streams.discard(task)
            await send(message)

        try:
            await self._app(scope, receive, traced)
        except asyncio.CancelledError:
            if task not in self._ended:
                raise
            task.uncancel()
            await send({"type": "http.response.body"})
        finally:
            self._streams.discard(task)

    def end_streams(self) -> None:
        """End each open stream as HTTP ends one, so that its reader sees no broken connection."""
        for task in self._streams - self._ended:
            self._ended.add(task)
            task.cancel()


def _trace_id(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == b"traceparent":
            if given := TRACEPARENT.match(value.decode("latin-1")):
                return given[1]
            break
    return random_hex()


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


BACKLOG = 4096
LAST_EVENTS_S = 0.5
"""Once runs have ended: how long streams have to say so, before they are ended."""
LAST_REPLIES_S = 3.0
"""Likewise, how long callers have to read their replies."""

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, traffic: Traffic) -> None:
        self.connections = Connections(settings, traffic)
        self._edge = Edge(app, traffic)
        protocol: Any = partial(Connection, self.connections)
        config = uvicorn.Config(
            self._edge,
            http=protocol,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",  # its warnings are one for each malformed request
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=round(settings.client_timeout_s) + 60,  # the sweep comes first
            timeout_graceful_shutdown=round(LAST_REPLIES_S) + 2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # a tick is 0.1 s
            self.connections.sweep()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(LAST_EVENTS_S, self._edge.end_streams)
        loop.call_later(LAST_REPLIES_S, self.connections.abort)
        await super().shutdown(sockets)

    def fit_file_limit(self) -> None:
        """Raise the soft limit, and leave half of the files for agents, models and the ledger."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return
        wanted = 2 * self.connections.limit
        for files in (wanted, hard):  # the second is all that the system allows, if that is less
            with suppress(ValueError, OSError):
                if soft < files <= wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
                    soft = files
        if soft < wanted:
            self.connections.limit = soft // 2
            said = "the limit of %d open files allows %d connections; raise it to %d (ulimit -n)"
            log.warning(said, soft, soft // 2, wanted)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise HarnessError(
            f"cannot listen on {host}:{port} ({error})", "try another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
