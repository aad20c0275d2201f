"""Plays a scenario on the real conductor and a scratch ledger, and gives its trace."""

import asyncio
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError, Refused
from dd_harness.runs import listing
from dd_harness.runs.record import WAITING, Record
from dd_harness.runs.request import Request
from dd_harness.runs.run import Update
from dd_harness.runs.view import View, owner_of
from dd_harness.store.protocol import Query
from dd_harness.store.reading import INDEX_FILE, LEDGER_DIR
from dd_harness.testing.golden.cast import Player
from dd_harness.testing.golden.scenario import Scenario, Step, rewritten
from dd_harness.testing.kit import TEST_PRINCIPAL, make_conductor
from dd_harness.transport.tasks import Narrator, task_of
from dd_sdk.contract import ENVELOPE_ARTIFACT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

FORMAT = 1
TIMEOUT_S = 120

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|\+00:00)")
_PROFILE = {"profile_id": "golden", "version": 1}


async def replay(scenario: Scenario) -> Json:
    with tempfile.TemporaryDirectory(prefix="dd-golden-") as folder:
        stage = _Stage(scenario, Path(folder))
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await stage.play()
        except TimeoutError:
            raise HarnessError(f"the scenario did not end within {TIMEOUT_S} s") from None
        finally:
            await stage.close()


class _Stage:
    def __init__(self, scenario: Scenario, folder: Path) -> None:
        self._scenario = scenario
        self._folder = folder
        self._runs = folder / "runs"
        self._players = {name: Player(name, actor) for name, actor in scenario.agents.items()}
        self._conductor: Conductor | None = None
        self._refusal = ""
        self._withdrawn = False
        self._task: str | None = None
        self._ids: dict[str, str] = {}

    async def play(self) -> Json:
        await self._start()
        steps = []
        for step in (one for one in self._scenario.steps for _ in range(one.times)):
            steps.append(self._normalised(await self._take(step)))
            if envelope := steps[-1].get("envelope"):
                steps[-1]["digest"] = content_hash(envelope)
        return {"v": FORMAT, "steps": steps, "afterwards": await self._afterwards()}

    async def close(self) -> None:
        conductor, self._conductor = self._conductor, None
        if conductor:
            await conductor.close(5)

    async def _start(self) -> None:
        agents = (player.agent() for player in self._players.values())
        profile, sources = _PROFILE | self._scenario.profile, self._scenario.sources
        conductor = make_conductor(self._runs, *agents, profile=profile, sources=sources)
        conductor.snapshot = replace(conductor.snapshot, require_release=self._withdrawn)
        self._conductor = conductor
        await conductor.upkeep.start()

    async def _take(self, step: Step) -> Json:
        if self._conductor is None:
            return {"refused": self._refusal}
        if step.do == "withdraw-release":
            self._withdrawn = True
            self._conductor.swap(replace(self._conductor.snapshot, require_release=True))
            return {"did": step.do}
        if step.do == "damage-ledger":
            return {"did": step.do, "started": await self._start_damaged()}
        player = self._players[str(step.call)]
        before = player.calls
        try:
            found = await self._call(self._conductor, step, player)
        except Refused as refused:
            found = {"refused": f"{refused.slug}: {refused.detail}"}
        return {**found, "agent_calls": player.calls - before}

    async def _call(self, conductor: Conductor, step: Step, player: Player) -> Json:
        given = step.input or {"schema_class": "Message", "message_text": step.text}
        message = {} if step.input else {"parts": [{"text": step.text}]}
        task = self._task if step.same_task else None
        request = Request(player.name, given, task_id=task, message=message, early=step.stream)
        caller = replace(TEST_PRINCIPAL, evaluation="golden" if step.in_evaluation else None)
        narrator, events = Narrator(conductor.store, direct=True, eager=True), list[Json]()

        def watch(update: Update) -> None:
            events.extend(narrator.tell(update))

        player.called.clear()
        work = asyncio.ensure_future(conductor.invoke(request, caller, watch=watch))
        if step.meanwhile:
            called = asyncio.ensure_future(player.called.wait())
            await asyncio.wait([work, called], return_when=asyncio.FIRST_COMPLETED)
            called.cancel()
        live = None if work.done() else next(iter(conductor.live.runs.values()), None)
        if live and step.meanwhile == "cancel":
            owner = owner_of(conductor.store.keys, caller)
            await conductor.upkeep.cancel(owner, live.place.task_id, None)
        if live and step.meanwhile == "crash":
            conductor, run = await self._crash(conductor, player), live.id
            await work
        else:
            run = (await work).id
        record = Record(await conductor.store.entries(run))
        view = View(conductor.store, record)
        self._task = view.task_id
        return {
            **({"events": [_event(event) for event in events]} if step.stream else {}),
            "ledger": [entry.kind for entry in record.entries],
            "task": _task(task_of(view, True, step.history_length)),
            "envelope": view.document,
        }

    async def _crash(self, conductor: Conductor, player: Player) -> Conductor:
        """What is on disk now is all that `kill -9` would leave, so start again on a copy of it."""
        self._runs, heard = self._copy(), len(player.heard)
        await conductor.drain(0)
        await self.close()
        del player.heard[heard:]  # a killed harness would have sent no farewell
        await self._start()
        assert self._conductor
        await self._settled(self._conductor)
        return self._conductor

    async def _start_damaged(self) -> bool:
        await self.close()
        self._runs = self._copy()
        segment = max((self._runs / LEDGER_DIR).rglob("*.jsonl"))
        whole = segment.read_bytes()
        if b'"kind":"intent"' not in whole:
            raise HarnessError("damage-ledger has no call to alter", "put one before it")
        segment.write_bytes(whole.replace(b'"kind":"intent"', b'"kind":"INTENT"', 1))
        try:
            await self._start()
        except HarnessError as error:
            self._refusal = re.sub(
                r"byte \d+", "byte <n>", str(error).replace(str(self._runs), "<runs>")
            )
        return self._conductor is not None

    def _copy(self) -> Path:
        """Without the index, so that the next start reads every entry."""
        copy = Path(tempfile.mkdtemp(dir=self._folder)) / "runs"
        shutil.copytree(
            self._runs, copy, ignore=shutil.ignore_patterns(f"{INDEX_FILE}*", "*.partial")
        )
        return copy

    async def _settled(self, conductor: Conductor) -> None:
        while await conductor.store.count(Query(states=["working"])):
            await asyncio.sleep(0.01)

    async def _afterwards(self) -> Json:
        """A restart takes up whatever could go on by itself, so this shows that nothing does."""
        calls, after = sum(player.calls for player in self._players.values()), Json()
        if self._conductor:
            await self.close()
            await self._start()
            conductor: Conductor | None = self._conductor
            assert conductor
            await self._settled(conductor)
            rows = [row async for row in listing.rows(conductor.store, Query(), order="oldest")]
            after["runs"] = [row.problem or row.state for row in rows]
            after["waiting_for_review"] = sum(row.state == WAITING for row in rows)
            await self.close()
        after["further_calls"] = sum(player.calls for player in self._players.values()) - calls
        return after | {"heard": {name: player.heard for name, player in self._players.items()}}

    def _normalised(self, found: Json) -> Json:
        """Ids are numbered as they appear, so a trace still shows which of them are the same."""
        trace_id = found.get("envelope", {}).get("telemetry", {}).get("trace_id")

        def numbered(match: re.Match[str]) -> str:
            return self._ids.setdefault(match[0], f"<id {len(self._ids) + 1}>")

        def change(text: str) -> str:
            return "<trace>" if text == trace_id else _TIME.sub("<time>", _UUID.sub(numbered, text))

        normalised: Json = rewritten(found, change)
        return normalised


def _task(task: Json) -> Json:
    """A receipt is signed with a new key each time, and the envelope stands beside the task."""
    metadata = {**task["metadata"], "dd.receipt": "dd.receipt" in task["metadata"]}
    artifacts = [a for a in task.get("artifacts", ()) if a.get("name") != ENVELOPE_ARTIFACT]
    return task | {"metadata": metadata, "artifacts": artifacts}


def _event(event: Json) -> str:
    ((kind, said),) = event.items()
    if kind != "artifactUpdate":
        return f"{kind} {said.get('status', {}).get('state', '')}".strip()
    parts: list[Any] = said["artifact"]["parts"]
    return f"{kind} {''.join(part.get('text', '<data>') for part in parts)}"
