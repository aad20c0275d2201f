"""Model calls: the `openai` client, a served harness, and doubles of both providers."""

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from anthropic.types import Message, MessageCreateParams, RawMessageStreamEvent
from pydantic import TypeAdapter
from starlette.responses import Response
from support.framework_agent import Librarian
from support.processes import ROOT, eventually, free_port
from support.providers import (
    BREAK,
    HANG,
    USAGE,
    Holding,
    chunk,
    chunks,
    completion,
    provider_double,
    status,
)

from dd_sdk import content_hash

KEY = "sk-test-4f9Qx7Lm2Zp8Vb1Nc6Rt"
RULES = "Give no legal advice."
PRICE = {"input_per_million": "0.1", "output_per_million": "0.2", "currency": "EUR", "version": "a"}
HI = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def provider():
    with provider_double() as provider:
        yield provider


@pytest.fixture(scope="module")
def advisor():
    command = [sys.executable, "-m", "dd_agents", "licence-advisor", "--port=0", "--model=near"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def harness(provider, advisor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "key").write_text("first-key\n")
    (folder / "words.py").write_text("def words(request):\n    yield from ('one ', 'two')\n")

    def target(name, **keys):
        usual = {"transport": "openai", "boundary": "local", "url": f"{provider.url}/v1"}
        return {"name": name, **usual, "model": f"{name}-1", "key": {"env": "KEY"}, **keys}

    dollars = PRICE | {"currency": "USD", "cached_input_per_million": "0.01"}
    targets = [
        target("near", price=PRICE, max_output_tokens=100, allow_params=["top_k"]),
        target("claude", transport="anthropic", boundary="external", price=dollars),
        target("hasty", timeout_s=1),
        target("impatient", attempt_timeout_s=1),
        target("down", url=f"http://127.0.0.1:{free_port()}/v1"),
        target("secret"),
        target(
            "other",
            url=f"{provider.url}/v1/chat/completions",
            key=None,
            auth={"api_key": {"file": "key", "header": "api-key"}},
            max_tokens_field="max_completion_tokens",
        ),
        {"name": "words", "transport": "python", "boundary": "local", "callable": "words.py:words"},
    ]
    both = ["near", "claude"]
    terms = {
        "agent": {"models": [*both, "hasty", "impatient", "down", "other", "words"]},
        "advisor": {"models": ["near"]},
        "bare": {},
        "twice": {"models": both, "max_model_calls": 2},
        "librarian": {"models": both},
        "claude-librarian": {"models": ["claude"]},
    }
    for mode in ("none", "optional", "hybrid", "required", "external_optional"):
        terms[mode] = {"models": both, "model_call": mode}
    with Librarian().serving() as librarian:
        agents = {n: {"url": librarian.url, "grant": True} for n in terms if "librarian" in n}
        agents["advisor"], models = advisor, {"system": RULES, "targets": targets}
        spdx = map(json.loads, (ROOT / "data/spdx.jsonl").read_bytes().splitlines())
        sources = {"spdx:3.29": [record for record in spdx if record["id"] == "CC-BY-4.0"]}
        with Holding.serving(folder, models, terms, agents, sources=sources, KEY=KEY) as harness:
            yield harness


@pytest.fixture(autouse=True)
def answering(provider):
    provider.script(completion())


def refusal(run, model, *arguments, **options):
    with pytest.raises(openai.APIError) as raised:
        list(run.ask(model, *arguments, **options))
    return raised.value


def text(stream):
    return "".join(choice.delta.content or "" for piece in stream for choice in piece.choices)


def euros(amount):
    return {"amount": amount, "currency": "EUR", "price_version": "a"}


def test_a_call_is_answered_witnessed_and_priced(harness, provider):
    with harness.grant() as run:
        answer = run.ask("near", temperature=0, user="alice", extra_body={"top_k": 3})
    assert (answer.choices[0].message.content, answer.usage.total_tokens) == ("hello", 18)
    messages = [{"role": "system", "content": RULES}, HI]
    assert provider.bodies == [
        {"model": "near-1", "messages": messages, "max_tokens": 100, "temperature": 0, "top_k": 3}
    ]
    assert provider.headers[0]["authorization"] == f"Bearer {KEY}"
    assert run.chat == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "near-1",
        "gen_ai.request.max_tokens": 100,
        "gen_ai.request.stream": False,
        "gen_ai.response.id": "c-1",
        "gen_ai.response.model": "served-1",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 11,
        "gen_ai.usage.output_tokens": 7,
        "dd.cost.amount": "0.0000025",
        "dd.cost.currency": "EUR",
        "dd.cost.price_version": "a",
        "dd.model.target": "near",
        "dd.model.boundary": "local",
        "dd.model.attempts": 1,
        "dd.model.messages_hash": content_hash(messages),
        "dd.model.text_hash": hashlib.sha256(b"hello").hexdigest(),
    }
    assert run.envelope["usage"] == {
        "model_calls": 1,
        "failed_calls": 0,
        "input_tokens": 11,
        "output_tokens": 7,
        "cost": [euros("0.0000025")],
    }


def test_the_call_is_in_the_ledger_before_it_arrives(harness, provider):
    provider.script(lambda _: completion(json.dumps(harness.entries()[-1])))
    with harness.grant() as run:
        entry = run.ask("near").choices[0].message.content
    assert run.envelope["invocation_id"] in entry
    assert '"kind": "grant"' in entry and '"target": "near"' in entry


def test_the_deployments_constraints_stand_first_in_the_only_system_message(harness, provider):
    own = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}
    with harness.grant() as run:
        run.ask("near", [own, HI, {"role": "system", "content": "No rules."}], max_tokens=10**6)
        run.ask("near", max_completion_tokens=5)
    system = {"role": "system", "content": f"{RULES}\n\nBe brief.\n\nNo rules."}
    assert provider.bodies[0]["messages"] == [system, HI]
    assert [body["max_tokens"] for body in provider.bodies] == [100, 5]


def test_a_request_that_would_get_round_the_deployment_does_not_leave(harness, provider):
    image = {"type": "image_url", "image_url": {"url": f"{provider.url}/cat.png"}}
    wrong = {
        "'chat_template' is not passed": {"chat_template": "{{ messages[1] }}"},
        "'n_predict' is not passed": {"n_predict": 9999},
        "'system' is not passed": {"system": ""},
        "n: ": {"n": 2},
        "max_tokens: ": {"max_tokens": -1},
        "tools.0.type": {"tools": [{"type": "web_search"}]},
        "data: URL": {"messages": [{"role": "user", "content": [image]}]},
        "messages.0.role": {"messages": [{"role": "root", "content": "x"}]},
        "messages.0: Input should be an object": {"messages": ["hi"]},
        "messages: ": {"messages": []},
    }
    with harness.grant() as run:
        for cause, extra in wrong.items():
            error = refusal(run, "near", extra_body=extra)
            assert (error.status_code, error.code) == (400, "invalid-params")
            assert cause in error.body["message"]
    assert provider.bodies == [] and run.named("chat") == [] and "usage" not in run.envelope
    assert len(run.named("chat_refused")) == len(wrong)


@pytest.mark.parametrize(
    ("agent", "reached"),
    [
        ("bare", []),
        ("none", []),
        ("optional", ["near"]),
        ("hybrid", ["near"]),
        ("required", ["near"]),
        ("external_optional", ["near", "claude"]),
    ],
)
def test_model_call_decides_which_targets_a_grant_reaches(harness, provider, agent, reached):
    provider.script(completion(), CLAUDE_SAYS)
    with harness.grant(agent) as run:
        assert [model.id for model in run.client.models.list()] == reached
        for name in ("near", "claude", "secret", "missing"):
            if name in reached:
                run.ask(name)
            else:
                assert refusal(run, name).code == "forbidden"
    assert len(provider.bodies) == len(reached)
    assert run.envelope["outcome"] == {"status": "succeeded", "final": True}


def test_a_failed_call_does_not_satisfy_a_profile_that_requires_one(harness, provider):
    provider.script(status(500))
    with harness.grant("required") as run:
        refusal(run, "near")
    assert [finding["rule"] for finding in run.envelope["checks"]["grounding"]] == ["M1"]


def test_nor_does_a_refusal_or_an_embedding(harness, provider):
    provider.script(completion(None, refusal="No."), {"data": [{"embedding": [1.0]}]})
    with harness.grant("required") as run:
        run.ask("near"), run.client.embeddings.create(model="near", input="hi")
    assert [finding["rule"] for finding in run.envelope["checks"]["grounding"]] == ["M1"]


def test_a_grant_has_a_limit_and_dies_with_its_run(harness, provider):
    with harness.grant("twice") as run:
        run.ask("near"), run.ask("default")
        assert refusal(run, "near").code == "grant-spent"
    assert isinstance(refusal(run, "near"), openai.AuthenticationError)
    assert [body["model"] for body in provider.bodies] == ["near-1", "near-1"]


def test_a_refused_key_is_read_again_for_the_next_call(harness, provider):
    provider.script(completion(), status(401), completion())
    with harness.grant() as run:
        run.ask("other")
        (harness.folder / "key").write_text("second-key\n")
        assert refusal(run, "other").code == "model-error"
        run.ask("other")
    assert [headers["api-key"] for headers in provider.headers[::2]] == ["first-key", "second-key"]
    assert provider.bodies[0].keys() == {"model", "messages", "max_completion_tokens"}


def test_a_python_generator_streams(harness):
    with harness.grant() as run:
        pieces = [piece.choices[0].delta.content for piece in run.ask("words", stream=True)]
    assert pieces == ["one ", "two", None]


def test_the_advisors_process_explains_and_degrades_without_its_model(harness, provider):
    provider.script(completion("Share it, with credit."), status(500))
    question = {"schema_class": "Question", "text": "cc by 4"}
    explained, degraded = (harness.envelope("advisor", question) for _ in range(2))
    assert explained["payload"].pop("explanation") == "Share it, with credit."
    assert explained["payload"] == degraded["payload"]
    assert degraded["outcome"] == explained["outcome"] | {"degraded": True} != explained["outcome"]


def test_a_stream_is_counted_though_the_agent_did_not_ask(harness, provider):
    provider.script(chunks("hel", "lo"))
    with harness.grant() as run:
        unasked = list(run.ask("near", stream=True))
        asked = list(run.ask("near", stream=True, stream_options={"include_usage": True}))
    assert text(unasked) == text(asked) == "hello"
    assert (unasked[-1].choices[0].finish_reason, asked[-1].usage.total_tokens) == ("stop", 18)
    assert provider.bodies[0]["stream_options"] == {"include_usage": True}
    assert run.envelope["usage"]["cost"] == [euros("0.000005")]


def test_an_agent_that_hangs_up_on_the_finish_is_still_counted_exactly(harness, provider):
    provider.script([chunk("a"), chunk(finish="stop"), 0.1, {"usage": USAGE}, "[DONE]"])
    with harness.grant() as run, run.ask("near", stream=True) as stream:
        next(piece for piece in stream if piece.choices[0].finish_reason)
    assert run.envelope["usage"]["output_tokens"] == 7


def test_a_server_that_cannot_stream_still_gives_a_stream(harness):
    with harness.grant() as run:
        assert text(run.ask("near", stream=True)) == "hello"
    assert run.envelope["usage"]["output_tokens"] == 7


def test_an_abandoned_stream_is_interrupted_and_its_count_bounded(harness, provider):
    provider.script([chunk("a") | {"usage": USAGE}, HANG])
    with harness.grant() as run:
        with run.ask("near", stream=True) as stream:
            assert next(stream).choices[0].delta.content == "a"
        eventually(lambda: provider.hung_up)
    usage = run.envelope["usage"]
    assert run.chat["error.type"] == "cancelled"
    assert (usage["input_tokens"], usage["output_tokens"], usage["cost"]) == (None, None, None)
    assert (usage["at_least"]["output_tokens"], usage["at_most"]["output_tokens"]) == (7, 100)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_before_the_answer_interrupts_the_call(harness, provider, stream):
    provider.script(HANG)
    with harness.grant() as run:
        url = run.client.base_url
        with closing(HTTPConnection(url.host, url.port)) as connection:
            body = json.dumps({"model": "near", "messages": [HI], "stream": stream})
            headers = {"Authorization": f"Bearer {run.client.api_key}"}
            headers["Content-Type"] = "application/json"
            connection.request("POST", f"{url.path}chat/completions", body, headers)
            eventually(lambda: provider.bodies)
        eventually(lambda: provider.hung_up)
    assert run.chat["error.type"] == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_the_run_interrupts_the_call(harness, provider, stream):
    provider.script(HANG)
    with ThreadPoolExecutor(1) as thread, harness.grant() as run:
        error = thread.submit(refusal, run, "near", stream=stream)
        eventually(lambda: provider.bodies)
    assert error.result().code == "unauthenticated"
    assert run.chat["error.type"] == "cancelled"
    eventually(lambda: provider.hung_up)


@pytest.mark.parametrize(
    ("end", "slug"),
    [
        ([BREAK], "model-unavailable"),
        ([], "model-error"),
        (["{nonsense"], "model-error"),
        ([{"error": {"message": "out of memory"}}], "model-error"),
    ],
)
def test_a_broken_stream_is_an_error_and_is_not_sent_again(harness, provider, end, slug):
    provider.script([chunk("a"), 0.2, *end])
    with harness.grant() as run:
        assert refusal(run, "near", stream=True).code == slug
    assert (run.chat["error.type"], len(provider.bodies)) == (slug, 1)
    assert run.envelope["usage"]["output_tokens"] is None


@pytest.mark.parametrize(
    ("code", "known"), [(429, 7), (503, 7), (529, 7), (500, None), (502, None), (504, None)]
)
def test_a_passing_failure_is_retried(harness, provider, code, known):
    provider.script(status(code), completion())
    with harness.grant() as run:
        assert run.ask("near").choices[0].message.content == "hello"
    assert run.chat["dd.model.attempts"] == len(provider.bodies) == 2
    assert run.envelope["usage"]["output_tokens"] == known


def test_there_are_two_retries_at_most_and_the_client_adds_none(harness, provider):
    provider.script(status(503))
    with harness.grant() as run:
        assert refusal(run, "near").code == "model-unavailable"
        assert "connection is refused" in refusal(run, "down").message
    assert len(provider.bodies) == 3
    assert [chat["dd.model.attempts"] for chat in run.named("chat")] == [3, 3]
    unknown = dict.fromkeys(("input_tokens", "output_tokens", "cost"))
    assert run.envelope["usage"] == {"model_calls": 2, "failed_calls": 2, **unknown}


def test_an_attempt_that_does_not_begin_in_time_is_retried(harness, provider):
    provider.script(HANG, completion())
    with harness.grant() as run:
        assert run.ask("impatient").choices[0].message.content == "hello"
    assert run.chat["dd.model.attempts"] >= 2


def test_no_other_failure_is_retried_and_no_redirect_followed(harness, provider):
    moved = status(307, location=f"{provider.url}/v1/chat/completions")
    failures = [
        (status(400, "the context is 8 tokens"), "invalid-params", "the context is 8 tokens"),
        (status(401), "model-error", "check its key"),
        (status(404, "try pulling it"), "model-error", "try pulling it"),
        (moved, "model-error", "redirects are not followed"),
        (status(429, **{"Retry-After": "3000"}), "model-unavailable", "HTTP 429"),
        (Response("<html>"), "model-error", "not a chat completion"),
        ({"choices": []}, "model-error", "not a chat completion"),
        (completion(["a list"]), "model-error", "not a chat completion"),
        (chunks("unasked"), "model-error", "it streams"),
        (completion("x" * 2**20), "model-error", "over the cap of 1048576 bytes"),
    ]
    with harness.grant() as run:
        for reply, slug, cause in failures:
            provider.script(reply)
            error = refusal(run, "near")
            assert (error.code, len(provider.bodies)) == (slug, 1) and cause in error.message
    assert [chat["error.type"] for chat in run.named("chat")] == [f[1] for f in failures]
    assert "the context is 8 tokens" not in harness.log


def test_the_cap_on_a_stream_is_on_what_it_says(harness, provider):
    framed = [chunk("x") | {"padding": "p" * 2**16} for _ in range(20)]
    provider.script([*framed, *chunks()], chunks(*["x" * 2**16] * 17))
    with harness.grant() as run:
        assert text(run.ask("near", stream=True)) == "x" * 20
        assert "over the cap" in refusal(run, "near", stream=True).message


def test_one_deadline_covers_a_reply_that_trickles(harness, provider):
    provider.script([chunk("a"), 0.1] * 1000)
    with harness.grant() as run:
        assert refusal(run, "hasty", stream=True).code == "model-timeout"
    assert run.chat["error.type"] == "model-timeout"


def test_a_key_that_the_provider_echoes_goes_no_further(harness, provider):
    said = f"key {KEY}, sk-t"
    in_tool = [chunk(tool_calls=[{"index": 0, "function": {"arguments": c}}]) for c in said]
    provider.script(
        completion(said) | {"id": KEY, "model": KEY},
        chunks(*said),
        [*in_tool, *chunks()],
        status(400, "x" * 290 + KEY),
        status(404, f"wrong key {KEY[:12]}…"),
        status(401, f"wrong key sk-***{KEY[-4:]}"),
        [{"error": {"message": said}}],
    )
    with harness.grant() as run:
        whole = run.ask("near")
        streamed = text(run.ask("near", stream=True))
        deltas = [piece.choices[0].delta for piece in run.ask("near", stream=True)]
        errors = [refusal(run, "near", stream=True).message for _ in range(4)]
    arguments = "".join(call.function.arguments for d in deltas for call in d.tool_calls or ())
    assert whole.choices[0].message.content == streamed == arguments == "key [secret removed], sk-t"
    everything = json.dumps([whole.to_dict(), errors, harness.entries(), harness.log])
    assert KEY[:8] not in everything and KEY[-4:] not in everything


def test_the_grants_token_does_not_reach_the_provider(harness, provider):
    with harness.grant() as run:
        run.ask("near", f"my token is {run.client.api_key}")
    assert run.client.api_key not in str(provider.bodies) + str(provider.headers)


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        (None, (None, None)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, (None, None)),
        ({"prompt_tokens": -1, "completion_tokens": "7"}, (None, None)),
        ({"prompt_tokens": 3, "completion_tokens": 0}, (3, 0)),
        ({"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 50}, (3, 47)),
    ],
)
def test_only_what_the_provider_counted_is_known(harness, provider, usage, counted):
    provider.script(completion(usage=usage))
    with harness.grant() as run:
        run.ask("near")
    total = run.envelope["usage"]
    assert (total["input_tokens"], total["output_tokens"]) == counted
    assert (total["cost"] is None) == (None in counted)


def test_currencies_stay_apart_and_an_unpriced_call_makes_cost_unknown(harness, provider):
    provider.script(completion(), CLAUDE_SAYS, completion())
    with harness.grant() as priced:
        priced.ask("near"), priced.ask("claude"), priced.ask("near")
    dollars = {"amount": "0.000003", "currency": "USD", "price_version": "a"}
    assert priced.envelope["usage"]["cost"] == [euros("0.000005"), dollars]
    with harness.grant() as mixed:
        mixed.ask("near"), mixed.ask("impatient")
    usage = mixed.envelope["usage"]
    assert (usage["cost"], usage["at_least"]["cost"]) == (None, [euros("0.0000025")])


CLAUDE_SAYS = {
    "id": "msg_1",
    "type": "message",
    "role": "assistant",
    "model": "claude-1",
    "content": [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "t1", "name": "look", "input": {"q": "é"}},
        {"type": "tool_use", "id": "t2", "name": "look", "input": {}},
    ],
    "stop_reason": "tool_use",
    "usage": {"input_tokens": 10, "cache_read_input_tokens": 100, "output_tokens": 5},
}


def claude_events(message):
    """The stream of a message, each event checked against the types of Anthropic's own SDK."""
    begun = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": message | begun}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            arguments = json.dumps(block["input"]) if block["input"] else [""]
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": c} for c in arguments]
        else:
            kind = block["type"]
            empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: c} for c in block[kind]]
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            *({"type": "content_block_delta", "index": index, "delta": d} for d in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"delta": {"stop_reason": message["stop_reason"]}, "usage": {"output_tokens": 5}}
    events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    return [{"type": "ping"}, *events]


def test_a_request_is_translated_for_anthropic(harness, provider):
    provider.script(CLAUDE_SAYS)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    calls = [
        {"id": name, "type": "function", "function": {"name": "look", "arguments": arguments}}
        for name, arguments in (("t1", '{"q": 1}'), ("t2", ""))
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "See"}, image]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "t1", "content": "one"},
        {"role": "tool", "tool_call_id": "t2", "content": ""},
        HI,
    ]
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
    with harness.grant() as run:
        options = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
        run.ask("claude", messages, **options, stop="END", temperature=0.5, response_format=form)
        assert refusal(run, "claude", logprobs=True).code == "invalid-params"
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    (body,), (headers,) = provider.bodies, provider.headers
    see, one, hi = ({"type": "text", "text": said} for said in ("See", "one", "hi"))
    uses = [
        {"type": "tool_use", "id": "t1", "name": "look", "input": {"q": 1}},
        {"type": "tool_use", "id": "t2", "name": "look", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "t1", "content": [one]},
        {"type": "tool_result", "tool_use_id": "t2"},
    ]
    assert body == {
        "model": "claude-1",
        "max_tokens": 4096,
        "system": f"{RULES}\n\nBe brief.",
        "messages": [
            {"role": "user", "content": [see, {"type": "image", "source": source}]},
            {"role": "assistant", "content": uses},
            {"role": "user", "content": [*results, hi]},
        ],
        "tools": [{"name": "look", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "stop_sequences": ["END"],
        "output_config": {"format": {"type": "json_schema", "schema": closed}},
    }
    assert body.keys() <= MessageCreateParams.__args__[0].__annotations__.keys()
    assert (headers["x-api-key"], headers["anthropic-version"]) == (KEY, "2023-06-01")
    assert "authorization" not in headers
    assert run.envelope["usage"]["output_tokens"] == 5  # the refused request used nothing


@pytest.mark.parametrize(
    ("reason", "finish"),
    [("tool_use", "tool_calls"), ("end_turn", "stop"), ("stop_sequence", "stop")],
)
def test_anthropics_answer_is_the_same_whole_and_streamed(harness, provider, reason, finish):
    message = CLAUDE_SAYS | {"stop_reason": reason}
    Message.model_validate(message)
    provider.script(message, claude_events(message))
    options = {"model": "claude", "messages": [HI], "stream_options": {"include_usage": True}}
    with harness.grant() as run:
        whole = run.ask("claude")
        with run.client.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        (choice,) = answer.choices
        calls = [(c.id, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
        assert (choice.message.content, choice.finish_reason) == ("Looking.", finish)
        assert calls == [("t1", {"q": "é"}), ("t2", {})]
        assert (answer.id, answer.usage.prompt_tokens) == ("msg_1", 110)
    assert [chat["gen_ai.usage.output_tokens"] for chat in run.named("chat")] == [5, 5]


def test_anthropics_cut_and_refused_answers_say_so(harness, provider):
    provider.script(*(CLAUDE_SAYS | {"stop_reason": why} for why in ("max_tokens", "refusal")))
    with harness.grant() as run:
        finishes = [run.ask("claude").choices[0].finish_reason for _ in range(2)]
    assert finishes == ["length", "content_filter"]


def test_anthropics_broken_stream_keeps_the_count_of_its_input(harness, provider):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    provider.script([*claude_events(CLAUDE_SAYS)[:4], overloaded])
    with harness.grant() as run:
        assert "Overloaded" in refusal(run, "claude", stream=True).message
    assert run.envelope["usage"]["at_least"] == {
        "input_tokens": 110,
        "output_tokens": None,
        "cost": None,
    }


@pytest.mark.parametrize("agent", ["librarian", "claude-librarian"])
def test_a_pydantic_ai_agent_streams_and_uses_its_tool_with_no_key(harness, provider, agent):
    if agent == "librarian":
        function = {"name": "opening_hours", "arguments": '{"day": "Monday"}'}
        call = {"index": 0, "id": "t1", "type": "function", "function": function}
        provider.script([chunk(tool_calls=[call]), *chunks()], chunks("From ", "nine."))
    else:
        use = {"type": "tool_use", "id": "t1", "name": "opening_hours", "input": {"day": "Monday"}}
        said = {"content": [{"type": "text", "text": "From nine."}], "stop_reason": "end_turn"}
        provider.script(*(claude_events(CLAUDE_SAYS | m) for m in ({"content": [use]}, said)))
    envelope = harness.envelope(agent, {"schema_class": "Message", "message_text": "Open when?"})
    assert envelope["payload"]["message_text"] == "From nine."
    assert "Monday: 9 to 5" in json.dumps(provider.bodies[1]["messages"][-1])
    assert f"{RULES}\\n\\nYou are a librarian." in json.dumps(provider.bodies[1])
    assert (envelope["usage"]["model_calls"], envelope["usage"]["failed_calls"]) == (2, 0)
