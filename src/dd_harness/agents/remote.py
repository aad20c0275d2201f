"""An agent at a URL: the A2A client."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import orjson

from dd_harness import outbound
from dd_harness.agents.cards import BadCard, Card
from dd_harness.agents.events import PAUSED, SETTLED, AgentFailed, Call, Chunk, Event, Result
from dd_harness.agents.registry import AgentEntry
from dd_harness.protocol import shapes
from dd_harness.protocol.dialects import DIALECTS, Dialect, ErrorReply
from dd_harness.urls import origin
from dd_sdk.documents import DocumentError, Json, parse

CARD_PATH = "/.well-known/agent-card.json"
CARD_TIMEOUT_S = 5.0
CARD_FRESH_S = 60.0
MAX_CARD_BYTES = 2**20

_END_OF_STREAM_S = 0.05


@dataclass(frozen=True)
class _Endpoint:
    card: Card
    url: str
    dialect: Dialect
    tenant: str | None


class RemoteAgent:
    def __init__(self, entry: AgentEntry, transport: httpx.AsyncBaseTransport | None = None):
        self.name = entry.name
        self.options = entry
        self._transport = transport or outbound.pool()
        self._known: _Endpoint | None = None
        self._fresh_until = 0.0
        self._fetching: asyncio.Task[_Endpoint] | None = None

    async def card(self) -> Card:
        return (await self._endpoint()).card

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        endpoint = await self._endpoint()
        configuration: Json = {}
        if modes := call.options.get("acceptedOutputModes"):
            configuration["acceptedOutputModes"] = modes
        params: Json = {"message": call.message, "configuration": configuration}
        if metadata := call.options.get("metadata"):
            params["metadata"] = metadata
        headers = {"traceparent": call.traceparent}
        if extensions := call.options.get("extensions"):
            headers["A2A-Extensions"] = ", ".join(extensions)
        follow = self._streamed if endpoint.card.can("streaming") else self._polled
        with self._failures():
            async with aclosing(follow(endpoint, params, headers)) as events:
                async for event in events:
                    yield event

    async def cancel(self, task_id: str) -> None:
        with self._failures():
            await self._one(await self._endpoint(), "CancelTask", {"id": task_id}, {})

    async def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()
        await self._transport.aclose()

    async def _streamed(
        self, endpoint: _Endpoint, params: Json, headers: dict[str, str]
    ) -> AsyncGenerator[Event, None]:
        # A resumed task may first be shown as it was, still paused.
        stale = PAUSED if "taskId" in params["message"] else frozenset()
        results = self._results(endpoint, "SendStreamingMessage", params, headers)
        async with aclosing(results):
            async for result in results:
                event = shapes.event(result)
                yield event
                state = _state(event)
                if state in SETTLED and not (isinstance(event, Result) and state in stale):
                    break
                stale = frozenset()
            with suppress(Exception):  # reading to the end lets the connection be used again
                async with asyncio.timeout(_END_OF_STREAM_S):
                    await anext(results, None)

    async def _polled(
        self, endpoint: _Endpoint, params: Json, headers: dict[str, str]
    ) -> AsyncGenerator[Event, None]:
        # Only a task whose id is known can be cancelled, so ask for the id at once.
        if "taskId" not in params["message"]:
            params["configuration"]["returnImmediately"] = True
        event = shapes.event(await self._one(endpoint, "SendMessage", params, headers))
        pause = 0.002
        while isinstance(event, Result) and event.status.state not in SETTLED:
            yield event
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1.0)
            task = await self._one(endpoint, "GetTask", {"id": event.status.task_id}, headers)
            event = shapes.event({"task": task})
        yield event

    async def _one(
        self, endpoint: _Endpoint, operation: str, params: Json, headers: dict[str, str]
    ) -> Any:
        async with aclosing(self._results(endpoint, operation, params, headers)) as results:
            return await anext(results, None)

    async def _results(
        self, endpoint: _Endpoint, operation: str, params: Json, headers: dict[str, str]
    ) -> AsyncGenerator[Any, None]:
        """The result of one request, or each result of its stream."""
        dialect, cap = endpoint.dialect, self.options.max_reply_bytes
        if endpoint.tenant:
            params = {**params, "tenant": endpoint.tenant}
        out = dialect.request(endpoint.url, operation, params)
        accept = "text/event-stream" if operation == "SendStreamingMessage" else "application/json"
        headers = {**headers, "A2A-Version": dialect.version, "Accept": accept}
        headers["Content-Type"] = "application/json"
        body = None if out.body is None else orjson.dumps(out.body)
        async with outbound.exchange(self._transport, out.method, out.url, headers, body) as reply:
            if reply.is_success and "text/event-stream" in reply.headers.get("content-type", ""):
                async with aclosing(outbound.sse_data(reply, cap)) as stream:
                    async for data in stream:
                        yield dialect.result(operation, parse(data))
                return
            raw = await outbound.read(reply, cap)
        if not reply.is_success:
            if reply.status_code not in _BUSY:
                with suppress(DocumentError, shapes.Malformed):
                    dialect.result(operation, parse(raw))
            raise _http_failure(reply.status_code)
        yield dialect.result(operation, parse(raw))

    @contextmanager
    def _failures(self) -> Iterator[None]:
        """Turn whatever can go wrong in a call into a failure that quotes nothing to the caller."""
        try:
            yield
        except ErrorReply as error:
            found = {"code": error.code, "message": error.message[:2000]}
            detail = f"the agent answered with error {error.code}"
            raise AgentFailed("agent-error", detail, acted=True, found=found) from None
        except (DocumentError, shapes.Malformed, outbound.TooLarge) as error:
            cause = error.cause if isinstance(error, DocumentError) else error
            detail, found = f"the agent's reply is unusable: {cause}", {"error": str(error)}
            raise AgentFailed("agent-error", detail, acted=True, found=found) from None
        except outbound.NETWORK_ERRORS as error:
            self._fresh_until = 0.0  # it may come back as another version
            acted, found = not outbound.never_sent(error), {"error": str(error)[:500]}
            detail = "the connection to the agent broke" if acted else "the agent cannot be reached"
            raise AgentFailed("agent-unavailable", detail, acted=acted, found=found) from None

    async def _endpoint(self) -> _Endpoint:
        """The known card; one that has aged is fetched again, without holding up the call."""
        if self._known and time.monotonic() < self._fresh_until:
            return self._known
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch())
            self._fetching.add_done_callback(lambda task: task.cancelled() or task.exception())
        if self._known and self._fresh_until:
            return self._known
        return await asyncio.shield(self._fetching)

    async def _fetch(self) -> _Endpoint:
        url = self.options.url
        if not httpx.URL(url).path.endswith(".json"):
            url = url.rstrip("/") + CARD_PATH
        try:
            async with (
                asyncio.timeout(CARD_TIMEOUT_S),
                outbound.exchange(self._transport, "GET", url, {"A2A-Version": "1.0"}) as reply,
            ):
                if not reply.is_success:
                    raise BadCard(f"asking for it gives HTTP {reply.status_code}")
                card = Card.read(parse(await outbound.read(reply, MAX_CARD_BYTES)))
            self._known = self._choose(card)
        except (BadCard, DocumentError, outbound.TooLarge) as error:
            found = {"error": f"the card at {url} is unusable: {error}"}
            raise AgentFailed(
                "agent-unavailable", "the agent's card is unusable", found=found
            ) from None
        except outbound.NETWORK_ERRORS as error:
            found = {"error": f"{url} cannot be read: {str(error) or 'no answer in time'}"}
            raise AgentFailed(
                "agent-unavailable", "the agent cannot be reached", found=found
            ) from None
        self._fresh_until = time.monotonic() + CARD_FRESH_S
        return self._known

    def _choose(self, card: Card) -> _Endpoint:
        allowed = {origin(url) for url in (self.options.url, *self.options.allow_origins)}
        refusal = "it offers no interface in A2A 1.0 or 0.3, over JSON-RPC or HTTP+JSON"
        for (binding, major), dialect in DIALECTS.items():
            for offered in card.document.get("supportedInterfaces", ()):
                version = offered.get("protocolVersion", "1").partition(".")[0]
                if (offered.get("protocolBinding", "").upper(), version) != (binding, major):
                    continue
                url = offered.get("url", "")
                with suppress(ValueError):
                    if origin(url) in allowed:
                        return _Endpoint(card, url, dialect, offered.get("tenant"))
                refusal = f"its endpoint {url[:200]!r} is on another origin; see allow_origins"
        raise BadCard(refusal)


_BUSY = (429, 502, 503, 504)


def _http_failure(status: int) -> AgentFailed:
    detail = f"the agent answered HTTP {status}"
    if 300 <= status < 400:
        return AgentFailed("agent-error", f"{detail}, and redirects are not followed")
    slug = "agent-unavailable" if status in _BUSY else "agent-error"
    return AgentFailed(slug, detail, acted=status >= 500 and status != 503)


def _state(event: Event) -> str | None:
    if isinstance(event, Chunk):
        return None
    return (event.status if isinstance(event, Result) else event).state
