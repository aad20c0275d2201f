"""Remote agents behind a running server: headers, failures in the record, and reloading."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import wire_agent
from support.processes import Deployment, eventually, free_port
from support.sdk_agent import message
from support.wire_agent import WireAgent, error, task, until

served, wire = wire_agent.served, wire_agent.wire

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
QUESTION = {"schema_class": "Message", "message_text": "hello"}


@pytest.fixture(scope="module")
def harness(served, tmp_path_factory):
    agents = {
        "plain": served.url,
        "tenants": {"url": served.url, "forward_headers": ["X-Tenant"]},
        "down": f"http://127.0.0.1:{free_port()}",
    }
    with Deployment(tmp_path_factory.mktemp("harness"), agents) as deployment:
        yield deployment


def test_an_agent_that_is_down_is_named_at_start_up_and_stops_nothing(harness, wire):
    eventually(lambda: "'down' is unavailable" in harness.log)
    assert "the connection is refused" in harness.log
    assert harness.envelope("plain", QUESTION)["outcome"]["status"] == "succeeded"


@pytest.mark.parametrize("reply", [error(-32603), error(-32005), task(state="FAILED")])
def test_http_200_holding_a_failure_is_a_failure_to_caller_and_ledger(harness, wire, reply):
    wire.replies = [reply]
    assert harness.task("plain", QUESTION)["status"]["state"] == "TASK_STATE_FAILED"
    as_itself = harness.rpc("SendMessage", {"message": message("hi")}, agent="plain")
    if "error" in as_itself:
        assert as_itself["error"]["code"] == -32005
    else:
        assert as_itself["result"]["task"]["status"]["state"] == "TASK_STATE_FAILED"
    headers = [entry["header"] for entry in harness.entries()]
    results = [header["facts"] for header in headers if header["kind"] == "result"][-2:]
    assert [(facts["state"], facts["status"]) for facts in results] == [("failed", "failed")] * 2


@pytest.mark.parametrize(("agent", "tenant"), [("plain", None), ("tenants", "Zürich 大学, two")])
def test_only_listed_headers_reach_the_agent_and_the_trace_continues(harness, wire, agent, tenant):
    headers = [
        ("Authorization", "Bearer the-callers-token"),
        ("X-Tenant", "Zürich 大学".encode()),
        ("x-tenant", "two"),
        ("X-Other", "unlisted"),
        ("traceparent", f"00-{TRACE}-00f067aa0ba902b7-01"),
    ]
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message("a")}}
    reply = httpx.post(f"{harness.url}/agents/{agent}/a2a", json=body, headers=headers, timeout=60)
    assert reply.json()["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    (seen,) = wire.calls
    assert dict(seen.headers.raw).get(b"x-tenant") == (tenant and tenant.encode())
    assert "x-other" not in seen.headers
    _, trace, span, _ = seen.headers["traceparent"].split("-")
    assert trace == TRACE and span != "00f067aa0ba902b7"
    assert "the-callers-token" not in f"{seen} {harness.entries()} {harness.log}"


def test_a_missing_secret_stops_start_up_by_name(tmp_path, wire):
    entry = {"url": wire.url, "auth": {"bearer": {"env": "UNSET_TOKEN"}}}
    done = Deployment(tmp_path, {"a": entry}).command("serve", "--port", "0")
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "agents.yaml:5: the variable UNSET_TOKEN is not set" in done.stderr


def configured(folder, version, url, known):
    sources = {"ids:1": {"records": [{"id": known}], "id_pattern": r"ID-\d+"}}
    return Deployment(folder, {"a": url}, profile={"version": version}, sources=sources)


def test_a_reload_swaps_all_three_files_or_none_and_runs_keep_their_set(tmp_path, wire):
    """Each agent cites an id that only its own set of sources holds, so a mixture would fail."""
    go_on = threading.Event()

    async def slowly(_):
        await until(go_on.is_set)
        return task("see ID-1")

    def ask():
        envelope = harness.envelope("a", QUESTION)
        assert envelope["outcome"]["status"] == "succeeded", envelope
        return envelope["policy_bundle_ref"][-2:], str(envelope["payload"]).count("ID-2")

    def reload(outcome):
        before = harness.log.count(outcome)
        harness.process.send_signal(signal.SIGHUP)
        eventually(lambda: harness.log.count(outcome) > before)

    wire.replies = [slowly, task("see ID-1")]
    with (
        WireAgent().serving() as new,
        configured(tmp_path, 1, wire.url, "ID-1") as harness,
        ThreadPoolExecutor() as pool,
    ):
        new.replies = [task("see ID-2")]
        under_way = pool.submit(ask)
        eventually(lambda: wire.calls)
        for name in ("profile.yaml", "agents.yaml", "sources.yaml"):
            configured(tmp_path, 2, new.url, "ID-2")
            with (tmp_path / name).open("a") as file:
                file.write("misspelt: 1\n")
            reload("not reloaded")
            assert f"{name}:" in harness.log.splitlines()[-1]
            assert ask() == ("v1", 0)
        configured(tmp_path, 2, new.url, "ID-2")
        reload("reloaded under")
        assert ask() == ("v2", 1)
        go_on.set()
        assert under_way.result() == ("v1", 0)
    assert "Traceback" not in harness.log and "Unclosed" not in harness.log
