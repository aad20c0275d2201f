"""Feedback on runs: ratings, and corrections that become cases once they are verified."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Literal, Self

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dd_harness.base.errors import Refused
from dd_harness.checks.privacy import screen
from dd_harness.checks.second_person import second_person
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger.entries import Draft, Entry
from dd_harness.ledger.erasure import Reason, deed, feedback_prefix
from dd_harness.ledger.listing import Name, Paging
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Query, Reader, Store
from dd_harness.ledger.view import OVERSEERS, owner_of, tenant_of, view
from dd_harness.releases.cases import EvalCase, Expectation
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

MAX_PER_RUN = 20
MAX_EXPECT_BYTES = 16 * 2**10
SCENARIO = "verified corrections"
HELD_BACK = "DD-Held-Back"
"""The header that counts the cases which the privacy gate kept out of an export."""

State = Literal["rated", "open", "verified", "rejected", "resolved", "retired"]
Action = Literal["verify", "reject", "retire", "resolve"]

_STEPS: dict[Action, tuple[str, tuple[State, ...], State]] = {
    "verify": ("decided", ("open",), "verified"),
    "reject": ("decided", ("open",), "rejected"),
    "resolve": ("resolved", ("verified",), "resolved"),
    "retire": ("retired", ("verified", "resolved"), "retired"),
}
"""The key that a step takes, the states that allow it, and the state after it."""


class Remark(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    rating: Literal["up", "down"] | None = Field(None, description="A vote. It is never a label.")
    expect: Expectation | None = Field(None, description="A correction: the right answer.")
    comment: Reason | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.expect is None and self.rating is None:
            raise ValueError("give a rating, or in expect what the answer should have been")
        if self.expect and self.expect.is_empty:
            raise ValueError("expect is empty; give outcome, problem, payload or cited")
        return self


class Step(BaseModel):
    action: Action
    at: str
    by: ActingFor
    reason: str | None = None
    second_person: Literal["proven", "asserted"] | None = None
    release: str | None = Field(None, description="The release that fixed it.")
    evaluation: str | None = Field(None, description="The evaluation that shows the fix.")


class Feedback(Remark):
    id: str
    invocation_id: str
    agent_id: str
    state: State
    at: str
    by: ActingFor
    steps: list[Step]


class FeedbackPage(BaseModel):
    items: list[Feedback]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class FeedbackSearch(Paging):
    run: Name | None = None
    agent: Name | None = None
    state: State | None = None


def why_no_case(record: Record) -> str | None:
    """A case holds only an input. With less than the run had, it would test another request."""
    request = Request(**record.opening["request"])
    if request.task_id:
        return "a later turn of a task cannot be a case by itself; rate it, or correct the first"
    if request.other_parts or request.project:
        return "a case cannot hold the files, data parts or project of this run; rate it instead"
    return None


async def attach(
    store: Store, profile: Profile, caller: Principal, run: str, remark: Remark
) -> Feedback:
    record = await Record.load(store, run) if run.isascii() else None
    seen = view(store, record, caller) if record else None
    if record is None or seen is None or seen.erased:
        raise Refused("not-found", "there is no run with this id")
    if not (seen.document and seen.document["outcome"]["final"]):
        raise Refused("invalid-params", "the run has not ended, so there is nothing to judge")
    if remark.expect and (why := why_no_case(record)):
        raise Refused("invalid-params", why)
    said = remark.model_dump(mode="json", exclude_defaults=True)
    if len(canonical(said.get("expect"))) > MAX_EXPECT_BYTES:
        raise Refused("too-large", f"expect is over the limit of {MAX_EXPECT_BYTES} bytes")
    body = {"by": caller.stored(), "remark": _storable(profile, said)}
    try:
        Remark.model_validate(body["remark"])
    except ValidationError:
        detail = "it is too long once personal data is marked as removed; shorten it"
        raise Refused("invalid-params", detail) from None
    facts = {"about": run, "by": owner_of(store.keys, caller)}
    facts |= {name: record.facts[name] for name in ("tenant", "agent")}
    for number in range(1, MAX_PER_RUN + 1):
        name = f"{run}.{number}"
        if await store.holder(key_of(name)) is None:
            with suppress(Conflict):
                draft = Draft("feedback", None, facts | {"id": name, "keys": [key_of(name)]}, body)
                return await describe(store, await _append(store, caller, draft))
    raise Refused("feedback-full", f"a run takes at most {MAX_PER_RUN} ratings and corrections")


async def decide(
    store: Store,
    profile: Profile,
    steward: Principal,
    name: str,
    action: Action,
    reason: str | None,
    proof: Callable[[], Awaitable[Json]] | None = None,
) -> Feedback:
    """`proof` checks a fix, and gives what to record of it."""
    entry = await find(store, steward, name)
    part, allowed, _ = _STEPS[action]
    body: Json = {"by": steward.acting_for(), "reason": _storable(profile, reason)}
    if action != "resolve":  # which rests on an evaluation, not on anyone's word
        reporter = Principal.restored((entry.body or {})["by"])
        body["second_person"] = second_person(steward, "steward", reporter)
    state = (await describe(store, entry)).state
    if state == "rated":
        raise Refused("invalid-params", "a rating is a vote, and never becomes a case")
    if state not in allowed:
        raise Refused("review-closed", f"the correction is {state}, not {' or '.join(allowed)}")
    body |= await proof() if proof else {}
    facts = {key: entry.facts[key] for key in ("id", "about", "tenant", "agent")}
    facts |= {"action": action, "keys": [key_of(name, part)]}
    try:
        await _append(store, steward, Draft("feedback-step", None, facts, body))
    except Conflict:
        raise Refused("review-closed", "the correction has just been decided") from None
    return await describe(store, entry)


async def find(store: Reader, viewer: Principal, name: str) -> Entry:
    entry = await store.holder(key_of(name)) if name.isascii() and ":" not in name else None
    if entry is None or not _may_see(store, viewer, entry):
        raise Refused("not-found", "there is no feedback with this id")
    return entry


async def describe(store: Reader, entry: Entry) -> Feedback:
    name, body = entry.facts["id"], entry.body or {}
    taken = [await store.holder(key_of(name, part)) for part in ("decided", "resolved", "retired")]
    steps = [Step(action=e.facts["action"], at=e.at, **e.body) for e in taken if e and e.body]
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
    position = last = int(cursor)
    items: list[Feedback] = []
    while batch := await _batch(store, search.run, position):
        for position, entry in batch:
            if _may_see(store, viewer, entry) and search.agent in (None, entry.facts["agent"]):
                one = await describe(store, entry)
                if search.state in (None, one.state):
                    if len(items) == search.limit:
                        return FeedbackPage(items=items, next=str(last))
                    items.append(one)
                    last = position
    return FeedbackPage(items=items, next=None)


def key_of(name: str, *more: str) -> str:
    """A feedback's id is its run's id, a dot and its number."""
    run, _, number = name.rpartition(".")
    return feedback_prefix(run) + ":".join((number, *more))


async def _batch(store: Reader, run: str | None, after: int) -> list[tuple[int, Entry]]:
    if run is None:
        await asyncio.sleep(0)  # a long search must not hold up calls
        return await store.scan("feedback", after=after, limit=200)
    numbers = range(after + 1, MAX_PER_RUN + 1) if run.isascii() else ()
    held = [(number, await store.holder(key_of(f"{run}.{number}"))) for number in numbers]
    return [(number, entry) for number, entry in held if entry]


def _may_see(store: Reader, viewer: Principal, entry: Entry) -> bool:
    """Not the run's caller as such: a steward's correction may quote what was withheld."""
    if entry.body is None:
        return False
    oversees = viewer.roles & OVERSEERS and entry.facts["tenant"] == tenant_of(store.keys, viewer)
    return bool(oversees or entry.facts["by"] == owner_of(store.keys, viewer))


def _storable(profile: Profile, said: Json | str | None) -> Json | str | None:
    screened = screen(profile.privacy.stored, said)
    if screened.refused:
        kinds = ", ".join(screened.refused)
        raise Refused("privacy-refused", f"the profile lets nothing be stored that holds: {kinds}")
    value: Json | str | None = screened.value
    return value


async def _append(store: Store, who: Principal, draft: Draft) -> Entry:
    """An erasure of the run may have come just before the entry, and so have missed it."""
    entry, run = await store.append(draft), draft.facts["about"]
    if await store.count(Query(id=run, erased=True)):
        facts, body = deed(store, who, reason="feedback came while its run was being erased")
        await store.erase([], [feedback_prefix(run)], facts, body)
        raise Refused("not-found", "the run has been erased")
    return entry


async def verified_cases(store: Reader, tenant: str) -> AsyncIterator[EvalCase]:
    """In the order of their verification. `tenant` is a pseudonym."""
    position = 0
    while batch := await store.scan("feedback-step", after=position):
        position = batch[-1][0]
        for facts in (entry.facts for _, entry in batch):
            if (facts["tenant"], facts["action"]) != (tenant, "verify"):
                continue
            entry = await store.holder(key_of(facts["id"]))
            record = await Record.load(store, facts["about"])
            retired = await store.holder(key_of(facts["id"], "retired"))
            if entry and entry.body and record and not record.erased and not retired:
                yield EvalCase(
                    id=facts["id"],
                    scenario=SCENARIO,
                    agent=facts["agent"],
                    input=record.opening["request"]["input"],
                    expect=entry.body["remark"]["expect"],
                    run=record.id,
                )


async def export(
    store: Store, profile: Profile, who: Principal, agent: str | None
) -> tuple[bytes, int]:
    """JSONL, once the ledger says who took which cases; and how many the privacy gate held back."""
    lines, names, redacted, held = [], [], Counter[str](), 0
    async for case in verified_cases(store, tenant_of(store.keys, who)):
        if agent not in (None, case.agent):
            continue
        whole = case.model_dump(mode="json", exclude_defaults=True)
        # The policy for storing too, as it may be stricter now than when the run was stored.
        stored = screen(profile.privacy.stored, {key: whole[key] for key in ("input", "expect")})
        leaving = screen(profile.privacy.external, stored.value)
        if stored.refused or leaving.refused:
            held += 1
            continue
        redacted.update(stored.counts)
        redacted.update(leaving.counts)
        names.append(case.id)
        lines.append(orjson.dumps(whole | leaving.value, option=orjson.OPT_APPEND_NEWLINE))
    facts, body = deed(store, who, cases=names, held_back=held, redactions=dict(redacted))
    await store.append(Draft("feedback-export", None, facts | {"count": len(names)}, body))
    return b"".join(lines), held
