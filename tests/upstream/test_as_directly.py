"""What works against an agent directly works through the harness."""

import asyncio
import itertools
import json

import pytest
from starlette.responses import JSONResponse
from support import wire_agent
from support.accounts import account, ask, say, the_input
from support.doubles import serving
from support.parts import make_conductor
from support.sdk_agent import SdkAgent
from support.stewards import SAM, Office, office, rule
from support.wire_agent import error, governed, status, stream, task, until

from dd_harness.domain import a2a
from dd_harness.domain.answer import Output, all_text, answer_text, is_aside, readings
from dd_harness.domain.card import Card
from dd_harness.domain.principal import Principal
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query
from dd_harness.testing import ScriptedAgent
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import AgentEntry

served, wire = wire_agent.served, wire_agent.wire

SECRET = "Zqq77-aabbccdd-0011223344"
OPEN, DONE = task("", "WORKING"), status("COMPLETED")
POLLED = {"capabilities": {}}
THOUGHT = {"metadata": {"adk_thought": True}}


def message(*parts, name="m"):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": name, "role": "ROLE_AGENT", "parts": parts}


def saying(said, state="WORKING"):
    update = status(state)
    update["statusUpdate"]["status"]["message"] = said
    return update


def text(view):
    return view.document["payload"]["message_text"]


def sent(wire):
    return [s.rpc["params"]["message"] for s in wire.calls if "message" in s.rpc["params"]]


@pytest.mark.parametrize("background", [False, True])
async def test_workers_behind_a_round_robin_answer_every_call(tmp_path, background):
    def balanced(url):
        workers = itertools.cycle([SdkAgent(card=POLLED).app(url) for _ in range(2)])

        async def app(scope, receive, send):
            await next(workers)(scope, receive, send)

        return app

    with serving(balanced, lifespan="off") as url:
        async with governed(tmp_path, url) as harness:
            said = [text(await harness.view(f"n{n}", background=background)) for n in range(5)]
    assert said == [f"n{n}" for n in range(5)]


async def test_streaming_can_be_turned_off_and_a_caller_who_blocks_is_not_polled_for(
    tmp_path, wire
):
    async with governed(tmp_path, wire.url, streaming=False) as harness:
        assert text(await harness.view()) == "answer"
    assert wire.methods == ["SendMessage"]
    assert not wire.calls[0].rpc["params"]["configuration"].get("returnImmediately")


async def test_the_agent_names_the_context_even_for_a_message_that_overtakes(tmp_path, wire):
    go = []
    wire.replies = [stream(OPEN, lambda: until(lambda: go), DONE), task()]
    async with governed(tmp_path, wire.url) as harness:
        first = asyncio.create_task(harness.view())
        await until(lambda: wire.calls)
        (run,) = harness.conductor.parts.live.runs.values()
        ours = run.place.context_id
        await harness.view(context_id=ours)
        await harness.view(context_id=ours, principal=Principal("urn:other", "Other"))
        await harness.view(context_id="c")
        go.append(True)
        await first
    opened, second, *strangers = (one.get("contextId") for one in sent(wire))
    assert (opened, second) == (None, "c")
    assert len({*strangers, ours, "c", None}) == 5


def asks_to_sign_in(wire):
    """Its task is as `now[0]` whenever it is asked for."""
    paused = task("", "AUTH_REQUIRED")
    paused["task"]["status"]["message"] = message("Sign in.")
    now = [paused]
    wire.replies = [paused, lambda s: now[0]["task"] if s.rpc["method"] == "GetTask" else task()]
    return now


async def ended(harness, task_id):
    async with asyncio.timeout(30):
        while True:
            record = await Record.newest(harness.conductor.parts.store, Query(task=task_id))
            if record.state in ("completed", "failed", "canceled", "rejected"):
                return record
            await asyncio.sleep(0.05)


async def test_a_task_that_goes_on_after_auth_required_is_checked_and_recorded(
    tmp_path, wire, monkeypatch
):
    monkeypatch.setenv("TOKEN", SECRET)
    now, auth = asks_to_sign_in(wire), {"bearer": {"env": "TOKEN"}}
    async with governed(tmp_path, wire.url, auth=auth) as harness:
        asked = await harness.view()
    assert asked.state == "auth-required"
    now[0] = task(f"Done with {SECRET}.")
    async with governed(tmp_path, wire.url, auth=auth) as harness:  # after a restart, too
        record = await ended(harness, asked.task_id)
    assert (record.turn, record.previous, record.state) == (2, asked.id, "completed")
    assert record.envelope["payload"]["message_text"] == "Done with [secret removed]."
    assert len(sent(wire)) == 1 and SECRET not in harness.ledger


@pytest.mark.parametrize(("said", "problem"), [("Done.", None), ("Secret.", "policy-denied")])
async def test_a_delegated_task_is_followed_under_its_parent_s_rules(tmp_path, wire, said, problem):
    async def delegates(call):
        await call.grant.delegate("wire", say("hello").input)
        return account([the_input(call)], [])

    now, lead = asks_to_sign_in(wire), ScriptedAgent("lead", delegates, grounding_mode="delegation")
    remote = RemoteAgent(AgentEntry.model_validate({"name": "wire", "url": wire.url}))
    secret = "parent == 'lead' && payload.message_text == 'Secret.'"
    rules = [
        rule("deny", "agent == 'wire' && parent == ''", id="only-delegated"),
        rule("deny", secret, on="result", agents=["wire"]),
    ]
    async with office(tmp_path, lead, remote, rules=rules) as staff:
        (child,) = (await staff.call(ask("lead"))).document["children"]
        now[0] = task(said)
        record = await ended(staff, child)
    assert (record.previous, record.problem) == (child, problem)
    assert record.reply["artifacts"][0]["parts"] == [{"text": said}]
    assert len(sent(wire)) == 1


@pytest.mark.parametrize("called", ["wire", "flow"])
async def test_an_approved_call_or_step_is_followed_with_no_second_review(tmp_path, wire, called):
    now, remote = asks_to_sign_in(wire), RemoteAgent(AgentEntry(name="wire", url=wire.url))
    steps = [{"id": "a", "agent": "wire", "input": {"message_text": "'hello'"}}]
    flow = {"name": "flow", "accepts": "Message", "steps": steps, "output": {"done": "true"}}
    (tmp_path / "flow.yaml").write_text(json.dumps(flow))
    profile = {"profile_id": "test", "version": 1, "agents": {"wire": "deposit", "flow": "advise"}}
    profile["actions_requiring_approval"] = ["deposit"]
    files = {"profile": profile, "workflows": tmp_path}
    async with make_conductor(tmp_path / "runs", remote, **files) as conductor:
        staff = Office(conductor)
        run = await staff.call(say("hello", called))
        if called == "flow":
            run = await conductor.read(run.document["awaits"][0], SAM)
        assert (await staff.decide(run)).state == "auth-required"
        now[0] = task("Done.")
        record = await ended(staff, run.task_id)
    assert (record.previous, record.state) == (run.id, "completed")
    assert len(sent(wire)) == 1


@pytest.mark.parametrize("how", ["goes on", "is answered", "waits too long"])
async def test_an_agent_keeps_its_turn_while_it_may_go_on(tmp_path, wire, monkeypatch, how):
    monkeypatch.setenv("KEY", SECRET)
    monkeypatch.setattr("dd_harness.conductor.turns.QUIET_S", 0.01)
    now, silence_s = asks_to_sign_in(wire), 1.5 if how == "waits too long" else 30
    async with governed(tmp_path, wire.url, key={"env": "KEY"}, silence_s=silence_s) as harness:
        asked = await harness.view()
        other = asyncio.create_task(harness.view("other"))
        await until(lambda: wire.methods.count("GetTask") > 1)
        assert len(sent(wire)) == 1
        if how == "goes on":
            now[0] = task("Done.")
            assert (await ended(harness, asked.task_id)).state == "completed"
        elif how == "is answered":
            assert (await harness.view("token", task_id=asked.task_id)).state == "completed"
        assert (await other).state == "completed"
    assert sent(wire)[-1]["parts"] == [{"text": "other"}]
    assert ("CancelTask" in wire.methods) == (how == "waits too long")


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("polled", [False, True])
async def test_equal_pieces_under_one_id_are_all_kept(tmp_path, wire, monkeypatch, early, polled):
    monkeypatch.setenv("TOKEN", SECRET)
    pieces = [message(letter) for letter in f"Room 1100 has {SECRET} too"]
    wire.replies = [stream(OPEN, *map(saying, pieces), DONE)]
    if polled:
        so_far = OPEN["task"] | {"history": pieces[:6]}
        wire.card, wire.replies = POLLED, [{"task": so_far}, task("")["task"] | {"history": pieces}]
    async with governed(tmp_path, wire.url, auth={"bearer": {"env": "TOKEN"}}) as harness:
        assert text(await harness.view(early=early)) == "Room 1100 has [secret removed] too"


async def test_thoughts_are_kept_and_screened_but_are_not_the_answer(tmp_path, wire, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    call = {"data": {"name": "search"}, "metadata": {"adk_type": "function_call"}}
    said = message(
        {"text": f"Perhaps GPL? {SECRET[:9]}", **THOUGHT},
        f"Use CC0 and {SECRET[:9]}",
        {"text": SECRET[9:], **THOUGHT},
        call,
        f"{SECRET[9:]} now.",
    )
    wire.replies = [{"message": said}]
    async with governed(tmp_path, wire.url, auth={"bearer": {"env": "TOKEN"}}) as harness:
        view = await harness.view()
    assert text(view) == "Use CC0 and [secret removed] now."
    assert view.output.parts[0] == {"text": "Perhaps GPL? [secret removed]", **THOUGHT}
    assert call in view.output.parts and "Perhaps GPL?" in all_text(view.output)
    assert SECRET[:9] not in harness.ledger and SECRET[9:] not in harness.ledger


@pytest.mark.parametrize("prefix", ["", "adk_", "kagent_"])
def test_each_frameworks_marks_set_thoughts_and_tool_calls_apart(prefix):
    thought = {"text": "Perhaps GPL? No.", "metadata": {f"{prefix}thought": True}}
    answer = {"text": "Use CC0.", "metadata": {f"{prefix}thought": False}}
    assert answer_text(Output(message=message(thought, answer))) == "Use CC0."
    assert is_aside({"data": {}, "metadata": {f"{prefix}type": "function_call"}})
    assert not is_aside({"data": {}, "metadata": {f"{prefix}type": "table"}})


def test_a_value_that_a_thought_interrupts_is_read_whole():
    said = message("Write to ada@", {"text": "Hm, which one?", **THOUGHT}, "example.org")
    assert "Write to ada@example.org" in readings(Output(message=said))


@pytest.mark.parametrize("unset", [{}, {"state": ""}, {"state": "TASK_STATE_UNSPECIFIED"}])
async def test_what_an_sdk_leaves_unset_fails_no_run(tmp_path, wire, unset):
    said = {"messageId": "", "role": "ROLE_UNSPECIFIED", "parts": [{"text": "Fine."}]}
    nameless = {"artifactUpdate": {"artifact": {"artifactId": "", "parts": None}}}
    begun = {"task": {"id": "t", "contextId": "", "status": unset, "history": None}}
    wire.replies = [stream(begun, nameless, saying(said, "COMPLETED"))]
    async with governed(tmp_path, wire.url) as harness:
        assert text(await harness.view()) == "Fine."


async def test_the_empty_fields_that_java_always_prints_fail_no_run(tmp_path, wire):
    part = {"text": "Fine.", "metadata": {}, "filename": "", "mediaType": ""}
    artifact = {"artifactId": "a", "name": "", "description": "", "parts": [part], "extensions": []}
    ids = {"taskId": "t", "contextId": "c", "metadata": {}}
    chunk = {"artifactUpdate": {**ids, "artifact": artifact, "append": False, "lastChunk": False}}
    wire.replies = [stream(OPEN, chunk, DONE)]
    async with governed(tmp_path, wire.url) as harness:
        assert text(await harness.view()) == "Fine."


@pytest.mark.parametrize(
    ("named", "code"),
    [
        ("io.a2a.spec.TaskNotFoundError", -32001),
        ("org.a2aproject.sdk.compat03.spec.InvalidParamsError_v0_3", -32602),
        ("java.lang.IllegalStateException", -32603),
    ],
)
def test_an_error_that_java_names_by_its_class_keeps_its_code(named, code):
    with pytest.raises(a2a.ErrorReply) as raised:
        a2a.REST["0"].result("GetTask", {"error": named, "message": "No."})
    assert (raised.value.code, raised.value.message) == (code, "No.")


def test_neither_nulls_nor_security_make_a_card_unusable():
    unset = dict.fromkeys(["skills", "defaultInputModes", "supportedInterfaces", "provider"])
    card = {"name": "Go", "url": "http://a.test/", "protocolVersion": "", **unset}
    card["securityRequirements"] = [{"schemes": {"oauth": ["read"]}}]
    card["securitySchemes"] = {"oauth": {"type": "http", "scheme": ["bearer"]}}  # and is wrong
    offered = {"url": "http://a.test/", "protocolBinding": "JSONRPC", "protocolVersion": "0.3.0"}
    assert Card.read(card).document == {"name": "Go", "supportedInterfaces": [offered]}


def test_an_empty_file_is_read_as_go_s_sdk_writes_it():
    event = a2a.event({"message": message({"raw": None, "filename": "empty.csv"})})
    assert event.status.message["parts"] == [{"raw": "", "filename": "empty.csv"}]


def test_an_endpoints_query_stays_a_query():
    rest, url = a2a.REST["1"], "http://a.test/rest/?code=K%2F"
    assert rest.request(url, "SendMessage", {}).url == "http://a.test/rest/message:send?code=K%2F"
    got = rest.request(url, "GetTask", {"id": "t", "historyLength": 0})
    assert got.url == "http://a.test/rest/tasks/t?code=K%2F&historyLength=0"


async def test_an_agent_of_0_3_is_always_told_the_output_modes(tmp_path, wire):
    def answer(seen):
        if seen.rpc["params"]["configuration"].get("acceptedOutputModes") != []:
            return error(-32602)
        return {"kind": "message", "messageId": "m", "role": "agent", "parts": [{"text": "Hi"}]}

    wire.card, wire.replies = JSONResponse({"name": "Old", "url": wire.url}), [answer]
    async with governed(tmp_path, wire.url) as harness:
        assert text(await harness.view()) == "Hi"


async def test_a_reply_over_the_cap_is_told_in_a_files_bytes(tmp_path, wire):
    wire.replies = [{"message": message({"raw": "A" * 4096})}]
    async with governed(tmp_path, wire.url, max_reply_bytes=4096) as harness:
        problem = json.dumps(await harness.problem())
    assert "3072 bytes for files" in problem and "max_reply_bytes" in problem
    assert "nonsense" not in problem


async def test_a_restart_gives_no_other_run_an_agent_that_may_go_on(tmp_path, wire, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    now = asks_to_sign_in(wire)
    async with governed(tmp_path, wire.url, key={"env": "KEY"}) as harness:
        await harness.view()
    wire.calls.clear()
    async with governed(tmp_path, wire.url, key={"env": "KEY"}) as harness:
        other = asyncio.create_task(harness.view("other"))
        await until(lambda: wire.methods.count("GetTask") > 2)
        assert not sent(wire)
        now[0] = task("Done.")
        assert (await other).state == "completed"


async def test_a_first_message_is_new_only_once_its_caller_has_moved_its_task_on(tmp_path, wire):
    wire.replies = [task("Which?", "INPUT_REQUIRED")]
    first, reply = (message(said) | {"role": "ROLE_USER"} for said in ("go", "that"))
    async with governed(tmp_path, wire.url) as harness:
        asked = await harness.view(message=first)
        assert (await harness.view(message=first)).id == asked.id
        second = await harness.view(message=reply, task_id=asked.task_id)
        assert (await harness.view(message=reply, task_id=asked.task_id)).id == second.id
        anew = await harness.view(message=first)
        assert (await harness.view(message=first)).id == anew.id != asked.id
    assert len(sent(wire)) == 3
