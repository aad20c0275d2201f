"""The MCP endpoints of a real server, through the SDK's client in both protocol versions."""

import json
from types import SimpleNamespace

import httpx
import pytest
from support import tool_server
from support.doubles import serving
from support.issuer import issuer
from support.mcp_site import KEY, KEYED, client_of, live_run, served, with_tools
from support.processes import Deployment, free_port
from support.releasing import atlas, records
from support.sdk_agent import SdkAgent

from dd_harness.domain.card import Schema, Schemas
from dd_harness.transport.mcp.agents import _input_schema
from dd_sdk.hosting import asgi_app

MODES = pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
TOOLS = {
    "library.search_policies": "read",
    "library.everything": "read",
    "library.test_error_handling": "read",
    "library.delete_dataset": "delete",
    "library.record_consent": "read",
    "down.anything": "read",
    "hasty.delete_dataset": "read",
}
SOURCES = {
    "atlas": records(),
    "policies:1": [{"id": "p1", "text": "Keep data of Australia."}, {"id": "Land1", "text": "x"}],
    "salaries:1": {"records": [{"id": "s1", "text": "Australia pays."}], "scope": "hr"},
}
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        issuer() as provider,
        served() as library,
        served() as slow,
        SdkAgent().serving() as agent,
        serving(lambda url: asgi_app(atlas)) as atlas_url,
    ):
        nowhere = f"http://127.0.0.1:{free_port()}"
        agents = {"helpdesk": {"url": agent.url, "traced": True, **KEYED}, "atlas": atlas_url}
        agents |= {"eraser": agent.url, "hidden": agent.url, "gone": nowhere}
        terms = {"helpdesk": {"action_class": "advise", "tools": TOOLS}, "eraser": "delete"}
        terms |= {"atlas": "advise", "gone": "advise"}
        deployment = Deployment(
            tmp_path_factory.mktemp("mcp"),
            agents,
            profile={"agents": terms, "actions_requiring_approval": ["delete"]},
            sources=SOURCES,
            tools="tools.yaml",
            max_body_bytes=2**16,
            **provider.settings,
        )
        servers = {"down": {"url": nowhere}, "hasty": {"url": slow.url, "timeout_s": 2}}
        with with_tools(deployment, library={"url": library.url}, **servers):
            url, token = deployment.url, provider.token("rita")
            yield SimpleNamespace(**locals())
        assert "Traceback" not in deployment.log, deployment.log


def a_run(site):
    return live_run(site.deployment, site.agent, site.provider.headers("rita"))


def said(result):
    return "\n".join(block.text for block in result.content)


@MODES
async def test_a_key_alone_lists_the_permitted_tools_and_calls_none(site, mode):
    async with client_of(f"{site.url}/grant/mcp/library", mode=mode) as client:
        listed = {tool.name: tool for tool in (await client.list_tools()).tools}
        refused = await client.call_tool("search_policies", {"query": "x"})
    assert {f"library.{name}" for name in listed} == {t for t in TOOLS if t.startswith("library.")}
    direct = {tool.name: tool for tool in await site.library.list_tools()}
    assert all(tool == direct[name] for name, tool in listed.items())
    assert refused.is_error and "tracestate" in said(refused)


@MODES
async def test_a_call_is_a_child_of_the_run_that_its_handle_names(site, mode):
    with a_run(site) as first, a_run(site) as second:
        url, stale = f"{site.url}/grant/mcp/library", first.headers["tracestate"]
        async with client_of(url, mode=mode, tracestate=stale) as client:
            meta = {"tracestate": second.headers["tracestate"]}
            whole = await client.call_tool("everything", meta=meta)
            found = await client.call_tool("search_policies", {"query": "x", "year": None})
            failed = await client.call_tool("test_error_handling")
    shown = whole.model_dump(by_alias=True, exclude_none=True, exclude={"result_type"})
    shown["_meta"].pop("io.modelcontextprotocol/serverInfo", None)
    assert shown == tool_server.EVERYTHING
    assert said(found).startswith("Policy on x of None") and not found.is_error
    assert failed.is_error and "test_error_handling" in said(failed)
    assert [len(run.envelope["children"]) for run in (first, second)] == [2, 1]


async def test_what_is_not_made_is_a_result_that_says_why(site):
    with a_run(site) as run:
        state = run.headers["tracestate"]
        async with client_of(f"{site.url}/grant/mcp/library", tracestate=state) as client:
            results = [
                await client.call_tool("delete_dataset", {"dataset": "ds-2"}),
                await client.call_tool("search_policies", {"query": 5}),
                await client.call_tool("learn", {"name": "x"}),
            ]
        async with client_of(f"{site.url}/grant/mcp/down", tracestate=state) as client:
            results.append(await client.call_tool("anything"))
            with pytest.raises(Exception, match="cannot be reached"):
                await client.list_tools()
    for result, word in zip(results, ["steward", "query", "learn", "reached"], strict=True):
        assert result.is_error and word in said(result)
    assert site.library.deleted == []


async def test_a_slow_call_fails_on_record_and_the_next_is_made(site):
    with a_run(site) as run:
        url, state = f"{site.url}/grant/mcp/hasty", run.headers["tracestate"]
        async with client_of(url, tracestate=state) as client:
            late = await client.call_tool("delete_dataset", {"dataset": "a", "seconds": 60})
            prompt = await client.call_tool("delete_dataset", {"dataset": "b"})
    assert late.is_error and "timeout_s" in said(late)
    assert (said(prompt), site.slow.deleted) == ("deleted b", ["a", "b"])
    assert len(run.envelope["children"]) == 2


@MODES
async def test_sources_need_no_names_and_show_only_what_the_run_may_read(site, mode):
    with a_run(site) as run:
        url, state = f"{site.url}/grant/mcp/sources", run.headers["tracestate"]
        async with client_of(url, mode=mode, tracestate=state) as client:
            listed = (await client.list_tools()).tools
            found = await client.call_tool("search", {"query": "Australia", "source": None})
            read = await client.call_tool("read", {"id": "p1"})
            named = await client.call_tool("read", {"id": "Land1", "source": "policies"})
            wrong = {
                "give source": await client.call_tool("read", {"id": "Land1"}),
                "no record": await client.call_tool("read", {"id": "s1"}),
                "are atlas, policies:1": await client.call_tool(
                    "search", {"query": "x", "source": "salaries"}
                ),
                "arguments/limit": await client.call_tool("search", {"query": "x", "limit": 0}),
                "query": await client.call_tool("search"),
                "use search or read": await client.call_tool("write"),
            }
    assert [tool.name for tool in listed] == ["search", "read"]
    assert "policies:1" in listed[0].description and "salaries" not in str(listed)
    assert [hit["id"] for hit in found.structured_content["results"]] == ["Australia", "p1"]
    assert json.loads(said(read))["content"] == SOURCES["policies:1"][0]
    assert named.structured_content["content"]["text"] == "x"
    for why, result in wrong.items():
        assert result.is_error and why in said(result)
    path = f"{site.url}/runs/{run.envelope['invocation_id']}"
    spans = httpx.get(path, headers=site.provider.headers("rita")).json()["spans"]
    reads = [span for span in spans if span["name"] == "retrieval"]
    assert {span["origin"] for span in reads} == {"witnessed"}
    assert [span["attributes"]["source_id"] for span in reads] == ["Australia", "p1", "p1", "Land1"]
    assert [span["name"] for span in spans].count("tool_refused") == len(wrong)


@MODES
async def test_a_caller_gets_each_permitted_agent_as_a_tool(site, mode):
    async with client_of(f"{site.url}/mcp", site.token, mode) as client:
        listed = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
        plain = await client.call_tool("helpdesk", {"message_text": "hello"})
        contract = await client.call_tool("atlas", {"text": "Australia"})
        asked = await client.call_tool("helpdesk", {"message_text": "ask"})
        task = said(asked).split()[-1].rstrip(".")
        answered = await client.call_tool("helpdesk", {"message_text": "this", "task_id": task})
        key = {"dd.idempotency_key": mode}
        twice = [await client.call_tool("atlas", {"text": "Land1"}, meta=key) for _ in range(2)]
    assert listed.keys() == {"helpdesk", "atlas", "eraser"}
    assert (
        listed["helpdesk"]["required"] == ["message_text"] and "text" in listed["atlas"]["required"]
    )
    assert (said(plain), plain.is_error) == ("hello", False)
    run = httpx.get(
        f"{site.url}/runs/{plain.meta['dd.invocation_id']}", headers=site.provider.headers("rita")
    ).json()
    assert run["receipt"] == plain.meta["dd.receipt"]
    assert json.loads(said(contract))["payload"]["capital"] == "Sydney"
    assert contract.structured_content["invocation_id"] == contract.meta["dd.invocation_id"]
    assert said(asked).count("which one?") == 1 and not asked.is_error
    assert (said(answered), answered.meta["dd.task_id"]) == ("this", task)
    assert twice[0].meta["dd.invocation_id"] == twice[1].meta["dd.invocation_id"]


async def test_a_caller_is_told_of_a_refusal_a_failure_and_a_review(site):
    calls = [
        ("hidden", {"message_text": "x"}, "hidden"),
        ("nobody", {}, "nobody"),
        ("gone", {"message_text": "x"}, "failed"),
        ("helpdesk", {"message_text": "fail"}, "it broke"),
        ("helpdesk", {"text": "x"}, "message_text"),
        ("helpdesk", {"message_text": "x", "task_id": 5}, "task_id must be text"),
        ("helpdesk", {"message_text": "x", "task_id": "t" * 257}, "limit of 256"),
        ("eraser", {"message_text": "x"}, "waits for a steward"),
    ]
    async with client_of(f"{site.url}/mcp", site.token) as client:
        for tool, arguments, word in calls:
            result = await client.call_tool(tool, arguments)
            assert result.is_error and word in said(result), tool
    assert result.meta["dd.review"]["invocation_id"] in said(result)


def test_an_agent_with_several_inputs_has_one_schema():
    def holding(kind):
        defined = {"$defs": {"Value": {"type": kind}}, "required": ["value"]}
        return {"type": "object", "properties": {"value": {"$ref": "#/$defs/Value"}}, **defined}

    schema = Schema(_input_schema(Schemas({"A": holding("string"), "B": holding("integer")})))
    cases = [("A", "x"), ("B", 1), ("A", 1), ("C", 1)]
    valid = [not schema.faults({"schema_class": name, "value": value}) for name, value in cases]
    assert valid == [True, True, False, False]


def test_a_client_learns_where_to_sign_in(site):
    challenge = httpx.post(f"{site.url}/mcp", json=LIST).headers["www-authenticate"]
    about = httpx.get(challenge.removeprefix('Bearer resource_metadata="').rstrip('"')).json()
    assert about["resource"] == f"{site.url}/mcp"
    assert about["authorization_servers"] == [site.provider.url]


@pytest.mark.parametrize("path", ["/mcp", "/grant/mcp/library"])
def test_the_limits_of_other_routes_apply(site, path):
    own, other = (site.token, KEY) if path == "/mcp" else (KEY, site.token)

    def status(body=LIST, token=own, method="POST", **headers):
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"} | headers
        content = body if isinstance(body, str) else json.dumps(body)
        return httpx.request(method, site.url + path, content=content, headers=headers).status_code

    assert status() == 200
    assert status(token=other) == 401
    assert status(origin="https://elsewhere.example") == status(host="elsewhere.example") == 403
    assert status(LIST | {"params": {"cursor": "x" * 2**16}}) == 413
    assert status("{") == status('{"id": 1, "id": 2}') == status([LIST]) == 400
    assert status(method="GET") == 405


async def test_nothing_but_tools_is_offered(site):
    async with client_of(f"{site.url}/grant/mcp/library") as client:
        assert client.server_capabilities.model_dump(exclude_none=True).keys() == {"tools"}
        with pytest.raises(Exception, match="Method not found"):
            await client.list_resources()
    headers = {"Authorization": f"Bearer {KEY}"}
    assert httpx.post(f"{site.url}/grant/mcp/other", json=LIST, headers=headers).status_code == 404
