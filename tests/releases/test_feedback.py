"""Ratings and corrections: who gives and sees them, and what makes one a case."""

import asyncio
import json

import pytest
from support.issuer import issuer
from support.releasing import Releasing, atlas, question, records

from dd_harness.releases.cases import load_dataset

VERIFY = {"decision": "verify", "reason": "Looked up."}
CANBERRA = {"expect": {"payload": {"capital": "Canberra"}}}


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture
def deployment(tmp_path, provider):
    return Releasing(tmp_path, provider, oidc_tenant_claim="org", release_tenant="north")


@pytest.fixture
async def people(deployment):
    async with deployment.running(atlas) as running:
        yield running


async def on_a_run(people):
    return f"/runs/{(await people.ask('Australia'))['invocation_id']}/feedback"


async def exported(people, who="sue"):
    reply = (await people.send(who, "/feedback/export", {})).raise_for_status()
    return [json.loads(line) for line in reply.text.splitlines()]


async def test_feedback_takes_a_run_that_one_may_read_and_is_seen_by_its_giver_and_overseers(
    people,
):
    path = await on_a_run(people)
    for stranger in ("rob", "pat", "sue@south", "rita@south"):
        assert (await people.refusal(stranger, path, {"rating": "up"})).startswith("not-found")
    own, stewards = [(await people.do(who, path, CANBERRA))["id"] for who in ("rita", "sue")]
    seen = {"rita": [own], "ada": [own, stewards], "rob": [], "sue@south": []}
    for who, wanted in seen.items():
        for query in ("", f"?run={path.split('/')[2]}"):
            assert [
                one["id"] for one in (await people.do(who, f"/feedback{query}"))["items"]
            ] == wanted
    assert (await people.refusal("rita", f"/feedback/{stewards}")).startswith("not-found")
    assert (await people.refusal("sue@south", f"/feedback/{own}", VERIFY)).startswith("not-found")


async def test_only_a_correction_that_another_has_verified_is_a_case(people):
    path = await on_a_run(people)
    vote = await people.do("rita", path, {"rating": "down", "comment": "Canberra!"})
    assert "never becomes a case" in await people.refusal("sue", f"/feedback/{vote['id']}", VERIFY)
    own = await people.do("sue", path, CANBERRA)
    assert (await people.refusal("sue", f"/feedback/{own['id']}", VERIFY)).startswith("own-work")
    rejected = await people.decide(await people.do("rita", path, CANBERRA), "reject")
    assert "is rejected" in await people.refusal("sam", f"/feedback/{rejected['id']}", VERIFY)
    assert await exported(people) == []
    await people.decide(own, who="sam")
    [case] = await exported(people)
    assert (case["id"], case["run"]) == (own["id"], own["invocation_id"])
    assert (case["input"], case["expect"]) == (question("Australia"), CANBERRA["expect"])
    assert await exported(people, "sue@south") == []
    await people.decide(own, "retire", "sam")
    assert await exported(people) == []


async def test_racing_decisions_give_one(people):
    path = f"/feedback/{(await people.correct())['id']}"
    replies = await asyncio.gather(*(people.send(who, path, VERIFY) for who in ("sam", "sue") * 2))
    assert sorted(reply.status_code for reply in replies) == [200, 409, 409, 409]
    assert len(await exported(people)) == 1


async def test_a_person_gives_a_run_twenty_corrections_and_they_come_back_in_pages(people):
    path = await on_a_run(people)
    replies = await asyncio.gather(
        *(people.send("rita", path, {"expect": {"cited": [str(n)]}}) for n in range(22))
    )
    assert sorted(reply.status_code for reply in replies) == [*[200] * 20, 409, 409]
    for query in ("state=open", f"run={path.split('/')[2]}"):
        first = await people.do("sue", f"/feedback?{query}&limit=15")
        rest = await people.do("sue", f"/feedback?{query}&cursor={first['next']}")
        names = [one["id"] for one in first["items"] + rest["items"]]
        assert (len(names), len(set(names)), rest["next"]) == (20, 20, None)


async def test_bad_feedback_is_refused_with_its_cause(people):
    path = await on_a_run(people)
    for body, cause in (
        ({"comment": "Hm."}, "give a rating"),
        ({"rating": 5}, "'up' or 'down'"),
        ({"expect": {}}, "expect is empty"),
        ({"expect": {"paylod": {}}}, "did you mean 'payload'"),
        ({"expect": {"payload": {"a": "x" * 2**14}}}, "limit of 16384 bytes"),
    ):
        assert cause in await people.refusal("rita", path, body)


async def test_a_fix_is_checked_against_the_evaluation_that_is_named(people, deployment):
    early = await people.evaluate(old := await people.release())
    feedback = await people.correct()
    path = f"/feedback/{feedback['id']}/resolve"

    def fix(release, evaluated):
        return {"release": release, "evaluation": evaluated["evaluation"]}

    assert "is open" in await people.refusal("sue", path, fix(old, early))
    await people.decide(feedback)
    assert "not among" in await people.refusal("sue", path, fix(old, early))
    assert "did not pass" in await people.refusal("sue", path, fix(old, await people.evaluate(old)))
    deployment.pin(records("Canberra"))
    deployment.edit("cases.yaml", blind=True)
    passing = await people.evaluate(new := await people.propose())
    assert passing["report"]["cases"] is None
    assert "not an evaluation of" in await people.refusal("sue", path, fix(old, passing))
    assert "is proposed" in await people.refusal("sue", path, fix(new, passing))
    await people.do("pat", f"/releases/{new}/publish", {})
    await people.do("sue", path, fix(new, passing))
    told = await people.do("rita", f"/feedback/{feedback['id']}")
    assert (told["state"], told["steps"][-1]["release"]) == ("resolved", new)


async def test_another_tenant_s_corrections_cannot_hold_a_release_up(people):
    release = await people.ready()
    await people.decide(await people.correct(who="rita@south"), who="sue@south")
    await people.do("pat", f"/releases/{release}/publish", {})


async def test_an_export_passes_the_privacy_gate_is_recorded_and_is_a_dataset(tmp_path, provider):
    privacy = {"external": {"email": "redact", "iban": "refuse"}, "stored": {"card": "redact"}}
    deployment = Releasing(tmp_path, provider, profile={"privacy": privacy})
    async with deployment.running(atlas) as people:
        for text in ("Australia for rita@example.org", "Australia DE89370400440532013000"):
            said = await people.correct(text, comment="Charge 4111 1111 1111 1111")
            await people.decide(said)
        reply = await people.send("sue", "/feedback/export", {})
    assert said["comment"] == "Charge [card removed]"
    assert reply.headers["DD-Held-Back"] == "1"
    (tmp_path / "learnt.jsonl").write_bytes(reply.content)
    [case] = load_dataset(tmp_path / "learnt.jsonl").cases
    assert case.input["text"] == "Australia for [email removed]"
    [entry] = (one for one in deployment.entries() if one["header"]["kind"] == "feedback-export")
    assert (entry["body"]["cases"], entry["body"]["by"]["name"]) == ([case.id], "sue")


async def test_erasing_a_run_erases_its_feedback_and_the_replays_of_its_case(people, deployment):
    await people.release()
    gone = await people.correct("Australia, asks Quentin", "Sydney", comment="Quentin was there.")
    kept = await people.correct()
    for feedback in (gone, kept):
        await people.decide(feedback)
    deployment.pin(records("Canberra"))
    release = await people.propose()
    assert not (await people.evaluate(release))["passed"]
    await people.do("ada", "/admin/erase", {"run": gone["invocation_id"], "reason": "Asked."})
    assert "Quentin" not in json.dumps(deployment.entries())
    assert [one["id"] for one in (await people.do("sue", "/feedback"))["items"]] == [kept["id"]]
    assert [case["id"] for case in await exported(people)] == [kept["id"]]
    late = await people.refusal("rita", f"/runs/{gone['invocation_id']}/feedback", CANBERRA)
    assert late.startswith("not-found")
    assert (await people.evaluate(release))["passed"]


async def test_feedback_that_races_an_erasure_does_not_outlive_it(people, deployment):
    path = await on_a_run(people)
    erasing = {"run": path.split("/")[2], "reason": "Asked."}

    async def remark(delay):
        await asyncio.sleep(delay / 2000)
        await people.send("rita", path, {"rating": "up", "comment": "Quentin"})

    await asyncio.gather(people.do("ada", "/admin/erase", erasing), *map(remark, range(20)))
    assert "Quentin" not in json.dumps(deployment.entries())
    await people.conductor.close()
    assert deployment.command("verify").returncode == 0
