"""What a run's own entries say of its reviews. No I/O."""

from collections.abc import Sequence

from dd_harness.agents.cards import Card
from dd_harness.case import Case
from dd_harness.runs.record import Record
from dd_harness.runs.request import Request
from dd_harness.store.entries import Entry
from dd_sdk.documents import Json


def binding(case: Case, request: Request) -> Json:
    """What an approval is of. If any of it changes, the run is referred again."""
    card = case.card if isinstance(case.card, Card) else None
    return {
        "request_digest": request.digest(),
        "agent_version": card.version if card else None,
        "policy_digest": case.profile.digest,
    }


def last_referral(record: Record) -> Entry | None:
    return next(reversed(record.of_kind("referral")), None)


def unspent_decision(record: Record) -> Entry | None:
    """The decision that the run has yet to act on. Whatever the run writes next spends it."""
    last = record.entries[-1]
    return last if last.kind == "decision" else None


def approved_stages(record: Record, bound: Json) -> tuple[str, ...]:
    decision = unspent_decision(record)
    said = (decision.body if decision else None) or {}
    if said.get("decision") != "approve":
        return ()
    if said["stage"] == "request":
        return ("request",) if said["binds"] == bound else ()
    # The agent has answered already, so the request is past asking about.
    return ("request", "result") if said["binds"] == bound else ("request",)


def reviews_of(entries: Sequence[Entry]) -> list[Json]:
    """The decisions, as an envelope names them."""
    return [entry.body for entry in entries if entry.kind == "decision" and entry.body]
