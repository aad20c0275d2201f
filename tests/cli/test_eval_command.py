"""`dd-harness eval` and its routes, with real processes, and `make eval`."""

import asyncio
import json
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from pydantic import BaseModel
from support.doubles import serving
from support.issuer import issuer
from support.processes import COMMAND, ROOT, Deployment, environment, eventually

import dd_sdk
from dd_agents.licences.matching import mentions
from dd_harness.releases.cases import load_dataset

SECRET = "Held-back question"
stalled = threading.Event()


class Question(BaseModel):
    text: str


@dd_sdk.agent("agent", grounding_mode="none")
async def abstaining(question: Question, run: dd_sdk.Run) -> dd_sdk.Grounded | dd_sdk.Answer:
    if question.text == "stall":
        stalled.set()
        await asyncio.sleep(600)
    return dd_sdk.abstain("No idea.")


def cases(*texts, outcome="abstained", **more):
    listed = [
        {"id": text, "input": {"schema_class": "Question", "text": text}}
        | {"expect": {"outcome": outcome}}
        for text in texts
    ]
    return {"agent": "agent", "cases": listed, **more}


@pytest.fixture(scope="module")
def agent():
    with serving(lambda url: dd_sdk.asgi_app(abstaining)) as url:
        yield url


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture(scope="module")
def served(tmp_path_factory, agent, provider):
    folder = tmp_path_factory.mktemp("served")
    with Deployment(
        folder, {"agent": agent}, evals_dir=".", shutdown_grace_s=1, **provider.settings
    ) as deployment:
        yield deployment


def ask(served, provider, role, path, body=None):
    headers = provider.headers(role, roles=role.split("+"))
    method = "GET" if body is None else "POST"
    return httpx.request(method, served.url + path, json=body, headers=headers, timeout=60)


def test_a_change_to_the_files_that_breaks_a_case_exits_1(tmp_path, agent, cli):
    here = Deployment(tmp_path, {"agent": agent})
    here.write("set.yaml", cases("a", "b"))
    good = cli("eval", "run", tmp_path / "set.yaml", "--json", DD_CONFIG=here.config)
    here.write("profile.yaml", {"profile_id": "test", "version": 2})
    outputs = "--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html"
    bad = cli("eval", "run", tmp_path / "set.yaml", *outputs, DD_CONFIG=here.config)
    assert (good.code, bad.code) == (0, 1)
    assert "outcome: expected abstained, found failed (agent-not-permitted)" in bad.out
    assert 'failures="3"' in (tmp_path / "r.xml").read_text()
    assert "0/2" in (tmp_path / "r.html").read_text()
    first, second = json.loads(good.out), re.search(r"evaluation +([\w-]+)", bad.out)[1]
    assert first["candidate"]["configuration"][:12] not in bad.out
    compared = cli("eval", "compare", first["id"], second, DD_CONFIG=here.config)
    assert compared.code == 1 and "2 regressed, 0 mended" in compared.out
    assert cli("verify", DD_CONFIG=here.config).code == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_evaluation_that_is_cut_off_says_so(tmp_path, agent, how, cli):
    here = Deployment(tmp_path, {"agent": agent})
    here.write("set.yaml", cases("stall"))
    stalled.clear()
    run = [*COMMAND, "eval", "run", tmp_path / "set.yaml"]
    with subprocess.Popen(run, env=environment(DD_CONFIG=here.config), stderr=-1) as process:
        try:
            assert stalled.wait(90)
            process.send_signal(how)
            assert b"Traceback" not in process.communicate(timeout=90)[1]
        finally:
            process.kill()
    shown = cli("eval", "show", DD_CONFIG=here.config)
    assert shown.code == 1 and "INTERRUPTED" in shown.out


def test_a_release_s_author_sees_a_blind_set_s_scores_and_not_its_cases(
    served, provider, tmp_path, cli
):
    served.write("held.yaml", cases(SECRET, outcome="succeeded", blind=True))
    outputs = "--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html"
    token = provider.token("steward", roles=["steward"])
    done = cli("eval", "run", "held", *outputs, DD_TOKEN=token, DD_CONFIG=served.config)
    assert done.code == 1 and "0/1" in done.out
    name = re.search(r"evaluation +([\w-]+)", done.out)[1]
    seen = [done.out, done.err, *(path.read_text() for path in outputs[1::2])]
    asked = ["", "?format=html", "?format=junit", f"?beside={name}"]
    for path in [*(f"/evaluations/{name}{query}" for query in asked), "/evaluations", "/runs"]:
        seen.append(ask(served, provider, "steward+publisher", path).raise_for_status().text)
    seen.append(ask(served, provider, "steward", "/evaluations", {"dataset": "held"}).text)
    seen.append(ask(served, provider, "steward", "/exports", {"format": "jsonl"}).text)
    served.write("held.yaml", cases(SECRET, SECRET, blind=True))
    mistaken = ask(served, provider, "steward", "/evaluations", {"dataset": "held"})
    assert mistaken.status_code == 400 and SECRET in served.log
    assert not [text for text in (*seen, mistaken.text) if SECRET in text]
    (case,) = ask(served, provider, "publisher", f"/evaluations/{name}").json()["cases"]
    assert case["id"] == SECRET
    run = f"/runs/{case['candidate']['invocation_id']}"
    assert ask(served, provider, "steward", run).status_code == 404
    assert "dd_runs_total{" not in ask(served, provider, "auditor", "/metrics").text


def test_hanging_up_interrupts_an_evaluation(served, provider):
    stalled.clear()
    order = {"dataset": cases("stall", name="stalling"), "stream": True}
    headers = provider.headers("steward", roles=["steward"])
    with httpx.stream("POST", f"{served.url}/evaluations", json=order, headers=headers, timeout=60):
        assert stalled.wait(60)

    def newest():
        return ask(served, provider, "auditor", "/evaluations?limit=1").json()["items"][0]

    eventually(lambda: newest()["state"] == "interrupted")


def test_a_cancelled_evaluation_keeps_what_it_measured(served, provider, cli):
    order = {"dataset": cases("a", "stall", name="to cancel")}

    def half_done():
        listed = ask(served, provider, "auditor", "/evaluations?limit=1").json()["items"]
        return next((one["id"] for one in listed if one["done"] == 1), None)

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(ask, served, provider, "steward", "/evaluations", order)
        token = provider.token("admin", roles=["admin"])
        done = cli("eval", "cancel", eventually(half_done), DD_TOKEN=token, DD_CONFIG=served.config)
    assert done.code == 0 and "after 1 of 2 cases: it was cancelled" in done.out
    assert [case["id"] for case in call.result().json()["cases"]] == ["a"]


@pytest.mark.parametrize(
    ("order", "status", "said"),
    [
        ({"dataset": "../harness"}, 404, "there is no dataset named"),
        ({"dataset": cases(name="empty")}, 400, "there are 0 cases"),
        ({"dataset": cases("a", name="a"), "baseline_agent": "x"}, 400, "no agent named 'x'"),
    ],
)
def test_a_wrong_order_is_refused_with_its_cause(served, provider, order, status, said):
    reply = ask(served, provider, "steward", "/evaluations", order)
    assert reply.status_code == status and said in reply.json()["detail"]


def test_the_published_release_is_the_baseline(tmp_path, agent, provider):
    gate = {"release_dataset": "set.yaml", "release_min_cases": 1}
    here = Deployment(tmp_path, {"agent": agent}, **gate, **provider.settings)
    here.write("set.yaml", cases("a"))
    with here:
        release = ask(here, provider, "steward", "/releases", {"note": "First"}).json()["id"]
        for role, act in (("steward", "evaluate"), ("publisher", "publish")):
            ask(here, provider, role, f"/releases/{release}/{act}", {}).raise_for_status()
        here.write("profile.yaml", {"profile_id": "test", "version": 2})
        order = {"dataset": cases("a", name="set")}
        report = ask(here, provider, "steward", "/evaluations", order).json()
    assert report["baseline"]["label"] == f"release {release}"
    assert (report["total"]["regressions"], report["passed"]) == (1, False)


def test_the_shipped_set_is_large_enough_for_a_release():
    scenarios = [case.scenario for case in load_dataset(ROOT / "evals/licence-advisor.jsonl").cases]
    assert min(map(scenarios.count, scenarios)) >= 20


def test_make_eval_passes_and_changes_no_file():
    def files():
        kept = ("evals", "runs", "data", "profiles")
        paths = [*ROOT.glob("*.yaml"), *(p for name in kept for p in (ROOT / name).rglob("*"))]
        return {path: path.stat().st_mtime_ns for path in paths}

    before = files()
    # The tests' own interpreter stands in for the one that make would install.
    scripts = COMMAND[0].rpartition("/")[0]
    make = ["make", "--old-file=.venv/.base", f"BIN={scripts}", "eval"]
    done = subprocess.run(make, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\nPASSED\n.*\n(\d+) of \1 traces match", done.stdout, re.DOTALL)
    assert files() == before


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("GNU Affero General Public License v3", "AGPL-3.0-only"),
        ("zlib/libpng License", "Zlib"),
        ("Sun Industry Standards Source License (SISSL)", "SISSL"),
        ("GNU General Public License, either version 3, or any later version", "GPL-3.0-or-later"),
    ],
)
def test_the_advisor_reads_the_names_that_the_shipped_set_showed_it_to_misread(text, meant):
    assert [(found.ids, found.doubt) for found in mentions(text)] == [((meant,), None)]
