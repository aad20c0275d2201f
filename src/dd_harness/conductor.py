"""The one way in: every call to an agent takes the seven steps of `Conductor.invoke`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self

from dd_harness.background import Background
from dd_harness.case import Failure, Referral
from dd_harness.errors import HarnessError, Refused
from dd_harness.grounding.verdict import Verdict, judge
from dd_harness.identity.principal import Principal
from dd_harness.policy.admission import admit, check_input, refer
from dd_harness.runs.calling import LATE_ANSWER_S, Caller
from dd_harness.runs.guarding import guard_output
from dd_harness.runs.opening import Opener
from dd_harness.runs.record import Record
from dd_harness.runs.recorder import Recorder
from dd_harness.runs.request import Request
from dd_harness.runs.run import Live, Run, Watcher
from dd_harness.runs.slots import Limits, Slots
from dd_harness.runs.snapshot import Snapshot
from dd_harness.runs.upkeep import Upkeep
from dd_harness.runs.view import View, view
from dd_harness.store.protocol import Conflict, Store


class Conductor:
    """Make one with `build_conductor`, and use it as `async with conductor:`."""

    def __init__(
        self,
        load: Callable[[], Snapshot],
        snapshot: Snapshot,
        store: Store,
        limits: Limits,
        principal: Principal | None,
    ) -> None:
        self.snapshot = snapshot
        self.store = store
        self.live = Live()
        self.slots = Slots(limits)
        self.closers: list[Callable[[], Awaitable[None]]] = []
        """Awaited on closing, after the last run and before the ledger."""
        self._load = load
        self._reloading = asyncio.Lock()
        self._retiring = Background()
        self._principal = principal
        self._opener = Opener(store, self.live, self.slots)
        self._recorder = Recorder(store, self.live)
        self._caller = Caller(self._recorder, self.live, store.keys, self.invoke)
        self.grants = self._caller.grants
        self.upkeep = Upkeep(store, self.live, self._recorder, lambda: self.snapshot, self.resume)
        self._running = Background()
        self._closing = False

    async def invoke(
        self,
        request: Request,
        caller: Principal | None = None,
        *,
        watch: Watcher | None = None,
        parent: Run | None = None,
    ) -> View:
        """Govern one call, and give the caller's view of it once it is on disk.

        A refusal by the profile and a failure of the agent are envelopes like any other. `Refused`
        means that no run was made. A caller that stops waiting does not stop the run.
        """
        request.check()
        caller = self._acting(caller)
        work = self._running.spawn(self._once(request, caller, watch, parent))
        return View(self.store, await asyncio.shield(work))

    async def _steps(self, run: Run) -> Record:
        case, record = run.case, self._recorder
        with run.trace.step("admit"):
            stop = admit(case) or check_input(case) or refer(case)  # steps 1 and 2
        if isinstance(stop, Referral):
            return await record.referral(run, stop)
        if stop:
            return await record.result(run, None, Verdict(stop))
        reply = await self._caller.call(run)  # step 3: the intent is on disk first
        with run.trace.step("check"):
            verdict = judge(case, reply, run.sources)  # steps 4 to 6: lint, sources, schema
        verdict = await guard_output(run, self.invoke, reply, verdict)
        return await record.result(run, reply, verdict)  # step 7: durable, then answered

    async def resume(self, record: Record) -> Record:
        """Take a waiting or interrupted run through the steps again, as they now stand."""
        opening = record.opening
        trace = f"00-{opening['trace_id']}-{opening['span_id']}-01"
        request = Request(**{**opening["request"], "traceparent": trace})
        caller = Principal.restored(opening["principal"])
        work = self._running.spawn(self._attempt(request, caller, None, None, record))
        return await asyncio.shield(work)

    async def read(self, invocation_id: str, caller: Principal | None = None) -> View | None:
        """A stored run, if it is the caller's to see."""
        record = await Record.load(self.store, invocation_id)
        return view(self.store, record, self._acting(caller)) if record else None

    async def reload(self) -> None:
        """Read the files again and swap all of them in, or raise and keep the old set."""
        async with self._reloading:
            old, self.snapshot = self.snapshot, await asyncio.to_thread(self._load)
        self._retiring.spawn(self._retire(old))

    async def _retire(self, old: Snapshot) -> None:
        """Close the agents of an old snapshot once nothing can be using them."""
        try:
            await self._running.wait(None)
            await asyncio.sleep(2 * LATE_ANSWER_S)
        finally:
            await old.close(keeping=self.snapshot)

    async def __aenter__(self) -> Self:
        await self.upkeep.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def drain(self, grace_s: float) -> None:
        """Take no new work, let runs end, and interrupt those that outlast the grace."""
        self._closing = True
        await self._running.wait(grace_s)
        for run in self.live.runs.values():
            run.stop(Failure("run-interrupted", "the harness was shut down", acted=True))
        await self._running.close(grace_s=5)

    async def close(self, grace_s: float = 30) -> None:
        await self.upkeep.close()
        await self.drain(grace_s)
        await self._caller.close()
        await self._retiring.close()
        while self.closers:
            await self.closers.pop()()
        await self.snapshot.close()
        await self.store.close()

    def _acting(self, caller: Principal | None) -> Principal:
        caller = caller or self._principal
        if caller is None:
            raise HarnessError("the call acts for nobody", "pass a caller, or set DD_PRINCIPAL_ID")
        return self.snapshot.profile.with_roles(caller)

    async def _once(
        self, request: Request, caller: Principal, watch: Watcher | None, parent: Run | None
    ) -> Record:
        """Another run may take this one's key, turn or context first. Looking again then tells."""
        for _ in range(3):
            if earlier := await self._opener.repeated(request, caller, watch):
                return earlier
            try:
                return await self._attempt(request, caller, watch, parent, None)
            except Conflict as conflict:
                if conflict.what != "key":
                    break
        raise Refused("overloaded", "the run was overtaken by another; try again")

    async def _attempt(
        self,
        request: Request,
        caller: Principal,
        watch: Watcher | None,
        parent: Run | None,
        resume: Record | None,
    ) -> Record:
        if self._closing and parent is None:
            raise Refused("overloaded", "the harness is shutting down")
        snapshot = parent.snapshot if parent else self.snapshot
        async with self._opener.begin(
            snapshot, request, caller, watch=watch, parent=parent, resume=resume
        ) as run:
            return await self._steps(run)
