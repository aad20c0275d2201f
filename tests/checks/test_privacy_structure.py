"""Redaction leaves a document's structure and ids whole, and they hide no personal data."""

import base64
import json

import pytest
from upstream.test_model_targets import conducting, function, say

from dd_harness.checks.privacy import screen, screen_chat, screen_parts
from dd_harness.domain.profile import Policy
from dd_harness.testing import ScriptedAgent

REDACT = Policy.model_validate("redact")
MAIL, CARD = "ada@example.org", "4111111111111111"


def conversation(ids, name="look", arguments="{}"):
    calls = [
        {"id": i, "type": "function", "function": {"name": name, "arguments": arguments}}
        for i in ids
    ]
    results = [{"role": "tool", "tool_call_id": i, "content": "ok"} for i in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


async def test_an_external_model_gets_a_whole_request(tmp_path):
    ids, name, seen = ["call_5820193", f"call_{CARD}", "call-415-555-2671"], "sms_20240001", []
    properties = {"password": {"type": "string"}, "n": {"type": "integer", "maximum": int(CARD)}}
    schema = {"properties": properties, "dependentRequired": {"password": ["n"]}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    choice = {"type": "function", "function": {"name": name}}

    async def script(call):
        messages = conversation(ids, name, '{"phone": 4155552671,  "n": 1.50}')
        body = {"messages": messages, "tools": tools, "tool_choice": choice}
        seen.append((await call.grant.chat(body))["choices"][0]["message"]["content"])
        return "done"

    agent, policy = ScriptedAgent("agent", script, grant=True), {"privacy": {"external": "redact"}}
    target = function("whole", boundary="external")
    async with conducting(tmp_path, target, agent, policy=policy) as conductor:
        await conductor.invoke(say("hi"))
    sent = json.loads(*seen)
    assert sent["messages"][1:] == conversation(
        ids, name, '{"phone": "[phone removed]",  "n": 1.50}'
    )
    assert (sent["tools"], sent["tool_choice"]) == (tools, choice)


def test_ids_that_are_personal_data_are_renamed_in_pairs():
    screened = screen_chat(REDACT, "", conversation([MAIL, CARD, "b@example.org"]), {})
    assert screened.value[1] == conversation(["removed01", "removed02", "removed03"])
    assert not screened.refused


def test_a_tool_whose_name_is_personal_data_is_refused():
    assert screen_chat(REDACT, "", conversation(["a"], name=MAIL), {}).refused == ("email",)


def test_a_message_keeps_its_ids_and_those_of_the_calls_in_it():
    call = {"id": f"call_{CARD}", "name": "dial_5820193", "args": {"call_id": "5820193"}}
    parts = [{"data": call}, {"data": {"toolCallId": call["id"]}}, {"text": "See call_5820193."}]
    message = {"messageId": CARD, "referenceTaskIds": ["415-555-2671"], "parts": parts}
    assert screen(REDACT, message).value is message


@pytest.mark.parametrize("key", ["id", "task_id", "messageId", "tool_call_id", "source_id"])
@pytest.mark.parametrize("value", [MAIL, CARD, "+442079460958", "DE89370400440532013000"])
def test_a_key_that_is_named_like_an_id_hides_nothing(key, value):
    held = {key: value, "content_hash": "none", "name": "look", "args": {}}
    parts = [{"data": held}, {"text": "a", "metadata": held}]
    assert value not in str(screen_parts(REDACT, parts).value)


def test_json_stays_json_in_text_in_chunks_and_in_files():
    inner = json.dumps({"card": int(CARD)})
    given = {"phone": {"home": 5550123}, "password": 'a "b"\\', "inner": inner, MAIL: [1, None]}
    expected = {
        "phone": {"home": "[phone removed]"},
        "password": "[api_key removed]",
        "inner": '{"card": "[card removed]"}',
        "[email removed]": [1, None],
    }
    text, wanted = json.dumps(given, indent=1), json.dumps(expected, indent=1)
    assert screen(REDACT, text).value == wanted
    chunks = screen_parts(REDACT, [{"text": c} for c in text], joined=True).value
    assert "".join(part["text"] for part in chunks) == wanted
    [file] = screen_parts(REDACT, [{"raw": base64.b64encode(text.encode()).decode()}]).value
    assert base64.b64decode(file["raw"]).decode() == wanted


def test_a_key_that_stands_twice_hides_nothing():
    assert MAIL not in screen(REDACT, f'{{"a": "{MAIL}", "a": 1}}').value
