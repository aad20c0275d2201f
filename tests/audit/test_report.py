"""A report's totals are exact, count what made no run, and outlast an erasure."""

import csv
import json
import shutil
from contextlib import ExitStack

import httpx
import pytest
from support import wire_agent
from support.accounts import account, say, the_input
from support.parts import make_conductor
from support.processes import ROOT, Deployment, command, eventually
from support.providers import Holding, completion, provider_double
from support.replicas import Agent
from support.stewards import ADA, SAM, SUE, Office, person, rule

from dd_harness import Request
from dd_harness.audit.report import Period, Report, report
from dd_harness.base.clock import stamp
from dd_harness.domain.events import Status
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.testing import PERMISSIVE, ScriptedAgent

COUNTS = ("runs", "refused", "withheld", "approved")
STRICT = {"Answer": {"type": "object", "required": ["never"]}}


def misfit(call):
    return account([the_input(call)], [the_input(call)])


def counts(row):
    return [row[name] for name in COUNTS]


@pytest.fixture(params=["files", pytest.param("database", marks=pytest.mark.full)])
def stored_in(request, tmp_path):
    if request.param == "files":
        return {}
    return {"database_url": request.getfixturevalue("database"), "keys_dir": tmp_path / "keys"}


async def test_each_fate_of_a_call_is_counted_once_and_outlasts_erasure(tmp_path, stored_in):
    agents = [
        ScriptedAgent("agent", "Fine."),
        ScriptedAgent("broken", Status("failed")),
        ScriptedAgent("misfit", misfit, grounding_mode="input_only", emits=STRICT),
    ]
    rules = [
        rule("deny", "input.message_text == 'denied'", id="a", agents=["agent"]),
        rule("refer", "input.message_text == 'ask'", id="b", agents=["agent"]),
        rule("deny", "input.message_text == 'kept'", id="c", agents=["agent"], on="result"),
        rule("refer", "input.message_text == 'held'", id="d", agents=["agent"], on="result"),
    ]
    profile, bob = {**PERMISSIVE, "rules": rules}, person("bob")
    async with make_conductor(tmp_path, *agents, profile=profile, **stored_in) as conductor:
        office, store = Office(conductor), conductor.parts.store
        for text in ("hello", "denied", "kept", "ask"):  # the last is left waiting
            await office.call(say(text))
        await office.decide(await office.call(say("ask")))
        await office.decide(await office.call(say("held")), "reject", SUE)
        middle = stamp()
        await office.call(Request("broken", say("x").input), bob)
        await office.call(Request("misfit", {"schema_class": "Question"}), bob)

        whole = await report(store, SAM, Period())
        Report.model_validate(whole)
        assert counts(whole["total"]) == [8, 1, 3, 1]
        assert whole["refused_for"] == {"policy-denied": 1}
        assert whole["withheld_for"].keys() == {"policy-denied", "review-rejected", "agent-error"}
        assert [(row["name"], row["agents"]) for row in whole["by_principal"]] == [
            ("ada", {"agent": 6}),
            ("bob", {"broken": 1, "misfit": 1}),
        ]
        assert [(r["name"], r["agents"]) for r in whole["by_approver"]] == [("sam", {"agent": 1})]
        assert [whole["total"][n] for n in ("input_tokens", "cost")] == [None, None]
        assert whole["total"]["unmetered_runs"] == 6
        assert counts((await report(store, SAM, Period(since=middle)))["total"]) == [2, 0, 1, 0]
        assert counts((await report(store, SAM, Period(until=middle)))["total"]) == [6, 1, 2, 1]
        assert [row["name"] for row in (await report(store, ADA, Period()))["by_principal"]] == [
            "ada"
        ]

        await erase(store, None, Erasure(principal=bob.id, reason="Asked"), person("x", "admin"))
        after = await report(store, SAM, Period())
        assert (after["total"], after["by_agent"]) == (whole["total"], whole["by_agent"])
        assert "bob" not in json.dumps(after)
    variables = {f"DD_{name.upper()}": value for name, value in stored_in.items()}
    assert command("verify", DD_RUNS_DIR=tmp_path, **variables).returncode == 0


def test_the_runs_of_the_first_release_are_counted_also_once_erased(tmp_path, cli):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1/deployment", tmp_path / "deployment")

    def run(*arguments):
        done = cli(*arguments, DD_CONFIG=folder / "harness.yaml")
        return json.loads(done.out)

    before, listed = run("report", "--json"), run("runs", "list", "--limit", "200", "--json")
    assert before["total"]["runs"] == len(listed["items"])
    assert before["total"]["approved"] > 0
    assert run("runs", "erase", "--older-than", "1s", "--reason", "Old", "--json")["erased"] > 5
    (folder / "runs/index.sqlite").unlink()
    assert run("report", "--json")["by_agent"] == before["by_agent"]


def test_cost_and_refusals_reach_the_route_the_terminal_and_the_files(tmp_path, cli):
    price = {"input_per_million": "0.000000001", "output_per_million": 3, "version": "a"}
    with ExitStack() as stack:
        provider = stack.enter_context(provider_double())
        other = stack.enter_context(wire_agent.WireAgent().serving())
        usual = {"transport": "openai", "boundary": "local", "url": f"{provider.url}/v1"}
        targets = [
            {"name": name, "model": name, "price": price | {"currency": name}, **usual}
            for name in ("EUR", "USD")
        ]
        terms = {"agent": {"models": ["EUR", "USD"]}, "other": {}}
        site = stack.enter_context(
            Holding.serving(
                tmp_path,
                {"targets": targets},
                terms,
                {"other": other.url},
                DD_PRINCIPAL_NAME="=<b>",
            )
        )
        provider.script(completion())
        for _ in range(2):
            with site.grant() as run:
                run.ask("EUR"), run.ask("USD"), run.ask("EUR")
        site.envelope("other", say("x").input)
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "x"}]}
        assert "error" in site.rpc("SendMessage", {"message": message}, agent="ada@uni-x.org")
        assert httpx.post(f"{site.url}/grant/a2a", json={}).status_code == 401
        assert "error" in site.rpc("GetTask", {"id": "none"})

        found = httpx.get(f"{site.url}/report").json()
        metered, unmetered = found["by_agent"][:2]
        assert (metered["input_tokens"], metered["output_tokens"]) == (66, 42)
        assert metered["cost"] == {"EUR": "0.000084000000044", "USD": "0.000042000000022"}
        assert (unmetered["input_tokens"], unmetered["cost"]) == (None, None)
        assert found["refused_for"] == {"unknown-agent": 1}  # the other is not the caller's own
        assert httpx.get(f"{site.url}/report?since=2026-02-01&until=2026-01-01").status_code == 400

    files = tmp_path / "report.csv", tmp_path / "report.html"
    named = {"DD_PRINCIPAL_NAME": "=<b>"}
    assert (
        cli("report", "--csv", files[0], "--html", files[1], **named, DD_CONFIG=site.config).code
        == 0
    )
    rows = list(csv.DictReader(files[0].read_text("utf-8-sig").splitlines()))
    assert [rows[0][name] for name in ("runs", "refused", "cost_USD")] == [
        *("3", "2", "0.000042000000022")
    ]
    assert any(row["name"].startswith("'=<b>") for row in rows)
    assert "=&lt;b&gt;" in files[1].read_text() and "<b>" not in files[1].read_text()
    shown = cli("report", DD_CONFIG=site.config).out
    assert "at least 66" in shown and "A valid token is needed" in shown
    assert "uni-x" not in json.dumps(site.entries())


def test_a_refusal_counts_under_the_agent_that_the_body_names(tmp_path):
    def asked(name, **more):
        data = {"agent_id": name, "input": say("hold").input, **more}
        return {"message": {"messageId": str(more), "role": "ROLE_USER", "parts": [{"data": data}]}}

    def post(path, method, params):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return httpx.post(site.url + path, json=call, headers={"Accept": "*/*"}, timeout=60)

    with Agent().serving() as agent:
        agents = {"agent": {"url": agent.url, "max_concurrency": 1}}
        with Deployment(tmp_path, agents, queue_timeout_s=1.2) as site:
            assert "error" in site.rpc("SendMessage", asked("agent", colour=1))
            httpx.post(f"{site.url}/a2a/message:send", json=asked("agent", idempotency_key=""))
            assert "error" in site.rpc("SendMessage", asked("ada@uni-x.org"))
            called = {"name": "agent", "arguments": {"message_text": "x", "task_id": 1}}
            assert post("/mcp", "tools/call", called).json()["result"]["isError"]
            site.rpc("SendMessage", asked("agent") | {"configuration": {"returnImmediately": True}})
            eventually(lambda: agent.sent("hold"))
            late = post("/a2a", "SendStreamingMessage", asked("agent", idempotency_key="k"))
            assert "event: error" in late.text
            agent.let_go("hold")
            found = httpx.get(f"{site.url}/report").json()
    assert {row["agent_id"]: row["refused"] for row in found["by_agent"]} == {"agent": 4, None: 1}
    assert found["refused_for"] == {"invalid-params": 3, "overloaded": 1, "unknown-agent": 1}
