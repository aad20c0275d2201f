"""Responses, embeddings and providers' own shapes, through the `openai` and `anthropic` SDKs."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.framework_agent import opening_hours
from support.providers import USAGE, Holding, chunk, chunks, completion, provider_double, status

from dd_harness.base.errors import ConfigError, Refused
from dd_harness.checks.privacy import screen_chat
from dd_harness.domain.profile import Policy
from dd_harness.upstream import chat, responses
from dd_harness.upstream.models import Targets
from upstream.test_model_targets import LOCAL, write
from upstream.test_models import CLAUDE_SAYS, HI, KEY, PRICE, RULES, TOOL, claude_events, refusal

AGENT_KEY = "key-of-keyed-0123456789"
MAIL = "ada@example.org"
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}, "strict": False}
CALL = {"id": "t1", "type": "function", "function": {"name": "look", "arguments": '{"q": 1}'}}
RESULT = {"type": "function_call_output", "call_id": "t1", "output": "nine"}
VECTOR = {"object": "embedding", "index": 0, "embedding": [0.5, -1.0]}
VECTORS = {"object": "list", "model": "e", "data": [VECTOR], "usage": {"prompt_tokens": 10}}


@pytest.fixture(scope="module")
def provider():
    with provider_double() as provider:
        yield provider


@pytest.fixture(scope="module")
def harness(provider, tmp_path_factory):
    def target(name, path="v1", **keys):
        usual = {"transport": "openai", "boundary": "local", "url": f"{provider.url}/{path}"}
        usual |= {"model": f"{name}-1", "key": {"env": "KEY"}, "price": PRICE}
        return {"name": name, **usual, **keys}

    targets = [
        target("chat"),
        target("native", "native"),
        target("strict"),
        target("ollama", key={"env": "PLACEHOLDER"}),
        target("small", context_tokens=100),
        target("claude", transport="anthropic", model="claude-opus-5"),
        target("haiku", transport="anthropic", model="claude-haiku-4-5"),
        target("far", boundary="external"),
        target("far-native", "native", boundary="external"),
    ]
    terms = {"agent": {"models": [target["name"] for target in targets]}}
    terms |= {"keyed": {"models": ["chat"]}, "second": {"models": ["native"]}}
    keyed = {"keyed": {"url": provider.url, "key": {"env": "AGENT_KEY"}}}
    models, folder = {"system": RULES, "targets": targets}, tmp_path_factory.mktemp("routes")
    policy = {"privacy": {"external": "redact"}, "roles": {"admin": ["urn:test:researcher"]}}
    with Holding.serving(
        folder,
        models,
        terms,
        keyed,
        AGENT_KEY=AGENT_KEY,
        policy=policy,
        KEY=KEY,
        PLACEHOLDER="ollama",
    ) as held:
        yield held


def response(text="hello", **more):
    part = {"type": "output_text", "text": text, "annotations": []}
    said = {"type": "message", "id": "m1", "role": "assistant", "status": "completed"}
    usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
    about = {"id": "resp_1", "object": "response", "created_at": 1, "model": "served-1"}
    output = [said | {"content": [part]}]
    return about | {"status": "completed", "output": output, "usage": usage, "error": None} | more


def response_events(*texts):
    whole = response("".join(texts))
    (item,), place = whole["output"], {"item_id": "m1", "output_index": 0, "content_index": 0}
    return [
        {"type": "response.created", "response": whole | {"output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | {"content": []}},
        {"type": "response.content_part.added", **place, "part": item["content"][0] | {"text": ""}},
        *({"type": "response.output_text.delta", **place, "delta": t, "novel": 1} for t in texts),
        {"type": "response.output_text.done", **place, "text": "".join(texts)},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]


def streamed(run, model, **options):
    with run.client.responses.stream(model=model, input="hi", **options) as stream:
        return list(stream), stream.get_final_response()


def deltas(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def test_a_response_passes_through_and_is_not_stored(harness, provider):
    provider.script(response(novel={"a": 1}))
    asked = [{"role": "developer", "content": "Be brief."}, HI | {"novel": 2}]
    with harness.grant() as run:
        answer = run.client.responses.create(
            model="native-1",
            input=asked,
            instructions="Help.",
            store=True,
            reasoning={"effort": "low"},
        )
    assert (answer.output_text, answer.novel) == ("hello", {"a": 1})
    assert provider.bodies[0] == {
        "model": "native-1",
        "input": asked[1:],
        "instructions": f"{RULES}\n\nHelp.\n\nBe brief.",
        "max_output_tokens": 4096,
        "store": False,
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content"],
    }
    assert (run.chat["dd.cost.amount"], run.envelope["usage"]["input_tokens"]) == ("0.0000025", 11)


def test_a_streamed_response_loses_the_key_and_nothing_else(harness, provider):
    provider.script(response_events(*f"key {KEY}, sk-t"), response())
    with harness.grant() as run:
        events, final = streamed(run, "native")
        at_once, _ = streamed(run, "native")
    assert deltas(events) == final.output_text == "key [secret removed], sk-t"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert deltas(at_once) == "hello"
    assert run.envelope["usage"]["output_tokens"] == 14


@pytest.mark.parametrize(
    "end",
    [
        [],
        ["[DONE]"],
        [{"type": "error", "message": "no"}],
        [{"type": "response.failed", "response": response(error={"message": "no"})}],
    ],
)
def test_a_response_that_breaks_off_is_an_error(harness, provider, end):
    provider.script([*response_events("a")[:4], *end])
    with harness.grant() as run, pytest.raises(openai.APIError) as raised:
        streamed(run, "native")
    assert raised.value.code == run.chat["error.type"] == "model-error"


@pytest.mark.parametrize("model", ["chat", "claude"])
def test_a_target_without_responses_gives_the_same_whole_and_streamed(harness, provider, model):
    signed = CALL | {"extra_content": {"google": {"thought_signature": "s"}}}
    whole = completion("Looking.", tool_calls=[signed])
    pieces = [chunk("Look"), chunk("ing."), chunk(tool_calls=[signed]), *chunks()]
    if model == "claude":
        whole = CLAUDE_SAYS | {"content": CLAUDE_SAYS["content"][:3]}
        pieces = claude_events(whole)
    provider.script(whole, pieces, whole)
    with harness.grant() as run:
        first = run.client.responses.create(model=model, input="hi", tools=[LOOK])
        events = list(run.client.responses.create(model=model, input="hi", stream=True))
        second = events[-1].response
        run.client.responses.create(model=model, input=[RESULT], previous_response_id=second.id)
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    for answer in (first, second):
        Response.model_validate(answer.to_dict())
        assert (answer.output_text, answer.output[1].call_id) == ("Looking.", "t1")
        assert "q" in json.loads(answer.output[1].arguments)
    assert deltas(events) == "Looking."
    *_, asked, called, result = provider.bodies[2]["messages"]
    assert "hi" in str(asked) and "nine" in str(result)
    if model == "claude":
        assert called["content"] == whole["content"]
    else:
        assert called == {"role": "assistant", "content": "Looking.", "tool_calls": [signed]}
    assert run.envelope["usage"]["output_tokens"] == (15 if model == "claude" else 21)


def test_no_run_reaches_what_another_was_told_or_what_the_provider_keeps(harness, provider):
    provider.script(response())
    with harness.grant() as run:
        run.client.responses.create(model="native", input="mine")
        run.client.responses.create(model="native", input="more", previous_response_id="resp_1")
    assert [item.get("id") or item["content"] for item in provider.bodies[1]["input"]] == [
        "mine",
        "m1",
        "more",
    ]
    assert "previous_response_id" not in provider.bodies[1]

    def holding(part):
        return {"input": [{"role": "user", "content": [part]}]}

    ways = [
        {"previous_response_id": "resp_1"},
        {"input": [{"type": "item_reference", "id": "m1"}]},
        {"input": [{"id": "m1"}]},
        {"conversation": "conv_1"},
        {"prompt": {"id": "p"}},
        {"background": True},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}]},
        {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]},
        holding({"type": "input_file", "file_id": "f"}),
        holding({"type": "input_image", "file_id": "f"}),
        holding({"type": "input_image", "image_url": f"{provider.url}/cat.png"}),
    ]
    provider.script(response())
    with harness.grant() as other:
        for way in ways:
            with pytest.raises(openai.BadRequestError):
                other.client.responses.create(model="native", input="hi", extra_body=way)
        assert provider.bodies == []
        thought = {"type": "reasoning", "id": "rs_1", "summary": []}
        other.client.responses.create(model="native", input=[thought, HI])
    assert provider.bodies[0]["input"] == [HI]


def test_a_later_turn_may_name_a_response_of_its_own_conversation(harness, provider):
    """As Microsoft's Agent Framework does by default, and Vercel's AI SDK with items."""
    provider.script(response())
    by_id = {"input": "more", "previous_response_id": "resp_1"}
    by_item = {"input": [{"type": "item_reference", "id": "m1"}, HI]}
    with harness.grant(context="talk") as first:
        first.client.responses.create(model="native", input="mine")
    for stranger in ({"context": "other"}, {"context": "talk", "agent": "second"}):
        with harness.grant(**stranger) as run, pytest.raises(openai.BadRequestError):
            run.client.responses.create(model="native", **by_id)
    with harness.grant(context="talk") as second:
        for way in (by_id, by_item):
            second.client.responses.create(model="native", **way)
    sent = [[item.get("id") or item["content"] for item in b["input"]] for b in provider.bodies]
    assert sent == [["mine"], ["mine", "m1", "more"], ["m1", "hi"]]


def test_a_long_chain_of_responses_is_kept_once_and_each_can_still_be_named(harness, provider):
    """Seventy copies of its first megabyte would be more than the server holds."""
    provider.script(*(response(id=f"resp_{n}") for n in range(74)))
    with harness.grant(context="short") as run:
        run.client.responses.create(model="native", input="short")
    with harness.grant(context="long") as run:
        run.client.responses.create(model="native", input="word " * 200_000)
    for n in range(1, 71):
        with harness.grant(context="long") as run:
            run.client.responses.create(
                model="native", input=f"turn {n}", previous_response_id=f"resp_{n}"
            )
    for context, name in (("short", "resp_0"), ("long", "resp_2")):
        with harness.grant(context=context) as run:
            run.client.responses.create(model="native", input="more", previous_response_id=name)
    sent = [[i.get("id") or i["content"][:6] for i in b["input"]] for b in provider.bodies[-2:]]
    assert sent == [["short", "m1", "more"], ["word w", "m1", "turn 1", "m1", "more"]]


def test_an_erasure_takes_the_responses_of_its_own_conversation_and_no_others(harness, provider):
    provider.script(response())
    for context in ("stays", "goes"):
        with harness.grant(context=context) as first:
            first.client.responses.create(model="native", input=f"what {context}")
    wanted = {"run": first.envelope["invocation_id"], "reason": "Asked"}
    assert harness.http.post(f"{harness.url}/admin/erase", json=wanted).json()["erased"] == 1
    more = {"model": "native", "input": "more", "previous_response_id": "resp_1"}
    with harness.grant(context="goes") as run, pytest.raises(openai.BadRequestError):
        run.client.responses.create(**more)
    with harness.grant(context="stays") as run:
        run.client.responses.create(**more)
    assert provider.bodies[-1]["input"][0]["content"] == "what stays"


def test_embeddings_are_counted_priced_and_may_be_large(harness, provider):
    many = VECTORS | {"data": [VECTOR | {"embedding": [0.123456789] * 1024}] * 128}
    provider.script(VECTORS, many)
    with harness.grant() as run:
        one = run.client.embeddings.create(model="chat", input="hi", dimensions=2)
        assert len(run.client.embeddings.create(model="chat", input=["a"] * 128).data) == 128
        for model, given in (("claude", "hi"), ("chat", []), ("chat", [{}])):
            with pytest.raises(openai.BadRequestError):
                run.client.embeddings.create(model=model, input=given)
    assert one.data[0].embedding == [0.5, -1.0]
    assert provider.bodies[0].items() >= {"model": "chat-1", "dimensions": 2}.items()
    usage = run.envelope["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (20, 0)
    assert (usage["cost"][0]["amount"], len(run.named("embeddings"))) == ("0.000002", 2)


def test_the_privacy_gate_stands_before_every_route(harness, provider):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    call = {"type": "function_call", "call_id": MAIL, "name": "look"}
    items = [
        {"role": "user", "content": [image], "novel": MAIL},
        call | {"arguments": json.dumps({"to": MAIL})},
        RESULT | {"call_id": MAIL, "output": MAIL},
    ]
    asked = {"input": items, "instructions": MAIL, "tools": [LOOK | {"description": MAIL}]}
    provider.script(response(), completion(), VECTORS)
    with harness.grant() as run:
        for model in ("far-native", "far"):
            run.client.responses.create(model=model, **asked)
        run.client.embeddings.create(model="far", input=f"to {MAIL}")
        with pytest.raises(openai.PermissionDeniedError, match="send text"):
            run.client.embeddings.create(model="far", input=[1, 2])
    assert MAIL not in json.dumps(provider.bodies)
    shown, called, result = provider.bodies[0]["input"]
    assert shown["content"] == [{"type": "input_text", "text": "[binary removed]"}]
    assert called["call_id"] == result["call_id"] == "removed01"
    assert provider.bodies[2]["input"] == ["to [email removed]"]


def test_the_gate_leaves_a_providers_ciphertext_whole():
    sealed = {"type": "reasoning", "encrypted_content": f"gAAA{'x' * 60}-4111111111111111-Zz=="}
    told = {"type": "reasoning", "encrypted_content": MAIL}
    _, items, _ = screen_chat(Policy(card="redact", email="redact"), [], [sealed, told], {}).value
    assert items == [sealed, told | {"encrypted_content": "[email removed]"}]


def test_a_chat_passes_through_both_ways(harness, provider):
    thought = {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 6 * 2**20}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {}}, image]},
        {"role": "assistant", "content": None, "tool_calls": [CALL], **thought},
        {"role": "tool", "tool_call_id": "t1", "content": "nine"},
    ]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
    provider.script([chunk("a", **thought) | {"citations": ["c"]}, *chunks()])
    with harness.grant() as run:
        first, *_ = run.ask("chat", messages, tools=[TOOL], tool_choice=choice, stream=True)
    assert (provider.bodies[0]["messages"][1:], provider.bodies[0]["tool_choice"]) == (
        messages,
        choice,
    )
    assert first.citations == ["c"] and first.choices[0].delta.to_dict().items() >= thought.items()
    assert [item["content"] for item in run.envelope["evidence"] if item.get("tool") == "look"] == [
        {"text": "nine"}
    ]


@pytest.mark.parametrize("numbers", [{}, {"index": 0}, {"index": None}])
@pytest.mark.parametrize("ids", [("a", "b"), ("", ""), ("0", "0")])
def test_parallel_calls_stay_apart_however_they_are_numbered(harness, provider, numbers, ids):
    def piece(**call):
        return chunk(tool_calls=[call | numbers])

    provider.script(
        [
            piece(id=ids[0], function={"name": "weather", "arguments": '{"in": 1}'}),
            piece(id=ids[1], function={"name": "weather", "arguments": '{"in"'}),
            piece(function={"arguments": ": 2}"}),
            *chunks(),
        ]
    )
    with (
        harness.grant() as run,
        run.client.chat.completions.stream(model="chat", messages=[HI]) as got,
    ):
        calls = got.get_final_completion().choices[0].message.tool_calls
    said = [(call.function.name, call.function.arguments) for call in calls]
    assert said == [("weather", '{"in": 1}'), ("weather", '{"in": 2}')]
    assert len({call.id for call in calls}) == 2


def test_a_safety_block_and_a_refusal_are_passed_on_and_marked(harness, provider):
    blocked = {"choices": [{"index": 0, "finish_reason": "content_filter"}], "usage": USAGE}
    declined = response()
    declined["output"][0]["content"] = [{"type": "refusal", "refusal": "No."}]
    provider.script(blocked, completion(None, refusal="No."), declined, blocked, completion())
    with harness.grant() as run:
        assert run.ask("chat").choices[0].finish_reason == "content_filter"
        assert run.ask("chat").choices[0].message.refusal == "No."
        run.client.responses.create(model="native", input="hi")
        stopped = run.client.responses.create(model="chat", input="hi")
        run.ask("chat")
    assert stopped.incomplete_details.reason == "content_filter"
    assert [span.get("dd.model.refused") for span in run.named("chat")] == [True] * 4 + [None]


def test_a_server_that_refuses_stream_options_is_asked_without(harness, provider):
    provider.script(status(422, "extra_forbidden: stream_options"), chunks("a"))
    with harness.grant() as run:
        list(run.ask("strict", stream=True)), list(run.ask("strict", stream=True))
    assert ["stream_options" in body for body in provider.bodies] == [True, False, False]
    assert run.envelope["usage"]["output_tokens"] == 14


def test_a_bad_key_that_draws_a_400_is_the_deployments_fault_and_logged(harness, provider):
    provider.script(status(400, "API key not valid. Please pass a valid API key."))
    with harness.grant() as run:
        assert refusal(run, "chat").code == "model-error"
    assert "HTTP 400; check its key" in harness.log


def test_a_placeholder_key_is_an_ordinary_word(harness, provider):
    provider.script(completion("run ollama serve"))
    with harness.grant() as run:
        assert run.ask("ollama").choices[0].message.content == "run ollama serve"


def test_a_prompt_that_would_be_cut_is_refused_and_one_that_was_is_an_error(harness, provider):
    cut = completion(usage=USAGE | {"prompt_tokens": 4096}) | {"system_fingerprint": "fp_ollama"}
    provider.script(completion(), cut)
    with harness.grant() as run:
        assert "context_tokens" in refusal(run, "small", "word " * 100).message
        run.ask("small")
        assert "cut the prompt" in refusal(run, "ollama", "word " * 5000).message
    assert 0 < provider.bodies[0]["max_tokens"] < 100


def test_a_sidecar_can_be_named_and_has_ollamas_context(tmp_path):
    sidecar = LOCAL | {"url": "http://ollama:11434/v1"}
    (target,) = Targets.load(write(tmp_path, sidecar, allow_hosts=["ollama"]))
    with pytest.raises(Refused, match="takes 4096"):
        target.request({"messages": [{"role": "user", "content": "word " * 5000}]})
    with pytest.raises(ConfigError, match="use HTTPS"):
        Targets.load(write(tmp_path, sidecar | {"boundary": "external"}, allow_hosts=["ollama"]))


class Inner(BaseModel):
    minimum: int = Field(ge=1, le=5, description="How many.")


class Form(BaseModel):
    inner: list[Inner] = Field(min_length=2)
    name: str | None = Field(max_length=9)


def test_a_schema_for_anthropic_is_what_its_sdk_would_send(harness, provider):
    schema = Form.model_json_schema()
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    strict = {
        "type": "function",
        "function": {"name": "fill", "parameters": schema, "strict": True},
    }
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [strict]}}
    provider.script(CLAUDE_SAYS)
    with harness.grant() as run:
        run.ask("claude", response_format=form, tools=[TOOL, strict], tool_choice=only)
    (body,), expected = provider.bodies, anthropic.transform_schema(schema)
    assert body["output_config"]["format"]["schema"] == expected
    assert body["tools"] == [{"name": "fill", "strict": True, "input_schema": expected}]
    assert body["tool_choice"] == {"type": "any"}


@pytest.mark.parametrize(
    ("model", "effort", "thinking", "config"),
    [
        ("claude", "high", {"type": "adaptive"}, {"effort": "high"}),
        ("claude", "none", None, {"effort": "low"}),
        ("haiku", "high", {"type": "enabled", "budget_tokens": 3072}, None),
        ("haiku", "none", None, None),
    ],
)
def test_effort_becomes_what_the_model_takes(harness, provider, model, effort, thinking, config):
    provider.script(CLAUDE_SAYS)
    with harness.grant() as run:
        run.ask(model, reasoning_effort=effort)
    (body,) = provider.bodies
    assert (body.get("thinking"), body.get("output_config")) == (thinking, config)


def test_thinking_comes_back_as_anthropics_sdk_would_send_it(harness, provider):
    events = claude_events(CLAUDE_SAYS)
    signed = {"type": "signature_delta", "signature": "sealed"}
    events.insert(5, {"type": "content_block_delta", "index": 0, "delta": signed})
    provider.script(events)
    client = anthropic.Anthropic(api_key="none", base_url=provider.url)
    with client, client.messages.stream(model="m", max_tokens=9, messages=[HI]) as stream:
        thought = stream.get_final_message().content[0].to_dict()
    with harness.grant() as run:
        with run.client.chat.completions.stream(model="claude", messages=[HI]) as stream:
            said = stream.get_final_completion().choices[0].message
        bare = {"role": "assistant", "content": None, "tool_calls": [CALL]}
        result = {"role": "tool", "tool_call_id": "t1", "content": "nine"}
        list(run.ask("claude", [HI, bare, result], stream=True))
    assert (said.reasoning_content, said.thinking_blocks) == ("hm", [thought])
    assert provider.bodies[-1]["messages"][1]["content"][0] == thought


def test_an_overloaded_stream_is_retried_and_cache_writes_are_priced(harness, provider):
    by_life = {"ephemeral_5m_input_tokens": 600, "ephemeral_1h_input_tokens": 400}
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_creation_input_tokens": 1000}
    cached = CLAUDE_SAYS | {"usage": usage | {"cache_creation": by_life}}
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    provider.script([overloaded], claude_events(cached))
    with harness.grant() as run:
        list(run.ask("claude", stream=True))
    assert run.chat["dd.cost.amount"] == "0.000157"  # (10 + 750 + 800) in, and 5 out


def test_only_this_turns_tool_results_are_reported():
    def turn(text):
        call = {"type": "function_call", "call_id": text, "name": "look", "arguments": "{}"}
        return [HI, call, RESULT | {"call_id": text, "output": text}]

    def reported(items, is_first):
        return list(responses.read({"input": items}, (), chat.Kept()).tool_results(is_first))

    assert reported(turn("old") + turn("new"), False) == [("look", "new")]
    assert reported([*turn("old"), HI], True) == []
    assert reported([*turn("new"), HI], False) == [("look", "new")]


def test_a_key_alone_lists_models_and_spends_nothing(harness, provider):
    provider.script(completion())
    client = harness.openai.with_options(base_url=f"{harness.url}/grant/v1", api_key=AGENT_KEY)
    assert [model.id for model in client.models.list()] == ["chat"]
    for route in (client.responses, client.embeddings):
        with pytest.raises(openai.PermissionDeniedError):
            route.create(model="chat", input="hi")
    assert provider.bodies == []


async def test_a_framework_streams_responses_and_uses_its_tool(harness, provider):
    function = {"name": "opening_hours", "arguments": '{"day": "Monday"}'}
    called = [chunk(tool_calls=[CALL | {"function": function}]), *chunks()]
    provider.script(called, chunks("From ", "nine."))
    with harness.grant() as run:
        client = openai.AsyncOpenAI(base_url=run.client.base_url, api_key=run.client.api_key)
        model = OpenAIResponsesModel("chat", provider=OpenAIProvider(openai_client=client))
        async with client, Agent(model, tools=[opening_hours]).run_stream("When?") as result:
            assert await result.get_output() == "From nine."
    assert provider.bodies[1]["messages"][-1]["content"] == "Monday: 9 to 5"
