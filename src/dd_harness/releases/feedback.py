"""Feedback on runs: ratings, and corrections that become cases once they are verified."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Self, TypeVar, get_args

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dd_harness.base.config import Mistake
from dd_harness.base.errors import Refused
from dd_harness.base.room import Page, aside, in_thread, weigh
from dd_harness.checks.privacy import screen
from dd_harness.checks.second_person import second_person
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger import listing
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.erasure import Reason, deed
from dd_harness.ledger.feature_kinds import (
    FEEDBACK,
    FEEDBACK_EXPORT,
    FEEDBACK_STEP,
    FeedbackAction,
    FeedbackBody,
    FeedbackEntry,
    FeedbackFacts,
    FeedbackStage,
    FeedbackStepBody,
    FeedbackStepFacts,
    body_of,
    feedback_key,
    feedback_prefix,
)
from dd_harness.ledger.listing import Name, Paging
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Query, Reader, Store
from dd_harness.ledger.view import OVERSEERS, owner_of, tenant_of, view
from dd_harness.releases.cases import EvalCase, Expectation
from dd_harness.releases.scoring import disagreement
from dd_sdk.contract import ActingFor
from dd_sdk.hashing import canonical

MAX_EACH = 20
"""The corrections that one person may give a run, and the times that they may rate it."""
MAX_EXPECT_BYTES = 16 * 2**10
SCENARIO = "verified corrections"
HELD_BACK = "DD-Held-Back"
"""The header that counts the cases which the privacy gate kept out of an export."""

State = Literal["rated", "open", "verified", "rejected", "resolved", "retired"]
T = TypeVar("T")

_STEPS: dict[FeedbackAction, tuple[FeedbackStage, tuple[State, ...], State]] = {
    "verify": ("decided", ("open",), "verified"),
    "reject": ("decided", ("open",), "rejected"),
    "resolve": ("resolved", ("verified",), "resolved"),
    "retire": ("retired", ("verified", "resolved"), "retired"),
}
"""For each action: the stage that it settles, the states that allow it, and the state after it."""


class Remark(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    rating: Literal["up", "down"] | None = Field(None, description="A vote. It is never a label.")
    expect: Expectation | None = Field(None, description="A correction: the right answer.")
    comment: Reason | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.expect is None and self.rating is None:
            raise Mistake("give a rating, or in expect what the answer should have been")
        if self.expect and self.expect.is_empty:
            raise Mistake("expect is empty; give outcome, problem, payload or cited")
        return self


class Step(BaseModel):
    action: FeedbackAction
    at: str
    by: ActingFor
    reason: str | None = None
    second_person: Literal["proven", "asserted"] | None = None
    release: str | None = Field(None, description="The release that fixed it.")
    evaluation: str | None = Field(None, description="The evaluation that shows the fix.")


class Feedback(Remark):
    model_config = ConfigDict(frozen=False)

    id: str
    invocation_id: str
    agent_id: str
    state: State
    at: str
    by: ActingFor
    steps: list[Step]
    left_out: str | None = Field(None, description="Why releases are not measured on it.")
    contradicts: list[str] = Field([], description="For overseers: verified ones that it denies.")


class FeedbackPage(BaseModel):
    items: list[Feedback]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class FeedbackSearch(Paging):
    run: Name | None = None
    agent: Name | None = None
    state: State | None = None


def why_no_case(record: Record) -> str | None:
    """Why the run cannot become a case, which holds an input and nothing else of a request."""
    request = record.request
    if request.task_id:
        return "a later turn of a task cannot be a case by itself; rate it, or correct the first"
    if request.other_parts or request.project:
        return "a case cannot hold the files, data parts or project of this run; rate it instead"
    return None


def why_left_out(record: Record, expect: Expectation, profile: Profile) -> str | None:
    """Why a release with this profile is not measured on a correction of the run."""
    if record.agent_id not in profile.agents:
        return f"{profile.ref} does not permit {record.agent_id!r}"
    referral = record.referral
    review = referral.body["review"] if referral and referral.body else None
    is_stop = expect.problem or expect.outcome in ("referred", "failed")
    if review and list(review["grounds"]) != ["results"] and not is_stop:
        return "its run waited for a steward, and an evaluation asks none"
    return why_no_case(record)


async def attach(
    store: Store, profile: Profile, caller: Principal, run: str, remark: Remark
) -> Feedback:
    record = await listing.load(store, caller, run)
    seen = view(store, record, caller) if record else None
    if record is None or seen is None or seen.erased:
        raise Refused("not-found", "there is no run with this id")
    run = record.id
    if not (seen.document and seen.document["outcome"]["final"]):
        raise Refused("invalid-params", "the run has not ended, so there is nothing to judge")
    if remark.expect and (why := why_no_case(record)):
        raise Refused("invalid-params", why)
    said = remark.model_dump(mode="json", exclude_defaults=True)
    if len(canonical(said.get("expect"))) > MAX_EXPECT_BYTES:
        raise Refused("too-large", f"expect is over the limit of {MAX_EXPECT_BYTES} bytes")
    body: FeedbackBody = {"by": caller.stored(), "remark": _storable(profile, said)}
    try:
        Remark.model_validate(body["remark"])
    except ValidationError:
        detail = "it is too long once personal data is marked as removed; shorten it"
        raise Refused("invalid-params", detail) from None
    by = owner_of(store.keys, caller)
    while True:
        given = [entry async for _, entry in _entries(store, run, 0)]
        own = [e for e in given if e.facts["by"] == by and _is_vote(e) == (not remark.expect)]
        repeated = own and body_of(own[-1])["remark"] == body["remark"]
        if repeated and (same := await describe(store, own[-1])).state in ("rated", "open"):
            return same
        if len(own) >= MAX_EACH:
            what = "corrected" if remark.expect else "rated"
            raise Refused("feedback-full", f"you have {what} this run {MAX_EACH} times already")
        name = f"{run}.{len(given) + 1}"
        facts: FeedbackFacts = {
            "id": name,
            "about": run,
            "tenant": record.tenant,
            "agent": record.agent_id,
            "by": by,
            "keys": [feedback_key(name)],
        }
        with suppress(Conflict):
            stored = await _append(store, caller, run, FEEDBACK.draft(facts, body))
            return await describe(store, *FEEDBACK.among([stored]))


def _is_vote(entry: FeedbackEntry) -> bool:
    if entry.body is None:
        raise Refused("not-found", "the run has been erased")
    return "expect" not in entry.body["remark"]


async def _is_outvoted(store: Reader, entry: FeedbackEntry) -> bool:
    """Whether it is a rating whose giver has rated the run again."""
    if _is_vote(entry):
        run, number = entry.facts["id"].rsplit(".", 1)
        async for _, later in _entries(store, run, int(number)):
            if later.body and later.facts["by"] == entry.facts["by"] and _is_vote(later):
                return True
    return False


async def decide(
    store: Store,
    profile: Profile,
    steward: Principal,
    name: str,
    action: FeedbackAction,
    reason: str | None,
    proof: Callable[[], Awaitable[tuple[str, str]]] | None = None,
) -> Feedback:
    """Records a step. `proof` checks a fix, and returns the ids of its release and evaluation."""
    entry = await find(store, steward, name)
    stage, allowed, _ = _STEPS[action]
    body: FeedbackStepBody = {"by": steward.acting_for(), "reason": _storable(profile, reason)}
    if action != "resolve":  # which rests on an evaluation, not on anyone's word
        reporter = Principal.restored(body_of(entry)["by"])
        body["second_person"] = second_person(steward, "steward", reporter)
    correction = await describe(store, entry)
    state = correction.state
    if state == "rated":
        raise Refused("invalid-params", "a rating is a vote, and never becomes a case")
    if state not in allowed:
        raise Refused("review-closed", f"the correction is {state}, not {' or '.join(allowed)}")
    if proof:
        body["release"], body["evaluation"] = await proof()
    facts: FeedbackStepFacts = {
        "id": entry.facts["id"],
        "about": entry.facts["about"],
        "tenant": entry.facts["tenant"],
        "agent": entry.facts["agent"],
        "action": action,
        "keys": [feedback_key(name, stage)],
    }
    verified = f"corrections:{facts['tenant']}"
    while True:
        reserve = {}
        if action == "verify":  # the counter makes two stewards' verifications take turns
            facts["counts"], reserve[verified] = {verified: 1}, await store.counter(verified) + 1
            cases = [case async for case in verified_cases(store, facts["tenant"])]
            record = await Record.load(store, facts["about"])
            for other, place in _contradicted(record, correction, cases).items():
                cause = f"the verified correction {other} expects another {place} of the same input"
                raise Refused("invalid-params", f"{cause}; reject this one, or retire that first")
        try:
            await _append(store, steward, facts["about"], FEEDBACK_STEP.draft(facts, body), reserve)
            return await describe(store, entry)
        except Conflict as conflict:
            if conflict.what == "key":
                raise Refused("review-closed", "the correction has just been decided") from None


def _contradicted(record: Record | None, one: Feedback, cases: list[EvalCase]) -> dict[str, str]:
    """By id, the cases that cannot hold together with the correction, and where they disagree."""
    if record is None or record.erased or one.expect is None:
        return {}
    asked = one.agent_id, record.request.input
    alike = (case for case in cases if (case.agent, case.input) == asked and case.id != one.id)
    return {case.id: place for case in alike if (place := disagreement(case.expect, one.expect))}


async def annotate(
    store: Reader, profile: Profile, viewer: Principal, releasing: bool, items: list[Feedback]
) -> None:
    """Fills in what a steward should know of corrections. `releasing`: of the `release_tenant`."""
    cases = []
    if viewer.roles & OVERSEERS and any(one.state == "open" for one in items):
        cases = [case async for case in verified_cases(store, tenant_of(store.keys, viewer))]
    for one in items:
        if one.expect and one.state in ("open", "verified", "resolved"):
            record = await Record.load(store, one.invocation_id)
            one.contradicts = list(_contradicted(record, one, cases))
            if not releasing:
                one.left_out = "releases are measured on the release_tenant's corrections alone"
            elif record and not record.erased:
                one.left_out = why_left_out(record, one.expect, profile)


async def find(store: Reader, viewer: Principal, name: str) -> FeedbackEntry:
    is_id = name.isascii() and ":" not in name
    entry = await FEEDBACK.holder(store, feedback_key(name)) if is_id else None
    if entry is None or not _may_see(store, viewer, entry):
        raise Refused("not-found", "there is no feedback with this id")
    return entry


async def describe(store: Reader, entry: FeedbackEntry) -> Feedback:
    name, body = entry.facts["id"], body_of(entry)
    keys = (feedback_key(name, stage) for stage in get_args(FeedbackStage))
    steps = [
        Step.model_validate({**step.body, "action": step.facts["action"], "at": step.at})
        for key in keys
        if (step := await FEEDBACK_STEP.holder(store, key)) and step.body
    ]
    first: State = "open" if "expect" in body["remark"] else "rated"
    return Feedback(
        id=name,
        invocation_id=entry.facts["about"],
        agent_id=entry.facts["agent"],
        state=_STEPS[steps[-1].action][2] if steps else first,
        at=entry.at,
        by=ActingFor(**Principal.restored(body["by"]).acting_for()),
        steps=steps,
        **body["remark"],
    )


async def page(store: Reader, viewer: Principal, search: FeedbackSearch) -> FeedbackPage:
    """Oldest first."""
    cursor = search.cursor or "0"
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 16):
        raise Refused("invalid-params", "cursor is not the `next` of a page")
    last = int(cursor)
    items, filling = list[Feedback](), Page(search.limit)
    async for position, entry in _entries(store, search.run, last):
        if _may_see(store, viewer, entry) and search.agent in (None, entry.facts["agent"]):
            one = await describe(store, entry)
            if search.state in (None, one.state) and not await _is_outvoted(store, entry):
                if not filling.has_room_for(one):
                    return FeedbackPage(items=items, next=str(last))
                items.append(one)
                last = position
    return FeedbackPage(items=items, next=None)


async def _entries(
    store: Reader, run: str | None, after: int
) -> AsyncIterator[tuple[int, FeedbackEntry]]:
    """All feedback, or one run's, each with its cursor."""
    if run is None:
        async for found in FEEDBACK.scan(store, after, page=200):
            await asyncio.sleep(0)  # a long search must not hold up calls
            yield found
    elif run.isascii():
        number = after + 1
        while entry := await FEEDBACK.holder(store, feedback_key(f"{run}.{number}")):
            yield number, entry
            number += 1


def _may_see(store: Reader, viewer: Principal, entry: FeedbackEntry) -> bool:
    """Not the run's caller as such: a steward's correction may quote what was withheld."""
    if entry.body is None:
        return False
    oversees = viewer.roles & OVERSEERS and entry.facts["tenant"] == tenant_of(store.keys, viewer)
    return bool(oversees or entry.facts["by"] == owner_of(store.keys, viewer))


def _storable(profile: Profile, said: T) -> T:
    screened = screen(profile.privacy.stored, said)
    if screened.refused:
        kinds = ", ".join(screened.refused)
        raise Refused("privacy-refused", f"the profile lets nothing be stored that holds: {kinds}")
    value: T = screened.value
    return value


async def _append(
    store: Store, who: Principal, run: str, draft: Draft, reserve: dict[str, int] | None = None
) -> Entry:
    """Appends, and erases the entry again if its run was erased just before it."""
    entry = await store.append(draft, reserve=reserve)
    if await store.count(Query(id=run, erased=True)):
        facts, body = deed(store, who, reason="feedback came while its run was being erased")
        await store.erase([], [feedback_prefix(run)], facts, body)
        raise Refused("not-found", "the run has been erased")
    return entry


async def verified_cases(store: Reader, tenant: str) -> AsyncIterator[EvalCase]:
    """In the order of their verification. `tenant` is a pseudonym."""
    async for _, step in FEEDBACK_STEP.scan(store):
        facts = step.facts
        if (facts["tenant"], facts["action"]) != (tenant, "verify"):
            continue
        entry = await FEEDBACK.holder(store, feedback_key(facts["id"]))
        record = await Record.load(store, facts["about"])
        retired = await store.holder(feedback_key(facts["id"], "retired"))
        if entry and entry.body and record and not record.erased and not retired:
            made = partial(
                EvalCase,
                id=facts["id"],
                scenario=SCENARIO,
                agent=facts["agent"],
                input=record.request.input,
                expect=entry.body["remark"]["expect"],
                run=record.id,
            )
            yield await aside(record.request.size, made)


def _as_exported(profile: Profile, case: EvalCase) -> tuple[bytes | None, Counter[str]]:
    """Its line, unless the privacy gate holds it back, and what was redacted from it."""
    whole = case.model_dump(mode="json", exclude_defaults=True)
    # The policy for storing too, as it may be stricter now than when the run was stored.
    stored = screen(profile.privacy.stored, {key: whole[key] for key in ("input", "expect")})
    leaving = screen(profile.privacy.external, stored.value)
    if stored.refused or leaving.refused:
        return None, Counter()
    line = orjson.dumps(whole | leaving.value, option=orjson.OPT_APPEND_NEWLINE)
    return line, Counter(stored.counts) + Counter(leaving.counts)


async def export(
    store: Store, profile: Profile, who: Principal, agent: str | None
) -> tuple[bytes, int]:
    """JSONL, once the ledger says who took which cases; and how many the privacy gate held back."""
    lines, names, redacted, held = [], [], Counter[str](), 0
    async for case in verified_cases(store, tenant_of(store.keys, who)):
        if agent not in (None, case.agent):
            continue
        line, counts = await in_thread(weigh(case.input), _as_exported, profile, case)
        if line is None:
            held += 1
            continue
        redacted.update(counts)
        names.append(case.id)
        lines.append(line)
    facts, body = deed(store, who)
    draft = FEEDBACK_EXPORT.draft(
        {"by": facts["by"], "count": len(names)},
        {"by": body["by"], "cases": names, "held_back": held, "redactions": dict(redacted)},
    )
    await store.append(draft)
    return b"".join(lines), held
