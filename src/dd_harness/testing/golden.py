"""Golden traces: plays a scenario on the real conductor, compares its trace, or captures one."""

import asyncio
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from dd_harness.base import http
from dd_harness.base.config import explain
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.base.files import replacing
from dd_harness.base.retry import retry_after
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.recorder import document_key
from dd_harness.conductor.run import Update
from dd_harness.domain.answer import Output
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed, Call, Result, Status
from dd_harness.domain.failure import Failure
from dd_harness.domain.request import Request
from dd_harness.ledger import listing
from dd_harness.ledger.jsonl import INDEX_FILE, LEDGER_DIR
from dd_harness.ledger.kinds import DOCUMENT
from dd_harness.ledger.record import WAITING, Record
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import View, owner_of
from dd_harness.releases.report import Miss
from dd_harness.releases.scoring import ABSENT, at, differing
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.library import Sources
from dd_harness.testing.kit import TEST_PRINCIPAL, ScriptedAgent, make_harness
from dd_harness.testing.scenario import (
    THIS_RUN,
    Actor,
    HttpReply,
    Scenario,
    ScriptedReply,
    Step,
    rewritten,
)
from dd_harness.transport.a2a.tasks import Narrator, task_of
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry
from dd_sdk.contract import ENVELOPE_ARTIFACT
from dd_sdk.documents import Json
from dd_sdk.grant import GrantError
from dd_sdk.hashing import content_hash

_URL = "https://agent.invalid"


class Player:
    """Plays one agent's script, across restarts of the harness, and notes what it is sent."""

    def __init__(self, name: str, actor: Actor) -> None:
        self.name = name
        self.heard: list[str] = []
        self.calls = 0
        self.called = asyncio.Event()
        self._actor = actor
        self._not_before: float | None = None

    def agent(self) -> Agent:
        if self._actor.http:
            entry = AgentEntry(**self._actor.options | {"name": self.name, "url": _URL})
            return RemoteAgent(entry, self)
        return _InProcess(self, self._actor)

    def _next(self, script: tuple[Any, ...]) -> Any:
        self.calls += 1
        self.called.set()
        return script[min(self.calls, len(script)) - 1]

    async def play(self, call: Call) -> Any:
        reply: ScriptedReply = self._next(self._actor.replies)
        self.heard.append("call")
        for snapshot_ref, source_id in reply.reads if call.grant else ():
            assert call.grant
            await call.grant.record(snapshot_ref, source_id)
        run = call.message.get("metadata", {}).get("dd.input_ref", "").removeprefix("input:")
        said = rewritten(reply.result or reply.output, lambda text: text.replace(THIS_RUN, run))
        if reply.hang:
            await asyncio.shield(call.stopped)
            return Status("working")
        if reply.fail:
            failure = Failure(**reply.fail)
            return AgentFailed(failure.slug, failure.detail, acted=failure.acted)
        if reply.ask is not None:
            question = {"messageId": f"question-{self.calls}", "role": "ROLE_AGENT"}
            return Status("input-required", question | {"parts": [{"text": reply.ask}]})
        if reply.output is not None:
            task = Output(**said)
            status = Status(task.state, task.message, task.metadata or None)
            return Result(status, tuple(task.artifacts), tuple(task.history), task.bare)
        return reply.say if said is None else said

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None
    ) -> http.Response:
        """Answer in place of the network, as an `http.Transport`."""
        if body is None:
            return _json(self._actor.card or _streaming_card(self.name))
        asked, note = orjson.loads(body), ""
        if self._not_before is not None:
            in_time = time.monotonic() >= self._not_before
            note, self._not_before = f", {'after' if in_time else 'before'} Retry-After", None
        self.heard.append(asked["method"] + note)
        if not asked["method"].startswith("Send"):
            error = {"code": -32001, "message": "there is no such task"}
            return _json({"jsonrpc": "2.0", "id": asked["id"], "error": error})
        reply: HttpReply = self._next(self._actor.http)
        said = {name.lower(): value for name, value in reply.headers.items()}
        if (wait_s := retry_after(said)) is not None:
            self._not_before = time.monotonic() + wait_s
        if reply.status != 200:
            return http.Response(reply.status, said, _whole(b""), lambda: None)
        said["content-type"] = "text/event-stream"
        return http.Response(200, said, _stream(asked["id"], reply), lambda: None)

    async def aclose(self) -> None:
        """It holds no connection."""


def _json(document: Json) -> http.Response:
    return http.Response(200, {}, _whole(orjson.dumps(document)), lambda: None)


async def _whole(body: bytes) -> AsyncIterator[bytes]:
    yield body


class _InProcess(ScriptedAgent):
    def __init__(self, player: Player, actor: Actor) -> None:
        super().__init__(player.name, player.play, **actor.options)
        self._player = player
        if actor.card:
            self._card = Card.of(actor.card)

    async def cancel(self, task_id: str) -> None:
        self._player.heard.append("cancel")


def _streaming_card(name: str) -> Json:
    interface = {"url": f"{_URL}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    about = {"name": name, "description": "A scripted agent.", "version": "1.0.0"}
    return about | {"supportedInterfaces": [interface], "capabilities": {"streaming": True}}


async def _stream(request_id: object, reply: HttpReply) -> AsyncIterator[bytes]:
    def frame(result: Json) -> bytes:
        return b"data: %b\n\n" % orjson.dumps(
            {"jsonrpc": "2.0", "id": request_id, "result": result}
        )

    task = {"taskId": "task", "contextId": "context"}
    working = {"state": "TASK_STATE_WORKING"}
    yield frame({"task": {"id": "task", "contextId": "context", "status": working}})
    for position, text in enumerate(reply.chunks):
        artifact = {"artifactId": "answer", "parts": [{"text": text * reply.repeat}]}
        yield frame({"artifactUpdate": task | {"artifact": artifact, "append": position > 0}})
    if reply.then == "break":
        raise ConnectionResetError("the connection was reset")
    yield frame({"statusUpdate": task | {"status": {"state": "TASK_STATE_COMPLETED"}}})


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
        self._harness: Harness | None = None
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
        harness, self._harness = self._harness, None
        if harness:
            await harness.conductor.close(5)

    async def _start(self) -> None:
        agents = (player.agent() for player in self._players.values())
        profile, sources = _PROFILE | self._scenario.profile, self._scenario.sources
        harness = make_harness(self._runs, *agents, profile=profile, sources=sources)
        harness.snapshots.current = replace(harness.snapshot, require_release=self._withdrawn)
        self._harness = harness
        await harness.recovery.start()

    async def _take(self, step: Step) -> Json:
        if self._harness is None:
            return {"refused": self._refusal}
        if step.do == "withdraw-release":
            self._withdrawn = True
            self._harness.snapshots.swap(replace(self._harness.snapshot, require_release=True))
            return {"did": step.do}
        if step.do == "damage-ledger":
            return {"did": step.do, "started": await self._start_damaged()}
        player = self._players[str(step.call)]
        before = player.calls
        try:
            found = await self._call(self._harness, step, player)
        except Refused as refused:
            found = {"refused": f"{refused.slug}: {refused.detail}"}
        return {**found, "agent_calls": player.calls - before}

    async def _call(self, harness: Harness, step: Step, player: Player) -> Json:
        given = step.input or {"schema_class": "Message", "message_text": step.text}
        message = {} if step.input else {"parts": [{"text": step.text}]}
        task = self._task if step.same_task else None
        request = Request(player.name, given, task_id=task, message=message, early=step.stream)
        caller = replace(TEST_PRINCIPAL, evaluation="golden" if step.in_evaluation else None)
        narrator, events = Narrator(harness.store, direct=True, eager=True), list[Json]()

        def watch(update: Update) -> None:
            events.extend(narrator.tell(update))

        player.called.clear()
        work = asyncio.ensure_future(harness.conductor.invoke(request, caller, watch=watch))
        if step.meanwhile:
            called = asyncio.ensure_future(player.called.wait())
            await asyncio.wait([work, called], return_when=asyncio.FIRST_COMPLETED)
            called.cancel()
        live = None if work.done() else next(iter(harness.live.runs.values()), None)
        if live and step.meanwhile == "cancel":
            owner = owner_of(harness.store.keys, caller)
            await harness.recovery.cancel(owner, live.place.task_id, None)
        if live and step.meanwhile == "crash":
            harness, run = await self._crash(harness, player), live.id
            await work
        else:
            run = (await work).id
        record = Record(await harness.store.entries(run))
        view = View(harness.store, record)
        self._task = view.task_id
        return {
            **({"events": [_event(event) for event in events]} if step.stream else {}),
            "ledger": [entry.kind for entry in record.entries],
            "task": _task(task_of(view, True, step.history_length)),
            "envelope": view.document,
        }

    async def _crash(self, harness: Harness, player: Player) -> Harness:
        """What is on disk now is all that `kill -9` would leave, so start again on a copy of it."""
        self._runs, heard = self._copy(), len(player.heard)
        await harness.lifetime.drain(0)
        await self.close()
        del player.heard[heard:]  # a killed harness would have sent no farewell
        await self._start()
        assert self._harness
        await self._settled(self._harness)
        return self._harness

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
        return self._harness is not None

    def _copy(self) -> Path:
        """Without the index, so that the next start reads every entry."""
        copy = Path(tempfile.mkdtemp(dir=self._folder)) / "runs"
        shutil.copytree(
            self._runs, copy, ignore=shutil.ignore_patterns(f"{INDEX_FILE}*", "*.partial")
        )
        return copy

    async def _settled(self, harness: Harness) -> None:
        while await harness.store.count(Query(states=["working"])):
            await asyncio.sleep(0.01)

    async def _afterwards(self) -> Json:
        """A restart takes up whatever could go on by itself, so this shows that nothing does."""
        calls, after = sum(player.calls for player in self._players.values()), Json()
        if self._harness:
            await self.close()
            await self._start()
            harness: Harness | None = self._harness
            assert harness
            await self._settled(harness)
            rows = [row async for row in listing.rows(harness.store, Query(), order="oldest")]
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


MAX_DIFFERENCES = 20
MAX_GOLDEN_BYTES = 2**26


@dataclass(frozen=True)
class Replayed:
    path: Path
    scenario: Scenario
    trace: Json

    @classmethod
    async def of(cls, path: Path, scenario: Scenario) -> "Replayed":
        try:
            return cls(path, scenario, await replay(scenario))
        except ValidationError as error:  # the profile, a pin or an agent's options
            raise ConfigError(path, None, explain(error.errors()[0])[1]) from None
        except (HarnessError, GrantError, ValueError, TypeError, KeyError) as error:
            raise ConfigError(path, None, f"cannot be played: {error}") from None

    @property
    def golden_path(self) -> Path:
        return self.path.with_suffix(".golden.json")

    def unmet(self) -> list[Miss]:
        expected = self.scenario.expect.items()
        return [m for path, one in expected for m in differing(path, one, at(self.trace, path))]

    def changes(self) -> list[Miss]:
        if not self.golden_path.exists():
            return [Miss(field="the golden file", expected=self.golden_path.name, found="nothing")]
        file = SavedFile(self.golden_path, str(self.golden_path))
        try:
            golden = orjson.loads(file.whole_text(MAX_GOLDEN_BYTES))
        except orjson.JSONDecodeError as error:
            raise file.error(error.lineno, "is not JSON", "restore it, or delete it") from None
        if at(golden, "v") != FORMAT:
            raise file.error(None, f"is not in format {FORMAT}", "delete it, and accept the case")
        return list(islice(_differences("", golden, self.trace), MAX_DIFFERENCES))

    def accept(self) -> None:
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        write(self.golden_path, orjson.dumps(self.trace, option=options))


def write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(path, None, f"cannot be written ({error.strerror})") from None


def _differences(path: str, golden: Any, found: Any) -> Iterator[Miss]:
    if isinstance(golden, list) and isinstance(found, list):
        golden, found = dict(enumerate(golden)), dict(enumerate(found))
    if isinstance(golden, dict) and isinstance(found, dict):
        for key in golden | found:
            below = f"{path}.{key}" if path else str(key)
            yield from _differences(below, golden.get(key, ABSENT), found.get(key, ABSENT))
    else:
        yield from differing(path, golden, found)


_FIRST_RUN = "<id 1>"
_PIN_KEYS = {"snapshot_refs", "id_field", "id_pattern", "identifiers"}
_CALLERS = ("roles", "apps")
"""The keys of a profile that name people."""


async def capture(store: Reader, record: Record, sources: Sources) -> Json:
    """The scenario, as its file would hold it. `sources` supplies the records that the run used."""
    opening, ending = record.opening, record.ending
    if why := await _beyond_replay(store, record):
        raise HarnessError(f"the run cannot become a case: {why}", "write the scenario by hand")
    name, envelope = record.facts["agent"], ending["envelope"]
    profile = await _document(store, opening["policy_digest"])
    actor: Json = {"replies": [_reply(record)]}
    if "card_digest" in opening:
        actor["card"] = await _document(store, opening["card_digest"])
        actor["card"].pop("supportedInterfaces", None)
    options: Json = {"boundary": "external"} if opening.get("external") else {}
    options |= {"grant": True} if "reads" in actor["replies"][0] else {}
    problem = envelope.get("problem")
    expect = {"outcome.status": envelope["outcome"]["status"]}
    expect |= {"problem.type": problem["type"]} if problem else {}
    expect |= {"payload": envelope["payload"]} if envelope.get("payload") else {}
    expect = {f"steps.0.envelope.{path}": value for path, value in expect.items()}
    ended = problem["type"].rpartition("/")[2] if problem else envelope["outcome"]["status"]
    return {
        "v": 1,
        "current": f"A call to {name} ends as {ended}, as the run {record.id} did.",
        "wanted": "same",
        "known_bug": False,
        "profile": {"agents": {}} | {k: v for k, v in profile.items() if k not in _CALLERS},
        "sources": _used(record, sources),
        "agents": {name: actor | ({"options": options} if options else {})},
        "steps": [{"call": name, "input": opening["request"]["input"]}],
        "expect": rewritten(expect, lambda text: text.replace(record.id, _FIRST_RUN)),
    }


async def _beyond_replay(store: Reader, record: Record) -> str | None:
    if record.erased or record.answer is None:
        return "it has been erased" if record.erased else "it is still working"
    if record.facts.get("evaluation"):
        return "it was part of an evaluation, whose cases may be blind"
    if record.opening["turn"] > 1:
        return "it is a later turn of a task"
    if "parent" in record.facts or await store.count(Query(parent=record.id)):
        return "it has a parent, a child or a guard"
    if any(span["name"] == "chat" and span["origin"] == "witnessed" for span in _spans(record)):
        return "it called a model through its grant"
    return None


async def _document(store: Reader, digest: str) -> Json:
    entry = await DOCUMENT.holder(store, document_key(digest))
    if entry is None or entry.body is None:
        raise HarnessError(f"the ledger lacks the document {digest}", "run `dd-harness verify`")
    return entry.body


def _spans(record: Record) -> list[Json]:
    spans: list[Json] = record.ending.get("spans", [])
    return spans


def _reply(record: Record) -> Json:
    ending = record.ending
    if "reply" not in ending:
        return {"say": "The agent was not called."}
    reads = [
        [span["attributes"]["snapshot_ref"], span["attributes"]["source_id"]]
        for span in _spans(record)
        if span["name"] == "retrieval" and span["origin"] == "witnessed"
    ]
    said: Json = {"output": rewritten(ending["reply"], lambda t: t.replace(record.id, THIS_RUN))}
    if failure := ending.get("failure"):
        said = {"fail": {key: failure[key] for key in ("slug", "detail", "acted")}}
    return ({"reads": reads} if reads else {}) | said


def _used(record: Record, sources: Sources) -> Json:
    """Of each source, only the records that the run names anywhere."""
    texts: set[str] = set()
    rewritten([record.ending.get("reply"), _spans(record)], texts.add)
    used: Json = {}
    for source in sources:
        names = (n for text in texts for n in (*source.ids_in(text), *source.identifiers_in(text)))
        named = (*map(source.get, sorted(texts)), *(source.named(n.said) for n in sorted(names)))
        found = sorted({one for one in named if one}, key=lambda one: one.source_id)
        pin = source.pin.model_dump(mode="json", include=_PIN_KEYS, exclude_defaults=True)
        if source.pin.identifiers:  # without their fields, which these few records may all lack
            pin["identifiers"] = sorted({scheme for scheme, _ in source.pin.schemes})
        used[source.pin.snapshot_refs[0]] = pin | {"records": [one.content for one in found]}
    return used
