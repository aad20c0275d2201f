"""Assembles an agent's events, and passes on those that need not wait."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from dd_harness.agents.events import SETTLED, AgentFailed, Call, Chunk, Event, Result, Status
from dd_harness.agents.output import Output
from dd_harness.case import Failure
from dd_harness.errors import Refused
from dd_harness.grounding.verdict import holds_output
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.run import Live, Run
from dd_harness.scrub import scrub
from dd_harness.store.protocol import Conflict

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Status | Chunk | Failure)


class Exchange:
    def __init__(
        self, run: Run, call: Call, recorder: Recorder, live: Live, secret: str | None
    ) -> None:
        self._secret = secret
        self._run = run
        self._call = call
        self._recorder = recorder
        self._live = live
        self._early = run.request.early and not (
            run.answers_outward or holds_output(run.case, run.sources)
        )
        self.heard = self._announced = False
        self.heard_at = asyncio.get_running_loop().time()
        """When the agent last showed progress, on the event loop's clock."""
        self._polled: tuple[Result, str | None] | None = None
        earlier = run.place.earlier
        self._told = {message["messageId"] for message in earlier.get("history", ())}
        self.output = run.shown.copy()
        self.output.task_id = call.message.get("taskId")
        self.identified = asyncio.Event()
        """The agent's task id is known, or never will be."""
        if self.output.task_id:
            self.identified.set()

    async def listen(self) -> Failure | None:
        try:
            async with aclosing(self._run.agent.call(self._call)) as events:
                async for event in events:
                    await self._take(event)
        except AgentFailed as failed:
            return _scrubbed(failed.failure, self._secret)
        except (Refused, Conflict):
            return Failure("run-interrupted", "the ledger could not be written", acted=True)
        except Exception:
            log.exception("calling the agent %r failed", self._run.agent.name)
            return Failure("agent-error", "the call failed; the log has the cause", acted=True)
        finally:
            self.identified.set()
        if self.output.state not in SETTLED:
            return Failure("agent-error", "the agent's reply ended before its task", acted=True)
        return None

    async def _take(self, event: Event) -> None:
        self.heard, settled = True, False
        polled = (event, event.status.timestamp) if isinstance(event, Result) else None
        if polled is None or polled != self._polled:
            self._polled, self.heard_at = polled, asyncio.get_running_loop().time()
        if isinstance(event, Result):
            self.output.bare, settled = event.bare, event.status.state in SETTLED
        for change in self.output.changes(event):
            if isinstance(change, Status):
                if change.message and change.message["messageId"] in self._told:
                    change = replace(change, message=None)
                settled = settled or change.state in SETTLED
                change = replace(change, timestamp=None)
            change = _scrubbed(change, self._secret)
            self.output.apply(change)
            if self.output.task_id:
                self.identified.set()
            if not settled and not self._run.stopped.done():
                await self._pass_on(change)

    async def _pass_on(self, change: Status | Chunk) -> None:
        run = self._run
        if not self._early:
            state = change.state if isinstance(change, Status) else "working"
            if self._announced and state == run.shown.state:
                return
            change = Status(state)
        elif isinstance(change, Status) and self._announced and _repeats(change, run.shown):
            return
        elif not run.shown_content and _has_content(change):
            await self._recorder.note(run, "release", {}, {})
            if run.stopped.done():
                return
            run.shown_content = True
        self._announced = True
        run.shown.apply(change)
        self._live.publish(run.place.task_id, change, run)


def _has_content(change: Status | Chunk) -> bool:
    return isinstance(change, Chunk) or bool(change.message or change.metadata)


def _repeats(status: Status, shown: Output) -> bool:
    """A polled agent shows the same status again and again."""
    same = (status.state, status.message) == (shown.state, shown.message)
    return same and shown.metadata | (status.metadata or {}) == shown.metadata


def _scrubbed(said: T, secret: str | None) -> T:
    if secret is None:
        return said
    values = vars(said)
    clean = scrub(values, [secret])
    return said if clean is values else replace(said, **clean)
