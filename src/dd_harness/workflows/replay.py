"""Takes a stored run through its graph again, from the recorded outputs. It calls nobody."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from dd_harness.base.errors import HarnessError
from dd_harness.ledger.feature_kinds import BEGIN
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Reader
from dd_harness.workflows.agent import stored_graph
from dd_harness.workflows.definition import Member, Step
from dd_harness.workflows.engine import Engine
from dd_harness.workflows.journal import Journal, Waiting
from dd_harness.workflows.pools import Pull
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class Replayed:
    report: Json
    """As an envelope's `workflow`, made afresh."""
    differences: list[str]


class _Unrecorded(Exception):
    """The replay took a way that the run did not."""


class _Recorded:
    """A world with nothing in it but the ledger."""

    def __init__(self, store: Reader) -> None:
        self._store = store

    async def envelope(self, invocation_id: str) -> Json:
        child = await Record.load(self._store, invocation_id)
        if child is None or not child.envelope:
            raise HarnessError(f"the step's run {invocation_id} has been erased")
        return dict(child.envelope)

    async def write(self, key: str, value: Json) -> NoReturn:
        raise _Unrecorded(key)

    async def read_cards(self, step: Step, members: Sequence[Member]) -> NoReturn:
        raise _Unrecorded(step.id)

    def survey(self, step: Step, member: Member, sent: Json) -> NoReturn:
        raise _Unrecorded(step.id)

    async def standings(self, step: Step) -> NoReturn:
        raise _Unrecorded(step.id)

    async def route(self, step: Step, goal: str) -> NoReturn:
        raise _Unrecorded(step.id)

    async def ask(self, key: str, step: Step, member: Member, sent: Json) -> NoReturn:
        raise Waiting  # as it was when another step ended the run

    async def verify(self, name: str, payload: Json, sent: Json) -> NoReturn:
        raise _Unrecorded(name)

    async def learn(self, key: str, step: Step, pull: Pull, invocation_id: str | None) -> NoReturn:
        raise _Unrecorded(key)

    def tell(self, step: str, status: str) -> None:
        """Nobody is watching."""


async def replay(store: Reader, record: Record) -> Replayed:
    """Raises `HarnessError` for a run that is no workflow's, or that did not get to its end."""
    journal = Journal(_Recorded(store), record.entries)
    if (began := journal.get(BEGIN)) is None:
        why = "has been erased" if record.erased else "took no step of a workflow"
        raise HarnessError(f"the run {record.id} {why}")
    recorded = record.envelope.get("workflow")
    if not recorded or not recorded["finished"]:
        raise HarnessError(f"the run {record.id} did not get to its end; it is {record.state}")
    if record.envelope.get("redactions", {}).get("stored"):
        raise HarnessError(f"the privacy gate kept part of the run {record.id} out of the ledger")
    given = record.request.input
    cited = {"source_id": f"input:{record.id}", "content_hash": content_hash(given)}
    engine = Engine(await stored_graph(store, began["digest"]), journal, given, cited)
    try:
        await engine.run()
    except _Unrecorded as missing:
        journal.differing.append(f"{missing} (not recorded)")
    report = engine.report()
    steps = zip(report["steps"], recorded["steps"], strict=True)
    differences = [f"step {now['id']}" for now, then in steps if now != then]
    differences += (name for name in report if name != "steps" and report[name] != recorded[name])
    return Replayed(report, [*journal.differing, *differences])
