"""What an evaluation found: the results of its cases, their scores, and whether it passed."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_sdk.contract import ActingFor

Verdict = Literal["PASSED", "FAILED", "ERROR", "NOT_MEASURED"]
State = Literal["running", "finished", "interrupted"]
NOTHING_MEASURED = "so nothing was measured"

_Z = statistics.NormalDist().inv_cdf(0.975)


class Miss(BaseModel):
    field: str
    expected: str
    found: str

    def __str__(self) -> str:
        return f"{self.field}: expected {self.expected}, found {self.found}"


class Spend(BaseModel):
    """The model calls that went through grants, those of child runs and guards included."""

    model_calls: int = 0
    unmetered_runs: int = Field(
        0, description="Runs whose agent was called, and called no model through the harness."
    )
    tokens: int | None = Field(None, description="Null: unknown.")
    cost: dict[str, str] | None = Field(None, description="By currency. Null: unknown.")


class Admitted(BaseModel):
    """The admission decision, of a case that ended there."""

    decision: Literal["allowed", "referred", "denied"]
    unperformed: str | None = Field(None, description="Why an allowed call was not made.")

    def __str__(self) -> str:
        why = f", and not performed: {self.unperformed}" if self.unperformed else ""
        return f"ended at admission: {self.decision}{why}"


class Result(BaseModel):
    """One case on one side."""

    verdict: Verdict
    misses: list[Miss] = []
    admission: Admitted | None = Field(None, description="Set if only admission was tried.")
    invocation_id: str | None = None
    latency_ms: float | None = None
    spend: Spend = Spend()

    @property
    def failed(self) -> bool:
        return self.verdict in ("FAILED", "ERROR")


class CaseResult(BaseModel):
    id: str
    scenario: str
    input: str | None = Field(None, description="As the ledger keeps it, cut short.")
    run: str | None = Field(None, description="The run from which the case was made.")
    candidate: Result
    baseline: Result | None = None

    @property
    def regressed(self) -> bool:
        return bool(self.baseline and self.baseline.verdict == "PASSED" and self.candidate.failed)

    @property
    def mended(self) -> bool:
        return bool(self.baseline and self.baseline.failed and self.candidate.verdict == "PASSED")


class Score(BaseModel):
    passed: int
    failed: int = Field(description="Errors included.")
    errors: int
    not_measured: int
    measured: int
    admission_only: int = Field(0, description="Cases that ended at the admission decision.")
    rate: float | None
    interval: tuple[float, float] | None = Field(description="Wilson's, at 95%.")
    median_ms: float | None
    p95_ms: float | None
    spend: Spend


class Row(BaseModel):
    """One scenario, or all of them."""

    candidate: Score
    baseline: Score | None
    regressions: int = Field(description="Cases that the baseline passed and the candidate failed.")
    mended: int


class Side(BaseModel):
    label: str
    configuration: str = Field(description="The hash of the configuration.")
    agent: str | None = Field(None, description="It answered in place of each case's own agent.")


class Frozen(BaseModel):
    """The dataset, without its cases."""

    name: str
    hash: str
    cases: int
    blind: bool
    held: bool = Field(description="The deployment keeps it; it did not come with the request.")
    min_pass_rate: float
    min_pass_rates: dict[str, float] = {}
    max_regressions: int

    def least(self, scenario: str) -> float:
        return self.min_pass_rates.get(scenario, self.min_pass_rate)


class Report(BaseModel):
    v: Literal[1] = 1
    id: str
    state: State
    passed: bool = False
    reasons: list[str] = Field([], description="Why it did not pass.")
    started: str
    ended: str | None = None
    done: int | None = Field(None, description="While it runs: the cases that have ended.")
    by: ActingFor
    dataset: Frozen
    scorers: str = Field(description="The version of the scoring rules.")
    candidate: Side
    baseline: Side | None = None
    total: Row | None = None
    scenarios: dict[str, Row] = {}
    cases: list[CaseResult] | None = Field(None, description="Null where they are not shown.")

    @property
    def measured(self) -> dict[str, int]:
        """The candidate's measured cases, by scenario."""
        return {name: row.candidate.measured for name, row in self.scenarios.items()}

    def seen_by(self, viewer: Principal) -> "Report":
        """A blind dataset's cases are for overseers who cannot propose a release."""
        sees = viewer.roles & {"auditor", "publisher"} and "steward" not in viewer.roles
        return self.model_copy(update={"cases": None}) if self.dataset.blind and not sees else self


def wilson(passed: int, measured: int) -> tuple[float, float]:
    """The 95% score interval of a proportion, which stays sound at 0 and at 100%."""
    rate, shrink = passed / measured, _Z**2 / measured
    centre = (rate + shrink / 2) / (1 + shrink)
    half = _Z * math.sqrt((rate * (1 - rate) + shrink / 4) / measured) / (1 + shrink)
    return round(abs(centre - half), 4), round(centre + half, 4)


def added(spends: Iterable[Spend]) -> Spend:
    """One unknown part makes a sum unknown."""
    every = list(spends)
    parts = [spend for spend in every if spend.model_calls]
    unmetered = sum(spend.unmetered_runs for spend in every)
    if not parts:
        return Spend(unmetered_runs=unmetered)
    money: dict[str, Decimal] = {}
    for currency, amount in (item for part in parts for item in (part.cost or {}).items()):
        money[currency] = money.get(currency, Decimal(0)) + Decimal(amount)
    counted = [part.tokens for part in parts if part.tokens is not None]
    cost = {currency: f"{amount.normalize():f}" for currency, amount in sorted(money.items())}
    return Spend(
        model_calls=sum(part.model_calls for part in parts),
        unmetered_runs=unmetered,
        tokens=sum(counted) if len(counted) == len(parts) else None,
        cost=cost if all(part.cost for part in parts) else None,
    )


def concluded(begun: Report, cases: Sequence[CaseResult], stopped: str | None) -> Report:
    """`stopped` says why the evaluation was interrupted, if it was."""
    by_scenario: dict[str, list[CaseResult]] = {}
    for case in cases:
        by_scenario.setdefault(case.scenario, []).append(case)
    compared = begun.baseline is not None
    total = _row(cases, compared)
    scenarios = {name: _row(some, compared) for name, some in by_scenario.items()}
    if stopped:
        reasons = [f"interrupted after {len(cases)} of {begun.dataset.cases} cases: {stopped}"]
    else:
        reasons = list(_shortfalls(begun, total, scenarios))
    found = {"total": total, "scenarios": scenarios, "cases": list(cases), "reasons": reasons}
    state = "interrupted" if stopped else "finished"
    return begun.model_copy(update={**found, "state": state, "passed": not reasons})


def side_by_side(before: Report, after: Report) -> Report:
    """`after`, with the candidate of `before` as its baseline. Both must hold their cases."""
    for report in (before, after):
        if report.state != "finished":
            raise Refused("invalid-params", f"the evaluation {report.id} is {report.state}")
    if before.dataset.hash != after.dataset.hash:
        raise Refused("invalid-params", "the two ran different datasets; run both on one")
    if before.scorers != after.scorers:
        raise Refused(
            "invalid-params", "the two were scored by different rules; run the older again"
        )
    pairs = zip(before.cases or (), after.cases or (), strict=True)
    cases = [new.model_copy(update={"baseline": old.candidate}) for old, new in pairs]
    label = f"{before.candidate.label}, in evaluation {before.id}"
    baseline = before.candidate.model_copy(update={"label": label})
    return concluded(after.model_copy(update={"baseline": baseline}), cases, None)


def _shortfalls(report: Report, total: Row, scenarios: dict[str, Row]) -> Iterator[str]:
    terms = report.dataset
    if not total.candidate.measured:
        tried = " that could be tried" if total.candidate.admission_only else ""
        yield f"no case has an expectation{tried}, {NOTHING_MEASURED}"
    for name, row in scenarios.items():
        score, least = row.candidate, terms.least(name)
        if score.rate is not None and score.rate < least:
            needed = f"{least * 100:g}% must"
            yield f"{name}: {score.passed} of {score.measured} passed, and {needed}"
    if total.regressions > terms.max_regressions:
        allowed = f"at most {terms.max_regressions} may" if terms.max_regressions else "none may"
        yield f"{total.regressions} of the baseline's passes now fail, and {allowed}"


def _row(cases: Sequence[CaseResult], compared: bool) -> Row:
    return Row(
        candidate=_score([case.candidate for case in cases]),
        baseline=_score([case.baseline for case in cases if case.baseline]) if compared else None,
        regressions=sum(case.regressed for case in cases),
        mended=sum(case.mended for case in cases),
    )


def _score(results: Sequence[Result]) -> Score:
    count = Counter(result.verdict for result in results)
    passed, failed = count["PASSED"], count["FAILED"] + count["ERROR"]
    measured = passed + failed
    times = sorted(result.latency_ms for result in results if result.latency_ms is not None)
    return Score(
        passed=passed,
        failed=failed,
        errors=count["ERROR"],
        not_measured=count["NOT_MEASURED"],
        measured=measured,
        admission_only=sum(result.admission is not None for result in results),
        rate=passed / measured if measured else None,
        interval=wilson(passed, measured) if measured else None,
        median_ms=round(statistics.median(times), 1) if times else None,
        p95_ms=times[math.ceil(0.95 * len(times)) - 1] if times else None,
        spend=added(result.spend for result in results),
    )
