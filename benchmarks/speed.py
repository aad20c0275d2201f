"""What governance costs, beside forwarders that have none. docs/performance.md has the method.

    python benchmarks/speed.py calls | signed_in | streams | memory | stored | verify | slow

It reads /proc, so it runs on Linux. Everything is on loopback.
"""

import argparse
import asyncio
import ctypes
import hashlib
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import orjson
import uvloop
from peers import KINDS, SPDX, WORD

HARNESS = [sys.executable, "-m", "dd_harness.cli"]
HEADERS = {"Content-Type": "application/json", "A2A-Version": "1.0"}
QUESTION = {"schema_class": "Question", "text": "Which licence suits open data?"}
ROUNDS, LONE, CHUNKS = 5, 25, 41
COLUMNS = """| Agent | In front of it | CPU a call | Calls/s | Added p50 | Added p99 | Memory |
|---|---|---|---|---|---|---|"""
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process, url, startup_s):
        self.pid, self.url, self.startup_s = process.pid, url, startup_s

    def cpu_s(self):
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def settled_cpu_s(self):
        """Once the work that follows a reply, such as crates, is done too."""
        before, now = -1, self.cpu_s()
        while now - before > 0.005:
            time.sleep(0.15)
            before, now = now, self.cpu_s()
        return now

    def memory_mb(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024


@contextmanager
def running(command_for_port, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command_for_port(str(port)), stderr=log, **options)
        try:
            while not answers(f"{url}/healthz"):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode())
                time.sleep(0.02)
            yield Server(process, url, time.perf_counter() - began)
        finally:
            process.terminate()
            process.wait(120)


def answers(url):
    try:
        DIRECT.open(url, timeout=600).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


def peer(role, *upstream):
    script = Path(__file__).with_name("peers.py")
    return running(lambda port: [sys.executable, script, role, port, *upstream])


def deploy(folder, agent, limit=None, issuer=None):
    """The default configuration, but for `limit` on concurrency and `issuer` to sign in with."""
    own = f", max_concurrency: {limit}" if limit else ""
    pin = f"path: {SPDX}, id_field: id, sha256: {hashlib.sha256(SPDX.read_bytes()).hexdigest()}"
    files = {
        "profile": f"profile_id: b\nversion: 1\nagents: {dict.fromkeys(KINDS, 'advise')}",
        "agents": "agents:\n"
        + "".join(f"- {{name: {k}, url: '{agent.url}/{k}'{own}}}\n" for k in KINDS),
        "sources": f"sources: [{{snapshot_refs: ['spdx:3.29'], {pin}}}]",
    }
    who = f"oidc_issuer: {issuer.url}\noidc_client_id: workbench" if issuer else "principal_id: b"
    settings = "".join(f"{name}: {name}.yaml\n" for name in files) + f"runs: runs\n{who}\n"
    files["harness"] = settings + (f"max_per_principal: {limit}\n" if limit else "")
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)
    return ["--config", str(folder / "harness.yaml")]


def harness(config):
    return running(lambda port: [*HARNESS, "serve", "--port", port, *config])


def address(server, kind, governed):
    if not governed:
        return f"{server.url}/{kind}/a2a"
    return server.url + ("/a2a" if kind == "contract" else f"/agents/{kind}/a2a")


async def load(url, kind, count, callers, headers=(), text=QUESTION["text"]):
    """Each call's seconds, and the wall time of all. Every call must end as a completed task.

    A stream's seconds are those until its first chunk.
    """
    data = {"agent_id": kind, "input": QUESTION}
    parts = [{"data": data} if kind == "contract" else {"text": text}]
    method = "SendStreamingMessage" if kind == "stream" else "SendMessage"
    headers = HEADERS | dict(headers)
    numbers, seconds = iter(range(count)), []

    async def caller(session):
        for _ in numbers:  # a repeated messageId would be answered from the ledger
            message = {"messageId": os.urandom(8).hex(), "role": "ROLE_USER", "parts": parts}
            call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}
            began, body, first = time.perf_counter(), b"", None
            async with session.post(url, data=orjson.dumps(call), headers=headers) as reply:
                async for piece in reply.content.iter_any():
                    body += piece
                    if kind == "stream" and not first and WORD.encode() in body:
                        first = time.perf_counter()
            seconds.append((first or time.perf_counter()) - began)
            if b"TASK_STATE_COMPLETED" not in body:
                raise RuntimeError(url, body[:600])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(caller(session) for _ in range(callers)))
        return seconds, time.perf_counter() - began


def send(*arguments):
    return uvloop.run(load(*arguments))


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100)
    return cuts[49] * 1000, cuts[98] * 1000


def compare(agent, kind, ways, count, callers, text=QUESTION["text"]):
    """Prints a row for each of `ways`, which maps names to a server, a URL and headers.

    Rounds alternate between the servers, so that a noisy moment falls on all of them.
    Gives each one's CPU a call, in ms.
    """
    cpu, rate, alone = ({name: [] for name in ways} for _ in range(3))
    direct = []
    for _, url, headers in ways.values():
        send(url, kind, 2 * callers, callers, headers, text)
    for _ in range(ROUNDS):
        for name, (server, url, headers) in ways.items():
            before = server.settled_cpu_s()
            rate[name].append(count / send(url, kind, count, callers, headers, text)[1])
            cpu[name].append((server.settled_cpu_s() - before) / count * 1000)
    for _ in range(max(count // LONE, 1)):  # each block's first call also connects
        for name, (_, url, headers) in ways.items():
            alone[name] += send(url, kind, LONE + 1, 1, headers, text)[0][1:]
        direct += send(address(agent, kind, False), kind, LONE + 1, 1, (), text)[0][1:]
    for name, (server, *_) in ways.items():
        both = zip(percentiles(alone[name]), percentiles(direct), strict=True)
        p50, p99 = (through - straight for through, straight in both)
        print(
            f"| {kind} | {name} | {statistics.median(cpu[name]):.2f} ms "
            f"| {statistics.median(rate[name]):.0f} | {p50:.1f} ms | {p99:.1f} ms "
            f"| {server.memory_mb():.0f} MB |",
            flush=True,
        )
    return {name: statistics.median(each) for name, each in cpu.items()}


@contextmanager
def side_by_side(folder, agent):
    """Gives a function from a kind of agent to the three ways of calling it."""
    with (
        peer("stock", agent.url) as stock,
        peer("bare", agent.url) as bare,
        harness(deploy(folder, agent)) as ours,
    ):
        print(COLUMNS)
        servers = {"a2a-sdk forwarder": stock, "bare forwarder": bare, "dd-harness": ours}
        yield lambda kind: {n: (s, address(s, kind, s is ours), ()) for n, s in servers.items()}


def calls(folder, agent, count):
    with side_by_side(folder, agent) as ways:
        for kind in ("plain", "contract"):
            compare(agent, kind, ways(kind), count or 1000, 32)


def streams(folder, agent, count):
    with side_by_side(folder, agent) as ways:
        short = compare(agent, "stream", ways("stream"), count or 128, 32, "1")
        long = compare(agent, "stream", ways("stream"), 16, 16, str(CHUNKS))
        for name in long:
            print(f"{name}: {(long[name] - short[name]) / (CHUNKS - 1):.3f} ms a further chunk")


def signed_in(folder, agent, count, venv=None):
    from contextforge import contextforge

    with ExitStack() as stack:
        issuer = stack.enter_context(peer("issuer"))
        with DIRECT.open(f"{issuer.url}/signed-in") as reply:
            bearer = {"Authorization": f"Bearer {reply.read().decode()}"}
        ours = stack.enter_context(harness(deploy(folder, agent, issuer=issuer)))
        ways = {"dd-harness": (ours, address(ours, "plain", True), bearer)}
        if venv:
            theirs = stack.enter_context(contextforge(venv))
            entry = {"name": "plain", "endpoint_url": address(agent, "plain", False)}
            theirs.post("/a2a", {"agent": entry | {"agent_type": "jsonrpc"}})
            ways["ContextForge"] = theirs, f"{theirs.url}/a2a/plain/jsonrpc", theirs.headers
        print(COLUMNS)
        compare(agent, "plain", ways, count or 200, 8)


def memory(folder, agent, count):
    count = count or 100_000
    with harness(deploy(folder, agent)) as server:
        for more, total in ((count // 10, count // 10), (count - count // 10, count)):
            send(address(server, "contract", True), "contract", more, 32)
            server.settled_cpu_s()
            print(f"after {total:,} runs: {server.memory_mb():.1f} MB", flush=True)


def slow(folder, agent, count):
    count = count or 1000
    with harness(deploy(folder, agent, limit=count)) as server:
        seconds, wall = send(address(server, "slow", True), "slow", count, count)
        print(
            f"{len(seconds):,} of {count:,} answered in {wall:.1f} s; {server.memory_mb():.0f} MB"
        )


def filled(folder, agent, count):
    from stored_runs import multiply

    config = deploy(folder, agent)
    if not (folder / "runs").exists():
        with harness(config) as server:
            send(address(server, "contract", True), "contract", 1, 1)
    multiply(folder / "runs", count)
    return config


def verify(folder, agent, count):
    count = count or 1_000_000
    config, began = filled(folder, agent, count), time.perf_counter()
    verifying = subprocess.Popen([*HARNESS, "verify", *config], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(verifying.pid, 0)
    took = f"{time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1024:.0f} MB at most"
    print(f"verify, {count:,} runs: exit {status}, {took}")


def stored(folder, agent, count):
    config = filled(folder, agent, count or 1_000_000)
    with harness(config) as server:
        print(f"start-up: {server.startup_s:.1f} s; {server.memory_mb():.0f} MB")
        for query in ("", "agent=contract", "status=failed", "source=MIT", "until=2020-01-01"):
            seconds = []
            for _ in range(101):
                began = time.perf_counter()
                answers(f"{server.url}/runs?{query}")
                seconds.append(time.perf_counter() - began)
            first = f"first {seconds[0] * 1000:.1f} ms"
            print(
                f"/runs?{query}: {first}, then p50 %.1f ms, p99 %.1f ms" % percentiles(seconds[1:])
            )


if __name__ == "__main__":
    scenarios = {s.__name__: s for s in (calls, signed_in, streams, memory, stored, verify, slow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--count", type=int, help="calls in a round, or runs")
    parser.add_argument("--folder", type=Path, help="keep the ledger here, to measure it again")
    parser.add_argument("--contextforge", type=Path, metavar="VENV", help="for signed_in")
    options = parser.parse_args()
    scenarios["signed_in"] = partial(signed_in, venv=options.contextforge)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    with tempfile.TemporaryDirectory() as scratch, peer("agent") as the_agent:
        scenarios[options.scenario](options.folder or Path(scratch), the_agent, options.count)
