"""Sees to what no caller waits on: cancelled, expired and interrupted runs, and paused tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from dd_harness.base.clock import stamp
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.jobs import Background, Jobs
from dd_harness.base.room import aside, weigh
from dd_harness.conductor.approvals import holds_reply, unspent_decision
from dd_harness.conductor.calling import cancel_upstream, statuses
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Live, Run, is_durable
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.conductor.tasks import CANCELLED, own_task, paused_task
from dd_harness.domain.answer import Output
from dd_harness.domain.events import PAUSED
from dd_harness.domain.failure import Failure
from dd_harness.ledger import listing
from dd_harness.ledger.kinds import INTENT, RELEASE
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Conflict, Query, Store
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


SWEEP_EVERY_S = 1.0
MAX_ATTEMPTS = 3
"""Times that a run is sent, so that a call which brings the harness down cannot do so for ever."""

INTERRUPTED = Failure(
    "run-interrupted", "the harness stopped before it had recorded an answer", acted=True
)

OVERTAKEN = Failure("run-interrupted", "another replica has taken the run over", acted=True)

MAX_FOLLOWED = 1024
"""Tasks in `auth-required` that are polled at one time."""

_AT_ONCE = 64

log = logging.getLogger(__name__)


def cancelled(*, called: bool, detail: str = CANCELLED) -> Failure:
    return Failure("run-cancelled", detail, acted=called)


async def _marks(*messages: Json) -> set[str]:
    """What a message is known again by: its id, or its parts.

    An agent may make its message anew for each poll, and the stored one may be redacted.
    """
    parts = [message["parts"] for message in messages]
    ids = {message["messageId"] for message in messages}
    return await aside(weigh(parts), ids.union, map(content_hash, parts))


async def _is_news(message: Json, told: set[str]) -> bool:
    return message["messageId"] not in told and told.isdisjoint(await _marks(message))


class Recovery:
    def __init__(
        self,
        store: Store,
        live: Live,
        recorder: Recorder,
        snapshot: Callable[[], Snapshot],
        resume: Callable[[Record], Awaitable[Record]],
        jobs: Jobs,
        replicas: "Replicas | None",
    ) -> None:
        jobs.define("run", self._again)
        self._jobs = jobs
        self._replicas = replicas
        self._store = store
        self._live = live
        self._recorder = recorder
        self._snapshot = snapshot
        self._resume = resume
        self._resuming: set[str] = set()
        self._followed: dict[str, asyncio.Task[None]] = {}
        self._background = Background()

    async def start(self) -> None:
        await self._sweep()
        self._background.spawn(self._keep_sweeping())

    async def close(self) -> None:
        await self._background.close()

    async def cancel(
        self, owner: str, task_id: str, agent: str | None, detail: str = CANCELLED
    ) -> Record:
        """End a task in whatever state it is. Cancelling twice is cancelling once."""
        replicas = self._replicas
        while True:
            record = await own_task(self._store, owner, task_id, agent)
            why = cancelled(called=record.called, detail=detail)
            with suppress(Conflict):  # it moved on meanwhile, so look again
                if run := self._live.runs.get(record.id):
                    run.stop(why)
                    await run.ended.wait()
                elif replicas and await replicas.held_elsewhere(record):
                    await replicas.cancel(record)
                    replicas = None  # if the holder has not ended it, it is ended here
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
            await self._take_up(record)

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
        if self._snapshot().callee(record.agent_id, record.tool_of) is None:
            return Failure("agent-not-permitted", "the agent is no longer registered", acted)
        app, profile = record.principal.via, self._snapshot().profile
        if app and app.id not in profile.apps:
            return Failure("policy-denied", f"{profile.ref} no longer lists the app", acted)
        return None

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            try:
                await self._sweep()
            except Refused:
                continue  # the store has said why
            except Exception as error:
                log.error(
                    "recovery failed: %s", error, exc_info=not isinstance(error, HarnessError)
                )

    async def _sweep(self) -> None:
        if self._replicas:
            begun = [run for run in self._live.runs.values() if run.entries]
            working = await self._replicas.not_held_elsewhere()
            ours = dict(working)
            await self._stop_overtaken(run for run in begun if run.id not in ours)
        else:
            working = await self._found(Query(states=[WORKING]))
        for found in (working, await self._found(Query(expired_by=stamp()))):
            idle = [(name, version) for name, version in found if not self._is_busy(name)]
            for at in range(0, len(idle), _AT_ONCE):
                await asyncio.gather(*(self._end(*one) for one in idle[at : at + _AT_ONCE]))
        waiting = dict(await self._found(Query(states=["auth-required"], latest=True)))
        for name, following in list(self._followed.items()):
            if name not in waiting or (following.done() and following.exception()):
                self._followed.pop(name).cancel()
        for name in waiting:
            if name not in self._followed and len(self._followed) < MAX_FOLLOWED:
                self._followed[name] = self._background.spawn(self._follow(name))

    async def _follow(self, invocation_id: str) -> None:
        """An agent that gets its credential by another road goes on unasked (A2A 7.6.1)."""
        record = await self._to_follow(invocation_id)
        if record is None:
            return
        agent, task_id = self._snapshot().agents.get(record.agent_id), paused_task(record)
        if agent is None or task_id is None:
            return
        told = await _marks(*record.earlier.get("history", ()), *Output(**record.reply).messages)
        del record  # the task may wait for days
        async for status in statuses(lambda: self._snapshot().agents.get(agent.name), task_id):
            asks_more = status and status.message and await _is_news(status.message, told)
            if status and (status.state != "auth-required" or asks_more):
                with suppress(Conflict, Refused):  # the caller came first, or there is no room yet
                    if record := await self._to_follow(invocation_id):
                        await self._resume(record)
                    return

    async def _to_follow(self, invocation_id: str) -> Record | None:
        record = await Record.load(self._store, invocation_id)
        if record is None or record.erased or record.evaluation or record.kind == "guard":
            return None
        return record if record.state == "auth-required" else None

    async def _found(self, query: Query) -> list[tuple[str, int]]:
        return [(row.id, row.version) async for row in listing.rows(self._store, query)]

    async def _stop_overtaken(self, runs: Iterable[Run]) -> None:
        """Their next entry would be refused. Stopping them now ends their grants and streams."""
        for run in runs:
            if not run.ended.is_set():
                stored = await self._store.entries(run.id)
                if len(stored) > len(run.entries) and not run.writing.locked():
                    run.stop(OVERTAKEN)

    def _is_busy(self, invocation_id: str) -> bool:
        return invocation_id in self._live.runs or invocation_id in self._resuming

    async def _end(self, invocation_id: str, version: int) -> None:
        record = await self._idle(invocation_id, version)
        if record is None or (self._replicas and await self._replicas.for_another(record)):
            return
        with suppress(Conflict, Refused):  # the next sweep sees what is left
            if record.state == WAITING:
                detail = "no steward decided before the review expired"
                why = Failure("review-expired", detail, acted=holds_reply(record))
                await self._recorder.settle(record, why)
            elif record.state in PAUSED:
                await self._close(record, "the task expired while it waited for an answer")
            elif unspent_decision(record):
                await self.go_on(record)
            elif self.may_repeat(record):
                await self._take_up(record)
            else:
                await self._recorder.settle(record, INTERRUPTED)

    def may_repeat(self, record: Record) -> bool:
        agent = self._snapshot().agents.get(record.agent_id)
        if record.evaluation:  # it would go on without its evaluation's restraint
            return False
        if record.kind in ("child", "tool", "guard"):
            return False
        if is_durable(agent):  # as long as it gets further
            return any(entry.kind != INTENT for entry in record.entries[-MAX_ATTEMPTS:]) or (
                record.version < MAX_ATTEMPTS
            )
        # A referral means an approved action, and a release that the caller has seen output.
        unseen = not record.referral and not record.of_kind(RELEASE)
        tries_left = len(record.of_kind(INTENT)) < MAX_ATTEMPTS
        return unseen and tries_left and agent is not None and agent.options.idempotent

    async def _take_up(self, record: Record) -> None:
        await self._jobs.defer("run", record.id, id=record.id, version=record.version)

    async def _again(self, id: str, version: int) -> None:
        # If it was cancelled meanwhile, that stands. If there is no room, the next sweep tries.
        with suppress(Conflict, Refused):
            record = await self._idle(id, version)
            # A job is only a row in the database, so the run itself must call for this.
            due = record and (unspent_decision(record) or self.may_repeat(record))
            if record and due and record.state == WORKING:
                await self.act_on(record, lambda: self._resume(record))

    async def _idle(self, invocation_id: str, version: int) -> Record | None:
        """The run, if it is still at that version and this process is not at it."""
        record = await Record.load(self._store, invocation_id)
        still = record and record.version == version and not self._is_busy(invocation_id)
        return record if still else None

    async def _close(self, record: Record, detail: str) -> Record:
        closed = await self._recorder.close(record, detail)
        agent = self._snapshot().agents.get(record.agent_id)
        if agent and (task_id := paused_task(record)):
            self._background.spawn(cancel_upstream(agent, task_id))
        return closed
