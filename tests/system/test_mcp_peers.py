"""Other people's MCP software: the SDK's 1.x, the filesystem server and the conformance suite."""

import json
import subprocess
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support import tool_server
from support.doubles import serving
from support.mcp_site import KEY, KEYED, client_of, live_run, served, with_tools
from support.peers import installed, run
from support.processes import Deployment, eventually, free_port
from support.replicas import replicas
from support.sdk_agent import SdkAgent

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

CALLS = {
    "simple-text": "test_simple_text",
    "image": "test_image_content",
    "audio": "test_audio_content",
    "embedded-resource": "test_embedded_resource",
    "mixed-content": "test_multiple_content_types",
    "error": "test_error_handling",
}
SCENARIOS = ["server-initialize", "ping", "tools-list", *(f"tools-call-{name}" for name in CALLS)]


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    return installed("mcp", tmp_path_factory.mktemp("peers"))


@pytest.fixture(scope="module")
def site(peers, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mcp"), free_port()
    (folder / "documents").mkdir()
    (folder / "documents" / "policy.txt").write_text("Keep data for 10 years.")
    old = [str(peers / "venv/bin/python"), tool_server.__file__]
    tools = [f"library.{tool}" for tool in CALLS.values()]
    tools += ["old.everything", "oldstdio.everything", "files.read_text_file"]
    terms = {"action_class": "advise", "tools": dict.fromkeys(tools, "read")}
    terms["tools"]["files.write_file"] = "write"
    with (
        served() as library,
        SdkAgent().serving() as agent,
        subprocess.Popen([*old, str(port)]) as old_server,
    ):
        try:
            eventually(lambda: answers(f"http://127.0.0.1:{port}"), 120)
            deployment = Deployment(
                folder,
                {"helpdesk": {"url": agent.url, **KEYED}},
                profile={"agents": {"helpdesk": terms}, "actions_requiring_approval": ["write"]},
                tools="tools.yaml",
            )
            files = [str(peers / "node_modules/.bin/mcp-server-filesystem"), "documents"]
            with with_tools(
                deployment,
                library={"url": library.url},
                old={"url": f"http://127.0.0.1:{port}/mcp"},
                oldstdio={"command": old},
                files={"command": files},
            ):
                yield SimpleNamespace(**locals())
        finally:
            old_server.kill()


def answers(url):
    try:
        return httpx.get(url)
    except httpx.TransportError:
        return None


def adding_the_key(target):
    """The suite has no option for a token."""

    async def forward(request):
        kept = {
            k: v
            for k, v in request.headers.items()
            if k.startswith(("mcp-", "accept", "content-t"))
        }
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {KEY}"}) as client:
            content = await request.body()
            reply = await client.request(request.method, target, headers=kept, content=content)
        return Response(
            reply.content, reply.status_code, media_type=reply.headers.get("content-type")
        )

    return serving(lambda url: Starlette(routes=[Route("/", forward, methods=["GET", "POST"])]))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_conformance_scenario_passes_directly_and_through_the_harness(site, peers, scenario):
    with (
        adding_the_key(f"{site.deployment.url}/grant/mcp/library") as through,
        live_run(site.deployment, site.agent) as live,
    ):
        for url in (site.library.url, through):
            suite = peers / "node_modules/.bin/conformance"
            said = run(suite, "server", "--url", url, "--scenario", scenario, cwd=peers)
            assert "Passed: 1/1" in said
    assert len(live.envelope.get("children", ())) == scenario.startswith("tools-call")


@pytest.mark.parametrize("server", ["old", "oldstdio"])
async def test_old_and_new_clients_get_the_same_from_an_old_server(site, peers, server):
    url = f"{site.deployment.url}/grant/mcp/{server}"
    with live_run(site.deployment, site.agent):
        asked = url, KEY, "everything", "{}"
        spoken, old = json.loads(run("venv/bin/python", "client.py", *asked, cwd=peers))
        async with client_of(url) as client:
            assert (spoken, client.protocol_version) == ("2025-11-25", "2026-07-28")
            new = (await client.call_tool("everything")).model_dump(
                by_alias=True, exclude_none=True
            )
    assert old["structuredContent"] == new["structuredContent"]
    assert new["structuredContent"] == tool_server.EVERYTHING["structuredContent"]
    assert new["content"] == tool_server.EVERYTHING["content"]


def test_an_old_client_calls_an_agent(site, peers):
    asked = f"{site.deployment.url}/mcp", "none", "helpdesk", '{"message_text": "hello"}'
    _, result = json.loads(run("venv/bin/python", "client.py", *asked, cwd=peers))
    assert result["content"] == [{"type": "text", "text": "hello"}] and result["meta"]["dd.receipt"]


async def test_the_filesystem_server_is_read_and_its_writing_waits(site):
    policy = site.folder / "documents" / "policy.txt"
    with live_run(site.deployment, site.agent):
        async with client_of(f"{site.deployment.url}/grant/mcp/files") as client:
            listed = [tool.name for tool in (await client.list_tools()).tools]
            written = await client.call_tool("write_file", {"path": str(policy), "content": "No."})
            read = await client.call_tool("read_text_file", {"path": str(policy)})
    assert sorted(listed) == ["read_text_file", "write_file"]
    assert written.is_error and "steward" in written.content[0].text
    assert read.content[0].text == "Keep data for 10 years."


async def test_a_call_at_another_replica_reaches_its_run(tmp_path, database):
    terms = {"action_class": "advise", "tools": {"library.search_policies": "read"}}
    with (
        served() as library,
        SdkAgent().serving() as agent,
        replicas(
            tmp_path,
            database,
            2,
            {"helpdesk": {"url": agent.url, "traced": True, **KEYED}},
            prepare=lambda replica: with_tools(replica, library={"url": library.url}),
            profile={"agents": {"helpdesk": terms}},
            tools="tools.yaml",
        ) as (one, other),
    ):
        url, asked = f"{other.url}/grant/mcp/library", ("search_policies", {"query": "x"})
        with live_run(one, agent) as far, live_run(other, agent) as near:
            there, here = far.headers["tracestate"], near.headers["tracestate"]
            async with client_of(url, mode="legacy", tracestate=f"a=b,{there}") as client:
                assert not (await client.call_tool(*asked)).is_error
                assert not (await client.call_tool(*asked, meta={"tracestate": here})).is_error
            async with client_of(url, tracestate=here) as client:
                assert not (await client.call_tool(*asked, meta={"tracestate": there})).is_error
        async with client_of(url, tracestate=there) as client:
            assert (await client.call_tool(*asked)).is_error
    assert [len(each.envelope["children"]) for each in (far, near)] == [2, 1]
