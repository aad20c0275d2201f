"""From a wrong answer to a published fix and back: a real server, and three people signed in."""

import json
import signal

import pytest
from support.doubles import serving
from support.issuer import issuer
from support.processes import eventually
from support.releasing import Releasing, atlas, question, records

import dd_sdk


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture(scope="module")
def agent_url():
    with serving(lambda url: dd_sdk.asgi_app(atlas)) as url:
        yield url


def test_a_wrong_answer_becomes_a_case_and_its_fix_goes_live_through_a_second_person(
    tmp_path, provider, agent_url, cli
):
    deployment = Releasing(tmp_path, provider, url=agent_url, count=20, release_min_cases=None)

    def run(who, *arguments, exits=0):
        done = cli(*arguments, DD_TOKEN=deployment.token(who), DD_CONFIG=deployment.config)
        assert done.code == exits, done.out + done.err
        return json.loads(done.out) if "--json" in arguments else done.out + done.err

    def ask():
        headers = {"Authorization": f"Bearer {deployment.token('rita')}"}
        envelope = deployment.envelope("atlas", question("Australia"), headers=headers)
        return envelope["payload"]["capital"], envelope.get("release"), envelope["invocation_id"]

    with deployment:
        assert ask()[:2] == ("Sydney", None)
        first = run("sam", "release", "propose", "--json")["id"]
        assert f"{first} passed" in run("sam", "release", "evaluate", first)
        run("pat", "release", "publish", first)

        # A wrong answer, and a verified correction.
        capital, release, wrong = ask()
        assert (capital, release) == ("Sydney", first)
        said = run("rita", "feedback", "correct", wrong, "--field", "capital=Canberra", "--json")
        shown = run("sam", "feedback", "show", said["id"])
        assert all(word in shown for word in ("Australia", "Sydney", "Canberra"))
        assert "(verified)" in run("sam", "feedback", "verify", said["id"], "--reason", "It is.")

        # A failing evaluation, and a refused publication.
        deployment.pin(records("Melbourne", 19))
        failing = run("sam", "release", "propose", "--json")["id"]
        assert 'found "Melbourne"' in run("sam", "release", "evaluate", failing, exits=1)
        assert "did not pass" in run("pat", "release", "publish", failing, exits=2)

        # The fix, which no signal puts in force, and a passing evaluation.
        deployment.pin(records("Canberra", 20))
        deployment.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded" in deployment.log)
        assert ask()[:2] == ("Sydney", first)
        fix = run("sam", "release", "propose", "--send", "--note", "Canberra", "--json")["id"]
        assert "the source atlas has other data" in run("pat", "release", "diff", fix)
        passing = run("sam", "release", "evaluate", fix, "--json")
        assert passing["report"]["total"]["mended"] == 1

        # The author, who holds the role, is refused as publisher. Then publication.
        assert "own work" in run("sam", "release", "publish", fix, exits=2)
        assert ask()[:2] == ("Sydney", first)
        assert "person proven" in run("pat", "release", "publish", fix)
        assert ask()[:2] == ("Canberra", fix)
        assert "the source atlas has other data" in run("pat", "release", "show", fix)
        proof = "--release", fix, "--evaluation", passing["evaluation"]
        assert "(resolved)" in run("sam", "feedback", "resolve", said["id"], *proof)

        # A rollback.
        assert first in run("pat", "release", "rollback", "--reason", "A drill.")
        assert ask()[:2] == ("Sydney", first)

    listed = [line.split()[:2] for line in run("pat", "release", "list").splitlines()[1:]]
    assert listed == [[fix, "withdrawn"], [failing, "proposed"], [first, "published"]]
    run("sam", "feedback", "export", "--out", tmp_path / "learnt.jsonl")
    case = json.loads((tmp_path / "learnt.jsonl").read_text())
    assert (case["run"], case["expect"]) == (wrong, {"payload": {"capital": "Canberra"}})
    run("sam", "verify")


def test_with_no_server_and_no_sign_in_the_second_person_is_only_asserted(
    tmp_path, provider, agent_url, cli
):
    roles = {"roles": {"steward": ["sam"], "publisher": ["pat"]}}
    unset = dict.fromkeys(provider.settings)
    deployment = Releasing(tmp_path, provider, url=agent_url, profile=roles, **unset)

    def run(who, *arguments):
        done = cli(*arguments, DD_PRINCIPAL_ID=who, DD_CONFIG=deployment.config)
        assert done.code == 0, done.out + done.err
        return done.out

    release = json.loads(run("sam", "release", "propose", "--json"))["id"]
    run("sam", "release", "evaluate", release)
    assert "person asserted" in run("pat", "release", "publish", release)
    deployment.pin(records("Melbourne"))
    answered = run("rita", "call", "atlas", "--text", "Australia", "--json")
    assert release in answered
    assert "Sydney" in answered
