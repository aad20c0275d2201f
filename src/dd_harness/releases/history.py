"""Releases as the ledger has them: proposed, measured, published, rolled back, and their fixes."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger import manifests
from dd_harness.ledger.entries import Entry
from dd_harness.ledger.listing import Paging
from dd_harness.ledger.store import Reader
from dd_harness.releases import evaluations
from dd_sdk.contract import ActingFor

CURRENT = "current"
"""In place of an id: the release in force."""


class Measured(BaseModel):
    evaluation: str | None = Field(description="Null while it runs, or if it was cut off.")
    passed: bool
    reasons: list[str]


class Change(BaseModel):
    action: Literal["publish", "rollback", "withdraw"]
    release: str | None = Field(description="In force from then on. Null: none.")
    replaced: str | None
    at: str
    by: ActingFor
    reason: str | None = None
    evaluation: str | None = None
    second_person: Literal["proven", "asserted"] | None = None


class Release(BaseModel):
    id: str
    hash: str
    state: Literal["proposed", "published", "superseded", "withdrawn"]
    policy_bundle_ref: str
    note: str | None
    proposed_at: str
    proposed_by: ActingFor
    measured: Measured | None = Field(description="Its latest evaluation.")
    changes: list[Change] = Field(description="Each time that it went live or ceased to be.")


class ReleasePage(BaseModel):
    items: list[Release]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")
    published: str | None


@dataclass(frozen=True)
class Trial:
    """A release's latest evaluation, from the entries at its two ends."""

    number: int
    begun: Entry
    ended: Entry | None

    @property
    def measured(self) -> Measured:
        if self.ended is None:
            return Measured(evaluation=None, passed=False, reasons=["it has not ended"])
        reasons = (self.ended.body or {})["reasons"]
        return Measured(
            evaluation=self.ended.facts["evaluation"], passed=not reasons, reasons=reasons
        )


def trials_counter(release: str) -> str:
    return f"release-trials:{release}"


def trial_key(release: str, number: int, part: Literal["begun", "ended"]) -> str:
    return f"release-trial:{release}:{number}:{part}"


def trial_of_evaluation(evaluation: str) -> str:
    return f"release-evaluation:{evaluation}"


async def last_trial(store: Reader, release: str) -> Trial | None:
    number = await store.counter(trials_counter(release))
    begun = await store.holder(trial_key(release, number, "begun"))
    ended = await store.holder(trial_key(release, number, "ended"))
    return Trial(number, begun, ended) if begun else None


async def find(store: Reader, name: str) -> Entry:
    if name == CURRENT:
        last = await manifests.last_publication(store)
        if not (last and last.facts["release"]):
            raise Refused("not-found", "no release is published")
        name = last.facts["release"]
    entry = await store.holder(manifests.release_key(name[:16])) if name.isascii() else None
    if entry is None or not entry.facts["hash"].startswith(name):
        raise Refused("not-found", f"there is no release with the id {name[:64]!r}")
    return entry


def author_of(entry: Entry) -> Principal:
    return Principal.restored((entry.body or {})["by"])


async def changes(store: Reader) -> list[Change]:
    """Oldest first."""
    return [change_in(entry) async for entry in _every(store, "publication")]


def change_in(entry: Entry) -> Change:
    named = {name: entry.facts[name] for name in ("action", "release", "replaced")}
    return Change(at=entry.at, **named, **(entry.body or {}))


async def describe(store: Reader, entry: Entry, every: list[Change] | None = None) -> Release:
    name, body = entry.facts["id"], entry.body or {}
    every = await changes(store) if every is None else every
    own = [change for change in every if name in (change.release, change.replaced)]
    trial = await last_trial(store, name)
    return Release(
        id=name,
        hash=entry.facts["hash"],
        state=_state(name, own),
        policy_bundle_ref=body["policy_bundle_ref"],
        note=body["note"],
        proposed_at=entry.at,
        proposed_by=ActingFor(**author_of(entry).acting_for()),
        measured=trial.measured if trial else None,
        changes=own,
    )


async def page(store: Reader, paging: Paging) -> ReleasePage:
    """Newest first. A cursor is the id of the last release seen."""
    names = [entry.facts["id"] async for entry in _every(store, "release-proposal")][::-1]
    if paging.cursor:
        if paging.cursor not in names:
            raise Refused("invalid-params", "cursor is not the `next` of a page")
        names = names[names.index(paging.cursor) + 1 :]
    every = await changes(store)
    items = [await describe(store, await find(store, n), every) for n in names[: paging.limit]]
    return ReleasePage(
        items=items,
        next=items[-1].id if len(names) > paging.limit else None,
        published=every[-1].release if every else None,
    )


def _state(
    name: str, own: list[Change]
) -> Literal["proposed", "published", "superseded", "withdrawn"]:
    if not own:
        return "proposed"
    if own[-1].release == name:
        return "published"
    return "superseded" if own[-1].action == "publish" else "withdrawn"


async def _every(store: Reader, kind: str) -> AsyncIterator[Entry]:
    position = 0
    while batch := await store.scan(kind, after=position, limit=20):
        position = batch[-1][0]
        for _, entry in batch:
            yield entry


async def check_fix(
    store: Reader, steward: Principal, feedback: str, release: str, evaluation: str
) -> str:
    """The release's id, if it went live and the evaluation is of it and passed the correction."""
    described = await describe(store, await find(store, release))
    verdict = await store.holder(trial_of_evaluation(evaluation))
    if verdict is None or verdict.facts["release"] != described.id:
        raise Refused("not-shown", f"that is not an evaluation of the release {described.id}")
    if feedback not in (verdict.body or {})["corrections"]:
        raise Refused("not-shown", "the correction was not among that evaluation's cases")
    if not await evaluations.case_passed(store, steward, evaluation, feedback):
        raise Refused("not-shown", "the correction's case did not pass in that evaluation")
    if described.state in ("proposed", "withdrawn"):
        raise Refused("not-shown", f"the release is {described.state}, so it has fixed nothing")
    return described.id
