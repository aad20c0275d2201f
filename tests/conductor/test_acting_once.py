"""A request that is sent again, or whose answer is lost, makes its agent act once."""

import asyncio
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import wire_agent
from support.accounts import say
from support.ledgers import segment_files
from support.processes import Deployment, eventually
from support.stewards import ADA, APPROVAL, SAM, office
from support.wire_agent import governed

from dd_harness import Refused
from dd_harness.ledger.jsonl import JsonlReader
from dd_harness.testing import ScriptedAgent, make_conductor
from dd_sdk import CallError, Client

served, wire = wire_agent.served, wire_agent.wire


def sent(text="go", id="m1", agent="agent", options=None, key=None, **beside):
    message = {"messageId": id, "role": "ROLE_USER", "parts": [{"text": text}], **beside}
    return say(text, agent, message=message, options=options or {}, idempotency_key=key)


async def test_the_same_message_is_one_run_at_once_later_and_after_a_restart(tmp_path):
    agent = ScriptedAgent("agent", [0.05, "done"])
    async with make_conductor(tmp_path, agent) as conductor:
        runs = await asyncio.gather(*(conductor.invoke(sent()) for _ in range(5)))
        runs.append(await conductor.invoke(sent(metadata={"traceparent": "another"})))
    async with make_conductor(tmp_path, agent) as conductor:
        runs.append(await conductor.invoke(sent()))
    assert {(run.id, run.state) for run in runs} == {(runs[0].id, "completed")}
    assert len(agent.calls) == 1


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_repeat_reads_its_run_once(tmp_path, monkeypatch, key):
    reads, entries = [], JsonlReader.entries
    async with make_conductor(tmp_path, ScriptedAgent("agent", "done")) as conductor:
        first = await conductor.invoke(sent(key=key))
        monkeypatch.setattr(JsonlReader, "entries", lambda *a: reads.append(a[1]) or entries(*a))
        assert (await conductor.invoke(sent(key=key))).receipt == first.receipt
        assert reads == [first.id]


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("size", [2100, 5000, 200_000])
async def test_a_long_text_that_is_stored_once_is_still_known_as_a_repeat(tmp_path, key, size):
    agent, text = ScriptedAgent("agent", "done"), "x" * size
    async with make_conductor(tmp_path, agent) as conductor:
        runs = [await conductor.invoke(sent(text, key=key)) for _ in range(2)]
        assert (runs[1].id, len(agent.calls)) == (runs[0].id, 1)
        if key:
            with pytest.raises(Refused, match="used for another request"):
                await conductor.invoke(sent(f"{text}y", key=key))


DIFFERENCES = [
    {"text": "stop"},
    {"metadata": {"amount": 2}},
    {"extensions": ["urn:x"]},
    {"referenceTaskIds": ["t"]},
    {"options": {"metadata": {"amount": 2}}},
    {"options": {"acceptedOutputModes": ["image/png"]}},
    {"options": {"extensions": ["urn:x"]}},
]


async def test_whatever_an_agent_can_act_on_makes_another_request(tmp_path):
    agent = ScriptedAgent("agent", "done")
    async with make_conductor(tmp_path, agent) as conductor:
        runs = [await conductor.invoke(sent(**other)) for other in ({}, {"id": "2"}, *DIFFERENCES)]
        runs.append(await conductor.invoke(sent(), ADA))
        assert len({run.id for run in runs}) == len(runs) == len(agent.calls)
        keyed = await conductor.invoke(sent(key="k"))
        assert (await conductor.invoke(sent(key="k", id="new"))).id == keyed.id
        for other in DIFFERENCES:
            with pytest.raises(Refused, match="used for another request"):
                await conductor.invoke(sent(key="k", **other))


async def test_only_the_headers_that_are_forwarded_count(tmp_path, wire):
    async with governed(tmp_path, wire.url, forward_headers=["X-Account"]) as harness:

        def call(**headers):
            return harness.view(idempotency_key="k", headers=headers)

        first = await call(**{"X-Account": "1", "X-Request-Id": "a"})
        assert (await call(**{"x-account": "1", "X-Request-Id": "b"})).id == first.id
        with pytest.raises(Refused, match="used for another request"):
            await call(**{"X-Account": "2"})


async def test_a_message_that_waits_makes_one_review(tmp_path):
    agent = ScriptedAgent("agent", "done")
    async with office(tmp_path, agent, **APPROVAL) as site:
        waiting = await site.call(sent())
        assert (await site.call(sent())).id == waiting.id
        await site.decide(waiting, who=SAM)
        again = await site.call(sent())
    assert (again.id, again.state, len(agent.calls)) == (waiting.id, "completed", 1)


async def test_a_message_runs_again_only_if_its_run_did_nothing(tmp_path, wire):
    wire.replies = [503, 503, 500, wire_agent.task()]
    async with governed(tmp_path, wire.url, retry={"attempts": 1}) as harness:
        runs = [await harness.conductor.invoke(sent(agent="wire")) for _ in range(4)]
    assert [run.document["problem"].get("effect") for run in runs] == [None, None, *["unknown"] * 2]
    assert (len({run.id for run in runs}), len(wire.calls)) == (3, 3)


async def test_the_window_ends(tmp_path):
    agent = ScriptedAgent("agent", "done")
    async with make_conductor(tmp_path, agent, repeat_window_s=0.01) as conductor:
        for _ in range(3):
            last = await conductor.invoke(sent())
            await asyncio.sleep(0.02)
    async with make_conductor(tmp_path, agent) as conductor:
        assert (await conductor.invoke(sent())).id == last.id
    assert len(agent.calls) == 3


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_failure_of_unknown_effect_is_retryable_only_if_idempotent(tmp_path, idempotent):
    agent = ScriptedAgent("agent", 30, timeout_s=0.05, idempotent=idempotent)
    async with make_conductor(tmp_path, agent) as conductor:
        problem = (await conductor.invoke(sent())).document["problem"]
    assert (problem["effect"], problem["retryable"]) == ("unknown", idempotent)


def test_a_lost_reply_is_retryable_only_with_a_key():
    def cut_off(request):
        raise httpx.ReadError("cut off")

    with Client("http://127.0.0.1:1", transport=httpx.MockTransport(cut_off)) as client:
        for key in (None, "k"):
            with pytest.raises(CallError) as caught:
                client.call("agent", {"schema_class": "Message"}, idempotency_key=key)
            assert (caught.value.effect, caught.value.retryable) == ("unknown", key is not None)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_fills_during_a_call_names_the_run(tmp_path, wire):
    let_go = threading.Event()

    async def held(seen):
        while not let_go.is_set():
            await asyncio.sleep(0.01)
        return wire_agent.task()

    wire.replies = [held]
    agents = {"once": wire.url, "again": {"url": wire.url, "idempotent": True}}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "pay"}]}
    with Deployment(tmp_path, agents) as harness, ThreadPoolExecutor() as pool:

        def over_rest():
            url = f"{harness.url}/agents/once/a2a/message:send"
            return httpx.post(url, json={"message": message}, timeout=60)

        def with_the_sdk(name):
            with Client(harness.url) as client, pytest.raises(CallError) as caught:
                client.call(name, {"schema_class": "Message", "message_text": name})
            return caught.value

        calls = [pool.submit(over_rest), *(pool.submit(with_the_sdk, name) for name in agents)]
        eventually(lambda: len(wire.calls) == 3)
        pid, full = harness.process.pid, segment_files(harness.runs)[-1].stat().st_size + 100
        usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (full, usual[1]))
        let_go.set()
        reply, once, again = (call.result() for call in calls)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)

        about = reply.json()["error"]["details"][0]["metadata"]
        assert (reply.status_code, "Retry-After" in reply.headers) == (500, False)
        assert (about["effect"], about["retryable"]) == ("unknown", "false")
        assert (once.slug, once.effect, once.retryable) == ("ledger-unavailable", "unknown", False)
        assert once.invocation_id in once.detail
        assert (again.effect, again.retryable) == ("unknown", True)

        eventually(lambda: httpx.get(f"{harness.url}/readyz").status_code == 200)
        task = over_rest().json()["task"]
        assert task["id"] == about["dd.invocation_id"]
        assert task["metadata"]["dd.problem"]["retryable"] is False
        assert sum(b'"pay"' in call.body for call in wire.calls) == 1
