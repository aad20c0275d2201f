"""`sources.yaml`: which files are pinned, and by which hash."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from dd_harness.config import FilePath, Mistake, Section


def _sha256(given: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", given):
        raise ValueError("give the 64 hex digits that `sha256sum` prints for the file")
    return given.lower()


def _pattern(given: str) -> str:
    try:
        if re.compile(given).match(""):
            raise ValueError("it matches the empty string")
    except re.error as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return given


class Pin(Section):
    snapshot_refs: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] = Field(
        min_length=1
    )
    path: FilePath
    id_field: str = Field(min_length=1)
    sha256: Annotated[str, AfterValidator(_sha256)]
    id_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    origin: str | None = None
    licence: str | None = None
    date: str | None = None


class SourcesFile(Section):
    sources: tuple[Pin, ...] = ()

    @model_validator(mode="after")
    def _refs_differ(self) -> Self:
        seen: set[str] = set()
        for position, pin in enumerate(self.sources):
            for ref in pin.snapshot_refs:
                if ref in seen:
                    cause = f"{ref!r} is pinned twice; a snapshot ref names one file"
                    raise Mistake(cause, "sources", position, "snapshot_refs")
                seen.add(ref)
        return self
