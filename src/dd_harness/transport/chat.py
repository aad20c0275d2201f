"""The grant routes that an OpenAI client speaks to."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from dd_harness.errors import Refused
from dd_harness.grants import chat
from dd_harness.problems import PROBLEMS
from dd_harness.transport import http
from dd_sdk.documents import Json

T = TypeVar("T")


def routes(site: http.Site) -> list[BaseRoute]:
    async def completions(request: Request) -> Response:
        grant = site.grant(request)
        if not isinstance(body := await site.body(request), dict):
            raise Refused("invalid-request", "the body is not a JSON object")
        if not body.get("stream"):
            return http.json_response(await _while_there(request, chat.complete(grant, body)))
        # Until the first chunk, a failure can still have its own HTTP status.
        chunks = chat.stream(grant, body)
        first = await _while_there(request, anext(chunks))
        return await http.event_stream(_events(first, chunks), _error)

    async def models(request: Request) -> Response:
        listed = [
            {"id": target.name, "object": "model", "created": 0, "owned_by": target.entry.boundary}
            for target in chat.targets_of(site.grant(request))
        ]
        return http.json_response({"object": "list", "data": listed})

    base = f"{http.GRANT_PATH}/v1"
    return [
        Route(f"{base}/chat/completions", _as_openai(completions), methods=["POST"]),
        Route(f"{base}/models", _as_openai(models)),
    ]


async def _events(first: Json, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(chunks):
        yield first
        async for chunk in chunks:
            yield chunk
    yield orjson.Fragment(b"[DONE]")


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
