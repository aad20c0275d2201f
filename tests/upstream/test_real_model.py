"""A real model behind a real server. One test, so that one worker fetches and serves them."""

import json

import httpx
import pytest
from support.doubles import serving
from support.framework_agent import Librarian
from support.processes import ROOT
from support.providers import Holding
from support.real_model import llama_server

import dd_sdk
from dd_agents import licence_advisor
from dd_agents.advisor import MODEL_VARIABLE

KEY = "llama-key-8Hq2Wd5Ys0"
QUESTION = "What is the capital of France?"


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_smollm2_behind_llama_cpp_answers_through_grants(tmp_path, monkeypatch):
    monkeypatch.setenv(MODEL_VARIABLE, "smol")
    monkeypatch.setattr("dd_agents.advisor.MODEL_TIMEOUT_S", 300)  # one thread, on any machine
    spdx = [json.loads(line) for line in (ROOT / "data/spdx.jsonl").read_bytes().splitlines()]
    with (
        llama_server(tmp_path / "llama.log", KEY) as url,
        Librarian(tools=()).serving() as librarian,
        serving(lambda _: dd_sdk.asgi_app(licence_advisor)) as advisor,
    ):
        target = {"boundary": "local", "url": url, "model": "smollm2", "key": {"env": "KEY"}}
        target |= {"max_output_tokens": 16, "allow_params": ["temperature"]}
        # llama.cpp serves Anthropic's API too.
        apis = {"smol": "openai", "smol-messages": "anthropic"}
        targets = [{"name": name, "transport": api, **target} for name, api in apis.items()]
        with Holding.serving(
            tmp_path,
            {"system": "Answer briefly.", "targets": targets},
            {name: {"models": list(apis)} for name in ("agent", "librarian", "advisor")},
            {"librarian": {"url": librarian.url, "grant": True}, "advisor": advisor},
            sources={"spdx:3.29": spdx},
            KEY=KEY,
        ) as harness:
            for name in apis:
                check_target(harness, name, url)
            said = harness.envelope("librarian", {"schema_class": "Message", "message_text": "Hi"})
            advice = harness.envelope("advisor", {"schema_class": "Question", "text": "cc by 4"})
    assert said["payload"]["message_text"] and 0 < said["usage"]["output_tokens"] <= 16
    assert [licence["spdx_id"] for licence in advice["payload"]["licences"]] == ["CC-BY-4.0"]
    assert advice["usage"]["failed_calls"] == 0 and advice["usage"]["output_tokens"] > 0
    # So small a model may name another licence, and then its explanation is dropped.
    assert ("explanation" in advice["payload"]) != advice["outcome"].get("degraded", False)
    assert harness.command("verify", KEY=KEY).returncode == 0
    assert KEY not in json.dumps(harness.entries()) + harness.log


def check_target(harness, name, url):
    with harness.grant() as run:
        whole = run.ask(name, QUESTION, temperature=0).choices[0].message.content
        stream = run.ask(name, QUESTION, temperature=0, stream=True)
        pieces = [text for piece in stream if (text := piece.choices[0].delta.content)]
    with harness.grant() as other:
        asked = {"model": name, "input": QUESTION, "temperature": 0}
        assert "Paris" in other.client.responses.create(**asked).output_text
        events = list(other.client.responses.create(**asked, stream=True))
    assert "Paris" in events[-1].response.output_text
    assert other.envelope["usage"]["input_tokens"] == run.envelope["usage"]["input_tokens"]
    assert "Paris" in whole
    assert len(pieces) > 1 and "Paris" in "".join(pieces)

    def ask_server(path, body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.post(url.removesuffix("/v1") + path, json=body, headers=headers).json()

    # The server's own tokenizer, on the prompt that it should have been sent.
    sent = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": QUESTION}]
    prompt = ask_server("/apply-template", {"messages": sent})["prompt"]
    tokens = len(ask_server("/tokenize", {"content": prompt})["tokens"])
    assert [chat["gen_ai.usage.input_tokens"] for chat in run.named("chat")] == [tokens, tokens]
    assert 0 < run.envelope["usage"]["output_tokens"] <= 32
    assert run.envelope["usage"]["cost"] is None
