"""Entries that share one sync, and the checks that let a draft join them."""

from collections import Counter
from collections.abc import Mapping

from dd_harness.clock import stamp
from dd_harness.store import segments
from dd_harness.store.entries import Draft, Entry, Mac, seal
from dd_harness.store.index import MERGED, Index
from dd_harness.store.protocol import Conflict
from dd_harness.store.segments import Location
from dd_sdk.documents import MAX_INTEGER, Json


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
        _check_indexable(draft.facts)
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
        facts = {**draft.facts, "version": version + 1}
        entry = self._place(Draft(draft.kind, run, facts, {} if erased else draft.body))
        self._standing[run] = version + 1, erased
        return entry

    def _place(self, draft: Draft) -> Entry:
        mac = self._mac if "envelope" in draft.body else None
        entry, line = seal(draft, self._chain, self.head, stamp(), mac)
        self.placed.append((entry, Location(self.segment, self.offset + len(self.data), len(line))))
        self.data += line
        self.head = entry.head
        self._keys.update(draft.facts.get("keys", ()))
        self._counts.update(draft.facts.get("counts"))
        return entry


def _check_indexable(facts: Json) -> None:
    """An entry is for ever, so one that the index cannot take would stop every later start."""
    for name, value in facts.items():
        if name in ("keys", "tags"):
            fits = isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
        elif name == "counts":
            fits = isinstance(value, dict) and all(
                type(amount) is int and abs(amount) <= MAX_INTEGER for amount in value.values()
            )
        else:
            fits = isinstance(value, str | None) or (name not in MERGED and name != "previous")
        if not fits:
            raise ValueError(f"the fact {name!r} has a value that the index cannot hold")
