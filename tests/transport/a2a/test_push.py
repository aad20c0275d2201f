"""Push configs, and what reaches a webhook."""

import asyncio
import base64
import json
import uuid

import pytest
from a2a import types
from a2a.compat.v0_3 import a2a_v0_3_pb2
from a2a.compat.v0_3 import types as legacy
from a2a.utils.errors import TaskNotFoundError
from google.protobuf.json_format import MessageToDict, ParseDict
from support.parts import make_conductor
from support.processes import Deployment, eventually, free_port
from support.sdk_agent import message, send

from dd_harness.transport.a2a import push
from dd_harness.transport.a2a.push import Configs, Webhook, is_listed

CREATE, DELETE = "CreateTaskPushNotificationConfig", "DeleteTaskPushNotificationConfig"
SECRETS = {
    "token": "t0ken-5ecret",
    "authentication": {"scheme": "Bearer", "credentials": "cr3d-5ecret"},
}


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def hook(world, name):
    return {"url": f"{world.webhook.url}/{name}"}


def inline(hook, **more):
    return {"taskPushNotificationConfig": hook, **more}


def kinds(bodies):
    return [next(iter(body)) for body in bodies]


async def test_configs_are_created_read_listed_and_deleted(caller, dialect, hook):
    task_id = caller.task("ask")["id"]
    config = {"taskId": task_id, "id": "first one", **hook, **SECRETS}
    which = {"task_id": task_id, "id": "first one"}
    async with caller.client("sdk0", dialect) as client:

        async def create(given):
            made = ParseDict(given, types.TaskPushNotificationConfig())
            return MessageToDict(await client.create_task_push_notification_config(made))

        async def listed():
            asked = types.ListTaskPushNotificationConfigsRequest(task_id=task_id)
            page = await client.list_task_push_notification_configs(asked)
            return [MessageToDict(found) for found in page.configs]

        assert await create(config) == config
        unnamed = await create({"taskId": task_id, **hook})
        assert await create({"taskId": task_id, **hook}) == unnamed
        assert await listed() == [config, unnamed]
        get = types.GetTaskPushNotificationConfigRequest(**which)
        assert MessageToDict(await client.get_task_push_notification_config(get)) == config
        for _ in range(2):
            delete = types.DeleteTaskPushNotificationConfigRequest(**which)
            await client.delete_task_push_notification_config(delete)
        assert await listed() == [unnamed]
        with pytest.raises(TaskNotFoundError):
            await client.get_task_push_notification_config(get)


@pytest.mark.parametrize("streaming", [False, True])
async def test_notifications_speak_the_dialect_of_their_config(
    caller, dialect, hook, name, streaming
):
    async with caller.client("sdk0", dialect, streaming=streaming) as client:
        first, *_ = await send(client, "chunks", configuration=inline(hook | SECRETS))
    bodies = caller.world.webhook.until(name, "completed")
    if dialect[1] == "1.0":
        events = [ParseDict(body, types.StreamResponse()) for body in bodies]
        assert events[0].task.id == first["task"]["id"]
        texts = [part.text for event in events for part in event.artifact_update.artifact.parts]
        assert events[-1].status_update.status.state == types.TaskState.TASK_STATE_COMPLETED
    elif dialect[0] == "JSONRPC":
        tasks = [legacy.Task.model_validate(body) for body in bodies]
        texts = [part.root.text for part in tasks[-1].artifacts[0].parts]
    else:
        tasks = [ParseDict(body, a2a_v0_3_pb2.Task()) for body in bodies]
        texts = [part.text for part in tasks[-1].artifacts[0].parts]
    assert texts == ["one ", "two"]
    for _, headers in caller.world.webhook.posts[name]:
        assert headers["x-a2a-notification-token"] == "t0ken-5ecret"
        assert headers["authorization"] == "Bearer cr3d-5ecret"


def test_a_nested_config_is_taken_and_read_back_as_net_s_sdk_has_it(caller, hook, name):
    which = {"taskId": caller.task("ask")["id"]}
    made = caller.rpc(CREATE, {**which, "configId": "c", "config": hook | SECRETS})["result"]
    assert made.items() >= {**which, "id": "c", "pushNotificationConfig": hook | SECRETS}.items()
    assert caller.rpc("ListTaskPushNotificationConfig", which)["result"]["configs"] == [made]
    unlisted = {**which, **hook, "config": {"url": "http://hooks.invalid/"}}
    assert "push_hosts" in caller.rpc(CREATE, unlisted)["error"]["message"]
    caller.task("this", **which)
    caller.world.webhook.until(name, "completed")
    assert caller.world.webhook.posts[name][0][1]["authorization"] == "Bearer cr3d-5ecret"


@pytest.mark.parametrize("first", [True, False])
def test_a_message_s_config_may_have_net_s_name(caller, hook, name, first):
    turn = {} if first else {"taskId": caller.task("ask")["id"]}
    task = caller.task("this", configuration={"pushNotificationConfig": hook}, **turn)
    caller.world.webhook.until(name, "completed")
    found = caller.rpc("GetTaskPushNotificationConfig", {"taskId": task["id"]})["result"]
    assert found["pushNotificationConfig"] == hook


def test_a_config_made_mid_run_starts_from_the_task_as_it_stands(caller, hook, name):
    task = caller.task(f"wait {name}", configuration={"returnImmediately": True})
    eventually(lambda: "artifacts" in caller.rpc("GetTask", {"id": task["id"]})["result"])
    caller.rpc(CREATE, {"taskId": task["id"], **hook})
    caller.world.agents["sdk0"].released.add(name)
    bodies = caller.world.webhook.until(name, "completed")
    assert kinds(bodies) == ["task", "artifactUpdate", "statusUpdate"]
    assert bodies[0]["task"]["artifacts"][0]["parts"] == [{"text": "one "}]


def test_a_cancelled_or_rejected_task_is_pushed(caller, hook, name):
    caller.rpc("CancelTask", {"id": caller.task("ask", configuration=inline(hook))["id"]})
    assert "input_required" in str(caller.world.webhook.until(name, "canceled")[-2]).lower()
    caller.task("hi", agent="forbidden", configuration=inline(hook))
    assert kinds(caller.world.webhook.until(name, "rejected"))[-1] == "task"


def test_withheld_output_is_not_pushed(caller, hook, name):
    caller.task("chunks", agent="checked", configuration=inline(hook, returnImmediately=True))
    pushed = json.dumps(caller.world.webhook.until(name, "grounding-violation"))
    assert '"one "' not in pushed and '"two"' not in pushed


def test_a_deleted_config_gets_nothing_more(caller, hook, name):
    task_id = caller.task("ask")["id"]
    caller.rpc(CREATE, {"taskId": task_id, "id": "gone", "url": f"{hook['url']}-gone"})
    caller.rpc(DELETE, {"taskId": task_id, "id": "gone"})
    caller.task("this", taskId=task_id, configuration=inline(hook))
    caller.world.webhook.until(name, "completed")
    assert caller.world.webhook.bodies(f"{name}-gone") == []


def test_a_failed_post_is_repeated_in_order_and_a_redirect_not_followed(caller, hook, name):
    caller.world.webhook.statuses[name] = [503, 204, 307]
    caller.task("hello", configuration=inline(hook))
    bodies = caller.world.webhook.until(name, "completed")
    assert kinds(bodies) == ["task", "task", "statusUpdate", "artifactUpdate", "statusUpdate"]
    assert caller.world.webhook.bodies("redirected") == []
    assert "HTTP 307" in caller.world.harness.log and name not in caller.world.harness.log


def webhook_at(url):
    return Webhook({"taskId": "t", "id": "c", "url": url}, ("JSONRPC", "1"), True)


async def test_retries_and_the_backlog_are_bounded(
    world, hook, name, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("dd_harness.base.webhooks.PAUSES_S", (0, 0, 0))
    world.webhook.statuses[name] = [500] * 4
    monkeypatch.setattr(push, "CLOSING_GRACE_S", 30)
    async with make_conductor(tmp_path) as conductor:
        configs, webhook = Configs(conductor.parts.store), webhook_at(hook["url"])
        await configs.write("t", "c", webhook)
        sender = push.Delivery(configs, conductor.parts.jobs, ["127.0.0.1"])
        for n in range(push.MAX_QUEUED + 2):
            sender.post(webhook, [{"event": n}], lambda n=n: {"up to": n}, at_rest=False)
        await asyncio.wait_for(sender.close(), 60)
    assert world.webhook.bodies(name) == [{"task": {"up to": 64}}] * 4 + [{"event": 65}]
    assert "given up: HTTP 500" in caplog.text


def test_a_host_that_is_not_listed_is_refused_before_any_run(caller):
    unlisted = {"url": f"http://127.0.0.1:{free_port()}/hook"}
    params = {"message": message("hi"), "configuration": inline(unlisted)}
    assert "push_hosts" in caller.rpc("SendMessage", params)["error"]["message"]
    assert caller.rpc("ListTasks", {})["result"]["totalSize"] == 0
    error = caller.rpc(CREATE, {"taskId": caller.task("ask")["id"], **unlisted})["error"]
    assert error["code"] == -32602


@pytest.mark.parametrize(
    ("url", "listed"),
    [
        ("https://HOOKS.example:8443/a?b", True),
        ("https://port.example/", True),
        ("http://[::1]:9/", True),
        ("http://port.example/", False),
        ("https://sub.hooks.example/", False),
        ("https://hooks.example.other.example/", False),
        ("https://hooks.example@other.example/", False),
        ("https://other.example\\@hooks.example/", False),
        ("https://other.example/#hooks.example", False),
        ("ftp://hooks.example/", False),
        ("https://hooks.example:many/", False),
        ("hooks.example", False),
    ],
)
def test_only_the_listed_hosts_match(url, listed):
    assert is_listed(url, ["Hooks.example", "port.example:443", "[::1]"]) is listed


def test_a_token_cannot_add_a_header(caller, hook):
    config = {"taskId": caller.task("ask")["id"], **hook, "token": "a\r\nX-Evil: 1"}
    assert "printable ASCII" in caller.rpc(CREATE, config)["error"]["message"]


def test_a_task_has_a_limited_number_of_configs(caller, hook):
    config = {"taskId": caller.task("hello")["id"], **hook}
    replies = [caller.rpc(CREATE, {**config, "id": f"a/{n}"}) for n in range(9)]
    assert all("result" in reply for reply in replies[:8])
    assert "8 push configs at most" in replies[8]["error"]["message"]
    caller.request("DELETE", f"/tasks/{config['taskId']}/pushNotificationConfigs/a%2F0")
    assert "result" in caller.rpc(CREATE, {**config, "id": "a/8"})


def test_a_config_outlives_a_restart_and_is_unreadable_on_disk(world, tmp_path, hook, name):
    harness = Deployment(tmp_path, {"a": world.agents["sdk0"].url}, push_hosts=["127.0.0.1"])
    with harness:
        params = {"message": message("ask"), "configuration": inline(hook | SECRETS)}
        task = harness.rpc("SendMessage", params, agent="a")["result"]["task"]
    with harness:
        harness.rpc("SendMessage", {"message": message("this", taskId=task["id"])}, agent="a")
        world.webhook.until(name, "completed")
    assert world.webhook.posts[name][-1][1]["authorization"] == "Bearer cr3d-5ecret"
    (stored,) = [json.dumps(entry) for entry in harness.entries() if "sealed" in str(entry)]
    sealed = base64.b64decode(stored.partition('"sealed": "')[2].partition('"')[0])
    on_disk = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(b"5ecret" in data or name.encode() in data for data in (sealed, *on_disk))
