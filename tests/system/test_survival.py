"""A real server is killed, starved of disk and robbed of its index, and loses nothing."""

import asyncio
import itertools
import resource
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from support import wire_agent
from support.ledgers import segment_files
from support.processes import Deployment, eventually

from dd_harness.ledger.receipts import RECEIPT
from dd_harness.ledger.verify import Kept, audit

HEADERS = {"A2A-Version": "1.0"}


class Agent(wire_agent.WireAgent):
    """Holds back its answer to "hold…", and the end of its answer to "stream…", until `let_go`."""

    def __init__(self):
        super().__init__()
        self.let_go = threading.Event()
        self.replies = [lambda seen: self.answer(seen)]

    async def held(self):
        while not self.let_go.is_set():
            await asyncio.sleep(0.02)

    async def answer(self, seen):
        text = text_of(seen)
        if text.startswith("stream"):
            begun = wire_agent.task(None, "WORKING"), wire_agent.chunk("first words")
            return wire_agent.stream(*begun, self.held, wire_agent.status("COMPLETED"))(seen)
        if text.startswith("hold"):
            await self.held()
        return wire_agent.task(text)

    def ids_sent(self, text):
        return [s.rpc["params"]["message"]["messageId"] for s in self.calls if text_of(s) == text]


def text_of(seen):
    return seen.rpc["params"].get("message", {"parts": [{"text": ""}]})["parts"][0]["text"]


def request(text, *, key=None, method="SendMessage", **configuration):
    message = {"messageId": text[:40], "role": "ROLE_USER", "parts": [{"text": text}]}
    message |= {"metadata": {"dd.idempotency_key": key}} if key else {}
    params = {"message": message, "configuration": configuration}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


@pytest.fixture(scope="module")
def http():
    with httpx.Client(headers=HEADERS, timeout=60) as client:
        yield client


def task_of(reply):
    return reply.json()["result"]["task"]


@pytest.fixture(scope="module")
def crashed(tmp_path_factory, http):
    """A server that was killed under load with runs under way, and started again."""
    with Agent().serving() as agent, ThreadPoolExecutor(8) as pool:
        agents = {"once": agent.url, "again": {"url": agent.url, "idempotent": True}}
        with Deployment(tmp_path_factory.mktemp("crashed"), agents) as harness:

            def send(name, *arguments, **more):
                return http.post(
                    f"{harness.url}/agents/{name}/a2a", json=request(*arguments, **more)
                )

            def keep_calling():
                with pytest.raises(httpx.TransportError):
                    while True:
                        answered.append(task_of(send("once", f"load {next(numbers)}")))

            duplicates = list(pool.map(lambda _: task_of(send("once", "dup", key="k")), range(8)))
            held = {n: task_of(send(n, f"hold {n}", returnImmediately=True)) for n in agents}
            eventually(lambda: all(agent.ids_sent(f"hold {name}") for name in agents))
            streaming = request("stream", method="SendStreamingMessage")
            with http.stream("POST", f"{harness.url}/agents/again/a2a", json=streaming) as reply:
                events = reply.iter_lines()
                released = next(event for event in events if "first words" in event)
                answered, numbers = [], itertools.count()
                callers = [pool.submit(keep_calling) for _ in range(8)]
                eventually(lambda: len(answered) >= 100, timeout=120)
                harness.stop(signal.SIGKILL)
            for caller in callers:
                caller.result()
            kept = [Kept(task["id"], RECEIPT, task["metadata"]["dd.receipt"]) for task in answered]
            before_restart = audit(harness.runs, kept)
            for index in harness.runs.glob("index.sqlite*"):
                index.unlink()
            agent.let_go.set()
            harness.start()
            yield SimpleNamespace(**locals())


def ended(crashed, http, invocation_id):
    def envelope():
        return http.get(f"{crashed.harness.url}/runs/{invocation_id}").json()["envelope"]

    return eventually(envelope)


def test_every_answered_run_is_there_and_the_ledger_verifies(crashed, http):
    assert crashed.before_restart.findings == []
    assert audit(crashed.harness.runs, crashed.kept).findings == []
    for task in crashed.answered:
        asked = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": task["id"]}}
        found = http.post(f"{crashed.harness.url}/agents/once/a2a", json=asked).json()["result"]
        assert (found["artifacts"], found["metadata"]) == (task["artifacts"], task["metadata"])


def test_an_interrupted_run_ends_and_its_agent_is_not_called_twice(crashed, http):
    problem = ended(crashed, http, crashed.held["once"]["id"])["problem"]
    assert (problem["type"], problem["effect"]) == ("/problems/run-interrupted", "unknown")
    working = f"{crashed.harness.url}/runs?state=working"
    eventually(lambda: not http.get(working).json()["items"])
    sent = Counter(map(text_of, crashed.agent.calls))
    assert {text for text, times in sent.items() if text and times > 1} <= {"hold again"}


def test_an_idempotent_agent_is_sent_the_same_message_again(crashed, http):
    assert ended(crashed, http, crashed.held["again"]["id"])["outcome"]["status"] == "succeeded"
    first, second = crashed.agent.ids_sent("hold again")
    assert first == second


def test_but_not_after_its_output_reached_the_caller(crashed, http):
    listed = http.get(f"{crashed.harness.url}/runs?agent=again").json()["items"]
    (run,) = (run for run in listed if run["invocation_id"] in crashed.released)
    problem = ended(crashed, http, run["invocation_id"])["problem"]
    assert problem["type"] == "/problems/run-interrupted"
    assert len(crashed.agent.ids_sent("stream")) == 1


def test_an_idempotency_key_holds_for_concurrent_calls_and_across_the_restart(crashed):
    again = task_of(crashed.send("once", "dup", key="k"))
    assert {task["id"] for task in crashed.duplicates} == {again["id"]}
    assert len(crashed.agent.ids_sent("dup")) == 1
    assert "idempotency-conflict" in crashed.send("once", "other", key="k").text


def test_a_second_server_on_the_directory_refuses_to_start(crashed):
    second = crashed.harness.command("serve", "--port", 0)
    assert (second.returncode, second.stderr.count("\n")) == (2, 1)
    assert f"locked by process {crashed.harness.process.pid}" in second.stderr
    assert task_of(crashed.send("once", "unharmed"))["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_refuses_work_corrupts_nothing_and_recovers(crashed, http):
    harness, pid = crashed.harness, crashed.harness.process.pid
    eventually(lambda: not http.get(f"{harness.url}/runs?state=working").json()["items"])
    before = task_of(crashed.send("once", "before it filled"))
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    room = segment_files(harness.runs)[-1].stat().st_size + 100  # part of a line fits
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        for _ in range(3):
            refused = crashed.send("once", "while full")
            assert (refused.status_code, "Retry-After" in refused.headers) == (503, True)
        assert http.get(f"{harness.url}/readyz").status_code == 503
        assert crashed.agent.ids_sent("while full") == []
        assert http.get(f"{harness.url}/runs/{before['id']}").json()["state"] == "completed"
        assert audit(harness.runs).findings == []
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    eventually(lambda: http.get(f"{harness.url}/readyz").status_code == 200)
    assert task_of(crashed.send("once", "after"))["status"]["state"] == "TASK_STATE_COMPLETED"
    assert audit(harness.runs, crashed.kept).findings == []
    assert "Traceback" not in harness.log
