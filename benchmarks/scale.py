"""What large calls cost, and how long they keep others waiting. docs/performance.md has the method.

    python benchmarks/scale.py [ROW ...]

Each row has a new server. It reads /proc, so it runs on Linux. Everything is on loopback.
"""

import asyncio
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import aiohttp
import orjson
import workloads as work
import yaml
from speed import running

TICK_S = 0.005
PRIVATE = {"privacy": {"stored": "redact"}}
RULE = {"agents": ["granted"], "then": "deny", "reason": "No."}
RULES = {"rules": [RULE | {"id": f"r{n}", "when": f"size(input) > {n + 9}"} for n in range(500)]}


@dataclass(frozen=True)
class Row:
    title: str
    size: int
    send: Callable
    profile: dict = field(default_factory=dict)
    prepare: Callable | None = None


def streamed(order, agent="plain"):
    return work.telling(order, stream=True, agent=agent)


def granted(order):
    return work.telling(order, agent="granted")


ROWS = {
    "artifacts": Row("20,000 chunks, each its own artifact", 20_000, streamed("artifacts")),
    "grounded": Row(
        "The same after a tool call, with claims checked", 20_000, streamed("grounded", "granted")
    ),
    "appends": Row("20,000 chunks of one artifact", 20_000, streamed("appends")),
    "statuses": Row("20,000 status messages", 20_000, streamed("statuses")),
    "messages": Row("20,000 bare messages", 20_000, streamed("messages")),
    "turns": Row("50 turns of 20 KB each way", 50, work.turns),
    "long-task": Row(
        "500 turns of 200 bytes each way",
        500,
        lambda c, n: work.turns(c, n, 200),
        {"max_turns": 500},
    ),
    "file": Row("A 3 MB file, then 19 short turns", 3_000_000, work.file_then_turns),
    "list": Row(
        "`ListTasks` over 50 tasks with 3 MB files", 50, work.first_page, prepare=work.stored_files
    ),
    "table-in": Row("A 3 MB JSON table in", 3_000_000, work.table_in),
    "table-out": Row("A 2 MB JSON table out", 2_000_000, work.telling("table")),
    "contract-in": Row("A 3 MB table to a contract agent", 3_000_000, work.ordering("table-in")),
    "contract-out": Row("A 2 MB table from it", 2_000_000, work.ordering("table-out")),
    "contract-prose": Row("250 KB of its sentences, checked", 250_000, work.ordering("prose")),
    "mcp-in": Row("A 3 MB table at `/mcp`", 3_000_000, work.table_in_at_mcp),
    **{
        name: Row(f"{title} of three such runs", 3_000_000, read, prepare=work.large_runs)
        for name, title, read in (
            ("read-run", "`GET /runs/{id}`", work.reading("/runs/{}")),
            ("read-task", "`GetTask`", work.reading("GetTask")),
            ("read-crate", "The crates", work.reading("/runs/{}/crate")),
            ("export", "Both exports", work.exporting),
        )
    },
    "private": Row("1 MB each way under the privacy gate", 1_000_000, work.text_both_ways, PRIVATE),
    "tool-text": Row("A tool's result of 2 MB of text", 2_000_000, granted("tool-text")),
    "tool-table": Row("A tool's result of a 2 MB table", 2_000_000, granted("tool-table")),
    "table-to-tool": Row("A 3 MB table to a tool", 3_000_000, granted("table-to-tool")),
    "stdio-table": Row("A 2 MB table from a command", 2_000_000, granted("tool-table@local")),
    "table-to-stdio": Row("A 3 MB table to it", 3_000_000, granted("table-to-tool@local")),
    "model": Row("3 MB to a model, and 0.5 MB back", 3_000_000, granted("model")),
    "tokens": Row("20,000 tokens from a model, in one burst", 20_000, granted("tokens")),
    "uploads": Row("Forty 3 MB uploads at once", 40, work.uploads),
    "tables-in": Row("The same as JSON tables", 40, work.table_uploads),
    "small-tables": Row(
        "A hundred 1 MB tables at once", 100, partial(work.table_uploads, size=1_000_000)
    ),
    "tables-out": Row("Forty 2 MB tables out at once", 40, work.at_once("table 2000000", "plain")),
    "tool-tables": Row("The same from a tool", 40, work.at_once("tool-table 2000000")),
    "reads": Row("Reading forty 3 MB tables at once", 40, work.reads, prepare=work.paused_tasks),
    "next-turns": Row(
        "A next turn of each at once", 40, work.next_turns, prepare=work.paused_tasks
    ),
    "cancels": Row("Cancelling each at once", 40, work.cancels, prepare=work.paused_tasks),
    "repeats": Row(
        "Forty calls for a 2 MB table, sent again", 40, work.same_messages, {}, work.same_messages
    ),
    "mcp-uploads": Row("Forty 3 MB texts at `/mcp`", 40, work.uploads_at_mcp),
    "models": Row("Forty 3 MB model requests at once", 40, work.at_once("model 3000000")),
    "model-streams": Row("Ten bursts of 20,000 tokens at once", 10, work.at_once("tokens 20000")),
    "late-tokens": Row(
        "The same with log probabilities, read 5 s late", 10, work.at_once("late-tokens 20000")
    ),
    "embeddings": Row("Forty 3 MB embeddings at once", 40, work.at_once("embeddings 3000000")),
    "tools": Row("Forty 3 MB tool results at once", 40, work.at_once("tool-text 3000000")),
    "stdio-tools": Row("The same from a command", 40, work.at_once("tool-text@local 3000000")),
    "tools-in-turn": Row("Forty 3 MB tool results in one run", 40, granted("tool-texts")),
    "streams": Row("Ten 10 MB streams at once", 10, work.streams),
    "late-streams": Row("The same, read 5 s late", 10, partial(work.streams, late_s=5)),
    "many-artifacts": Row(
        "Twenty streams of 20,000 artifacts at once",
        20,
        work.at_once("artifacts 20000", "plain", stream=True),
    ),
    "calls": Row("200 small calls", 200, work.small_calls),
    "rules": Row("The same, with 500 rules for another agent", 200, work.small_calls, RULES),
}


class Meter:
    """Runs in the server's process. Each SIGUSR1 writes what was used since the one before."""

    def __init__(self, path, counting):
        self.path, self.counting, self.loop = path, counting, None
        self.lines = self.stall_s = self.began_s = self.ticked_s = 0
        if counting:
            threading.settrace(self.count)

    def tick(self):
        now = time.process_time()
        self.stall_s, self.ticked_s = max(self.stall_s, now - self.ticked_s), now
        self.loop.call_later(TICK_S, self.tick)

    def count(self, frame, event, argument):
        self.lines += 1
        return self.count

    def begin(self):
        if self.counting:
            sys.settrace(self.count)
        else:
            self.tick()

    def report(self, *_):
        if self.loop is None:
            self.loop = asyncio.get_running_loop()
            self.loop.call_soon_threadsafe(self.begin)
        self.loop.call_soon_threadsafe(self.write)

    def write(self):
        peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        used = {"cpu_s": time.process_time() - self.began_s, "stall_s": self.stall_s}
        used |= {"lines": self.lines, "peak": int(peak_kb) * 1024}
        self.path.with_suffix(".new").write_bytes(orjson.dumps(used))
        self.path.with_suffix(".new").rename(self.path)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
        self.lines, self.stall_s, self.began_s = 0, 0, time.process_time()


def serve(folder, port, counting):
    from dd_harness.cli import main

    signal.signal(signal.SIGUSR1, Meter(Path(folder, "meter"), counting == "True").report)
    sys.argv[1:] = ["serve", "--port", port, "--config", f"{folder}/harness.yaml"]
    main()


def agent():
    return running(lambda port: [sys.executable, work.__file__, port])


@contextmanager
def metered(agent_url, profile, counting=False, **settings):
    """A server with default settings, but for those given. Gives a function that measures a row.

    `counting`: count the lines of Python that it runs, in place of timing its stalls.
    """
    servers = [{"name": "library", "url": f"{agent_url}/mcp"}]
    servers.append({"name": "local", "command": [sys.executable, work.__file__]})
    tools = (f"{server['name']}.{tool}" for server in servers for tool in ("text", "table"))
    reach = {"tools": dict.fromkeys(tools, "read"), "models": ["m"]}
    permitted = {"plain": "advise", "granted": {"action_class": "advise", **reach}}
    agents = [{"name": n, "url": agent_url, "grant": n == "granted"} for n in permitted]
    agents.append({"name": "contract", "url": f"{agent_url}/contract"})
    permitted["contract"] = "advise"
    target = {"name": "m", "transport": "openai", "boundary": "local", "model": "m"}
    files = {
        "profile": {"profile_id": "b", "version": 1, "agents": permitted, **profile},
        "agents": {"agents": agents},
        "sources": {"sources": []},
        "tools": {"servers": servers},
        "models": {"targets": [target | {"url": f"{agent_url}/v1"}]},
    }
    files["harness"] = {n: f"{n}.yaml" for n in files} | {"runs": "runs", "principal_id": "b"}
    files["harness"] |= settings
    with tempfile.TemporaryDirectory() as folder:
        for name, document in files.items():
            Path(folder, f"{name}.yaml").write_text(
                yaml.safe_dump(orjson.loads(orjson.dumps(document)))
            )
        command = [sys.executable, __file__, "serve", folder]
        with running(lambda port: [*command, port, str(counting)]) as server:
            for first in ("tool-text", "tool-text@local"):
                asyncio.run(measure(server, Path(folder), Row("", 10, granted(first)), 10))
            yield lambda row, size: asyncio.run(measure(server, Path(folder), row, size))


async def measure(server, folder, row, size):
    async def reading():
        os.kill(server.pid, signal.SIGUSR1)
        async with asyncio.timeout(60):
            while not (folder / "meter").exists():
                await asyncio.sleep(0.005)
        used = orjson.loads((folder / "meter").read_bytes())
        (folder / "meter").unlink()
        return used | {"stored": sum(one.stat().st_size for one in folder.rglob("*.jsonl"))}

    connector = aiohttp.TCPConnector(keepalive_timeout=2)  # the server closes what stays idle
    async with aiohttp.ClientSession(connector=connector) as session:
        caller = work.Caller(session, server.url)
        if row.prepare:
            await row.prepare(caller, size)
        before, caller.received = await reading(), 0
        await row.send(caller, size)
        after = await reading()
    return after | {"stored": after["stored"] - before["stored"], "received": caller.received}


def main(names):
    print(
        "| Work | CPU | Longest stall | Peak memory | Ledger | Replies |\n|---|---|---|---|---|---|"
    )
    with agent() as the_agent:
        for row in (ROWS[name] for name in names or ROWS):
            with metered(the_agent.url, row.profile) as measured:
                used = measured(row, row.size)
            times = f"{used['cpu_s']:.2f} s | {used['stall_s'] * 1000:.0f} ms"
            sizes = f"{used['stored'] / 1e6:.1f} MB | {used['received'] / 1e6:.1f} MB"
            print(f"| {row.title} | {times} | {used['peak'] / 1e6:.0f} MB | {sizes} |", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main(sys.argv[1:])
