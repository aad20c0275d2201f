"""Stopping a real server."""

import os
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import COMMAND, Deployment, environment, eventually
from support.watched import HTTP, call, envelope_in, hold, log_lines, post
from support.wire_agent import WireAgent, task


@pytest.fixture
def wire():
    with WireAgent().serving() as agent:
        yield agent


@pytest.fixture
def harness(tmp_path, wire):
    agents = {"agent": wire.url, "narrow": {"url": wire.url, "max_concurrency": 1}}
    settings = {"shutdown_grace_s": 600, "queue_timeout_s": 600, "metrics_token": "t"}
    made = Deployment(tmp_path, agents, **settings)
    yield made
    if made.process:
        made.process.kill()
        made.process.wait()


def test_runs_are_answered_new_ones_refused_and_streams_ended(harness, wire):
    harness.start()
    wire.replies = [task(state="INPUT_REQUIRED")]
    paused = post(harness, call("agent")).json()["result"]["task"]["id"]
    subscribe = {"jsonrpc": "2.0", "id": 1, "method": "SubscribeToTask", "params": {"id": paused}}
    released = hold(wire)
    with (
        ThreadPoolExecutor() as pool,
        HTTP.stream("POST", f"{harness.url}/a2a", json=subscribe, timeout=60) as subscriber,
    ):
        methods = ("SendMessage", "SendStreamingMessage")
        calls = [pool.submit(post, harness, call("agent", method=method)) for method in methods]
        try:
            eventually(lambda: len(wire.calls) == 3)
            harness.process.terminate()
            eventually(lambda: HTTP.get(f"{harness.url}/readyz").status_code == 503)
            refused = post(harness, call("agent"))
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert HTTP.get(f"{harness.url}/healthz").status_code == 200
        finally:
            released.set()
        assert all("TASK_STATE_COMPLETED" in c.result().text for c in calls)
        assert b"TASK_STATE_INPUT_REQUIRED" in subscriber.read()  # raises if it was cut
    assert harness.process.wait(60) == 0
    assert {line["level"] for line in log_lines(harness)} == {"info"}
    assert log_lines(harness)[-1]["message"] == "stopped"


def test_a_second_signal_interrupts_runs_and_turns_the_queue_away(harness, wire):
    harness.start("--log-format", "text")
    released, scraper = hold(wire), {"Authorization": "Bearer t"}
    with ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(post, harness, call("narrow"))
            eventually(lambda: wire.calls)
            queued = pool.submit(post, harness, call("narrow"))
            metrics = f"{harness.url}/metrics"
            eventually(lambda: "dd_queue_depth 1" in HTTP.get(metrics, headers=scraper).text)
            harness.process.terminate()
            eventually(lambda: "INFO stopping: 1 runs" in harness.log)
            assert harness.stop(signal.SIGINT) == 0
        finally:
            released.set()
        assert envelope_in(first.result())["problem"]["type"] == "/problems/run-interrupted"
        assert queued.result().status_code == 503
    assert "Traceback" not in harness.log


@pytest.mark.parametrize("module", ["settings", "profile"])
def test_a_signal_during_start_up_ends_it_cleanly(harness, module):
    """A named pipe in a file's place holds the start-up where it reads that file."""
    path = harness.config if module == "settings" else harness.folder / "profile.yaml"
    path.unlink()
    os.mkfifo(path)
    harness.process = subprocess.Popen(
        [*COMMAND, "serve", "--port", "0"],
        env=environment(DD_CONFIG=harness.config),
        stderr=subprocess.PIPE,
    )
    with path.open("w"):
        harness.process.send_signal(signal.SIGHUP)
        assert harness.stop() == 0
    assert harness.process.communicate()[1] == b""


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_the_file_limit_is_raised_as_far_as_it_goes(harness):
    limited = 'ulimit -Sn 256 && ulimit -Hn 1000 && exec "$@"'
    with harness.log_file.open("w") as log:
        harness.process = subprocess.Popen(
            ["sh", "-c", limited, "sh", *COMMAND, "serve", "--port", "0"],
            env=environment(DD_CONFIG=harness.config),
            stderr=log,
        )
    eventually(lambda: "serving on" in harness.log, timeout=90)
    assert resource.prlimit(harness.process.pid, resource.RLIMIT_NOFILE) == (1000, 1000)
    assert "allows 500 connections" in harness.log
