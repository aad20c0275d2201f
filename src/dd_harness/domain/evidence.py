"""What an answer may rest on, and how the harness knows of it."""

from dataclasses import dataclass
from typing import Any, Literal

from dd_harness.domain.card import Path
from dd_harness.domain.finding import Finding
from dd_sdk.documents import Json

Known = Literal["witnessed", "claimed", "named"]
"""It reached the agent through the harness; the agent says that it read it; or the answer only
names it, and the harness looked it up."""


@dataclass(slots=True)
class Evidence:
    kind: Literal["input", "record", "child", "tool"]
    source_id: str
    content: Any
    """The harness's own copy, or `None` where it has none."""
    known: Known | None
    """`None` for a record that is cited, but was never read."""
    content_hash: str | None = None
    """Of a record, as it was cited or read."""
    snapshot_ref: str | None = None
    status: Literal["verified", "missing", "mismatch", "unresolved"] | None = None
    """Of a record that was cited or read: how it compares with its pinned copy."""
    fault: Finding | None = None
    """Why the comparison failed."""
    path: Path = ()
    """Where the answer lists it."""
    tool: str | None = None
    """Of a tool's result: the tool's name."""

    @property
    def key(self) -> tuple[str, str | None]:
        return self.source_id, self.content_hash

    def source_check(self) -> Json:
        """As `checks.sources` in an envelope has it."""
        named = {"source_id": self.source_id, "snapshot_ref": self.snapshot_ref}
        return {**named, "status": self.status, "retrieval": self.known}
