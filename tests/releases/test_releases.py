"""What a release freezes, what it takes to publish one, and what is then in force."""

import asyncio
import json
import shutil

import pytest
from support.doubles import serving
from support.issuer import issuer
from support.releasing import Releasing, atlas, cases, question, records, version_of_atlas

import dd_sdk
from dd_harness.base.errors import HarnessError
from dd_harness.ledger import manifests
from dd_harness.testing import ScriptedAgent

PROFILE = {"profile_id": "test", "version": 1, "agents": {"atlas": "advise"}}
WHY = {"reason": "It went wrong."}
SECRET = "sk-proj-" + "Zq7xK2mW9vB4nR8tY1cL5dF3" * 2


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture
def deployment(tmp_path, provider):
    return Releasing(tmp_path, provider)


@pytest.fixture
async def people(deployment):
    async with deployment.running(atlas) as running:
        yield running


def version(number, **more):
    return {"base": "current", "profile": PROFILE | {"version": number} | more}


def publish(release):
    return f"/releases/{release}/publish", {}


def target(**more):
    return {"name": "m", "transport": "python", "boundary": "local", "callable": "m.py:f"} | more


async def test_the_same_configuration_is_the_same_release_however_it_comes(people):
    first = await people.propose()
    again = await people.do("sue", "/releases", {"profile": PROFILE | {"max_turns": 50}})
    assert (again["id"], again["proposed_by"]["name"]) == (first, "sue")
    assert await people.propose(**version(2)) != first


async def test_a_release_outlives_its_files_a_reload_and_a_restart(deployment):
    async with deployment.running(atlas) as people:
        before = await people.ask("Australia")
        release = await people.release()
        for file in (*deployment.folder.glob("*.data"), deployment.folder / "profile.yaml"):
            file.unlink()
        await people.do("ada", "/admin/reload", {})
        assert (await people.ask("Australia"))["release"] == release
    shutil.rmtree(deployment.runs / "cache")
    (deployment.runs / "index.sqlite").unlink()
    async with deployment.running(atlas) as people:
        after = await people.ask("Australia")
    assert "release" not in before
    assert after["release"] == release
    assert (after["payload"], after["policy_digest"]) == (
        before["payload"],
        before["policy_digest"],
    )


async def test_changed_data_of_the_published_release_stops_the_start_and_frees_the_lock(deployment):
    async with deployment.running(atlas) as people:
        release = await people.release()
    [kept] = (deployment.runs / "released").iterdir()
    data = kept.read_bytes()
    kept.write_bytes(data.replace(b"Sydney", b"Darwin"))
    with pytest.raises(HarnessError, match=f"release {release} cannot be loaded: sources: .*pin"):
        async with deployment.running(atlas):
            pass
    kept.write_bytes(data)
    async with deployment.running(atlas) as people:
        assert (await people.ask("Australia"))["payload"]["capital"] == "Sydney"


async def test_prompts_and_model_code_are_frozen(tmp_path, provider):
    deployment = Releasing(tmp_path, provider, models="models.yaml")
    prompt = "Be brief. \n\n  null: ~ # é\u2028\t'\"\n"
    deployment.write("models.yaml", {"targets": [target(system=prompt)]})
    (tmp_path / "m.py").write_text("def f(body): return 'one'")
    async with deployment.running(atlas) as people:
        await people.release()
        (tmp_path / "m.py").write_text("def f(body): return 'two'")
        deployment.write("models.yaml", {"targets": [target(system="Ramble.")]})
        await people.conductor.reload()
        [loaded] = people.conductor.parts.snapshot.models
        said = await people.do("pat", f"/releases/{await people.propose()}/diff")
    assert loaded.entry.system == prompt
    assert said["statements"][1].startswith("the model target m has other code")
    assert said["statements"][0].startswith("the model target m: the system prompt is now Ramble.")
    [code] = (p for p in (deployment.runs / "released").glob("*.py") if "one" in p.read_text())
    assert loaded.entry.callable == f"{code}:f"
    code.write_text("raise SystemExit")
    with pytest.raises(HarnessError, match="is not the file that was released"):
        async with deployment.running(atlas):
            pass


async def test_secrets_stay_where_they_are_and_out_of_the_ledger(tmp_path, provider):
    seen = []

    def recording(url):
        async def app(scope, receive, send):
            seen.append((scope.get("query_string"), dict(scope.get("headers", ()))))
            await dd_sdk.asgi_app(atlas)(scope, receive, send)

        return app

    with serving(recording) as url:
        entry = {"url": f"{url}/?code=in-the-query", "auth": {"bearer": {"file": "key.txt"}}}
        deployment = Releasing(tmp_path, provider, url=entry)
        (tmp_path / "key.txt").write_text("in-the-file")
        async with deployment.running() as people:
            release = await people.propose()
            frozen = json.dumps(await people.do("pat", f"/releases/{release}"))
            pasted = version(
                2, rules=[{"id": "r", "when": "false", "then": "deny", "reason": SECRET}]
            )
            refusal = await people.refusal("sam", "/releases", pasted)
    assert seen[-1][0] == b"code=in-the-query"
    assert seen[-1][1][b"authorization"] == b"Bearer in-the-file"
    assert refusal.startswith("privacy-refused: profile")
    for secret in ("in-the-query", "in-the-file", SECRET):
        assert secret not in frozen + refusal + json.dumps(deployment.entries())


async def test_a_sent_file_tunes_what_is_connected_and_connects_nothing(tmp_path, provider):
    known = {"name": "spare", "url": "http://127.0.0.1:1", "disabled": True}
    deployment = Releasing(tmp_path, provider, models="models.yaml")
    deployment.write("agents.yaml", {"agents": [known]})
    deployment.write("models.yaml", {"targets": [target()]})
    (tmp_path / "m.py").write_text("def f(body): return 'one'")
    (tmp_path / "other.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    elsewhere = "http://127.0.0.1:2"
    async with deployment.running(atlas) as people:
        for change in (
            {"name": "new"},
            {"url": elsewhere},
            {"endpoint": elsewhere},
            {"allow_origins": [elsewhere]},
            {"auth": {"bearer": {"file": str(tmp_path / "m.py")}}},
            {"<<": {"endpoint": elsewhere}},
            {"forward_headers": ["x-user"]},
        ):
            refusal = await people.refusal(
                "sam", "/releases", {"agents": {"agents": [known | change]}}
            )
            assert refusal.startswith("forbidden: agents"), change
        for change in ({"callable": "other.py:f"}, {"boundary": "external"}, {"name": "n"}):
            sent = {"models": {"targets": [target(**change)]}}
            assert (await people.refusal("sam", "/releases", sent)).startswith("forbidden: models")
        pin = {"snapshot_refs": ["x"], "id_field": "id", "path": "m.py", "sha256": "0" * 64}
        refusal = await people.refusal("sam", "/releases", {"sources": {"sources": [pin]}})
        assert "the server does not have the source 'x'" in refusal
        await people.release()
        tuned = await people.propose(
            agents={"agents": [known | {"timeout_s": 5}]},
            models={"targets": [target(retries=None)]},
        )
        said = await people.do("pat", f"/releases/{tuned}/diff")
    assert said["statements"] == ["the agent spare: timeout_s is now 5, not unset"]
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"profile": {"profile_id": "p"}}, "invalid-params: profile: version is missing"),
        (version(2, agent={}), "invalid-params: profile: unknown key 'agent'"),
        ({"agents": {"agents": "atlas"}}, "invalid-params: agents: agents should be a list"),
        ({"agents": {"agent": []}}, "invalid-params: agents: unknown key 'agent'"),
        ({"sources": {"sources": [3]}}, "invalid-params: sources: sources[0] is '3'"),
        ({"models": {"system": "x" * 2**19}}, "too-large: the release has 52"),
        (version(2**60), "invalid-params: the release cannot be hashed"),
    ],
)
async def test_a_mistake_in_a_proposal_is_named_and_nothing_is_kept(people, sent, cause):
    assert (await people.refusal("sam", "/releases", sent)).startswith(cause)
    assert (await people.do("sam", "/releases"))["items"] == []


async def test_a_diff_reads_as_statements(deployment):
    agents = {"atlas": "advise", "depositor": "deposit", "old": "advise"}
    deployment.edit("profile.yaml", agents=agents, actions_requiring_approval=["deposit"])
    changed = version(
        2,
        agents={"atlas": {"action_class": "advise", "witnessed": True}, "depositor": "deposit"},
        roles={"publisher": ["eve"]},
        rules=[{"id": "night", "when": "1 > 2", "then": "deny", "reason": "Closed."}],
        budgets=[{"per": "principal", "window": "day", "calls": 9}],
        privacy={"external": {"email": "redact"}},
    )
    async with deployment.running(atlas) as people:
        first = await people.release()
        second = await people.propose(**changed)
        said = await people.do("pat", f"/releases/{second}/diff")
        back = await people.do("pat", f"/releases/current/diff?against={second}")
        assert (await people.do("pat", f"/releases/{first}/diff"))["statements"] == []
    assert said["statements"] == [
        "the profile is profile:test@v2, not profile:test@v1",
        "atlas: witnessed is now true, not false",
        "depositor no longer needs approval",
        "old is no longer permitted",
        "the action class deposit no longer needs approval",
        "eve now has the role publisher",
        'the rule night is added, as rule 1 of 1: it denies a request when "1 > 2",'
        " with the reason Closed.",
        "a budget of 9 calls per principal and day now applies",
        "the profile: privacy.external.email is now redact, not allow",
    ]
    assert "depositor now needs approval" in {*back["statements"]} - {*back["loosens"]}
    assert any(one.startswith("the rule night is removed") for one in back["loosens"])


async def test_publishing_takes_the_role_a_second_person_and_an_evaluation_of_that_hash(people):
    measured, other = await people.ready(), await people.propose(**version(2))
    assert "has not been evaluated" in await people.refusal("pat", *publish(other))
    assert (await people.refusal("sue", *publish(measured))).startswith("forbidden")
    assert (await people.refusal("sam", *publish(measured))).startswith("own-work")
    assert "release" not in await people.ask("Land0")
    assert (await people.do("pat", *publish(measured)))["second_person"] == "proven"
    assert "already published" in await people.refusal("pia", *publish(measured))


async def test_unmeasured_cases_do_not_count_towards_the_default_minimum(tmp_path, provider):
    deployment = Releasing(tmp_path, provider, count=19, release_min_cases=None)
    unlabelled = {"id": "extra", "input": question("Land0")}
    deployment.edit("cases.yaml", cases=[*cases(19)["cases"], unlabelled])
    async with deployment.running(atlas) as people:
        release = await people.propose()
        evaluated = await people.evaluate(release)
        assert (evaluated["report"]["passed"], evaluated["passed"]) == (True, False)
        assert "has 19 measured cases, and needs 20" in await people.refusal(
            "pat", *publish(release)
        )


async def test_a_later_failure_and_a_later_unfinished_evaluation_outweigh_a_pass(deployment):
    expect = {"outcome": "succeeded"}
    said = {"schema_class": "Message", "message_text": "?"}
    listed = [{"id": name, "input": said, "expect": expect} for name in "ab"]
    deployment.write("cases.yaml", {"agent": "atlas", "cases": listed})
    agent = ScriptedAgent("atlas", "ok", "ok", 0, "ok", "ok", "ok", [600])
    async with deployment.running(agent) as people:
        release = await people.ready()
        assert not (await people.evaluate(release))["passed"]
        assert "latest evaluation did not pass" in await people.refusal("pat", *publish(release))
        assert (await people.evaluate(release))["passed"]
        stuck = asyncio.create_task(people.evaluate(release))
        while len(agent.calls) < 8:
            await asyncio.sleep(0.01)
        busy = await people.refusal("sue", f"/releases/{release}/evaluate", {})
        stuck.cancel()
        await asyncio.wait([stuck])
        assert busy.startswith("overloaded")
        assert "it has not ended" in await people.refusal("pat", *publish(release))
        await people.conductor.parts.lifetime.drain(0)


async def test_a_pass_lapses_when_the_required_cases_change(people, deployment):
    release = await people.ready()
    deployment.edit("cases.yaml", min_pass_rate=0.5)
    assert "required cases have changed" in await people.refusal("pat", *publish(release))


async def test_of_racing_publications_one_wins(people):
    await people.release()
    rivals = [await people.ready(**version(number)) for number in (2, 3, 4)]
    replies = await asyncio.gather(*(people.send("pat", *publish(one)) for one in rivals * 2))
    assert sorted(reply.status_code for reply in replies) == [200, *[409] * 5]
    [winner] = (reply.json()["release"] for reply in replies if reply.is_success)
    assert (await people.ask("Land0"))["release"] == winner
    loser = next(one for one in rivals if one != winner)
    assert "what is published has changed" in await people.refusal("pat", *publish(loser))


async def test_a_publication_that_comes_while_a_diff_is_made_is_what_it_compares_with(
    people, monkeypatch
):
    first, second = [await people.ready(**version(number)) for number in (2, 3)]

    async def overtaken(store):
        monkeypatch.undo()
        await people.do("pat", *publish(first))

    monkeypatch.setattr(manifests, "published", overtaken)
    during = await people.do("sam", f"/releases/{second}/diff")
    assert (await people.ask("Land0"))["release"] == first
    assert during == await people.do("sam", f"/releases/{second}/diff")


async def test_every_run_sees_one_whole_release_while_they_switch(people, deployment):
    old = await people.release()
    deployment.pin(records("Canberra"))
    deployment.edit("profile.yaml", version=2)
    new, seen = await people.ready(), set()

    async def keep_asking():
        release = old
        while release != new:
            answer = await people.ask("Australia")
            release = answer["release"]
            seen.add((release, answer["policy_bundle_ref"][-1], answer["payload"]["capital"]))

    async with asyncio.timeout(60):
        askers = [keep_asking() for _ in range(4)]
        await asyncio.gather(*askers, people.do("pat", *publish(new)), people.conductor.reload())
    assert seen == {(old, "1", "Sydney"), (new, "2", "Canberra")}


async def test_calls_share_a_look_at_the_ledger_but_none_that_began_before_them(people):
    store, follower, reads = (
        people.conductor.parts.store,
        people.conductor.parts.snapshots,
        asyncio.Queue(),
    )
    counter = store.counter

    async def slow_counter(name):
        reads.put_nowait(answer := asyncio.Event())
        await answer.wait()
        return await counter(name)

    store.counter = slow_counter
    early = asyncio.create_task(follower.look())
    first = await reads.get()
    late = asyncio.gather(*(follower.look() for _ in range(5)))
    await asyncio.sleep(0)
    first.set()
    await early
    second = await asyncio.wait_for(reads.get(), 30)
    assert not late.done()
    second.set()
    await asyncio.wait_for(late, 30)
    assert reads.empty()
    del store.counter


async def test_rollbacks_go_back_one_by_one_and_leave_no_release_only_when_told(people):
    first, second, third = [await people.release(**version(number)) for number in (1, 2, 3)]
    assert (await people.do("pat", f"/releases/{third}/rollback", WHY))["release"] == second
    assert "not the published" in await people.refusal("pia", f"/releases/{third}/rollback", WHY)
    assert "evaluate it again" in await people.refusal("pat", *publish(third))
    assert (await people.do("pat", "/releases/current/rollback", WHY))["release"] == first
    assert "withdraw it" in await people.refusal("pat", "/releases/current/rollback", WHY)
    assert (await people.ask("Land0"))["release"] == first
    await people.do("pat", "/releases/current/rollback", WHY | {"withdraw": True})
    assert "release" not in await people.ask("Land0")
    page = await people.do("ada", "/releases?limit=2")
    rest = await people.do("ada", f"/releases?cursor={page['next']}")
    assert [one["id"] for one in page["items"] + rest["items"]] == [third, second, first]


async def test_a_deployment_that_requires_a_release_fails_closed(tmp_path, provider):
    deployment = Releasing(tmp_path, provider, require_release=True)
    async with deployment.running(atlas) as people:
        assert (await people.ask("Land0"))["problem"]["type"] == "/problems/release-required"
        await people.release()
        assert (await people.ask("Land0"))["outcome"]["status"] == "succeeded"
        waiting = await people.ready(**version(2))
    async with deployment.running(version_of_atlas("2.0.0")) as people:
        assert (await people.ask("Land0"))["problem"]["type"] == "/problems/release-mismatch"
        assert "no longer has the card" in await people.refusal("pat", *publish(waiting))
        said = await people.do("pat", f"/releases/{await people.propose()}/diff")
        assert said["statements"][0].startswith("atlas has a new card: its version is 2.0.0, not")
        await people.release()
        assert (await people.ask("Land0"))["outcome"]["status"] == "succeeded"
        assert "no longer has the card" in str(
            await people.do("pat", "/releases/current/rollback", WHY)
        )
        await people.do("pat", "/releases/current/rollback", WHY | {"withdraw": True})
        assert (await people.ask("Land0"))["problem"]["type"] == "/problems/release-required"


async def test_evaluating_a_proposal_lifts_no_safeguard(tmp_path, provider):
    guarded = {
        "agents": {"atlas": "advise", "depositor": "deposit", "abroad": "advise"},
        "actions_requiring_approval": ["deposit"],
        "privacy": {"external": "redact"},
    }
    deployment = Releasing(tmp_path, provider, profile=guarded)
    deployment.pin(records(), tenants=["south"])
    said = {"schema_class": "Message", "message_text": "from rita@example.org"}
    extra = [{"id": name, "agent": name, "input": said} for name in ("depositor", "abroad")]
    deployment.edit("cases.yaml", cases=[*cases()["cases"], *extra])
    depositor = ScriptedAgent("depositor", "done")
    abroad = ScriptedAgent("abroad", "ok", boundary="external")
    async with deployment.running(atlas, depositor, abroad) as people:
        deployment.pin(records())
        release = await people.propose(profile=PROFILE | {"agents": guarded["agents"]})
        evaluated = await people.evaluate(release)
    assert depositor.calls == []
    assert abroad.calls[0].message["parts"][0]["text"] == "from [email removed]"
    assert evaluated["report"]["total"]["candidate"]["passed"] == 0


async def test_releases_are_one_tenant_s_to_see_and_govern_every_tenant(tmp_path, provider):
    deployment = Releasing(tmp_path, provider, oidc_tenant_claim="org", release_tenant="north")
    async with deployment.running(atlas) as people:
        release = await people.ready()
        for request in (("/releases",), ("/releases", {}), publish(release)):
            assert "release_tenant" in await people.refusal("sam@south", *request)
        await people.do("pat", *publish(release))
        assert (await people.ask("Land0", "rita@south"))["release"] == release


async def test_a_workflow_is_frozen_and_can_be_sent(tmp_path, provider):
    def workflow(answer):
        return {
            "name": "tour",
            "description": "Asks the atlas.",
            "accepts": {"Question": {"type": "object", "maxProperties": 9}},
            "emits": {"Tour": {"type": "object"}},
            "steps": [{"id": "look", "agent": "atlas"}],
            "output": {"stop": answer},
        }

    profile = {"agents": {"atlas": "advise", "tour": "advise"}}
    deployment = Releasing(tmp_path, provider, profile=profile, workflows="tour.yaml")
    deployment.write("tour.yaml", workflow("steps.look.payload.capital"))
    async with deployment.running(atlas) as people:
        await people.release()
        deployment.write("tour.yaml", workflow("'unreleased'"))
        await people.conductor.reload()
        assert (await people.ask("Australia", agent="tour"))["payload"]["stop"] == "Sydney"
        for mistake, cause in (
            ({"steps": [{"id": "look", "agent": "atlsa"}]}, "workflows: 'look' names 'atlsa'"),
            ({"steps": 3}, "the workflow 'tour': steps"),
            ({"name": "other"}, "names itself 'other'"),
        ):
            sent = {"workflows": {"tour": workflow("'x'") | mistake}}
            assert cause in await people.refusal("sam", "/releases", sent)
        release = await people.ready(base="current", workflows={"tour": workflow("'sent'")})
        shown = await people.do("sam", f"/releases/{release}")
        assert "own work" in shown["why_not"]
        assert shown["statements"][0].startswith("the workflow tour: output.stop is now 'sent'")
        assert (await people.do("pat", f"/releases/{release}"))["why_not"] is None
        await people.do("pat", *publish(release))
        assert (await people.ask("Australia", agent="tour"))["payload"]["stop"] == "sent"
