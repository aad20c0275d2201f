"""Entries that share one sync, and the checks that let a draft join them."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from dd_harness.clock import stamp
from dd_harness.store import segments
from dd_harness.store.entries import Draft, Entry, Head, Mac, seal
from dd_harness.store.facts import check_indexable
from dd_harness.store.index import Index
from dd_harness.store.protocol import Conflict
from dd_harness.store.segments import Location


class Append(NamedTuple):
    """The arguments of `Store.append`."""

    draft: Draft
    expect: int | None = None
    reserve: Mapping[str, int] | None = None


class Batch:
    """Follows the index's head, and keeps what its entries claim until the index knows of them."""

    def __init__(self, chain: str, index: Index, mac: Mac | None = None) -> None:
        self._mac = mac
        self._chain = chain
        self._index = index
        self.head, last = index.head()
        full = last.end >= segments.SEGMENT_BYTES
        self.segment, self.offset = (self.head.seq + 1, 0) if full else (last.segment, last.end)
        self.data = bytearray()
        self.placed: list[tuple[Entry, Location]] = []
        self._standing: dict[str, tuple[int, bool]] = {}
        self._keys: set[str] = set()
        self._counts: Counter[str] = Counter()

    def add(
        self, draft: Draft, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> Entry:
        """Place a draft, or raise and leave the batch as it was."""
        check_indexable(draft.facts)
        keys, counts = draft.facts.get("keys", ()), draft.facts.get("counts", {})
        for key in keys:
            if key in self._keys or self._index.holder(key):
                raise Conflict("key", key)
        for name, limit in (reserve or {}).items():
            if self._index.counter(name) + self._counts[name] + counts.get(name, 0) > limit:
                raise Conflict("counter", name)
        if (run := draft.run) is None:
            return self._place(draft)
        version, erased = self._standing.get(run) or self._index.standing(run)
        if expect not in (None, version):
            raise Conflict("version", run)
        entry = self._place(draft, (version, erased))
        self._standing[run] = version + 1, erased
        return entry

    def _place(self, draft: Draft, standing: tuple[int, bool] = (0, False)) -> Entry:
        entry, line = sealed(draft, self._chain, self.head, standing, self._mac)
        self.placed.append((entry, Location(self.segment, self.offset + len(self.data), len(line))))
        self.data += line
        self.head = entry.head
        self._keys.update(draft.facts.get("keys", ()))
        self._counts.update(draft.facts.get("counts"))
        return entry


def sealed(
    draft: Draft, chain: str, after: Head, standing: tuple[int, bool], mac: Mac | None
) -> tuple[Entry, bytes]:
    """`standing` is the version of the draft's run so far, and whether that run is erased."""
    if draft.run is not None:
        version, erased = standing
        facts = {**draft.facts, "version": version + 1}
        draft = Draft(draft.kind, draft.run, facts, {} if erased else draft.body)
    return seal(draft, chain, after, stamp(), mac if "envelope" in draft.body else None)
