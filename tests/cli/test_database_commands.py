"""The commands work on a database, whether or not a replica is running."""

import json
import shutil
from contextlib import nullcontext

import pytest
from support.issuer import issuer
from support.postgres import sql
from support.processes import Deployment, eventually, free_port
from support.wire_agent import WireAgent

pytestmark = pytest.mark.full

FLOW = """\
name: flow
accepts: Job
steps: [{id: ask, agent: advisor, input: {message_text: input.text}}]
output: {said: steps.ask.payload.message_text}
"""
PROFILE = {
    "agents": {"flow": "advise", "advisor": "advise", "depositor": "deposit"},
    "actions_requiring_approval": ["deposit"],
}
SOURCES = {"things:1": [{"id": "a"}, {"id": "b"}], "things:2": [{"id": "a"}]}
TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"


@pytest.fixture
def site(tmp_path, database, cli):
    """`site.run` gives a command's output, which must end with the exit code `exits`."""

    def run(*arguments, who="ada", exits=0, **variables):
        token = provider.token(who, roles=["steward", "admin"])
        done = cli(*arguments, DD_CONFIG=site.config, DD_TOKEN=token, **variables)
        assert done.code == exits, done.out + done.err
        return json.loads(done.out) if "--json" in arguments else done.out + done.err

    with issuer() as provider, WireAgent().serving() as agent:
        agents = dict.fromkeys(("advisor", "depositor"), agent.url)
        settings = {"database_url": database, "workflows": "flows", **provider.settings}
        site = Deployment(tmp_path, agents, profile=PROFILE, sources=SOURCES, **settings)
        site.run, site.agent, site.flow = run, agent, tmp_path / "flows/flow.yaml"
        site.flow.parent.mkdir()
        site.flow.write_text(FLOW)
        yield site


def checks(site, **more):
    lines = site.run("check", "--json", **more)["checks"]
    return {line["subject"]: (line["status"], line["detail"]) for line in lines}


@pytest.mark.parametrize("served", [True, False], ids=["with a replica", "with none"])
def test_every_command_finds_the_ledger_in_the_database(site, database, served):
    run = site.run
    with site if served else nullcontext():
        asked = run("call", "advisor", "--text", "Zebras?", "--json")["invocation_id"]
        if not served:
            shutil.rmtree(site.runs)  # it is only a cache
        assert [one["invocation_id"] for one in run("runs", "list", "--json")["items"]] == [asked]
        assert "Zebras?" in run("runs", "show", asked)
        assert "the same" in run("runs", "replay", asked)
        run("runs", "export", "--out", site.folder / "runs.jsonl")
        assert "Zebras?" in (site.folder / "runs.jsonl").read_text()
        run("crate", asked, "--out", site.folder / "crate")
        assert asked in (site.folder / "crate/ro-crate-metadata.json").read_text()

        held = run("call", "depositor", "--text", "Store it", "--json")["invocation_id"]
        assert held in run("review", "list", who="sam")
        assert len(site.agent.calls) == 1
        run("review", "approve", held, "--reason", "Fine.", who="sam")
        eventually(lambda: run("runs", "show", held, "--json")["state"] == "completed")
        assert len(site.agent.calls) == 2

        flowed = run("workflow", "run", site.flow, '{"text": "Hello"}', "--json")
        assert flowed["outcome"]["status"] == "succeeded"
        assert "as recorded" in run("workflow", "replay", flowed["invocation_id"])

        said = run("feedback", "correct", asked, "--outcome", "abstained", "--json")["id"]
        assert "(verified)" in run("feedback", "verify", said, "--reason", "It is.", who="sam")
        assert said in run("feedback", "list", who="sam")
        assert "1 exported" in run("feedback", "export", "--out", site.folder / "cases.jsonl")

        changes = run("source", "diff", "things:1", "things:2", "--json")
        assert (changes["ledger_read"], changes["counts"]["removed"]) == (True, 1)

        assert f"erased {asked}" in run("runs", "erase", asked, "--reason", "Asked for.")
        assert "Zebras?" not in run("runs", "show", asked)
        assert "intact" in run("verify")

        found = checks(site)
        assert found["database"][0] == "ok"
        assert found["schema"][1].startswith("current")
        assert found["replicas"][1] == (f"1 alive: {site.url}" if served else "none alive")
    if served:  # a command that wrote for itself would have had a chain of its own
        assert sql(database, "SELECT count(DISTINCT chain) FROM dd_entries") == [(1,)]
    assert not (site.runs / "ledger").exists()


def test_looking_at_an_empty_database_leaves_it_empty(site, database):
    assert "no ledger yet" in checks(site)["schema"][1]
    assert site.run("source", "diff", "things:1", "things:2", "--json")["ledger_read"] is False
    for arguments in (("review", "list"), ("runs", "list"), ("runs", "export")):
        assert "no ledger" in site.run(*arguments, exits=2)
    assert sql(database, TABLES) == []


def test_check_names_a_schema_that_is_not_this_release_s_and_leaves_it(site, database):
    site.run("call", "advisor", "--text", "Hello")
    sql(database, "INSERT INTO dd_migrations VALUES ('9999_later.sql')")
    assert "newer than this release" in checks(site, exits=1)["schema"][1]
    sql(database, "DELETE FROM dd_migrations WHERE name NOT LIKE 'procrastinate/%'")
    for _ in range(2):
        assert "lacks the migration" in checks(site, exits=1)["schema"][1]


def test_check_names_a_ledger_that_was_left_in_files(site, database):
    site.config.write_text(site.config.read_text().replace(database, "null"))
    site.run("call", "advisor", "--text", "Hello")
    assert "store migrate" in checks(site, exits=1, DD_DATABASE_URL=database)["schema"][1]


def test_check_goes_on_past_a_database_that_does_not_answer(site):
    away = f"postgresql://harness:hunter2@127.0.0.1:{free_port()}/ledger"
    found = checks(site, exits=1, DD_DATABASE_URL=away)
    assert (found["database"][0], found["agent advisor"][0]) == ("failed", "ok")
    assert "hunter2" not in str(found)
