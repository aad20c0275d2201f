"""A gate's entry, from those of the agents that it checks."""

from collections.abc import Iterable

from dd_harness.catalogue.agents import Known, rules_pack
from dd_harness.catalogue.vocabulary import (
    IDENTIFIERS,
    LINTER,
    PRIVACY,
    SOURCE_CHECK,
    Check,
    Entry,
    LogicPath,
)
from dd_harness.runs.snapshot import Snapshot
from dd_sdk.documents import Json

GATES = {
    LINTER: ("Checks a contract agent's account of its run.", "AgentResult", "Finding"),
    SOURCE_CHECK: ("Compares each cited record with its pinned copy.", "Evidence", "SourceCheck"),
    IDENTIFIERS: ("Looks up the identifiers in an agent's answer.", "Message", "Finding"),
    PRIVACY: ("Redacts or refuses personal data and secrets.", "Message", "Redactions"),
}


def gate_entry(name: str, agents: list[Entry], snapshot: Snapshot) -> Entry:
    description, consumes, emits = GATES[name]
    checked = [agent for agent in agents if name in agent.applied_layers]
    packs = {pack["sha256"]: pack for agent in checked for pack in agent.knowledge_packs}
    reads = {SOURCE_CHECK: "sha256", IDENTIFIERS: "id_pattern"}.get(name)
    privacy = snapshot.profile.privacy
    rules = {"external": privacy.external.actions, "stored": privacy.stored.actions}
    return Entry(
        name=name,
        kind="gate",
        tier="deterministic",
        description=description,
        consumes=[consumes],
        emits=[emits],
        logic_paths=[LogicPath(name=consumes, model_call="none", emits=[emits])],
        knowledge_packs=[pack for pack in packs.values() if reads and pack[reads]],
        logic_packs=[rules_pack(snapshot)],
        privacy_boundaries=rules if name == PRIVACY else {},
        **_use_of(name, agents),
    )


def guard_entry(name: str, known: Known | None, agents: list[Entry]) -> Entry:
    """The agent's own entry, as the gate that the profile makes of it."""
    gate = {"name": f"guard:{name}", "kind": "gate", "tier": "judgement"}
    own: Json = dict(known.entry()) if known else {"available": False}
    own["applied_layers"] = [x for x in own.get("applied_layers", []) if not x.startswith("guard:")]
    return Entry.model_validate(own | gate | _use_of(gate["name"], agents))


def _use_of(gate: str, agents: list[Entry]) -> Json:
    def distinct(checks: Iterable[Check]) -> list[Check]:
        return list({(c.mode, *c.rules): c for c in checks if c.by == gate}.values())

    return {
        "applies_to": [agent.name for agent in agents if gate in agent.applied_layers],
        "input_verification": distinct(c for a in agents for c in a.input_verification),
        "output_verification": distinct(c for a in agents for c in a.output_verification),
    }
