"""Builds a conductor for a test."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import dd_sdk
from dd_harness.agents.events import Agent
from dd_harness.agents.local import LocalAgent
from dd_harness.agents.registry import AgentOptions
from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError
from dd_harness.files import PRIVATE, private_directory
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Profile
from dd_harness.runs.slots import Limits
from dd_harness.settings import Settings, assemble, open_store
from dd_harness.snapshots import in_effect, snapshot_of
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Pin
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

TEST_PRINCIPAL = Principal("urn:dd-harness:test-principal", "Test principal")

PERMISSIVE: Mapping[str, Any] = {"profile_id": "permissive", "version": 1}
"""Permits every agent given to `make_conductor`, since it has no `agents` of its own."""
RESTRICTIVE: Mapping[str, Any] = {"profile_id": "restrictive", "version": 1, "agents": {}}
"""Permits nothing."""

_OF_A_CONDUCTOR = (
    Limits.model_fields.keys()
    | {"agents", "models", "workflows", "require_release", "review_webhook", "harness_url"}
    | {"keys_dir", "database_url", "replica_timeout_s", "projects_dir", "write_crate"}
    | {"principal_id", "principal_name", "principal_kind"}
)
"""The settings that take effect with no server or command."""


def in_process(agent: dd_sdk.Agent, **options: Any) -> Agent:
    """A `dd_sdk` agent with no server. `options` are keys of `agents.yaml`, such as `timeout_s`."""
    return LocalAgent(agent, AgentOptions(**options))


def make_conductor(
    runs_dir: Path | str,
    *agents: dd_sdk.Agent | Agent,
    profile: Mapping[str, Any] | Path = PERMISSIVE,
    sources: Mapping[str, Iterable[Json] | Json] | Path | None = None,
    **settings: Any,
) -> Conductor:
    """A conductor that acts for `TEST_PRINCIPAL`. Use it as `async with`.

    `profile` is a file or what one would hold. `sources` is a `sources.yaml`, or maps each snapshot
    ref to its records (with ids in `id`), or to `{"records": […]}` and further keys of a pin.
    `settings` are keys of `harness.yaml`.
    """
    who = {"principal_id": TEST_PRINCIPAL.id, "principal_name": TEST_PRINCIPAL.name}
    configured = Settings(
        runs=Path(runs_dir), **({} if "principal_id" in settings else who) | settings
    )
    if idle := sorted(settings.keys() - _OF_A_CONDUCTOR):
        raise HarnessError(
            f"{idle[0]} does nothing in make_conductor", "test it on `dd-harness serve`"
        )
    configured.check_in_effect()
    runs = configured.path("runs")
    own = [in_process(agent) if isinstance(agent, dd_sdk.Agent) else agent for agent in agents]
    if isinstance(profile, Path):
        rules = Profile.load(profile)
    else:
        everyone = {agent.name: getattr(agent, "action_class", "advise") for agent in own}
        rules = Profile.model_validate({"agents": everyone, **profile})
    if isinstance(sources, Path):
        pinned = Sources.load(sources, runs / "cache")
    else:
        pinned = Sources(_pin(ref, given, runs / "cache") for ref, given in (sources or {}).items())
    snapshot = in_effect(snapshot_of(configured, rules, pinned, own))
    snapshot = replace(snapshot, require_release=configured.require_release)
    return assemble(configured, lambda: snapshot, snapshot, open_store(configured))


def _pin(ref: str, given: Iterable[Json] | Json, cache: Path) -> Source:
    keys: Json = dict(given) if isinstance(given, dict) else {"records": given}
    lines = b"".join(canonical(record) + b"\n" for record in keys.pop("records"))
    digest = hashlib.sha256(lines).hexdigest()
    private_directory(cache)
    (path := cache / f"{digest}.records").touch(PRIVATE)
    path.write_bytes(lines)
    pin = {"snapshot_refs": [ref], "path": path, "id_field": "id", "sha256": digest}
    return Source(Pin.model_validate(pin | keys), cache)
