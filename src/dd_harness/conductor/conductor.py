"""The one way in: every call to an agent takes the seven steps of `Conductor.invoke`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from dd_harness.base.errors import HarnessError, Refused, Unanswered, once_begun
from dd_harness.base.jobs import Background, Jobs, LocalJobs
from dd_harness.base.trace import enter
from dd_harness.checks.redaction import screen_failure, screen_reply
from dd_harness.checks.verdict import Reply, Verdict, judge
from dd_harness.conductor import sealing
from dd_harness.conductor.admission import Gatekeeper
from dd_harness.conductor.approvals import last_referral, unspent_decision
from dd_harness.conductor.calling import LATE_ANSWER_S, Caller
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.guards import assess, decision_of, guard_output
from dd_harness.conductor.idempotency import Claim, Repeats
from dd_harness.conductor.opening import Opener
from dd_harness.conductor.pauses import Pauses
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.recovery import INTERRUPTED, Recovery
from dd_harness.conductor.reload import Follower
from dd_harness.conductor.reviews import Reviews
from dd_harness.conductor.run import Live, Run, Watcher
from dd_harness.conductor.slots import Slots
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.case import Failure, Referral
from dd_harness.domain.limits import Limits
from dd_harness.domain.principal import Principal
from dd_harness.domain.request import Request
from dd_harness.ledger.record import WORKING, Record
from dd_harness.ledger.store import Conflict, Store
from dd_harness.ledger.view import View, view
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


class Conductor:
    """Make one with `build_conductor`, and use it as `async with conductor:`."""

    def __init__(
        self,
        load: Callable[[], Snapshot],
        snapshot: Snapshot,
        store: Store,
        limits: Limits,
        principal: Principal | None,
        replicas: "Replicas | None" = None,
    ) -> None:
        self.snapshot = snapshot
        self.store = store
        self.live = Live()
        self.replicas = replicas
        self.jobs: Jobs = replicas.jobs if replicas else LocalJobs()
        self.slots = Slots(limits)
        self.closers: list[Callable[[], Awaitable[None]]] = []
        """Awaited on closing, after the last run and before the ledger."""
        self.project_summary: Callable[[Principal, str], Awaitable[Json]] | None = None
        """Raises `Refused` for a project that the principal may not read."""
        self._retiring = Background()
        self._principal = principal
        self.exceptions = Exceptions(store)
        self._opener = Opener(store, self.live, self.slots, self.exceptions, principal)
        self._repeats = Repeats(store, self.live, limits.repeat_window_s, replicas)
        self._gate = Gatekeeper(self.exceptions)
        self._recorder = Recorder(store, self.live, principal)
        self._caller = Caller(self._recorder, self.live, self.invoke, replicas)
        self.grants = self._caller.grants
        self.upkeep = Recovery(
            store,
            self.live,
            self._recorder,
            lambda: self.snapshot,
            self.resume,
            self.jobs,
            replicas,
        )
        self.follower = Follower(store, load, lambda: self.snapshot, self.swap)
        self.upkeep.chores.append(self.follower.keep_looking)
        self.desk = Reviews(
            store, lambda: self.snapshot.profile, self.upkeep.go_on, lambda: self.snapshot.agents
        )
        self._pauses = Pauses(store, self.live, self._recorder, self._woken, self.jobs)
        self.live.listeners.append(self._pauses.hear)
        self._running = Background()
        self.started = self.closing = self._cut_off = False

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
        means that no run was made. A caller that stops waiting does not stop the run.
        """
        request.check()
        if parent is None and snapshot is None:
            await self.follower.catch_up()
        snapshot = parent.snapshot if parent else snapshot
        caller = self._acting(caller, None if parent else request, snapshot)  # agents name no user
        if request.project is not None:
            request = await self._with_project(request, caller, request.project)
        work = self._running.spawn(self._once(request, caller, watch, parent, snapshot))
        return View(self.store, await asyncio.shield(work))

    async def _steps(self, run: Run) -> Record:
        stop = await self._gate.request(run)  # steps 1 and 2: the profile, the input
        reply = stop or run.held or await self._caller.call(run)  # step 3: the intent goes first
        if not isinstance(reply, Reply):
            return await self._end(run, reply, None, Verdict())
        if run.pause and not reply.failure:  # a workflow, one of whose steps waits for a steward
            return await self._recorder.pause(run, run.pause, reply)
        with run.trace.step("check"):
            verdict = judge(run.case, reply, run.sources)  # steps 4 to 6: lint, sources, schema
        verdict = await guard_output(run, self.invoke, reply, verdict)
        stop = await self._gate.result(run, verdict)
        return await self._end(run, stop, reply, verdict)  # step 7: durable, then answered

    async def _end(
        self, run: Run, stop: Failure | Referral | None, reply: Reply | None, verdict: Verdict
    ) -> Record:
        policy, record = run.case.profile.privacy.stored, self._recorder
        if self._cut_off and run.outlasts_shutdown:
            cause = "the harness is shutting down and the run goes on afterwards"
            raise Unanswered("overloaded", run.id, cause)
        if isinstance(stop, Failure):
            stop = screen_failure(policy, replace(stop, acted=True) if run.held else stop)
            verdict = verdict.withholding(stop) if reply else Verdict(stop)
        if reply and run.answers_outward:
            outward = run.case.profile.privacy.external, reply, verdict, run.case.is_plain
            reply, verdict = await screen_reply(*outward, run.redactions, "external")
        if reply:
            screening = policy, reply, verdict, run.case.is_plain, run.redactions
            reply, verdict = await screen_reply(*screening)
        if not isinstance(stop, Referral) or verdict.withheld:
            if reply and verdict.withheld:
                self._caller.drop_question(run, reply)
            return await record.result(run, reply, verdict)
        if run.case.principal.evaluation:  # nobody can be asked, so being referred is the result
            outcome = {"status": "referred", "statement": stop.reason}
            return await record.result(run, None, Verdict(outcome=outcome))
        held = verdict.answer if reply else None
        assessment = await assess(run, self.invoke, stop, verdict.all_said if reply else None)
        waiting = await record.referral(
            run, stop, reply, verdict, {"held": held, "assessment": assessment}
        )
        if decision := decision_of(assessment):
            return await self.desk.record(waiting, decision)
        return record.announce(run, waiting)

    async def resume(self, record: Record) -> Record:
        """Take an approved or interrupted run through the steps again, as they now stand."""
        if "step" in record.facts:
            return self._pauses.hand_to_parent(record)
        await self.follower.catch_up()
        return await asyncio.shield(self._running.spawn(self._resumed(record, None)))

    async def _woken(self, record: Record) -> Record:
        return await self.upkeep.act_on(record, lambda: self.resume(record))

    async def read(self, invocation_id: str, caller: Principal | None = None) -> View | None:
        """A stored run, if it is the caller's to see."""
        record = await Record.load(self.store, invocation_id)
        return view(self.store, record, self._acting(caller)) if record else None

    async def reload(self) -> None:
        """Read the files again and swap all of them in, or raise and keep the old set."""
        await self.follower.reload()

    def swap(self, snapshot: Snapshot) -> None:
        """Runs under way keep the snapshot that they began with."""
        old, self.snapshot = self.snapshot, snapshot
        self._retiring.spawn(self._retire(old))

    async def _retire(self, old: Snapshot) -> None:
        """Close the agents of an old snapshot once nothing can be using them."""
        try:
            await self._running.wait(None)
            await asyncio.sleep(2 * LATE_ANSWER_S)
        finally:
            await old.close(keeping=self.snapshot)

    async def __aenter__(self) -> Self:
        if self.replicas:
            await self.replicas.present()
        self.started = True
        await self._pauses.start()
        await self.upkeep.start()
        await self.jobs.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def drain(self, grace_s: float) -> None:
        """Take no new work, let runs end, and interrupt those that outlast the grace."""
        self.closing = True
        await self.jobs.stop()
        await self._running.wait(grace_s)
        self._cut_off = True
        for run in self.live.runs.values():
            run.stop(Failure("run-interrupted", "the harness was shut down", acted=True))
        await self._running.close(grace_s=5)

    async def close(self, grace_s: float = 30) -> None:
        await self._pauses.close()
        await self.upkeep.close()
        await self.drain(grace_s)
        await self._caller.close()
        await self._retiring.close()
        while self.closers:
            await self.closers.pop()()
        await self.jobs.close()
        if self.replicas:
            await self.replicas.close()
        await self.snapshot.close()
        await self.store.close()

    def _acting(
        self,
        caller: Principal | None,
        request: Request | None = None,
        snapshot: Snapshot | None = None,
    ) -> Principal:
        caller, profile = caller or self._principal, (snapshot or self.snapshot).profile
        if caller is None:
            raise HarnessError("the call acts for nobody", "pass a caller, or set DD_PRINCIPAL_ID")
        named = request.message.get("metadata", {}).get("dd.on_behalf_of") if request else None
        return profile.with_roles(caller) if named is None else profile.end_user(caller, named)

    async def _with_project(self, request: Request, caller: Principal, project: str) -> Request:
        if self.project_summary is None:
            raise Refused("not-found", "this harness keeps no projects")
        summary = await self.project_summary(caller, project)
        return replace(request, options={**request.options, "project": summary})

    async def _once(
        self,
        request: Request,
        caller: Principal,
        watch: Watcher | None,
        parent: Run | None,
        snapshot: Snapshot | None,
    ) -> Record:
        """Another run may take this one's key or turn first. Looking again then tells."""
        agent = (snapshot or self.snapshot).agents.get(request.agent_id)
        for _ in range(3):
            found = await self._repeats.find(request, caller, agent, parent)
            if isinstance(found, Record) and not request.step:
                return await self._repeats.outcome(found.id, watch)
            try:
                if isinstance(found, Record):
                    return await self._step_again(await self._repeats.step(found), parent)
                record = await self._attempt(request, caller, watch, parent, found, snapshot)
                return await self._if_assessed(record, watch, parent)
            except Conflict as conflict:
                if conflict.what == "version" and self.replicas and parent is None:
                    return await self._repeats.outcome(conflict.name, None)  # it was taken over
                if conflict.what == "version":
                    raise Unanswered("overloaded", conflict.name) from None
        raise Refused("overloaded", "the run was overtaken by another; try again")

    async def _step_again(self, record: Record, parent: Run | None) -> Record:
        """A workflow that goes on takes its decided and interrupted steps with it."""
        cut_off = record.state == WORKING and not unspent_decision(record)
        if cut_off and not self.upkeep.may_repeat(record):
            return await self._recorder.settle(record, INTERRUPTED)
        if record.state == WORKING or await self._pauses.may_go_on(record):
            return await self.upkeep.act_on(record, lambda: self._resumed(record, None, parent))
        return record

    async def _resumed(
        self, record: Record, watch: Watcher | None, parent: Run | None = None
    ) -> Record:
        opening = record.opening
        enter(opening["trace_id"])
        trace = f"00-{opening['trace_id']}-{opening['span_id']}-01"
        agent = (parent.snapshot if parent else self.snapshot).agents.get(record.facts["agent"])
        asked = await sealing.request_of(self.store, record, agent)
        referral = last_referral(record)
        if asked is None and not (referral and "reply" in (referral.body or {})):
            return await self._recorder.settle(record, sealing.not_kept(record))
        request = replace(asked or Request(**opening["request"]), traceparent=trace)
        caller = self._acting(Principal.restored(opening["principal"]))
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
            return await self.upkeep.act_on(record, lambda: self._resumed(record, watch, parent))

    async def _attempt(
        self,
        request: Request,
        caller: Principal,
        watch: Watcher | None,
        parent: Run | None,
        start: Record | Claim,
        snapshot: Snapshot | None = None,
    ) -> Record:
        """Take a new run, or a stored one again, through the steps."""
        resume, claim = (start, Claim()) if isinstance(start, Record) else (None, start)
        if self.closing and parent is None:
            raise Refused("overloaded", "the harness is shutting down")
        if self.replicas:
            await self.replicas.present()
        snapshot = parent.snapshot if parent else snapshot or self.snapshot
        async with self._opener.begin(
            snapshot, request, caller, watch=watch, parent=parent, resume=resume, claim=claim
        ) as run:
            if self._cut_off and parent is None:  # it was still queued when the grace ended
                raise Refused("overloaded", "the harness is shutting down")
            try:
                return await self._steps(run)
            except Exception:
                if not run.entries:
                    raise
                with once_begun(run.id, Conflict, idempotent=run.agent.options.idempotent):
                    raise
