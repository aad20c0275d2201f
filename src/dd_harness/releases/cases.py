"""Evaluation cases, and the dataset files that hold them."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from dd_harness.base.config import Mistake, Section, explain
from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS
from dd_harness.domain.profile import Name, Sentence
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.structured import WHOLE, Found, json_records, yaml_records
from dd_sdk.contract import Status
from dd_sdk.documents import DocumentError, Json, check_contract
from dd_sdk.hashing import content_hash

MAX_CASES = 10_000
MAX_SCENARIOS = 100
MAX_FILE_BYTES = 2**24
SUFFIXES = (".yaml", ".yml", ".jsonl", ".ndjson", ".json")
ERRORS = frozenset(
    {"agent-unavailable", "agent-timeout", "agent-error", "run-cancelled", "run-interrupted"}
)
"""Problems that say nothing about an answer, so that no case may expect them."""

_HELD_NAME = re.compile(r"\w[\w.-]{0,127}")


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str | int | float) else given


def _exact(value: Json) -> Json:
    try:
        check_contract(value)
    except DocumentError as error:
        raise Mistake(str(error)) from None
    return value


class Expectation(Section):
    outcome: Status | None = None
    problem: Name | None = Field(None, description="The slug with which the run should fail.")
    payload: dict[str, Any] = Field(
        default_factory=dict, description="Exact values, by dotted path or JSON Pointer."
    )
    cited: Annotated[tuple[Name, ...] | None, BeforeValidator(_listed)] = Field(
        None, description="Every cited id, in any order."
    )

    _exact_payload = field_validator("payload")(_exact)

    @model_validator(mode="after")
    def _can_hold(self) -> Self:
        if self.problem is None:
            return self
        if self.problem in ERRORS:
            raise Mistake(f"{self.problem!r} is an error, and an error always fails", "problem")
        if self.problem not in PROBLEMS or PROBLEMS[self.problem].state is None:
            raise Mistake(f"no run ends with the problem {self.problem[:60]!r}", "problem")
        if self.outcome not in (None, "failed"):
            raise Mistake("only a failed run has a problem", "outcome")
        return self

    @property
    def is_empty(self) -> bool:
        return not (self.outcome or self.problem or self.payload or self.cited is not None)


class EvalCase(Section):
    id: Name
    scenario: Name = "default"
    agent: Name | None = Field(None, description="Unset: the dataset's.")
    input: dict[str, Any]
    expect: Expectation = Expectation()
    run: Name | None = Field(None, description="The run from which the case was made.")
    note: Sentence | None = None

    _exact_input = field_validator("input")(_exact)


class Dataset(Section):
    name: Name
    description: Sentence | None = None
    agent: Name | None = None
    blind: bool = Field(False, description="Whoever may propose a release sees scores only.")
    min_pass_rate: float = Field(1, gt=0, le=1, description="In each scenario.")
    min_pass_rates: dict[Name, Annotated[float, Field(gt=0, le=1)]] = Field(
        default_factory=dict, description="For the scenarios that differ."
    )
    max_regressions: int = Field(0, ge=0, description="Cases that only the baseline passes.")
    cases: tuple[EvalCase, ...]

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if not 0 < len(self.cases) <= MAX_CASES:
            raise Mistake(f"there are {len(self.cases)} cases; give 1 to {MAX_CASES}")
        scenarios = {case.scenario for case in self.cases}
        if unknown := sorted(self.min_pass_rates.keys() - scenarios):
            raise Mistake(f"min_pass_rates names {unknown[0]!r}, which is no case's scenario")
        if len(scenarios) > MAX_SCENARIOS:
            raise Mistake(f"there are more scenarios than the limit of {MAX_SCENARIOS}")
        seen = set()
        for position, case in enumerate(self.cases):
            if case.id in seen:
                raise Mistake(f"two cases have the id {case.id!r}; rename one", "cases", position)
            if not (case.agent or self.agent):
                cause = f"the case {case.id!r} names no agent; give it or the dataset one"
                raise Mistake(cause, "cases", position)
            seen.add(case.id)
        return self

    @property
    def document(self) -> Json:
        """What the dataset says, without its defaults, comments or layout."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @cached_property
    def digest(self) -> str:
        """A dataset is the same under another name."""
        return content_hash(self.document | {"name": None})


def load_dataset(path: Path) -> Dataset:
    """A YAML, JSONL or JSON file, or a `ConfigError` for its first mistake."""
    file = SavedFile(path, str(path))
    if path.suffix.lower() not in SUFFIXES:
        raise file.error(None, "is not named as a dataset", f"end it in {', '.join(SUFFIXES)}")
    file.whole_text(MAX_FILE_BYTES)
    found = list(_records(file, WHOLE))
    if len(found) == 1 and isinstance(found[0].record, list):
        found = list(_records(file, None))
    first: Any = found[0].record if found else None
    given: Json = {"name": path.stem, "cases": [one.record for one in found]}
    nested = len(found) == 1 and _has(first, "cases")
    if nested:
        given |= first
    elif isinstance(first, dict) and not (_has(first, "input") or _has(first, "id")):
        found = found[1:]
        given = given | first | {"cases": given["cases"][1:]}
    try:
        return Dataset.model_validate(given | {"name": given["name"] or path.stem})
    except ValidationError as error:
        place, cause = explain(error.errors()[0])
    if len(place) < 2 or not isinstance(place[1], int):
        raise file.error(None, cause)
    if nested:
        found = list(_records(file, "cases"))
    raise file.error(found[place[1]].line, re.sub(r"^cases\[\d+\]\.", "", cause))


def held_path(folder: Path | None, name: str) -> Path:
    """The file of a dataset that the deployment keeps, so that its user need not have it."""
    if folder and _HELD_NAME.fullmatch(name):
        for suffix in SUFFIXES:
            if (path := folder / f"{name}{suffix}").is_file():
                return path
    where = "evals_dir has none" if folder else "evals_dir is not set"
    raise Refused("not-found", f"there is no dataset named {name[:128]!r}: {where}")


def _has(record: Any, key: str) -> bool:
    return isinstance(record, dict) and key in record


def _records(file: SavedFile, key: str | None) -> Iterator[Found]:
    if file.path.suffix.lower() in (".yaml", ".yml"):
        return yaml_records(file, "id", key)
    return json_records(file, "id", key, lines=True)
