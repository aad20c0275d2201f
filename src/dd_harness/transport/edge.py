"""The one middleware: gives each request its trace, counts replies, and can end event streams."""

import asyncio
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dd_harness.clock import random_hex
from dd_harness.runs import current_trace
from dd_harness.runs.trace import TRACEPARENT
from dd_harness.telemetry.metrics import Traffic

_EVENT_STREAM = (b"content-type", b"text/event-stream; charset=utf-8")


class Edge:
    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._replies = traffic.replies
        self._streams: set[asyncio.Task[Any]] = set()
        self._ended: set[asyncio.Task[Any]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current, task = current_trace.enter(_trace_id(scope)), asyncio.current_task()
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
