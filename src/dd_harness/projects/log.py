"""One project: a chain of events, the blobs that they name, and the state that they come to.

The lines are the ledger's. Unlike the ledger, a project has no standing writer, so commands and
servers can work on it at once.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar, cast

from dd_harness.base.clock import stamp
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.ledger.entries import Damaged, Head, check_link, seal, unseal
from dd_harness.ledger.feature_kinds import (
    INVENTORY_ADDED,
    PROJECT_CREATED,
    PROJECT_DESCRIBED,
    REPOSITORY_CHOSEN,
    Event,
    EventBody,
    EventFacts,
    InventoryBody,
    RepositoryBody,
    body_of,
)
from dd_harness.ledger.kinds import EntryKind
from dd_harness.projects.inventory import unpacked
from dd_harness.projects.requirements import Requirements, in_description, in_files, step
from dd_harness.projects.storage import Shelf, Unreadable
from dd_sdk.documents import Json

FORMAT = 1
MAX_EVENTS = 1000
MAX_BLOBS = 4096

B = TypeVar("B", bound=EventBody)


class Broken(Refused):
    """A project is not what its chain says. `finding` names the place."""

    def __init__(self, finding: str) -> None:
        super().__init__("internal-error", f"the project is damaged: {finding}; restore a backup")
        self.finding = finding


@dataclass
class Chain:
    """The events that hold, up to the first that does not."""

    events: list[Event] = field(default_factory=list)
    damage: str | None = None
    torn: bool = False
    """A crash left the last line unfinished."""

    @property
    def head(self) -> Head:
        return self.events[-1].head if self.events else Head()


@dataclass(frozen=True)
class Log:
    shelf: Shelf = field(compare=False)
    id: str

    def read(self, *, first_only: bool = False) -> Chain:
        """The first event alone says whose the project is."""
        try:
            if first_only:
                return self.chain_of(filter(None, [self.shelf.first(self.id)]))
            return self.chain_of(self.shelf.lines(self.id))
        except Unreadable as error:
            return Chain(damage=f"the events cannot be read ({error})")

    def append(self, kind: EntryKind[EventFacts, B], body: B, blobs: Sequence[str] = ()) -> Event:
        """Durable on return. `blobs` are the hashes of those that the event rests on."""
        draft, tried = kind.draft({"format": FORMAT, "blobs": list(blobs)}, body), []

        def following(lines: list[bytes]) -> bytes:
            chain = self.chain_of(lines)
            if chain.damage:
                raise Broken(chain.damage)
            if len(chain.events) >= MAX_EVENTS:
                raise Refused("too-large", f"the project has its limit of {MAX_EVENTS} events")
            entry, line = seal(draft, self.id, chain.head, stamp())
            tried.append(entry)
            return line

        self.shelf.append(self.id, following)
        return cast(Event, tried[-1])

    def put(self, data: bytes) -> str:
        """Keep a blob, durably, and give its hash. Putting it again mends a damaged copy."""
        digest = hashlib.sha256(data).hexdigest()
        if len(self.digests() - {digest}) >= MAX_BLOBS:
            raise Refused("too-large", f"the project has its limit of {MAX_BLOBS} blobs")
        self.shelf.put(self.id, digest, data)
        return digest

    def digests(self) -> set[str]:
        return self.shelf.digests(self.id)

    def blob(self, digest: str) -> bytes:
        try:
            data = self.shelf.blob(self.id, digest)
        except Unreadable as error:
            raise Broken(f"blobs/{digest} cannot be read ({error})") from None
        if hashlib.sha256(data).hexdigest() != digest:
            raise Broken(f"blobs/{digest} does not match its hash")
        return data

    def findings(self, chain: Chain) -> Iterator[str]:
        """Everything that is wrong with the chain, and with the blobs that it names."""
        if chain.damage:
            yield chain.damage
        if chain.torn:
            yield f"event {chain.head.seq + 1} was cut short; the next write sets it aside"
        for digest in dict.fromkeys(d for event in chain.events for d in event.facts["blobs"]):
            try:
                self.blob(digest)
            except Broken as broken:
                yield broken.finding

    def chain_of(self, lines: Iterable[bytes]) -> Chain:
        chain = Chain()
        try:
            for line in lines:
                if chain.torn:
                    raise Damaged("the line is not a whole entry")
                if _is_torn(line):
                    chain.torn = True
                    continue
                check_link(entry := _event(line), self.id, chain.head)
                chain.events.append(entry)
        except Damaged as error:
            chain.damage = f"event {chain.head.seq + 1}: {error}"
        return chain


def _event(line: bytes) -> Event:
    entry = cast(Event, unseal(line))
    if entry.body is None:
        raise Damaged("its body has been blanked")
    if (found := entry.facts.get("format")) != FORMAT:
        cause = f"a project has events in format {found}, and this release reads {FORMAT}"
        raise HarnessError(cause, "upgrade dd-harness")
    return entry


def _is_torn(line: bytes) -> bool:
    """A whole event with another byte for its line feed is damage, which no crash explains."""
    if line.endswith(b"\n"):
        return False
    with suppress(Damaged):
        unseal(line[:-1] + b"\n")
        return False
    return True


class State:
    """What a project's events come to."""

    def __init__(self, log: Log, events: Sequence[Event]) -> None:
        self.log = log
        self.first, self.last = events[0], events[-1]
        self.fields: dict[str, list[str]] = {}
        self.inventories: dict[str, InventoryBody] = {}
        self.repository: RepositoryBody | None = None
        for event in events:
            self._apply(event)

    def _apply(self, event: Event) -> None:
        if created := PROJECT_CREATED.of(event):
            self.fields["title"] = [body_of(created)["title"]]
        elif edited := PROJECT_DESCRIBED.of(event):
            fields = self.fields | body_of(edited)["fields"]
            self.fields = {name: values for name, values in fields.items() if values}
        elif added := INVENTORY_ADDED.of(event):
            inventory = body_of(added)
            if inventory["replace"]:
                self.inventories.clear()
            self.inventories[inventory["name"]] = inventory
        elif chosen := REPOSITORY_CHOSEN.of(event):
            self.repository = chosen.body

    def row(self) -> Json:
        return {
            "id": self.first.chain,
            "title": self.fields.get("title", [""])[0],
            "created": self.first.at,
            "owner": body_of(self.first)["by"],
        }

    def summary(self) -> Json:
        """What an agent is given. It does not say whose the project is."""
        missing = [gap for gap in self._gaps() if gap["level"] != "optional"]
        return {
            "id": self.first.chain,
            "title": self.row()["title"],
            "head": self.last.hash,
            "fields": self.fields,
            "inventories": [_without(one, "by", "replace") for one in self.inventories.values()],
            "repository": _without(self.repository, "by") if self.repository else None,
            "ready": all(gap["level"] != "required" for gap in missing),
            "missing": sorted(missing, key=lambda gap: gap["level"] != "required"),
        }

    def _gaps(self) -> Iterator[Json]:
        inventories = self.inventories.values()
        if not inventories:
            yield step("inventory", "none has been added")
        if unread := sum(inventory["unread"] for inventory in inventories):
            yield step("inventory", f"{unread:,} of its entries could not be read", "recommended")
        if unhashed := sum(inventory["unhashed"] for inventory in inventories):
            yield step("inventory", f"{unhashed:,} of its entries have no SHA-256", "recommended")
        if self.repository is None:
            yield step("repository", "none has been chosen")
            return
        merged = self.repository["requirements_sha256"]
        yield from in_description(_requirements(self.log, merged), self.fields)
        if parts := tuple(part for inventory in inventories for part in inventory["parts"]):
            yield from _gaps_in_files(self.log, merged, parts)


def described(event: Event) -> Json:
    """A `ProjectEvent`."""
    body = body_of(event)
    place = {"seq": event.seq, "hash": event.hash, "at": event.at, "by": body["by"]}
    return place | {"kind": event.kind, "blobs": event.facts["blobs"], "data": _without(body, "by")}


def _without(body: Mapping[str, object], *keys: str) -> Json:
    return {key: value for key, value in body.items() if key not in keys}


def items_in(log: Log, parts: Sequence[str]) -> Iterator[Json]:
    for part in parts:
        yield from unpacked(log.blob(part))


def _requirements(log: Log, digest: str) -> Requirements:
    return Requirements.model_validate_json(log.blob(digest))


@lru_cache(maxsize=128)
def _gaps_in_files(log: Log, requirements: str, parts: tuple[str, ...]) -> tuple[Json, ...]:
    """Every call that names a project asks this, and the same hashes give the same answer."""
    return tuple(in_files(_requirements(log, requirements), items_in(log, parts)))
