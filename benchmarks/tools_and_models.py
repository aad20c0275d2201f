"""What a governed tool call and model call cost. docs/performance.md has the method.

    python benchmarks/tools_and_models.py tools | models | runs  [--contextforge VENV]

It reads /proc, so it runs on Linux. Everything is on loopback.
"""

import argparse
import asyncio
import secrets
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import orjson
import uvloop
import yaml
from contextforge import contextforge
from speed import HEADERS, harness, peer

KEY = secrets.token_hex(32)
CALLS_A_RUN, AT_ONCE, ROUNDS, TOKENS = 10, 16, 3, 51
LEAST_CPU_S = 0.5
"""A round lasts until the server has spent this much."""
ANSWER = "Research data is kept for ten years. That holds for all data. Nothing is kept longer."
MCP = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}


def deploy(folder, agent, services):
    terms = {"action_class": "advise", "tools": {"library.search": "read"}, "models": ["m"]}
    entry = {"name": "caller", "url": agent.url, "key": {"file": "key"}, "traced": True}
    target = {"name": "m", "transport": "openai", "boundary": "local", "model": "m"}
    files = {
        "profile": {"profile_id": "b", "version": 1, "agents": {"caller": terms}},
        "agents": {"agents": [entry]},
        "sources": {"sources": []},
        "tools": {"servers": [{"name": "library", "url": f"{services.url}/mcp"}]},
        "models": {"targets": [target | {"url": f"{services.url}/v1"}]},
    }
    files["harness"] = {n: f"{n}.yaml" for n in files} | {"runs": "runs", "principal_id": "b"}
    for name, document in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(document))
    (folder / "key").write_text(KEY)
    return ["--config", str(folder / "harness.yaml")]


def tool_call(url, headers=(), name="search"):
    params = {"name": name, "arguments": {"query": "How long is research data kept?"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return {"url": url, "headers": MCP | dict(headers), "body": body}


def model_call(url, tokens=None):
    messages = [{"role": "user", "content": "Which licence suits open data? " * 64}]
    body = {"model": "m", "messages": messages, "stream": bool(tokens), "max_tokens": tokens or 200}
    headers = {"Authorization": f"Bearer {KEY}"}
    return {"url": f"{url}/v1/chat/completions", "headers": headers, "body": body}


async def load(agent_url, call, runs):
    """In each of the runs, the agent makes `call` several times. Gives each one's wait for text.

    `call` may instead be a list, the calls of one run. That gives a wait for each whole run.
    """
    whole = isinstance(call, list)
    order = {"calls": [call], "times": CALLS_A_RUN, "says": "Done."}
    parts = [{"data": {"calls": call, "times": 1, "says": ANSWER} if whole else order}]

    async def run(session):
        message = {"messageId": secrets.token_hex(8), "role": "ROLE_USER", "parts": parts}
        sent = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        began = time.perf_counter()
        async with session.post(agent_url, data=orjson.dumps(sent), headers=HEADERS) as reply:
            body = await reply.read()
        if b"TASK_STATE_COMPLETED" not in body:
            raise RuntimeError(body[:900])
        [artifact] = orjson.loads(body)["result"]["task"]["artifacts"]
        return [time.perf_counter() - began] if whole else artifact["metadata"]["seconds"]

    async with aiohttp.ClientSession() as session:
        each = await asyncio.gather(*(run(session) for _ in range(runs)))
    return [seconds for of_a_run in each for seconds in of_a_run]


def compare(ways, direct):
    """`ways` maps names to a server and its load. Gives CPU a call and added delay, both in ms."""
    cpu, alone = ({name: [] for name in ways} for _ in range(2))
    straight = []
    for _, *how in ways.values():
        uvloop.run(load(*how, 1))
    for _ in range(ROUNDS):
        for name, (server, *how) in ways.items():
            before, calls = server.settled_cpu_s(), 0
            while server.cpu_s() - before < LEAST_CPU_S:
                calls += len(uvloop.run(load(*how, AT_ONCE)))
            cpu[name].append((server.settled_cpu_s() - before) / calls)
            alone[name] += uvloop.run(load(*how, 1))
        straight += uvloop.run(load(*direct, 1))
    added = {name: min(seconds) - min(straight) for name, seconds in alone.items()}
    return {name: (statistics.median(cpu[name]) * 1000, added[name] * 1000) for name in ways}


def show(what, figures):
    for name, (cpu_ms, added_ms) in figures.items():
        print(f"| {what} | {name} | {cpu_ms:.2f} ms | {added_ms:.1f} ms |", flush=True)


def tools(agent_url, services, bare, ours, options):
    key = {"Authorization": f"Bearer {KEY}"}
    through = f"{ours.url}/agents/caller/a2a", tool_call(f"{ours.url}/grant/mcp/library", key)
    ways = {
        "bare forwarder": (bare, agent_url, tool_call(f"{bare.url}/mcp")),
        "dd-harness": (ours, *through),
    }
    with ExitStack() as stack:
        if options.contextforge:
            # Its default keeps no sessions, and so connects to the tool server anew for each call.
            theirs = contextforge(options.contextforge, USE_STATEFUL_SESSIONS=options.sessions)
            theirs = stack.enter_context(theirs)
            server = {"name": "library", "url": f"{services.url}/mcp"}
            theirs.post("/gateways", server | {"transport": "STREAMABLEHTTP"})
            call = tool_call(f"{theirs.url}/mcp/", signed_in(theirs), "library-search")
            ways["ContextForge"] = theirs, agent_url, call
        show("Tool call", compare(ways, (agent_url, tool_call(f"{services.url}/mcp"))))


def signed_in(gateway):
    """The headers of a client that has made MCP's handshake."""
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "benchmark", "version": "1"}
    opening = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    session = gateway.post("/mcp/", opening, **MCP).headers["Mcp-Session-Id"]
    own = {"Mcp-Session-Id": session} if session else {}
    gateway.post("/mcp/", {"jsonrpc": "2.0", "method": "notifications/initialized"}, **MCP, **own)
    return gateway.headers | own


def models(agent_url, services, bare, ours, options):
    def measure(tokens):
        through = f"{ours.url}/agents/caller/a2a", model_call(f"{ours.url}/grant", tokens)
        ways = {
            "bare forwarder": (bare, agent_url, model_call(bare.url, tokens)),
            "dd-harness": (ours, *through),
        }
        return compare(ways, (agent_url, model_call(services.url, tokens)))

    show("Model call", measure(None))
    short, long = measure(1), measure(TOKENS)
    show("Stream of one token", short)
    for name in long:
        each_ms = (long[name][0] - short[name][0]) / (TOKENS - 1)
        print(f"| Each further token | {name} | {each_ms:.3f} ms | |")


def runs(agent_url, services, bare, ours, options):
    def of_a_run(model_url, *tool):
        return [model_call(model_url), tool_call(*tool)] * 2 + [model_call(model_url)]

    key = {"Authorization": f"Bearer {KEY}"}
    governed = of_a_run(f"{ours.url}/grant", f"{ours.url}/grant/mcp/library", key)
    ways = {
        "bare forwarder": (bare, agent_url, of_a_run(bare.url, f"{bare.url}/mcp")),
        "dd-harness": (ours, f"{ours.url}/agents/caller/a2a", governed),
    }
    show("Whole run", compare(ways, (agent_url, of_a_run(services.url, f"{services.url}/mcp"))))


if __name__ == "__main__":
    scenarios = {scenario.__name__: scenario for scenario in (tools, models, runs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--contextforge", type=Path, metavar="VENV", help="see contextforge.py")
    parser.add_argument(
        "--sessions", choices=("true", "false"), default="true", help="ContextForge's"
    )
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        peer("caller") as agent,
        peer("services") as upstream,
        peer("bare", upstream.url) as forwarder,
        harness(deploy(Path(scratch), agent, upstream)) as governed,
    ):
        print("| Call | Through | CPU | Added delay |\n|---|---|---|---|")
        scenarios[given.scenario](f"{agent.url}/a2a", upstream, forwarder, governed, given)
