"""Real replicas on one database, and an agent that lets a test hold its calls back."""

import asyncio
import json
import re
import signal
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from support import wire_agent
from support.postgres import Postgres, sql
from support.processes import Deployment, eventually

TIMEOUT_S = 4
"""Of a replica's silence."""
FINAL = {f"TASK_STATE_{state}" for state in ("COMPLETED", "FAILED", "REJECTED", "CANCELED")}


class Agent(wire_agent.WireAgent):
    """The first word of a message says what it does. "hold" and "stream" wait for `let_go`."""

    def __init__(self):
        super().__init__()
        self.replies = [lambda seen: self._answer(seen)]
        self._free = set()

    def let_go(self, text):
        self._free.add(text)

    def sent(self, text):
        """The messages with this text."""
        return [message for message in self._messages() if message["parts"][0]["text"] == text]

    def times_sent(self):
        return Counter(message["parts"][0]["text"] for message in self._messages())

    def cancelled(self):
        return [seen.rpc["params"]["id"] for seen in self.calls if "Cancel" in seen.rpc["method"]]

    def _messages(self):
        return [m for seen in list(self.calls) if (m := seen.rpc["params"].get("message"))]

    async def _answer(self, seen):
        if "message" not in seen.rpc["params"]:
            return wire_agent.task(None, "CANCELED")["task"]
        text = seen.rpc["params"]["message"]["parts"][0]["text"]

        async def held():
            while text not in self._free:
                await asyncio.sleep(0.01)

        def named(step):
            return json.loads(json.dumps(step).replace('"t"', json.dumps(text)))

        if text.startswith("ask"):
            return named(wire_agent.task("which one?", "INPUT_REQUIRED"))
        if text.startswith("slow"):
            await asyncio.sleep(0.2)
        if not text.startswith(("hold", "stream")):
            return named(wire_agent.task(text))
        first = [wire_agent.chunk("first words")] if text.startswith("stream") else []
        before = map(named, [wire_agent.task(None, "WORKING"), *first])
        after = map(named, [wire_agent.chunk("last words"), wire_agent.status("COMPLETED")])
        return wire_agent.stream(*before, held, *after)(seen)


def unique(word):
    return f"{word} {uuid.uuid4().hex[:8]}"


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def slug(task):
    return task["metadata"]["dd.problem"]["type"].rpartition("/")[2]


class Replica(Deployment):
    http = httpx.Client(headers={"A2A-Version": "1.0"}, timeout=90)

    @property
    def name(self):
        return re.search(r"this is replica (\w+)", self.log)[1]

    def post(self, agent, method, params, headers=None):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.http.post(f"{self.url}/agents/{agent}/a2a", json=call, headers=headers)

    def offer(self, agent, text, *, key=None, task=None, headers=None, **configuration):
        """Send a message; the HTTP response."""
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]}
        message |= {"metadata": {"dd.idempotency_key": key}} if key else {}
        message |= {"taskId": task["id"]} if task else {}
        params = {"message": message, "configuration": configuration}
        return self.post(agent, "SendMessage", params, headers)

    def send(self, agent, text, **more):
        return _result(self.offer(agent, text, **more))["task"]

    def begin(self, agent, text, **more):
        return self.send(agent, text, returnImmediately=True, **more)

    def ask(self, agent, method, task, headers=None):
        return _result(self.post(agent, method, {"id": task["id"]}, headers))

    def ended(self, agent, task, headers=None):
        def final():
            found = self.ask(agent, "GetTask", task, headers)
            return found["status"]["state"] in FINAL and found

        return eventually(final, timeout=90)

    @contextmanager
    def subscribed(self, agent, task, headers=None):
        """An iterator of the task's events."""
        call = {"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask"}
        call["params"] = {"id": task["id"]}
        url = f"{self.url}/agents/{agent}/a2a"
        with self.http.stream("POST", url, json=call, headers=headers) as reply:
            lines = (line for line in reply.iter_lines() if line.startswith("data:"))
            yield (json.loads(line[5:])["result"] for line in lines)

    def is_ready(self):
        return self.http.get(f"{self.url}/readyz").status_code == 200

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def _result(reply):
    assert "result" in reply.json(), reply.text
    return reply.json()["result"]


@contextmanager
def replicas(folder, database, count, agents, *, prepare=None, **settings):
    """They start together, and share the database and nothing else."""
    settings = {"database_url": database, "replica_timeout_s": TIMEOUT_S} | settings
    all_of_them = [Replica(folder / str(n), agents, **settings) for n in range(count)]
    try:
        for replica in all_of_them if prepare else ():
            prepare(replica)
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(Replica.start, all_of_them))
        yield all_of_them
        for replica in all_of_them:
            assert "Traceback" not in replica.log, replica.log
    finally:
        for replica in all_of_them:
            if replica.process:
                replica.stop(signal.SIGKILL)


FLOW = """\
name: flow
accepts: Job
steps:
  - {id: a, agent: once, input: {message_text: input.first}}
  - {id: b, agent: again, needs: a, input: {message_text: input.second}}
output: {said: steps.b.payload.message_text}
"""
PROFILE = {"agents": dict.fromkeys(("once", "again", "flow"), "advise")}


@contextmanager
def cluster(folder, count, **settings):
    """Replicas with a database server of their own, two agents and a workflow."""

    def add_workflow(replica):
        (replica.folder / "flows").mkdir()
        (replica.folder / "flows" / "flow.yaml").write_text(FLOW)

    with Postgres() as postgres, Agent().serving() as agent:
        database = postgres.new_database()
        agents = {"once": agent.url, "again": {"url": agent.url, "idempotent": True}}
        settings = {"prepare": add_workflow, "profile": PROFILE, "workflows": "flows"} | settings
        with replicas(folder, database, count, agents, **settings) as every:
            yield SimpleNamespace(postgres=postgres, database=database, agent=agent, every=every)


def hold(site, replica, agent, word="hold", **more):
    """A run whose agent has the call, and the text by which to let it go."""
    task = replica.begin(agent, text := unique(word), **more)
    eventually(lambda: site.agent.sent(text))
    return task, text


def headers_in(database):
    """The header of every entry, in the order in which they were stored."""
    rows = sql(database, "SELECT line FROM dd_entries ORDER BY position")
    return [json.loads(bytes(line))["header"] for (line,) in rows]


def in_thread(work):
    """Start work; a function that waits for its result."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return lambda: future.result(120)
