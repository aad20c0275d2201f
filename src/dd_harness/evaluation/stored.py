"""Evaluations in the ledger: one entry at the start, and one at the end."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from dd_harness.errors import Refused
from dd_harness.evaluation.report import Report
from dd_harness.evaluation.summing import side_by_side
from dd_harness.identity.principal import Principal
from dd_harness.runs.view import owner_of, tenant_of
from dd_harness.store.entries import Draft, Entry
from dd_harness.store.protocol import Reader, Store

_under_way: set[str] = set()
"""A ledger has one writer, so to that writer a start with no end that is not here was cut off."""


@contextmanager
def under_way(name: str) -> Iterator[None]:
    _under_way.add(name)
    try:
        yield
    finally:
        _under_way.discard(name)


async def record_start(store: Store, report: Report, caller: Principal) -> None:
    facts = {
        "id": report.id,
        "tenant": tenant_of(store.keys, caller),
        "by": owner_of(store.keys, caller),
        "configuration": report.candidate.configuration,
        "dataset": report.dataset.hash,
        "scorers": report.scorers,
        "keys": [_key(report.id, "start")],
    }
    await store.append(Draft("evaluation", None, facts, report.model_dump(mode="json")))


async def record_end(store: Store, report: Report) -> None:
    facts = {"id": report.id, "ended": report.state, "passed": report.passed}
    body = report.model_dump(mode="json", exclude_defaults=True) | {"v": report.v}
    await store.append(
        Draft("evaluation-end", None, facts | {"keys": [_key(report.id, "end")]}, body)
    )


async def find(store: Reader, viewer: Principal, name: str) -> Report:
    """One evaluation of the viewer's tenant, as they may see it."""
    return (await _whole(store, viewer, name)).seen_by(viewer)


async def case_passed(store: Reader, viewer: Principal, name: str, case: str) -> bool | None:
    """`None` where the evaluation did not run a case of that id."""
    cases = (await _whole(store, viewer, name)).cases or ()
    return next((one.candidate.verdict == "PASSED" for one in cases if one.id == case), None)


async def compare(store: Reader, viewer: Principal, before: str, after: str) -> Report:
    """Two evaluations of one dataset, the first as the baseline of the second."""
    both = await _whole(store, viewer, before), await _whole(store, viewer, after)
    return side_by_side(*both).seen_by(viewer)


async def reports(
    store: Reader, viewer: Principal, configuration: str | None = None, before: str | None = None
) -> AsyncGenerator[Report, None]:
    """The tenant's evaluations, newest first, without their cases."""
    tenant, position = tenant_of(store.keys, viewer), 0
    names: list[str] = []
    while batch := await store.scan("evaluation", after=position):
        position = batch[-1][0]
        mine = (entry.facts for _, entry in batch if entry.facts["tenant"] == tenant)
        names += [facts["id"] for facts in mine if configuration in (None, facts["configuration"])]
    if before and before not in names:
        raise Refused("invalid-params", "cursor is not the `next` of a page")
    for name in reversed(names[: names.index(before)] if before else names):
        yield await _whole(store, viewer, name, cases=False)


async def _whole(store: Reader, viewer: Principal, name: str, cases: bool = True) -> Report:
    running = name in _under_way  # asked first: it may end while the entries are read
    start = await store.holder(_key(name, "start")) if name.isascii() else None
    if start is None or start.facts["tenant"] != tenant_of(store.keys, viewer):
        raise Refused("not-found", f"there is no evaluation with the id {name[:64]!r}")
    if end := await store.holder(_key(name, "end")):
        return _report(end, cases)
    if running:
        return _report(start, cases)
    reason = "interrupted: the ledger holds its start and no end"
    return _report(start, cases).model_copy(update={"state": "interrupted", "reasons": [reason]})


def _report(entry: Entry, cases: bool) -> Report:
    return Report.model_validate((entry.body or {}) | ({} if cases else {"cases": None}))


def _key(name: str, part: str) -> str:
    return f"evaluation:{name}:{part}"
