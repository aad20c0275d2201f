"""What the pipeline does to the outside in a live run."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from dd_harness.checks.case import Case
from dd_harness.checks.claims import Pair
from dd_harness.conductor.calling import Caller
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.grants import Grant, Grants, Invoke
from dd_harness.conductor.guards import ask_guards
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Run
from dd_harness.conductor.turns import takes_turns
from dd_harness.domain.answer import Reply
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import GuardStage
from dd_harness.ledger.kinds import Judged
from dd_harness.upstream.entailment import Entailment
from dd_sdk.documents import Json


class LiveEffects:
    """For one attempt of one run. Close it when the decision is made."""

    def __init__(
        self,
        run: Run,
        invoke: Invoke,
        *,
        recorder: Recorder,
        exceptions: Exceptions,
        grants: Grants,
        caller: Caller,
        model: Entailment | None,
    ) -> None:
        self.held = run.held
        self.has_model = model is not None
        self._run = run
        self._invoke = invoke
        self._recorder = recorder
        self._exceptions = exceptions
        self._grants = grants
        self._caller = caller
        self._model = model
        self._grant: Grant | None = None

    def timing(self, step: str) -> AbstractContextManager[None]:
        return self._run.trace.step(step)

    async def spend_exceptions(self, names: Sequence[str]) -> Case | None:
        run, standing = self._run, self._run.case.standing
        lost = [name for name in names if not await self._exceptions.spend(name, run.id)]
        if not lost:
            return None
        left = {rule: name for rule, name in standing.exceptions.items() if name not in lost}
        run.case = replace(run.case, standing=replace(standing, exceptions=left))
        return run.case

    async def reserve(self) -> Failure | None:
        run = self._run
        if run.case.spec or run.agent.options.grant or run.agent.options.key_value:
            self._grant = self._grants.issue(run, self._invoke)
        return await self._recorder.intent(run, self._grant.digest if self._grant else None)

    async def ask_guards(self, stage: GuardStage, shown: Json) -> tuple[list[Json], Failure | None]:
        judgements = await ask_guards(self._run, self._invoke, stage, shown)
        return judgements, self._run.stopped.result() if self._run.stopped.done() else None

    async def call(self, holds_stream: Callable[[], bool]) -> Reply | Failure:
        run, grant = self._run, self._grant
        if run.stopped.done():
            return replace(run.stopped.result(), acted=False)
        if takes_turns(run.agent) and (busy := await self._grants.turns.take(run)):
            return busy
        with run.trace.step("call"):
            early = run.request.early and not holds_stream()
            output, failure = await self._caller.call(run, grant, early)
        await self.aclose()
        return await self._caller.reply_of(run, grant, output, failure)

    async def judge(self, pairs: Mapping[str, Pair]) -> tuple[Judged, Failure | None]:
        run, model = self._run, self._model
        assert model
        scoring = asyncio.ensure_future(model.score(pairs))
        try:
            with run.trace.step("claims model"):
                either: list[asyncio.Future[Any]] = [scoring, run.stopped]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            given = scoring.result() if scoring.done() else {}
        finally:
            scoring.cancel()
        scores = {key: given.get(key) for key in pairs}
        stopped = run.stopped.result() if run.stopped.done() else None
        return {"name": model.name, "digest": model.digest, "scores": scores}, stopped

    async def aclose(self) -> None:
        """End the grant, and the children that it made."""
        if grant := self._grant:
            self._grant = None
            await self._grants.revoke(grant)
        await self._run.end_children()
