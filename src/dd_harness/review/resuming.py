"""What a run that has waited takes from the ledger, and what it takes from the present."""

from dd_harness.agents.cards import Card
from dd_harness.review.approvals import last_referral
from dd_harness.runs.record import Record
from dd_harness.runs.recorder import document_key
from dd_harness.store.protocol import Reader
from dd_sdk.documents import Json


async def answering_card(store: Reader, record: Record) -> Card | None:
    """The card of the agent that gave a held answer. It may be down or upgraded by now."""
    referral = last_referral(record)
    if referral is None or "reply" not in (referral.body or {}):
        return None
    document = await _document(store, record.opening["card_digest"])
    return Card.of(document) if document else None


async def _document(store: Reader, digest: str) -> Json:
    entry = await store.holder(document_key(digest))
    return (entry.body if entry else None) or {}
