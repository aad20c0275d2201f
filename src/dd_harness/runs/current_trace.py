"""The trace that the work in hand belongs to, for log lines and for a reply's header."""

from contextvars import ContextVar
from dataclasses import dataclass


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
