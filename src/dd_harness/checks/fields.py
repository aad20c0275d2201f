"""Declared fields: a payload's value that its schema says is a field of a cited record (F1)."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dd_harness.checks.case import Case
from dd_harness.checks.decision import Answer, check
from dd_harness.domain.card import Path
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.finding import Finding
from dd_sdk.contract import FROM_RECORD
from dd_sdk.hashing import canonical


@dataclass(frozen=True)
class Field:
    path: Path
    value: Any
    pointer: str
    """Into the record."""
    cited_at: Path
    """The place of the nearest enclosing `grounded_on`, or `()` if there is none."""


def declared_in(case: Case, answer: Answer) -> Iterator[Field]:
    payload = answer.payload
    if not (payload and case.spec and (schema := case.spec.emits.of(payload))):
        return
    for place, pointer in schema.annotated(payload, FROM_RECORD):
        value: Any = payload
        path: Path = ("payload",)
        cited_at: Path = ()
        for step in _steps(place):
            if isinstance(value, dict) and "grounded_on" in value:
                cited_at = (*path, "grounded_on")
            key = int(step) if isinstance(value, list) else step
            value, path = value[key], (*path, key)
        yield Field(path, value, str(pointer), cited_at)


@check(applies=lambda case: case.spec)
def fields_equal_their_records(case: Case, answer: Answer) -> Iterator[Finding]:
    """F1: each declared field is that field of a cited record, and one object's are of one."""
    if answer.account is None or answer.passed_before:
        return
    objects: dict[tuple[Path, Path], list[Field]] = defaultdict(list)
    for field in declared_in(case, answer):
        objects[field.cited_at, field.path[:-1]].append(field)
    cited = _cited(answer) if objects else {}
    for (cited_at, _), fields in objects.items():
        records = cited.get(cited_at) or _Records([])
        if records.were_compared:
            yield from records.differences(fields)


def without_false_verification(
    evidence: Sequence[Evidence], findings: Sequence[Finding]
) -> list[Evidence]:
    """A record whose field was misstated is a `mismatch`."""
    unlike = {
        name for f in findings if f.rule == "F1" and f.found for name in f.found["source_ids"]
    }
    return [
        replace(item, status="mismatch")
        if item.status == "verified" and item.source_id in unlike
        else item
        for item in evidence
    ]


def _cited(answer: Answer) -> dict[Path, "_Records"]:
    """The records of each `grounded_on`. Of a source that is not pinned, the agent's own copy."""
    assert answer.account
    own = {item.key: item.content for item in answer.account.evidence}
    held = {item.key: item for item in answer.evidence}
    lists: dict[Path, list[Evidence]] = defaultdict(list)
    for ref in answer.account.references:
        if item := held.get(ref.key) or held.get((ref.source_id, None)):
            unpinned = item.status == "unresolved"
            lists[ref.path[:-1]].append(
                replace(item, content=own.get(ref.key)) if unpinned else item
            )
    return {path: _Records(records) for path, records in lists.items()}


class _Records:
    """Those that one `grounded_on` cites, by the values of their fields."""

    def __init__(self, records: Sequence[Evidence]) -> None:
        self._records = records
        self._having: dict[str, dict[bytes, set[int]]] = {}
        self.were_compared = not any(one.fault and not one.fault.warning for one in records)
        """False if one breaks S1, S2 or S3, which says all that there is to say."""

    def differences(self, fields: Sequence[Field]) -> Iterator[Finding]:
        matches = [self._matching(field) for field in fields]
        if any(all(at in one for one in matches) for at in min(matches, key=len)):
            return
        most = Counter(at for one in matches for at in one).most_common(1)
        best = self._records[most[0][0]] if most else None
        times = Counter(field.pointer for field in fields)
        for field, matching in zip(fields, matches, strict=True):
            if best and most[0][0] in matching:
                continue
            # Two names, or fields from two sources, cannot be of one record.
            if matching and times[field.pointer] > 1:
                continue
            if best and any(_source(self._records[at]) != _source(best) for at in matching):
                continue
            yield _finding(field, [best] if best else self._records)

    def _matching(self, field: Field) -> set[int]:
        if field.pointer not in self._having:
            having = self._having[field.pointer] = defaultdict(set)
            for at, record in enumerate(self._records):
                having[canonical(_at(record.content, field.pointer))].add(at)
        return self._having[field.pointer].get(canonical(field.value), set())


def _source(record: Evidence) -> str:
    return record.snapshot_ref or record.source_id


def _finding(field: Field, records: Sequence[Evidence]) -> Finding:
    found = {"name": field.pointer, "value": field.value}
    found["source_ids"] = [record.source_id for record in records[:20]]
    if len(records) == 1 and records[0].status == "verified":
        found["pinned"] = _at(records[0].content, field.pointer)
    cause, remedy = "a declared field differs from its record", "copy the record's value unchanged"
    if not records:
        cause, remedy = "no record is cited for a declared field", "cite it in grounded_on"
    elif field.pointer[:1] not in ("", "/"):
        cause, remedy = f"{FROM_RECORD} is not a JSON Pointer", "begin it with /, as in /name"
    return Finding("F1", field.path, cause, remedy, found)


def _at(value: Any, pointer: str) -> Any:
    """What a JSON Pointer names. `None` if there is nothing."""
    if pointer[:1] not in ("", "/"):
        return None
    for step in _steps(pointer):
        if isinstance(value, list) and step.isdecimal() and len(step) < 10:
            value = value[int(step)] if int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]
