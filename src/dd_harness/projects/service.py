"""All the projects of a deployment: what can be asked of them, and by whom.

The methods that are not coroutines block; a server calls them `in_thread`.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import orjson
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

from dd_harness.base.clock import uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.room import Page
from dd_harness.domain.principal import Principal
from dd_harness.ledger import listing
from dd_harness.ledger.feature_kinds import (
    INVENTORY_ADDED,
    PROJECT_CREATED,
    PROJECT_DESCRIBED,
    REPOSITORY_CHOSEN,
    CreatedBody,
    DescribedBody,
    InventoryBody,
    InventoryTotals,
    Repository,
    RepositoryBody,
    body_of,
)
from dd_harness.ledger.listing import Summary
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import OVERSEERS, in_project, visible_to
from dd_harness.projects import inventory
from dd_harness.projects.inventory import Item, Sha256
from dd_harness.projects.log import (
    MAX_BLOBS,
    MAX_EVENTS,
    Broken,
    Chain,
    Log,
    State,
    described,
    items_in,
)
from dd_harness.projects.requirements import field_name, requirements_for
from dd_harness.projects.storage import HASH, ID, Shelf
from dd_harness.sources.library import Sources
from dd_harness.sources.table import Source
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json

MAX_OFFERED = 5
"""Near matches that an error suggests."""
MAX_INVENTORIES = 16
MAX_FIELD_BYTES = 2**17
MAX_RUNS = 200

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(6, "projects")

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
    cursor: str | None = Field(
        None, pattern=r"^[0-9]{1,9}$", description="The `next` of the page before."
    )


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
    next: str | None = Field(description="The `cursor` of further events; null after the last.")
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


class NoProject(Refused):
    def __init__(self, project: str, damage: str | None = None) -> None:
        super().__init__("not-found", f"there is no project with the id {project[:64]!r}")
        self.damage = damage
        """Why its owner cannot be told. It is only for someone who could read it anyway."""


class Projects:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def create(self, caller: Principal, asked: NewProject) -> Json:
        log = Log(self._shelf, uuid7())
        body = CreatedBody(
            by=caller.acting_for(), title=asked.title, tenant=caller.tenant, owner=list(caller.key)
        )
        return State(log, [log.append(PROJECT_CREATED, body)]).row()

    def page(self, caller: Principal, paging: listing.Paging) -> Json:
        """Newest first, as ids begin with their time."""
        if paging.cursor and not ID.fullmatch(paging.cursor):
            raise Refused("invalid-params", "cursor is not the `next` of a page")
        rows, filling = list[Json](), Page(paging.limit)
        for name, first in self._shelf.firsts(paging.cursor):
            log = Log(self._shelf, name)
            try:
                _admit(caller, name, log.chain_of([first]))
            except NoProject:
                continue
            if not filling.has_room_for(row := State(log, log.read().events).row()):
                return {"items": rows, "next": rows[-1]["id"]}
            rows.append(row)
        return {"items": rows, "next": None}

    def describe(self, caller: Principal, project: str, asked: NewFields, sources: Sources) -> Json:
        state = _state(self._open(caller, project, write=True))
        fields = {name: list(filter(None, values)) for name, values in asked.fields.items()}
        if "licence" in fields:
            fields["licence"] = [licence(sources, caller, id) for id in fields["licence"]]
        if len(orjson.dumps(state.fields | fields)) > MAX_FIELD_BYTES:
            raise Refused("too-large", f"the fields are over the limit of {MAX_FIELD_BYTES} bytes")
        body = DescribedBody(by=caller.acting_for(), fields=fields)
        return described(state.log.append(PROJECT_DESCRIBED, body))

    def add_part(self, caller: Principal, project: str, asked: NewPart) -> Json:
        """A part counts for nothing until an inventory names it."""
        log = self._open(caller, project, write=True)
        return {"sha256": log.put(inventory.packed(asked.files))}

    def add_inventory(self, caller: Principal, project: str, asked: NewInventory) -> Json:
        log = self._open(caller, project, write=True)
        state = _state(log)
        if not asked.replace and len({*state.inventories, asked.name}) > MAX_INVENTORIES:
            detail = f"a project has at most {MAX_INVENTORIES} inventories; replace one"
            raise Refused("too-large", detail)
        sent = log.digests()
        for part in asked.parts:
            if part not in sent or not inventory.is_part(log.blob(part)):
                raise Refused("invalid-params", f"the part {part} has not been sent")
        parts = [*asked.parts, *([log.put(inventory.packed(asked.files))] if asked.files else ())]
        body: InventoryBody = {
            "by": caller.acting_for(),
            "name": asked.name,
            "origin": asked.origin,
            "replace": asked.replace,
            **cast(InventoryTotals, inventory.summarise(items_in(log, parts))),
            "parts": parts,
        }
        return described(log.append(INVENTORY_ADDED, body, parts))

    def part(self, caller: Principal, project: str, digest: str) -> Json:
        log = self._open(caller, project)
        data = log.blob(digest) if digest in log.digests() else b""
        if not inventory.is_part(data):
            raise Refused("not-found", f"the project has no part {digest[:64]!r}")
        return {"files": inventory.unpacked(data)}

    def choose_repository(
        self,
        caller: Principal,
        project: str,
        asked: RepositoryChoice,
        sources: Sources,
        repositories: Path,
    ) -> Json:
        """The sets are kept as they were, so a later edit changes no project unseen."""
        log = self._open(caller, project, write=True)
        found = repository(sources, caller, asked.re3data)
        merged, files = requirements_for(repositories, found["re3data"])
        sets = {name: log.put(data) for name, data in files.items()}
        whole = log.put(merged.model_dump_json(exclude_defaults=True).encode())
        body: RepositoryBody = {
            "by": caller.acting_for(),
            **found,
            "requirements": merged.name,
            "requirements_sha256": whole,
            "sets": sets,
        }
        return described(log.append(REPOSITORY_CHOSEN, body, [*sets.values(), whole]))

    async def summary_for(self, principal: Principal, project: str) -> Json:
        """What an agent gets when a call names the project."""
        return await in_thread(lambda: _state(self._open(principal, project)).summary())

    async def show(self, caller: Principal, project: str, ledger: Reader | None) -> Json:
        """A `ProjectState`."""
        state = await in_thread(lambda: _state(self._open(caller, project)))
        shown = state.row() | {"updated": state.last.at} | await in_thread(state.summary)
        if ledger is None:
            return shown | {"runs": [], "run_count": 0}
        query = _runs_of(ledger, caller, project)
        page = await listing.page_of(
            ledger, caller, query, listing.Paging(limit=MAX_RUNS), "newest"
        )
        return shown | {"runs": page["items"], "run_count": await ledger.count(query)}

    async def history(
        self, caller: Principal, project: str, kept: KeptHead, ledger: Reader | None
    ) -> Json:
        """A `ProjectHistory`. A chain cannot show that its end was cut; a kept head can."""
        log = await in_thread(self._open, caller, project)
        # The runs first: each head that they hold is then in the chain that is read after them.
        heads = await _heads_in(ledger, caller, project) if ledger else {}
        chain = await in_thread(log.read)
        findings = await in_thread(lambda: list(log.findings(chain)))
        hashes = {event.hash for event in chain.events}
        for holder, head in [*heads.items(), *([("you", kept.head)] if kept.head else ())]:
            if head not in hashes:
                findings.append(f"the chain lacks the event {head}, which {holder} saw")
        left = chain.events[int(kept.cursor or 0) :]
        events = Page(MAX_EVENTS).of(map(described, left))
        return {
            "verified": not findings,
            "findings": findings,
            "events": events,
            "next": str(events[-1]["seq"]) if len(events) < len(left) else None,
            "runs_checked": len(heads),
        }

    def _open(self, caller: Principal, project: str, *, write: bool = False) -> Log:
        log = Log(self._shelf, project)
        first = log.read(first_only=True) if ID.fullmatch(project) else Chain()
        _admit(caller, project, first, write=write)
        return log


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Not in the loop's own threads, which a connection that the work waits for may need."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


def _admit(caller: Principal, project: str, first: Chain, *, write: bool = False) -> None:
    """Its creator writes it, and its tenant's overseers read it. To others it is not there."""
    event = PROJECT_CREATED.of(first.events[0]) if first.events else None
    if event is None:
        raise NoProject(project, "event 1 was cut short" if first.torn else first.damage)
    created = body_of(event)
    if created["owner"] != list(caller.key):
        if not (caller.roles & OVERSEERS and created["tenant"] == caller.tenant):
            raise NoProject(project)
        if write:
            raise Refused("forbidden", "only its creator may change a project")


def _state(log: Log) -> State:
    chain = log.read()
    if chain.damage:
        raise Broken(chain.damage)
    return State(log, chain.events)


def _runs_of(ledger: Reader, caller: Principal, project: str) -> Query:
    return replace(visible_to(ledger.keys, caller), tag=in_project(ledger.keys, project))


async def _heads_in(ledger: Reader, caller: Principal, project: str) -> dict[str, str]:
    """The head that each run was given, where the ledger still has it: not erased or redacted."""
    heads = {}
    for row in await ledger.runs(_runs_of(ledger, caller, project), limit=MAX_RUNS):
        request = (await listing.find(ledger, caller, row.id)).request or {}
        head = request.get("options", {}).get("project", {}).get("head", "")
        if HASH.fullmatch(head):
            heads[f"run {row.id}"] = head
    return heads


def repository(sources: Sources, caller: Principal, given: str) -> Repository:
    """The record with this re3data id, from the last source pinned that holds it."""
    usable = _usable(sources, caller)
    wanted = given.strip().rstrip("/").rpartition("/")[2].lower()  # its page's URL will do
    if wanted.startswith("r3d") and wanted[3:].isdigit():
        for source in usable:
            if found := source.get(wanted):
                return {
                    "re3data": wanted,
                    "name": _name(found.content) or wanted,
                    "snapshot_ref": source.pin.snapshot_refs[0],
                    "content_hash": found.content_hash,
                }
    hits = (
        hit for source in _named(usable, "re3data") for hit in source.search(given, MAX_OFFERED)
    )
    near = list({h.source_id: f"{h.source_id} ({_name(h.content)})" for h in hits}.values())
    remedy = f"did you mean {' or '.join(near[:MAX_OFFERED])}?" if near else "pin a copy that does"
    raise Refused("invalid-params", f"no pinned source holds the re3data id {given!r}; {remedy}")


def licence(sources: Sources, caller: Principal, given: str) -> str:
    """The SPDX id in its own spelling. Where no SPDX list is pinned, the text as it is."""
    lists = _named(_usable(sources, caller), "spdx")
    if not lists or given.startswith("LicenseRef-") or any(each.get(given) for each in lists):
        return given
    for record in (record for each in lists for record in each.records()):
        if record.source_id.lower() == given.lower():
            return record.source_id
    near = ", ".join(hit.source_id for hit in lists[0].search(given, MAX_OFFERED))
    remedy = f"give one{f', such as {near},' if near else ''} or LicenseRef-NAME for your own terms"
    raise Refused("invalid-params", f"the licence {given[:80]!r} is not an SPDX id; {remedy}")


def _usable(sources: Sources, caller: Principal) -> list[Source]:
    own = sources.of_tenant(caller.tenant)
    return [s for s in own if s.pin.scope is None or s.pin.scope in caller.scopes][::-1]


def _named(sources: Iterable[Source], prefix: str) -> list[Source]:
    return [s for s in sources if any(ref.startswith(prefix) for ref in s.pin.snapshot_refs)]


def _name(record: Json) -> str:
    """The registry's list says `name`, and a full record `repositoryName`."""
    name = record.get("name") or record.get("repositoryName") or ""
    return str(name.get("text", "") if isinstance(name, dict) else name)[:300]
