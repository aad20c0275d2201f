"""Runs an evaluation: takes a dataset's cases through the conductor, as a job.

The job holds only its id. The cases are users' content, and the candidate is this process's
files, so another replica that is given the job cannot go on: it records the interruption.

Otherwise a mere proposal could perform an action, send personal data out, or read data that is
closed to its author.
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
from dd_harness.base.jobs import Background
from dd_harness.build import live_snapshot, load_snapshot
from dd_harness.checks.case import Case
from dd_harness.checks.policy import admit_request
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.failure import Failure
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import ACTIONS, MAX_GUARDS, MAX_REGIONS, Name, Policy, Profile
from dd_harness.domain.request import Request
from dd_harness.ledger import erasure, listing
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader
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
from dd_harness.settings import Settings
from dd_harness.sources.library import Sources
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical


def safeguarded(
    subject: Snapshot, live: Callable[[], Snapshot], caller: Principal, evaluable: Sequence[str]
) -> Snapshot:
    """The subject as it is measured. `live` is asked at each call, since a reload may come."""
    now = live()
    opened = _open_to(caller, now.sources)
    closed = {source.pin.sha256 for source in now.sources} - opened
    opened_early = closed & _open_to(caller, subject.sources)
    return replace(
        subject,
        profile=_cautious(subject.profile, now.profile),
        sources=Sources(s for s in subject.sources if s.pin.sha256 not in opened_early),
        restraint=lambda case: why_not_performed(case, live().profile, evaluable),
    )


def why_not_performed(case: Case, live: Profile, evaluable: Sequence[str]) -> str | None:
    """Why an evaluation must not make this call: a case's, a child's, a step's or a guard's."""
    name = case.agent_id
    if name not in case.profile.agents and case.kind != "guard":
        return None  # its own profile denies it
    guards = {guard.agent for terms in live.agents.values() for guard in terms.guards}
    as_now = replace(
        case,
        profile=live,
        principal=live.with_roles(case.principal),
        kind="child" if case.kind == "guard" and name not in guards else case.kind,
    )
    stop = admit_request(as_now).stop
    if isinstance(stop, Failure):
        return f"the profile in force denies it: {stop.detail}"
    if stop:
        return f"the profile in force refers it: {stop.reason}"
    for action in (as_now.terms.action_class, case.terms.action_class):
        if action not in evaluable and not (as_now.kind == "guard" and action == "guard"):
            return f"the action class of {name!r}, {action!r}, is not in evaluable_actions"
    return None


def _cautious(new: Profile, now: Profile) -> Profile:
    """`new`, with the privacy gate and the enforced input guards of `now` as well."""
    whole = new.model_dump(mode="json")
    whole["privacy"] |= {
        "stored": _stricter(new.privacy.stored, now.privacy.stored),
        "external": _stricter(new.privacy.external, now.privacy.external),
    }
    for name in new.agents.keys() & now.agents.keys():
        own = new.agents[name].guards
        enforced = {(g.agent, g.on) for g in own if g.mode == "enforce"}
        dropped = [
            guard
            for guard in now.agents[name].guards
            if (guard.on, guard.mode) == ("input", "enforce")
            and (guard.agent, guard.on) not in enforced
        ]
        whole["agents"][name]["guards"] = [g.model_dump() for g in (*dropped, *own)][:MAX_GUARDS]
    return Profile.model_validate(whole)


def _stricter(new: Policy, now: Policy) -> Json:
    actions = {
        kind: max(action, new.actions.get(kind, "allow"), key=ACTIONS.index)
        for kind, action in now.actions.items()
        if action != new.actions.get(kind)
    }
    added = [region for region in new.phone_regions if region not in now.phone_regions]
    regions = [*now.phone_regions, *added][:MAX_REGIONS]
    return new.model_dump() | actions | {"phone_regions": regions}


def _open_to(caller: Principal, sources: Sources) -> set[str]:
    pins = (source.pin for source in sources.of_tenant(caller.tenant))
    return {pin.sha256 for pin in pins if pin.scope is None or pin.scope in caller.scopes}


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
    await harness.snapshots.catch_up()

    def guarded(subject: Subject) -> Subject:
        held = safeguarded(subject.snapshot, lambda: harness.snapshot, caller, evaluable)
        return replace(subject, snapshot=held)

    candidate, baseline = guarded(candidate), baseline and guarded(baseline)
    trial = _Trial(harness, dataset, played, candidate, baseline, progress)
    if replicas := harness.replicas:
        await replicas.present()
    with erasure.under_way(begun.id):
        await evaluations.record_start(
            harness.store, begun, caller, replicas.name if replicas else None
        )
        stopped: str | None = "it was stopped"
        try:
            stopped = await trial.run(concurrency, ticket)
        finally:
            report = concluded(begun, trial.results(), stopped)
            report.ended = stamp()
            try:
                report = await asyncio.shield(evaluations.record_end(harness.store, report))
            finally:
                await trial.end_runs()
    return report.seen_by(caller)


class _Trial:
    def __init__(
        self,
        harness: Harness,
        dataset: Dataset,
        played: Principal,
        candidate: Subject,
        baseline: Subject | None,
        progress: Progress,
    ) -> None:
        self._harness = harness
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
            for run in list(self._harness.live.runs.values()):
                if run.case.principal.evaluation == self._played.evaluation:
                    run.stop(Failure("run-cancelled", "its evaluation was stopped", acted=True))
            await self._calls.wait(0.05)
        await asyncio.sleep(_FAREWELL_S)

    async def _attend(self, ticket: Ticket) -> None:
        store = self._harness.store
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(ATTEND_EVERY_S):
                    await ticket.cut_off.wait()
                raise _Interrupted("the harness was shut down, or lost its database")
            with suppress(Refused):  # if the ledger stays away, the cases tell
                if await evaluations.is_over(store, ticket.id):
                    raise _Interrupted("it was cancelled")
                await evaluations.record_progress(store, ticket.id, len(self._done))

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
        call = self._harness.conductor.invoke(request, self._played, snapshot=subject.snapshot)
        try:
            run = await asyncio.shield(self._calls.spawn(call))
        except Refused as refused:
            if refused.slug in _NOT_THE_CASE:
                raise _Interrupted(refused.detail) from None
            return Result(verdict="ERROR", misses=[scoring.error(refused.detail)]), None
        latency_ms = round((time.perf_counter() - began) * 1000, 1)
        if (problem := run.envelope.problem) and problem.slug == "run-interrupted":
            raise _Interrupted(problem.detail)
        records = await _with_those_below(self._harness.store, run.id)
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


T = TypeVar("T")

JOB = "evaluation"
MAX_WAIT_S = 30
"""For the job to begin."""

_here: dict[str, tuple[Ticket, asyncio.Event, asyncio.Task[Any]]] = {}


def define_job(harness: Harness) -> None:
    harness.jobs.define(JOB, partial(_see_through, harness))


async def as_job(harness: Harness, work: Callable[[Ticket], Awaitable[T]]) -> T:
    """What the work gives. Cancelling this cancels the work."""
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
    _here[ticket.id] = ticket, taken, task
    task.add_done_callback(lambda _: _here.pop(ticket.id))
    return await task


async def _see_through(harness: Harness, evaluation: str) -> None:
    if evaluation in _here:
        ticket, taken, task = _here[evaluation]
        taken.set()
        try:
            await asyncio.wait([task])
        finally:
            ticket.cut_off.set()
            await asyncio.wait([task])
    while True:
        with suppress(Refused):  # the ledger is away
            return await evaluations.end_if_open(harness.store, evaluation)
        await asyncio.sleep(ATTEND_EVERY_S)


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


async def carry_out(
    harness: Harness, settings: Settings, caller: Principal, order: Order, progress: Progress
) -> Report:
    """The candidate is the files as they now are, whether or not they have been reloaded."""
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
        dataset = await asyncio.to_thread(_held, settings, dataset)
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


def _held(settings: Settings, name: str) -> Dataset:
    path = held_path(settings.evals_dir, name)
    try:
        return load_dataset(path)
    except HarnessError as error:  # the cause quotes the file, which may be blind
        log.error("%s", error)
        detail = f"the dataset {name!r} has a mistake; the harness's log names it"
        raise Refused("invalid-params", detail) from None
