"""What an audit is given, and what it reports."""

from dataclasses import dataclass, field

from dd_harness.store.entries import Head
from dd_sdk.documents import Json

MAX_NOTES = 100


@dataclass(frozen=True)
class Kept:
    """A receipt or checkpoint, and what to call it in a finding."""

    name: str
    typ: str
    token: str


@dataclass(frozen=True)
class Fault:
    cause: str
    chain: str | None = None
    seq: int | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        entry = f"entry {self.seq} of chain {self.chain}" if self.seq else ""
        file = f"{self.file}:{self.line}" if self.line else self.file
        place = f"{entry} ({file})" if entry and file else entry or file
        return f"{place}: {self.cause}" if place else self.cause


@dataclass
class Report:
    ledger: str | None = None
    entries: int = 0
    runs: int = 0
    erased: int = 0
    """Entries whose bodies are gone."""
    chains: dict[str, Head] = field(default_factory=dict)
    keys: list[Json] = field(default_factory=list)
    findings: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What an auditor should know, though an honest ledger can show it."""

    @property
    def broken(self) -> set[str]:
        """The chains that a finding is about."""
        return {fault.chain for fault in self.findings if fault.chain}

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(text)
