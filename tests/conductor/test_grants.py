"""Grants, with a served harness and agents that call back over HTTP."""

import asyncio
import json
from contextlib import ExitStack

import httpx
import pytest
from pydantic import BaseModel
from support.accounts import ISC, MIT, QUESTION, REF, ask, citing, evidence, rules
from support.doubles import serving
from support.processes import Deployment

import dd_sdk
from dd_harness import Principal
from dd_harness.testing import PERMISSIVE, ScriptedAgent, make_conductor

SOURCES = {REF: [MIT, ISC], "staff:1": {"records": [MIT], "scope": "staff"}, "other:1": [ISC]}


class Question(BaseModel):
    text: str


class Answer(dd_sdk.Grounded):
    said: str = ""


@dd_sdk.agent("reader", grounding_mode="retrieval")
async def reader(question: Question, run: dd_sdk.Run) -> Answer:
    best, *_ = await run.search(REF, question.text)
    again = await run.read(REF, best.source_id)
    return Answer(said=json.dumps(run._metadata), grounded_on=[again.quoting(best.content["name"])])


@dd_sdk.agent("prober", grounding_mode="retrieval")
async def prober(question: Question, run: dd_sdk.Run) -> Answer | dd_sdk.Answer:
    """Asks its grant for each path in the text, with plain HTTP, and reports what it got."""
    url, token = run._metadata["dd.grant_url"], run._metadata["dd.grant_token"]
    prober_tokens.append(token)
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {token}"}) as http:
        replies = [await http.get(url + path) for path in question.text.split()]
        as_caller = await http.post(url + "/a2a", json=GET_TASK)
    return dd_sdk.abstain(json.dumps([[r.status_code, r.json()] for r in (*replies, as_caller)]))


@dd_sdk.agent("lead", grounding_mode="delegation")
async def lead(question: Question, run: dd_sdk.Run) -> Answer:
    child = await run.delegate("reader", {"schema_class": "Question", "text": question.text})
    return Answer(grounded_on=[run.cite_input(), child.reference])


@dd_sdk.agent("echo", grounding_mode="input_only")
def echo(question: Question, run: dd_sdk.Run) -> Answer:
    return Answer(grounded_on=[run.cite_input(question.text)])


prober_tokens = []
GET_TASK = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    terms = {
        "reader": {"action_class": "advise", "witnessed": True},
        "prober": {"action_class": "advise", "sources": [REF, "staff:1"], "max_reads": 4},
        "lead": "advise",
        "echo": "advise",
    }
    with ExitStack() as stack:
        urls = {
            agent.name: stack.enter_context(serving(lambda _, a=agent: dd_sdk.asgi_app(a)))
            for agent in (reader, prober, lead, echo)
        }
        folder = tmp_path_factory.mktemp("grants")
        yield stack.enter_context(
            Deployment(folder, urls, profile={"agents": terms}, sources=SOURCES)
        )


def probe(harness, *paths):
    envelope = harness.envelope("prober", {**QUESTION, "text": " ".join(paths)})
    return json.loads(envelope["outcome"]["statement"])


def test_what_is_read_through_the_grant_is_witnessed_and_recorded(harness):
    envelope = harness.envelope("reader", {**QUESTION, "text": "isc"})
    assert envelope["evidence"] == [evidence(ISC)]
    assert [(c["status"], c["retrieval"]) for c in envelope["checks"]["sources"]] == [
        ("verified", "witnessed")
    ]
    spans = httpx.get(f"{harness.url}/runs/{envelope['invocation_id']}").json()["spans"]
    witnessed = [span["name"] for span in spans if span["origin"] == "witnessed"]
    assert witnessed == ["search", "retrieval", "retrieval"]


def test_a_grant_that_its_agent_echoes_reaches_neither_caller_nor_disk(harness):
    echoed = json.loads(harness.envelope("reader", QUESTION)["payload"]["said"])
    assert echoed["dd.grant_token"] == "[secret removed]"
    assert "ddg_" not in json.dumps(harness.entries()) + harness.log


def test_a_grant_reads_only_what_profile_and_caller_allow_and_only_so_often(harness):
    found, missing, other, scoped, spent, listing = probe(
        harness,
        f"/record?snapshot_ref={REF}&source_id=MIT",
        f"/record?snapshot_ref={REF}&source_id=GPL",
        "/record?snapshot_ref=other:1&source_id=ISC",
        "/search?snapshot_ref=staff:1&q=MIT",
        f"/record?snapshot_ref={REF}&source_id=MIT",
    )
    assert found == [200, evidence(MIT)]
    assert [reply[0] for reply in (missing, other, scoped, spent)] == [404, 403, 403, 429]
    assert listing[1]["error"]["code"] == -32004


def test_wrong_parameters_are_named(harness):
    replies = probe(harness, "/record?source_id=MIT", f"/search?snapshot_ref={REF}&q=a&limit=51")
    assert [(status, body["detail"][:32]) for status, body in replies[:2]] == [
        (400, "the query parameter snapshot_ref"),
        (400, "limit is from 1 to 50, and q at "),
    ]


def test_a_grant_dies_with_its_run(harness):
    probe(harness)
    url = f"{harness.url}/grant/record?snapshot_ref={REF}&source_id=MIT"
    for headers in ({"Authorization": f"Bearer {prober_tokens[-1]}"}, {}):
        assert httpx.get(url, headers=headers).status_code == 401
    assert len(set(prober_tokens)) == len(prober_tokens)


def test_parent_and_child_name_each_other_and_share_principal_and_trace(harness):
    parent = harness.envelope("lead", {**QUESTION, "text": "isc"})
    (child_id,) = parent["children"]
    child = httpx.get(f"{harness.url}/runs/{child_id}").json()["envelope"]
    assert (parent["outcome"]["status"], child["outcome"]["status"]) == ("succeeded", "succeeded")
    assert child["parent_invocation_id"] == parent["invocation_id"]
    assert (child["acting_for"], child["telemetry"]) == (parent["acting_for"], parent["telemetry"])
    assert parent["payload"]["grounded_on"][1]["content_hash"] == dd_sdk.content_hash(child)


def test_another_harness_can_be_an_agent(harness, tmp_path):
    inner = {name: f"{harness.url}/agents/{name}" for name in ("reader", "echo")}
    with Deployment(tmp_path, inner, sources=SOURCES) as outer:
        assert outer.envelope("echo", QUESTION)["outcome"]["status"] == "succeeded"
        envelope = outer.envelope("reader", {**QUESTION, "text": "isc"})
    assert envelope["evidence"] == [evidence(ISC)]
    assert [(c["status"], c["retrieval"]) for c in envelope["checks"]["sources"]] == [
        ("verified", "claimed")
    ]


async def test_where_witnessing_is_required_an_agent_s_own_spans_count_for_nothing(tmp_path):
    profile = {**PERMISSIVE, "agents": {"agent": {"action_class": "advise", "witnessed": True}}}
    agent = ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, profile=profile, sources=SOURCES) as conductor:
        assert rules(await conductor.invoke(ask())) == {"G2", "G3"}


async def test_a_source_s_scope_holds_even_against_an_agent_s_own_copy(tmp_path):
    reply = citing(MIT)
    reply["result"]["evidence"][0]["snapshot_ref"] = "staff:1"
    profile = {**PERMISSIVE, "agents": {"agent": {"action_class": "advise", "unresolved": "warn"}}}
    agent = ScriptedAgent("agent", reply, grounding_mode="retrieval")
    staff = Principal("urn:staff", "Staff", scopes=frozenset({"staff"}))
    async with make_conductor(tmp_path, agent, profile=profile, sources=SOURCES) as conductor:
        assert (await conductor.invoke(ask())).envelope.problem.slug == "grounding-violation"
        assert (await conductor.invoke(ask(), staff)).state == "completed"


def delegator(name, to, mode="delegation", **options):
    """Delegates to `to`, and reports how the child ended."""

    async def answer(call):
        try:
            child = await call.grant.delegate(to, QUESTION)
        except dd_sdk.GrantError as error:
            said = error.slug
        else:
            said = child["outcome"]["statement"]
        return {"result": {"outcome": {"status": "abstained", "statement": said}}}

    return ScriptedAgent(name, answer, grounding_mode=mode, **options)


def leaf(*before, **options):
    reply = {"result": {"outcome": {"status": "abstained", "statement": "reached"}}}
    return ScriptedAgent("leaf", [*before, reply], grounding_mode="none", **options)


@pytest.mark.parametrize(
    ("first", "profile", "terms", "said"),
    [
        ("middle", {}, {}, "reached"),
        ("top", {}, {}, "depth of 1"),
        ("top", {"max_delegation_depth": 2}, {}, "reached"),
        ("loop", {"max_delegation_depth": 5}, {}, "cycle"),
        ("middle", {}, {"leaf": None}, "does not list"),
        ("middle", {}, {"middle": {"delegates": ["top"]}}, "does not let 'middle' delegate"),
        ("middle", {}, {"middle": {"max_children": 0}}, "grant-spent"),
        ("middle", {"actions_requiring_approval": ["deposit"]}, {}, "cannot be delegated"),
        ("unfit", {}, {}, "forbidden"),
    ],
)
async def test_a_child_passes_the_profile_itself(tmp_path, first, profile, terms, said):
    end = leaf(action_class="deposit")
    agents = [
        end,
        delegator("middle", "leaf"),
        delegator("top", "middle"),
        delegator("loop", "loop"),
    ]
    agents.append(delegator("unfit", "leaf", "input_only"))
    given = {a.name: terms.get(a.name, {}) for a in agents}
    classes = {a.name: {"action_class": a.action_class} for a in agents}
    listed = {name: classes[name] | more for name, more in given.items() if more is not None}
    profile = {**PERMISSIVE, **profile, "agents": listed}
    # One slot is enough, since a waiting parent holds none.
    async with make_conductor(tmp_path, *agents, profile=profile, max_concurrency=1) as conductor:
        assert said in (await conductor.invoke(ask(first))).envelope.outcome.statement
    assert len(end.calls) == (said == "reached")


async def test_a_child_shares_its_parent_s_deadline_and_ends_with_it(tmp_path):
    slow = leaf(60)
    async with make_conductor(tmp_path, slow, delegator("agent", "leaf", timeout_s=1)) as conductor:
        parent = await conductor.invoke(ask())
        child = await conductor.read(parent.envelope.children[0])
        async with asyncio.timeout(30):
            while not slow.cancelled:
                await asyncio.sleep(0.01)
    assert child.envelope.problem.slug in ("agent-timeout", "run-cancelled")
    assert slow.calls[0].deadline <= asyncio.get_running_loop().time()
