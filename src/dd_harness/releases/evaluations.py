"""Evaluations in the ledger: a start and an end, and between them progress and maybe a stop."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import cast

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.erasure import Erasure, Lives, deed, ending, erase, running_here
from dd_harness.ledger.feature_kinds import (
    EVALUATION,
    EVALUATION_END,
    EVALUATION_PROGRESS,
    EVALUATION_STOP,
    EvaluationEndFacts,
    EvaluationFacts,
    EvaluationStart,
    StoredReport,
    evaluation_key,
)
from dd_harness.ledger.store import Conflict, Query, Reader, Store
from dd_harness.ledger.view import owner_of, tenant_of
from dd_harness.releases.report import Report, side_by_side

CANCEL_S = 10
"""How long a cancellation waits for the report."""


async def record_start(
    store: Store, report: Report, caller: Principal, replica: str | None
) -> None:
    facts: EvaluationFacts = {
        "id": report.id,
        "tenant": tenant_of(store.keys, caller),
        "by": owner_of(store.keys, caller),
        "configuration": report.candidate.configuration,
        "dataset": report.dataset.hash,
        "scorers": report.scorers,
        "keys": [evaluation_key(report.id, "start")],
    }
    if replica:
        facts["replica"] = replica
    await store.append(EVALUATION.draft(facts, cast(StoredReport, report.model_dump(mode="json"))))


async def record_progress(store: Store, name: str, done: int) -> None:
    counter = evaluation_key(name, "done")
    if (more := done - await store.counter(counter)) > 0:
        await store.append(EVALUATION_PROGRESS.draft({"id": name, "counts": {counter: more}}, {}))


async def cancel(store: Store, caller: Principal, name: str, lives: Lives) -> Report:
    """Records a request to stop, and waits for whichever process runs it to store its report."""
    deadline = time.monotonic() + CANCEL_S
    if (report := await find(store, caller, name, lives)).state == "running":
        who, body = deed(store, caller)
        keys = [evaluation_key(name, "stop")]
        with suppress(Conflict):
            await store.append(
                EVALUATION_STOP.draft({"by": who["by"], "id": name, "keys": keys}, body)
            )
    while report.state == "running" and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
        report = await find(store, caller, name, lives)
    return report


async def record_end(store: Store, report: Report) -> Report:
    """Stores the report and returns it, or returns the one that another replica stored first."""
    facts = EvaluationEndFacts(
        id=report.id,
        ended=report.state,
        passed=report.passed,
        keys=[evaluation_key(report.id, "end")],
    )
    body = report.model_dump(mode="json", exclude_defaults=True) | {"v": report.v}
    try:
        await store.append(EVALUATION_END.draft(facts, cast(StoredReport, body)))
    except Conflict:
        earlier = await ending(store, report.id)
        assert earlier
        return _report(earlier)
    await _erase_late_copies(store, report)
    return report


async def _erase_late_copies(store: Store, report: Report) -> None:
    """A case's run may have been erased after the case was read, and before this began."""
    who = Principal(report.by.principal_id, report.by.name)
    for run in {case.run for case in report.cases or () if case.run}:
        if await store.count(Query(id=run, erased=True)):
            again = Erasure(run=run, reason="an evaluation sent an erased run's input again")
            await erase(store, None, again, who, every_tenant=True)


async def end_if_open(store: Store, name: str) -> None:
    start = await EVALUATION.holder(store, evaluation_key(name, "start"))
    if start and not await store.holder(evaluation_key(name, "end")):
        await record_end(store, _cut_off(_report(start)).model_copy(update={"ended": stamp()}))


async def is_over(store: Reader, name: str) -> bool:
    """Whether it has been stopped or ended, by whichever process."""
    return bool(
        await store.holder(evaluation_key(name, "stop"))
        or await store.holder(evaluation_key(name, "end"))
    )


async def find(store: Reader, viewer: Principal, name: str, lives: Lives = None) -> Report:
    """One evaluation of the viewer's tenant, as they may see it."""
    return (await whole(store, viewer, name, lives)).seen_by(viewer)


async def case_passed(store: Reader, viewer: Principal, name: str, case: str) -> bool | None:
    """`None` where the evaluation did not run a case of that id."""
    cases = (await whole(store, viewer, name)).cases or ()
    return next((one.candidate.verdict == "PASSED" for one in cases if one.id == case), None)


async def compare(
    store: Reader, viewer: Principal, before: str, after: str, lives: Lives = None
) -> Report:
    """Two evaluations of one dataset, the first as the baseline of the second."""
    both = await whole(store, viewer, before, lives), await whole(store, viewer, after, lives)
    return side_by_side(*both).seen_by(viewer)


async def reports(
    store: Reader,
    viewer: Principal,
    configuration: str | None = None,
    before: str | None = None,
    lives: Lives = None,
) -> AsyncGenerator[Report, None]:
    """The tenant's evaluations, newest first, without their cases."""
    tenant = tenant_of(store.keys, viewer)
    names = [
        start.facts["id"]
        async for _, start in EVALUATION.scan(store)
        if start.facts["tenant"] == tenant and configuration in (None, start.facts["configuration"])
    ]
    if before and before not in names:
        raise Refused("invalid-params", "cursor is not the `next` of a page")
    for name in reversed(names[: names.index(before)] if before else names):
        yield await whole(store, viewer, name, lives, cases=False)


async def whole(
    store: Reader, viewer: Principal, name: str, lives: Lives = None, cases: bool = True
) -> Report:
    """Also with the cases of a blind dataset, so it is not for showing."""
    running = name in running_here  # asked first: it may end while the entries are read
    start = await _start(store, viewer, name)
    end = await ending(store, name)
    if not (end or running) and lives and "replica" in start.facts:
        running = await lives(start.facts["replica"])
        end = await ending(store, name)  # a command ends it, and then leaves
    if end:
        return _report(end, cases)
    if running:
        return _report(start).model_copy(
            update={"done": await store.counter(evaluation_key(name, "done"))}
        )
    return _cut_off(_report(start))


async def _start(store: Reader, viewer: Principal, name: str) -> EvaluationStart:
    start = (
        await EVALUATION.holder(store, evaluation_key(name, "start")) if name.isascii() else None
    )
    if start is None or start.facts["tenant"] != tenant_of(store.keys, viewer):
        raise Refused("not-found", f"there is no evaluation with the id {name[:64]!r}")
    return start


def _cut_off(begun: Report) -> Report:
    reason = "interrupted: it was cut off before its report was recorded"
    return begun.model_copy(update={"state": "interrupted", "reasons": [reason]})


def _report(entry: Entry[object, StoredReport], cases: bool = True) -> Report:
    return Report.model_validate(entry.body if cases else {**(entry.body or {}), "cases": None})
