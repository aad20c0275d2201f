"""All the projects of a deployment, and who may do what with each.

The methods that are not coroutines block; a server calls them `in_thread`.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import orjson

from dd_harness.clock import uuid7
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.projects import inventory, lookup, shapes
from dd_harness.projects.log import Broken, Chain, Log
from dd_harness.projects.requirements import requirements_for
from dd_harness.projects.shelf import HASH, ID, Shelf
from dd_harness.projects.state import State, data_of, described, items_in
from dd_harness.runs import listing
from dd_harness.runs.view import OVERSEERS, in_project, visible_to
from dd_harness.sources.library import Sources
from dd_harness.store.protocol import Query, Reader
from dd_sdk.documents import Json

MAX_INVENTORIES = 16
MAX_FIELD_BYTES = 2**17
MAX_RUNS = 200

T = TypeVar("T")

_THREADS = ThreadPoolExecutor(6, "projects")


class NoProject(Refused):
    def __init__(self, project: str, damage: str | None = None) -> None:
        super().__init__("not-found", f"there is no project with the id {project[:64]!r}")
        self.damage = damage
        """Why its owner cannot be told. It is only for someone who could read it anyway."""


class Projects:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def create(self, caller: Principal, asked: shapes.NewProject) -> Json:
        log = Log(self._shelf, uuid7())
        body = {"title": asked.title, "tenant": caller.tenant, "owner": list(caller.key)}
        return State(log, [log.append("created", caller, body)]).row()

    def page(self, caller: Principal, paging: listing.Paging) -> Json:
        """Newest first, as ids begin with their time."""
        if paging.cursor and not ID.fullmatch(paging.cursor):
            raise Refused("invalid-params", "cursor is not the `next` of a page")
        rows: list[Json] = []
        for name, first in self._shelf.firsts(paging.cursor):
            log = Log(self._shelf, name)
            try:
                _admit(caller, name, log.chain_of([first]))
            except NoProject:
                continue
            if len(rows) == paging.limit:
                return {"items": rows, "next": rows[-1]["id"]}
            rows.append(State(log, log.read().events).row())
        return {"items": rows, "next": None}

    def describe(
        self, caller: Principal, project: str, asked: shapes.NewFields, sources: Sources
    ) -> Json:
        state = _state(self._open(caller, project, write=True))
        fields = {name: list(filter(None, values)) for name, values in asked.fields.items()}
        if "licence" in fields:
            fields["licence"] = [lookup.licence(sources, caller, id) for id in fields["licence"]]
        if len(orjson.dumps(state.fields | fields)) > MAX_FIELD_BYTES:
            raise Refused("too-large", f"the fields are over the limit of {MAX_FIELD_BYTES} bytes")
        return described(state.log.append("described", caller, {"fields": fields}))

    def add_part(self, caller: Principal, project: str, asked: shapes.NewPart) -> Json:
        """A part counts for nothing until an inventory names it."""
        log = self._open(caller, project, write=True)
        return {"sha256": log.put(inventory.packed(asked.files))}

    def add_inventory(self, caller: Principal, project: str, asked: shapes.NewInventory) -> Json:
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
        body = asked.model_dump(include={"name", "origin", "replace"})
        body |= {**inventory.summarise(items_in(log, parts)), "parts": parts}
        return described(log.append("inventory-added", caller, body, parts))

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
        asked: shapes.RepositoryChoice,
        sources: Sources,
        repositories: Path,
    ) -> Json:
        """The sets are kept as they were, so a later edit changes no project unseen."""
        log = self._open(caller, project, write=True)
        found = lookup.repository(sources, caller, asked.re3data)
        merged, files = requirements_for(repositories, found["re3data"])
        sets = {name: log.put(data) for name, data in files.items()}
        whole = log.put(merged.model_dump_json(exclude_defaults=True).encode())
        body = found | {"requirements": merged.name, "requirements_sha256": whole, "sets": sets}
        return described(log.append("repository-chosen", caller, body, [*sets.values(), whole]))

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
        rows = await ledger.runs(query, limit=MAX_RUNS)
        runs = [await listing.summary(ledger, caller, row) for row in rows]
        return shown | {"runs": runs, "run_count": await ledger.count(query)}

    async def history(
        self, caller: Principal, project: str, kept: shapes.KeptHead, ledger: Reader | None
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
        return {
            "verified": not findings,
            "findings": findings,
            "events": [described(event) for event in chain.events],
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
    if not first.events:
        raise NoProject(project, "event 1 was cut short" if first.torn else first.damage)
    created = data_of(first.events[0])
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
