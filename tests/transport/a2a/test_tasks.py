"""Reading, listing and following tasks, and whose they are."""

import asyncio
import json
import uuid

import httpx
import pytest
from a2a.types import GetTaskRequest, ListTasksRequest, SubscribeToTaskRequest
from a2a.utils.errors import UnsupportedOperationError
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.routing import Route
from support.doubles import serving
from support.processes import eventually
from support.sdk_agent import DIALECTS, message, send

from dd_harness.transport import http

AT_ONCE = {"returnImmediately": True}


@pytest.fixture
def gate(world):
    """The name that an agent waits for. It is released at the latest when the test ends."""
    name = uuid.uuid4().hex
    yield name
    world.agents["sdk0"].released.add(name)


@pytest.mark.parametrize("dialect", DIALECTS[:2])
async def test_tasks_are_listed_in_pages_and_by_filter(caller, dialect):
    context = uuid.uuid4().hex
    made = [caller.task("one"), caller.task("ask", contextId=context), caller.task("fail")]
    made += [caller.task("four", contextId=context), caller.task("five")]
    elsewhere = caller.task("six", agent="sdk1")
    ids = [task["id"] for task in made]
    async with caller.client("sdk0", dialect) as client:

        async def listed(**asked):
            return MessageToDict(await client.list_tasks(ParseDict(asked, ListTasksRequest())))

        async def found(**asked):
            return [task["id"] for task in (await listed(**asked)).get("tasks", ())]

        pages = [await listed(pageSize=2)]
        while token := pages[-1].get("nextPageToken"):
            pages.append(await listed(pageSize=2, pageToken=token))
        assert [task["id"] for page in pages for task in page["tasks"]] == ids[::-1]
        assert [(len(page["tasks"]), page["totalSize"]) for page in pages] == [
            (2, 5),
            (2, 5),
            (1, 5),
        ]
        assert [page["pageSize"] for page in pages] == [2, 2, 1]
        assert await found(contextId=context) == [ids[3], ids[1]]
        assert await found(status="TASK_STATE_INPUT_REQUIRED") == [ids[1]]
        assert await found(status="TASK_STATE_FAILED", contextId=context) == []
        assert await found(statusTimestampAfter=made[3]["status"]["timestamp"]) == [ids[4], ids[3]]
        assert "artifacts" not in pages[0]["tasks"][0]
        newest = (await listed(includeArtifacts=True, historyLength=0))["tasks"][0]
        assert "history" not in newest and newest["artifacts"] == made[4]["artifacts"]
    everywhere = caller.rpc("ListTasks", {}, agent=None)["result"]["tasks"]
    assert [task["id"] for task in everywhere] == [elsewhere["id"], *ids[::-1]]


def test_a_task_of_several_turns_is_listed_once(caller):
    task = caller.task("done", taskId=caller.task("ask")["id"])
    (listed,) = caller.rpc("ListTasks", {})["result"]["tasks"]
    assert listed["status"] == task["status"]


@pytest.mark.parametrize(
    "query",
    [
        "pageSize=0",
        "pageSize=101",
        "pageSize=many",
        "pageToken=x",
        "status=done",
        "historyLength=-1",
        "statusTimestampAfter=yesterday",
        "includeArtifacts=maybe",
    ],
)
def test_a_wrong_filter_is_named(caller, query):
    reply = caller.request("GET", f"/tasks?{query}")
    assert reply.status_code == 400
    assert query.partition("=")[0] in reply.json()["error"]["message"]


async def test_history_is_cut_to_its_newest_messages(caller, dialect):
    task_id = caller.task("ask")["id"]
    async with caller.client("sdk0", dialect) as client:
        (reply,) = await send(client, "this", taskId=task_id, configuration={"historyLength": 1})
        for length, texts in [
            (None, ["ask", "which one?", "this"]),
            (2, ["which one?", "this"]),
            (0, []),
        ]:
            task = await client.get_task(GetTaskRequest(id=task_id, history_length=length))
            assert [said.parts[0].text for said in task.history] == texts
    assert [said["parts"] for said in reply["task"]["history"]] == [[{"text": "this"}]]


async def test_a_task_returned_at_once_is_followed_to_its_end(caller, dialect, gate):
    async with caller.client("sdk0", dialect, streaming=True) as follower:
        async with caller.client("sdk0", dialect) as client:
            (reply,) = await send(client, f"wait {gate}", configuration=AT_ONCE)
        which = {"id": reply["task"]["id"]}
        assert reply["task"]["status"]["state"] in ("TASK_STATE_SUBMITTED", "TASK_STATE_WORKING")
        eventually(lambda: "artifacts" in caller.rpc("GetTask", which)["result"])
        events = []
        async for event in follower.subscribe(SubscribeToTaskRequest(**which)):
            events.append(MessageToDict(event))
            caller.world.agents["sdk0"].released.add(gate)
        with pytest.raises(UnsupportedOperationError):
            await anext(follower.subscribe(SubscribeToTaskRequest(**which)))
    so_far, rest, end = events
    assert so_far["task"]["artifacts"][0]["parts"] == [{"text": "one "}]
    assert rest["artifactUpdate"]["artifact"]["parts"] == [{"text": "two"}]
    assert end["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


def test_a_subscriber_to_a_paused_task_hears_its_next_turn(caller):
    task_id = caller.task("ask")["id"]
    url = f"{caller.base('sdk0')}/a2a/tasks/{task_id}:subscribe"
    with caller.world.http.stream("GET", url, headers=caller.headers) as reply:
        frames = (line for line in reply.iter_lines() if line)
        assert "TASK_STATE_INPUT_REQUIRED" in next(frames)
        caller.task("this", taskId=task_id)
        *changes, last = frames
    assert sum('"artifactUpdate"' in change for change in changes) == 1
    assert "TASK_STATE_COMPLETED" in last


def test_events_are_sse_frames_that_come_before_the_agent_ends(caller, gate):
    url, params = f"{caller.base('sdk0')}/a2a/message:stream", {"message": message(f"wait {gate}")}
    with caller.world.http.stream("POST", url, headers=caller.headers, json=params) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        assert reply.headers["x-accel-buffering"] == "no"
        assert reply.headers["cache-control"] == "no-cache"
        lines = []
        for line in reply.iter_lines():
            lines.append(line)
            if '"one "' in line:
                caller.world.agents["sdk0"].released.add(gate)
    assert set(lines[1::2]) == {""}
    kinds = [next(iter(json.loads(line.removeprefix("data: ")))) for line in lines[::2]]
    assert kinds == ["task", "statusUpdate", "artifactUpdate", "artifactUpdate", "statusUpdate"]


def test_a_quiet_stream_is_kept_alive_with_comments(monkeypatch):
    assert http.KEEP_ALIVE_S == 15
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.01)

    async def events():
        yield 1
        await asyncio.Event().wait()

    async def quiet(request):
        return await http.event_stream(events(), str)

    app = Starlette(routes=[Route("/", quiet)])
    with serving(lambda _: app) as url, httpx.stream("GET", url, timeout=30) as reply:
        lines = filter(None, reply.iter_lines())
        assert [next(lines) for _ in range(3)] == ["data: 1", ": keep-alive", ": keep-alive"]


@pytest.mark.parametrize("agent", ["sdk0", None])
def test_someone_else_s_task_does_not_exist(caller, stranger, agent):
    task = caller.task("ask")
    config = {"taskId": task["id"], "id": "mine", "url": f"{caller.world.webhook.url}/owned"}
    assert "result" in caller.rpc("CreateTaskPushNotificationConfig", config)
    asked = {"data": {"agent_id": "sdk0", "input": {"schema_class": "Message"}}}
    answer = {"message": message(asked, taskId=task["id"])}
    attempts = [
        *((method, {"id": task["id"]}) for method in ("GetTask", "CancelTask", "SubscribeToTask")),
        *((f"{verb}TaskPushNotificationConfig", config) for verb in ("Create", "Get", "Delete")),
        ("ListTaskPushNotificationConfigs", config),
        ("SendMessage", answer),
        ("SendMessage", answer | {"configuration": {"taskPushNotificationConfig": config}}),
    ]
    unknown = stranger.rpc("GetTask", {"id": "unknown"}, agent)["error"]
    for method, params in attempts:
        assert stranger.rpc(method, params, agent)["error"] == unknown, method
    for params in ({}, {"contextId": task["contextId"]}):
        assert stranger.rpc("ListTasks", params, agent)["result"]["totalSize"] == 0
    assert caller.rpc("GetTask", {"id": task["id"]})["result"] == task
    assert caller.rpc("GetTaskPushNotificationConfig", config)["result"] == config


def test_a_task_belongs_to_its_agent_s_door(caller):
    task = caller.task("hello")
    assert caller.rpc("GetTask", {"id": task["id"]}, "sdk1")["error"]["code"] == -32001


def test_nobody_joins_another_s_context_at_the_agent(caller, stranger):
    context = uuid.uuid4().hex
    for who in (caller, stranger, caller):
        assert who.task("hello", contextId=context)["contextId"] == context
    heard = [said["contextId"] for said, _ in caller.world.agents["sdk0"].received[-3:]]
    assert heard[0] == heard[2] != heard[1] and context not in heard
