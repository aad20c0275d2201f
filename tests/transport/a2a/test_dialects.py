"""Every kind of caller with every kind of agent."""

import json

import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2, conversions, proto_utils
from a2a.compat.v0_3 import types as legacy
from a2a.types import CancelTaskRequest, GetTaskRequest, Message, StreamResponse
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sdk_agent import message, send

from dd_harness.domain import a2a
from dd_harness.domain.a2a import DIALECTS as SPOKEN
from dd_harness.domain.a2a import (
    LEGACY_PROTO,
    LEGACY_RPC,
    OPERATIONS,
    REASONS,
    ErrorReply,
    error_type,
)

PARTS = [
    {"text": "Grüße", "metadata": {"lang": "de"}},
    {"raw": "AP8=", "filename": "two.bin", "mediaType": "application/octet-stream"},
    {"url": "https://files.example/a.csv", "filename": "a.csv", "mediaType": "text/csv"},
    {"data": {"kind": "user", "role": "agent", "snake_case": [0.5, None], "parts": {}}},
    {"data": ["not", "an", "object"]},
]
AGENTS = ["sdk0", "sdk1", "sdk2", "sdk3", "polled"]


@pytest.mark.parametrize("agent", AGENTS)
async def test_parts_cross_any_pairing_unchanged(caller, dialect, agent):
    async with caller.client(agent, dialect) as client:
        (reply,) = await send(client, *PARTS)
        stored = await client.get_task(GetTaskRequest(id=reply["task"]["id"]))
    assert reply["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert reply["task"]["artifacts"] == [{"artifactId": "answer", "name": "echo", "parts": PARTS}]
    assert reply["task"]["metadata"].keys() == {"dd.invocation_id", "dd.receipt"}
    assert MessageToDict(stored) == reply["task"]
    heard, headers = caller.world.agents[agent].received[-1]
    assert heard["parts"] == PARTS
    assert headers["a2a-version"] == caller.world.agents[agent].dialects[0][1]


@pytest.mark.parametrize("agent", AGENTS[:4])
async def test_chunks_stream_in_any_pairing(caller, dialect, agent):
    async with caller.client(agent, dialect, streaming=True) as client:
        events = await send(client, "chunks")
    chunks = [e["artifactUpdate"] for e in events if "artifactUpdate" in e]
    assert "task" in events[0]
    assert [(c["artifact"]["parts"], c.get("append"), c.get("lastChunk")) for c in chunks] == [
        ([{"text": "one "}], None, None),
        ([{"text": "two"}], True, True),
    ]
    assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("agent", AGENTS)
async def test_a_paused_task_is_answered_or_cancelled_in_any_pairing(caller, dialect, agent):
    async with caller.client(agent, dialect) as client:
        ((first,), (second,)) = await send(client, "ask"), await send(client, "ask")
        (answered,) = await send(client, "this", taskId=first["task"]["id"])
        cancelled = await client.cancel_task(CancelTaskRequest(id=second["task"]["id"]))
    assert first["task"]["status"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    assert answered["task"]["artifacts"][0]["parts"] == [{"text": "this"}]
    assert MessageToDict(cancelled)["status"]["state"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_bare_message_stays_one(caller, dialect, streaming):
    async with caller.client("sdk2", dialect, streaming=streaming) as client:
        (reply,) = await send(client, "say")
    assert reply["message"]["parts"] == [{"text": "said"}]
    assert "dd.receipt" in reply["message"]["metadata"]


async def test_the_harness_s_own_door_speaks_every_dialect(caller, dialect):
    asked = {"agent_id": "sdk3", "input": {"schema_class": "Message", "message_text": "hello"}}
    async with caller.client(None, dialect) as client:
        (reply,) = await send(client, {"data": asked})
    (artifact,) = reply["task"]["artifacts"]
    assert artifact["name"] == "envelope"
    assert artifact["parts"][0]["data"]["payload"]["message_text"] == "hello"


@pytest.mark.parametrize(("agent", "streaming"), [*((a, False) for a in AGENTS), ("sdk1", True)])
async def test_an_agent_s_typed_error_keeps_its_type(caller, dialect, agent, streaming):
    async with caller.client(agent, dialect, streaming=streaming) as client:
        try:
            events = await send(client, "refuse")
        except errors.ContentTypeNotSupportedError as error:
            assert "not that type" in str(error)
        else:  # a stream that has begun ends with a failed task
            assert streaming
            assert events[-1]["statusUpdate"]["status"]["state"] == "TASK_STATE_FAILED"


async def test_our_typed_errors_keep_their_types(caller, dialect):
    done = caller.task("hello")
    async with caller.client("sdk0", dialect) as client:
        with pytest.raises(errors.TaskNotFoundError, match=r"^there is no task with this id$"):
            await client.get_task(GetTaskRequest(id="unknown"))
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(CancelTaskRequest(id=done["id"]))
        with pytest.raises(errors.UnsupportedOperationError):
            await send(client, "more", taskId=done["id"])
        with pytest.raises(errors.InvalidParamsError):
            await client.get_task(GetTaskRequest(id=done["id"], history_length=-1))


def echoed(caller, dialect, agent, data):
    """The text of the reply to one data part, sent without the SDK, whose numbers are floats."""
    said = {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": data}]}
    if dialect == ("JSONRPC", "1.0"):
        return json.dumps(caller.rpc("SendMessage", {"message": said}, agent))
    if dialect == ("JSONRPC", "0.3"):
        said |= {"role": "user", "parts": [{"kind": "data", "data": data}]}
        return json.dumps(caller.rpc("message/send", {"message": said}, agent))
    if dialect[1] == "0.3":
        said = {"messageId": "m", "role": "ROLE_USER", "content": [{"data": {"data": data}}]}
    path = "/v1/message:send" if dialect[1] == "0.3" else "/message:send"
    return json.dumps(caller.request("POST", path, agent, json={"message": said}).json())


@pytest.mark.parametrize("agent", ["exact0", "exact1", "exact2", "exact3"])
def test_integers_stay_integers_in_any_pairing(caller, dialect, agent):
    data = {"n": 1, "x": 1.0, "big": 9007199254740993, "by": f"{dialect} to {agent}"}
    assert json.dumps(data) in echoed(caller, dialect, agent, data)
    ledger = (caller.world.harness.runs / "ledger").rglob("*.jsonl")
    lines = (line for file in ledger for line in file.read_text().splitlines())
    (result,) = [line for line in lines if data["by"] in line and '"reply"' in line]
    assert json.dumps(data) in json.dumps(json.loads(result))


def test_a_file_s_url_is_never_fetched(caller):
    url = f"{caller.world.webhook.url}/file"
    assert caller.task({"url": url}, agent="checked")["artifacts"][0]["parts"] == [{"url": url}]
    assert caller.world.webhook.bodies("file") == []


def test_a_legacy_stream_says_which_event_is_final(caller):
    said = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "ask"}]}
    call = {"jsonrpc": "2.0", "id": "x", "method": "message/stream", "params": {"message": said}}
    frames = caller.request("POST", json=call).text.split("\n\n")[:-1]
    events = [json.loads(frame.removeprefix("data: "))["result"] for frame in frames]
    assert [(e["kind"], e.get("final")) for e in events] == [
        ("task", None),
        ("status-update", False),
        ("status-update", True),
    ]


@pytest.mark.parametrize(
    ("version", "code"),
    [(None, -32001), ("", -32001), ("0.3", -32001), ("1.0.1", -32001), ("1.7", -32009)],
)
@pytest.mark.parametrize("method", ["GetTask", "tasks/get"])
def test_the_method_decides_between_the_versions_that_we_know(caller, method, version, code):
    headers = {} if version is None else {"A2A-Version": version}
    assert caller.rpc(method, {"id": "x"}, headers=headers)["error"]["code"] == code


def test_the_version_may_be_a_query_parameter(caller):
    reply = caller.request("GET", "/tasks?A2A-Version=2.0").json()
    assert reply["error"]["details"][0]["reason"] == "VERSION_NOT_SUPPORTED"


def test_bytes_are_read_as_the_proto_file_and_as_the_python_sdk_encode_them():
    for sent in ("AP8=", "QVA4PQ=="):
        assert LEGACY_PROTO.read("part", {"file": {"fileWithBytes": sent}})["raw"] == "AP8="


def test_url_safe_bytes_are_made_standard_for_0_3():
    assert LEGACY_RPC.write("part", {"raw": "-_8"})["file"] == {"bytes": "+/8="}


def test_error_names_are_the_sdk_s():
    for kind, mapping in errors.A2A_ERROR_MAPPING.items():
        code = errors.JSON_RPC_ERROR_CODE_MAP[kind]
        assert (REASONS[code], error_type(code)) == (mapping.reason, kind.__name__)


@pytest.mark.parametrize("state", a2a.WIRE_STATES.values())
def test_every_state_translates_as_in_the_sdk(state):
    said = message(*PARTS, role="ROLE_AGENT", extensions=["urn:x"], metadata={"a": "b"})
    artifact = {"artifactId": "a", "name": "n", "parts": PARTS}
    status = {"state": state, "message": said}
    task = {"id": "t", "contextId": "c", "status": status, "artifacts": [artifact]}
    core = ParseDict({"task": task}, StreamResponse())
    theirs = conversions.to_compat_task(core.task)
    as_json = theirs.model_dump(mode="json", by_alias=True, exclude_none=True)
    as_proto = MessageToDict(proto_utils.ToProto.stream_response(theirs))
    assert legacy.Task.model_validate(LEGACY_RPC.write("event", {"task": task})) == theirs
    written = ParseDict(LEGACY_PROTO.write("event", {"task": task}), a2a_v0_3_pb2.StreamResponse())
    assert MessageToDict(written) == as_proto
    assert a2a.event(LEGACY_RPC.read("event", as_json)) == a2a.event({"task": task})
    assert a2a.event(LEGACY_PROTO.read("event", as_proto)) == a2a.event({"task": task})


def test_a_checked_message_has_every_field_of_the_sdk_s():
    ids = {"taskId": "t", "contextId": "c", "referenceTaskIds": ["r"]}
    full = message(*PARTS, **ids, extensions=["urn:x"], metadata={"a": "b"})
    assert full.keys() == {field.json_name for field in Message.DESCRIPTOR.fields}
    assert a2a.message(full, "message") == MessageToDict(ParseDict(full, Message()))


_WORDS = st.sampled_from(
    [
        "task",
        "message",
        "status",
        "state",
        "parts",
        "content",
        "file",
        "data",
        "kind",
        "id",
        "messageId",
        "role",
        "artifact",
        "artifacts",
        "artifactId",
        "statusUpdate",
        "metadata",
        "fileWithBytes",
        "bytes",
        "data_part_compat",
        "value",
        "configuration",
        "blocking",
        "config",
        "pushNotificationConfig",
        "authentication",
        "schemes",
        "error",
        "details",
        "code",
    ]
)
_RUBBISH = st.recursive(
    st.none() | st.booleans() | st.integers() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=4),
)


@settings(max_examples=150)
@given(_RUBBISH)
def test_rubbish_in_any_dialect_is_refused_by_name(rubbish):
    for spoken in SPOKEN.values():
        for shape in ("part", "message", *(said.params for said in OPERATIONS.values())):
            spoken.translation.read(shape, rubbish)
        for reply in (rubbish, {"result": rubbish}, {"error": rubbish}):
            with pytest.raises((a2a.Malformed, ErrorReply)):
                a2a.event(spoken.result("SendMessage", reply))
