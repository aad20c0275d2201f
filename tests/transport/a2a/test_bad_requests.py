"""Bad input on the wire gets a clear error and no run, in either binding."""

import base64
import json

import pytest
from support.sdk_agent import message

JSON = {"Content-Type": "application/json"}


def with_data(data):
    return json.dumps({"message": message({"data": "HERE"})}).replace('"HERE"', data).encode()


def with_message(**fields):
    return json.dumps({"message": message("hi") | fields}).encode()


BAD = {
    "broken": (b'{"message": ', -32700, "not JSON at line 1"),
    "not UTF-8": (b'{"message": "\xff"}', -32700, "not UTF-8"),
    "NaN": (with_data("NaN"), -32700, "NaN"),
    "nested": (with_data("[" * 200 + "]" * 200), -32602, "limit of 128"),
    "nested past the stack": (with_data("[" * 10**5 + "]" * 10**5), -32602, "limit of 128"),
    "duplicate key": (with_data('{"a": 1, "a": 2}'), -32602, "duplicate key"),
    "lone surrogate": (with_data(r'"\ud800"'), -32602, "lone surrogate"),
    "huge integer": (with_data("1" + "0" * 30), -32602, "cannot be carried exactly"),
    "huge float": (with_data("1e999"), -32602, "cannot be carried exactly"),
    "inexact float": (with_data("9007199254740993.0"), -32602, "cannot be carried exactly"),
    "no message": (b"{}", -32602, "message is missing"),
    "no object": (b"[1]", -32602, "must be an object"),
    "no parts": (with_message(parts=[]), -32602, "parts is missing"),
    "empty part": (with_message(parts=[{}]), -32602, "parts[0] must hold exactly one"),
    "bad base64": (with_message(parts=[{"raw": "!"}]), -32602, "base64"),
    "no role": (with_message(role="boss"), -32602, "role must be"),
    "long id": (with_message(contextId="x" * 257), -32602, "limit of 256"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_by_its_cause(caller, dialect, case):
    params, code, cause = BAD[case]
    if dialect[0] == "JSONRPC":
        method = b"SendMessage" if dialect[1] == "1.0" else b"message/send"
        body = b'{"jsonrpc": "2.0", "id": 7, "method": "%b", "params": %b}' % (method, params)
        error = caller.request("POST", headers=JSON, content=body).json()["error"]
        assert error["code"] == code
        (info,) = error["data"]
    else:
        path = "/message:send" if dialect[1] == "1.0" else "/v1/message:send"
        reply = caller.request("POST", path, headers=JSON, content=params)
        error = reply.json()["error"]
        assert reply.status_code == error["code"] == 400
        (info,) = error["details"]
    assert cause in error["message"]
    assert info["@type"] == "type.googleapis.com/google.rpc.ErrorInfo"
    assert info["metadata"]["slug"] == ("not-json" if code == -32700 else "invalid-params")
    assert caller.rpc("ListTasks", {}, None)["result"]["totalSize"] == 0


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ([], -32600),
        ({"id": 1, "method": "GetTask"}, -32600),
        ({"jsonrpc": "2.0", "id": {}, "method": "GetTask"}, -32600),
        ({"jsonrpc": "2.0", "id": 1, "method": "Sing"}, -32601),
        ({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": ["x"]}, -32602),
    ],
)
def test_what_is_not_a_json_rpc_call_is_refused(caller, call, code):
    assert caller.request("POST", json=call).json()["error"]["code"] == code


def test_an_unknown_path_or_verb_is_a_typed_error(caller):
    for verb, path in (("GET", "/songs"), ("PUT", "/tasks/x"), ("GET", "/tasks/x:cancel")):
        reply = caller.request(verb, path)
        assert reply.status_code == 404
        assert reply.json()["error"]["details"][0]["reason"] == "METHOD_NOT_FOUND"


def test_a_wrong_content_type_is_refused(caller):
    given = {"headers": {"Content-Type": "text/plain"}, "content": with_message()}
    assert caller.request("POST", **given).json()["error"]["code"] == -32005
    assert caller.request("POST", "/message:send", **given).status_code == 415


@pytest.mark.parametrize("path", ["", "/message:send"])
@pytest.mark.parametrize("declared", [True, False])
def test_a_file_over_the_cap_is_refused_with_the_cap(caller, path, declared):
    body = with_message(parts=[{"raw": base64.b64encode(bytes(3 * 2**20)).decode()}])
    reply = caller.request("POST", path, headers=JSON, content=body if declared else iter([body]))
    assert reply.status_code == 413
    assert "4194304 bytes" in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ["", "/message:send", "/v1/message:stream"])
def test_a_bad_token_gets_401(caller, path):
    reply = caller.request("POST", path, headers={"Authorization": "Bearer no"}, json={})
    assert reply.status_code == 401
    assert reply.headers["www-authenticate"].startswith("Bearer")
    assert reply.json()["type"] == "/problems/unauthenticated"


def test_an_unknown_agent_is_an_error_and_a_forbidden_one_a_rejected_task(caller):
    error = caller.rpc("SendMessage", {"message": message("hi")}, "nobody")["error"]
    assert error["data"][0]["metadata"]["slug"] == "unknown-agent"
    task = caller.task("hi", agent="forbidden")
    assert task["status"]["state"] == "TASK_STATE_REJECTED"
    assert task["metadata"]["dd.problem"]["type"] == "/problems/agent-not-permitted"


def test_too_many_subscribers_get_429_in_both_bindings(caller):
    task_id = caller.task("ask")["id"]
    http, path = caller.world.http, f"/tasks/{task_id}:subscribe"
    request = http.build_request("GET", f"{caller.base('sdk0')}/a2a{path}", headers=caller.headers)
    streams = [http.send(request, stream=True) for _ in range(64)]
    call = {"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": {"id": task_id}}
    try:
        for reply in (caller.request("GET", path), caller.request("POST", json=call)):
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    finally:
        for stream in streams:
            stream.close()
