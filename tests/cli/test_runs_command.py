"""`dd-harness runs` and `store`, on the files and through a server."""

import asyncio
import csv
import io
import json
import shutil
from dataclasses import replace

import httpx
import pytest
from support.ledgers import cli, files_holding, stored  # noqa: F401
from support.processes import Deployment, eventually, free_port
from support.stored_runs import SECRET, asking, conductor_on
from support.wire_agent import WireAgent

from dd_harness.ledger.runs_directory import crate_path
from dd_harness.testing import TEST_PRINCIPAL

# ruff: noqa: F811

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1"]
MALLORY = replace(TEST_PRINCIPAL, id="urn:test:m", name="\x1b[2J[red]M")
ME = "urn:test:researcher"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    async def make(runs):
        async with conductor_on(runs) as conductor:
            await conductor.invoke(asking("honest"))
            await conductor.invoke(asking("careless", "\x1b[2J"), MALLORY)
            for text in FORMULAS:
                who = replace(TEST_PRINCIPAL, name=text, tenant="other")
                await conductor.invoke(asking("plain", text, context_id=text), who)
        return runs

    return asyncio.run(make(tmp_path_factory.mktemp("made")))


@pytest.fixture
def runs(made, tmp_path):
    return shutil.copytree(made, tmp_path / "runs")


def listed(cli, runs, *filters):
    return json.loads(cli(runs, "runs", "list", "--json", *filters).out)["items"]


def of_kind(runs, kind):
    return [line for line in stored(runs) if line["header"]["kind"] == kind]


@pytest.mark.parametrize(
    ("filters", "agents"),
    [
        (["--agent", "honest"], ["honest"]),
        (["--principal", MALLORY.id], ["careless"]),
        (["--principal", TEST_PRINCIPAL.id, "--tenant", "other", "--limit", 2], ["plain"] * 2),
        (["--status", "failed", "--since", "2020-01-01"], ["careless"]),
        (["--until", "2020-01-01"], []),
        (["--source", SECRET], ["careless"]),
    ],
)
def test_runs_are_listed_by_filter(cli, made, filters, agents):
    assert [run["agent_id"] for run in listed(cli, made, *filters)] == agents


def test_the_operator_reads_what_was_withheld_as_harmless_text_without_keys(cli, runs):
    (run,) = listed(cli, runs, "--agent", "careless")
    shutil.rmtree(runs / "keys")
    table, shown = cli(runs, "runs", "list"), cli(runs, "runs", "show", run["invocation_id"])
    assert "grounding-violation" in table.out
    assert "[red]M" in table.out
    assert SECRET in shown.out
    assert "finding   S1" in shown.out
    assert "\x1b" not in table.out + shown.out


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["list", "--since", "yesterday"], "--since: it should be a date"),
        (["list", "--status", "fine"], "--status"),
        (["list", "--limit", 0], "--limit"),
        (["list", "--url", "nowhere"], "--url"),
        (["list", "--url", f"http://127.0.0.1:{free_port()}"], "gave no whole answer"),
        (["show", "nothing"], "there is no run"),
        (["erase", "--reason", "why"], "say which runs"),
        (["erase", "--reason", "why", "--principal", ""], "--principal"),
        (["erase", "--reason", " ", "--principal", "p"], "--reason"),
        (["erase", "--reason", "why", "--older-than", "90"], "is no age"),
        (["erase", "--reason", "why", "--older-than", "999999999w"], "is no age"),
        (["erase", "--reason", "why", "nothing"], "there is no run"),
        (["export", "--format", "xlsx"], "--format"),
        (["export", "--out", "no/such/folder.csv"], "cannot be written"),
    ],
)
def test_wrong_usage_is_one_line_and_writes_nothing(cli, runs, arguments, said):
    before = stored(runs)
    done = cli(runs, "runs", *arguments)
    assert (done.code, done.err.count("\n"), said in done.err) == (2, 1, True), done.err
    assert stored(runs) == before


def test_a_mistyped_directory_does_not_become_a_ledger(cli, tmp_path):
    assert cli(tmp_path / "typo", "store", "rotate-key").code == 2
    assert not (tmp_path / "typo").exists()


def test_no_cell_of_an_export_is_a_formula_and_the_export_is_recorded(cli, runs, tmp_path):
    assert cli(runs, "runs", "export", "--content", "--out", tmp_path / "out.csv").code == 0
    rows = list(
        csv.DictReader(io.StringIO((tmp_path / "out.csv").read_bytes().decode("utf-8-sig")))
    )
    assert [row["principal_name"] for row in rows[2:]] == [f"'{text}" for text in FORMULAS]
    assert [json.loads(row["input"])["message_text"] for row in rows[2:]] == FORMULAS
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@\t\r"))]
    lines = cli(runs, "runs", "export", "--principal", MALLORY.id).out.splitlines()
    assert [json.loads(line)["problem"] for line in lines] == ["grounding-violation"]
    assert len(cli(runs, "runs", "export", "--tenant", "other").out.splitlines()) == len(FORMULAS)
    exports = of_kind(runs, "export")
    assert [line["header"]["facts"]["count"] for line in exports] == [10, 1, 8]
    assert exports[0]["body"]["by"]["principal_id"].startswith("login:")
    assert MALLORY.id not in json.dumps(exports)


def test_with_no_server_erasing_and_rotating_take_the_lock(cli, runs):
    def erase(*chosen):
        return cli(runs, "runs", "erase", "--reason", "retention", *chosen).out.splitlines()[-1]

    assert erase("--older-than", "1d") == "erased 0 runs"
    assert erase("--older-than", "0s", "--tenant", "other") == "erased 8 runs"
    assert erase("--older-than", "0s", "--dry-run") == "would erase 2 runs"
    assert erase("--principal", MALLORY.id) == "erased 1 run"
    assert files_holding(runs, SECRET) == []
    kid = json.loads(cli(runs, "store", "rotate-key", "--json").out)["kid"]
    assert json.loads(cli(runs, "store", "keys").out)["keys"][1]["kid"] == kid
    kept = cli(runs, "store", "checkpoint").out
    assert cli(runs, "verify", "--checkpoint", kept).code == 0


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with (
        WireAgent().serving() as agent,
        Deployment(folder, {"wire": agent.url}, write_crate=True) as deployment,
    ):
        yield deployment


def give_roles(served, *roles):
    """Through the admin route, and through a signal where that is closed."""
    version = len(served.log) + len(served.entries())
    profile = {"profile_id": "test", "version": version, "agents": {"wire": "advise"}}
    served.write("profile.yaml", profile | {"roles": {role: [ME] for role in roles}})
    reply = httpx.post(f"{served.url}/admin/reload", json={})
    if reply.status_code == 403:
        served.process.send_signal(1)
        eventually(lambda: f"reloaded under profile:test@v{version}" in served.log)
    else:
        assert reply.json()["policy_bundle_ref"] == f"profile:test@v{version}"


def call(served, text):
    return served.task("wire", {"schema_class": "Message", "message_text": text})


def test_only_an_admin_erases_rotates_or_reloads(cli, served):
    give_roles(served, "auditor", "steward")
    run = call(served, "stays")["id"]
    for arguments in (["runs", "erase", run, "--reason", "why"], ["store", "rotate-key"]):
        done = cli(served.runs, *arguments)
        assert (done.code, "needs the role admin" in done.err) == (2, True)
    assert httpx.post(f"{served.url}/admin/reload", json={}).status_code == 403
    shown = json.loads(cli(None, "runs", "show", run, "--json", "--url", served.url).out)
    assert shown == json.loads(cli(served.runs, "runs", "show", run, "--json").out)


def test_commands_that_write_go_through_the_running_server(cli, served):
    give_roles(served, "admin")
    task = call(served, "forget-me")
    run, crate = task["id"], crate_path(served.runs, task["id"])
    eventually(crate.exists)
    assert listed(cli, None, "--url", served.url) == listed(cli, served.runs)
    assert "forget-me" in cli(None, "runs", "show", run, "--url", served.url).out
    assert "forget-me" in cli(served.runs, "runs", "export", "--format", "csv", "--content").out
    assert of_kind(served.runs, "export")[-1]["body"]["by"]["principal_id"] == ME

    nobody = cli(served.runs, "runs", "erase", "--principal", "researcher", "--reason", "asked")
    assert (nobody.code, f"it could mean {ME!r}" in nobody.err) == (1, True)
    assert cli(served.runs, "runs", "erase", run, "--reason", "asked").code == 0
    assert (files_holding(served.runs, "forget-me"), crate.exists()) == ([], False)
    assert served.rpc("GetTask", {"id": run})["error"]["code"] == -32001
    assert httpx.get(f"{served.url}/runs/{run}").json()["erased"]

    assert cli(served.runs, "store", "rotate-key", "--reason", "yearly").code == 0
    assert len(httpx.get(f"{served.url}/.well-known/jwks.json").json()["keys"]) == 2
    receipts = [t["metadata"]["dd.receipt"] for t in (task, call(served, "later"))]
    assert len({receipt.partition(".")[0] for receipt in receipts}) == 2
    kept = ["--checkpoint", cli(None, "store", "checkpoint", "--url", served.url).out]
    assert cli(served.runs, "verify", *kept, *(f"--receipt={r}" for r in receipts)).code == 0


def test_a_reload_that_fails_names_the_mistake_and_changes_nothing(served):
    give_roles(served, "admin")
    served.write("profile.yaml", {"profile_id": "test", "version": 1, "agnets": {}})
    reply = httpx.post(f"{served.url}/admin/reload", json={})
    assert (reply.status_code, "profile.yaml:3" in reply.json()["detail"]) == (400, True)
    assert call(served, "still")["status"]["state"] == "TASK_STATE_COMPLETED"
    assert httpx.post(f"{served.url}/admin/rotate-key", data={"a": "form"}).status_code == 415
