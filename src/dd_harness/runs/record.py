"""A run as the ledger holds it."""

from collections.abc import Sequence
from functools import cached_property

from dd_harness.store.entries import Entry
from dd_harness.store.protocol import Query, Reader
from dd_sdk.documents import Json

WORKING = "working"
WAITING = "waiting"
"""For a steward. Every other state of a run is that of its A2A task."""
ANSWERS = ("result", "referral", "pause")
"""The kinds of entry that hold an envelope."""


class Record:
    """A run's entries, unfiltered. Whatever leaves the harness goes through `view` instead."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = tuple(entries)
        self.id = str(entries[0].run)
        self.facts: Json = {}
        for entry in entries:
            self.facts |= entry.facts

    @classmethod
    async def load(cls, store: Reader, invocation_id: str) -> "Record | None":
        entries = await store.entries(invocation_id)
        return cls(entries) if entries else None

    @classmethod
    async def newest(cls, store: Reader, query: Query) -> "Record | None":
        rows = await store.runs(query, limit=1)
        return await cls.load(store, rows[0].id) if rows else None

    @property
    def version(self) -> int:
        return len(self.entries)

    @property
    def state(self) -> str:
        return str(self.facts["state"])

    @property
    def erased(self) -> bool:
        return self.entries[0].body is None

    @cached_property
    def opening(self) -> Json:
        """What the run's newest attempt began with. Empty once erased."""
        openings = (e.body["run"] for e in reversed(self.entries) if e.body and "run" in e.body)
        return next(openings, {})

    @cached_property
    def answer(self) -> Entry | None:
        """The entry with the envelope that now stands, final or interim."""
        if self.state == WORKING:
            return None
        return next(e for e in reversed(self.entries) if e.kind in ANSWERS)

    @property
    def ending(self) -> Json:
        return (self.answer.body or {}) if self.answer else {}

    def belongs_to(self, owner: str) -> bool:
        """An app, which could name any of its users, reads their runs without naming them."""
        return owner in (self.facts["owner"], self.facts.get("app"))

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]
