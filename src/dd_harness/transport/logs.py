"""The server's log: one line for each event, as JSON or as text, with its trace id."""

import asyncio
import logging
import os
import select
import time
from datetime import datetime

import orjson

from dd_harness.base import trace
from dd_harness.base.clock import stamp
from dd_harness.ledger.record import ANSWERS, Record
from dd_sdk.documents import Json

MAX_UNWRITTEN_BYTES = 2**20
GATHER_S = 0.1
"""How long the lines of runs wait, to share one write."""


class Log(logging.Handler):
    """Never waits for its reader: a pipe that nobody empties loses lines, and stops no run."""

    def __init__(self, descriptor: int, *, as_json: bool) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._line = _json_line if as_json else _text_line
        self._unwritten = bytearray()
        self._lost = 0
        self._flush_due = False

    def install(self) -> None:
        logging.basicConfig(level=logging.WARNING, handlers=[self], force=True)
        logging.getLogger("dd_harness").setLevel(logging.INFO)
        logging.captureWarnings(True)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = _fields(record.levelname.lower(), record.name, record.getMessage())
            if trace_id := trace.trace_id():
                fields["trace_id"] = trace_id
            if record.exc_info:
                fields["exception"] = logging.Formatter().formatException(record.exc_info)
            self._add({k: v.encode(errors="backslashreplace").decode() for k, v in fields.items()})
        except Exception:
            self.handleError(record)
        self.flush()

    def hear(self, record: Record) -> None:
        """A line for each envelope. It skips `logging`, which would cost several times as much."""
        if record.entries[-1].kind not in ANSWERS:
            return
        opening, at = record.opening, record.entries[-1].at
        fields: dict[str, object] = {
            "time": at,
            "level": "info",
            "logger": "dd_harness.runs",
            "message": f"run {record.status}",
            "trace_id": record.trace_id,
            "invocation_id": record.id,
            "agent": record.agent_id,
            "outcome": record.status,
        }
        for name, value in (("problem", record.problem), ("parent", record.parent)):
            if value:
                fields[name] = value
        if opening:
            took = time.time() - datetime.fromisoformat(opening["at"]).timestamp()
            fields["duration_ms"] = round(took * 1000, 1)
        self._add(fields)
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_later(GATHER_S, self._flush_gathered)

    def flush(self) -> None:
        assert self.lock
        with self.lock:
            self._write()
            if self._lost and not self._unwritten:
                said = f"{self._lost} lines were lost: the log was not being read"
                self._lost = 0
                self._add(_fields("warning", __name__, said))
                self._write()

    def _flush_gathered(self) -> None:
        self.flush()
        self._flush_due = bool(self._unwritten)
        if self._flush_due:
            asyncio.get_running_loop().call_later(GATHER_S, self._flush_gathered)

    def _add(self, fields: Json) -> None:
        assert self.lock
        with self.lock:
            if len(self._unwritten) < MAX_UNWRITTEN_BYTES:
                self._unwritten += self._line(fields)
            else:
                self._lost += 1

    def _write(self) -> None:
        """A pipe that is ready takes PIPE_BUF bytes without blocking."""
        try:
            while self._unwritten and select.select([], [self._descriptor], [], 0)[1]:
                whole = self._unwritten.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
                del self._unwritten[: os.write(self._descriptor, self._unwritten[:whole])]
        except OSError:  # a full disk or a closed pipe, and nowhere to say so
            return


def _fields(level: str, logger: str, message: str) -> Json:
    return {"time": stamp(), "level": level, "logger": logger, "message": message}


def _json_line(fields: Json) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)


def _text_line(fields: Json) -> bytes:
    said = ("time", "level", "logger", "message", "exception", "outcome")
    more = "".join(f" {name}={value}" for name, value in fields.items() if name not in said)
    lines = [f"{fields['time']} {fields['level'].upper()} {fields['message']}{more}"]
    lines += [f"  {line}" for line in fields.get("exception", "").splitlines()]
    return "".join(f"{_printable(line)}\n" for line in lines).encode()


def _printable(text: str) -> str:
    """Others' text may neither begin a line of its own nor command a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
