"""Takes a dataset's cases through the conductor."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from dd_harness.background import Background
from dd_harness.case import Failure
from dd_harness.clock import stamp, uuid7
from dd_harness.conductor import Conductor
from dd_harness.errors import Refused
from dd_harness.evaluation import scoring, stored
from dd_harness.evaluation.cases import ERRORS, Case, Dataset
from dd_harness.evaluation.report import Admitted, CaseResult, Frozen, Report, Result, Side, Spend
from dd_harness.evaluation.safeguards import safeguarded
from dd_harness.evaluation.summing import added, concluded
from dd_harness.identity.principal import Principal
from dd_harness.runs import listing
from dd_harness.runs.record import Record
from dd_harness.runs.request import Request
from dd_harness.runs.snapshot import Snapshot
from dd_harness.settings import Settings
from dd_harness.store.protocol import Query, Reader
from dd_sdk.contract import ActingFor
from dd_sdk.hashing import canonical

CONCURRENCY = 8
MAX_CONCURRENCY = 64
ATTEND_EVERY_S = 1.0
"""How often the ledger is told of progress, and asked whether to stop."""

Progress = Callable[[int, int], None]
"""Is told how many cases are done, and of how many."""

_FAREWELL_S = 0.5
"""For the cancellations to reach the agents."""
_NOT_THE_CASE = ("overloaded", "ledger-unavailable")


@dataclass(frozen=True)
class Subject:
    """What is measured. Whoever made the snapshot closes it."""

    snapshot: Snapshot
    configuration: str
    label: str
    agent: str | None = None
    """Answers every case in place of the case's own agent."""

    @property
    def side(self) -> Side:
        return Side(label=self.label, configuration=self.configuration, agent=self.agent)


@dataclass(frozen=True)
class Ticket:
    """Names an evaluation before it begins, and lets its job stop it."""

    id: str = field(default_factory=uuid7)
    cut_off: asyncio.Event = field(default_factory=asyncio.Event)


class _Interrupted(Exception):
    """The harness cannot go on, which is no fault of a case."""


async def evaluate(
    conductor: Conductor,
    dataset: Dataset,
    caller: Principal,
    candidate: Subject,
    baseline: Subject | None = None,
    *,
    evaluable: Sequence[str] = Settings.model_fields["evaluable_actions"].default,
    ticket: Ticket | None = None,
    held: bool = False,
    concurrency: int = CONCURRENCY,
    progress: Progress = lambda done, of: None,
) -> Report:
    """The report as the caller may see it, once it is on disk. Cancelling records the stop."""
    ticket = ticket or Ticket()
    terms = dataset.model_dump(exclude={"description", "agent", "cases"})
    begun = Report(
        id=ticket.id,
        state="running",
        started=stamp(),
        by=ActingFor(**caller.acting_for()),
        dataset=Frozen(hash=dataset.digest, cases=len(dataset.cases), held=held, **terms),
        scorers=scoring.SCORERS,
        candidate=candidate.side,
        baseline=baseline.side if baseline else None,
    )
    played = replace(caller, evaluation=begun.id)
    await conductor.follower.catch_up()

    def guarded(subject: Subject) -> Subject:
        held = safeguarded(subject.snapshot, lambda: conductor.snapshot, caller, evaluable)
        return replace(subject, snapshot=held)

    candidate, baseline = guarded(candidate), baseline and guarded(baseline)
    trial = _Trial(conductor, dataset, played, candidate, baseline, progress)
    if replicas := conductor.replicas:
        await replicas.present()
    with stored.under_way(begun.id):
        await stored.record_start(
            conductor.store, begun, caller, replicas.name if replicas else None
        )
        stopped: str | None = "it was stopped"
        try:
            stopped = await trial.run(concurrency, ticket)
        finally:
            report = concluded(begun, trial.results(), stopped)
            report.ended = stamp()
            try:
                report = await asyncio.shield(stored.record_end(conductor.store, report))
            finally:
                await trial.end_runs()
    return report.seen_by(caller)


class _Trial:
    def __init__(
        self,
        conductor: Conductor,
        dataset: Dataset,
        played: Principal,
        candidate: Subject,
        baseline: Subject | None,
        progress: Progress,
    ) -> None:
        self._conductor = conductor
        self._dataset = dataset
        self._played = played
        self._candidate = candidate
        self._baseline = baseline
        self._progress = progress
        self._done: dict[str, CaseResult] = {}
        self._calls = Background()

    def results(self) -> list[CaseResult]:
        return [self._done[case.id] for case in self._dataset.cases if case.id in self._done]

    async def run(self, concurrency: int, ticket: Ticket) -> str | None:
        """Why it could not finish, if it could not."""
        waiting, stopped = iter(self._dataset.cases), None
        self._progress(0, len(self._dataset.cases))
        try:
            async with asyncio.TaskGroup() as tasks:
                at_once = min(concurrency, MAX_CONCURRENCY, *self._agent_limits())
                attending = tasks.create_task(self._attend(ticket))
                await asyncio.wait([tasks.create_task(self._work(waiting)) for _ in range(at_once)])
                attending.cancel()
        except* (_Interrupted, Refused) as group:
            stopped = str(group.exceptions[0])
        return stopped

    async def end_runs(self) -> None:
        """A run outlives its caller, and must not outlive the snapshot that it uses."""
        if not self._calls:
            return
        while self._calls:
            for run in list(self._conductor.live.runs.values()):
                if run.case.principal.evaluation == self._played.evaluation:
                    run.stop(Failure("run-cancelled", "its evaluation was stopped", acted=True))
            await self._calls.wait(0.05)
        await asyncio.sleep(_FAREWELL_S)

    async def _attend(self, ticket: Ticket) -> None:
        store = self._conductor.store
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(ATTEND_EVERY_S):
                    await ticket.cut_off.wait()
                raise _Interrupted("the harness was shut down, or lost its database")
            with suppress(Refused):  # if the ledger stays away, the cases tell
                if await stored.is_over(store, ticket.id):
                    raise _Interrupted("it was cancelled")
                await stored.record_progress(store, ticket.id, len(self._done))

    def _agent_limits(self) -> Iterator[int]:
        """A case that queued for its agent would be timed with its wait, or be turned away."""
        for subject in filter(None, (self._candidate, self._baseline)):
            for name in {self._agent(case, subject) for case in self._dataset.cases}:
                if agent := subject.snapshot.agents.get(name):
                    yield agent.options.max_concurrency

    def _agent(self, case: Case, subject: Subject) -> str:
        return str(subject.agent or case.agent or self._dataset.agent)

    async def _work(self, waiting: Iterator[Case]) -> None:
        for case in waiting:
            result, kept = await self._try(case, self._candidate)
            before = (await self._try(case, self._baseline))[0] if self._baseline else None
            self._done[case.id] = CaseResult(
                id=case.id,
                scenario=case.scenario,
                input=None if case.run else kept,  # a report outlives the erasure of that run
                run=case.run,
                candidate=result,
                baseline=before,
            )
            self._progress(len(self._done), len(self._dataset.cases))

    async def _try(self, case: Case, subject: Subject) -> tuple[Result, str | None]:
        """The result, and the input as the privacy gate let the ledger keep it."""
        request, began = Request(self._agent(case, subject), case.input), time.perf_counter()
        call = self._conductor.invoke(request, self._played, snapshot=subject.snapshot)
        try:
            run = await asyncio.shield(self._calls.spawn(call))
        except Refused as refused:
            if refused.slug in _NOT_THE_CASE:
                raise _Interrupted(refused.detail) from None
            return Result(verdict="ERROR", misses=[scoring.error(refused.detail)]), None
        latency_ms = round((time.perf_counter() - began) * 1000, 1)
        if (problem := run.envelope.problem) and problem.slug == "run-interrupted":
            raise _Interrupted(problem.detail)
        records = await _with_those_below(self._conductor.store, run.id)
        admission = _admission(records)
        verdict, misses = scoring.score(case.expect, run.envelope, admission)
        result = Result(
            verdict=verdict,
            misses=misses,
            admission=admission,
            invocation_id=run.id,
            latency_ms=latency_ms,
            spend=added(map(_spend_of, records)),
        )
        return result, scoring.cut(canonical((run.request or {}).get("input")).decode())


async def _with_those_below(store: Reader, run: str) -> list[Record]:
    """A run, then its children, steps and guards at any depth."""
    records = [Record(await store.entries(run))]
    async for row in listing.rows(store, Query(parent=run)):
        records += await _with_those_below(store, row.id)
    return records


def _admission(records: Sequence[Record]) -> Admitted | None:
    """The decision at which a case ended, if it did. `records` begins with the case's own run."""
    for record in reversed(records):  # a workflow ends with its step's problem
        if record.facts.get("problem") == "not-performed":
            detail, agent = record.ending["envelope"]["problem"]["detail"], record.facts["agent"]
            below = "" if record is records[0] else f"it needs a call to {agent!r}, and "
            return Admitted(decision="allowed", unperformed=scoring.cut(below + detail))
    own = records[0]
    if own.of_kind("intent") or own.facts.get("problem") in ERRORS:
        return None
    return Admitted(decision="referred" if own.facts["status"] == "referred" else "denied")


def _spend_of(record: Record) -> Spend:
    """An envelope counts only its run's own model calls."""
    envelope = record.ending.get("envelope", {})
    if not (usage := envelope.get("usage")):
        called = any(span["name"] == "call" for span in record.ending.get("spans", ()))
        return Spend(unmetered_runs=int(called and "workflow" not in envelope))
    counts = usage["input_tokens"], usage["output_tokens"]
    prices = (
        Spend(model_calls=1, cost={cost["currency"]: cost["amount"]})
        for cost in usage["cost"] or ()
    )
    tokens = None if None in counts else sum(counts)
    return Spend(model_calls=usage["model_calls"], tokens=tokens, cost=added(prices).cost)
