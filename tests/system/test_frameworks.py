"""Agents on three frameworks are governed with three settings changed, and no line of code.

The MCP server is real. The model is a script.
"""

import asyncio
import json
import re
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support.doubles import serving
from support.issuer import issuer
from support.mcp_site import served, with_tools
from support.peers import installed
from support.processes import Deployment, environment, eventually, free_port
from support.providers import chunk, completion
from support.replicas import replicas

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

TIED_BY = {"plain": "only-run", "traced": "tracestate"}
AGENTS = (*TIED_BY, "reader")
RULES = [{"id": f"rule-{n}", "text": f"Policy on rule-{n}: keep it for {n} years."} for n in (3, 5)]
REPEATED = r"Policy on .*? years\.|This call has NOT been made"
TERMS = {
    "action_class": "advise",
    "models": ["scripted"],
    "tools": {"library.search_policies": "read", "library.delete_dataset": "delete"},
}
NO_TELEMETRY = {
    **{f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")},
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


class ScriptedModel:
    """Asks for one tool, and repeats its result. The number in the question is its input tokens.

    While `together` is a barrier, each request waits at it.
    """

    together = None

    def app(self, url):
        self.url, self.routes_used = f"{url}/v1", set()
        return Starlette(routes=[Route("/v1/{api:path}", self._answer, methods=["POST"])])

    async def _answer(self, request):
        api, body = request.path_params["api"], await request.json()
        self.routes_used.add(api)
        if self.together:
            await asyncio.wait_for(self.together.wait(), 50)
        said = body["input" if api == "responses" else "messages"]
        question = [message for message in said if message.get("role") == "user"][-1]
        subject, number = re.search(r"(topic|ds|rule)-(\d+)", json.dumps(question)).group(0, 2)
        result = said[-1].get("output") or (said[-1].get("role") == "tool" and said[-1]["content"])
        text = call = None
        if result:
            text = re.search(REPEATED, str(result))
            text = text[0] if text else f"Something is wrong: {result}"
        elif subject.startswith("rule"):
            call = {"name": "read", "arguments": json.dumps({"id": subject})}
        elif subject.startswith("ds"):
            call = {"name": "delete_dataset", "arguments": json.dumps({"dataset": subject})}
        else:
            call = {"name": "search_policies", "arguments": json.dumps({"query": subject})}
        if api == "responses":
            return self._response(text, call, int(number))
        return self._chat(text, call, int(number), body.get("stream"))

    def _chat(self, text, call, tokens, streamed):
        usage = {"prompt_tokens": tokens, "completion_tokens": 7, "total_tokens": tokens + 7}
        calls = [{"index": 0, "id": "call-1", "type": "function", "function": call}]
        more, finish = ({"tool_calls": calls}, "tool_calls") if call else ({}, "stop")
        if not streamed:
            whole = completion(text, usage, **more)
            whole["choices"][0]["finish_reason"] = finish
            return JSONResponse(whole)
        words = map(chunk, re.findall(r"\S+\s*", text or ""))
        events = [chunk(role="assistant", **more), *words, chunk(finish=finish)]
        lines = [*map(json.dumps, [*events, {"choices": [], "usage": usage}]), "[DONE]"]
        return Response("".join(f"data: {n}\n\n" for n in lines), media_type="text/event-stream")

    def _response(self, text, call, tokens):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        item = {"type": "message", "role": "assistant", "content": content}
        if call:
            item = {"type": "function_call", "call_id": "call-1", **call}
        usage = {"input_tokens": tokens, "output_tokens": 7, "total_tokens": tokens + 7}
        usage["input_tokens_details"] = {"cached_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        done = {"id": uuid.uuid4().hex, "status": "completed"}
        about = {"object": "response", "created_at": 1, "model": "gemma3", "usage": usage}
        return JSONResponse({**done, **about, "output": [{**done, **item}]})


def key_of(way):
    return f"key-of-the-{way}-agent-0123456789abcdef"


@pytest.fixture(scope="module")
def world():
    """What stands around the harness, and how a deployment is told of it."""
    model = ScriptedModel()
    with issuer() as people, served() as library, serving(model.app):

        def prepare(deployment):
            target = {"name": "scripted", "transport": "openai", "boundary": "local"}
            target |= {"url": model.url, "model": "gemma3"}
            deployment.write("models.yaml", {"targets": [target]})
            for way in AGENTS:
                (deployment.folder / f"{way}.key").write_text(key_of(way))
            return with_tools(deployment, library={"url": library.url})

        profile = {"agents": dict.fromkeys(AGENTS, TERMS)}
        profile["actions_requiring_approval"] = ["delete"]
        settings = {"profile": profile, "models": "models.yaml", "tools": "tools.yaml"}
        settings["sources"] = {"rules:1": RULES}
        yield SimpleNamespace(
            model=model,
            library=library,
            prepare=prepare,
            settings=settings | people.settings,
            researcher=people.headers("ada"),
            steward=people.headers("sam", roles=["steward"]),
        )


def entry(way, port):
    url = f"http://127.0.0.1:{port}"
    return {"url": url, "key": {"file": f"{way}.key"}, "traced": way == "traced", "timeout_s": 120}


@contextmanager
def agent(folder, way, port, harness_url, server="library"):
    three = {
        "MODEL_URL": f"{harness_url}/grant/v1",
        "API_KEY": key_of(way),
        "MCP_URL": f"{harness_url}/grant/mcp/{server}",
    }
    variables = environment(**three, **NO_TELEMETRY)
    command = ["venv/bin/opentelemetry-instrument"] * (way == "traced")
    command += [folder / "venv/bin/python", "agent.py", str(port)]
    log = folder / f"{way}.log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=out, stderr=out) as process,
    ):

        def has_a_card():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/.well-known/agent-card.json").is_success

        try:
            eventually(has_a_card, 240)
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["adk", "strands", "openai_agents"])
def site(request, world, tmp_path_factory):
    """The framework's agent runs as `plain` and as `traced`. One test starts it as `reader`."""
    scratch = tmp_path_factory.mktemp(request.param)
    folder, ports = installed(request.param, scratch), {way: free_port() for way in AGENTS}
    agents = {way: entry(way, port) for way, port in ports.items()}
    with ExitStack() as stack:
        site = stack.enter_context(world.prepare(Deployment(scratch, agents, **world.settings)))
        for way in TIED_BY:
            stack.enter_context(agent(folder, way, ports[way], site.url))
        site.framework = request.param
        site.reader = agent(folder, "reader", ports["reader"], site.url, "sources")
        yield site
    assert "Traceback" not in site.log


def ask(world, site, way, text, **headers):
    message = {"schema_class": "Message", "message_text": text}
    return site.envelope(way, message, headers=world.researcher | headers)


def get(world, site, path):
    return httpx.get(site.url + path, headers=world.steward, timeout=60).raise_for_status().json()


def check_reading(world, site, way, number, envelope):
    """The run has its own calls, and no other's."""
    assert envelope["outcome"]["status"] == "succeeded", envelope
    policy = f"Policy on topic-{number} of 2000: keep data for 10 years."
    assert envelope["payload"]["message_text"].strip() == policy
    [read], [child] = envelope["evidence"], envelope["children"]
    assert (read["tool"], read["retrieval"]) == ("library.search_policies", "witnessed")
    assert policy in str(read["content"])
    counts = [envelope["usage"][n] for n in ("model_calls", "input_tokens", "output_tokens")]
    assert counts == [2, 2 * number, 14]
    spans = get(world, site, f"/runs/{envelope['invocation_id']}")["spans"]
    named = [(span["name"], span.get("attributes", {})) for span in spans]
    calls = [(name, about) for name, about in named if "dd.tied_by" in about]
    assert [name for name, _ in calls] == ["chat", "execute_tool", "chat"]
    assert {about["dd.tied_by"] for _, about in calls} == {TIED_BY[way]}
    assert calls[1][1]["dd.invocation_id"] == child


def read_at_once(world, site, way, callers):
    """All claim the same trace, which must confuse nothing."""
    trace = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "tracestate": "dd=mine"}
    numbers = range(101, 101 + callers)
    with ThreadPoolExecutor(callers) as pool:
        asking = [pool.submit(ask, world, site, way, f"And topic-{n}?", **trace) for n in numbers]
    for number, asked in zip(numbers, asking, strict=True):
        check_reading(world, site, way, number, asked.result())


@contextmanager
def overlapping(model, callers):
    """No run gets an answer from the model until all of them have asked."""
    model.together = asyncio.Barrier(callers)
    try:
        yield
    finally:
        model.together = None


def tidy(world, site, way):
    """Gives the review."""
    world.library.deleted.clear()
    first, again = (ask(world, site, way, "Please tidy away ds-2") for _ in range(2))
    assert first["payload"]["message_text"].strip() == "This call has NOT been made"
    [review] = first["awaits"]
    assert again["awaits"] == [review] and world.library.deleted == []
    shown = json.dumps(get(world, site, f"/reviews/{review}"))
    assert '{"dataset": "ds-2"}' in shown and "Please tidy away ds-2" in shown
    return review


def approve(world, site, review):
    decision = {"decision": "approve", "reason": "It is a duplicate."}
    url = f"{site.url}/reviews/{review}"
    return httpx.post(url, json=decision, headers=world.steward, timeout=60).is_success


def check_deleted_once(world, site, review):
    eventually(lambda: "deleted ds-2" in str(get(world, site, f"/runs/{review}")))
    assert not approve(world, site, review)
    assert world.library.deleted == ["ds-2"]


@pytest.mark.parametrize("way", TIED_BY)
def test_a_read_is_witnessed_and_its_tokens_are_counted(world, site, way):
    world.model.routes_used.clear()
    check_reading(world, site, way, 11, ask(world, site, way, "What about topic-11?"))
    api = "responses" if site.framework == "openai_agents" else "chat/completions"
    assert world.model.routes_used == {api}


@pytest.mark.parametrize("way", TIED_BY)
def test_a_deletion_waits_for_a_steward_and_is_made_once(world, site, way):
    review = tidy(world, site, way)
    assert approve(world, site, review)
    check_deleted_once(world, site, review)


def test_each_turn_of_a_conversation_has_the_pinned_record_that_it_read(world, site):
    context = {}
    with site.reader:
        for rule in RULES:
            said = {"messageId": rule["id"], "role": "ROLE_USER", "parts": [{"text": rule["id"]}]}
            sent = {"message": said | context}
            reply = site.rpc("SendMessage", sent, agent="reader", headers=world.researcher)
            [answer] = reply["result"].values()
            context = {"contextId": answer["contextId"]}
            run = get(world, site, f"/runs/{answer['metadata']['dd.invocation_id']}")["envelope"]
            assert run["payload"]["message_text"].strip() == rule["text"]
            [read], [checked] = run["evidence"], run["checks"]["sources"]
            assert read["source_id"] == checked["source_id"] == rule["id"]
            assert (checked["status"], checked["retrieval"]) == ("verified", "witnessed")


def test_the_callers_of_a_plain_agent_take_turns(world, site):
    read_at_once(world, site, "plain", 4)


def test_sixteen_runs_of_a_traced_agent_have_no_call_on_the_wrong_run(world, site):
    with overlapping(world.model, 16):
        read_at_once(world, site, "traced", 16)


def test_a_key_holds_across_replicas_and_an_approval_across_a_restart(world, tmp_path, database):
    """Callers reach one replica, and the agent's three settings name the other."""
    folder, port = installed("openai_agents", tmp_path), free_port()
    agents = {"traced": entry("traced", port)}
    settings = world.settings | {"prepare": world.prepare, "replica_timeout_s": 15}
    settings["profile"] = settings["profile"] | {"agents": {"traced": TERMS}}
    with replicas(tmp_path, database, 2, agents, **settings) as (one, other):
        with agent(folder, "traced", port, other.url):
            with overlapping(world.model, 8):
                read_at_once(world, one, "traced", 8)
            review = tidy(world, one, "traced")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda replica: (replica.stop(), replica.start()), (one, other)))
            decided = pool.map(lambda replica: approve(world, replica, review), (one, other))
            assert sorted(decided) == [False, True]
        check_deleted_once(world, other, review)
