"""Where stewards claim and decide what was referred."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Literal

from dd_harness.clock import now, stamp
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Profile
from dd_harness.review.approvals import last_referral, reviews_of
from dd_harness.review.second_person import second_person
from dd_harness.runs.record import WAITING, WORKING, Record
from dd_harness.runs.view import OVERSEERS, view
from dd_harness.store.entries import Draft
from dd_harness.store.protocol import Conflict, Store
from dd_sdk.documents import Json

CLAIM_S = 1800
Decision = Literal["approve", "reject"]


class Desk:
    def __init__(
        self,
        store: Store,
        profile: Callable[[], Profile],
        go_on: Callable[[Record], Awaitable[None]],
    ) -> None:
        self._store = store
        self._profile = profile
        self._go_on = go_on

    async def referred(self, invocation_id: str, viewer: Principal) -> Record:
        """A run that was referred, if the viewer may see it."""
        record = await Record.load(self._store, invocation_id) if invocation_id.isascii() else None
        if not record or not view(self._store, record, viewer) or not last_referral(record):
            raise Refused("not-found", "there is no review with this id")
        return record

    def describe(self, record: Record, viewer: Principal) -> Json:
        """What is asked, by whom and why, and whether this viewer may decide it."""
        referral, opening = last_referral(record), record.opening
        asked = (referral.body if referral else None) or {}
        seen, claim = view(self._store, record, viewer), _claim(record)
        try:
            self._check(record, viewer)
            barred = None
        except Refused as refused:
            barred = refused.detail
        review = asked.get("review", {})
        described = {
            "invocation_id": record.id,
            "agent_id": record.facts["agent"],
            "state": record.state,
            **review,
            "asked_at": referral.at if referral else None,
            "acting_for": seen.acting_for if seen else None,
            "input": opening.get("request", {}).get("input"),
            "parts": opening.get("request", {}).get("message", {}).get("parts"),
            "profile_changed": opening.get("policy_digest") != self._profile().digest,
            "claimed_by": claim["by"] if claim else None,
            "decisions": reviews_of(record.entries),
            "why_not": barred,
        }
        if viewer.roles & OVERSEERS:
            described |= {"held": asked.get("held"), "assessment": asked.get("assessment")}
        return described

    async def claim(self, invocation_id: str, steward: Principal, release: bool = False) -> Record:
        """Keep other stewards off a review for a while, or let go of it."""
        record = await self.referred(invocation_id, steward)
        self._check(record, steward)
        until = now() + timedelta(seconds=0 if release else CLAIM_S)
        return await self._add(
            record, "claim", {}, {"by": steward.acting_for(), "until": stamp(until)}
        )

    async def decide(
        self, invocation_id: str, steward: Principal, decision: Decision, reason: str
    ) -> Record:
        """Of two decisions at once one stands. The run then goes on by itself."""
        if not reason.strip():
            raise Refused("invalid-params", "a decision needs a reason")
        record = await self.referred(invocation_id, steward)
        by = {"by": steward.acting_for(), "second_person": self._check(record, steward)}
        decided = await self.record(record, {"decision": decision, "reason": reason, **by})
        await self._go_on(decided)
        return decided

    async def record(self, record: Record, decision: Json) -> Record:
        review = record.ending["review"]
        expires = stamp(now() + timedelta(seconds=self._profile().approval_expires_s))
        body = {"stage": review["stage"], "binds": review["binds"], **decision, "at": stamp()}
        facts = {"state": WORKING, "status": None, "expires": None}
        facts |= {"decision": decision["decision"], "use_by": expires}
        return await self._add(record, "decision", facts, body)

    def _check(self, record: Record, steward: Principal) -> str:
        if "steward" not in steward.roles:
            raise Refused("forbidden", "this needs the role steward")
        if record.state != WAITING or record.facts["expires"] <= stamp():
            raise Refused("review-closed", "the review has been decided, cancelled or has expired")
        assurance = second_person(
            steward, "steward", Principal.restored(record.opening["principal"])
        )
        if (claim := _claim(record)) and claim["by"]["principal_id"] != steward.id:
            held = f"{claim['by']['name']} has claimed this review until {claim['until']}"
            raise Refused("review-claimed", held)
        return assurance

    async def _add(self, record: Record, kind: str, facts: Json, body: Json) -> Record:
        try:
            entry = await self._store.append(
                Draft(kind, record.id, facts, body), expect=record.version
            )
        except Conflict:
            raise Refused("review-closed", "someone else has just acted on this review") from None
        return Record([*record.entries, entry])


def _claim(record: Record) -> Json | None:
    last = record.entries[-1]
    return (
        last.body if last.kind == "claim" and last.body and last.body["until"] > stamp() else None
    )
