"""Runs an evaluation: takes a dataset's cases through the conductor, as a job.

The job holds only its id. The cases are users' content, and the candidate is this process's
files, so another replica that is given the job cannot go on: it records the interruption.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from dd_harness.base.clock import stamp, uuid7
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.jobs import Background, Jobs
from dd_harness.base.room import aside, weigh
from dd_harness.build import live_snapshot, load_snapshot
from dd_harness.conductor.conductor import Conductor
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.run import Live
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.failure import Failure
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Name, Profile
from dd_harness.domain.request import Request
from dd_harness.ledger import erasure, listing
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader, Store
from dd_harness.releases import evaluations, scoring
from dd_harness.releases.cases import ERRORS, Dataset, EvalCase, held_path, load_dataset
from dd_harness.releases.report import (
    Admitted,
    CaseResult,
    Frozen,
    Report,
    Result,
    Side,
    Spend,
    added,
    concluded,
)
from dd_harness.releases.safeguards import as_if_approved, safeguarded
from dd_harness.settings import Settings
from dd_harness.workflows.agent import Workflow
from dd_sdk.contract import ActingFor
from dd_sdk.hashing import canonical

CONCURRENCY = 8
MAX_CONCURRENCY = 64
POLL_EVERY_S = 1.0
"""How often progress is recorded, and the ledger is checked for a cancellation."""

JOB = "evaluation"
MAX_WAIT_S = 30
"""How long an evaluation waits for its job to begin."""

_CANCEL_GRACE_S = 0.5
"""The time that cancellations get to reach the agents."""
_HARNESS_PROBLEMS = ("overloaded", "ledger-unavailable")
"""These interrupt the evaluation, and do not count against a case."""

T = TypeVar("T")
Progress = Callable[[int, int], None]
"""Called with the number of cases that are done, and the total."""

log = logging.getLogger(__name__)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: Annotated[
        Annotated[Name, Tag("name")] | Annotated[Dataset, Tag("given")],
        Discriminator(lambda given: "name" if isinstance(given, str) else "given"),
    ] = Field(description="A dataset, or the name of one in `evals_dir`.")
    baseline_agent: Name | None = Field(
        None, description="Answers every case as the baseline. Unset: the published release."
    )
    concurrency: int = Field(CONCURRENCY, strict=True, ge=1, le=MAX_CONCURRENCY)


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


_local_jobs: dict[str, tuple[Ticket, asyncio.Event, asyncio.Task[Any]]] = {}
"""By id, this process's evaluations: the ticket, whether the job has begun, and the work."""


class _Interrupted(Exception):
    """The harness cannot go on, which is no fault of a case."""


async def evaluate(
    harness: Harness,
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
    """Runs the cases, and returns the stored report as the caller may see it.

    If it is cancelled, the report is stored as interrupted.
    """
    ticket = ticket or Ticket()
    terms = dataset.model_dump(exclude={"description", "agent", "cases"})
    digest = await aside(weigh([case.input for case in dataset.cases]), lambda: dataset.digest)
    begun = Report(
        id=ticket.id,
        state="running",
        started=stamp(),
        by=ActingFor(**caller.acting_for()),
        dataset=Frozen(hash=digest, cases=len(dataset.cases), held=held, **terms),
        scorers=scoring.VERSION,
        candidate=candidate.side,
        baseline=baseline.side if baseline else None,
    )
    played = replace(caller, evaluation=begun.id)
    await harness.snapshots.catch_up()

    def guarded(subject: Subject) -> Subject:
        safe = safeguarded(subject.snapshot, lambda: harness.snapshot, caller, evaluable)
        return replace(subject, snapshot=safe)

    candidate, baseline = guarded(candidate), baseline and guarded(baseline)
    parts = harness.conductor, harness.live, harness.store
    runner = _CaseRunner(*parts, dataset, played, candidate, baseline, progress)
    if replicas := harness.replicas:
        await replicas.present()
    with erasure.under_way(begun.id):
        await evaluations.record_start(
            harness.store, begun, caller, replicas.name if replicas else None
        )
        stopped: str | None = "it was stopped"
        try:
            stopped = await runner.run(concurrency, ticket)
        finally:
            report = concluded(begun, runner.results(), stopped)
            report.ended = stamp()
            try:
                report = await asyncio.shield(evaluations.record_end(harness.store, report))
            finally:
                await runner.end_runs()
    return report.seen_by(caller)


class _CaseRunner:
    def __init__(
        self,
        conductor: Conductor,
        live: Live,
        store: Store,
        dataset: Dataset,
        played: Principal,
        candidate: Subject,
        baseline: Subject | None,
        progress: Progress,
    ) -> None:
        self._conductor = conductor
        self._live = live
        self._store = store
        self._dataset = dataset
        self._played = played
        self._candidate = candidate
        self._baseline = baseline
        self._progress = progress
        self._done: dict[str, CaseResult] = {}
        self._calls = Background()
        self._unreviewed: dict[tuple[int, str], Snapshot] = {}

    def results(self) -> list[CaseResult]:
        return [self._done[case.id] for case in self._dataset.cases if case.id in self._done]

    async def run(self, concurrency: int, ticket: Ticket) -> str | None:
        """Runs every case. Returns the cause if it was interrupted."""
        waiting, stopped = iter(self._dataset.cases), None
        self._progress(0, len(self._dataset.cases))
        try:
            async with asyncio.TaskGroup() as tasks:
                at_once = min(concurrency, MAX_CONCURRENCY, *self._agent_limits())
                polling = tasks.create_task(self._poll(ticket))
                await asyncio.wait([tasks.create_task(self._work(waiting)) for _ in range(at_once)])
                polling.cancel()
        except* (_Interrupted, Refused) as group:
            stopped = str(group.exceptions[0])
        return stopped

    async def end_runs(self) -> None:
        """A run outlives its caller, and must not outlive the snapshot that it uses."""
        if not self._calls:
            return
        while self._calls:
            for run in list(self._live.runs.values()):
                if run.case.principal.evaluation == self._played.evaluation:
                    run.stop(Failure("run-cancelled", "its evaluation was stopped", acted=True))
            await self._calls.wait(0.05)
        await asyncio.sleep(_CANCEL_GRACE_S)

    async def _poll(self, ticket: Ticket) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_EVERY_S):
                    await ticket.cut_off.wait()
                raise _Interrupted("the harness was shut down, or lost its database")
            with suppress(Refused):  # a lasting outage interrupts the cases
                if await evaluations.is_over(self._store, ticket.id):
                    raise _Interrupted("it was cancelled")
                await evaluations.record_progress(self._store, ticket.id, len(self._done))

    def _agent_limits(self) -> Iterator[int]:
        """A case that queued for its agent would be timed with its wait, or be turned away."""
        for subject in filter(None, (self._candidate, self._baseline)):
            for name in {self._agent(case, subject) for case in self._dataset.cases}:
                if agent := subject.snapshot.agents.get(name):
                    yield agent.options.max_concurrency

    def _agent(self, case: EvalCase, subject: Subject) -> str:
        return str(subject.agent or case.agent or self._dataset.agent)

    async def _work(self, waiting: Iterator[EvalCase]) -> None:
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

    async def _try(self, case: EvalCase, subject: Subject) -> tuple[Result, str | None]:
        """The result, and the input as the privacy gate let the ledger keep it."""
        request, began = Request(self._agent(case, subject), case.input), time.perf_counter()
        snapshot = subject.snapshot
        if case.expect.outcome != "referred":
            if (key := (id(subject), request.agent_id)) not in self._unreviewed:
                self._unreviewed[key] = _without_review(snapshot, request.agent_id)
            snapshot = self._unreviewed[key]
        call = self._conductor.invoke(request, self._played, snapshot=snapshot)
        try:
            run = await self._calls.to_its_end(call)
        except Refused as refused:
            if refused.slug in _HARNESS_PROBLEMS:
                raise _Interrupted(refused.detail) from None
            return Result(verdict="ERROR", misses=[scoring.error(refused.detail)]), None
        latency_ms = round((time.perf_counter() - began) * 1000, 1)
        if (problem := run.envelope.problem) and problem.slug == "run-interrupted":
            raise _Interrupted(problem.detail)
        records = await _with_descendants(self._store, run.id)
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
        asked = (run.request or {}).get("input")
        return result, scoring.cut((await aside(weigh(asked), canonical, asked)).decode())


def _without_review(snapshot: Snapshot, agent: str) -> Snapshot:
    """Where a steward approves every call or reviews every result, the answer is what is scored.

    A workflow's steps wait for a steward too. A delegated call cannot, so its review stays.
    """
    restraint = snapshot.restraint
    assert restraint, "a subject is safeguarded first"
    snapshot = replace(snapshot, restraint=lambda case: as_if_approved(restraint(case)))
    has_steps = isinstance(snapshot.agents.get(agent), Workflow)
    document = snapshot.profile.model_dump(mode="json", exclude_defaults=True)
    for name, terms in document.get("agents", {}).items():
        if name == agent or has_steps:
            terms.pop("review_results", None)
    if document == snapshot.profile.document:
        return snapshot
    return replace(snapshot, profile=Profile.model_validate(document))


async def _with_descendants(store: Reader, run: str) -> list[Record]:
    """A run, then its children, steps and guards at any depth."""
    records = [Record(await store.entries(run))]
    async for row in listing.rows(store, Query(parent=run)):
        records += await _with_descendants(store, row.id)
    return records


def _admission(records: Sequence[Record]) -> Admitted | None:
    """The decision at which a case ended, if it did. `records` begins with the case's own run."""
    for record in reversed(records):  # a workflow ends with its step's problem
        if record.problem == "not-performed":
            detail, agent = record.envelope["problem"]["detail"], record.agent_id
            below = "" if record is records[0] else f"it needs a call to {agent!r}, and "
            return Admitted(decision="allowed", unperformed=scoring.cut(below + detail))
    own = records[0]
    if own.called or own.problem in ERRORS:
        return None
    return Admitted(decision="referred" if own.status == "referred" else "denied")


def _spend_of(record: Record) -> Spend:
    """An envelope counts only its run's own model calls."""
    envelope = record.envelope
    if not (usage := envelope.get("usage")):
        called = any(span["name"] == "call" for span in record.spans)
        return Spend(unmetered_runs=int(called and "workflow" not in envelope))
    counts = usage["input_tokens"], usage["output_tokens"]
    prices = (
        Spend(model_calls=1, cost={cost["currency"]: cost["amount"]})
        for cost in usage["cost"] or ()
    )
    tokens = None if None in counts else sum(counts)
    return Spend(model_calls=usage["model_calls"], tokens=tokens, cost=added(prices).cost)


def define_job(jobs: Jobs, store: Store) -> None:
    jobs.define(JOB, partial(_run_job, store))


async def as_job(harness: Harness, work: Callable[[Ticket], Awaitable[T]]) -> T:
    """Runs the work under a job, and returns its result. Cancelling this cancels the work."""
    ticket, taken = Ticket(), asyncio.Event()
    if harness.lifetime.closing:
        raise Refused("overloaded", "the harness is shutting down")
    if not harness.lifetime.started:  # a command, which does no jobs
        return await work(ticket)

    async def once_taken() -> T:
        await harness.jobs.defer_here(JOB, ticket.id, evaluation=ticket.id)
        try:
            await asyncio.wait_for(taken.wait(), MAX_WAIT_S)
        except TimeoutError:
            raise Refused("overloaded", "the evaluation's job did not begin; try again") from None
        return await work(ticket)

    task = asyncio.create_task(once_taken())
    _local_jobs[ticket.id] = ticket, taken, task
    task.add_done_callback(lambda _: _local_jobs.pop(ticket.id))
    return await task


async def _run_job(store: Store, evaluation: str) -> None:
    """Waits for an evaluation of this process. Records any that has no end as interrupted."""
    if evaluation in _local_jobs:
        ticket, taken, task = _local_jobs[evaluation]
        taken.set()
        try:
            await asyncio.wait([task])
        finally:
            ticket.cut_off.set()
            await asyncio.wait([task])
    while True:
        with suppress(Refused):  # the ledger is unavailable
            return await evaluations.end_if_open(store, evaluation)
        await asyncio.sleep(POLL_EVERY_S)


async def carry_out(
    harness: Harness, settings: Settings, caller: Principal, order: Order, progress: Progress
) -> Report:
    """Evaluates the files as they now are, whether or not they have been reloaded."""
    return await as_job(harness, partial(_measure, harness, settings, caller, order, progress))


async def _measure(
    harness: Harness,
    settings: Settings,
    caller: Principal,
    order: Order,
    progress: Progress,
    ticket: Ticket,
) -> Report:
    dataset = order.dataset
    if isinstance(dataset, str):
        dataset = await asyncio.to_thread(_load_held, settings, dataset)
    async with AsyncExitStack() as stack:
        # Snapshots of its own, since a reload closes the conductor's while this still runs.
        loaded = []
        compared = harness.snapshot.release and not order.baseline_agent
        for load in (load_snapshot, live_snapshot) if compared else (load_snapshot,):
            try:
                loaded.append(await asyncio.to_thread(load, settings, harness.snapshot.own))
            except HarnessError as error:
                raise Refused("invalid-params", str(error)) from None
            stack.push_async_callback(loaded[-1].close, harness.snapshot)
        candidate = Subject(loaded[0], await loaded[0].digest(), "the files")
        baseline = None
        if name := order.baseline_agent:
            if name not in loaded[0].agents or name not in loaded[0].profile.agents:
                raise Refused("invalid-params", f"the profile permits no agent named {name!r}")
            baseline = Subject(loaded[0], candidate.configuration, f"the agent {name}", name)
        elif compared:
            baseline = Subject(loaded[1], await loaded[1].digest(), f"release {loaded[1].release}")
        return await evaluate(
            harness,
            dataset,
            caller,
            candidate,
            baseline,
            evaluable=settings.evaluable_actions,
            ticket=ticket,
            held=isinstance(order.dataset, str),
            concurrency=order.concurrency,
            progress=progress,
        )


def _load_held(settings: Settings, name: str) -> Dataset:
    path = held_path(settings.evals_dir, name)
    try:
        return load_dataset(path)
    except HarnessError as error:  # the cause quotes the file, which may be blind
        log.error("%s", error)
        detail = f"the dataset {name!r} has a mistake; the harness's log names it"
        raise Refused("invalid-params", detail) from None
