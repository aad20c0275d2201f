"""A server erases old runs by itself, an admin ends those that wait, and `check` sees old files."""

import json
import signal

import httpx
import pytest
from support.ledgers import files_holding, stored
from support.processes import Deployment, eventually
from support.replicas import Agent, headers_in, replicas

from dd_harness import HarnessError, Settings

ME = "urn:test:researcher"
REFER = {"id": "r", "when": "input.message_text == 'wait'", "then": "refer", "reason": "Ask."}


@pytest.fixture(scope="module")
def agent():
    with Agent().serving() as serving:
        yield serving


def call(site, text):
    return site.task("agent", {"schema_class": "Message", "message_text": text})["id"]


def is_erased(site, run):
    return httpx.get(f"{site.url}/runs/{run}").json()["erased"]


def test_old_runs_go_by_themselves_and_those_that_wait_once_an_admin_ends_them(
    tmp_path, agent, cli
):
    profile = {"rules": [REFER], "roles": {"admin": [ME]}}
    site = Deployment(tmp_path, {"agent": agent.url}, profile=profile, retention="1s")

    def run(*arguments):
        return cli("--config", site.config, *arguments)

    with site:
        waiting, paused, left = call(site, "wait"), call(site, "ask me"), call(site, "wait")
        ended = call(site, "forget-me")
        eventually(lambda: is_erased(site, ended))
        assert files_holding(site.runs, "forget-me") == []
        (erasure,) = [one for one in stored(site.runs) if one["header"]["kind"] == "erasure"]
        assert erasure["body"]["reason"] == "retention: 1s"

        for blocking in (waiting, paused):
            spared = run("runs", "erase", blocking, "--reason", "Asked")
            assert (spared.code, f"runs cancel {blocking}" in spared.out) == (1, True)
            assert run("runs", "cancel", blocking[-8:], "--reason", "Request 41").code == 0
        eventually(lambda: is_erased(site, waiting) and is_erased(site, paused))
        eventually(agent.cancelled)
        assert "leave out --tenant" in cli("runs", "list", "--url", site.url, "--tenant", "t").err

        def server_line():
            lines = json.loads(run("check", "--json").out)["checks"]
            return next(
                (one["status"], one["detail"]) for one in lines if one["subject"] == "server"
            )

        assert server_line()[0] == "ok"
        site.write_agents({"agent": {"url": agent.url, "timeout_s": 7}})
        assert "older files than these (agents)" in server_line()[1]
        httpx.post(f"{site.url}/admin/reload", json={}).raise_for_status()
        site.config.write_text(f"# Ours.\n{site.config.read_text()}")
        assert server_line()[0] == "ok"
        site.config.write_text(site.config.read_text().replace("1s", "90d"))
        assert "older settings than those in harness.yaml; restart" in server_line()[1]

    assert run("runs", "cancel", left, "--reason", "With no server").code == 0
    assert "an admin cancelled the task" in run("runs", "show", left).out
    recorded = [one["body"] for one in stored(site.runs) if one["header"]["kind"] == "cancellation"]
    assert [(one["by"]["principal_id"], one["chosen"]["run"]) for one in recorded] == [
        (ME, one) for one in (waiting, paused, left)
    ]
    assert run("verify").code == 0


@pytest.mark.full
def test_replicas_erase_each_run_once(tmp_path, agent, database):
    with replicas(tmp_path, database, 2, {"agent": agent.url}, retention="1s") as both:
        made = [call(site, "old") for site in both * 5]
        eventually(lambda: all(is_erased(both[0], run) for run in made))
        for site in both:
            site.stop(signal.SIGTERM)
    erasures = [one["facts"]["runs"] for one in headers_in(database) if one["kind"] == "erasure"]
    assert all(erasures) and sorted(run for runs in erasures for run in runs) == sorted(made)


@pytest.mark.parametrize("age", ["90", "3m", "0d", "-1d", "9999999999w"])
def test_a_retention_that_is_no_age_stops_start_up(monkeypatch, age):
    monkeypatch.setenv("DD_RETENTION", age)
    with pytest.raises(HarnessError, match=r"DD_RETENTION: .*(is no age|every run at once)"):
        Settings.from_env()
