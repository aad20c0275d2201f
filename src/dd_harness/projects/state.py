"""What a project's events come to."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from dd_harness.projects import gaps
from dd_harness.projects.inventory import unpacked
from dd_harness.projects.log import Log
from dd_harness.projects.requirements import Requirements
from dd_harness.store.entries import Entry
from dd_sdk.documents import Json


class State:
    def __init__(self, log: Log, events: Sequence[Entry]) -> None:
        self.log = log
        self.first, self.last = events[0], events[-1]
        self.fields: dict[str, list[str]] = {}
        self.inventories: dict[str, Json] = {}
        self.repository: Json | None = None
        for event in events:
            self._apply(event.kind, data_of(event))

    def _apply(self, kind: str, data: Json) -> None:
        if kind == "created":
            self.fields["title"] = [data["title"]]
        elif kind == "described":
            self.fields = {name: v for name, v in (self.fields | data["fields"]).items() if v}
        elif kind == "inventory-added":
            if data.pop("replace"):
                self.inventories.clear()
            self.inventories[data["name"]] = data
        elif kind == "repository-chosen":
            self.repository = data

    def row(self) -> Json:
        return {
            "id": self.first.chain,
            "title": self.fields.get("title", [""])[0],
            "created": self.first.at,
            "owner": described(self.first)["by"],
        }

    def summary(self) -> Json:
        """What an agent is given. It does not say whose the project is."""
        missing = [gap for gap in self._gaps() if gap["level"] != "optional"]
        return {
            "id": self.first.chain,
            "title": self.row()["title"],
            "head": self.last.hash,
            "fields": self.fields,
            "inventories": list(self.inventories.values()),
            "repository": self.repository,
            "ready": all(gap["level"] != "required" for gap in missing),
            "missing": sorted(missing, key=lambda gap: gap["level"] != "required"),
        }

    def _gaps(self) -> Iterator[Json]:
        inventories = self.inventories.values()
        if not inventories:
            yield gaps.step("inventory", "none has been added")
        for count, what in (("unread", "could not be read"), ("unhashed", "have no SHA-256")):
            if total := sum(inventory[count] for inventory in inventories):
                yield gaps.step("inventory", f"{total:,} of its entries {what}", "recommended")
        if self.repository is None:
            yield gaps.step("repository", "none has been chosen")
            return
        merged = self.repository["requirements_sha256"]
        yield from gaps.in_description(_requirements(self.log, merged), self.fields)
        if parts := tuple(part for inventory in inventories for part in inventory["parts"]):
            yield from _gaps_in_files(self.log, merged, parts)


def data_of(event: Entry) -> Json:
    return {key: value for key, value in (event.body or {}).items() if key != "by"}


def described(event: Entry) -> Json:
    """A `ProjectEvent`."""
    place = {"seq": event.seq, "hash": event.hash, "at": event.at, "by": (event.body or {})["by"]}
    return place | {"kind": event.kind, "blobs": event.facts["blobs"], "data": data_of(event)}


def items_in(log: Log, parts: Sequence[str]) -> Iterator[Json]:
    for part in parts:
        yield from unpacked(log.blob(part))


def _requirements(log: Log, digest: str) -> Requirements:
    return Requirements.model_validate_json(log.blob(digest))


@lru_cache(maxsize=128)
def _gaps_in_files(log: Log, requirements: str, parts: tuple[str, ...]) -> tuple[Json, ...]:
    """Every call that names a project asks this, and the same hashes give the same answer."""
    return tuple(gaps.in_files(_requirements(log, requirements), items_in(log, parts)))
