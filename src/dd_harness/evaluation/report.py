"""What an evaluation found."""

from typing import Literal

from pydantic import BaseModel, Field

from dd_harness.identity.principal import Principal
from dd_sdk.contract import ActingFor

Verdict = Literal["PASSED", "FAILED", "ERROR", "NOT_MEASURED"]
State = Literal["running", "finished", "interrupted"]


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
    scorers: str = Field(description="The hash of the code that scored it.")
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
