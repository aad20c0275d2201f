"""The one way in: opens a run for a call, has the pipeline decide on it, records, and answers."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from dd_harness.base.errors import HarnessError, Refused, Unanswered, once_begun
from dd_harness.base.room import aside
from dd_harness.base.trace import enter
from dd_harness.checks.decision import Decision
from dd_harness.conductor import sealing
from dd_harness.conductor.approvals import holds_reply, unspent_decision
from dd_harness.conductor.calling import Caller
from dd_harness.conductor.effects import LiveEffects
from dd_harness.conductor.grants import Invoke
from dd_harness.conductor.guards import assess, decision_of
from dd_harness.conductor.idempotency import Claim, Repeats
from dd_harness.conductor.lifetime import Lifetime
from dd_harness.conductor.opening import Opener
from dd_harness.conductor.pauses import Pauses
from dd_harness.conductor.pipeline import decide
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.recovery import INTERRUPTED, Recovery
from dd_harness.conductor.reload import Snapshots
from dd_harness.conductor.reviews import Reviews
from dd_harness.conductor.run import Run, Watcher
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.failure import Referral
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.record import WORKING, Record
from dd_harness.ledger.store import Conflict, Query, Store
from dd_harness.ledger.view import View, view
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


@dataclass(eq=False, kw_only=True)
class Conductor:
    """Make one with `build_conductor`, and use it as `async with conductor:`."""

    _store: Store
    _snapshots: Snapshots
    _lifetime: Lifetime
    _repeats: Repeats
    _opener: Opener
    _effects: Callable[[Run, Invoke], LiveEffects]
    _caller: Caller
    _recorder: Recorder
    _reviews: Reviews
    _recovery: Recovery
    _pauses: Pauses
    _replicas: "Replicas | None"
    _project_summary: Callable[[Principal, str], Awaitable[Json]]
    """Raises `Refused` for a project that the principal may not read."""
    _principal: Principal | None
    """Whom a call acts for if it names nobody."""

    async def invoke(
        self,
        request: Request,
        caller: Principal | None = None,
        *,
        watch: Watcher | None = None,
        parent: Run | None = None,
        snapshot: Snapshot | None = None,
    ) -> View:
        """Govern one call, and give the caller's view of it once it is on disk.

        A refusal by the profile and a failure of the agent are envelopes like any other. `Refused`
        means that no run was made, unless it is `Unanswered`.
        A caller that stops waiting does not stop the run.
        """
        await aside(request.size, request.check)
        if parent is None and snapshot is None:
            await self._snapshots.catch_up()
        snapshot = parent.snapshot if parent else snapshot
        caller = self._acting(caller, None if parent else request, snapshot)  # agents name no user
        if request.project is not None:
            summary = await self._project_summary(caller, request.project)
            request = replace(request, options={**request.options, "project": summary})
        work = self._once(request, caller, watch, parent, snapshot)
        return View(self._store, await self._lifetime.runs.to_its_end(work))

    async def _govern(self, run: Run) -> Record:
        """Decide on an open run, and record the decision."""
        async with aclosing(self._effects(run, self.invoke)) as effects:
            decision = await decide(run.case, effects, run.redactions)
        if run.pause and decision.reply and decision.reply.paused:
            return await self._recorder.pause(run, decision, run.pause)
        if self._lifetime.cut_off and run.outlasts_shutdown:
            cause = "the harness is shutting down and the run goes on afterwards"
            raise Unanswered("overloaded", run.id, cause)
        if decision.referral:
            return await self._refer(run, decision, decision.referral)
        if decision.reply and decision.withheld:
            self._caller.drop_question(run, decision.reply)
        if run.parent and run.case.kind == "tool" and decision.reply and not decision.withheld:
            # The agent works with the true result, as it does with the true request.
            run.parent.tool_outputs[run.id] = decision.unredacted or decision.reply.output
        return await self._recorder.result(run, decision)

    async def _refer(self, run: Run, decision: Decision, referral: Referral) -> Record:
        """Have the run wait for a steward, unless the profile's assessor settles it."""
        held = decision.answer.all_said if decision.reply else None
        assessment = await assess(run, self.invoke, self._recorder, referral, held)
        waiting = await self._recorder.referral(run, decision, referral, assessment)
        if settled := decision_of(assessment):
            return await self._reviews.record(waiting, settled)
        return self._recorder.announce(run, waiting)

    async def resume(self, record: Record) -> Record:
        """Take an approved or interrupted run through the pipeline again, as things now stand.

        Of a run that ended in `auth-required`, take what its agent has said since.
        """
        goes_on = record.state == "auth-required"
        if record.kind == "step" and not goes_on:
            return self._pauses.hand_to_parent(record)
        await self._snapshots.catch_up()
        work = self._followed(record) if goes_on else self._resumed(record, None)
        return await self._lifetime.runs.to_its_end(work)

    async def _followed(self, record: Record) -> Record:
        """The task's next turn, for the same caller and input."""
        enter(record.trace_id or "")
        newest = await Record.newest(self._store, Query(task=record.task_id))
        if newest is None or newest.id != record.id:
            return record
        asked = record.request
        request = Request(
            asked.agent_id,
            asked.input,
            task_id=record.task_id,
            project=asked.project,
            follows=True,
            traceparent=record.traceparent,
        )
        return await self._once(request, self._acting(record.principal), None, None, None)

    async def read(self, invocation_id: str, caller: Principal | None = None) -> View | None:
        """A stored run, if it is the caller's to see."""
        record = await Record.load(self._store, invocation_id)
        return view(self._store, record, self._acting(caller)) if record else None

    async def reload(self) -> None:
        """Read the files again and swap all of them in, or raise and keep the old set."""
        await self._snapshots.reload()

    async def __aenter__(self) -> Self:
        await self._lifetime.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, grace_s: float = 30) -> None:
        """Let runs end, interrupt those that outlast the grace, and close the ledger."""
        await self._lifetime.close(grace_s)

    def _acting(
        self,
        caller: Principal | None,
        request: Request | None = None,
        snapshot: Snapshot | None = None,
    ) -> Principal:
        caller, profile = caller or self._principal, (snapshot or self._snapshots.current).profile
        if caller is None:
            raise HarnessError("the call acts for nobody", "pass a caller, or set DD_PRINCIPAL_ID")
        named = request.message.get("metadata", {}).get("dd.on_behalf_of") if request else None
        return profile.with_roles(caller) if named is None else profile.end_user(caller, named)

    async def _once(
        self,
        request: Request,
        caller: Principal,
        watch: Watcher | None,
        parent: Run | None,
        snapshot: Snapshot | None,
    ) -> Record:
        """Another run may take this one's key or turn first. Looking again then tells."""
        agent = (snapshot or self._snapshots.current).agents.get(request.agent_id)
        for _ in range(3):
            found = await self._repeats.find(request, caller, agent, parent)
            if isinstance(found, Record) and request.tool_of:
                return found
            if isinstance(found, Record) and not request.step:
                return await self._repeats.outcome(found, watch)
            try:
                if isinstance(found, Record):
                    return await self._step_again(await self._repeats.step(found), parent)
                record = await self._attempt(request, caller, watch, parent, found, snapshot)
                return await self._if_assessed(record, watch, parent)
            except Conflict as conflict:
                if conflict.what == "version" and self._replicas and parent is None:
                    taken_over = await self._repeats.stored(conflict.name)
                    return await self._repeats.outcome(taken_over, None)
                if conflict.what == "version":
                    raise Unanswered("overloaded", conflict.name) from None
        raise Refused("overloaded", "the run was overtaken by another; try again")

    async def _step_again(self, record: Record, parent: Run | None) -> Record:
        """A workflow that goes on takes its decided and interrupted steps with it."""
        cut_off = record.state == WORKING and not unspent_decision(record)
        if cut_off and not self._recovery.may_repeat(record):
            return await self._recorder.settle(record, INTERRUPTED)
        if record.state == WORKING or await self._pauses.may_go_on(record):
            return await self._recovery.act_on(record, lambda: self._resumed(record, None, parent))
        return record

    async def _resumed(
        self, record: Record, watch: Watcher | None, parent: Run | None = None
    ) -> Record:
        enter(record.trace_id or "")
        snapshot = parent.snapshot if parent else self._snapshots.current
        asked = await sealing.request_of(
            self._store, record, snapshot.callee(record.agent_id, record.tool_of)
        )
        if asked is None and not holds_reply(record):
            return await self._recorder.settle(record, sealing.not_kept(record))
        request = replace(asked or record.request, traceparent=record.traceparent)
        caller = self._acting(record.principal)
        return await self._if_assessed(
            await self._attempt(request, caller, watch, parent, record), watch, parent
        )

    async def _if_assessed(
        self, record: Record, watch: Watcher | None, parent: Run | None
    ) -> Record:
        """A referral that the assessor has settled goes on while its caller still waits."""
        if unspent_decision(record) is None:
            return record
        with once_begun(record.id, Conflict, idempotent=record.idempotent):
            return await self._recovery.act_on(record, lambda: self._resumed(record, watch, parent))

    async def _attempt(
        self,
        request: Request,
        caller: Principal,
        watch: Watcher | None,
        parent: Run | None,
        start: Record | Claim,
        snapshot: Snapshot | None = None,
    ) -> Record:
        """Take a new run, or a stored one again, through the pipeline."""
        resume, claim = (start, Claim()) if isinstance(start, Record) else (None, start)
        if self._lifetime.closing and parent is None:
            raise Refused("overloaded", "the harness is shutting down")
        if self._replicas:
            await self._replicas.present()
        snapshot = parent.snapshot if parent else snapshot or self._snapshots.current
        async with self._opener.begin(
            snapshot, request, caller, watch=watch, parent=parent, resume=resume, claim=claim
        ) as run:
            if (
                self._lifetime.cut_off and parent is None
            ):  # it was still queued when the grace ended
                raise Refused("overloaded", "the harness is shutting down")
            if request.withdrawn and request.withdrawn():
                raise Refused("request-timeout", "the caller left before the call had begun")
            try:
                return await self._govern(run)
            except Exception:
                if not run.entries:
                    raise
                with once_begun(run.id, Conflict, idempotent=run.agent.options.idempotent):
                    raise
