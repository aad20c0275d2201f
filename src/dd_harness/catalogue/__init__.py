"""Every agent and gate in one vocabulary, derived from the snapshot that runs use."""

import asyncio

from dd_harness.agents.cards import Card
from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.catalogue.agents import Known
from dd_harness.catalogue.gates import GATES, gate_entry, guard_entry
from dd_harness.catalogue.vocabulary import Catalogue
from dd_harness.identity.principal import Principal
from dd_harness.runs.snapshot import Snapshot

__all__ = ["Catalogue", "describe"]

PATIENCE_S = 2.0
"""How long the catalogue waits for an agent's card."""


async def describe(snapshot: Snapshot, caller: Principal) -> Catalogue:
    profile = snapshot.profile
    guards = {guard.agent for terms in profile.agents.values() for guard in terms.guards}
    agents = [a for name, a in snapshot.agents.items() if name in profile.agents or name in guards]
    cards = await asyncio.gather(*map(_card, agents))
    known = {a.name: Known(snapshot, caller, a, c) for a, c in zip(agents, cards, strict=True)}
    entries = [one.entry() for name, one in known.items() if name in profile.agents]
    gates = [gate_entry(name, entries, snapshot) for name in GATES]
    gates += (guard_entry(name, known.get(name), entries) for name in sorted(guards))
    return Catalogue(
        items=entries + gates, policy_bundle_ref=profile.ref, policy_digest=profile.digest
    )


async def _card(agent: Agent) -> Card | None:
    try:
        async with asyncio.timeout(PATIENCE_S):
            return await agent.card()
    except (AgentFailed, TimeoutError):
        return None
