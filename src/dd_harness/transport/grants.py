"""The grant routes, by which an agent reads sources and calls models with a grant's token."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.conductor import model_calls
from dd_harness.transport import http
from dd_harness.upstream import chat
from dd_sdk.documents import Json


def source_routes(site: http.Site) -> list[BaseRoute]:
    async def record(request: Request) -> Response:
        grant = site.grant(request)
        named = _given(request, "snapshot_ref"), _given(request, "source_id")
        return http.json_response(await grant.record(*named))

    async def search(request: Request) -> Response:
        grant, limit = site.grant(request), request.query_params.get("limit") or "10"
        if not limit.isdecimal() or len(limit) > 9:
            raise Refused("invalid-params", "limit must be a whole number")
        asked = _given(request, "snapshot_ref"), _given(request, "q"), int(limit)
        return http.json_response({"results": await grant.search(*asked)})

    return [
        Route(f"{http.GRANT_PATH}/record", http.answering(record)),
        Route(f"{http.GRANT_PATH}/search", http.answering(search)),
    ]


def _given(request: Request, name: str) -> str:
    if not (value := request.query_params.get(name)):
        raise Refused("invalid-params", f"the query parameter {name} is missing")
    return value


T = TypeVar("T")


def model_routes(site: http.Site) -> list[BaseRoute]:
    async def call(route: chat.Route, request: Request) -> Response:
        grant = site.grant(request)
        if not isinstance(body := await site.body(request, "model requests"), dict):
            raise Refused("invalid-request", "the body is not a JSON object")
        if not body.get("stream"):
            share = site.share(request, "model replies", None)  # the call has its deadline
            whole = model_calls.complete(grant, body, route=route, share=share)
            return http.json_response(await _while_there(request, whole))
        # Until the first chunk, a failure can still have its own HTTP status.
        chunks = model_calls.stream(grant, body, route, http.frame if route == "chat" else _named)
        events = _events(await _while_there(request, anext(chunks)), chunks, route)
        return await http.event_stream(events, _error if route == "chat" else _error_event)

    async def models(request: Request) -> Response:
        agent = site.harness.grants.holder(http.bearer(request))
        listed = [
            {"id": target.name, "object": "model", "created": 0, "owned_by": target.entry.boundary}
            for target in await model_calls.offered_to(agent, site.harness.snapshot)
        ]
        return http.json_response({"object": "list", "data": listed})

    base = http.MODELS_PATH
    return [
        Route(f"{base}/chat/completions", _as_openai(partial(call, "chat")), methods=["POST"]),
        Route(f"{base}/responses", _as_openai(partial(call, "responses")), methods=["POST"]),
        Route(f"{base}/embeddings", _as_openai(partial(call, "embeddings")), methods=["POST"]),
        Route(f"{base}/models", _as_openai(models)),
    ]


def _named(event: Json) -> bytes:
    return http.frame(event, event["type"])


async def _events(
    first: bytes, chunks: AsyncGenerator[bytes, None], route: chat.Route
) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        yield first
        async for chunk in chunks:
            yield chunk
    if route == "chat":
        yield b"data: [DONE]\n\n"


async def _while_there(request: Request, work: Awaitable[T]) -> T:
    """An agent that hangs up interrupts the work. The request's body must have been read."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    either: list[asyncio.Future[Any]] = [working, gone]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise Refused("request-timeout", "the agent hung up")
        return working.result()
    finally:
        for future in either:
            future.cancel()


def _as_openai(endpoint: http.Endpoint) -> http.Endpoint:
    async def answer(request: Request) -> Response:
        try:
            return await endpoint(request)
        except Exception as error:
            refused = http.as_refusal(error)
        # OpenAI's clients obey this. Their retries would multiply those that the harness has made.
        headers = http.refusal_headers(refused) | {"X-Should-Retry": "false"}
        return http.json_response(_error(refused), PROBLEMS[refused.slug].http, headers)

    return answer


def _error(refused: Refused) -> Json:
    kind = "server_error" if PROBLEMS[refused.slug].http >= 500 else "invalid_request_error"
    return {"error": {"message": refused.detail, "type": kind, "param": None, "code": refused.slug}}


def _error_event(refused: Refused) -> Json:
    """The API's reference has these fields at the top; its SDK raises on those under `error`."""
    error = _error(refused)
    return {**error, **error["error"], "type": "error"}
