"""Releases as the ledger has them: proposed, measured, published, rolled back, and their fixes."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from dd_harness.base.errors import Refused
from dd_harness.base.room import Page
from dd_harness.domain.principal import Principal
from dd_harness.ledger import manifests
from dd_harness.ledger.feature_kinds import (
    PUBLICATION,
    RELEASE_PROPOSAL,
    RELEASE_TRIAL,
    RELEASE_VERDICT,
    Proposed,
    Publication,
    TrialFacts,
    VerdictBody,
    body_of,
    release_key,
    trial_key,
    trials_counter,
    verdict_key,
)
from dd_harness.ledger.listing import Paging
from dd_harness.ledger.store import Reader
from dd_harness.releases import evaluations
from dd_harness.releases.differences import Account, account
from dd_sdk.contract import ActingFor

CURRENT = "current"
"""In place of an id: the release in force."""

State = Literal["proposed", "published", "superseded", "withdrawn"]


class Measured(BaseModel):
    evaluation: str | None = Field(description="Null while it runs, or if it was cut off.")
    passed: bool
    reasons: list[str]
    notes: list[str] = Field([], description="About verified corrections that did not decide it.")


class Change(BaseModel):
    action: Literal["publish", "rollback", "withdraw"]
    release: str | None = Field(description="In force from then on. Null: none.")
    replaced: str | None
    at: str
    by: ActingFor
    reason: str | None = None
    evaluation: str | None = None
    second_person: Literal["proven", "asserted"] | None = None


class Proposing(BaseModel):
    by: ActingFor
    at: str
    note: str | None


class Release(BaseModel):
    id: str
    hash: str
    state: State
    policy_bundle_ref: str
    note: str | None
    proposed_at: str
    proposed_by: ActingFor
    earlier: list[Proposing] = Field(description="Each time that it was proposed before that.")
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
    terms: TrialFacts
    evaluation: str | None
    verdict: VerdictBody | None
    """`None` until it has ended."""

    @property
    def measured(self) -> Measured:
        reasons = self.verdict["reasons"] if self.verdict else ["it has not ended"]
        notes = self.verdict.get("notes", []) if self.verdict else []
        return Measured(
            evaluation=self.evaluation, passed=not reasons, reasons=reasons, notes=notes
        )


async def last_trial(store: Reader, release: str) -> Trial | None:
    number = await store.counter(trials_counter(release))
    begun = await RELEASE_TRIAL.holder(store, trial_key(release, number, "begun"))
    ended = await RELEASE_VERDICT.holder(store, trial_key(release, number, "ended"))
    if begun and ended:
        return Trial(number, begun.facts, ended.facts["evaluation"], ended.body)
    return Trial(number, begun.facts, None, None) if begun else None


async def find(store: Reader, name: str) -> Proposed:
    """A release's latest proposal."""
    if name == CURRENT:
        last = await manifests.last_publication(store)
        if not (last and last.facts["release"]):
            raise Refused("not-found", "no release is published")
        name = last.facts["release"]
    found = await proposals(store, name[:16]) if name.isascii() else []
    if not found or not found[-1].facts["hash"].startswith(name):
        raise Refused("not-found", f"there is no release with the id {name[:64]!r}")
    return found[-1]


async def proposals(store: Reader, release: str) -> list[Proposed]:
    """Each time that it was proposed, oldest first."""
    found: list[Proposed] = []
    while entry := await RELEASE_PROPOSAL.holder(store, proposal_key(release, len(found))):
        found.append(entry)
    return found


def proposal_key(release: str, earlier: int) -> str:
    return release_key(f"{release}:{earlier}" if earlier else release)


def author_of(entry: Proposed) -> Principal:
    return Principal.restored(body_of(entry)["by"])


async def changes(store: Reader) -> list[Change]:
    """Oldest first."""
    return [change_in(entry) async for _, entry in PUBLICATION.scan(store)]


async def published_account(store: Reader, release: str) -> Account | None:
    """What it changed when it was last published."""
    found = [
        entry
        async for _, entry in PUBLICATION.scan(store)
        if (entry.facts["action"], entry.facts["release"]) == ("publish", release)
    ]
    if not found:
        return None
    if kept := body_of(found[-1]).get("account"):
        return Account.model_validate(kept)
    if (replaced := found[-1].facts["replaced"]) is None:
        said = "what the files held when it was published was not recorded"
        return Account(against=None, statements=[said], loosens=[])
    old, new = [manifests.manifest_in(await find(store, name)) for name in (replaced, release)]
    return account(old, new, replaced)


def change_in(entry: Publication) -> Change:
    return Change.model_validate({**entry.facts, **body_of(entry), "at": entry.at})


async def describe(store: Reader, entry: Proposed, every: list[Change] | None = None) -> Release:
    name, body = entry.facts["id"], body_of(entry)
    every = await changes(store) if every is None else every
    own = [change for change in every if name in (change.release, change.replaced)]
    trial = await last_trial(store, name)
    return Release(
        id=name,
        hash=entry.facts["hash"],
        state=_state(name, own, entry.at),
        policy_bundle_ref=body["policy_bundle_ref"],
        note=body["note"],
        proposed_at=entry.at,
        proposed_by=ActingFor(**author_of(entry).acting_for()),
        earlier=[
            Proposing(
                by=ActingFor(**author_of(one).acting_for()), at=one.at, note=body_of(one)["note"]
            )
            for one in (await proposals(store, name))[:-1]
        ],
        measured=trial.measured if trial else None,
        changes=own,
    )


async def page(store: Reader, paging: Paging) -> ReleasePage:
    """Newest first. A cursor is the id of the last release seen."""
    every_time = RELEASE_PROPOSAL.scan(store, page=20)  # each holds a whole manifest
    names = list(dict.fromkeys([entry.facts["id"] async for _, entry in every_time][::-1]))
    if paging.cursor:
        if paging.cursor not in names:
            raise Refused("invalid-params", "cursor is not the `next` of a page")
        names = names[names.index(paging.cursor) + 1 :]
    every = await changes(store)
    items, filling = list[Release](), Page(paging.limit)
    for name in names[: paging.limit]:
        release = await describe(store, await find(store, name), every)
        if not filling.has_room_for(release):
            break
        items.append(release)
    return ReleasePage(
        items=items,
        next=items[-1].id if len(names) > len(items) else None,
        published=every[-1].release if every else None,
    )


def _state(name: str, own: list[Change], proposed_at: str) -> State:
    if own and own[-1].release == name:
        return "published"
    if not own or own[-1].at < proposed_at:
        return "proposed"
    return "superseded" if own[-1].action == "publish" else "withdrawn"


async def check_fix(
    store: Reader, steward: Principal, feedback: str, release: str, evaluation: str
) -> str:
    """The release's id, if it went live and the evaluation is of it and passed the correction."""
    described = await describe(store, await find(store, release))
    verdict = await RELEASE_VERDICT.holder(store, verdict_key(evaluation))
    if verdict is None or verdict.facts["release"] != described.id:
        raise Refused("not-shown", f"that is not an evaluation of the release {described.id}")
    if feedback not in body_of(verdict)["corrections"]:
        raise Refused("not-shown", "the correction was not among that evaluation's cases")
    if not await evaluations.case_passed(store, steward, evaluation, feedback):
        raise Refused("not-shown", "the correction's case did not pass in that evaluation")
    if described.state in ("proposed", "withdrawn"):
        raise Refused("not-shown", f"the release is {described.state}, so it has fixed nothing")
    return described.id
