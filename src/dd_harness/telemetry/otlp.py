"""Sends the traces of recorded runs to a collector, from a thread that no caller waits for."""

import asyncio
import logging
import os
import threading
from collections import deque

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dd_harness.runs.record import ANSWERS, Record
from dd_harness.runs.run import Live, Update
from dd_harness.telemetry.spans import Attempt, new_attempts, spans_of

MAX_WAITING_RUNS = 4096
BATCH_SPANS = 512
BATCH_RUNS = 64
"""So many waiting runs are sent without waiting for the schedule."""
LAST_EXPORT_S = 3.0

log = logging.getLogger(__name__)


class Exporter:
    """The SDK's batch processor takes finished spans, which would be built on the reply path."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._delay_s = max(int(os.environ.get("OTEL_BSP_SCHEDULE_DELAY") or 1000), 10) / 1000
        self._resource = Resource.create()
        if str(self._resource.attributes["service.name"]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "dd-harness"}))
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._collector = OTLPSpanExporter()
        # It would log each retry. One line says when export fails, and one when it works again.
        logging.getLogger(OTLPSpanExporter.__module__).setLevel(logging.CRITICAL)
        self._waiting: deque[tuple[Attempt, str | None]] = deque()
        self._overflowed = self._failing = self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="otlp", daemon=True)
        self._thread.start()

    def hear(self, task_id: str, update: Update) -> None:
        if not isinstance(update, Record) or update.entries[-1].kind not in ANSWERS:
            return
        if len(self._waiting) >= MAX_WAITING_RUNS:
            if not self._overflowed:
                log.warning("traces are being dropped: %d wait for export", MAX_WAITING_RUNS)
            self._overflowed = True
            return
        traceparent = self._callers_traceparent(update)
        self._waiting.extend((attempt, traceparent) for attempt in new_attempts(update))
        if len(self._waiting) == BATCH_RUNS:
            self._wake.set()

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await asyncio.to_thread(self._thread.join, LAST_EXPORT_S)

    def _callers_traceparent(self, record: Record) -> str | None:
        """Of the call that began it all, so that a trace is sampled whole or not at all."""
        entries, run = record.entries, self._live.runs.get(record.id)
        while run and run.parent:
            run = run.parent
            entries = tuple(run.entries)
        if not entries:
            return run.request.traceparent if run else None
        given: str | None = (
            (entries[0].body or {}).get("run", {}).get("request", {}).get("traceparent")
        )
        return given

    def _work(self) -> None:
        while not self._closing or self._waiting:
            if not self._closing:
                self._wake.wait(self._delay_s)
                self._wake.clear()
            while self._waiting:
                try:
                    self._send(self._batch())
                except Exception:
                    log.exception("a batch of traces could not be exported")
            self._overflowed = False

    def _batch(self) -> list[ReadableSpan]:
        spans: list[ReadableSpan] = []
        while self._waiting and len(spans) < BATCH_SPANS:
            attempt, traceparent = self._waiting.popleft()
            parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""})
            trace_id = int(attempt.opening["trace_id"], 16)
            sampling = self._sampler.should_sample(parent, trace_id, "invoke_agent")
            if sampling.decision is Decision.RECORD_AND_SAMPLE:
                spans += spans_of(attempt, self._resource)
        return spans

    def _send(self, spans: list[ReadableSpan]) -> None:
        if not spans:
            return
        failed = self._collector.export(spans) is not SpanExportResult.SUCCESS
        if failed and not self._failing:
            remedy = "check that it is up, and the OTEL_EXPORTER_OTLP_* variables"
            log.warning("the collector takes no traces, so they are dropped; %s", remedy)
        elif self._failing and not failed:
            log.info("the collector takes traces again")
        self._failing = failed
