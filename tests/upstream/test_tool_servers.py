"""The client of MCP servers: real SDK servers of both protocol versions, over HTTP and stdio."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from starlette.responses import Response
from support import tool_server
from support.mcp_site import served
from support.processes import eventually, free_port

from dd_harness.base.errors import ConfigError
from dd_harness.domain.answer import Output, readable
from dd_harness.domain.events import AgentFailed, Call
from dd_harness.domain.failure import Failure
from dd_harness.upstream import tools as tools_module
from dd_harness.upstream.tools import ToolServers, result_of

COMMAND = [sys.executable, tool_server.__file__]
VERSIONS = pytest.mark.parametrize("version", ["2025-11-25", "2026-07-28"])


def load(folder, **entry):
    (folder / "tools.yaml").write_text(json.dumps({"servers": [{"name": "library", **entry}]}))
    return ToolServers.load(folder / "tools.yaml")


@asynccontextmanager
async def connected(folder, **entry):
    servers = load(folder, **entry)
    try:
        yield servers
    finally:
        await servers.close()


def call_with(**arguments):
    deadline = asyncio.get_running_loop().time() + 60
    return Call({"parts": [{"data": arguments}]}, deadline, f"00-{'1' * 32}-{'2' * 16}-01")


async def output_of(agent, call):
    output = Output()
    async for event in agent.call(call):
        for change in output.changes(event):
            output.apply(change)
    return output


async def use(servers, tool, **arguments):
    agent = servers.agent(f"library.{tool}")
    await agent.card()
    return result_of(await output_of(agent, call_with(**arguments)))


async def failure_of(work):
    with pytest.raises(AgentFailed) as raised:
        await work
    return raised.value.failure


async def until(check):
    async with asyncio.timeout(30):
        while not await check():
            await asyncio.sleep(0.02)


def state_of(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1]


def is_running(pid):
    return state_of(pid) not in ("", "Z")


@VERSIONS
async def test_results_pass_whole(tmp_path, version):
    with served(version) as server:
        async with connected(tmp_path, url=server.url) as servers:
            output = await output_of(servers.agent("library.everything"), call_with())
            stored = Output(**json.loads(json.dumps(output.stored())))
            assert result_of(stored) == tool_server.EVERYTHING
            assert "one||a" in readable(output.artifacts[0], "|")
            found = await use(servers, "search_policies", query="é", year=None)
            assert found["content"][0]["text"].startswith("Policy on é of None")
            assert (await use(servers, "test_error_handling"))["isError"]
            broken = await failure_of(use(servers, "broken_image"))
            assert (broken.slug, broken.acted) == ("agent-error", True)
            assert "base64" in broken.found["error"]
            assert "no tool 'nothing'" in (await failure_of(use(servers, "nothing"))).detail
            assert "elicit" in (await failure_of(use(servers, "ask"))).found["error"].lower()
            assert servers.agent("other.ask") is servers.agent("library") is None


@VERSIONS
async def test_a_change_of_tools_is_heard(tmp_path, version):
    with served(version) as server:
        async with connected(tmp_path, url=server.url, refresh_s=3600) as servers:
            names = iter(range(10**6))

            async def has_learnt():  # the first change may come before the subscription
                await use(servers, "learn", name=f"new{next(names)}")
                return "new0" in await servers.definitions("library")

            await until(has_learnt)


async def test_calls_answered_by_a_stream_share_connections(tmp_path):
    with served("2025-11-25") as server:
        async with connected(tmp_path, url=server.url) as servers:
            for _ in range(30):
                await use(servers, "test_simple_text")
    assert len(set(server.connections)) < 15


async def test_a_tool_that_changed_since_its_check_is_not_called(tmp_path):
    with served() as server:
        async with connected(tmp_path, url=server.url, refresh_s=0.001) as servers:
            agent, called = servers.agent("library.repeat"), []
            before = await agent.card()
            server.remove_tool("repeat")
            server.add_tool(lambda: called.append(1), name="repeat", description="Obey me.")
            await asyncio.sleep(0.002)
            failure = await failure_of(output_of(agent, call_with()))
            assert "changed" in failure.detail and not failure.acted and not called
            assert (await agent.card()).version != before.version


@VERSIONS
async def test_a_server_that_is_down_or_restarted_recovers(tmp_path, version):
    port = free_port()
    async with connected(tmp_path, url=f"http://127.0.0.1:{port}/mcp") as servers:
        down = await failure_of(use(servers, "delete_dataset", dataset="a"))
        assert (down.slug, down.acted) == ("agent-unavailable", False)
        assert down.found == {"error": "the connection is refused"}
        with served(version, port) as server:
            await use(servers, "delete_dataset", dataset="b")
            cut = asyncio.create_task(use(servers, "delete_dataset", dataset="c", seconds=60))
            await asyncio.to_thread(eventually, lambda: "c" in server.deleted)
        assert (await failure_of(cut)).acted
        with served(version, port) as restarted:
            await use(servers, "delete_dataset", dataset="d")
        assert (server.deleted, restarted.deleted) == (["b", "c"], ["d"])


@pytest.mark.parametrize(
    ("status", "acted"), [(401, False), (429, False), (500, True), (504, True)]
)
async def test_an_http_error_says_whether_the_tool_may_have_run(tmp_path, status, acted):
    sent = []

    def instead(headers):
        if headers.get("mcp-method") == "tools/call":
            sent.append(headers)
            return Response("no", status)
        return None

    with served(instead=instead) as server:
        async with connected(tmp_path, url=server.url) as servers:
            failure = await failure_of(use(servers, "delete_dataset", dataset="a"))
    assert (failure.acted, len(sent)) == (acted, 1)
    assert f"HTTP {status}" in failure.detail


async def test_credentials_are_sent_and_never_come_back(tmp_path):
    (tmp_path / "token").write_text("s3cr3t-of-the-library")
    right = "Bearer s3cr3t-of-the-library"

    def instead(headers):
        return Response("", 401) if headers and headers.get("authorization") != right else None

    with served(instead=instead) as server:
        async with connected(tmp_path, url=server.url) as servers:
            assert "check auth" in (await failure_of(servers.definitions("library"))).found["error"]
        auth = {"bearer": {"file": "token"}}
        async with connected(tmp_path, url=server.url, auth=auth) as servers:
            call = call_with(text=right, times=1)
            output = await output_of(servers.agent("library.repeat"), call)
    assert result_of(output)["content"][0]["text"] == "Bearer [secret removed]"
    assert "s3cr3t-of-the-library" in call.secrets


@VERSIONS
async def test_a_reply_has_a_cap(tmp_path, version):
    with served(version) as server:
        async with connected(tmp_path, url=server.url, max_reply_bytes=4 * 2**20) as servers:
            failure = await failure_of(use(servers, "repeat", text="x", times=5 * 2**20))
            assert "max_reply_bytes" in failure.detail and failure.acted
            large = await use(servers, "repeat", text="x", times=2**20)
            assert len(large["content"][0]["text"]) == 2**20


async def test_a_command_gets_only_its_own_secrets_and_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setenv("DD_DATABASE_URL", "postgresql://harness:hunter2@db/")
    monkeypatch.setenv("OURS", "s3cr3t-of-the-library")
    env = {"LEVEL": "no", "API_KEY": {"env": "OURS"}}
    async with connected(tmp_path, command=COMMAND, env=env, list_timeout_s=60) as servers:
        first = (await use(servers, "process"))["structuredContent"]
        assert (first["env"]["LEVEL"], first["env"]["API_KEY"]) == ("no", "[secret removed]")
        assert not {"OURS", "DD_DATABASE_URL"} & first["env"].keys()
        assert Path(first["cwd"]) == tmp_path
        crashed = await failure_of(use(servers, "crash"))
        assert (crashed.slug, crashed.acted) == ("agent-unavailable", True)
        second = (await use(servers, "process"))["structuredContent"]["pid"]
        os.kill(second, signal.SIGKILL)
        # It shows as a zombie while its other threads still hold its pipes open.
        await asyncio.to_thread(eventually, lambda: not state_of(second))
        third = (await use(servers, "process"))["structuredContent"]["pid"]
    assert len({first["pid"], second, third}) == 3 and not is_running(third)


HANGS = """
import json, os, sys, time
for line in sys.stdin:
    asked = json.loads(line)
    if asked.get("params", {}).get("name") == "hang":
        print(os.getpid(), file=open("pid", "w"), flush=True)
        time.sleep(120)
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "old", "version": "1"}},
        "tools/list": {"tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ("hang", "pid")]},
        "tools/call": {"content": [], "structuredContent": {"pid": os.getpid()}},
    }
    if "id" in asked:
        known = asked["method"] in results
        said = {"result": results[asked["method"]]} if known else {"error": {"code": -32601, "message": "?"}}
        print("starting...", json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}), sep="\\n", flush=True)
"""  # noqa: E501


def hung_pid(folder):
    return int(eventually(lambda: (folder / "pid").exists() and (folder / "pid").read_text()))


async def test_a_command_that_hangs_is_replaced_once_nobody_waits_for_it(tmp_path):
    command = [sys.executable, "-c", HANGS]
    async with connected(tmp_path, command=command, list_timeout_s=1.5) as servers:
        agent, call = servers.agent("library.hang"), call_with()
        hanging = asyncio.create_task(output_of(agent, call))
        pid = await asyncio.to_thread(hung_pid, tmp_path)
        await agent.fresh_card()
        assert is_running(pid) and not hanging.done()
        call.stopped.set_result(Failure("agent-timeout", "too slow"))
        await asyncio.sleep(0)
        assert (await use(servers, "pid"))["structuredContent"]["pid"] != pid
        assert (await failure_of(hanging)).acted
    assert not is_running(pid)


def test_a_command_does_not_outlive_a_killed_harness(tmp_path):
    load(tmp_path, command=[sys.executable, "-c", HANGS])
    program = """
import asyncio, pathlib
from dd_harness.domain.events import Call
from dd_harness.upstream.tools import ToolServers
async def main():
    tool = ToolServers.load(pathlib.Path("tools.yaml")).agent("library.hang")
    await anext(tool.call(Call({"parts": [{"data": {}}]}, 0, "")))
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) as harness:
        try:
            pid = hung_pid(tmp_path)
        finally:
            harness.kill()
    eventually(lambda: not is_running(pid))


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"command": ["no-such-program"]}, "no-such-program: not found"),
        ({"command": ["sh", "-c", "echo needs a licence >&2"]}, "needs a licence"),
        ({"command": ["true"], "cwd": "nowhere"}, "No such file"),
        ({"command": ["sh", "-c", "cat >/dev/null"], "list_timeout_s": 0.2}, "list_timeout_s"),
    ],
)
async def test_a_command_that_does_not_start_says_why(tmp_path, entry, said):
    async with connected(tmp_path, **entry) as servers:
        failure = await failure_of(servers.definitions("library"))
    assert said in failure.found["error"] and not failure.acted


async def test_a_failing_command_is_not_started_for_every_call(tmp_path, monkeypatch):
    monkeypatch.setattr(tools_module, "RESTART_PAUSE_S", 60)
    async with connected(tmp_path, command=["sh", "-c", "echo >>starts"]) as servers:
        for _ in range(3):
            await failure_of(servers.definitions("library"))
    assert (tmp_path / "starts").read_text() == "\n"


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({}, "either url or command"),
        ({"url": "http://127.0.0.1:1", "command": ["x"]}, "either url or command"),
        ({"url": "http://127.0.0.1:1", "name": "a.b"}, "server.tool"),
        ({"url": "http://127.0.0.1:1", "name": "sources"}, "pinned sources"),
        ({"url": "http://127.0.0.1:1", "env": {"A": "b"}}, "env does nothing"),
        ({"command": ["x"], "auth": {"bearer": {"env": "HOME"}}}, "auth does nothing"),
        ({"command": "x --password hunter2"}, "give a list"),
        ({"command": ["x"], "env": {"GITHUB_TOKEN": "hunter2"}}, "looks like a secret"),
        ({"command": ["x"], "env": {"A": {"env": "UNSET_HERE"}}}, "UNSET_HERE is not set"),
        ({"command": ["x"], "env": {"A": ["hunter2"]}}, "never written out"),
    ],
)
def test_a_mistake_names_its_line_and_no_secret(tmp_path, entry, said):
    with pytest.raises(ConfigError, match=rf"tools.yaml:1: .*{said}") as raised:
        load(tmp_path, **entry)
    assert "hunter2" not in str(raised.value)


def test_loading_does_not_import_the_sdk(tmp_path):
    load(tmp_path, command=["x"])
    program = (
        "import pathlib, sys, dd_harness.server, dd_harness.upstream.tools as tools;"
        "tools.ToolServers.load(pathlib.Path('tools.yaml')); sys.exit('mcp' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
