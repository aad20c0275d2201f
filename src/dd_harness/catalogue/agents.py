"""An agent's entry, from its card and the profile's terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from dd_harness.agents.cards import MESSAGE_SCHEMAS, Card, Spec
from dd_harness.agents.events import Agent
from dd_harness.catalogue.vocabulary import (
    IDENTIFIERS,
    LINTER,
    PRIVACY,
    SOURCE_CHECK,
    Check,
    Entry,
)
from dd_harness.identity.principal import Principal
from dd_harness.models.targets import Target, model_call_of, reachable
from dd_harness.policy.profile import Terms
from dd_harness.runs.snapshot import Snapshot
from dd_harness.sources.table import Source
from dd_harness.workflows.agent import Workflow
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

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
        return bool(self.spec or self.agent.options.grant)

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
        return [source for source in given if source.pattern and self.terms.identifiers != "off"]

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
            yield Check(by=LINTER, rules=["G0", "E1", *MODE_RULES[mode], "Q1"])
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
    return source.pin.model_dump(mode="json", include=shown)


def _target(target: Target) -> Json:
    """Where it is, and the path of a callable, are the operator's business."""
    shown = {key: value for key, value in target.describe().items() if key != "host"}
    return shown | {"model": target.model}


def rules_pack(snapshot: Snapshot) -> Json:
    return _logic("rules", snapshot.profile.ref, snapshot.profile.digest)


def _logic(kind: str, name: str, digest: str) -> Json:
    return {"kind": kind, "name": name, "hash": digest}
