"""The catalogue: every agent and gate of a snapshot, in one vocabulary."""

import asyncio
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import BaseModel, Field

from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.card import MESSAGE_SCHEMAS, Card, Spec
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Terms
from dd_harness.sources.table import Source
from dd_harness.upstream.models import ModelCall, Target, model_call_of, reachable
from dd_harness.workflows.agent import Workflow
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

LINTER, SOURCE_CHECK = "gate:grounding-linter", "gate:source-check"
IDENTIFIERS, CLAIMS, PRIVACY = "gate:identifiers", "gate:claims", "gate:privacy"


class Check(BaseModel):
    by: str = Field(description="`profile`, `schema`, `steward`, or the name of a gate.")
    rules: list[str] = []
    mode: Literal["enforce", "observe"] = "enforce"


class LogicPath(BaseModel):
    name: str = Field(description="The schema class that takes this path.")
    model_call: ModelCall
    emits: list[str]


class Entry(BaseModel):
    name: str
    kind: Literal["agent", "workflow", "gate"]
    tier: Literal["witnessed", "contract", "plain", "unknown", "deterministic", "judgement"]
    description: str | None = None
    version: str | None = None
    available: bool = Field(True, description="False if the agent's card cannot be had.")
    action_class: str | None = None
    applies_to: list[str] = Field([], description="For a gate, the agents that it checks.")
    applied_layers: list[str] = []
    consumes: list[str] = []
    emits: list[str] = []
    logic_paths: list[LogicPath] = []
    knowledge_packs: list[Json] = []
    logic_packs: list[Json] = []
    model_io: Json | None = None
    model_targets: list[Json] = []
    input_verification: list[Check] = []
    output_verification: list[Check] = []
    privacy_boundaries: Json = {}
    workflow: Json | None = None
    prompt_sets: list[Json] = []
    knowledge_flow: Json | None = None
    model_fit: Json | None = None


class Catalogue(BaseModel):
    items: list[Entry]
    policy_bundle_ref: str
    policy_digest: str


MODE_RULES = {
    "retrieval": ("G1", "G2", "G3", "G4"),
    "input_only": ("R1", "R2", "R3"),
    "none": ("R1", "R2", "R3", "N1"),
    "delegation": ("D1", "D2", "D3"),
}


@runtime_checkable
class SelfDescribing(Protocol):
    def catalogue_entry(self) -> Json:
        """Its `kind` and `workflow`. Any other key is ignored: the harness derives the rest."""


@dataclass(frozen=True)
class Known:
    """One agent, as one caller may know it."""

    snapshot: Snapshot
    caller: Principal
    agent: Agent
    card: Card | None

    @property
    def spec(self) -> Spec | None:
        return self.card.spec if self.card else None

    @property
    def terms(self) -> Terms:
        as_guard = Terms(action_class=self.spec.action_class if self.spec else "guard")
        return self.snapshot.profile.agents.get(self.agent.name, as_guard)

    @property
    def granted(self) -> bool:
        return bool(self.spec or self.agent.options.grant or self.agent.options.key_value)

    def entry(self) -> Entry:
        terms, models = self.terms, self.snapshot.models
        call = model_call_of(terms, self.card, models)
        targets = reachable(terms, self.card, models) if self.granted or not self.card else []
        accepts, emits = self._schemas()
        before, after = list(self._before(targets)), list(self._after())
        layers = [check.by for check in (*before, *after)]
        prompts = self._prompts(targets)
        fields: dict[str, Any] = {
            "name": self.agent.name,
            "kind": "agent",
            "tier": self._tier(),
            "description": self.card and self.card.document.get("description"),
            "version": self.card and self.card.version,
            "available": self.card is not None,
            "action_class": terms.action_class,
            "applied_layers": list(dict.fromkeys([*layers, "ledger"])),
            "consumes": list(accepts),
            "emits": list(emits),
            "logic_paths": [{"name": n, "model_call": call, "emits": list(emits)} for n in accepts],
            "knowledge_packs": [_pack(source) for source in self._sources()],
            "logic_packs": [
                *(_logic("schema", n, content_hash(s)) for n, s in (accepts | emits).items()),
                *(_logic("prompt", prompt["name"], prompt["hash"]) for prompt in prompts),
                rules_pack(self.snapshot),
            ],
            "model_io": self._model_io(targets),
            "model_targets": [_target(target) for target in targets],
            "input_verification": before,
            "output_verification": after,
            "privacy_boundaries": self._boundaries(targets),
            "prompt_sets": prompts,
            "knowledge_flow": self._flow(),
            "model_fit": {
                "model_call": call,
                "boundaries": sorted({target.entry.boundary for target in targets}),
                "without_a_model": {"required": "withheld", "hybrid": "degraded"}.get(call, "same"),
            },
        }
        if isinstance(self.agent, SelfDescribing):
            own = self.agent.catalogue_entry()
            fields |= {name: own[name] for name in ("kind", "workflow") if name in own}
        return Entry.model_validate(fields)

    def _tier(self) -> str:
        if self.spec:
            return "witnessed" if self.terms.witnessed else "contract"
        return "plain" if self.card else "unknown"

    def _schemas(self) -> tuple[Json, Json]:
        if self.spec:
            return dict(self.spec.accepts.declared), dict(self.spec.emits.declared)
        plain = dict(MESSAGE_SCHEMAS.declared) if self.card else {}
        return plain, plain

    def _sources(self) -> list[Source]:
        """Those that its answers may rest on, or are checked against."""
        if self.spec and self.spec.grounding_mode != "retrieval":
            return [s for s in self._watched() if self._may_read(s)]
        given = self.snapshot.sources.of_tenant(self.caller.tenant).only(self.terms.sources)
        used = given if self.granted or not self.card else self._watched()
        return [s for s in used if self._may_read(s)]

    def _may_read(self, source: Source) -> bool:
        return source.pin.scope is None or source.pin.scope in self.caller.scopes

    def _watched(self) -> list[Source]:
        given = self.snapshot.sources.of_tenant(self.caller.tenant).only(self.terms.sources)
        return [one for one in given if one.pin.is_watched and self.terms.identifiers != "off"]

    def _before(self, targets: list[Target]) -> Iterator[Check]:
        profile = self.snapshot.profile
        yield Check(by="profile")
        yield Check(by="schema")
        leaves = self.agent.options.boundary == "external" or any(t.external for t in targets)
        if profile.privacy.stored or (leaves and profile.privacy.external):
            yield Check(by=PRIVACY)
        if self.terms.action_class in profile.actions_requiring_approval:
            yield Check(by="steward")
        yield from self._guards("input")

    def _after(self) -> Iterator[Check]:
        terms = self.terms
        if self.spec:
            mode = self.spec.grounding_mode
            yield Check(by=LINTER, rules=["G0", "E1", *MODE_RULES[mode], "Q1", "F1"])
            if mode == "retrieval" or self.spec.params.get("passes_evidence"):
                lenient = terms.unresolved == "warn"
                yield Check(by=SOURCE_CHECK, rules=["S1", "S2"] if lenient else ["S1", "S2", "S3"])
                if lenient:
                    yield Check(by=SOURCE_CHECK, rules=["S3"], mode="observe")
            yield Check(by="schema")
        if self.card and self._watched():
            yield Check(by=IDENTIFIERS, rules=["T1"], mode=terms.identifiers)
        if terms.model_call in ("none", "required"):
            yield Check(by="profile", rules=["M1"])
        if terms.claims != "off" and (self.granted or self._watched()):
            marks = terms.claims == "mark"
            yield Check(by=CLAIMS, rules=["C1", "C2"], mode="observe" if marks else "enforce")
        yield from self._guards("output")
        if self.snapshot.profile.privacy.stored:
            yield Check(by=PRIVACY)

    def _guards(self, stage: str) -> Iterator[Check]:
        for guard in self.terms.guards:
            if guard.on == stage:
                yield Check(by=f"guard:{guard.agent}", mode=guard.mode)

    def _prompts(self, targets: list[Target]) -> list[Json]:
        return [
            {"name": f"system:{t.name}", "target": t.name, "hash": content_hash(t.constraints)}
            for t in targets
            if t.constraints
        ]

    def _model_io(self, targets: list[Target]) -> Json | None:
        if not targets:
            return None
        return {
            "protocol": "openai-chat-completions",
            "max_calls": self.terms.max_model_calls,
            "max_output_tokens": max(target.entry.max_output_tokens for target in targets),
        }

    def _boundaries(self, targets: list[Target]) -> Json:
        privacy, boundary = self.snapshot.profile.privacy, self.agent.options.boundary
        leaves = boundary == "external" or any(target.external for target in targets)
        return {
            "agent": boundary,
            "models": {target.name: target.entry.boundary for target in targets},
            "caller": "pseudonym" if self.agent.options.pseudonym else "hidden",
            "external": privacy.external.actions if leaves else {},
            "stored": privacy.stored.actions,
        }

    def _may_call(self, name: str) -> bool:
        """A workflow calls what its steps name. Only a step can wait for a steward."""
        profile = self.snapshot.profile
        if isinstance(self.agent, Workflow):
            return name in self.agent.callees
        return profile.agents[name].action_class not in profile.actions_requiring_approval

    def _flow(self) -> Json | None:
        if not self.card:
            return None
        profile, terms = self.snapshot.profile, self.terms
        mode = self.spec.grounding_mode if self.spec else None
        retrieval = "witnessed" if terms.witnessed else "witnessed_or_claimed"
        delegates = [
            agent.name
            for agent in self.snapshot.permitted()
            if mode == "delegation" and profile.max_delegation_depth and agent is not self.agent
            if terms.delegates is None or agent.name in terms.delegates
            if self._may_call(agent.name)
        ]
        return {
            "grounding_mode": mode,
            "grant": self.granted,
            "retrieval": retrieval if mode == "retrieval" else None,
            "delegates": delegates,
        }


def _pack(source: Source) -> Json:
    # Not `origin`, which is often a URL, and perhaps one with a key in it.
    shown = {"snapshot_refs", "sha256", "id_field", "id_pattern", "licence", "date", "scope"}
    return source.pin.model_dump(
        mode="json", include=shown | ({"identifiers"} if source.pin.identifiers else set())
    )


def _target(target: Target) -> Json:
    """Where it is, and the path of a callable, are the operator's business."""
    shown = {key: value for key, value in target.describe().items() if key != "host"}
    return shown | {"model": target.model}


def rules_pack(snapshot: Snapshot) -> Json:
    return _logic("rules", snapshot.profile.ref, snapshot.profile.digest)


def _logic(kind: str, name: str, digest: str) -> Json:
    return {"kind": kind, "name": name, "hash": digest}


GATES = {
    LINTER: ("Checks a contract agent's account of its run.", "AgentResult", "Finding"),
    SOURCE_CHECK: ("Compares each cited record with its pinned copy.", "Evidence", "SourceCheck"),
    IDENTIFIERS: ("Looks up the identifiers in an agent's answer.", "Message", "Finding"),
    CLAIMS: ("Compares each sentence with the run's evidence.", "Message", "Claim"),
    PRIVACY: ("Redacts or refuses personal data and secrets.", "Message", "Redactions"),
}


def gate_entry(name: str, agents: list[Entry], snapshot: Snapshot) -> Entry:
    description, consumes, emits = GATES[name]
    checked = [agent for agent in agents if name in agent.applied_layers]
    packs = {pack["sha256"]: pack for agent in checked for pack in agent.knowledge_packs}
    reads = {SOURCE_CHECK: ["sha256"], IDENTIFIERS: ["id_pattern", "identifiers"]}.get(name, [])
    model_call: ModelCall = "optional" if name == CLAIMS else "none"
    privacy = snapshot.profile.privacy
    rules = {"external": privacy.external.actions, "stored": privacy.stored.actions}
    return Entry(
        name=name,
        kind="gate",
        tier="judgement" if name == CLAIMS else "deterministic",
        description=description,
        consumes=[consumes],
        emits=[emits],
        logic_paths=[LogicPath(name=consumes, model_call=model_call, emits=[emits])],
        knowledge_packs=[pack for pack in packs.values() if any(map(pack.get, reads))],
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
