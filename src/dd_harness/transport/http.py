"""What every route does alike: naming the caller, reading a body, answering, and refusing."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dd_harness.base import trace
from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.base.room import (
    BURST,
    ROOM_WAIT_S,
    SMALL_BYTES,
    Room,
    Share,
    Unsent,
    aside,
    reading,
)
from dd_harness.conductor.grants import Grant
from dd_harness.conductor.harness import Harness
from dd_harness.domain.principal import Identity, Principal
from dd_harness.ledger.entries import Damaged
from dd_harness.settings import Settings
from dd_sdk.documents import DocumentError, NotJson, parse

GRANT_PATH = "/grant"
MODELS_PATH = f"{GRANT_PATH}/v1"
MAX_MODEL_BODY_BYTES = 2**25
"""A model request carries a conversation and its images. A `max_body_bytes` that is set holds."""
BODY_TIMEOUT_S = 30.0
CALLERS = "callers' requests"
"""A kind of body. Each kind has its own room."""
KEEP_ALIVE_S = 15.0
FIRST_EVENT_S = 1.0
"""How long a stream's head waits for a refusal that would take its place."""
RETRY_AFTER_S = 1
_END = b""

Endpoint = Callable[[Request], Awaitable[Response]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """What routes need of the server."""

    harness: Harness
    identity: Identity
    url: str
    """The public address, without a trailing slash. No URL is ever built from a request."""
    settings: Settings
    _rooms: dict[str, Room] = field(default_factory=dict)

    async def caller(self, request: Request) -> Principal:
        principal = await self.identity.authenticate(bearer(request))
        if request.scope.get("dd.remote"):  # see local_access.py
            principal = replace(principal, remote=True)
        request.scope["dd.caller"] = principal
        await self.harness.snapshots.catch_up()  # roles come from the profile in force
        profile = self.harness.snapshot.profile
        if (named := request.headers.get("dd-on-behalf-of")) is not None:
            request.scope["dd.caller"] = user = profile.end_user(principal, unquote(named))
            return user
        return profile.with_roles(principal)

    def counted(self, request: Request, refused: Refused) -> Refused:
        """Counts the refusal of a call to an agent, unless it is about a run or a task.

        Where the body names the agent, a route puts that name in the scope, as `dd.agent`.
        """
        of_task = -32009 <= PROBLEMS[refused.slug].rpc <= -32001
        if not (
            of_task or refused.slug == "unknown-method" or "dd.invocation_id" in refused.metadata
        ):
            agent = request.path_params.get("name") or request.scope.get("dd.agent", "")
            known = agent if agent in self.harness.snapshot.agents else ""
            self.harness.refusals.count(refused, request.scope.get("dd.caller"), known)
        return refused

    def grant(self, request: Request) -> Grant:
        grant = self.harness.grants.find(bearer(request), request.headers.getlist("tracestate"))
        trace.join(grant.run.trace.trace_id)
        return grant

    def share(self, request: Request, kind: str, patience_s: float | None) -> Share:
        """A share of the room for that kind of body, until the response has been sent."""
        if kind not in self._rooms:
            self._rooms[kind] = Room(self.settings.max_bytes_in_flight)
        return unsent(request).keep(Share(self._rooms[kind], patience_s))

    def reading(self, request: Request) -> AbstractContextManager[Share]:
        """Around work that only reads, and so waits for nothing else that needs room."""
        return reading(self.share(request, "stored runs", ROOM_WAIT_S))

    async def body(self, request: Request, kind: str = CALLERS) -> Any:
        """The request's JSON. A browser sends this content type only with the server's consent."""
        given = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if given not in ("application/json", "application/a2a+json"):
            detail = f"the content type is {given[:80]!r}; send application/json"
            raise Refused("content-type-not-supported", detail)
        share = self.share(request, kind, ROOM_WAIT_S)
        await share.take_values(raw := await self.raw_body(request, share))
        try:
            return await aside(len(raw), parse, raw)
        except DocumentError as error:
            slug = "not-json" if isinstance(error, NotJson) else "invalid-params"
            raise Refused(slug, str(error)) from None

    async def raw_body(self, request: Request, share: Share | None = None) -> bytes:
        """With a share, a large body is left unread until there is room for it."""
        cap = self.settings.max_body_bytes
        is_unset = "max_body_bytes" not in self.settings.model_fields_set
        if is_unset and request.scope["path"].startswith(f"{MODELS_PATH}/"):
            cap = MAX_MODEL_BODY_BYTES
        declared = request.headers.get("content-length", "")
        size, chunks = int(declared) if declared.isdecimal() else 0, []
        if share and SMALL_BYTES < size <= cap:
            await share.take(size)
            share = None
        try:
            if size <= cap:
                size = 0
                async with asyncio.timeout(BODY_TIMEOUT_S) as arriving:
                    more = True
                    while more and size <= cap:
                        message = await request.receive()
                        if message["type"] == "http.disconnect":
                            raise ClientDisconnect
                        chunks.append(message.get("body", b""))
                        size, more = size + len(chunks[-1]), message.get("more_body", False)
                        if share and SMALL_BYTES < size <= cap:  # it did not say its size
                            arriving.reschedule(None)
                            await share.take(cap)
                            arriving.reschedule(asyncio.get_running_loop().time() + BODY_TIMEOUT_S)
                            share = None
        except (TimeoutError, ClientDisconnect):
            detail = f"the body did not arrive within {BODY_TIMEOUT_S:g} s"
            raise Refused("request-timeout", detail) from None
        if size > cap:
            raise Refused("too-large", f"the body is over the cap of {cap} bytes (max_body_bytes)")
        if share:
            await share.take(size)
        return b"".join(chunks)


class FreeingRoom:
    """Gives back the room that a request took, once it has been answered."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        held = scope["dd.unsent"] = Unsent()

        async def paced(message: Message) -> None:
            """The server takes a last piece at once, unless it is still sending an earlier one."""
            if len(message.get("body", b"")) > SMALL_BYTES and not message.get("more_body"):
                held.ready()
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        try:
            await self._app(scope, receive, paced)
        finally:
            held.close()


def unsent(request: Request) -> Unsent:
    """Is closed once the request has been answered in full, or its caller has left."""
    held: Unsent = request.scope["dd.unsent"]
    return held


def replaying(body: bytes, receive: Receive) -> Receive:
    """Lets a body that has been read be read again."""
    unread = [body]

    async def again() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await receive()

    return again


def bearer(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def json_response(
    value: Any,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    media_type: str = "application/json",
) -> Response:
    return Response(orjson.dumps(value), status, headers, media_type)


def refusal_headers(refused: Refused) -> dict[str, str]:
    if refused.status == 401:
        return {"WWW-Authenticate": "Bearer"}
    return {"Retry-After": str(RETRY_AFTER_S)} if refused.status in (429, 503) else {}


def problem_response(refused: Refused) -> Response:
    body = {**refused.problem, "status": refused.status}
    return json_response(body, refused.status, refusal_headers(refused), "application/problem+json")


def as_refusal(error: Exception) -> Refused:
    """A refusal as it is. Anything else is logged, and the caller learns nothing of it."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, Damaged):
        log.error("%s", error)
        return Refused("internal-error", "a ledger entry is damaged; run `dd-harness verify`")
    log.error("a request failed", exc_info=error)
    return Refused("internal-error", "the harness failed; its log has the cause")


def answering(endpoint: Endpoint) -> Endpoint:
    """An endpoint whose errors become problem documents."""

    async def answer(request: Request) -> Response:
        try:
            return await endpoint(request)
        except Exception as error:
            return problem_response(as_refusal(error))

    return answer


def frame(event: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    named = b"" if name is None else b"event: %b\n" % orjson.dumps(name)[1:-1]
    return b"%bdata: %b\n\n" % (named, orjson.dumps(event))


async def event_stream(
    events: AsyncGenerator[Any, None], on_error: Callable[[Refused], Any]
) -> Response:
    """Server-sent events. A refusal that comes at once is raised, to be an ordinary response.

    Each event is JSON, or a `frame`.
    """
    first = asyncio.ensure_future(anext(events, None))
    await asyncio.wait([first], timeout=FIRST_EVENT_S)
    if first.done():
        first.result()
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _EventStream(_frames(first, events, on_error), headers=headers)


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        assert isinstance(self.body_iterator, AsyncGenerator)
        async with aclosing(self.body_iterator):  # also when the caller hangs up
            await super().__call__(scope, receive, send)


async def _frames(
    first: asyncio.Future[Any],
    events: AsyncGenerator[Any, None],
    on_error: Callable[[Refused], Any],
) -> AsyncIterator[bytes]:
    """Events that are ready together leave in one write. None waits for another."""
    ready = asyncio.Queue[bytes](3 * BURST)  # emptying it takes several turns of the loop

    async def fill() -> None:
        try:
            async with aclosing(events):
                event = await first
                while event is not None:
                    await ready.put(event if isinstance(event, bytes) else frame(event))
                    event = await anext(events, None)
        except Exception as error:
            await ready.put(frame(on_error(as_refusal(error)), "error"))
        await ready.put(_END)

    filling, frames = asyncio.create_task(fill()), list[bytes]()
    try:
        while frames[-1:] != [_END]:
            try:
                async with asyncio.timeout(KEEP_ALIVE_S):
                    frames = [await ready.get()]
            except TimeoutError:
                frames = [b": keep-alive\n\n"]
            frames += [ready.get_nowait() for _ in range(ready.qsize())]
            if burst := b"".join(frames):
                yield burst
    finally:
        first.cancel()
        filling.cancel()
