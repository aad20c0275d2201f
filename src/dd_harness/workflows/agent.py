"""Loads workflows, and presents each to the conductor as a contract agent that delegates."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from dd_harness.base.config import ConfigFile, Mistake
from dd_harness.base.errors import ConfigError, Refused
from dd_harness.conductor.grants import Grant
from dd_harness.conductor.local_grant import LocalGrant
from dd_harness.conductor.recorder import document_key
from dd_harness.conductor.run import Pause
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed, Call, Event, Result, Status
from dd_harness.domain.profile import Profile
from dd_harness.ledger.feature_kinds import BEGIN, Begin
from dd_harness.ledger.kinds import DOCUMENT
from dd_harness.ledger.store import Reader
from dd_harness.upstream.agents_file import AgentOptions
from dd_harness.upstream.models import Targets
from dd_harness.workflows import critique
from dd_harness.workflows.calls import Ending
from dd_harness.workflows.definition import Definition, Step
from dd_harness.workflows.effects import Governed
from dd_harness.workflows.engine import Engine
from dd_harness.workflows.graph import Graph, nearest
from dd_harness.workflows.journal import Journal, began_with
from dd_harness.workflows.routing import Router
from dd_sdk.contract import AGENT_SPEC, RESULT_ARTIFACT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_WORKFLOWS = 1000
TIMEOUT_S = 3600
"""As long as an agent with no `timeout_s` may take."""

Files = dict[str, tuple["Workflow", ConfigFile]]


class Workflow:
    """A workflow as an agent. It finds the agents of its steps in the snapshot of each run."""

    durable = True

    def __init__(self, definition: Definition, *, stored: bool = False) -> None:
        self.definition = definition
        self.graph = Graph(definition, stored=stored)
        self.name = definition.name
        self.version = f"{definition.version}+{definition.digest[:12]}"
        """It holds the digest, so that an approval lapses when the steps change."""
        self.action_class = definition.action_class
        self.callees = {m.agent for step in definition.steps for _, m in step.called() if m.agent}
        self.has_effects = any(step.side_effect for step in definition.steps)
        self.options = AgentOptions(
            timeout_s=definition.timeout_s or TIMEOUT_S, max_concurrency=definition.max_concurrency
        )
        self._card = Card.of(_card(definition, self.version))

    @property
    def document(self) -> Json:
        return self.definition.document

    @classmethod
    def restored(cls, document: Json) -> "Workflow":
        """Raises `ValueError`. It reads no file and imports nothing."""
        return cls(Definition.model_validate(document), stored=True)

    def catalogue_entry(self) -> Json:
        steps = [
            {"id": step.id, "needs": list(step.waits_for), "optional": step.optional}
            | {"agents": [member.name for _, member in step.called()]}
            for step in self.definition.steps
        ]
        about = {"digest": self.definition.digest, "steps": steps, "mermaid": self.graph.mermaid()}
        return {"kind": "workflow", "workflow": about}

    async def card(self) -> Card:
        return self._card

    async def call(self, call: Call) -> AsyncGenerator[Event, None]:
        assert isinstance(call.grant, LocalGrant), "a contract agent always has a grant"
        grant = call.grant.whole
        yield Status("working", task_id=grant.run.id)
        work = asyncio.create_task(self._run(grant))
        either: list[asyncio.Future[object]] = [work, call.stopped]  # type: ignore[list-item]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
        if call.stopped.done():
            await asyncio.gather(work, return_exceptions=True)
            yield Status("canceled")
        else:
            yield _result(work.result())

    async def _run(self, grant: Grant) -> Ending:
        """Starts or resumes a run, which keeps to the definition that it began with."""
        run, recorder = grant.run, grant.recorder
        graph, began = self.graph, began_with(run.entries)
        if began and began["digest"] != self.definition.digest:
            graph = await stored_graph(recorder.store, began["digest"])
        definition = graph.definition
        await recorder.keep("workflow", definition.digest, definition.document)
        world = Governed(definition, grant, lambda step: _router(step, grant))
        journal = Journal(world, run.entries)
        if run.case.keyed_input_hash:  # a step's input may hold what was redacted from this one
            journal.digest = lambda value: grant.storable(content_hash(value))
        world.recall(journal)
        cited = {"source_id": run.case.input_ref, "content_hash": run.case.input_hash}
        engine = Engine(graph, journal, run.case.input, cited)
        run.report = engine.report
        await journal.decide(BEGIN, Begin(digest=definition.digest))
        ending = await engine.run()
        if ending.status == "waiting":
            run.pause = Pause(str(ending.why), world.waiting)
        if ending.slug:
            called = any(
                "cost" in r for s in engine.report()["steps"] for r in s.get("receipts", ())
            )
            raise AgentFailed(ending.slug, str(ending.why), acted=called)
        return ending

    async def cancel(self, task_id: str) -> None:
        """Its call ends when its run is stopped."""

    async def close(self) -> None:
        """Nothing is open."""


async def stored_graph(store: Reader, digest: str) -> Graph:
    entry = await DOCUMENT.holder(store, document_key(digest))
    if entry is None or entry.body is None:
        raise Refused("not-found", "the ledger does not hold the workflow's definition")
    return Graph(Definition.model_validate(entry.body), stored=True)


def _router(step: Step, grant: Grant) -> Router:
    agents = (grant.run.snapshot.agents.get(member.name) for member in step.members)
    examples = (a.definition.examples if isinstance(a, Workflow) else () for a in agents)
    return _trained(tuple(zip((member.name for member in step.members), examples, strict=True)))


@lru_cache(maxsize=64)
def _trained(examples: tuple[tuple[str, tuple[str, ...]], ...]) -> Router:
    return Router(dict(examples))


def _result(ending: Ending) -> Result:
    status = "referred" if ending.status == "waiting" else ending.status
    result: Json = {
        "outcome": {"status": status, "statement": ending.why, "degraded": ending.degraded}
    }
    if ending.succeeded:
        result |= {"payload": ending.payload, "evidence": ending.evidence}
    named = {"artifactId": RESULT_ARTIFACT, "name": RESULT_ARTIFACT}
    return Result(Status("completed"), ({**named, "parts": [{"data": {"result": result}}]},))


def _card(definition: Definition, version: str) -> Json:
    spec = {
        "grounding_mode": "delegation",
        "action_class": definition.action_class,
        "accepts": definition.accepts,
        "emits": definition.emits,
        "passes_evidence": True,
    }
    about = {"name": definition.name, "description": definition.description or "A workflow."}
    skill = {"id": definition.name, **about, "tags": [definition.action_class, "workflow"]}
    address = f"urn:dd-harness:in-process:{definition.name}"
    return {
        **about,
        "version": version,
        "supportedInterfaces": [
            {"url": address, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {"streaming": True, "extensions": [{"uri": AGENT_SPEC, "params": spec}]},
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": [skill | {"examples": list(definition.examples)}],
    }


def read_workflow(path: Path) -> tuple[Workflow, ConfigFile]:
    file = ConfigFile(path)
    try:
        return Workflow(file.read(Definition)), file
    except Mistake as mistake:
        raise file.error(mistake.below, str(mistake)) from None


def read_workflows(path: Path) -> Files:
    """One file, or the YAML files of a folder. Editors' hidden and lock files are passed over."""
    paths = sorted(filter(_is_yaml, path.iterdir())) if path.is_dir() else [path]
    if len(paths) > MAX_WORKFLOWS:
        raise ConfigError(path, None, f"holds over {MAX_WORKFLOWS} workflows")
    found: Files = {}
    for workflow, file in map(read_workflow, paths):
        if workflow.name in found:
            other = found[workflow.name][1].path.name
            raise file.error(("name",), f"{other} is named {workflow.name!r} too", "rename one")
        found[workflow.name] = workflow, file
    return found


def workflow_documents(path: Path) -> dict[str, Json]:
    return {name: workflow.document for name, (workflow, _) in read_workflows(path).items()}


def load_workflows(path: Path, agents: Mapping[str, Agent], models: Targets) -> dict[str, Agent]:
    return joined(read_workflows(path), agents, models)


def joined(files: Files, agents: Mapping[str, Agent], models: Targets) -> dict[str, Agent]:
    """The workflows, once all that they name is known to be there."""
    workflows: dict[str, Agent] = {name: workflow for name, (workflow, _) in files.items()}
    for name, (workflow, file) in files.items():
        if name in agents:
            raise file.error(("name",), f"an agent is named {name!r} too", "rename one")
        for mistake in _unknown(workflow.definition, {**agents, **workflows}, models):
            raise file.error(mistake.below, str(mistake))
    calls = {name: workflow.callees for name, (workflow, _) in files.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"these workflows call each other: {' -> '.join(cycle)}"
        raise files[cycle[0]][1].error(("steps",), cause) from None
    return workflows


def obstacles(workflow: Workflow, profile: Profile, agents: Mapping[str, Agent]) -> Iterator[str]:
    """What the profile would refuse. None of it stops a workflow from loading."""
    name, terms = workflow.name, profile.agents.get(workflow.name)
    if terms is None or terms.action_class != workflow.action_class:
        yield f"the profile does not permit it; add `{name}: {workflow.action_class}` to its agents"
    if (depth := _depth(workflow, agents)) > profile.max_delegation_depth:
        yield f"it needs `max_delegation_depth: {depth}` in the profile"
    for member in {m.name: m for s in workflow.definition.steps for _, m in s.called()}.values():
        if member.agent and member.agent not in profile.agents:
            yield f"the profile does not permit {member.agent!r}"
        elif member.agent and terms and member.agent not in (terms.delegates or [member.agent]):
            yield f"{member.agent!r} is not among its delegates in the profile"
        elif member.model and terms and member.model not in terms.models:
            yield f"{member.model!r} is not among its models in the profile"


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith((".", "~", "#"))


def _depth(workflow: Workflow, agents: Mapping[str, Agent]) -> int:
    below = [agents.get(name) for name in workflow.callees]
    return max((1 + _depth(a, agents) if isinstance(a, Workflow) else 1 for a in below), default=0)


def _unknown(
    definition: Definition, agents: Mapping[str, Agent], models: Targets
) -> Iterator[Mistake]:
    for number, step in enumerate(definition.steps):
        for place, member in step.called():
            at, agent = ("steps", number, *place), agents.get(member.name)
            if member.model and member.model not in models:
                hint = nearest(member.model, (target.name for target in models))
                yield Mistake(f"{step.id!r} names {member.model!r}, no model target{hint}", *at)
            elif member.agent and agent is None:
                hint = nearest(member.agent, agents)
                yield Mistake(f"{step.id!r} names {member.agent!r}, which is no agent{hint}", *at)
            elif place[0] == "route" and not (
                isinstance(agent, Workflow) and agent.definition.examples
            ):
                yield Mistake(f"{member.name!r} is no workflow with examples to route by", *at)
        for position, verifier in enumerate(step.verify):
            try:
                if verifier.python:
                    critique.installed(verifier.python)
            except LookupError as error:
                yield Mistake(str(error), "steps", number, "verify", position, "python")
    for name in definition.prices:
        if name not in agents:
            yield Mistake(
                f"{name!r} has a price, and is no agent{nearest(name, agents)}", "prices", name
            )
