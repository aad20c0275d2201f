"""The A2A client: one message to an endpoint, followed by stream or by polling until it settles."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import orjson

from dd_harness import outbound
from dd_harness.agents import faults
from dd_harness.agents.discovery import Endpoint
from dd_harness.agents.events import PAUSED, SETTLED, Call, Chunk, Event, Result
from dd_harness.agents.link import Link
from dd_harness.protocol import shapes
from dd_harness.retry import LOST, REFUSED
from dd_sdk.documents import DocumentError, Json

_END_OF_STREAM_S = 0.05
_FIRST_POLL_S, _SLOWEST_POLL_S = 0.002, 1.0
_NOT_THE_AGENTS = REFUSED | LOST | {401}
"""Statuses that mean the same whatever error the body holds."""
_FAILURES = (faults.Fault, *faults.ERRORS)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class Client:
    """For one call. Every way in which it fails is a `faults.Fault`."""

    def __init__(
        self,
        link: Link,
        endpoint: Endpoint,
        cap: int,
        headers: Mapping[str, str],
        again: Callable[[int, float], Awaitable[bool]],
    ) -> None:
        """`again(attempt, least wait)` waits, and says whether to send a failed request again."""
        self.state: str | None = None
        """Of the task, as last heard."""
        self._link = link
        self._endpoint = endpoint
        self._cap = cap
        self._headers = {name: _as_sent(value) for name, value in headers.items()}
        self._again = again

    def send(self, call: Call) -> AsyncGenerator[Event, None]:
        params: Json = {"message": call.message, "configuration": {}}
        if modes := call.options.get("acceptedOutputModes"):
            params["configuration"]["acceptedOutputModes"] = modes
        if metadata := call.options.get("metadata"):
            params["metadata"] = metadata
        self._headers["traceparent"] = call.traceparent
        if extensions := call.options.get("extensions"):
            self._headers["A2A-Extensions"] = _as_sent(", ".join(extensions))
            if self._endpoint.dialect.version == "0.3":
                self._headers["X-A2A-Extensions"] = self._headers["A2A-Extensions"]
        follow = self._streamed if self._endpoint.card.can("streaming") else self._polled
        return follow(params, call.repeatable)

    async def ask(self, operation: str, params: Json, repeatable: bool = True) -> Any:
        """The result of one request. It is sent again where that is safe."""
        failures: list[faults.Fault] = []
        while True:
            try:
                async with aclosing(await self._send(operation, params)) as reply:
                    if _is_stream(reply) or not reply.is_success:
                        async with aclosing(self._results_in(operation, reply)) as results:
                            return await anext(results, None)
                    return self._result(operation, await outbound.read(reply, self._cap))
            except _FAILURES as error:
                failures.append(_as_fault(error))
            await self._before_another(failures, repeatable, heard=False)

    async def _streamed(self, params: Json, repeatable: bool) -> AsyncGenerator[Event, None]:
        # A resumed task may first be shown as it was, still paused.
        stale = PAUSED if "taskId" in params["message"] else frozenset()
        async with aclosing(self._results("SendStreamingMessage", params, repeatable)) as results:
            async for result in results:
                yield (event := self._event(result))
                as_it_was = isinstance(event, Result) and self.state in stale
                # A message may be the first of several, and only the stream's end tells.
                more = isinstance(event, Chunk) or (isinstance(event, Result) and event.bare)
                if self.state in SETTLED and not as_it_was and not more:
                    break
                stale = frozenset()
            with suppress(faults.Fault, TimeoutError):  # read to its end, a connection is reused
                async with asyncio.timeout(_END_OF_STREAM_S):
                    await anext(results, None)

    async def _polled(self, params: Json, repeatable: bool) -> AsyncGenerator[Event, None]:
        # Only a task whose id is known can be cancelled, so ask for the id at once.
        if "taskId" not in params["message"]:
            params["configuration"]["returnImmediately"] = True
        event = self._event(await self.ask("SendMessage", params, repeatable))
        pause = _FIRST_POLL_S
        while isinstance(event, Result) and self.state not in SETTLED:
            yield event
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _SLOWEST_POLL_S)
            event = self._event({"task": await self.ask("GetTask", {"id": event.status.task_id})})
        yield event

    def _event(self, result: object) -> Event:
        try:
            event = shapes.event(result)
        except shapes.Malformed as error:
            raise faults.of_error(error) from None
        if not isinstance(event, Chunk):
            self.state = (event.status if isinstance(event, Result) else event).state
        return event

    async def _results(
        self, operation: str, params: Json, repeatable: bool
    ) -> AsyncGenerator[Any, None]:
        """Each result of a request's stream. It is sent again where that is safe."""
        failures: list[faults.Fault] = []
        heard = False
        while True:
            try:
                async with (
                    aclosing(await self._send(operation, params)) as reply,
                    aclosing(self._results_in(operation, reply)) as results,
                ):
                    async for result in results:
                        heard = True
                        yield result
                return
            except _FAILURES as error:
                failures.append(_as_fault(error))
            await self._before_another(failures, repeatable, heard=heard)

    async def _before_another(
        self, failures: list[faults.Fault], repeatable: bool, *, heard: bool
    ) -> None:
        """Wait until a failed request may be sent again, or raise its last failure."""
        fault, acted = failures[-1], any(fault.failure.acted for fault in failures)
        safe = not heard and (repeatable or not acted)
        if not safe or fault.wait_s is None or not await self._again(len(failures), fault.wait_s):
            raise fault.after_acting() if acted else fault

    def _send(self, operation: str, params: Json) -> Awaitable[outbound.Response]:
        endpoint, dialect = self._endpoint, self._endpoint.dialect
        if endpoint.tenant:
            params = {**params, "tenant": endpoint.tenant}
        out = dialect.request(endpoint.url, operation, params)
        accept = "text/event-stream" if operation == "SendStreamingMessage" else "application/json"
        headers = {**self._headers, "A2A-Version": dialect.version, "Accept": accept}
        headers["Content-Type"] = "application/json"
        body = None if out.body is None else orjson.dumps(out.body)
        return self._link.send(out.method, out.url, headers, body)

    async def _results_in(
        self, operation: str, reply: outbound.Response
    ) -> AsyncGenerator[Any, None]:
        if not reply.is_success:
            raise await self._refusal(operation, reply)
        if _is_stream(reply):
            async with aclosing(outbound.sse_data(reply, self._cap)) as stream:
                async for data in stream:
                    yield self._result(operation, data)
        else:
            yield self._result(operation, await outbound.read(reply, self._cap))

    def _result(self, operation: str, raw: bytes) -> Any:
        return self._endpoint.dialect.result(operation, self._link.parse(raw))

    async def _refusal(self, operation: str, reply: outbound.Response) -> faults.Fault:
        """Raises `ErrorReply` where the body holds an A2A error."""
        raw = b""
        with suppress(outbound.TooLarge, *outbound.NETWORK_ERRORS):  # the status stands without it
            raw = await outbound.read(reply, min(self._cap, 2**16))
        text = raw.decode(errors="replace")
        with suppress(DocumentError, shapes.Malformed):
            document = self._link.parse(raw)
            text = orjson.dumps(document).decode()
            if reply.status_code not in _NOT_THE_AGENTS:
                self._endpoint.dialect.result(operation, document)
        found = {"error": self._link.status(reply), "body": self._link.excerpt(text)}
        return faults.of_status(reply, found)


def _is_stream(reply: outbound.Response) -> bool:
    return "text/event-stream" in reply.headers.get("content-type", "").lower()


def _as_fault(error: Exception) -> faults.Fault:
    return error if isinstance(error, faults.Fault) else faults.of_error(error)


def _as_sent(value: str) -> str:
    """A header arrives read as Latin-1 and leaves as UTF-8, so UTF-8 must be read again."""
    with suppress(UnicodeError):
        value = value.encode("latin-1").decode()
    return _CONTROL.sub(" ", value)
