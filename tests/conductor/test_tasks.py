"""Turns, streams, cancellation and rule T1, through a served harness and a stock SDK agent."""

import asyncio
import gc
import json
import os

import httpx
import pytest
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    Part,
    Task,
    TaskState,
    TaskStatus,
)
from a2a.utils.errors import TaskNotCancelableError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from support.accounts import say
from support.doubles import serving
from support.issuer import issuer
from support.processes import Deployment, eventually

from dd_harness.domain.events import AgentFailed, Chunk, Status
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor

REAL, INVENTED = "r3d100010468", "r3d999999999"
SOURCES = {"re3data:1": {"records": [{"id": REAL}], "id_pattern": r"r3d\d{9}"}}


class Puppet(AgentExecutor):
    """Does what the message says: `verb argument`."""

    def __init__(self):
        self.heard, self.cancelled, self.opened, self.stubborn = [], [], set(), set()

    async def execute(self, context, queue):
        verb, _, argument = context.get_user_input().partition(" ")
        self.heard.append((verb, context.task_id, context.context_id, context.message.message_id))
        if not context.current_task:
            submitted = TaskStatus(state=TaskState.TASK_STATE_SUBMITTED)
            await queue.enqueue_event(
                Task(id=context.task_id, context_id=context.context_id, status=submitted)
            )
        task = TaskUpdater(queue, context.task_id, context.context_id)
        if verb in ("ask", "auth"):
            pause = task.requires_input if verb == "ask" else task.requires_auth
            await pause(task.new_agent_message([Part(text="Which one?")]))
            return
        if verb == "reject":
            await task.reject()
            return
        await task.start_work(task.new_agent_message([Part(text="Thinking")]))
        if verb in ("gate", "stubborn"):
            if verb == "stubborn":
                self.stubborn.add(context.task_id)
            await task.add_artifact([Part(text="first ")], "a")
            while argument not in self.opened:
                await asyncio.sleep(0.01)
            await task.add_artifact([Part(text="second")], "a", append=True, last_chunk=True)
        elif verb == "chunks":
            await task.add_artifact([Part(text="a draft")], "a")
            for position, text in enumerate(argument.split("|")):
                await task.add_artifact([Part(text=text)], "a", append=position > 0)
        await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


def agents(puppet):
    """The puppet streaming at /s and not at /p, and at /b an agent whose stream breaks."""

    class Handler(DefaultRequestHandler):
        async def on_cancel_task(self, params, context):
            if params.id in puppet.stubborn:
                puppet.cancelled.append(params.id)
                raise TaskNotCancelableError
            return await super().on_cancel_task(params, context)

    async def broken(request):
        if (await request.json())["method"] == "CancelTask":
            return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": -32001}})
        puppet.heard.append(("broken",))

        async def frames():
            task = {"id": "t", "status": {"state": "TASK_STATE_WORKING"}}
            artifact = {"artifactId": "a", "parts": [{"text": "half"}]}
            for result in ({"task": task}, {"artifactUpdate": {"artifact": artifact}}):
                yield f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result})}\n\n"
            raise ConnectionError

        return StreamingResponse(frames(), media_type="text/event-stream")

    def app(url):
        routes = [Route("/b/rpc", broken, methods=["POST"])]
        for path in "spb":
            interface = AgentInterface(
                url=f"{url}/{path}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
            )
            can = AgentCapabilities(streaming=path != "p")
            card = AgentCard(
                name=path, version="1", supported_interfaces=[interface], capabilities=can
            )
            routes += create_agent_card_routes(
                card, card_url=f"/{path}/.well-known/agent-card.json"
            )
            routes += create_jsonrpc_routes(
                Handler(puppet, InMemoryTaskStore(), card), f"/{path}/rpc"
            )
        return Starlette(routes=routes)

    return app


class World:
    def __init__(self, harness, puppet, idp):
        self.harness, self.puppet = harness, puppet
        self.alice, self.bob = idp.headers("alice"), idp.headers("bob")
        self.auditor = idp.headers("carol", roles=["auditor"])

    def rpc(self, agent, method, params, who=None):
        return self.harness.rpc(method, params, agent=agent, headers=who or self.alice)

    def send(self, agent, text, who=None, at_once=False, **ids):
        params = {"message": message(text, **ids), "configuration": {"returnImmediately": at_once}}
        reply = self.rpc(agent, "SendMessage", params, who)
        return reply["result"]["task"] if "result" in reply else reply["error"]

    def get(self, agent, task_id):
        return self.rpc(agent, "GetTask", {"id": task_id})["result"]

    def stream(self, agent, text=None, task_id=None):
        method = "SubscribeToTask" if task_id else "SendStreamingMessage"
        params = {"id": task_id} if task_id else {"message": message(text)}
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        url, headers = (
            f"{self.harness.url}/agents/{agent}/a2a",
            {**self.alice, "A2A-Version": "1.0"},
        )
        with httpx.stream("POST", url, json=body, headers=headers, timeout=60) as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line[5:])["result"]

    def read(self, path, who=None):
        return httpx.get(self.harness.url + path, headers=who or self.alice).json()

    def kinds(self, run_id):
        return [e["header"]["kind"] for e in self.harness.entries() if e["header"]["run"] == run_id]


def message(text, **ids):
    return {"messageId": os.urandom(6).hex(), "role": "ROLE_USER", "parts": [{"text": text}], **ids}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def texts(task):
    return [part["text"] for artifact in task.get("artifacts", ()) for part in artifact["parts"]]


def until_text(events, text):
    seen = []
    for event in events:
        seen.append(event)
        if text in json.dumps(event):
            return seen
    raise AssertionError(seen)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    puppet = Puppet()
    with serving(agents(puppet)) as url, issuer() as idp:
        listed = dict.fromkeys(("open", "checked", "observed"), f"{url}/s") | {"polled": f"{url}/p"}
        listed["hasty"] = {"url": f"{url}/s", "timeout_s": 2}
        listed["broken"] = {"url": f"{url}/b", "idempotent": True}
        terms = {name: {"action_class": "advise", "sources": []} for name in listed}
        terms |= {
            "checked": "advise",
            "observed": {"action_class": "advise", "identifiers": "observe"},
        }
        profile = {"agents": terms, "max_turns": 3}
        settings = {**idp.settings, "oidc_roles_claim": "roles"}
        folder = tmp_path_factory.mktemp("tasks")
        with Deployment(folder, listed, profile=profile, sources=SOURCES, **settings) as harness:
            yield World(harness, puppet, idp)


@pytest.mark.parametrize("agent", ["open", "polled"])
@pytest.mark.parametrize(("verb", "paused"), [("ask", "INPUT_REQUIRED"), ("auth", "AUTH_REQUIRED")])
def test_a_reply_resumes_the_agent_s_own_task_and_a_context_alone_opens_another(
    world, agent, verb, paused
):
    first = world.send(agent, verb)
    assert (state(first), first["status"]["message"]["parts"]) == (paused, [{"text": "Which one?"}])
    second = world.send(agent, "chunks done", taskId=first["id"], contextId=first["contextId"])
    third = world.send(agent, "chunks more", contextId=first["contextId"])
    asked, resumed, opened = world.puppet.heard[-3:]
    assert (state(second), second["id"], texts(second)) == ("COMPLETED", first["id"], ["done"])
    assert second["metadata"]["dd.invocation_id"] != first["metadata"]["dd.invocation_id"]
    assert asked[1] == resumed[1] != opened[1]
    assert asked[2] == resumed[2] == opened[2] != third["contextId"] == first["contextId"]
    said = [m["parts"][0]["text"] for m in second["history"]]
    assert said == [verb, "Which one?", "chunks done", "Thinking"]
    assert second["history"][2]["messageId"] == resumed[3]
    assert world.send(agent, "again", taskId=first["id"])["code"] == -32004


def test_a_paused_task_survives_a_restart_and_passes_the_profile_again(world):
    kept, refused = world.send("open", "ask"), world.send("observed", "ask")
    theirs, harness = world.puppet.heard[-2][1], world.harness
    original = (harness.folder / "profile.yaml").read_text()
    harness.stop()
    (harness.folder / "profile.yaml").write_text(original.replace("observed:", "gone:"))
    harness.start()
    assert world.get("open", kept["id"]) == kept
    assert state(world.send("open", "chunks x", taskId=kept["id"])) == "COMPLETED"
    again = world.harness.task("observed", say("x").input, headers=world.alice)
    assert state(again) == "REJECTED"
    assert state(world.send("observed", "chunks x", taskId=refused["id"])) == "REJECTED"
    assert world.puppet.heard[-1][1] == theirs
    harness.stop()
    (harness.folder / "profile.yaml").write_text(original)
    harness.start()


def test_a_task_has_a_limited_number_of_turns(world):
    task = world.send("open", "ask")
    states = [state(world.send("open", "ask", taskId=task["id"])) for _ in range(3)]
    assert states == ["INPUT_REQUIRED", "INPUT_REQUIRED", "REJECTED"]


def test_nobody_joins_another_s_task_or_context(world):
    hers = world.send("open", "ask", contextId="shared-name")
    assert world.send("open", "x", world.bob, taskId=hers["id"])["code"] == -32001
    his = [world.send("open", "x", world.bob, contextId="shared-name") for _ in range(2)]
    contexts = [heard[2] for heard in world.puppet.heard[-3:]]
    assert contexts[0] != "shared-name" == his[0]["contextId"]
    assert contexts[1] == contexts[2] != "shared-name"


def test_unchecked_output_passes_at_once_after_a_durable_entry(world):
    events = world.stream("open", "gate early")
    task_id = until_text(events, "first ")[0]["task"]["id"]
    assert world.kinds(task_id) == ["intent", "release"]
    assert texts(world.get("open", task_id)) == ["first "]
    joined = world.stream("open", task_id=task_id)
    assert texts(next(joined)["task"]) == ["first "]
    world.puppet.opened.add("early")
    for rest in (list(events), list(joined)):
        assert [*map(next, map(iter, rest))] == ["artifactUpdate", "statusUpdate"]
        assert rest[0]["artifactUpdate"]["append"]
        assert state(rest[1]["statusUpdate"]) == "COMPLETED"
        assert rest[1]["statusUpdate"]["metadata"]["dd.receipt"]


def test_checked_output_is_held_and_only_states_pass_early(world):
    events = world.stream("checked", "gate held")
    early = until_text(events, "WORKING")
    task_id = early[0]["task"]["id"]
    seen = json.dumps([early, world.get("checked", task_id)])
    assert "first" not in seen
    assert "Thinking" not in seen
    world.puppet.opened.add("held")
    *_, artifact, last = events
    assert artifact["artifactUpdate"]["artifact"]["parts"] == [
        {"text": "first "},
        {"text": "second"},
    ]
    assert (state(last["statusUpdate"]), world.kinds(task_id)) == (
        "COMPLETED",
        ["intent", "result"],
    )


def test_the_ledger_gets_the_assembled_artifact(world):
    task_id = next(iter(list(world.stream("open", "chunks one |two"))))["task"]["id"]
    assert texts(world.get("open", task_id)) == ["one ", "two"]
    assert world.read(f"/runs/{task_id}")["envelope"]["payload"]["message_text"] == "one two"


def test_a_stream_that_breaks_after_release_fails_records_it_and_is_not_retried(world):
    events = list(world.stream("broken", "go"))
    task = world.get("broken", events[0]["task"]["id"])
    assert state(events[-1]["statusUpdate"]) == state(task) == "FAILED"
    assert texts(task) == ["half"]
    assert world.puppet.heard.count(("broken",)) == 1
    assert texts(world.send("broken", "not streamed, so nothing was released")) == []


def test_a_caller_who_hangs_up_stops_neither_the_run_nor_its_record(world):
    events = world.stream("open", "gate gone")
    task_id = next(events)["task"]["id"]
    events.close()
    world.puppet.opened.add("gone")
    eventually(lambda: state(world.get("open", task_id)) == "COMPLETED")
    assert world.kinds(task_id).count("result") == 1


@pytest.mark.parametrize("agent", ["open", "polled"])
def test_cancel_reaches_the_agent_and_is_recorded_once(world, agent):
    before = len(world.puppet.heard)
    task = world.send(agent, "gate never", at_once=True)
    theirs = eventually(lambda: world.puppet.heard[before:])[0][1]
    for _ in range(2):
        assert state(world.rpc(agent, "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    eventually(lambda: theirs in world.puppet.cancelled)
    assert world.kinds(task["id"]).count("result") == 1


def test_a_late_answer_is_recorded_and_not_released(world):
    before = len(world.puppet.heard)
    task = world.send("checked", "stubborn late", at_once=True)
    theirs = eventually(lambda: world.puppet.heard[before:])[0][1]
    eventually(lambda: theirs in world.puppet.stubborn)
    world.rpc("checked", "CancelTask", {"id": task["id"]})
    eventually(lambda: theirs in world.puppet.cancelled)
    world.puppet.opened.add("late")
    eventually(lambda: world.kinds(task["id"]) == ["intent", "result", "late"])
    ended = world.get("checked", task["id"])
    assert (state(ended), texts(ended)) == ("CANCELED", [])
    assert "second" not in json.dumps(world.read(f"/runs/{task['id']}"))
    assert "second" in json.dumps(world.read(f"/runs/{task['id']}/withheld", world.auditor))


def test_the_deadline_reaches_the_agent(world):
    task = world.send("hasty", "gate never")
    assert task["metadata"]["dd.problem"]["type"] == "/problems/agent-timeout"
    eventually(lambda: world.puppet.heard[-1][1] in world.puppet.cancelled)


def test_cancelling_a_paused_task_reaches_the_agent_and_an_ended_one_is_refused(world):
    task = world.send("open", "ask")
    assert state(world.rpc("open", "CancelTask", {"id": task["id"]})["result"]) == "CANCELED"
    eventually(lambda: world.puppet.heard[-1][1] in world.puppet.cancelled)
    done = world.send("open", "chunks x")
    assert world.rpc("open", "CancelTask", {"id": done["id"]})["error"]["code"] == -32002


def test_an_invented_identifier_is_withheld_even_across_chunks(world):
    split = f"chunks Try {INVENTED[:6]}|{INVENTED[6:]}"
    events = list(world.stream("checked", split))
    task_id = events[0]["task"]["id"]
    assert state(events[-1]["statusUpdate"]) == "FAILED"
    assert not any("artifactUpdate" in event for event in events)
    run = world.read(f"/runs/{task_id}")
    assert [finding["rule"] for finding in run["envelope"]["checks"]["grounding"]] == ["T1"]
    assert INVENTED not in json.dumps([run, world.get("checked", task_id)])


def test_a_real_identifier_passes_and_so_does_the_caller_s_own(world):
    assert texts(world.send("checked", f"chunks {REAL[:6]}|{REAL[6:]}")) == [REAL[:6], REAL[6:]]
    assert texts(world.send("checked", f"chunks {INVENTED}")) == [INVENTED]


def test_observing_records_the_finding_and_withholds_nothing(world):
    task = world.send("observed", f"chunks {INVENTED[:6]}|{INVENTED[6:]}")
    assert (state(task), "".join(texts(task))) == ("COMPLETED", INVENTED)
    (finding,) = world.read(f"/runs/{task['id']}")["envelope"]["checks"]["grounding"]
    assert (finding["severity"], finding["found"]) == ("warning", {"source_id": INVENTED})


def artifact(name, text):
    return Chunk({"artifactId": name, "parts": [{"text": text}]})


def working(text):
    return Status("working", {**message(text), "role": "ROLE_AGENT"})


async def test_an_identifier_split_over_status_messages_is_caught_and_the_question_dropped(
    tmp_path,
):
    agent = ScriptedAgent(
        "agent", [working(INVENTED[:6]), working(INVENTED[6:]), Status("input-required")]
    )
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        assert (await conductor.invoke(say("hi"))).envelope.problem.slug == "grounding-violation"
    assert agent.cancelled == ["agent-1"]


async def test_an_envelope_holds_what_was_said_in_its_own_turn(tmp_path):
    first = [artifact("a", "one"), Status("input-required")]
    agent = ScriptedAgent("agent", first, [working("two"), Status("completed")])
    shown = []
    async with make_conductor(tmp_path, agent) as conductor:
        asked = await conductor.invoke(say("hi"))
        answered = await conductor.invoke(say("go", task_id=asked.task_id), watch=shown.append)
    assert [run.envelope.payload["message_text"] for run in (asked, answered)] == ["one", "two"]
    assert [a["artifactId"] for a in shown[0].shown.artifacts] == ["a"]


@pytest.mark.parametrize(
    "fault",
    [
        AgentFailed("agent-unavailable", "down"),
        AgentFailed(
            "agent-error", "no", acted=True, found={"code": -32005, "message": "not a PDF"}
        ),
    ],
)
async def test_a_turn_that_the_agent_never_took_leaves_the_task_paused(tmp_path, fault):
    class Flaky(ScriptedAgent):
        def call(self, call):
            if call.message["parts"][0]["text"] == "lost":
                raise fault
            return super().call(call)

    agent = Flaky("agent", [artifact("a", "one"), Status("input-required")], "done")
    async with make_conductor(tmp_path, agent) as conductor:
        asked = await conductor.invoke(say("hi"))
        lost = await conductor.invoke(say("lost", task_id=asked.task_id))
        again = await conductor.invoke(say("go", task_id=asked.task_id))
    assert (lost.state, lost.envelope.outcome.status) == ("input-required", "failed")
    assert (again.state, len(again.output.artifacts)) == ("completed", 2)
    assert (agent.calls[-1].message["taskId"], agent.cancelled) == ("agent-1", [])


def test_an_agent_s_rejection_is_its_own_only_where_it_stands_as_itself(world):
    assert state(world.send("open", "reject")) == "REJECTED"
    task = world.harness.task("open", say("reject").input, headers=world.alice)
    assert (state(task), task["metadata"]["dd.problem"]["type"]) == (
        "FAILED",
        "/problems/agent-error",
    )


@pytest.mark.full  # a soak of 10,000 runs
async def test_tasks_held_in_memory_level_off_and_paused_ones_expire(tmp_path):
    def answer(call):
        agent.calls.clear()
        return Status("input-required") if call.message["parts"][0]["text"] == "0" else "done"

    async def batch(count):
        for _ in range(count // 100):
            runs = await asyncio.gather(*(conductor.invoke(say(str(n % 10))) for n in range(100)))
        async with asyncio.timeout(120):
            while (await conductor.read(runs[90].id)).state != "canceled":
                await asyncio.sleep(0.05)
        agent.cancelled.clear()
        gc.collect()
        return runs[1].id, len(gc.get_objects()), len(asyncio.all_tasks())

    agent = ScriptedAgent("agent", answer)
    profile = {**PERMISSIVE, "paused_expires_s": 0.01}
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        old, objects, _ = await batch(1000)
        _, objects_later, tasks_later = await batch(9000)
        assert (await conductor.read(old)).envelope.payload["message_text"] == "done"
    assert objects_later - objects < 3000
    assert tasks_later < 150
