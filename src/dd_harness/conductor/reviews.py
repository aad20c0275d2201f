"""Reviews: how stewards find, see, claim and decide what was referred."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.base.room import Page
from dd_harness.checks.redaction import screen_request
from dd_harness.checks.second_person import Assurance, second_person
from dd_harness.conductor import sealing
from dd_harness.conductor.approvals import lapsed, pending_review, reviews_of
from dd_harness.conductor.opening import Present, present, profile_changes
from dd_harness.conductor.pauses import is_paused
from dd_harness.conductor.recorder import REFERRED
from dd_harness.domain.answer import answer_text, beside_text, this_turn
from dd_harness.domain.events import Agent
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.domain.request import Request
from dd_harness.ledger import kinds, listing
from dd_harness.ledger.kinds import CLAIM, DECISION, REFERRAL
from dd_harness.ledger.listing import State
from dd_harness.ledger.receipts import asked_in
from dd_harness.ledger.record import WAITING, WORKING, Record
from dd_harness.ledger.store import Conflict, Query, Row, Store
from dd_harness.ledger.view import View, view
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json

Standing = Literal["waiting", "approved", "rejected", "expired", "cancelled"]


class ReviewSummary(BaseModel):
    """A review without the request's content. An erased one keeps only ids, states and times."""

    invocation_id: str
    agent_id: str
    review: Standing = Field(description="What became of the run's newest referral.")
    state: State = Field(description="The state of the run.")
    problem: str | None = Field(description="The slug of the run's problem, if it failed.")
    stage: Literal["request", "result"] | None
    reason: str | None = Field(description="Why it was referred, in the profile's words.")
    asked_at: str
    expires_at: str
    acting_for: ActingFor | None
    claimed_by: ActingFor | None
    changed: list[str] = Field(description="What changed after an approval, which so lapsed.")
    profile_changed: bool = Field(description="In a part that governs this call, since it waits.")
    why_not: str | None = Field(description="Why the viewer cannot decide; null if they can.")


class ReviewPage(BaseModel):
    items: list[ReviewSummary]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class Turn(BaseModel):
    invocation_id: str
    asked: dict[str, Any] | list[dict[str, Any]] | None = Field(
        description="The input, or the parts of a message to a plain agent. Null once erased."
    )
    answered: dict[str, Any] | list[dict[str, Any]] | None = Field(
        description="As the caller got it: a plain agent's parts, or else `outcome` and `payload`."
    )


class Review(ReviewSummary):
    earlier: list[Turn] = Field(description="The conversation's turns before, oldest first.")
    earlier_omitted: int = Field(description="How many runs it had before those.")
    parent: str | None = Field(description="The run of which this is a step or a child.")
    tool_of: str | None = Field(description="Of a tool call: the agent that asks for it.")
    led_by: dict[str, Any] | None = Field(
        description="The request that led to this one: its `invocation_id`, `agent_id` and `input`."
    )
    grounds: list[str]
    binds: dict[str, Any] | None = Field(description="What an approval is of.")
    changes: list[str] = Field(
        description="What governs the call and has changed since it waits. Overseers only."
    )
    accept: str | None = Field(description="If there are `changes`, an approval must repeat this.")
    input: dict[str, Any] | None
    parts: list[dict[str, Any]] | None = Field(description="Of a message to an agent as itself.")
    metadata: dict[str, Any] | None = Field(description="Of the message and of its request.")
    project: str | None
    project_as_asked: dict[str, Any] | None = Field(
        description="The summary that the agent gets. The project may have changed since."
    )
    decisions: list[dict[str, Any]]
    held: dict[str, Any] | None = Field(description="The held result. Overseers only.")
    assessment: dict[str, Any] | None = Field(description="The assessor's. Overseers only.")


def summary_of(record: Record, seen: View, profile_changed: bool, why_not: str | None) -> Json:
    """A `ReviewSummary` of a run that was referred."""
    referral, claim = record.of_kind(REFERRAL)[-1], claim_on(record)
    review = referral.body["review"] if referral.body else None
    return {
        "invocation_id": record.id,
        "agent_id": seen.agent_id,
        "review": _standing(record),
        "state": record.state,
        "problem": record.problem,
        "stage": review["stage"] if review else None,
        "reason": review["reason"] if review else None,
        "asked_at": referral.at,
        "expires_at": referral.facts["expires"],
        "acting_for": seen.acting_for,
        "claimed_by": claim["by"] if claim else None,
        "changed": _changed(record),
        "profile_changed": profile_changed,
        "why_not": why_not,
    }


def particulars_of(record: Record, seen: View) -> Json:
    """What a `Review` has beyond its summary."""
    referral, request = record.referral, seen.request or {}
    asked = referral.body if referral else None
    overseen = asked if seen.withheld is not None else None
    held = overseen["held"] if overseen else None
    if overseen and held and seen.is_plain:  # its messages on the way are released with its answer
        held = {**held, "messages": overseen["reply"].get("history", [])}
    return {
        "parent": seen.parent,
        "tool_of": request.get("tool_of"),
        "grounds": asked["review"]["grounds"] if asked else [],
        "binds": asked["review"]["binds"] if asked else None,
        "input": request.get("input"),
        "parts": request.get("message", {}).get("parts"),
        "metadata": (Request(**request).metadata or None) if request else None,
        "project": request.get("project"),
        "project_as_asked": request.get("options", {}).get("project"),
        "decisions": reviews_of(record.entries),
        "held": held,
        "assessment": overseen["assessment"] if overseen else None,
    }


def claim_on(record: Record) -> kinds.ClaimBody | None:
    last = CLAIM.of(record.entries[-1])
    return last.body if last and last.body and last.body["until"] > stamp() else None


def _standing(record: Record) -> Standing:
    last = next(e for e in reversed(record.entries) if e.kind in (REFERRAL, DECISION))
    if decision := DECISION.of(last):
        return "approved" if decision.facts["decision"] == "approve" else "rejected"
    if record.state == WAITING and record.of_kind(REFERRAL)[-1].facts["expires"] > stamp():
        return "waiting"
    return "cancelled" if record.state == "canceled" else "expired"


def _changed(record: Record) -> list[str]:
    """Why the approval before the newest referral did not serve."""
    referral = record.of_kind(REFERRAL)[-1]
    before = reviews_of(record.entries[: record.entries.index(referral)])
    review = referral.body["review"] if referral.body else None
    if not (before and review) or before[-1]["stage"] != review["stage"]:
        return []
    return lapsed(before[-1]["binds"], review["binds"])


CLAIM_S = 1800
MAX_EARLIER = 20
Decision = Literal["approve", "reject"]

_CLOSED = [state for state in get_args(listing.State) if state != WAITING]


class ReviewSearch(listing.Paging):
    """Which reviews, and which page of them."""

    state: Literal["waiting", "closed", "all"] = Field(
        "waiting", description="`closed`: decided, expired or cancelled."
    )
    agent: listing.Name | None = Field(None, description="The agent's id.")
    principal: listing.Name | None = Field(None, description="The id or name of whoever asked.")
    since: listing.Moment | None = Field(None, description="Runs begun at or after this.")
    until: listing.Moment | None = Field(None, description="Runs begun before this.")


class Reviews:
    def __init__(
        self,
        store: Store,
        profile: Callable[[], Profile],
        go_on: Callable[[Record], Awaitable[None]],
        callee: Callable[[str, str | None], Agent | None],
    ) -> None:
        self._store = store
        self._profile = profile
        self._go_on = go_on
        self._callee = callee

    async def page(self, viewer: Principal, search: ReviewSearch) -> Json:
        """A `ReviewPage`. The queue comes oldest first, and any other list newest first."""
        filters = listing.Filters(**search.model_dump(exclude={"state", "limit", "cursor"}))
        query = await listing.query_for(self._store, viewer, filters)
        queue = search.state == "waiting"
        if query.states is None and search.state != "all":
            query = replace(query, states=[WAITING] if queue else _CLOSED)
        query = replace(query, tag=REFERRED)

        async def describe(row: Row) -> Json | None:
            await asyncio.sleep(0)  # a page of large runs must not hold up calls
            record = await self.referred(row.id, viewer)
            approved_earlier = queue and is_paused(record)  # a workflow
            return None if approved_earlier else await self._summary(record, viewer)

        order: listing.Order = "oldest" if queue else "newest"
        return await listing.page_of(self._store, viewer, query, search, order, describe)

    async def referred(self, invocation_id: str, viewer: Principal) -> Record:
        """A run that was referred, if the viewer may see it."""
        record = await listing.load(self._store, viewer, invocation_id)
        if not record or not view(self._store, record, viewer) or not record.referral:
            raise Refused("not-found", "there is no review with this id")
        return record

    async def describe(self, record: Record, viewer: Principal) -> Json:
        """A `Review`: what is asked, by whom and why, and whether this viewer may decide it."""
        seen = self._seen(record, viewer)
        now = await self._present(record) if _waits(record) and seen.withheld is not None else None
        news = {"changes": now.changes if now else [], "accept": now.token if now else None}
        context = await self._context(record, viewer)
        review = await self._summary(record, viewer) | particulars_of(record, seen) | news | context
        if record.kind == "tool" and review["why_not"] is None:
            review["input"] = await self._arguments(record)
        return review

    async def _arguments(self, record: Record) -> Json:
        """As the tool will get them, which the privacy gate may make unlike those on record."""
        tool = self._callee(record.agent_id, record.tool_of)
        asked = await sealing.request_of(self._store, record, tool) or record.request
        external = tool is not None and tool.options.boundary == "external"
        return (await screen_request(self._profile().privacy, asked, external)).sent.input

    async def _context(self, record: Record, viewer: Principal) -> Json:
        """The topmost run above this one, which a person asked for, and the turns before that."""
        store, top, led_by = self._store, record, None
        while top.parent and (above := await Record.load(store, top.parent)):
            top = above
        seen = view(store, top, viewer) if top is not record else None
        if seen and seen.request:
            led_by = {"invocation_id": seen.id, "agent_id": seen.agent_id}
            led_by["input"] = seen.request["input"]
        (row,) = await store.runs(Query(id=top.id))
        talk = Query(owner=row.owner, context=row.context)
        before = [one async for one in listing.rows(store, talk, after=row) if not one.parent]
        earlier, filling = list[Json](), Page(MAX_EARLIER)
        for one in before[:MAX_EARLIER]:
            turn = _turn(await listing.find(store, viewer, one.id, alone=True))
            if not filling.has_room_for(turn):
                break
            earlier.insert(0, turn)
        return {"led_by": led_by, "earlier": earlier, "earlier_omitted": len(before) - len(earlier)}

    async def claim(self, invocation_id: str, steward: Principal, release: bool = False) -> Record:
        """Keep other stewards off a review for a while, or let go of it."""

        async def write(record: Record, _: Assurance) -> Record:
            if release and not claim_on(record):
                return record
            until = stamp(now() + timedelta(seconds=0 if release else CLAIM_S))
            draft = CLAIM.draft({}, {"by": steward.acting_for(), "until": until}, record.id)
            return await record.extended(self._store, draft)

        return await self._act(invocation_id, steward, write)

    async def decide(
        self,
        invocation_id: str,
        steward: Principal,
        decision: Decision,
        reason: str,
        asked_at: str | None = None,
        accept: str | None = None,
    ) -> Record:
        """Of two decisions at once one stands. The run then goes on by itself.

        `asked_at` names the referral that the steward read, since a run may wait more than once.
        `accept` names the changes that they read, if what governs the call has changed since.
        """
        if not reason.strip():
            raise Refused("invalid-params", "a decision needs a reason")

        async def write(record: Record, assurance: Assurance) -> Record:
            if asked_at is not None and not _names_last_referral(asked_at, record):
                raise Refused("review-closed", "the run has been referred again; look at it again")
            verdict: kinds.Verdict = {
                "decision": decision,
                "reason": reason,
                "by": steward.acting_for(),
                "second_person": assurance,
            }
            if decision == "reject":
                return await self._decide(record, verdict)
            approved = await self._approving(record, accept)
            if approved.changes:
                verdict["accepted"] = approved.changes
            return await self._decide(record, verdict, approved.binds)

        decided = await self._act(invocation_id, steward, write)
        with suppress(Refused):  # the decision stands, and the next sweep acts on it
            await self._go_on(decided)
        return await self.referred(invocation_id, steward)

    async def record(self, record: Record, decision: kinds.Verdict) -> Record:
        """The assessor's decision. It gives way to whoever has touched the review first."""
        try:
            return await self._decide(record, decision)
        except Conflict:
            return record

    async def _approving(self, record: Record, accept: str | None) -> Present:
        """An approval binds the present, so the steward must have seen how that differs."""
        now = await self._present(record)
        if now.changes and accept != now.token:
            told = f"since this was referred, these have changed: {'; '.join(now.changes)}"
            remedy = f"to approve it as it now stands, add `accept` (--accept {now.token})"
            raise Refused("review-changed", f"{told}. Nothing was decided; {remedy}")
        return now

    async def _present(self, record: Record) -> Present:
        agent = self._callee(record.agent_id, record.tool_of)
        return await present(self._store, record, self._profile(), agent)

    async def _decide(
        self, record: Record, verdict: kinds.Verdict, binds: kinds.Binding | None = None
    ) -> Record:
        review = pending_review(record)
        facts: kinds.DecisionFacts = {
            "state": WORKING,
            "status": None,
            "expires": None,
            "decision": verdict["decision"],
            "use_by": stamp(now() + timedelta(seconds=self._profile().approval_expires_s)),
        }
        body: kinds.DecisionBody = {
            "stage": review["stage"],
            "binds": binds or review["binds"],
            **verdict,
            "at": stamp(),
        }
        return await record.extended(self._store, DECISION.draft(facts, body, record.id))

    async def _act(
        self,
        invocation_id: str,
        steward: Principal,
        write: Callable[[Record, Assurance], Awaitable[Record]],
    ) -> Record:
        """The loser of a race is told what it lost to. It never acts on a later referral."""
        record = await self.referred(invocation_id, steward)
        with suppress(Conflict):
            return await write(record, self._check(record, steward))
        self._check(await self.referred(invocation_id, steward), steward)
        raise Refused("review-closed", "the review has just changed; look at it again")

    def _check(self, record: Record, steward: Principal) -> Assurance:
        if not _waits(record):
            raise Refused("review-closed", "the review has been decided, cancelled or has expired")
        assurance = second_person(steward, "steward", record.principal)
        if (claim := claim_on(record)) and claim["by"]["principal_id"] != steward.id:
            held = f"{claim['by']['name']} has claimed this review until {claim['until']}"
            raise Refused("review-claimed", held)
        return assurance

    async def _summary(self, record: Record, viewer: Principal) -> Json:
        try:
            self._check(record, viewer)
            why_not = None
        except Refused as refused:
            why_not = refused.detail
        changed = _waits(record) and await profile_changes(self._store, record, self._profile())
        return summary_of(record, self._seen(record, viewer), bool(changed), why_not)

    def _seen(self, record: Record, viewer: Principal) -> View:
        seen = view(self._store, record, viewer)
        assert seen, "`referred` gives only what the viewer may see"
        return seen


def _turn(seen: View) -> Json:
    answered: Json | list[Json] | None = None
    if seen.output:
        turn = this_turn(seen.output, seen.earlier.get("artifacts", ()))
        text = answer_text(turn)
        answered = ([{"text": text}] if text else []) + beside_text(turn.parts)
    elif seen.document:
        answered = {name: seen.document.get(name) for name in ("outcome", "payload")}
    asked = asked_in(Request(**seen.request)) if seen.request else None
    return {"invocation_id": seen.id, "asked": asked, "answered": answered}


def _names_last_referral(asked_at: str, record: Record) -> bool:
    """A time to the second will do, unless an earlier referral has it too."""
    referrals = record.of_kind(REFERRAL)
    return [one for one in referrals if asked_at in (one.at, f"{one.at[:19]}Z")] == referrals[-1:]


def _waits(record: Record) -> bool:
    if record.state != WAITING or record.erased or is_paused(record):
        return False
    return (record.expires or "") > stamp()
