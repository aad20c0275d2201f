"""Clients and agents on other people's frameworks work with only the base URL changed."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from support.peers import installed, run
from support.processes import Deployment, eventually
from support.sdk_agent import DIALECTS, SdkAgent, message, sdk_client, send

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

BINDINGS = {"JSONRPC": "js-rpc", "HTTP+JSON": "js-rest"}


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    return installed(".", tmp_path_factory.mktemp("peers"))


@contextmanager
def started(output, *arguments):
    """An agent's process; gives the URL that it prints."""
    with output.open("w") as out:
        process = subprocess.Popen(arguments, cwd=output.parent, stdout=out)
    try:
        eventually(lambda: "\n" in output.read_text() or process.poll() is not None, 120)
        yield output.read_text().split()[0]
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def urls(peers):
    commands = {name: ("node", "agent.js", binding) for binding, name in BINDINGS.items()}
    commands["pydantic"] = (peers / "venv/bin/python", "pydantic_agent.py")
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(started(peers / f"{name}.out", *command))
            for name, command in commands.items()
        } | {"python": stack.enter_context(SdkAgent(DIALECTS[:2]).serving()).url}


@pytest.fixture(scope="module")
def harness(urls, tmp_path_factory):
    terms = {name: {"action_class": "advise", "identifiers": "off"} for name in urls}
    with Deployment(
        tmp_path_factory.mktemp("harness"),
        urls | {"checked": urls["pydantic"]},
        profile={"agents": terms | {"checked": "advise"}},
        sources={
            "repositories:1": {"records": [{"id": "r3d100010468"}], "id_pattern": r"r3d\d{9}"}
        },
    ) as deployment:
        yield deployment


def text(task):
    return "".join(part["text"] for artifact in task["artifacts"] for part in artifact["parts"])


@pytest.mark.parametrize("binding", BINDINGS)
@pytest.mark.parametrize("agent", ["python", "js"])
def test_the_javascript_client_sees_what_it_sees_directly(peers, urls, harness, agent, binding):
    name = BINDINGS[binding] if agent == "js" else agent
    directly, through = (
        json.loads(run("node", "client.js", url, binding, cwd=peers))
        for url in (urls[name], f"{harness.url}/agents/{name}/")
    )
    assert through == directly
    assert through["transport"] == binding and len(through["chunks"]) == 2
    assert through["resumed"][:2] == [True, "TASK_STATE_COMPLETED"]
    assert through["cancelled"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize("dialect", DIALECTS, ids=" ".join)
@pytest.mark.parametrize("name", BINDINGS.values())
async def test_a_javascript_agent_is_paused_and_resumed_in_every_dialect(harness, name, dialect):
    async with sdk_client(f"{harness.url}/agents/{name}", dialect) as client:
        (asked,) = [event["task"] for event in await send(client, "ask")]
        assert asked["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
        ids = {"taskId": asked["id"], "contextId": asked["contextId"]}
        (done,) = await send(client, "the first", **ids)
    assert text(done["task"]) == "resumed: the first"


@pytest.mark.parametrize("name", BINDINGS.values())
def test_a_cancellation_reaches_a_javascript_agent(peers, harness, name):
    def cancelled():
        return (peers / f"{name}.out").read_text().count("cancelled")

    before, at_once = cancelled(), {"returnImmediately": True}
    params = {"message": message("wait"), "configuration": at_once}
    task = harness.rpc("SendMessage", params, agent=name)["result"]["task"]
    harness.rpc("CancelTask", {"id": task["id"]}, agent=name)
    eventually(lambda: cancelled() > before)


@pytest.mark.parametrize("dialect", DIALECTS, ids=" ".join)
async def test_a_pydantic_agent_keeps_its_conversation(harness, dialect):
    async with sdk_client(f"{harness.url}/agents/pydantic", dialect) as client:
        (first,) = await send(client, "one")
        (second,) = await send(client, "two", contextId=first["task"]["contextId"])
    assert [text(first["task"]), text(second["task"])] == ["You said: one", "You said: one, two"]


async def test_a_pydantic_agent_streams_chunks_and_then_replaces_them(harness):
    async with sdk_client(f"{harness.url}/agents/pydantic", streaming=True) as client:
        updates = [e["artifactUpdate"] for e in await send(client, "hi") if "artifactUpdate" in e]
    seen = [(u["artifact"]["parts"][0]["text"], u.get("append", False)) for u in updates]
    assert seen[1:] == [("hi", True), ("You said: hi", False)] and seen[0][0] == "You said: "


async def test_a_pydantic_agents_failure_and_invention_end_as_failed(harness):
    async with sdk_client(f"{harness.url}/agents/checked", streaming=True) as client:
        for order in ("fail", "invent"):
            events = await send(client, order)
            (last,) = events[-1].values()
            assert last["status"]["state"] == "TASK_STATE_FAILED"
            assert "Deposit" not in str(events)
    assert harness.entries()[-1]["header"]["facts"]["problem"] == "grounding-violation"
