"""A run as the ledger holds it."""

import hashlib
from collections.abc import Sequence

from dd_harness.domain.request import Kind
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.store import Query, Reader
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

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
        self.opening: Json = {}
        """What the run's newest attempt began with. Empty once erased."""
        answer = None
        for entry in entries:
            self.facts |= entry.facts
            if entry.body and "run" in entry.body:
                self.opening = entry.body["run"]
            if entry.kind in ANSWERS:
                answer = entry
        self.answer = None if self.facts.get("state") == WORKING else answer
        """The entry with the envelope that now stands, final or interim."""
        self.ending: Json = (self.answer.body or {}) if self.answer else {}
        self._envelope: tuple[bytes, str] | None = None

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

    @property
    def kind(self) -> Kind:
        """Once its entries are erased, a guard's run cannot be told from another child."""
        if "step" in self.facts:
            return "step"
        if "parent" in self.facts:
            return "guard" if "guard_s" in self.opening.get("request", ()) else "child"
        return "evaluation" if "evaluation" in self.facts else "call"

    @property
    def idempotent(self) -> bool:
        """Whether its agent, when the run began, could safely be asked twice."""
        return "idempotent" in self.opening

    @property
    def did_nothing(self) -> bool:
        """It failed, and neither its agent nor any other can have acted."""
        envelope = self.ending.get("envelope", {})
        failed_first = "problem" in envelope and "effect" not in envelope["problem"]
        return failed_first and not (envelope.get("children") or envelope.get("usage"))

    def canonical_envelope(self) -> tuple[bytes, str]:
        """The envelope's canonical form and its SHA-256, which a receipt and a crate both need."""
        if self._envelope is None:
            form = canonical(self.ending["envelope"])
            self._envelope = form, hashlib.sha256(form).hexdigest()
        return self._envelope

    @property
    def updated(self) -> str:
        """When the state last changed."""
        return next(entry.at for entry in reversed(self.entries) if "state" in entry.facts)

    def belongs_to(self, owner: str) -> bool:
        """An app, which could name any of its users, reads their runs without naming them."""
        return owner in (self.facts["owner"], self.facts.get("app"))

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]
