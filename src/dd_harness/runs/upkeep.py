"""Ends what no caller is waiting on: cancelled, expired and interrupted runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

from dd_harness.agents.events import PAUSED
from dd_harness.background import Background
from dd_harness.case import Failure
from dd_harness.clock import stamp
from dd_harness.errors import HarnessError, Refused
from dd_harness.review.approvals import unspent_decision
from dd_harness.runs.calling import cancel_upstream
from dd_harness.runs.placing import own_task, paused_task
from dd_harness.runs.record import WAITING, WORKING, Record
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.run import Live, is_durable
from dd_harness.runs.snapshot import Snapshot
from dd_harness.store.protocol import Conflict, Query, Store

SWEEP_EVERY_S = 1.0
MAX_ATTEMPTS = 3
"""Times that a run is sent, so that a call which brings the harness down cannot do so for ever."""

INTERRUPTED = Failure(
    "run-interrupted", "the harness stopped before it had recorded an answer", acted=True
)

_AT_ONCE = 64

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self,
        store: Store,
        live: Live,
        recorder: Recorder,
        snapshot: Callable[[], Snapshot],
        resume: Callable[[Record], Awaitable[Record]],
    ) -> None:
        self._store = store
        self._live = live
        self._recorder = recorder
        self._snapshot = snapshot
        self._resume = resume
        self._resuming: set[str] = set()
        self._background = Background()
        self.chores: list[Callable[[], Coroutine[None, None, None]]] = []
        """Each runs from `start` to `close`."""

    async def start(self) -> None:
        await self._sweep()
        for chore in (self._keep_sweeping, *self.chores):
            self._background.spawn(chore())

    async def close(self) -> None:
        await self._background.close()

    async def cancel(self, owner: str, task_id: str, agent: str | None) -> Record:
        """End a task in whatever state it is. Cancelling twice is cancelling once."""
        while True:
            record = await own_task(self._store, owner, task_id, agent)
            called = bool(record.of_kind("intent"))
            why = Failure("run-cancelled", "the caller cancelled the task", acted=called)
            with suppress(Conflict):  # it moved on meanwhile, so look again
                if run := self._live.runs.get(record.id):
                    run.stop(why)
                    await run.ended.wait()
                elif record.state in (WORKING, WAITING):
                    return await self._recorder.settle(record, why)
                elif record.state in PAUSED:
                    return await self._close(record, why.detail)
                elif record.state == "canceled":
                    return record
                else:
                    raise Refused("task-not-cancelable", f"the task is already {record.state}")

    async def go_on(self, record: Record) -> None:
        """Act on a steward's decision. If the harness stops first, the next sweep does."""
        if self._is_busy(record.id):
            return
        if self._overruled(record):
            with suppress(Conflict):
                await self.act_on(record, lambda: self._resume(record))
        else:
            self._take_up(record)

    async def act_on(self, record: Record, resume: Callable[[], Awaitable[Record]]) -> Record:
        """End a decided run, or resume it."""
        self._resuming.add(record.id)
        try:
            if why := self._overruled(record):
                return await self._recorder.settle(record, why, self._snapshot().profile)
            return await resume()
        finally:
            self._resuming.discard(record.id)

    def _overruled(self, record: Record) -> Failure | None:
        decision = unspent_decision(record)
        if decision is None or decision.body is None:
            return None
        acted = decision.body["stage"] == "result"
        if decision.body["decision"] == "reject":
            return Failure("review-rejected", decision.body["reason"], acted)
        if decision.facts["use_by"] <= stamp():
            return Failure("review-expired", "the approval expired before it could be used", acted)
        if record.facts["agent"] not in self._snapshot().agents:
            return Failure("agent-not-permitted", "the agent is no longer registered", acted)
        app, profile = record.opening["principal"].get("via"), self._snapshot().profile
        if app and app["id"] not in profile.apps:
            return Failure("policy-denied", f"{profile.ref} no longer lists the app", acted)
        return None

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            try:
                await self._sweep()
            except Exception as error:
                log.error("upkeep failed: %s", error, exc_info=not isinstance(error, HarnessError))

    async def _sweep(self) -> None:
        for query in (Query(states=[WORKING]), Query(expired_by=stamp())):
            after = None
            while rows := await self._store.runs(query, limit=_AT_ONCE, after=after):
                after = rows[-1]
                idle = (row for row in rows if not self._is_busy(row.id))
                await asyncio.gather(*(self._end(row.id, row.version) for row in idle))

    def _is_busy(self, invocation_id: str) -> bool:
        return invocation_id in self._live.runs or invocation_id in self._resuming

    async def _end(self, invocation_id: str, version: int) -> None:
        record = await Record.load(self._store, invocation_id)
        if record is None or record.version != version or self._is_busy(invocation_id):
            return
        with suppress(Conflict, Refused):  # the next sweep sees what is left
            if record.state == WAITING:
                detail = "no steward decided before the review expired"
                why = Failure("review-expired", detail, acted="reply" in record.ending)
                await self._recorder.settle(record, why)
            elif record.state in PAUSED:
                await self._close(record, "the task expired while it waited for an answer")
            elif unspent_decision(record):
                await self.go_on(record)
            elif self.may_repeat(record):
                self._take_up(record)
            else:
                await self._recorder.settle(record, INTERRUPTED)

    def may_repeat(self, record: Record) -> bool:
        agent = self._snapshot().agents.get(record.facts["agent"])
        if "parent" in record.facts and "step" not in record.facts:
            return False
        if is_durable(agent) and "evaluation" not in record.facts:  # as long as it gets further
            return any(entry.kind != "intent" for entry in record.entries[-MAX_ATTEMPTS:]) or (
                record.version < MAX_ATTEMPTS
            )
        # A referral means an approved action, and a release that the caller has seen output.
        unseen = not record.of_kind("referral") and not record.of_kind("release")
        tries_left = len(record.of_kind("intent")) < MAX_ATTEMPTS
        return unseen and tries_left and agent is not None and agent.options.idempotent

    def _take_up(self, record: Record) -> None:
        self._resuming.add(record.id)
        self._background.spawn(self._again(record))

    async def _again(self, record: Record) -> None:
        with suppress(Conflict):  # it was cancelled meanwhile
            await self.act_on(record, lambda: self._resume(record))

    async def _close(self, record: Record, detail: str) -> Record:
        closed = await self._recorder.close(record, detail)
        agent = self._snapshot().agents.get(record.facts["agent"])
        if agent and (task_id := paused_task(record)):
            self._background.spawn(cancel_upstream(agent, task_id))
        return closed
