"""The claim checks in the life of a call: the profile's modes, what is shown, and replay."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest
from support.accounts import account, ask, citing, rules, say, the_input
from support.parts import make_conductor
from support.stewards import ADA, SAM, Office, person, rule, slug

import dd_agents
from dd_agents.licences.table import SNAPSHOT_REF, records
from dd_harness import Request, build
from dd_harness.audit.replay import Replayer
from dd_harness.checks import verdicts
from dd_harness.domain.events import Chunk, Status
from dd_harness.ledger.record import Record
from dd_harness.testing import PERMISSIVE, ScriptedAgent
from dd_harness.transport.a2a.tasks import reply_of

REF = "licences:1"
POLICY = {"id": "pol-7", "text": "Research data must be kept for ten years after a project ends."}
TRUE, FALSE = "Under pol-7, data must be kept for 10 years.", "Data may be destroyed in 6 months."
LIE = f"{TRUE} {FALSE}"
EMAIL = "ada@uni-x.org"


@asynccontextmanager
async def site_of(runs, *agents, claims="mark", terms=(), pin=(), model=None, **profile):
    own = {"agent": {"action_class": "advise", "claims": claims, **dict(terms)}}
    own |= {agent.name: "advise" for agent in agents[1:]}
    async with make_conductor(
        runs,
        *agents,
        profile={**PERMISSIVE, "agents": own, **profile},
        sources={REF: {"records": [POLICY], "id_pattern": r"pol-\d+", **dict(pin)}},
        **({"claims_model": model} if model else {}),
    ) as conductor:
        yield Office(conductor)


def plain(*replies, name="agent"):
    return ScriptedAgent(name, *replies)


def contract(statement=None, **payload):
    said = citing(POLICY, **payload)
    said["result"]["outcome"] |= {"statement": statement} if statement else {}
    return ScriptedAgent("agent", said, grounding_mode="retrieval")


def marks(claims):
    return [(claim["text"], claim["verdict"]) for claim in claims]


def assert_in_place(document, claims):
    for claim in claims:
        value = document
        for step in claim["place"].split("/")[1:]:
            value = value[int(step) if isinstance(value, list) else step]
        assert value[claim["start"] : claim["end"]] == claim["text"] != ""


async def replayed(site, run, runs):
    store = site.conductor.parts.store
    return await Replayer(store, (), runs).replay(await Record.load(store, run.id))


@pytest.fixture
def model(monkeypatch):
    class Model:
        name, digest, asked = "doubting", "sha256:0", 0
        says = staticmethod(lambda sentence: 1e-6 if "never" in sentence else 0.99)

        async def score(self, pairs):
            self.asked += 1
            while self.says is None:
                await asyncio.sleep(60)
            scores = {key: self.says(pair.sentence) for key, pair in pairs.items()}
            return {key: score for key, score in scores.items() if score}

    made = Model()
    monkeypatch.setattr(build, "Entailment", lambda name: made)
    yield made
    build._claims_model.cache_clear()


async def test_mark_releases_a_false_sentence_beside_its_passage(tmp_path):
    async with site_of(tmp_path, plain(LIE)) as site:
        run = await site.call()
        assert (await replayed(site, run, tmp_path)).result == "same"
    checks = run.document["checks"]
    assert marks(checks["claims"]) == [(TRUE, "unchecked"), (FALSE, "unsupported")]
    assert_in_place(run.document, checks["claims"])
    claim = run.envelope.checks.claims[1]
    assert (claim.by, claim.source_id, claim.retrieval) == ("exact", "pol-7", "named")
    assert "ten years" in claim.passage
    counts = {"supported": 0, "unsupported": 1, "unclear": 0, "unchecked": 1}
    assert checks["claims_check"]["counts"] == counts
    assert reply_of(run, direct=True)["task"]["metadata"]["dd.claims"] == counts


async def test_a_statement_and_the_prose_of_a_payload_are_checked(tmp_path):
    agent = contract(FALSE, notes=[{"advice": "Keep the data for 3 years."}], code="X9")
    async with site_of(tmp_path, agent) as site:
        run = await site.call(ask())
    claims = run.document["checks"]["claims"]
    assert [(c["place"], c["verdict"], c["retrieval"]) for c in claims] == [
        ("/outcome/statement", "unsupported", "claimed"),
        ("/payload/notes/0/advice", "unsupported", "claimed"),
    ]
    assert_in_place(run.document, claims)


@pytest.mark.parametrize("mode", ["mark", "refer", "withhold"])
async def test_a_run_with_no_evidence_says_so(tmp_path, mode):
    async with site_of(tmp_path, plain(FALSE), claims=mode) as site:
        checks = (await site.call()).document["checks"]
    assert checks["claims"] == []
    assert checks["claims_check"] == {"mode": mode, "status": "no-evidence"}


async def test_off_checks_nothing(tmp_path):
    async with site_of(tmp_path, plain(LIE), claims="off") as site:
        assert (await site.call()).document["checks"].keys() == {"grounding", "sources"}


@pytest.mark.parametrize(("mode", "early"), [("mark", True), ("refer", False), ("withhold", False)])
async def test_only_mark_lets_a_stream_pass(tmp_path, mode, early):
    chunk = Chunk({"artifactId": "a", "parts": [{"text": LIE}]})
    agent, seen = plain([chunk, Status("completed")]), []
    async with site_of(tmp_path, agent, claims=mode, terms={"identifiers": "observe"}) as site:
        await site.call(say("hello", early=True), watch=seen.append)
    assert (chunk in seen) == early


async def test_a_withheld_answer_s_sentences_are_for_overseers(tmp_path):
    async with site_of(tmp_path, plain(LIE, TRUE), claims="withhold") as site:
        run, honest = await site.call(), await site.call()
        overseen = await site.conductor.read(run.id, SAM)
        assert (await replayed(site, run, tmp_path)).result == "same"
    assert (slug(run), rules(run), slug(honest)) == ("grounding-violation", {"C1"}, None)
    assert not any(word in str(run.document) for word in ("destroyed", "ten years", "pol-7"))
    assert (run.withheld, run.output) == (None, None)
    assert marks(overseen.withheld["claims"])[1] == (FALSE, "unsupported")


async def test_what_is_said_on_the_way_is_checked_too(tmp_path):
    note = Status("working", {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": FALSE}]})
    async with site_of(tmp_path, plain([note, TRUE]), claims="withhold") as site:
        [finding] = (await site.call()).envelope.checks.grounding
    assert (finding.rule, finding.place) == ("C1", "/messages")


async def test_a_thought_claims_nothing_and_is_redacted_across_its_pieces(tmp_path):
    pieces = f"{FALSE} I could ask ada@un", "i-x.org about it."
    thought = [{"text": text, "metadata": {"adk_thought": True}} for text in pieces]
    said = Chunk({"artifactId": "a", "parts": [*thought, {"text": TRUE}]})
    agent = plain([said, Status("completed")])
    async with site_of(tmp_path, agent, claims="withhold", privacy={"stored": "redact"}) as site:
        envelope = (await site.call()).document
    assert marks(envelope["checks"]["claims"]) == [(TRUE, "unchecked")]
    kept = "".join(part["text"] for part in envelope["payload"]["parts"])
    assert kept == f"{FALSE} I could ask [email removed] about it."


async def test_a_steward_sees_the_verdicts_that_are_then_released(tmp_path, model):
    async with site_of(tmp_path, plain(LIE), claims="refer", model="doubting") as site:
        run = await site.call()
        review, own = await site.review(run), await site.review(run, ADA)
        released = await site.decide(run)
        assert (await replayed(site, run, tmp_path)).result == "same"
    assert (run.envelope.outcome.status, review["grounds"]) == ("referred", ["claims"])
    assert "destroyed" not in f"{run.document}{own}"
    assert marks(review["held"]["claims"]) == [(TRUE, "supported"), (FALSE, "unsupported")]
    assert released.document["checks"]["claims"] == review["held"]["claims"]
    assert model.asked == 1


async def test_a_replay_takes_the_recorded_scores(tmp_path, model):
    agent = plain("Under pol-7, data must never be kept.")
    async with site_of(tmp_path, agent, claims="withhold", model="doubting") as site:
        run = await site.call()
        again = await replayed(site, run, tmp_path)
    assert rules(run) == {"C1"}
    assert run.envelope.checks.claims_check["model"] == {"name": "doubting", "digest": "sha256:0"}
    assert (again.result, again.replayed.claims["unsupported"], model.asked) == ("same", 1, 1)


@pytest.mark.parametrize(
    ("mode", "status"), [("mark", "succeeded"), ("refer", "referred"), ("withhold", "failed")]
)
@pytest.mark.parametrize("why", ["no time", "too large"])
async def test_what_could_not_be_checked_fails_closed(tmp_path, model, mode, status, why):
    model.says = lambda sentence: None
    said = TRUE if why == "no time" else TRUE + " " * verdicts.MAX_PROSE + TRUE
    async with site_of(tmp_path, plain(said), claims=mode, model="doubting") as site:
        run = await site.call()
        assert (await replayed(site, run, tmp_path)).result == "same"
    assert run.envelope.outcome.status == status
    assert rules(run) == ({"C2"} if mode == "withhold" else set())


async def test_a_run_that_is_stopped_does_not_wait_for_the_model(tmp_path, model):
    model.says = None
    async with site_of(tmp_path, plain(TRUE), model="doubting") as site:
        calling = asyncio.create_task(site.call())
        while not model.asked:
            await asyncio.sleep(0.005)
        await site.conductor.close(grace_s=0)
        assert slug(await calling) == "run-interrupted"


@pytest.mark.parametrize(
    ("answer", "problem"), [(LIE, "policy-denied"), (FALSE, "policy-denied"), (TRUE, None)]
)
async def test_a_rule_reads_the_verdicts(tmp_path, answer, problem):
    when = "claims_check.status != 'checked' || claims.exists(c, c.verdict == 'unsupported')"
    async with site_of(tmp_path, plain(answer), rules=[rule("deny", when, on="result")]) as site:
        run = await site.call()
    assert slug(run) == problem
    assert "could not be evaluated" not in str(run.document)


@pytest.mark.parametrize("scopes", [(), ("policies",)])
async def test_a_passage_needs_the_scope_of_its_source(tmp_path, scopes):
    async with site_of(tmp_path, plain(LIE), pin={"scope": "policies"}) as site:
        run = await site.call(who=person("ada", scopes=frozenset(scopes)))
    assert ("ten years" in str(run.document)) == bool(scopes)


@pytest.mark.parametrize("mode", ["mark", "refer", "withhold"])
async def test_sentences_and_passages_pass_the_privacy_gate(tmp_path, model, mode):
    said = f"Write to {EMAIL} about the account. The desk is on +44 20 7946 0958. {FALSE}"
    agent = ScriptedAgent(
        "agent",
        lambda call: account([the_input(call)], advice=said, **{EMAIL: FALSE}),
        grounding_mode="input_only",
    )
    asked = {"schema_class": "Question", "account": EMAIL, "password": "Tr0ub4dor-and-3xyz"}
    privacy = {"stored": "redact"}
    async with site_of(tmp_path, agent, claims=mode, model="doubting", privacy=privacy) as site:
        run = await site.call(Request("agent", asked))
        if mode == "refer":
            run = await site.decide(run)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger/**/*") if path.is_file())
    assert b"password" in stored
    assert not [secret for secret in (b"uni-x", b"Tr0ub", b'"scores"') if secret in stored]
    assert not re.search(rb"(?<![0-9a-f.-])7946(?![0-9a-f])", stored)  # a hash may hold them
    if mode != "withhold":
        claims = run.document["checks"]["claims"]
        assert_in_place(run.document, claims)
        assert [claim["text"] for claim in claims][-3:] == [
            "The desk is on [phone removed].",
            FALSE,
            FALSE,
        ]
        assert all("[email removed]" in claim["passage"] for claim in claims)


async def test_a_child_s_false_sentence_does_not_support_its_parent(tmp_path):
    async def repeat(call):
        await call.grant.delegate("child", say("hello").input)
        return account([the_input(call)], advice=FALSE)

    parent = ScriptedAgent("agent", repeat, grounding_mode="delegation")
    async with site_of(tmp_path, parent, plain(LIE, name="child")) as site:
        run = await site.call(ask())
    assert len(run.document["children"]) == 1
    assert marks(run.document["checks"]["claims"]) == [(FALSE, "unsupported")]


async def test_a_guard_gets_the_harness_s_copy_and_is_not_checked_itself(tmp_path):
    said = citing(POLICY)
    del said["result"]["evidence"][0]["content"]
    agent, guard = ScriptedAgent("agent", said, grounding_mode="retrieval"), plain("pass", name="g")
    terms = {"guards": [{"agent": "g", "on": "output"}]}
    async with site_of(tmp_path, agent, guard, terms=terms) as site:
        [judgement] = (await site.call(ask())).document["checks"]["guards"]
        judging = await site.conductor.read(judgement["invocation_id"], SAM)
    question = guard.calls[0].message["parts"][0]["text"]
    assert POLICY["text"] in question
    assert '"retrieval":"claimed"' in question
    assert "claims" not in judging.document["checks"]


async def test_the_hasty_advisor_is_caught_and_the_honest_one_is_not(tmp_path):
    agents = dd_agents.hasty_advisor, dd_agents.licence_advisor
    asked = {"schema_class": "Question", "text": "Our data is under cc by 4"}
    sources = {SNAPSHOT_REF: [records()["CC-BY-4.0"]]}
    async with make_conductor(tmp_path, *agents, sources=sources) as conductor:
        hasty, honest = [(await conductor.invoke(Request(a.name, asked))).envelope for a in agents]
    assert hasty.checks.sources[0].status == "verified"
    caught = [(c.text, c.retrieval) for c in hasty.checks.claims if c.verdict == "unsupported"]
    assert caught == [("It lapses after 25 years.", "witnessed")]
    assert [(c.place, c.verdict) for c in honest.checks.claims] == [
        ("/outcome/statement", "unchecked")
    ]
