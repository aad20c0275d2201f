"""What is asked of projects and what they answer, by command and over REST alike."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from dd_harness.projects.fields import field_name
from dd_harness.projects.inventory import Item, Sha256
from dd_harness.projects.log import MAX_BLOBS
from dd_harness.runs.listing import Summary
from dd_sdk.contract import ActingFor

Title = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
Value = Annotated[str, StringConstraints(strip_whitespace=True, max_length=20_000)]


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NewProject(_Asked):
    title: Title


class NewFields(_Asked):
    fields: dict[str, Annotated[list[Value], Field(max_length=1000)]] = Field(
        min_length=1, max_length=100, description="A text will do for a list. Empty clears a field."
    )

    @field_validator("fields", mode="before")
    @classmethod
    def _as_lists(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields: dict[str, list[Any]] = {}
        for name, value in given.items():
            values = [] if value is None else value if isinstance(value, list) else [value]
            texts = (str(each) if type(each) is int else each for each in values)
            fields.setdefault(field_name(name), []).extend(texts)
        return fields


class NewPart(_Asked):
    files: list[Item] = Field(min_length=1)


class NewInventory(_Asked):
    name: str = Field(min_length=1, max_length=255, description="It replaces one of this name.")
    parts: list[Sha256] = Field([], max_length=MAX_BLOBS, description="Sent before, in order.")
    files: list[Item] = Field([], description="Further files; a small inventory needs no parts.")
    origin: Literal["folder", "list"] = Field("list", description="How the client says it made it.")
    replace: bool = Field(False, description="It replaces every earlier inventory.")


class RepositoryChoice(_Asked):
    re3data: str = Field(min_length=1, max_length=200, examples=["r3d100010468"])


class KeptHead(_Asked):
    head: Sha256 | None = Field(None, description="An event's hash, which the chain must hold.")


class StoredPart(BaseModel):
    sha256: str


class PartFiles(BaseModel):
    files: list[Item]


class ProjectRow(BaseModel):
    id: str
    title: str
    created: str
    owner: ActingFor


class ProjectPage(BaseModel):
    items: list[ProjectRow]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class ProjectEvent(BaseModel):
    seq: int
    hash: str
    at: str
    by: ActingFor
    kind: Literal["created", "described", "inventory-added", "repository-chosen"]
    blobs: list[str]
    data: dict[str, Any]


class ProjectHistory(BaseModel):
    verified: bool
    findings: list[str]
    events: list[ProjectEvent] = Field(description="Up to the first that is damaged.")
    runs_checked: int = Field(description="Runs whose record of the chain's head was compared.")


class ProjectGap(BaseModel):
    kind: Literal["step", "field", "document", "format", "size", "licence"]
    name: str
    level: Literal["required", "recommended"]
    cause: str
    note: str
    page: str | None = Field(description="Where the rule comes from.")


class ProjectState(ProjectRow):
    updated: str
    head: str = Field(description="The hash of the newest event.")
    fields: dict[str, list[str]]
    inventories: list[dict[str, Any]]
    repository: dict[str, Any] | None
    ready: bool = Field(description="Nothing that is required is missing.")
    missing: list[ProjectGap]
    runs: list[Summary] = Field(description="The newest that the caller may read, newest first.")
    run_count: int
