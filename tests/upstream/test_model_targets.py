"""`models.yaml`, Python callables as models, and contract agents that call them."""

import asyncio
import json
import re
from decimal import Decimal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from support.accounts import QUESTION, ask, say
from support.parts import make_conductor
from support.processes import ROOT, free_port

import dd_sdk
from dd_agents import licence_advisor
from dd_agents.advisor import MODEL_VARIABLE
from dd_harness.base.errors import ConfigError
from dd_harness.domain.profile import Terms
from dd_harness.domain.request import Request
from dd_harness.ledger.record import Record
from dd_harness.testing import PERMISSIVE, ScriptedAgent
from dd_harness.upstream.chat import ModelRequest
from dd_harness.upstream.model_replies import ModelReply
from dd_harness.upstream.models import Targets, model_call_of

KEY = "sk-test-4f9Qx7Lm2Zp8Vb1Nc6Rt"
LOCAL = {"name": "a", "transport": "openai", "boundary": "local", "model": "m"}
LOCAL["url"] = "http://127.0.0.1:1/v1"
PRICE = {"input_per_million": "0.1", "output_per_million": "0.2", "currency": "EUR", "version": "a"}
FUNCTIONS = """
import asyncio
from json import dumps as whole

def plain(request):
    return request["messages"][0]["content"]

async def counted(request):
    usage = {"prompt_tokens": 3, "completion_tokens": 4}
    return {"choices": [{"message": {"content": "counted"}}], "usage": usage}

def echo(request):
    return request["messages"][-1]["content"]

def pieces(request):
    yield from ("a", "b")

async def later_pieces(request):
    yield "c"
    yield "d"

def raises(request):
    raise RuntimeError("my own key is hunter2")

def nonsense(request):
    return 42

async def endless(request):
    while True:
        yield "x" * 100

async def slow(request):
    await asyncio.sleep(600)

def fair(request):
    return "Anyone may share and adapt it, with credit."

def contrary(request):
    return "This is really the MIT License, so use MIT."
"""


def write(folder, *targets, **keys):
    (folder / "functions.py").write_text(FUNCTIONS)
    path = folder / "models.yaml"
    path.write_text(yaml.safe_dump({**keys, "targets": list(targets)}, sort_keys=False))
    return path


def function(name, **keys):
    where = {"transport": "python", "boundary": "local", "callable": f"functions.py:{name}"}
    return {"name": "model", **where, **keys}


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (LOCAL | {"boundary": None}, ":4: targets[0].boundary is missing"),
        (LOCAL | {"url": "http://models.example/v1"}, "use HTTPS; HTTP is for loopback only"),
        (
            LOCAL | {"url": "https://models.example/v1"},
            ":6: the host models.example is not allowed",
        ),
        (LOCAL | {"url": f"https://me:{KEY}@models.example"}, "the URL holds credentials"),
        (LOCAL | {"key": KEY}, ":7: a secret is named here, never written out"),
        (LOCAL | {"key": {"env": "NO_SUCH_KEY"}}, "the variable NO_SUCH_KEY is not set"),
        (LOCAL | {"model": None}, "'a' has no model"),
        (LOCAL | {"name": "default"}, "rename it"),
        (LOCAL | {"retries": 3}, "less than or equal to 2"),
        (LOCAL | {"allow_params": ["messages"]}, "the harness sets messages itself"),
        (LOCAL | {"price": PRICE | {"version": None}}, "price.version is missing"),
        (LOCAL | {"price": PRICE | {"currency": "€"}}, "price.currency"),
        (LOCAL | {"price": PRICE | {"input_per_million": "0,1"}}, "valid decimal"),
        (function("plain", url=LOCAL["url"]), "python takes no url"),
        (function("absent"), ":5: functions.py:absent cannot be loaded"),
        (function("asyncio"), "is not callable"),
        (function("plain", callable="plain"), "write file.py:function"),
    ],
)
def test_a_mistake_names_its_line_and_cause_and_no_secret(tmp_path, target, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as raised:
        Targets.load(write(tmp_path, target))
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("host", "allowed"),
    [("a.example", True), ("x.b.example", True), ("x.a.example", False), ("xb.example", False)],
)
def test_a_host_is_allowed_by_name_or_by_wildcard(tmp_path, host, allowed):
    target = LOCAL | {"url": f"https://{host}/v1"}
    path = write(tmp_path, target, allow_hosts=["A.example", "*.b.example"])
    if allowed:
        assert "a" in Targets.load(path)
    else:
        with pytest.raises(ConfigError, match="add it to allow_hosts"):
            Targets.load(path)


def test_the_examples_in_the_manual_load(tmp_path, monkeypatch):
    examples = re.findall(
        r"```yaml\n(# models.yaml.*?)```", (ROOT / "docs/models.md").read_text(), re.S
    )
    assert len(examples) == 2
    for example in examples:
        for variable in re.findall(r"env: (\w+)", example):
            monkeypatch.setenv(variable, KEY)
        (tmp_path / "models.yaml").write_text(example)
        assert list(Targets.load(tmp_path / "models.yaml"))


def test_a_description_holds_no_secret_and_follows_the_constraints(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    target = LOCAL | {"url": f"http://localhost:1/{KEY}?key={KEY}", "key": {"env": "KEY"}}
    (one,), (other,) = (Targets.load(write(tmp_path, target, system=s)).describe() for s in "ab")
    assert (one["name"], one["boundary"], one["host"]) == ("a", "local", "localhost")
    assert KEY not in json.dumps(one) and one != other


async def test_an_unset_model_call_follows_from_the_targets_and_the_card(tmp_path):
    targets = Targets.load(write(tmp_path, LOCAL, LOCAL | {"name": "b", "boundary": "external"}))

    def of(models, card=None, **terms):
        return model_call_of(Terms(action_class="x", models=models, **terms), card, targets)

    modes = [of([]), of(["unknown"]), of(["a"]), of(["a", "b"]), of(["b"], model_call="hybrid")]
    assert modes == ["none", "none", "optional", "external_optional", "hybrid"]
    card = await ScriptedAgent("agent", grounding_mode="none").card()
    assert of(["a"], card, model_call="required") == "none"


def test_an_estimate_is_no_less_than_a_token_for_each_byte(tmp_path):
    (target,) = Targets.load(write(tmp_path, LOCAL | {"price": PRICE}, system="y" * 5000))
    request = target.request({"messages": [{"role": "user", "content": "語" * 5000}]})
    most = target.estimate(request)
    assert 20_000 < most.input_tokens < 22_000 and most.output_tokens == 4096
    assert most.cost.amount == Decimal(most.input_tokens + 2 * 4096) / 10**7


@given(st.lists(st.sampled_from(["s", "k", "-", "sk-", "sk-s", "sk-sk1", "1", " "]), min_size=1))
def test_a_stream_loses_its_secret_and_nothing_else_wherever_it_is_cut(pieces):
    sent = []
    reply = ModelReply(ModelRequest("chat", [], {}), "m", 2**20, sent.append)
    reply.secrets = ("sk-sk1",)
    for piece in pieces:
        reply.piece({"choices": [{"delta": {"content": piece}}]})
    reply.end()
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in sent)
    assert text == "".join(pieces).replace("sk-sk1", "[secret removed]")


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    said: str


def asker(mode="input_only", name="agent"):
    @dd_sdk.agent(name, grounding_mode=mode)
    async def agent(question: Question, run: dd_sdk.Run) -> Answer:
        """Says what the model said, or why it said nothing."""
        try:
            said = await run.chat("model", question.text)
        except dd_sdk.GrantError as error:
            said = str(error)
        cited = [run.cite_input()]
        if mode == "delegation":
            cited.append((await run.delegate("child", QUESTION)).reference)
        return Answer(said=said, grounded_on=cited)

    return agent


def conducting(folder, target, *agents, policy=None, **more):
    terms = {agent.name: {"action_class": "advise", "models": ["model"]} for agent in agents}
    models = write(folder, target, system="Be kind.")
    profile = {**PERMISSIVE, "agents": terms, **(policy or {})}
    return make_conductor(folder / "runs", *agents, profile=profile, models=models, **more)


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (function("plain"), "Be kind."),
        (function("counted"), "counted"),
        (function("pieces"), "ab"),
        (function("later_pieces"), "cd"),
        (function("raises"), "model-error: .* it raised RuntimeError"),
        (function("nonsense"), "model-error: .* not a chat completion"),
        (function("endless", max_reply_bytes=2048), "model-error: .* 2048 bytes .max_reply_bytes."),
        (function("slow", timeout_s=0.05), "model-timeout: .*"),
    ],
)
async def test_a_python_callable_is_a_model(tmp_path, target, said):
    async with conducting(tmp_path, target, asker()) as conductor:
        envelope = (await conductor.invoke(ask())).document
    assert re.fullmatch(said, envelope["payload"]["said"])
    assert envelope["usage"]["output_tokens"] == (4 if said == "counted" else None)


async def test_an_agent_in_the_mode_none_reaches_no_model(tmp_path):
    async with conducting(tmp_path, function("plain"), asker("none")) as conductor:
        envelope = (await conductor.invoke(ask())).document
    assert envelope["payload"]["said"].startswith("forbidden") and "usage" not in envelope


async def test_a_childs_tokens_are_counted_once_in_its_own_envelope(tmp_path):
    agents = asker("delegation"), asker(name="child")
    async with conducting(tmp_path, function("counted", price=PRICE), *agents) as conductor:
        parent = (await conductor.invoke(ask())).document
        child = (await Record.load(conductor.parts.store, *parent["children"])).ending["envelope"]
    assert parent["usage"] == child["usage"]
    assert (child["usage"]["model_calls"], child["usage"]["cost"][0]["amount"]) == (1, "0.0000011")


@pytest.mark.parametrize("model", ["fair", "contrary", "down"])
async def test_a_model_explains_the_licence_and_never_decides_it(tmp_path, monkeypatch, model):
    down = LOCAL | {"name": "model", "url": f"http://127.0.0.1:{free_port()}/v1", "retries": 0}
    records = map(json.loads, (ROOT / "data/spdx.jsonl").read_bytes().splitlines())
    sources = {"spdx:3.29": [record for record in records if record["id"] in ("CC-BY-4.0", "MIT")]}
    request = Request("licence-advisor", {"schema_class": "Question", "text": "cc by 4"})
    target = down if model == "down" else function(model)
    async with conducting(tmp_path, target, licence_advisor, sources=sources) as conductor:
        alone = (await conductor.invoke(request)).document
        monkeypatch.setenv(MODEL_VARIABLE, "model")
        helped = (await conductor.invoke(request)).document
    explanation = helped["payload"].pop("explanation", None)
    assert (helped["payload"], helped["evidence"]) == (alone["payload"], alone["evidence"])
    assert [licence["spdx_id"] for licence in alone["payload"]["licences"]] == ["CC-BY-4.0"]
    if model == "fair":
        assert explanation == "Anyone may share and adapt it, with credit."
        assert helped["outcome"] == alone["outcome"]
    else:
        assert explanation is None
        assert helped["outcome"] == alone["outcome"] | {"degraded": True}


@pytest.mark.parametrize(
    ("boundary", "action", "said", "counts"),
    [
        ("external", "redact", "to [email removed]", {"external": {"email": 1}}),
        ("external", "refuse", "privacy-refused: no external model may be sent these: email", {}),
        ("local", "refuse", "to ada@example.org", {}),
    ],
)
async def test_the_privacy_gate_stands_before_an_external_model(
    tmp_path, boundary, action, said, counts
):
    target = function("echo", boundary=boundary)
    policy = {"privacy": {"external": {"email": action}}}
    request = Request("agent", {**QUESTION, "text": "to ada@example.org"})
    async with conducting(tmp_path, target, asker(), policy=policy) as conductor:
        envelope = (await conductor.invoke(request)).document
    assert (envelope["payload"]["said"], envelope.get("redactions", {})) == (said, counts)


def budget(**limit):
    return {"budgets": [{"per": "principal", "window": "month", **limit}]}


async def said_under(folder, policy, target, calls=1):
    async with conducting(folder, target, asker(), policy=policy) as conductor:
        runs = await asyncio.gather(*(conductor.invoke(ask()) for _ in range(calls)))
    return [run.document["payload"]["said"].partition(":")[0] for run in runs]


def ceiling(folder, target):
    (loaded,) = Targets.load(write(folder, target, system="Be kind."))
    body = {"messages": [{"role": "user", "content": QUESTION["text"]}]}
    return loaded.estimate(loaded.request(body))


@pytest.mark.parametrize("measure", ["tokens", "money"])
async def test_a_budget_is_charged_what_was_used_across_restarts(tmp_path, measure):
    target = function("counted", price=PRICE)
    most = ceiling(tmp_path, target)
    room_after_one_call = {
        "tokens": most.input_tokens + most.output_tokens + 7,
        "money": {"EUR": most.cost.amount + Decimal("0.0000011"), "USD": 0},
    }
    policy = budget(**{measure: room_after_one_call[measure]})
    said = [await said_under(tmp_path, policy, target) for _ in range(3)]
    assert said == [["counted"], ["counted"], ["budget-exceeded"]]


async def test_uncounted_calls_at_once_keep_their_ceilings_and_stay_within_a_budget(tmp_path):
    most = ceiling(tmp_path, function("plain"))
    policy = budget(tokens=3 * (most.input_tokens + most.output_tokens) + 1)
    said = await said_under(tmp_path, policy, function("plain"), calls=8)
    assert sorted(said) == ["Be kind."] * 3 + ["budget-exceeded"] * 5


async def test_a_call_that_is_turned_away_costs_nothing(tmp_path):
    down = LOCAL | {"name": "model", "url": f"http://127.0.0.1:{free_port()}/v1", "retries": 0}
    for _ in range(2):
        assert await said_under(tmp_path, budget(tokens=6000), down) == ["model-unavailable"]


@pytest.mark.parametrize("price", [None, PRICE])
async def test_a_budget_of_money_refuses_a_target_with_no_price_in_it(tmp_path, price):
    target = function("counted", price=price)
    assert await said_under(tmp_path, budget(money={"USD": 9}), target) == ["budget-exceeded"]


async def test_a_child_spends_from_its_parent_agents_budget(tmp_path):
    agents = asker("delegation"), asker(name="child")
    policy = budget(per="agent", agents=["agent"], tokens=6000)
    async with conducting(tmp_path, function("plain"), *agents, policy=policy) as conductor:
        parent = (await conductor.invoke(ask())).document
        child = (await Record.load(conductor.parts.store, *parent["children"])).ending["envelope"]
        alone = (await conductor.invoke(ask("child"))).document
    said = [run["payload"]["said"].partition(":")[0] for run in (parent, child, alone)]
    assert said == ["Be kind.", "budget-exceeded", "Be kind."]


async def test_the_gate_covers_all_that_the_agent_wrote_and_not_the_constraints(tmp_path):
    mail, seen = "ada@example.org", []
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "system", "content": mail}, {"role": "user", "content": [image]}]
    tools = [{"type": "function", "function": {"name": "look", "description": mail}}]

    async def script(call):
        body = {"messages": messages, "tools": tools, "stop": mail, "seed": 4111111111111111}
        seen.append((await call.grant.chat(body))["choices"][0]["message"]["content"])
        return "done"

    target = function("whole", boundary="external", system="Write to desk@example.org.")
    agent, policy = ScriptedAgent("agent", script, grant=True), {"privacy": {"external": "redact"}}
    async with conducting(tmp_path, target, agent, policy=policy) as conductor:
        envelope = (await conductor.invoke(say("hi"))).document
    sent = json.loads(*seen)
    assert [message["content"] for message in sent["messages"]] == [
        "Be kind.\n\nWrite to desk@example.org.\n\n[email removed]",
        [{"type": "text", "text": "[binary removed]"}],
    ]
    assert mail not in seen[0] and sent["seed"] == 4111111111111111
    assert envelope["redactions"] == {"external": {"email": 3, "binary": 1}}
