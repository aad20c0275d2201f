"""A rule that did not hold."""

from collections.abc import Container
from dataclasses import dataclass

from dd_harness.domain.card import Path, pointer
from dd_sdk.documents import Json

_OUR_KEYS = frozenset(
    {"payload", "evidence", "spans", "grounded_on", "quote", "schema_class"}
    | {"artifacts", "messages", "metadata", "outcome", "statement", "message_text"}
)


@dataclass(frozen=True)
class Finding:
    """`cause` and `remedy` are the harness's words. Only `found` and `path` hold the agent's."""

    rule: str
    path: Path
    cause: str
    remedy: str
    found: Json | None = None
    warning: bool = False

    def in_full(self) -> Json:
        return self._at(pointer(self.path)) | ({"found": self.found} if self.found else {})

    def of_withheld(self, declared: Container[str]) -> Json:
        """For the caller of a withheld result: the place shows only keys that the card declares."""
        return self._at(public_place(self.path, declared))

    def _at(self, place: str) -> Json:
        said = {"rule": self.rule, "place": place, "cause": self.cause, "remedy": self.remedy}
        return {**said, "severity": "warning" if self.warning else "error"}


def public_place(path: Path, declared: Container[str]) -> str:
    public = {key for key in path if isinstance(key, str) and (key in _OUR_KEYS or key in declared)}
    return pointer(path, public)
