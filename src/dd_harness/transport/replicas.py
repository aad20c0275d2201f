"""What replicas ask of one another. docs/deploying.md says why; none of it is for callers."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from dd_harness.base.errors import Refused
from dd_harness.base.trace import handle_in
from dd_harness.conductor import relay
from dd_harness.conductor.grants import dead_grant
from dd_harness.conductor.recovery import cancelled
from dd_harness.conductor.relay import RELAYED, RUNS_PATH, Unreachable
from dd_harness.transport import http
from dd_harness.transport.mcp.granted import tracestates
from dd_harness.transport.mcp.routes import refusal
from dd_sdk.documents import Json

_OF_ONE_HOP = frozenset(
    {"host", "origin", "connection", "keep-alive", "upgrade", "expect", "te", "date", "server"}
    | {"transfer-encoding", "content-length", "accept-encoding"}
)


def routes(site: http.Site) -> list[BaseRoute]:
    replicas, live = site.harness.replicas, site.harness.live
    if replicas is None:
        return []

    async def held_run(request: Request) -> Response:
        name = request.path_params["id"]
        if not replicas.peers.is_pass(http.bearer(request), replicas.name, request.method, name):
            raise Refused("unauthenticated", "this route is for the other replicas")
        if (run := live.runs.get(name)) is None:
            raise Refused("not-found", "the run is not under way here")
        if request.method == "DELETE":
            run.stop(cancelled(called=True))
            await run.ended.wait()
            return Response(status_code=204)

        async def events() -> AsyncGenerator[Json, None]:
            async with aclosing(relay.of_run(run)) as changes:
                async for released in changes:
                    yield relay.written(released)

        return await http.event_stream(events(), lambda _: relay.written(run.shown))

    return [Route(RUNS_PATH + "/{id}", http.answering(held_run), methods=["GET", "DELETE"])]


class GrantRelay:
    """Passes an agent's request to the replica that holds its run, and the reply back.

    A grant's token names that replica. Beside a key, the run's handle does.
    """

    def __init__(self, app: ASGIApp, site: http.Site) -> None:
        assert site.harness.replicas
        self._app = app
        self._site = site
        self._replicas = site.harness.replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].startswith(http.GRANT_PATH + "/"):
            return await self._app(scope, receive, send)
        request, issuer_of = Request(scope, receive), self._replicas.peers.issuer_of
        if RELAYED in request.headers:
            return await self._app(scope, receive, send)
        issuer, meta = issuer_of(http.bearer(request) or ""), {}
        if issuer is None and scope["path"].startswith(http.GRANT_PATH + "/mcp/"):
            try:
                self._site.harness.grants.holder(http.bearer(request))  # before a body is read
                body = await self._site.raw_body(request)
            except Refused as refused:
                return await refusal(refused)(scope, receive, send)
            request, meta = Request(scope, http.replaying(body, receive)), _meta_in(body)
        if issuer is None:
            issuer = issuer_of(handle_in(tracestates(request, meta)) or "")
            with suppress(Refused):  # a key still lists tools when its handle's replica is gone
                issuer = issuer if issuer and await self._replicas.holds(issuer) else None
        if issuer is None or issuer == self._replicas.name:
            return await self._app(scope, request.receive, send)
        return await self._relay(issuer, request, send)

    async def _relay(self, issuer: str, request: Request, send: Send) -> None:
        scope, begun = request.scope, False
        target = b"?".join((scope["raw_path"], scope["query_string"])).decode("latin-1")
        headers = {name: text for name, text in request.headers.items() if name not in _OF_ONE_HOP}
        try:
            if not await self._replicas.holds(issuer):
                raise dead_grant()
            body = await self._site.raw_body(request)
            async with (
                _while_there(request),
                self._replicas.peers.ask(issuer, request.method, target, headers, body) as reply,
            ):
                passed = [
                    (name.lower().encode("latin-1"), text.encode("latin-1"))
                    for name, text in reply.headers.items()
                    if name.lower() not in _OF_ONE_HOP
                ]
                start = {"status": reply.status_code, "headers": passed}
                await send({"type": "http.response.start", **start})
                begun = True
                async for chunk in reply.chunks:
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        except Exception as error:
            if begun:  # the server closes the connection, so the agent sees that it was cut
                return
            if isinstance(error, Unreachable):
                error = Refused("overloaded", "the replica that holds the run does not answer")
            await http.problem_response(http.as_refusal(error))(scope, request.receive, send)


def _meta_in(body: bytes) -> Json:
    """An MCP request's `_meta`. What is wrong with a body is for the route to say."""
    with suppress(orjson.JSONDecodeError):
        match orjson.loads(body):
            case {"params": {"_meta": dict(meta)}}:
                return meta
    return {}


@asynccontextmanager
async def _while_there(request: Request) -> AsyncIterator[None]:
    """An agent that hangs up ends the block, so that the holder sees it hang up too."""

    async def watch() -> None:
        await request.receive()  # the body has been read, so this is its leaving
        staying.reschedule(0)

    try:
        async with asyncio.timeout(None) as staying:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        raise Refused("request-timeout", "the agent hung up") from None
