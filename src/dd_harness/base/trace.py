"""W3C Trace Context: a run's trace, and the trace that the work in hand belongs to."""

import re
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from dd_harness.base.clock import random_hex, stamp
from dd_sdk.documents import Json


@dataclass(slots=True)
class Current:
    """Shared by a request and the tasks that it starts, so that any of them can correct it."""

    trace_id: str


_current: ContextVar[Current | None] = ContextVar("trace", default=None)


def trace_id() -> str | None:
    current = _current.get()
    return current.trace_id if current else None


def enter(trace_id: str) -> Current:
    """This task, and those that it starts from now on, work for this trace."""
    current = Current(trace_id)
    _current.set(current)
    return current


def join(trace_id: str) -> None:
    """The request in hand turns out to belong to a run that has a trace already."""
    if current := _current.get():
        current.trace_id = trace_id


_ENTRY = re.compile(r"[a-z][a-z0-9_*/-]{0,255}=[!-+\--<>-~]{1,256}")
TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


class Trace:
    """Continues the caller's trace if it sent one, and keeps the spans of the harness's steps."""

    def __init__(self, traceparent: str | None) -> None:
        given = TRACEPARENT.match(traceparent) if traceparent else None
        self.trace_id = given[1] if given else trace_id() or random_hex()
        self.parent_span_id = given[2] if given else None
        self.span_id = random_hex()[:16]
        self.traceparent = f"00-{self.trace_id}-{self.span_id}-{given[3] if given else '01'}"
        self.spans: list[Json] = []

    def step(self, name: str) -> "_Step":
        """Times a `with` block, as one span."""
        return _Step(name, self.spans)


class _Step:
    def __init__(self, name: str, spans: list[Json]) -> None:
        self._span = {"name": name, "origin": "harness"}
        self._spans = spans

    def __enter__(self) -> None:
        self._span["start"] = stamp()

    def __exit__(self, *_: object) -> None:
        self._span["end"] = stamp()
        self._spans.append(self._span)


HANDLE = "dd="
"""Begins the harness's entry in `tracestate`, whose value is a run's handle."""


def handle_in(tracestates: Iterable[str]) -> str | None:
    """The first handle in some `tracestate` values."""
    entries = (entry.strip() for state in tracestates for entry in state.split(","))
    return next((entry.removeprefix(HANDLE) for entry in entries if entry.startswith(HANDLE)), None)


def without_handle(tracestate: str) -> list[str]:
    """The entries of others, as many as leave room for ours. A reader drops a list that is bad."""
    entries = (entry.strip() for entry in tracestate.split(","))
    others = {e.partition("=")[0]: e for e in entries if _ENTRY.fullmatch(e)}
    return [entry for entry in others.values() if not entry.startswith(HANDLE)][:31]
