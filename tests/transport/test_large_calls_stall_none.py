"""On whatever road a table takes, the event loop does no work for each of its rows.

That is counted and not timed: none of our functions is called there as often as there are rows.
"""

import asyncio
import json
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager

import httpx
import pytest
from support.accounts import account, the_input
from support.doubles import serving
from support.parts import make_conductor
from support.stewards import ADA, APPROVAL, SAM, person, rule
from support.wire_agent import until

from dd_harness import Settings
from dd_harness.base.room import heavy
from dd_harness.domain.events import Result, Status
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.releases import feedback
from dd_harness.server import build_app
from dd_harness.testing import ScriptedAgent
from dd_harness.transport import http
from dd_harness.transport.identity import Asserted
from transport.a2a.peers import Webhook

ROWS = 2000
TABLE = {"rows": [{"site": "Leipzig" * 12, "depth": n / 8} for n in range(ROWS)]}
HEADERS = {"A2A-Version": "1.0", "Accept": "application/json, text/event-stream"}
LEADS = "lead", "deputy"
FLOW = {
    "name": "flow",
    "accepts": "Question",
    "steps": [{"id": "a", "agent": "agent", "input": {"message_text": "'go'"}}],
    "output": {"done": "true"},
}


def answer_with_table(call):
    if "dd.input_ref" in call.message.get("metadata", {}):
        return account([the_input(call)], [the_input(call)], **TABLE)
    return Result(Status("completed"), ({"artifactId": "a", "parts": [{"data": TABLE}]},))


async def delegate(call):
    """To the agent, or to `via`, which passes it on."""
    given = call.message["parts"][0]["data"]["input"]
    if via := given.get("via"):
        await call.grant.delegate(via, given | {"via": None})
    else:
        await call.grant.delegate("agent", {"schema_class": given["then"], "message_text": "go"})
    return account([the_input(call)], [], **TABLE)


def terms(**given):
    return {"agents": {"agent": {"action_class": "advise", **given}, "judge": "advise"}}


class Site:
    """The agent is sent a table, and answers with one."""

    def __init__(self, harness, client, is_plain, streamed):
        self.harness, self.client, self.is_plain, self.streamed = (
            harness,
            client,
            is_plain,
            streamed,
        )

    async def post(self, path, body):
        reply = await self.client.post(path, json=body)
        assert reply.is_success, reply.text[:500]
        return reply

    def rpc(self, method, params, path="/agents/agent/a2a"):
        return self.post(path, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    async def send(self, agent="agent", given=TABLE, **configuration):
        """As another harness would, which has its own name for the input."""
        parts = [{"data": {"schema_class": "Question", **given}}]
        message = {"messageId": "m", "role": "ROLE_USER", "parts": parts}
        message["metadata"] = {"dd.input_ref": "input:theirs"}
        params = {"message": message, "configuration": configuration}
        reply = await self.rpc("SendMessage", params, f"/agents/{agent}/a2a")
        return reply.json()["result"]["task"]["id"]

    async def state_of(self, run):
        """Once it is no longer working."""
        async with asyncio.timeout(30):
            while True:
                (row,) = await self.harness.store.runs(Query(id=run))
                if row.state != "working":
                    return row.state
                await asyncio.sleep(0.05)


@pytest.fixture(params=["plain", "contract"])
def site(request, tmp_path):
    @asynccontextmanager
    async def opened(*, until_streamed=False, push_hosts=(), **profile):
        is_plain, streamed = request.param == "plain", asyncio.Event()
        mode = None if is_plain else "input_only"

        async def answer(call):
            if until_streamed:
                await streamed.wait()
            return answer_with_table(call)

        agents = [ScriptedAgent("agent", answer, grounding_mode=mode)]
        agents += [ScriptedAgent("judge", "pass")]
        agents += [ScriptedAgent(name, delegate, grounding_mode="delegation") for name in LEADS]
        everyone = dict.fromkeys(("agent", "judge", "flow", *LEADS), "advise")
        profile = {"profile_id": "test", "version": 1, "agents": everyone} | profile
        (tmp_path / "flow.yaml").write_text(json.dumps(FLOW))
        made = make_conductor(tmp_path / "runs", *agents, profile=profile, workflows=tmp_path)
        settings = Settings(runs=tmp_path / "runs", push_hosts=push_hosts)
        caller = Asserted(person(ADA.name, "auditor"))
        app = build_app(http.Site(made.parts, caller, "http://h", settings))

        async def watched(scope, receive, send):
            def sent(message):
                if message.get("body", b"").startswith(b"data:"):
                    streamed.set()
                return send(message)

            await app(scope, receive, sent)

        transport, calls = httpx.ASGITransport(watched), Counter()
        client = httpx.AsyncClient(transport=transport, base_url="http://h", headers=HEADERS)

        def count(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("dd_"):
                calls[frame.f_code.co_qualname] += 1

        async with made, client:
            sys.setprofile(count)  # of this thread alone
            try:
                yield Site(made.parts, client, is_plain, streamed)
            finally:
                sys.setprofile(None)
        ((busiest, often),) = calls.most_common(1)
        assert often < ROWS, busiest

    return opened


@pytest.mark.parametrize(
    "profile",
    [
        terms(guards=[{"agent": "judge", "on": stage} for stage in ("input", "output")]),
        {"privacy": {"stored": "redact"}},
    ],
    ids=["guards", "privacy"],
)
async def test_a_call_and_its_repeat(site, profile):
    async with site(**profile) as served:
        run = await served.send(given=TABLE | {"contact": "ada@example.org"})
        assert await served.send(given=TABLE | {"contact": "ada@example.org"}) == run
        assert await served.state_of(run) == "completed"


@pytest.mark.parametrize(
    ("profile", "decision", "state"),
    [
        (APPROVAL, "approve", "completed"),
        (terms(review_results=True), "approve", "completed"),
        (
            APPROVAL | {"assessor": {"agent": "judge", "action_classes": ["advise"]}},
            "reject",
            "rejected",
        ),
    ],
    ids=["request", "result", "assessed"],
)
async def test_a_review(site, profile, decision, state):
    async with site(**profile) as served:
        run = await served.send()
        await served.harness.reviews.decide(run, SAM, decision, "Looked at.")
        assert await served.state_of(run) == state


@pytest.mark.parametrize("parent", ["lead", "flow"])
async def test_a_child_s_answer(site, parent):
    async with site() as served:
        given = {"then": "Message" if served.is_plain else "Question", "via": "deputy"}
        run = await served.send(parent, given)
        (child,) = await served.harness.store.runs(Query(parent=run))
        assert (await served.state_of(run), child.state) == ("completed", "completed")


async def test_a_subscriber(site):
    async with site(until_streamed=True) as served:
        run = await served.send(returnImmediately=True)
        assert "dd.receipt" in (await served.rpc("SubscribeToTask", {"id": run})).text


async def test_a_webhook(site):
    webhook = Webhook()
    with serving(webhook.app):
        async with site(push_hosts=["127.0.0.1"]) as served:
            await served.send(taskPushNotificationConfig={"url": f"{webhook.url}/hook"})
            await until(lambda: "dd.receipt" in str(webhook.bodies("hook")[-1:]))


@pytest.mark.parametrize("site", ["contract"], indirect=True)
async def test_a_webhook_is_told_though_large_work_is_ahead_at_a_shutdown(site):
    webhook, others = Webhook(), []

    def fill_the_threads(_, update):
        if isinstance(update, Record):
            others.extend(asyncio.create_task(heavy(time.sleep, 1.2)) for _ in range(2))

    with serving(webhook.app):
        async with site(until_streamed=True, push_hosts=["127.0.0.1"]) as served:
            pushed = {"taskPushNotificationConfig": {"url": f"{webhook.url}/hook"}}
            await served.send(returnImmediately=True, **pushed)
            served.harness.live.listeners.insert(0, fill_the_threads)
            served.streamed.set()
        assert len(await asyncio.gather(*others)) == 2
    assert "dd.receipt" in str(webhook.bodies("hook")[-1])


@pytest.mark.parametrize("site", ["contract"], indirect=True)
async def test_a_case_from_feedback(site):
    async with site(privacy={"external": "redact"}) as served:
        run, store = await served.send(), served.harness.store
        reply = await served.post(f"/runs/{run}/feedback", {"expect": {"payload": {"a": 1}}})
        profile = served.harness.snapshot.profile
        await feedback.decide(store, profile, SAM, reply.json()["id"], "verify", "Right.")
        assert (await served.post("/feedback/export", {})).json()["expect"] == {"payload": {"a": 1}}


async def test_a_caller_over_mcp(site):
    async with site() as served:
        given = {"message_text": "go"} if served.is_plain else TABLE
        reply = await served.rpc("tools/call", {"name": "agent", "arguments": given}, "/mcp")
        assert '"isError":false' in reply.text


async def test_a_replay(site):
    async with site() as served:
        await served.send()
        draft = served.harness.snapshot.profile.document | {"rules": [rule("deny", "false")]}
        reply = await served.post("/profile/replay", {"profile": draft})
        assert reply.json()["same"] == 1
