"""Metrics, logs and trace ids of a served harness with two tenants."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.accounts import MIT, ask, citing
from support.issuer import issuer
from support.parts import make_conductor
from support.processes import Deployment, eventually
from support.watched import HTTP, SCRAPE_TOKEN, Scrape, call, envelope_in, hold, log_lines, post
from support.wire_agent import WireAgent, error

from dd_harness.ledger.record import Record
from dd_harness.testing import ScriptedAgent
from dd_harness.transport.logs import MAX_UNWRITTEN_BYTES, Log
from dd_harness.transport.metrics import Metrics, Traffic

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with issuer() as provider, WireAgent().serving() as wire:
        agents = dict.fromkeys(("counted", "other", "deposit"), wire.url)
        agents["narrow"] = {"url": wire.url, "max_concurrency": 1}
        agents["brittle"] = {"url": wire.url, "breaker": {"failures": 1, "open_s": 600}}
        profile = {
            "agents": dict.fromkeys(agents, "advise") | {"deposit": "deposit"},
            "actions_requiring_approval": ["deposit"],
        }
        settings = {"metrics_token": SCRAPE_TOKEN, "oidc_tenant_claim": "org", **provider.settings}
        settings |= {"max_queue": 1, "max_per_principal": 2, "queue_timeout_s": 60}
        with Deployment(tmp_path_factory.mktemp("w"), agents, profile=profile, **settings) as made:
            made.wire = wire
            made.who = lambda sub, org="north", *roles: provider.headers(sub, org=org, roles=roles)
            yield made
        assert "Traceback" not in made.log


@pytest.fixture
def harness(served):
    served.wire.reset()
    return served


def test_runs_are_counted_by_outcome_and_each_tenant_sees_its_own(harness):
    ada, bob = harness.who("ada-lovelace", "east"), harness.who("bob", "west")
    for headers in (ada, ada, bob):
        post(harness, call("counted"), headers)
    post(harness, call("deposit"), ada)
    harness.wire.replies = [error(-32603, http=200)]
    post(harness, call("counted"), ada)
    everyone = Scrape(harness)
    east = Scrape(harness, harness.who("eve", "east", "auditor"))
    west = Scrape(harness, harness.who("sam", "west", "steward"))
    for scrape, expected in ((everyone, (3, 1, 1)), (east, (2, 1, 1)), (west, (1, None, 0))):
        assert expected == (
            scrape("dd_runs_total", agent="counted", outcome="succeeded"),
            scrape("dd_runs_total", agent="counted", outcome="failed", problem="agent-error"),
            scrape("dd_reviews_waiting"),
        )
        assert scrape("dd_ledger_writable") == 1
    for step in ("admit", "call", "check", "record"):
        assert east("dd_step_seconds_count", step=step) == 3
        assert east("dd_step_seconds_bucket", step=step, le="+Inf") == 3
    assert 0 < east("dd_step_seconds_sum") <= east("dd_run_seconds_sum")
    assert everyone("dd_http_replies_total") and east("dd_http_replies_total") is None
    assert "ada-lovelace" not in everyone.text and "east" not in everyone.text


def test_metrics_need_a_role_or_the_scrape_token_which_opens_nothing_else(harness):
    def status(path, token=None, **headers):
        headers |= {"Authorization": b"Bearer " + token} if token else {}
        return HTTP.get(harness.url + path, headers=headers).status_code

    token = SCRAPE_TOKEN.encode()
    assert [status("/metrics", t) for t in (None, token[:-1], b"\xe9", token)] == [401] * 3 + [200]
    assert status("/metrics", **harness.who("ada")) == 403
    assert status("/runs", token) == 401


def test_past_the_limits_a_caller_is_told_when_to_come_back(harness):
    released, ada = hold(harness.wire), harness.who("ada")
    with ThreadPoolExecutor() as pool:
        try:
            calls = [pool.submit(post, harness, call("narrow"), ada) for _ in range(2)]
            eventually(lambda: harness.wire.calls and Scrape(harness)("dd_queue_depth") == 1)
            assert Scrape(harness)("dd_runs_under_way", agent="narrow") == 1
            assert Scrape(harness, harness.who("x", "south", "auditor"))("dd_runs_under_way") == 0
            for headers, status in ((ada, 429), (harness.who("bob"), 503)):
                reply = post(harness, call("narrow"), headers)
                assert (reply.status_code, reply.headers["retry-after"]) == (status, "1")
        finally:
            released.set()
        assert [envelope_in(c.result())["outcome"]["status"] for c in calls] == ["succeeded"] * 2


def test_a_run_has_one_line_and_its_warnings_have_its_trace_id(harness):
    harness.wire.replies = [500]
    envelope = envelope_in(post(harness, call("brittle", "private words"), harness.who("ada")))
    trace_id = envelope["telemetry"]["trace_id"]
    eventually(lambda: envelope["invocation_id"] in harness.log)
    warning, run = (line for line in log_lines(harness) if line.get("trace_id") == trace_id)
    assert (warning["level"], "circuit is open" in warning["message"]) == ("warning", True)
    assert (run["agent"], run["outcome"], run["problem"]) == ("brittle", "failed", "agent-error")
    assert run["duration_ms"] > 0 and "private words" not in harness.log
    assert Scrape(harness)("dd_agent_health", agent="brittle", state="open") == 1
    assert Scrape(harness)("dd_agent_health", agent="brittle") == 1


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
@pytest.mark.parametrize("given", [None, "nonsense", f"00-{TRACE}-00f067aa0ba902b7-01"])
def test_a_reply_names_its_envelopes_trace_also_when_it_is_a_repeat(harness, method, given):
    body, ada = call("other", method=method, idempotency_key=f"{method}{given}"), harness.who("ada")
    first = post(harness, body, ada | ({"traceparent": given} if given else {}))
    trace_id = first.headers["x-trace-id"]
    assert (trace_id == TRACE) == (TRACE in str(given))
    for reply in (first, post(harness, body, ada)):
        assert f'"trace_id":"{trace_id}"' in reply.text
        assert reply.headers["x-trace-id"] == trace_id


def test_a_refusal_names_its_trace(harness):
    reply = post(harness, call("other"), {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"})
    assert (reply.status_code, reply.headers["x-trace-id"]) == (401, TRACE)
    assert len(HTTP.get(f"{harness.url}/nowhere").headers["x-trace-id"]) == 32


def test_the_public_routes_answer_and_are_described(harness):
    paths = HTTP.get(f"{harness.url}/openapi.json").json()["paths"]
    for path in ("/healthz", "/readyz", "/.well-known/jwks.json", "/problems/{slug}"):
        assert paths[path]["get"]["security"] == []
        assert HTTP.get(harness.url + path.format(slug="overloaded")).status_code == 200
    assert paths["/metrics"]["get"]["security"]


async def test_an_evaluations_run_touches_no_metric(tmp_path):
    agent = ScriptedAgent("agent", citing(MIT), grounding_mode="retrieval")
    async with make_conductor(tmp_path, agent) as conductor:
        first, *rest = await conductor.parts.store.entries((await conductor.invoke(ask())).id)
        metrics = Metrics(conductor.parts, Traffic())
        for facts, counted in (({"evaluation": "e"}, False), ({}, True)):
            metrics.hear(Record([replace(first, facts=first.facts | facts), *rest]))
            said = await metrics.exposition(None)
            assert (b"dd_runs_total{" in said, b"_bucket{" in said) == (counted, counted)


def _warning(text):
    return logging.makeLogRecord({"msg": text, "levelname": "WARNING", "name": "test"})


def test_a_log_that_nobody_reads_loses_lines_and_says_so_later():
    reader, writer = os.pipe()
    log, lines, heard = Log(writer, as_json=True), MAX_UNWRITTEN_BYTES // 4000, b""
    for _ in range(lines):
        log.emit(_warning("x" * 8000))
    while not heard.endswith(b'being read"}\n'):
        heard += os.read(reader, 2**16)
        log.flush()
    os.close(reader), os.close(writer)
    *kept, last = map(json.loads, heard.splitlines())
    assert last["message"].startswith(f"{lines - len(kept)} lines were lost")


@pytest.mark.parametrize("as_json", [True, False])
def test_others_text_stays_on_its_line(tmp_path, as_json):
    with (tmp_path / "log").open("wb") as file:
        Log(file.fileno(), as_json=as_json).emit(_warning("one\ntwo \x1b[2J \ud800"))
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.isprintable() and r"one\ntwo" in line
