"""Whatever makes a call large, it waits while another such call is held, and small calls do not."""

import asyncio
import gc
import tracemalloc
import uuid
from contextlib import aclosing, asynccontextmanager
from functools import partial

import httpx
import orjson
import pytest
from support import wire_agent
from support.accounts import say
from support.parts import build_conductor, make_conductor
from support.processes import Deployment
from support.providers import chunks, provider_double
from support.wire_agent import status, stream, task

from dd_harness import Settings
from dd_harness.base.room import SMALL_BYTES, Room, Share, reading
from dd_harness.conductor import model_calls
from dd_harness.server import build_app
from dd_harness.testing import PERMISSIVE, TEST_PRINCIPAL, ScriptedAgent
from dd_harness.transport import http
from dd_harness.transport.identity import Asserted

TEXT_BYTES = 2 * SMALL_BYTES
TEXT = {"text": "x" * TEXT_BYTES}
TABLE = {"data": {"cells": ["Leipzig"] * 105_000}}
"""Two of these fit the room by their bytes, and not by their values."""
ROWS = {"data": {"cells": TABLE["data"]["cells"][:10_000]}}
SMALL_TABLE = {"data": {"cells": [1] * 100_000}}
ROOM = 3 * SMALL_BYTES
HELLO = {"text": "hello"}
MARKED = {"data": {"marked": [1]}}
LINE = {"text": "word " * 26}
LATE = {"x-late": "1"}


def artifact(part, name="a"):
    return {"artifactUpdate": {"taskId": "t", "artifact": {"artifactId": name, "parts": [part]}}}


def answering(*artifacts):
    return stream(task(None, "WORKING"), *artifacts, status("COMPLETED"))


def whole(part):
    return {"task": task()["task"] | {"artifacts": [{"artifactId": "a", "parts": [part]}]}}


class Served:
    """A caller that is `LATE` is sent nothing until `go_on`."""

    def __init__(self, app, agent, store):
        self.app, self.agent, self.store, self.hear = app, agent, store, id
        self.ending = "TASK_STATE_COMPLETED"
        self.stuck, self.go_on = asyncio.Event(), asyncio.Event()
        self.client = httpx.AsyncClient(transport=httpx.ASGITransport(self), base_url="http://h")

    async def __call__(self, scope, receive, send):
        async def late(message):
            """As uvicorn does, it takes any one piece, and waits before the next."""
            if self.stuck.is_set():
                await self.go_on.wait()
            if self.ending.encode() in message.get("body", b""):
                self.stuck.set()
            await send(message)

        async def heard(message):
            self.hear(message)
            await send(message)

        await self.app(scope, receive, late if (b"x-late", b"1") in scope["headers"] else heard)

    async def rpc(self, method, params, headers=()):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"A2A-Version": "1.0", **dict(headers)}
        return await self.client.post("/agents/agent/a2a", json=call, headers=headers)

    def send(self, part, method="SendMessage", headers=(), **more):
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part], **more}
        return asyncio.create_task(self.rpc(method, {"message": message}, headers))

    async def paused_task(self, part):
        self.agent.replies = [task(state="INPUT_REQUIRED")]
        return (await self.send(part)).json()["result"]["task"]["id"]


@pytest.fixture(scope="module")
def agent():
    with wire_agent.WireAgent().serving() as served:
        yield served


@pytest.fixture
def ledger(request, tmp_path):
    if getattr(request, "param", "files") == "files":
        return {}
    return {"database_url": request.getfixturevalue("database"), "keys_dir": "keys"}


@pytest.fixture
async def served(tmp_path, agent, ledger, request):
    entry = {"url": agent.reset().url, **getattr(request, "param", {})}
    agents = {"agent": entry, "other": {"url": agent.url}}
    profile = {"roles": {"admin": [TEST_PRINCIPAL.id]}}
    deployment = Deployment(tmp_path, agents, profile=profile, max_bytes_in_flight=ROOM, **ledger)
    settings = Settings.from_env(config=deployment.config)
    async with build_conductor(settings) as conductor:
        site = http.Site(conductor.parts, Asserted(TEST_PRINCIPAL), "http://h", settings)
        made = Served(build_app(site), agent, conductor.parts.store)
        async with made.client:
            yield made


@asynccontextmanager
async def one_waits_for_the_other(served, monkeypatch, first, second):
    waits, wait = [], Share._wait
    monkeypatch.setattr(Share, "_wait", lambda *given: waits.append(given[0]) or wait(*given))
    calls = [first()]
    await wire_agent.until(served.stuck.is_set)
    calls.append(second())
    await wire_agent.until(lambda: waits or calls[1].done())
    try:
        assert waits
        yield waits[0]
        assert not calls[1].done()
    finally:
        served.go_on.set()
    for call in calls:
        assert served.ending in (await call).text


def one_turn_waits_for_the_other(served, monkeypatch, one, other):
    served.agent.replies = [task()]
    return one_waits_for_the_other(
        served,
        monkeypatch,
        lambda: served.send(HELLO, headers=LATE, taskId=one),
        lambda: served.send(HELLO, taskId=other),
    )


@pytest.mark.parametrize(
    ("asked", "reply", "method"),
    [
        (TABLE, task(), "SendMessage"),
        (HELLO, whole(TABLE), "SendMessage"),
        (HELLO, whole(TEXT), "SendMessage"),
        (HELLO, answering(artifact(TABLE)), "SendStreamingMessage"),
        (HELLO, answering(artifact(TEXT)), "SendStreamingMessage"),
        (HELLO, answering(*(artifact(ROWS, str(n)) for n in range(12))), "SendMessage"),
        (HELLO, answering(*(artifact(LINE, str(n)) for n in range(4500))), "SendStreamingMessage"),
    ],
    ids=["table in", "table", "text", "streamed table", "streamed text", "rows", "many artifacts"],
)
async def test_a_large_call_waits_until_another_has_been_sent(
    served, monkeypatch, asked, reply, method
):
    served.agent.replies = [reply]
    calls = lambda: served.send(asked, method, LATE), lambda: served.send(asked, method)
    async with one_waits_for_the_other(served, monkeypatch, *calls):
        served.agent.replies = [whole(SMALL_TABLE)]
        assert "TASK_STATE_COMPLETED" in (await served.send(SMALL_TABLE)).text


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        (SMALL_TABLE, task()),
        (HELLO, whole(SMALL_TABLE)),
        (HELLO, answering(artifact(SMALL_TABLE))),
        (HELLO, answering(*(artifact(ROWS, str(n)) for n in range(7)))),
    ],
    ids=["table in", "table", "streamed table", "rows"],
)
async def test_small_tables_wait_for_each_other_and_nothing_else_waits_for_them(
    served, monkeypatch, asked, reply
):
    monkeypatch.setattr("dd_harness.base.room.SMALL_TABLE_S", 60)
    served.agent.replies, method = [reply], "SendStreamingMessage"
    calls = lambda: served.send(asked, method, LATE), lambda: served.send(asked, method)
    async with one_waits_for_the_other(served, monkeypatch, *calls):
        for other in (ROWS, {"text": "a, b " * 200_000}, TABLE):
            served.agent.replies = [whole(other)]
            assert "TASK_STATE_COMPLETED" in (await served.send(other)).text


@pytest.mark.parametrize("path", ["/mcp", "/grant/a2a"])
async def test_an_answer_over_mcp_or_to_a_parent_keeps_its_room_until_it_is_sent(
    served, monkeypatch, path
):
    parent_may_end = []
    pause = partial(wire_agent.until, lambda: parent_may_end)
    served.agent.replies = [stream(task(None, "WORKING"), pause, status("COMPLETED")), whole(TEXT)]
    classes = {"Job": {"type": "object"}}
    spec = {"grounding_mode": "delegation", "action_class": "advise"}
    spec |= {"accepts": classes, "emits": classes}
    extensions = [{"uri": "urn:dd-harness:agent-spec:1", "params": spec}]
    served.agent.card = {"capabilities": {"streaming": True, "extensions": extensions}}
    parent = served.send({"data": {"schema_class": "Job"}})
    await wire_agent.until(lambda: served.agent.calls)
    served.agent.card = {}
    token = served.agent.calls[0].rpc["params"]["message"]["metadata"]["dd.grant_token"]
    headers = {"Authorization": f"Bearer {token}", "A2A-Version": "1.0"}
    headers |= {"Accept": "application/json, text/event-stream"}

    def ask(late=()):
        given = {"schema_class": "Message", "message_text": uuid.uuid4().hex}
        if path == "/mcp":
            method, params = "tools/call", {"name": "other", "arguments": given}
        else:
            parts = [{"data": {"agent_id": "other", "input": given}}]
            message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": parts}
            method, params = "SendMessage", {"message": message}
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return asyncio.create_task(
            served.client.post(path, json=call, headers=headers | dict(late))
        )

    served.ending = TEXT["text"]
    async with one_waits_for_the_other(served, monkeypatch, lambda: ask(LATE), ask):
        assert not parent.done()
    parent_may_end.append(True)
    await parent


@pytest.mark.parametrize("in_reply", [False, True])
async def test_a_long_run_with_a_small_table_blocks_no_other(served, monkeypatch, in_reply):
    monkeypatch.setattr("dd_harness.base.room.SMALL_TABLE_S", 0.05)
    may_end, (asked, said) = [], (HELLO, SMALL_TABLE) if in_reply else (SMALL_TABLE, HELLO)
    pause = partial(wire_agent.until, lambda: may_end)
    served.agent.replies = [answering(artifact(said), pause), whole(said)]
    long = served.send(asked)
    await wire_agent.until(lambda: served.agent.calls)
    async with asyncio.timeout(20):
        assert "TASK_STATE_COMPLETED" in (await served.send(asked)).text
    may_end.append(True)
    assert "TASK_STATE_COMPLETED" in (await long).text


HASTY = {"timeout_s": 1, "breaker": {"failures": 1}}


@pytest.mark.parametrize("served", [HASTY], indirect=True)
async def test_a_wait_for_room_is_not_held_against_the_agent(served):
    paused = [await served.paused_task(TEXT) for _ in range(2)]
    served.agent.replies = [whole(TEXT)]
    first = served.send(HELLO, headers=LATE, taskId=paused[0])
    await wire_agent.until(served.stuck.is_set)
    next_turn, late = served.send(HELLO, taskId=paused[1]), served.send(HELLO)
    assert "other large replies (max_bytes_in_flight)" in (await late).text
    await asyncio.sleep(0.1)
    assert not next_turn.done()
    served.go_on.set()
    for call in (first, next_turn):
        assert "TASK_STATE_COMPLETED" in (await call).text


@pytest.mark.parametrize("served", [{"max_concurrency": 1}], indirect=True)
async def test_a_turn_that_waits_for_room_keeps_no_other_call_from_the_agent(served, monkeypatch):
    one, other = [await served.paused_task(TEXT) for _ in range(2)]
    async with one_turn_waits_for_the_other(served, monkeypatch, one, other):
        assert "TASK_STATE_COMPLETED" in (await served.send(HELLO)).text


@pytest.mark.parametrize(
    ("method", "reply"),
    [("SendMessage", whole(TEXT)), ("SendStreamingMessage", task())],
    ids=["whole", "stream"],
)
async def test_a_caller_that_does_not_read_loses_the_room_of_its_request(
    served, monkeypatch, method, reply
):
    monkeypatch.setattr("dd_harness.base.room.UNSENT_S", 0.05)
    served.agent.replies = [reply]
    unread = served.send(TEXT, method, LATE)
    await wire_agent.until(served.stuck.is_set)
    async with asyncio.timeout(30):
        assert "TASK_STATE_COMPLETED" in (await served.send(TEXT)).text
    served.go_on.set()
    assert "TASK_STATE_COMPLETED" in (await unread).text


async def test_a_request_is_held_once_while_its_agent_works(served):
    go_on = asyncio.Event()
    served.agent.replies = [lambda _: later()]

    async def later():
        await wire_agent.until(go_on.is_set)
        return task()

    tracemalloc.start(2)
    try:
        call = served.send(TEXT)
        await wire_agent.until(lambda: served.agent.calls)
        senders = "*/dd_harness/upstream/*", "*/dd_harness/base/http.py", "*/aiohttp/*"
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, name) for name in senders]
        )
    finally:
        tracemalloc.stop()
        go_on.set()
    assert sum(trace.size for trace in held.traces) < TEXT_BYTES / 2
    assert served.ending in (await call).text
    (seen,) = served.agent.calls
    assert seen.rpc["params"]["message"]["parts"] == [TEXT]
    assert int(seen.headers["content-length"]) > TEXT_BYTES


def copies():
    """Of `MARKED`, in this process."""
    gc.collect()
    return sum(type(one) is dict and "marked" in one for one in gc.get_objects())


async def test_a_task_that_waits_for_a_sign_in_keeps_none_of_what_it_was_asked(served):
    def polled():
        return any(seen.rpc["method"] == "GetTask" for seen in served.agent.calls)

    paused = task(None, "AUTH_REQUIRED")
    served.agent.replies = [paused, paused["task"]]
    before = copies()
    assert "TASK_STATE_AUTH_REQUIRED" in (await served.send(MARKED)).text
    served.agent.calls.clear()
    await wire_agent.until(polled)
    assert copies() <= before


@pytest.mark.parametrize(
    "ledger", ["files", pytest.param("postgres", marks=pytest.mark.full)], indirect=True
)
async def test_a_subscriber_to_a_paused_task_keeps_none_of_what_it_was_asked(served):
    paused = await served.paused_task(MARKED)
    told, before = asyncio.Event(), copies()
    served.hear = lambda message: b"marked" in message.get("body", b"") and told.set()
    subscriber = asyncio.create_task(served.rpc("SubscribeToTask", {"id": paused}))
    await wire_agent.until(told.is_set)
    assert copies() <= before
    served.agent.replies = [task()]
    await served.send(HELLO, taskId=paused)
    assert "TASK_STATE_COMPLETED" in (await subscriber).text


async def test_a_polled_answer_takes_its_room_once(served, monkeypatch):
    so_far = whole(TEXT)["task"] | {"status": {"state": "TASK_STATE_WORKING"}}
    served.agent.card = {"capabilities": {}}
    served.agent.replies = [task(None, "WORKING"), so_far, whole(TEXT)["task"]] * 2
    calls = lambda: served.send(HELLO, headers=LATE), lambda: served.send(HELLO)
    async with one_waits_for_the_other(served, monkeypatch, *calls) as waiting:
        assert TEXT_BYTES < waiting._room.held["bytes"] < 2 * TEXT_BYTES


@pytest.mark.parametrize("part", [TEXT, TABLE], ids=["text", "table"])
async def test_a_short_turn_of_a_large_task_is_a_large_call(served, monkeypatch, part):
    one, other, small = [await served.paused_task(said) for said in (part, part, HELLO)]
    async with one_turn_waits_for_the_other(served, monkeypatch, one, other):
        assert "TASK_STATE_COMPLETED" in (await served.send(HELLO, taskId=small)).text


@pytest.mark.parametrize("part", [TEXT, SMALL_TABLE], ids=["text", "small table"])
@pytest.mark.parametrize("path", ["GetTask", "ListTasks", "/runs", "/runs/{}", "/runs/{}/crate"])
async def test_reads_of_a_large_run_take_turns(served, monkeypatch, path, part):
    run = await served.paused_task(part)

    async def at_once():
        asked = {"id": run} if path == "GetTask" else {}
        reads = [
            served.client.get(path.format(run)) if "/" in path else served.rpc(path, asked)
            for _ in range(4)
        ]
        return {reply.status_code for reply in await asyncio.gather(*reads)}

    assert await at_once() == {200}
    monkeypatch.setattr(http, "ROOM_WAIT_S", 0)
    assert await at_once() == {200, 503}


async def test_a_read_that_waited_for_an_earlier_turn_shows_no_erased_words(served):
    first = await served.paused_task(TEXT)
    served.agent.replies = [task()]
    done = await served.send({"text": "erase me"}, taskId=first)
    last = done.json()["result"]["task"]["metadata"]["dd.invocation_id"]
    room = Room(ROOM)
    await (holder := Share(room)).take(ROOM)
    with reading(Share(room)) as share:
        read = asyncio.create_task(served.store.entries(last))
    await wire_agent.until(lambda: share.waiting)
    erased = await served.client.post("/admin/erase", json={"run": first, "reason": "asked"})
    assert erased.json()["erased"] == 2
    holder.close()
    assert "erase me" not in str(await read)


@pytest.mark.parametrize("target", ["served", "function"])
async def test_a_model_s_stream_is_read_only_a_little_ahead_of_its_agent(tmp_path, target):
    words, written, seen = [f"{n} " for n in range(300)], [], {}

    def write(chunk):
        written.append(chunk)
        return orjson.dumps(chunk).ljust(SMALL_BYTES // 100)

    async def work(call):
        body = {"model": target, "messages": [{"role": "user", "content": "hi"}]}
        async with aclosing(model_calls.stream(call.grant.whole, body, "chat", write)) as frames:
            read = [await anext(frames)]
            await wire_agent.until(lambda: len(written) > 100)
            await asyncio.sleep(0.1)
            seen["ahead"] = len(written)
            read += [frame async for frame in frames]
        seen["said"] = [orjson.loads(one)["choices"][0]["delta"].get("content") for one in read]
        return "Done."

    (tmp_path / "words.py").write_text(f"def words(request):\n    yield from {words}\n")
    with provider_double() as provider:
        provider.script(chunks(*words))
        targets = [
            {"name": "served", "transport": "openai", "url": f"{provider.url}/v1", "model": "m"},
            {"name": "function", "transport": "python", "callable": "words.py:words"},
        ]
        models = tmp_path / "models.yaml"
        models.write_bytes(orjson.dumps({"targets": [t | {"boundary": "local"} for t in targets]}))
        terms = {"action_class": "advise", "models": ["served", "function"]}
        agent, profile = ScriptedAgent("agent", work, grant=True), {"agents": {"agent": terms}}
        made = make_conductor(tmp_path / "runs", agent, profile=PERMISSIVE | profile, models=models)
        async with made as conductor:
            await conductor.invoke(say("go"))
    assert seen["ahead"] <= 102
    assert seen["said"] == [*words, None]
