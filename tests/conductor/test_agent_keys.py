"""A call made with an agent's key belongs to the right run, or to none."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from support import accounts, wire_agent
from support.accounts import REF, say
from support.parts import make_conductor
from support.processes import Deployment

from dd_harness import HarnessError, Refused
from dd_harness.conductor import turns
from dd_harness.domain.events import Status
from dd_harness.domain.failure import Failure
from dd_harness.testing import ScriptedAgent

KEYS = {name: f"key-of-{name}-0123456789abcdef" for name in ("traced", "untraced", "other")}
RECORDS = [{"id": f"r{number}"} for number in range(16)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each agent reads the record that its message names, with its key, and says how that went."""

    async def work(seen):
        order = json.loads(seen.rpc["params"]["message"]["parts"][0]["text"])
        await asyncio.sleep(0.02)
        reply = await asyncio.to_thread(
            read, order["id"], order["key"], seen.headers["tracestate"] if order["carry"] else None
        )
        return wire_agent.task(f"{reply.status_code} {reply.text} {seen.headers['tracestate']}")

    def read(name, key, tracestate=None):
        headers = {"Authorization": f"Bearer {KEYS.get(key, key)}"}
        headers |= {"tracestate": tracestate} if tracestate else {}
        asked = {"snapshot_ref": REF, "source_id": name}
        return httpx.get(f"{harness.url}/grant/record", params=asked, headers=headers)

    folder = tmp_path_factory.mktemp("keys")
    with wire_agent.WireAgent().serving() as agent:
        agent.replies = [lambda seen: work(seen)]
        entries = {}
        for name, key in KEYS.items():
            (folder / name).write_text(key)
            entries[name] = {"url": agent.url, "key": {"file": name}, "traced": name == "traced"}
        entries["traced"]["forward_headers"] = ["tracestate"]
        with Deployment(folder, entries, sources={REF: RECORDS}) as harness:
            harness.agent, harness.read = agent, read
            yield harness


def ask(site, agent, name="r0", *, carry, key=None, headers=None):
    order = json.dumps({"id": name, "key": key or agent, "carry": carry})
    return site.envelope(agent, {"schema_class": "Message", "message_text": order}, headers=headers)


def tied_by(site, envelope):
    spans = httpx.get(f"{site.url}/runs/{envelope['invocation_id']}").json()["spans"]
    return [span["attributes"]["dd.tied_by"] for span in spans if span["name"] == "retrieval"]


@pytest.mark.parametrize(("agent", "way"), [("traced", "tracestate"), ("untraced", "only-run")])
def test_sixteen_callers_with_one_trace_each_get_their_own_reads(site, agent, way):
    same = {"traceparent": f"00-{uuid.uuid4().hex}-{'1' * 16}-01", "tracestate": "dd=mine,a=b"}

    def call(record):
        return ask(site, agent, record["id"], carry=agent == "traced", headers=same)

    with ThreadPoolExecutor(16) as pool:
        envelopes = list(pool.map(call, RECORDS))
    assert [[item["content"] for item in e["evidence"]] for e in envelopes] == [
        [r] for r in RECORDS
    ]
    assert tied_by(site, envelopes[0]) == [way]
    assert envelopes[0]["checks"]["sources"][0]["retrieval"] == "witnessed"


def test_the_handle_is_the_harness_s_own_and_never_comes_back(site):
    said = ask(site, "traced", carry=True, headers={"tracestate": "dd=mine,a=b"})
    assert said["payload"]["message_text"].endswith(" dd=[secret removed],a=b")
    assert "grant_token" not in site.agent.calls[-1].body.decode()


@pytest.mark.parametrize(
    ("agent", "order", "told"),
    [
        ("traced", {"carry": False}, "opentelemetry-instrument"),
        ("traced", {"carry": True, "key": "other"}, "names no run of 'other'"),
        ("untraced", {"carry": False, "key": "other"}, "no run of 'other' is under way"),
        ("untraced", {"carry": False, "key": "a guess"}, "neither an agent's key"),
    ],
)
def test_any_other_call_belongs_to_no_run(site, agent, order, told):
    envelope = ask(site, agent, **order)
    assert told in envelope["payload"]["message_text"] and envelope["evidence"] == []


def test_a_key_or_a_handle_is_of_no_use_after_the_run(site):
    ask(site, "traced", carry=True)
    stale = site.agent.calls[-1].headers["tracestate"]
    assert site.read("r0", "traced", stale).status_code == 403
    assert site.read("r0", "untraced").status_code == 403


def test_the_log_says_when_an_agent_could_be_traced(site):
    assert tied_by(site, ask(site, "untraced", carry=True)) == ["tracestate"]
    assert site.log.count("`traced: true`") == 1


def keyed(tmp_path, *replies, **options):
    (tmp_path / "key").write_text(KEYS["untraced"])
    return ScriptedAgent("agent", *replies, key={"file": tmp_path / "key"}, **options)


@pytest.mark.parametrize("ending", ["goes on", "says canceled"])
async def test_an_agent_that_outlasts_its_run_gets_no_other_meanwhile(
    tmp_path, monkeypatch, ending
):
    monkeypatch.setattr(turns, "QUIET_S", 0.5)
    given = []

    async def stray():
        for _ in range(8):
            await asyncio.sleep(0.1)
            try:
                given.append(conductor.parts.grants.find(KEYS["untraced"]).run.id)
            except Refused:
                given.append(None)

    async def slow(call):
        await call.stopped
        straying.append(asyncio.create_task(stray()))
        if ending == "says canceled":
            return Status("canceled")
        await straying[0]
        return "late"

    straying = []
    agent = keyed(tmp_path, slow, [1, "second"], silence_s=5)
    async with make_conductor(tmp_path / "runs", agent) as conductor:
        first = asyncio.create_task(conductor.invoke(say("one")))
        await wire_agent.until(lambda: agent.calls)
        second = asyncio.create_task(conductor.invoke(say("two")))
        running = next(iter(conductor.parts.live.runs.values()))
        await conductor.parts.recovery.cancel(running.entries[0].facts["owner"], running.id, None)
        assert [(await run).state for run in (first, second)] == ["canceled", "completed"]
    assert given == [None] * 8


async def test_the_wait_for_a_turn_takes_nothing_from_the_call_s_own_time(tmp_path):
    agent = keyed(tmp_path, [1.2, "done"], timeout_s=2)
    async with make_conductor(tmp_path / "runs", agent, queue_timeout_s=0.01) as conductor:
        runs = await asyncio.gather(*(conductor.invoke(say("go")) for _ in range(3)))
    assert [run.state for run in runs] == ["completed", "completed", "failed"]
    problem = runs[2].document["problem"]
    assert "traced: true" in problem["detail"] and "effect" not in problem


async def test_a_run_from_before_traced_was_removed_is_not_taken_for_the_next(tmp_path):
    done = asyncio.Event()

    async def waits(call):
        await done.wait()
        return "done"

    before, after = keyed(tmp_path, waits, traced=True), keyed(tmp_path, wire_agent.never)
    async with make_conductor(tmp_path / "runs", before) as conductor:
        parts, first = conductor.parts, asyncio.create_task(conductor.invoke(say("one")))
        await wire_agent.until(lambda: before.calls)
        parts.snapshots.current = replace(parts.snapshot, agents={"agent": after})
        second = asyncio.create_task(conductor.invoke(say("two")))
        await wire_agent.until(lambda: after.calls)
        with pytest.raises(Refused, match="began while it was `traced`"):
            parts.grants.find(KEYS["untraced"])
        done.set()
        await first
        run = parts.grants.find(KEYS["untraced"]).run
        run.stop(Failure("run-cancelled", "cancelled by the test"))
        assert (await second).id == run.id


async def test_a_restart_does_not_cut_short_the_rest_after_a_cancelled_run(tmp_path):
    agent = keyed(tmp_path, wire_agent.never)
    async with make_conductor(tmp_path / "runs", agent) as conductor:
        first = asyncio.create_task(conductor.invoke(say("one")))
        await wire_agent.until(lambda: agent.calls)
        next(iter(conductor.parts.live.runs.values())).stop(Failure("run-cancelled", "cancelled"))
        await first
    agent = keyed(tmp_path, "second", timeout_s=0.2)
    async with make_conductor(tmp_path / "runs", agent) as conductor:
        assert "busy" in (await conductor.invoke(say("two"))).document["problem"]["detail"]


async def test_a_key_is_not_passed_on_to_a_child(tmp_path):
    async def answer(call):
        await call.grant.delegate("child", say(KEYS["untraced"]).input)
        return {"result": {"outcome": {"status": "abstained", "statement": "Asked."}}}

    parent = keyed(tmp_path, answer, grounding_mode="delegation")
    child = ScriptedAgent("child", "ok")
    async with make_conductor(tmp_path / "runs", parent, child) as conductor:
        await conductor.invoke(accounts.ask())
    assert child.calls[0].message["parts"] == [{"text": "[secret removed]"}]


def test_what_cannot_hold_stops_start_up(tmp_path):
    url = "postgresql://127.0.0.1:1/none"
    with pytest.raises(HarnessError, match="replicas cannot ensure"):
        make_conductor(tmp_path / "runs", keyed(tmp_path, "x"), database_url=url, keys_dir=tmp_path)
    twins = {name: {"url": "http://127.0.0.1:1", "key": {"file": "key"}} for name in "ab"}
    done = Deployment(tmp_path, twins).command("serve", "--port", 0)
    assert (done.returncode, "has the key of 'a'" in done.stderr) == (2, True)
