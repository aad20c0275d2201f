"""Builds a conductor for a test, and agents that say what the test tells them to."""

import asyncio
import hashlib
import inspect
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

import dd_sdk
from dd_harness.base.errors import HarnessError
from dd_harness.base.files import PRIVATE, private_directory
from dd_harness.build import assemble, in_effect, snapshot_of
from dd_harness.conductor.conductor import Conductor
from dd_harness.conductor.harness import Harness
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, Call, Chunk, Event, Result, Status
from dd_harness.domain.limits import Limits
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.settings import Settings, open_store
from dd_harness.sources.library import Sources
from dd_harness.sources.pins import Pin
from dd_harness.sources.table import Source
from dd_harness.upstream.agents_file import AgentOptions
from dd_harness.upstream.local_agent import LocalAgent
from dd_sdk.contract import AGENT_SPEC, RESULT_ARTIFACT, GroundingMode
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical


class ScriptedAgent:
    """Answers each call with the next of its replies, and with the last one from then on.

    A reply is one of:

    - a dict: the data of a contract agent's `agent-result`, sent as it is;
    - a string: a plain agent's answer;
    - a number: seconds to wait;
    - an event, or an exception to raise;
    - a list of those, played in order;
    - a function of the `Call`, async or not, that gives any of those.

    Without a `grounding_mode` it is a plain agent. `calls` and `cancelled` keep what it was sent.
    """

    def __init__(
        self,
        name: str,
        *replies: Any,
        grounding_mode: GroundingMode | None = None,
        action_class: str = "advise",
        accepts: Json | None = None,
        emits: Json | None = None,
        **options: Any,
    ) -> None:
        self.name = name
        self.action_class = action_class
        self.options = AgentOptions(**options)
        self.calls: list[Call] = []
        self.cancelled: list[str] = []
        self._replies = replies
        spec = {
            "grounding_mode": grounding_mode,
            "action_class": action_class,
            "accepts": accepts or {"Question": {"type": "object"}},
            "emits": emits or {"Answer": {"type": "object"}},
        }
        extensions = [{"uri": AGENT_SPEC, "params": spec}] if grounding_mode else []
        about = {"name": name, "description": "A scripted agent.", "version": "1.0.0"}
        self._card = Card.of({**about, "capabilities": {"extensions": extensions}})

    async def card(self) -> Card:
        return self._card

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        reply = self._replies[min(len(self.calls), len(self._replies) - 1)]
        self.calls.append(call)
        yield Status(
            "working", task_id=call.message.get("taskId", f"{self.name}-{len(self.calls)}")
        )
        if callable(reply):
            reply = reply(call)
            reply = await reply if inspect.isawaitable(reply) else reply
        for step in reply if isinstance(reply, list) else [reply]:
            if isinstance(step, Exception):
                raise step
            if isinstance(step, int | float):
                await asyncio.sleep(step)
            else:
                yield step if isinstance(step, Status | Chunk | Result) else _completed(step)

    async def cancel(self, task_id: str) -> None:
        self.cancelled.append(task_id)

    async def close(self) -> None:
        """Nothing is open."""


def _completed(answer: Json | str) -> Result:
    name = "answer" if isinstance(answer, str) else RESULT_ARTIFACT
    part = (
        {"text": answer}
        if isinstance(answer, str)
        else {"data": orjson.loads(orjson.dumps(answer))}
    )
    return Result(Status("completed"), ({"artifactId": name, "name": name, "parts": [part]},))


TEST_PRINCIPAL = Principal("urn:dd-harness:test-principal", "Test principal")

PERMISSIVE: Mapping[str, Any] = {"profile_id": "permissive", "version": 1}
"""Permits every agent given to `make_conductor`, since it has no `agents` of its own."""
RESTRICTIVE: Mapping[str, Any] = {"profile_id": "restrictive", "version": 1, "agents": {}}
"""Permits nothing."""

_OF_A_CONDUCTOR = (
    Limits.model_fields.keys()
    | {"agents", "models", "tools", "workflows", "require_release", "review_webhook", "harness_url"}
    | {
        "keys_dir",
        "database_url",
        "replica_timeout_s",
        "projects_dir",
        "write_crate",
        "claims_model",
    }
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
    return make_harness(runs_dir, *agents, profile=profile, sources=sources, **settings).conductor


def make_harness(
    runs_dir: Path | str,
    *agents: dd_sdk.Agent | Agent,
    profile: Mapping[str, Any] | Path = PERMISSIVE,
    sources: Mapping[str, Iterable[Json] | Json] | Path | None = None,
    **settings: Any,
) -> Harness:
    """That conductor with its parts, for the harness's own tests and golden traces."""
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
