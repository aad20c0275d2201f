"""Finding an agent: its card, its endpoint, and both as they change."""

import asyncio
import gzip

import pytest
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from support import wire_agent
from support.processes import free_port
from support.wire_agent import WireAgent, at, error, governed, never, until

from dd_harness.domain.events import AgentFailed
from dd_sdk.contract import AGENT_SPEC

served, wire = wire_agent.served, wire_agent.wire


def contract(**changes):
    params = {"grounding_mode": "none", "action_class": "advise", "accepts": {}, "emits": {}}
    return {"capabilities": {"extensions": [{"uri": AGENT_SPEC, "params": params | changes}]}}


async def cause(harness):
    with pytest.raises(AgentFailed) as failed:
        await harness.agent.card()
    assert failed.value.failure.slug == "agent-unavailable"
    return failed.value.failure.found["error"]


async def test_an_agent_that_is_down_is_used_once_it_is_up(tmp_path):
    port = free_port()
    async with governed(tmp_path, f"http://127.0.0.1:{port}") as harness:
        assert harness.agent.health == "unknown"
        for _ in range(7):
            problem = await harness.problem()
            assert (problem["slug"], problem["retryable"]) == ("agent-unavailable", True)
            assert "effect" not in problem and str(port) not in problem["detail"]
        assert harness.agent.health == "down"
        with WireAgent().serving(port):
            assert await harness.problem() is None
            assert harness.agent.health == "up"


async def test_an_agent_that_comes_back_is_asked_for_its_card_first(tmp_path):
    port, agent = free_port(), WireAgent()
    async with governed(tmp_path, f"http://127.0.0.1:{port}") as harness:
        with agent.serving(port):
            assert (await harness.view()).document["agent_version"] == "1"
        assert (await harness.problem())["slug"] == "agent-unavailable"
        agent.card = {"version": "2"}
        with agent.serving(port):
            assert (await harness.view()).document["agent_version"] == "2"


@pytest.mark.parametrize(
    ("registered", "kept_at"),
    [
        ("", "/.well-known/agent-card.json"),
        ("/inner/a/", "/inner/a/.well-known/agent-card.json"),
        ("/inner?v=1", "/inner/.well-known/agent-card.json"),
        ("", "/.well-known/agent.json"),
        ("/cards/a.json", "/cards/a.json"),
        ("/v1/card", "/v1/card"),
    ],
)
async def test_the_url_is_a_base_or_the_card_itself(tmp_path, wire, registered, kept_at):
    wire.card = lambda seen: JSONResponse(wire.published()) if seen.path == kept_at else 404
    async with governed(tmp_path, wire.url + registered) as harness:
        assert await harness.problem() is None


@pytest.mark.parametrize(
    ("card", "said"),
    [
        (HTMLResponse("<html>Sign in</html>"), "not JSON"),
        (Response(b'{"name": "a", "name": "b"}'), "duplicate key"),
        (JSONResponse([]), "not a JSON object"),
        (Response(b" " * 2**21), "over the cap of 1048576 bytes"),
        (Response(gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"}), "compressed"),
        (RedirectResponse("/moved"), "redirects are not followed"),
        (404, "HTTP 404; check url"),
        (401, "HTTP 401; check auth"),
        ({"skills": 3}, "not an A2A card"),
        ({"capabilities": {"extensions": [None]}}, "unusable"),
        ({"capabilities": {"extensions": [{"uri": "x", "params": {"n": 2**63}}]}}, None),
        ({"supportedInterfaces": []}, "neither JSON-RPC nor HTTP+JSON"),
        (at("urn:example:agent"), "not an HTTP URL"),
        (at("http://127.0.0.1:port/"), "not an HTTP URL"),
        (contract(grounding_mode="vibes"), "grounding_mode is 'vibes'"),
        (contract(accepts={"Q": {"type": 7}}), "does not compile"),
    ],
)
async def test_an_odd_card_works_or_is_refused_with_its_cause(tmp_path, wire, card, said):
    wire.card = card
    async with governed(tmp_path, wire.url) as harness:
        problem = await harness.problem()
        if said is None:
            assert problem is None
        else:
            assert said in await cause(harness)
            assert problem["slug"] == "agent-unavailable" and not wire.calls


async def test_an_endpoint_that_holds_a_user_name_is_refused(tmp_path, wire):
    wire.card = at(wire.url.replace("//", "//someone@"))
    async with governed(tmp_path, wire.url) as harness:
        assert "not an HTTP URL" in await cause(harness)


@pytest.mark.parametrize("card", [404, 500, HTMLResponse("?")])
async def test_a_key_in_the_urls_query_is_never_quoted(tmp_path, wire, card):
    wire.card = card
    async with governed(tmp_path, f"{wire.url}?code=hunter2") as harness:
        assert wire.url in (said := await cause(harness)) and "hunter2" not in said


async def test_a_remote_ref_in_a_schema_is_never_fetched(tmp_path, wire):
    wire.card = contract(accepts={"Q": {"$ref": f"{wire.url}/schema.json"}})
    async with governed(tmp_path, wire.url) as harness:
        assert "does not compile" in await cause(harness)
    assert [seen.path for seen in wire.fetches] == ["/.well-known/agent-card.json"]


async def test_a_card_that_never_comes_ends_the_call_at_its_deadline(tmp_path, wire):
    wire.card = never
    async with governed(tmp_path, wire.url, timeout_s=0.1) as harness:
        assert (await harness.problem())["slug"] == "agent-timeout"


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0", "[::]", "[::1]", "LOCALHOST"])
async def test_a_card_that_names_itself_is_called_at_its_registered_host(tmp_path, wire, host):
    wire.card = at(wire.url.replace("127.0.0.1", host) + "/own")
    async with governed(tmp_path, wire.url) as harness:
        assert await harness.problem() is None
    assert f"http://{wire.calls[0].headers['host']}{wire.calls[0].path}" == f"{wire.url}/own"


async def test_another_origin_is_called_only_where_allowed(tmp_path, wire):
    with WireAgent().serving() as other:
        for endpoint in (other.url.replace("127.0.0.1", "localhost"), other.url):
            wire.card = at(f"{endpoint}/rpc")
            async with governed(tmp_path, wire.url) as harness:
                assert "allow_origins" in await cause(harness)
        assert not other.calls
        async with governed(tmp_path, wire.url, allow_origins=[other.url]) as harness:
            assert await harness.problem() is None
        assert len(other.calls) == 1


async def test_endpoint_replaces_an_address_that_only_the_agent_can_use(tmp_path, wire):
    wire.card = at(f"http://localhost:{free_port()}/rpc")
    async with governed(tmp_path, wire.url, endpoint=f"{wire.url}/mapped") as harness:
        assert await harness.problem() is None
    assert wire.calls[0].path == "/mapped"


async def test_a_fresh_card_is_fetched_once(tmp_path, wire):
    async with governed(tmp_path, wire.url) as harness:
        await asyncio.gather(*(harness.view() for _ in range(5)))
        await harness.view()
    assert (len(wire.fetches), len(wire.calls)) == (1, 6)


async def test_a_changed_card_comes_into_use(tmp_path, wire):
    async with governed(tmp_path, wire.url, card_refresh_s=0.01) as harness:
        assert (await harness.agent.card()).version == "1"
        wire.card = {"version": "2"}
        async with asyncio.timeout(30):
            while (await harness.agent.card()).version != "2":
                await asyncio.sleep(0.005)


async def test_a_card_that_turns_unusable_leaves_use_until_it_is_mended(tmp_path, wire, caplog):
    async with governed(tmp_path, wire.url, card_refresh_s=0.01) as harness:
        assert await harness.problem() is None
        wire.card = contract(grounding_mode="vibes")
        async with asyncio.timeout(30):
            while not (problem := await harness.problem()):
                await asyncio.sleep(0.005)
        assert problem["detail"] == "the agent's card is unusable"
        assert caplog.text.count("grounding_mode is 'vibes'") == 1
        wire.card = {}
        assert await harness.problem() is None


@pytest.mark.parametrize(("grace_s", "usable"), [(300, True), (0, False)])
async def test_a_card_that_cannot_be_fetched_lasts_for_its_grace(
    tmp_path, wire, caplog, grace_s, usable
):
    async with governed(tmp_path, wire.url, card_refresh_s=0.01, card_grace_s=grace_s) as harness:
        await harness.agent.card()
        wire.card = 500
        await asyncio.sleep(0.02)
        await harness.view()
        await until(lambda: "was not refreshed" in caplog.text)
        assert (await harness.problem() is None) == usable
        assert harness.agent.health == ("up" if usable else "down")


async def test_a_disabled_agent_gets_no_request_and_needs_no_secret(tmp_path, wire):
    auth = {"bearer": {"env": "UNSET_TOKEN"}}
    async with governed(tmp_path, wire.url, disabled=True, auth=auth) as harness:
        assert (await harness.problem())["detail"] == "the agent is disabled"
        assert harness.agent.health == "disabled"
    assert not wire.calls and not wire.fetches


async def test_the_extended_card_is_asked_of_the_agent(tmp_path, wire):
    wire.replies = [wire.published(description="More"), error(-32007)]
    async with governed(tmp_path, wire.url) as harness:
        assert (await harness.agent.extended_card()).document["description"] == "More"
        with pytest.raises(AgentFailed) as failed:
            await harness.agent.extended_card()
    assert failed.value.failure.found["code"] == -32007
    assert wire.methods == ["GetExtendedAgentCard"] * 2
