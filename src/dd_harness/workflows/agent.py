"""A workflow as the conductor knows it: a contract agent in the mode delegation."""

import asyncio
from collections.abc import AsyncGenerator
from functools import lru_cache

from dd_harness.agents.cards import Card
from dd_harness.agents.events import AgentFailed, Call, Event, Result, Status
from dd_harness.agents.registry import AgentOptions
from dd_harness.errors import Refused
from dd_harness.grants.grant import Grant
from dd_harness.grants.local import LocalGrant
from dd_harness.runs.recorder import document_key
from dd_harness.runs.run import Pause
from dd_harness.store.protocol import Reader
from dd_harness.workflows.calls import Ending
from dd_harness.workflows.definition import Definition, Step
from dd_harness.workflows.engine import Engine
from dd_harness.workflows.governed import Governed
from dd_harness.workflows.graph import Graph
from dd_harness.workflows.journal import BEGIN, Journal
from dd_harness.workflows.routing import Router
from dd_sdk.contract import AGENT_SPEC, RESULT_ARTIFACT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


class Workflow:
    """It holds nothing open, and finds its agents in the snapshot of each run."""

    durable = True

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.graph = Graph(definition)
        self.name = definition.name
        self.version = f"{definition.version}+{definition.digest[:12]}"
        """It holds the digest, so that an approval lapses when the steps change."""
        self.action_class = definition.action_class
        self.callees = {m.agent for step in definition.steps for _, m in step.called() if m.agent}
        self.has_effects = any(step.side_effect for step in definition.steps)
        self.options = AgentOptions(
            timeout_s=definition.timeout_s, max_concurrency=definition.max_concurrency
        )
        self._card = Card.of(_card(definition, self.version))

    @property
    def document(self) -> Json:
        return self.definition.document

    @classmethod
    def restored(cls, document: Json) -> "Workflow":
        """Raises `ValueError`. It reads no file and imports nothing."""
        return cls(Definition.model_validate(document))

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
        work = asyncio.create_task(self._go_on(grant))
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

    async def _go_on(self, grant: Grant) -> Ending:
        """A run keeps to the definition that it began with."""
        run, recorder = grant.run, grant.recorder
        began = next((e.body for e in run.entries if e.body and e.body.get("key") == BEGIN), None)
        graph = self.graph
        if began and began["value"]["digest"] != self.definition.digest:
            graph = await stored_graph(recorder.store, began["value"]["digest"])
        definition = graph.definition
        await recorder.keep("workflow", definition.digest, definition.document)
        world = Governed(definition, grant, lambda step: _router(step, grant))
        journal = Journal(world, run.entries)
        if run.case.keyed_input_hash:  # a step's input may hold what was redacted from this one
            journal.digest = lambda value: grant.storable(content_hash(value))
        world.recall(journal.values)
        cited = {"source_id": run.case.input_ref, "content_hash": run.case.input_hash}
        engine = Engine(graph, journal, run.case.input, cited)
        run.report = engine.report
        await journal.decide(BEGIN, {"digest": definition.digest})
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
    entry = await store.holder(document_key(digest))
    if entry is None or entry.body is None:
        raise Refused("not-found", "the ledger does not hold the workflow's definition")
    return Graph(Definition.model_validate(entry.body))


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
