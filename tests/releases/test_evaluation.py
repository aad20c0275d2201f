"""Evaluations on a real conductor: what counts as a pass, and what they leave alone."""

import asyncio
import json
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel
from support.accounts import ISC, MIT, QUESTION, SOURCES, citing, say
from support.parts import make_conductor

import dd_sdk
from dd_harness.base.errors import ConfigError, Refused
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.profile import Profile
from dd_harness.ledger import listing
from dd_harness.ledger.store import Query
from dd_harness.releases import evaluations
from dd_harness.releases.cases import Dataset, load_dataset
from dd_harness.releases.report import wilson
from dd_harness.releases.report_formats import junit, page
from dd_harness.releases.runner import Subject, evaluate
from dd_harness.testing import TEST_PRINCIPAL, ScriptedAgent

STEWARD = replace(TEST_PRINCIPAL, roles=frozenset({"steward"}))
SUCCEEDS = {"outcome": "succeeded"}


def case(name, expect=SUCCEEDS, **more):
    return {"id": name, "input": say(name).input, "expect": expect, **more}


def dataset(*cases, **more):
    return Dataset.model_validate({"name": "set", "agent": "agent", "cases": cases, **more})


def subject(conductor, agent=None, **profile):
    changed = Profile.model_validate(conductor.parts.snapshot.profile.document | profile)
    return Subject(
        replace(conductor.parts.snapshot, profile=changed), changed.digest, "files", agent
    )


async def run(conductor, cases, baseline=None, **options):
    return await evaluate(conductor.parts, cases, STEWARD, subject(conductor), baseline, **options)


def verdicts(report):
    return [one.candidate.verdict for one in report.cases]


def failing_on(*texts):
    def reply(call):
        broken = call.message["parts"][0]["text"] in texts
        return AgentFailed("agent-error", "it broke") if broken else "fine"

    return reply


async def test_expectations_are_exact(tmp_path):
    answer = citing(MIT, count=1, free=True, names=["a", "b"], none=None, **{"a.b": "c"})
    expected = [
        ({"payload": {"count": 1.0, "names.1": "b", "/a.b": "c", "none": None}}, "PASSED"),
        ({"outcome": "succeeded", "cited": "MIT"}, "PASSED"),
        ({"payload": {"count": True}}, "FAILED"),
        ({"payload": {"free": 1}}, "FAILED"),
        ({"payload": {"count": "1"}}, "FAILED"),
        ({"payload": {"names": ["b", "a"]}}, "FAILED"),
        ({"payload": {"absent": None}}, "FAILED"),
        ({"cited": ["MIT", ISC["id"]]}, "FAILED"),
        ({"cited": []}, "FAILED"),
        ({"outcome": "abstained"}, "FAILED"),
        ({"problem": "policy-denied"}, "FAILED"),
        ({}, "NOT_MEASURED"),
    ]
    cases = [case(str(n), expect, input=QUESTION) for n, (expect, _) in enumerate(expected)]
    agent = ScriptedAgent("agent", answer, grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent, sources=SOURCES) as conductor:
        report = await run(conductor, dataset(*cases))
    assert verdicts(report) == [verdict for _, verdict in expected]
    assert (report.measured, report.total.candidate.not_measured) == ({"default": 11}, 1)
    assert (
        str(report.cases[6].candidate.misses[0]) == "payload absent: expected null, found nothing"
    )


async def test_measuring_nothing_is_not_a_pass(tmp_path):
    async with make_conductor(tmp_path, ScriptedAgent("agent", "fine")) as conductor:
        report = await run(conductor, dataset(case("a", {})))
    assert (report.state, report.passed, report.total.candidate.rate) == ("finished", False, None)


async def test_an_error_fails_whatever_the_case_expects(tmp_path):
    cases = case("a", {"outcome": "failed"}), case("b", {}), case("c", agent="unknown")
    async with make_conductor(tmp_path, ScriptedAgent("agent", failing_on("a", "b"))) as conductor:
        report = await run(conductor, dataset(*cases))
    assert verdicts(report) == ["ERROR"] * 3
    assert (report.total.candidate.failed, report.passed) == (3, False)


async def test_a_regression_fails_even_where_the_score_is_as_high(tmp_path):
    agents = ScriptedAgent("agent", failing_on("a")), ScriptedAgent("old", failing_on("b"))
    cases = case("a"), case("b"), case("c", scenario="other")
    async with make_conductor(tmp_path, *agents) as conductor:
        old, rates = subject(conductor, "old"), {"min_pass_rates": {"default": 0.5}}
        strict = await run(conductor, dataset(*cases, **rates), old)
        lenient = await run(conductor, dataset(*cases, **rates, max_regressions=1), old)
    row = strict.scenarios["default"]
    assert (row.candidate.passed, row.baseline.passed, row.regressions, row.mended) == (1, 1, 1, 1)
    assert strict.reasons == ["1 of the baseline's passes now fail, and none may"]
    assert (strict.passed, lenient.passed) == (False, True)


@pytest.mark.parametrize(("passed", "of"), [(81, 263), (1, 29), (14, 50)])
def test_the_interval_ends_where_the_score_test_would_reject(passed, of):
    scores = [(passed / of - p) / (p * (1 - p) / of) ** 0.5 for p in wilson(passed, of)]
    assert scores == pytest.approx([1.96, -1.96], abs=0.01)


def test_a_perfect_score_on_few_cases_still_has_a_wide_interval():
    assert (wilson(20, 20), wilson(0, 20)) == ((0.8389, 1), (0, 0.1611))


async def test_cases_run_at_once_within_the_agent_s_limit(tmp_path):
    together, told = asyncio.Barrier(3), []

    async def reply(call):
        await together.wait()
        return "fine"

    agent = ScriptedAgent("agent", reply, max_concurrency=3)
    async with make_conductor(tmp_path, agent) as conductor:
        cases = dataset(*(case(str(n)) for n in range(6)))
        report = await run(conductor, cases, progress=lambda *counts: told.append(counts))
    assert report.passed
    assert told == [(done, 6) for done in range(7)]


async def test_production_s_budgets_circuits_and_lists_are_untouched(tmp_path):
    deny = {"id": "no", "when": "input.message_text.startsWith('no')", "then": "deny"}
    profile = {"profile_id": "p", "version": 1, "rules": [deny | {"reason": "No."}]}
    profile["budgets"] = [
        {"per": per, "window": "month", "calls": 1} for per in ("agent", "tenant")
    ]
    denied = [case(f"no {n}", {"problem": "policy-denied"}) for n in range(12)]
    async with make_conductor(tmp_path, ScriptedAgent("agent", "fine"), profile=profile) as c:
        report = await run(c, dataset(*denied, case("a"), case("b")), concurrency=1)
        assert report.passed
        for viewer in (STEWARD, None):  # the second is the operator, who has the files
            assert (await listing.page(c.parts.store, viewer, listing.Search()))["items"] == []
        assert await c.read(report.cases[0].candidate.invocation_id, STEWARD) is None
        assert (await c.invoke(say("a"), STEWARD)).state == "completed"


@pytest.mark.parametrize(
    ("change", "passed"),
    [
        ({}, True),
        ({"actions_requiring_approval": []}, False),
        ({"agents": {"agent": "advise"}}, False),
    ],
)
async def test_an_action_that_needs_approval_is_never_called(tmp_path, change, passed):
    """Dropping the approval or renaming the class does not free it, and is not hidden either."""
    agent = ScriptedAgent("agent", "deposited", action_class="deposit")
    profile = {"profile_id": "p", "version": 1, "actions_requiring_approval": ["deposit"]}
    async with make_conductor(tmp_path, agent, profile=profile) as conductor:
        cases, candidate = dataset(case("a", {"outcome": "referred"})), subject(conductor, **change)
        report = await evaluate(conductor.parts, cases, STEWARD, candidate, candidate)
        waiting = await conductor.parts.store.count(Query(states=["waiting"]))
    assert (report.passed, agent.calls, waiting) == (passed, [], 0)


class Question(BaseModel):
    text: str


@dd_sdk.agent("agent", grounding_mode="input_only")
async def chatting(question: Question, run: dd_sdk.Run) -> dd_sdk.Grounded | dd_sdk.Answer:
    await run.chat(question.text, "Hello", max_tokens=5)
    return dd_sdk.abstain("Nothing to say.")


async def test_cost_is_summed_or_unknown_and_spends_no_budget(tmp_path):
    reply = {"choices": [{"message": {"content": "hi"}}]}
    reply["usage"] = {"prompt_tokens": 1000, "completion_tokens": 5}
    (tmp_path / "model.py").write_text(f"def answer(request): return {reply!r}")
    free = {"transport": "python", "boundary": "local", "callable": "model.py:answer"}
    price = {"input_per_million": 2, "output_per_million": 10, "currency": "EUR", "version": "1"}
    targets = [free | {"name": "priced", "price": price}, free | {"name": "unpriced"}]
    (models := tmp_path / "models.yaml").write_text(json.dumps({"targets": targets}))
    terms = {"action_class": "advise", "models": ["priced", "unpriced"]}
    profile = {"profile_id": "p", "version": 1, "agents": {"agent": terms}}
    profile["budgets"] = [{"per": "agent", "window": "month", "tokens": 500}]
    cases = [
        case(str(n), {"outcome": "abstained"}, scenario=model, input=QUESTION | {"text": model})
        for n, model in enumerate(["priced", "priced", "unpriced"])
    ]
    async with make_conductor(tmp_path / "runs", chatting, profile=profile, models=models) as c:
        report = await run(c, dataset(*cases), concurrency=1)
    assert report.passed
    assert report.scenarios["priced"].candidate.spend.cost == {"EUR": "0.0041"}
    total = report.total.candidate.spend
    assert (total.model_calls, total.tokens, total.cost) == (3, 3015, None)


@pytest.mark.parametrize("how", ["cancelled", "shut down"])
async def test_an_interrupted_evaluation_says_so_and_keeps_what_it_measured(tmp_path, how):
    reached = asyncio.Event()

    async def stall(call):
        reached.set()
        await asyncio.shield(call.stopped)
        return "late"

    async with make_conductor(tmp_path, ScriptedAgent("agent", "fine", stall)) as conductor:
        work = asyncio.create_task(run(conductor, dataset(case("a"), case("b")), concurrency=1))
        await reached.wait()
        (running,) = [one async for one in evaluations.reports(conductor.parts.store, STEWARD)]
        if how == "cancelled":
            work.cancel()
        await conductor.parts.lifetime.drain(0)
        await asyncio.wait([work])
        report = await evaluations.find(conductor.parts.store, STEWARD, running.id)
    assert (running.state, report.state, report.passed) == ("running", "interrupted", False)
    assert verdicts(report) == ["PASSED"]
    assert report.reasons[0].startswith("interrupted after 1 of 2 cases")


async def test_reports_are_found_by_configuration_and_compared_only_like_with_like(tmp_path):
    async with make_conductor(tmp_path, ScriptedAgent("agent", "fine")) as conductor:
        store, cases, closed = (
            conductor.parts.store,
            dataset(case("a")),
            subject(conductor, agents={}),
        )
        good, other = await run(conductor, cases), await run(conductor, dataset(case("b")))
        bad = await evaluate(conductor.parts, cases, STEWARD, closed)
        found = [one.id async for one in evaluations.reports(store, STEWARD, closed.configuration)]
        assert found == [bad.id]
        assert await evaluations.find(store, STEWARD, good.id) == good
        assert (await evaluations.compare(store, STEWARD, good.id, bad.id)).total.regressions == 1
        assert (await evaluations.compare(store, STEWARD, bad.id, good.id)).passed
        with pytest.raises(Refused, match="different datasets"):
            await evaluations.compare(store, STEWARD, good.id, other.id)


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


async def test_users_text_stays_text_in_the_page_and_the_xml(tmp_path):
    nasty = '</title><script src="x">]]>&amp;\x1b[2J'
    cases = case(nasty, {"payload": {nasty: nasty}}, scenario=nasty), case("b", {}), case("c")
    async with make_conductor(tmp_path, ScriptedAgent("agent", failing_on("c"))) as conductor:
        report = await run(conductor, dataset(*cases, name=nasty), subject(conductor))
    shown, html, xml = nasty.replace("\x1b", "\\x1b"), Tags(page(report)), junit(report)
    assert shown in html.text and "svg" in html.tags
    assert not html.tags & {"script", "link", "img"} and not html.attributes & {"src", "href"}
    root = ElementTree.fromstring(xml)
    assert [root.get(n) for n in ("tests", "failures", "errors", "skipped")] == ["4", "2", "1", "1"]
    assert shown in [test.get("name") for test in root.iter("testcase")]


HEAD = '{"agent": "agent"}\n'
LINE = '{"id": "1", "input": {"n": 4, "on": true, "v": "1.10", "w": "no", "t": "é"}}\n'
BLOCK = "- id: 1\n  input: {n: 4, on: true, v: 1.10, w: no, t: é}\n"


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.yaml", f"agent: agent\ncases:\n{BLOCK}".encode()),
        ("b.YML", f"# mine\nagent: agent\ncases:\n{BLOCK}".replace("\n", " \r\n").encode("cp1252")),
        ("c.jsonl", f"{HEAD}\n{LINE}\n".encode("utf-16")),
        ("e.json", f"[{HEAD},{LINE}]".encode()),
        ("d.json", f'{{"agent": "agent", "cases": [{LINE}]}}'.encode("utf-8-sig")),
    ],
)
def test_a_dataset_reads_and_hashes_alike_however_it_is_saved(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    typed = {"n": 4, "on": True, "v": "1.10", "w": "no", "t": "é"}
    assert load_dataset(tmp_path / name).digest == dataset({"id": "1", "input": typed}).digest
    assert load_dataset(tmp_path / name).digest != dataset({"id": "1", "input": {}}).digest


@pytest.mark.parametrize(
    ("name", "saved", "said"),
    [
        ("a.jsonl", HEAD + LINE + LINE, "a.jsonl:3: two cases have the id '1'"),
        ("a.jsonl", LINE, "a.jsonl:1: the case '1' names no agent"),
        ("a.jsonl", HEAD + '{"id": "x"}', "a.jsonl:2: input is missing"),
        ("a.jsonl", HEAD + LINE[:20], "a.jsonl:2: not JSON"),
        ("a.jsonl", "", "there are 0 cases"),
        ("a.yaml", f"agent: a\ncases:\n{BLOCK}  expects: {{}}", "a.yaml:3: .*mean 'expect'"),
        ("a.yaml", f"{BLOCK}  expect: {{outcome: ok}}", "a.yaml:1: expect.outcome is 'ok'"),
        ("a.yaml", f"{BLOCK}  expect: {{problem: agent-timeout}}", "an error always fails"),
        ("a.yaml", f"agent: a\nmin_pass_rates: {{x: 1}}\ncases:\n{BLOCK}", "no case's scenario"),
        ("a.csv", "id,input", "is not named as a dataset"),
    ],
)
def test_a_mistake_in_a_dataset_is_named_with_its_line(tmp_path, name, saved, said):
    (tmp_path / name).write_text(saved)
    with pytest.raises(ConfigError, match=said):
        load_dataset(tmp_path / name)
