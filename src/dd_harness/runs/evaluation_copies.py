"""What evaluations keep of runs: the runs that replayed them, and the values in their reports.

An entry cannot be erased in part. So a report is written again without the values, as a revision,
and the entry that held it before is erased.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dd_harness.store.entries import Draft, Entry
from dd_harness.store.protocol import Conflict, Reader, Store
from dd_sdk.documents import Json

Lives = Callable[[str], Awaitable[bool]] | None
"""Whether another replica, by its name, is still there. `None` where there are no replicas."""

_ERASED_MISS = dict.fromkeys(("field", "expected", "found"), "(erased)")

running_here: set[str] = set()
"""A start with no end was cut off, unless it is here or its replica lives."""


@contextmanager
def under_way(name: str) -> Iterator[None]:
    running_here.add(name)
    try:
        yield
    finally:
        running_here.discard(name)


def key(name: str, part: str) -> str:
    return f"evaluation:{name}:{part}"


async def ending(store: Reader, name: str) -> Entry | None:
    """The entry that holds an ended evaluation's report now."""
    entry = await store.holder(key(name, "end"))
    while entry and (revised := await store.holder(_next_key(entry))):
        entry = revised
    return entry


@dataclass
class Copies:
    """An index of every evaluation, without the reports' text."""

    starts: list[Entry] = field(default_factory=list)
    replays: dict[str, list[str]] = field(default_factory=dict)
    """For each run that became a case, the runs in which evaluations sent its input again."""
    reports: dict[str, set[str]] = field(default_factory=dict)
    """For each run, the evaluations whose reports have a case that it was, or that came of it."""
    running: list[Entry] = field(default_factory=list)
    cut_off: list[Entry] = field(default_factory=list)
    """These starts have runs that no report lists."""

    @classmethod
    async def of(cls, store: Reader, lives: Lives) -> "Copies":
        copies = cls()
        async for start in _starts(store):
            name, replica = start.facts["id"], start.facts.get("replica")
            running = name in running_here or bool(lives and replica and await lives(replica))
            end = await ending(store, name)
            copies.starts.append(start)
            if running and not end:
                copies.running.append(start)
            elif not end or end.facts["ended"] != "finished":
                copies.cut_off.append(start)
            for case in _cases(end) if end else ():
                if case.get("run"):
                    copies.replays.setdefault(case["run"], []).extend(_tries(case))
                for run in _runs(case):
                    copies.reports.setdefault(run, set()).add(name)
        return copies


async def revise(store: Store, name: str, runs: Collection[str]) -> list[str]:
    """Write a report again without those runs' values. Gives the keys of the entries to erase."""
    while True:
        last = await ending(store, name)
        assert last
        cases = [_bare(c) if any(r in runs for r in _runs(c)) else c for c in _cases(last)]
        number = last.facts.get("revision", 0)
        if cases == _cases(last):  # a crash may have come between a revision and its erasure
            return [_key_of(name, earlier) for earlier in range(number)]
        facts = last.facts | {"revision": number + 1, "keys": [_next_key(last)]}
        body = (last.body or {}) | {"cases": cases}
        with suppress(Conflict):
            await store.append(Draft("evaluation-revision", None, facts, body))


async def _starts(store: Reader) -> AsyncIterator[Entry]:
    position = 0
    while batch := await store.scan("evaluation", after=position):
        position = batch[-1][0]
        for _, start in batch:
            yield start


def _key_of(name: str, revision: int) -> str:
    """None begins another, as an erasure takes keys by their prefixes."""
    return key(name, f"revision:{revision}:" if revision else "end")


def _next_key(report: Entry) -> str:
    return _key_of(report.facts["id"], report.facts.get("revision", 0) + 1)


def _cases(report: Entry) -> list[Json]:
    return (report.body or {}).get("cases") or []


def _sides(case: Json) -> dict[str, Json]:
    return {side: case[side] for side in ("candidate", "baseline") if case.get(side)}


def _tries(case: Json) -> list[str]:
    return [side["invocation_id"] for side in _sides(case).values() if side.get("invocation_id")]


def _runs(case: Json) -> list[str]:
    return _tries(case) + ([case["run"]] if case.get("run") else [])


def _bare(case: Json) -> Json:
    """The verdicts and figures stay, so the scores and the release gate's answer do too."""
    missed = {name: side for name, side in _sides(case).items() if side.get("misses")}
    sides = {name: side | {"misses": [_ERASED_MISS]} for name, side in missed.items()}
    return {name: value for name, value in case.items() if name != "input"} | sides
