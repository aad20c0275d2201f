"""A run's trace, in the terms of W3C Trace Context."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from dd_harness.clock import stamp
from dd_harness.runs import current_trace
from dd_sdk.documents import Json

TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})")


class Trace:
    """Continues the caller's trace if it sent one, and keeps the spans of the harness's steps."""

    def __init__(self, traceparent: str | None) -> None:
        given = TRACEPARENT.match(traceparent or "")
        fresh = os.urandom(24).hex()
        self.trace_id = given[1] if given else current_trace.trace_id() or fresh[:32]
        self.parent_span_id = given[2] if given else None
        self.span_id = fresh[32:]
        self.traceparent = f"00-{self.trace_id}-{self.span_id}-{given[3] if given else '01'}"
        self.spans: list[Json] = []

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        start = stamp()
        try:
            yield
        finally:
            self.spans.append({"name": name, "origin": "harness", "start": start, "end": stamp()})
