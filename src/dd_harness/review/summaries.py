"""What a steward or a requester is shown of a review. No I/O."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from dd_harness.clock import stamp
from dd_harness.review.approvals import lapsed, last_referral, reviews_of
from dd_harness.runs.listing import State
from dd_harness.runs.record import WAITING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.view import View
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


class Review(ReviewSummary):
    parent: str | None = Field(description="The run of which this is a step or a child.")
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
    referral, claim = record.of_kind("referral")[-1], claim_on(record)
    review = (referral.body or {}).get("review", {})
    return {
        "invocation_id": record.id,
        "agent_id": seen.agent_id,
        "review": _standing(record),
        "state": record.state,
        "problem": record.facts.get("problem"),
        "stage": review.get("stage"),
        "reason": review.get("reason"),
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
    referral, request = last_referral(record), seen.request or {}
    asked = (referral.body if referral else None) or {}
    overseen = asked if seen.withheld is not None else {}
    held = overseen.get("held")
    if held and seen.is_plain:  # its messages on the way are released with its answer
        held = {**held, "messages": asked["reply"].get("history", [])}
    return {
        "parent": seen.parent,
        "grounds": asked.get("review", {}).get("grounds", []),
        "binds": asked.get("review", {}).get("binds"),
        "input": request.get("input"),
        "parts": request.get("message", {}).get("parts"),
        "metadata": (Request(**request).metadata or None) if request else None,
        "project": request.get("project"),
        "project_as_asked": request.get("options", {}).get("project"),
        "decisions": reviews_of(record.entries),
        "held": held,
        "assessment": overseen.get("assessment"),
    }


def claim_on(record: Record) -> Json | None:
    last = record.entries[-1]
    claim = last.body if last.kind == "claim" else None
    return claim if claim and claim["until"] > stamp() else None


def _standing(record: Record) -> Standing:
    last = next(e for e in reversed(record.entries) if e.kind in ("referral", "decision"))
    if last.kind == "decision":
        return "approved" if last.facts["decision"] == "approve" else "rejected"
    if record.state == WAITING and last.facts["expires"] > stamp():
        return "waiting"
    return "cancelled" if record.state == "canceled" else "expired"


def _changed(record: Record) -> list[str]:
    """Why the approval before the newest referral did not serve."""
    referral = record.of_kind("referral")[-1]
    before = reviews_of(record.entries[: record.entries.index(referral)])
    review = (referral.body or {}).get("review")
    if not (before and review) or before[-1]["stage"] != review["stage"]:
        return []
    return lapsed(before[-1]["binds"], review["binds"])
