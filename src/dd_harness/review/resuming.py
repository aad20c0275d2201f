"""What a run that has waited takes from the ledger, and what it takes from the present."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.agents.remote import RemoteAgent
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Profile
from dd_harness.review.approvals import bound_to, governing, last_referral
from dd_harness.runs.record import Record
from dd_harness.runs.recorder import document_key
from dd_harness.store.protocol import Reader
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

CARD_S = 3
"""How long a steward waits to learn an agent's version."""


async def answering_card(store: Reader, record: Record) -> Card | None:
    """The card of the agent that gave a held answer. It may be down or upgraded by now."""
    referral = last_referral(record)
    if referral is None or "reply" not in (referral.body or {}):
        return None
    document = await _document(store, record.opening["card_digest"])
    return Card.of(document) if document else None


@dataclass(frozen=True)
class Present:
    """What an approval would bind now, and how that differs from what was referred."""

    binds: Json
    changes: list[str]

    @property
    def token(self) -> str | None:
        """Names what a steward accepts, so that a later change is not accepted unseen."""
        bound = self.binds["agent_version"], self.binds["terms_digest"]
        return content_hash(bound)[:12] if self.changes else None


async def present(store: Reader, record: Record, profile: Profile, agent: Agent | None) -> Present:
    review = record.ending["review"]
    then, changes = review["binds"], await profile_changes(store, record, profile)
    version = was = then["agent_version"]
    if agent and review["stage"] == "request":  # a held answer stays that of its version
        with suppress(AgentFailed, TimeoutError):  # the run will find it down, and say so
            async with asyncio.timeout(CARD_S):
                asking = agent.fresh_card() if isinstance(agent, RemoteAgent) else agent.card()
                version = (await asking).version
    if version != was:
        changes.append(f"the agent's version, from {was} to {version}")
    return Present(then | bound_to(profile, *_call(record)) | {"agent_version": version}, changes)


async def profile_changes(store: Reader, record: Record, profile: Profile) -> list[str]:
    """Of a run that waits: which of the parts that govern it are not as they were."""
    digest = record.ending["review"]["binds"]["policy_digest"]
    if digest == profile.digest:
        return []
    try:
        then = governing(Profile.model_validate(await _document(store, digest)), *_call(record))
    except ValueError:
        return ["the profile"]
    return [part for part, now in governing(profile, *_call(record)).items() if then[part] != now]


def _call(record: Record) -> tuple[str, Principal]:
    return record.facts["agent"], Principal.restored(record.opening["principal"])


async def _document(store: Reader, digest: str) -> Json:
    entry = await store.holder(document_key(digest))
    return (entry.body if entry else None) or {}
