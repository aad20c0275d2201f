"""Compares an envelope with what a case expects. Every comparison is exact."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from dd_harness.conductor.circuits import DENIALS
from dd_harness.releases.cases import ERRORS, Expectation
from dd_harness.releases.report import Admitted, Miss, Verdict
from dd_sdk.contract import Envelope
from dd_sdk.hashing import canonical

VERSION = "2"
"""A report's `scorers`. Raise it with any change that can alter the verdict of a case."""
MAX_SHOWN = 300

ABSENT = object()
_DENIALS = DENIALS | {"input-not-accepted"}
_STOPPED = ("failed", "referred")


def score(
    expect: Expectation, envelope: Envelope, admission: Admitted | None
) -> tuple[Verdict, list[Miss]]:
    if admission and admission.unperformed:
        return _of_allowed(expect, envelope)
    if envelope.problem and envelope.problem.slug in ERRORS:
        return "ERROR", [error(f"{envelope.problem.slug}: {envelope.problem.detail}")]
    if expect.is_empty:
        return "NOT_MEASURED", []
    misses = list(_misses(expect, envelope))
    return "FAILED" if misses else "PASSED", misses


def _of_allowed(expect: Expectation, envelope: Envelope) -> tuple[Verdict, list[Miss]]:
    """A call was allowed and not made, so only an expectation about admission can be tried."""
    stopped = expect.problem in _DENIALS if expect.problem else expect.outcome in _STOPPED
    if stopped:
        expected = str(expect.problem or expect.outcome)
        if expected != "failed" and not any(_misses(expect, envelope)):
            return "PASSED", []  # that call was a child's or a step's, and the stop came anyway
        return "FAILED", [Miss(field="admission", expected=expected, found="allowed")]
    of_the_answer = expect.payload or expect.cited is not None
    return "PASSED" if expect.outcome == "succeeded" and not of_the_answer else "NOT_MEASURED", []


def error(cause: str) -> Miss:
    return Miss(field="error", expected="an answer", found=cut(cause))


def cut(text: str) -> str:
    return text if len(text) <= MAX_SHOWN else text[: MAX_SHOWN - 1] + "…"


def _misses(expect: Expectation, envelope: Envelope) -> Iterator[Miss]:
    status, slug = envelope.outcome.status, envelope.problem.slug if envelope.problem else None
    wanted = expect.outcome or ("failed" if expect.problem else None)
    if status != wanted and (wanted or slug):
        found = f"{status} ({slug})" if slug else status
        yield Miss(field="outcome", expected=wanted or "no failure", found=found)
        return
    for path, value in expect.payload.items():
        yield from differing(f"payload {path}", value, at(envelope.payload, path))
    if expect.problem:
        yield from differing("problem", expect.problem, slug)
    if expect.cited is not None:
        cited = sorted(set(_cited(envelope.payload)))
        yield from differing("cited", sorted(set(expect.cited)), cited)


def differing(field: str, expected: Any, found: Any) -> Iterator[Miss]:
    """As JSON, so that 1 is 1.0 and is not true."""
    wanted, got = ("nothing" if v is ABSENT else canonical(v).decode() for v in (expected, found))
    if wanted != got:
        yield Miss(field=cut(field), expected=cut(wanted), found=cut(got))


def disagreement(one: Expectation, other: Expectation) -> str | None:
    """Where two expectations of one call cannot both hold, if anywhere."""
    ends = [e.outcome or ("failed" if e.problem else None) for e in (one, other)]
    if ends[0] != ends[1] and (None not in ends or "failed" in ends):
        return "outcome"
    for end, rest in zip(ends, (other, one), strict=True):
        if end in ("abstained", "referred") and (rest.payload or rest.cited):
            return "outcome"
    if one.problem and other.problem and one.problem != other.problem:
        return "problem"
    if one.cited is not None and other.cited is not None and {*one.cited} != {*other.cited}:
        return "set of citations"
    for first, second in ((one, other), (other, one)):
        for (outer, whole), (path, value) in product(first.payload.items(), second.payload.items()):
            above, steps = _steps(outer), _steps(path)
            within = _below(whole, steps[len(above) :])
            if steps[: len(above)] == above and any(differing(path, value, within)):
                return f"value at {cut(path)}"
    return None


def at(value: Any, path: str) -> Any:
    return _below(value, _steps(path))


def _steps(path: str) -> list[str]:
    if path.startswith("/"):
        return [step.replace("~1", "/").replace("~0", "~") for step in path[1:].split("/")]
    return path.split(".")


def _below(value: Any, steps: list[str]) -> Any:
    for step in steps:
        if isinstance(value, list):
            value = {str(position): item for position, item in enumerate(value)}
        if not isinstance(value, dict) or step not in value:
            return ABSENT
        value = value[step]
    return value


def _cited(value: Any) -> Iterator[str]:
    """The input and child runs have new ids in every run, so no case could name them."""
    if isinstance(value, dict):
        ids = (reference["source_id"] for reference in value.get("grounded_on") or ())
        yield from (one for one in ids if not one.startswith(("input:", "invocation:")))
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _cited(inner)
