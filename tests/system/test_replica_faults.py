"""Replicas are killed and paused, and their database goes away."""

import itertools
import json
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from support.doubles import serving
from support.postgres import PASSWORD, sql
from support.processes import eventually
from support.replicas import cluster, headers_in, hold, in_thread, slug, state, unique
from transport.a2a.peers import Webhook

pytestmark = pytest.mark.full


def endings(site):
    return Counter(h["run"] for h in headers_in(site.database) if h["kind"] == "result")


def none_is_working(site):
    return not sql(site.database, "SELECT 1 FROM dd_runs WHERE state = 'working'")


def test_a_dead_replicas_runs_are_recovered_as_after_a_crash(tmp_path):
    webhook = Webhook()
    with serving(webhook.app), cluster(tmp_path, 2, push_hosts=["127.0.0.1"]) as site:
        dead, other = site.every
        pushed = {"taskPushNotificationConfig": {"url": f"{webhook.url}/hook"}}
        once, once_text = hold(site, dead, "once", **pushed)
        again, again_text = hold(site, dead, "again")
        seen, seen_text = hold(site, dead, "again", "stream")
        eventually(lambda: "first words" in json.dumps(dead.ask("again", "GetTask", seen)))
        job = {"schema_class": "Job", "first": unique("hello"), "second": unique("hold")}
        in_thread(lambda: dead.task("flow", job, idempotency_key="k"))
        eventually(lambda: site.agent.sent(job["second"]))
        with other.subscribed("again", again) as events:
            assert state(next(events)["task"]) == "working"
            dead.stop(signal.SIGKILL)
            for text in (once_text, again_text, seen_text, job["second"]):
                site.agent.let_go(text)
            assert state(list(events)[-1]["statusUpdate"]) == "completed"

        first, second = site.agent.sent(again_text)
        assert first["messageId"] == second["messageId"]
        for agent, task, text in (("once", once, once_text), ("again", seen, seen_text)):
            problem = other.ended(agent, task)["metadata"]["dd.problem"]
            assert (problem["type"], problem["effect"]) == ("/problems/run-interrupted", "unknown")
            assert len(site.agent.sent(text)) == 1
        assert other.envelope("flow", job, idempotency_key="k")["payload"]["said"] == "last words"
        assert [len(site.agent.sent(job[step])) for step in ("first", "second")] == [1, 2]
        webhook.until("hook", "run-interrupted")


def test_a_replica_that_was_only_paused_cannot_finish_what_was_taken_over(tmp_path):
    with cluster(tmp_path, 2) as site:
        paused, other = site.every
        once_text, again_text = unique("hold"), unique("hold")
        once = in_thread(lambda: paused.send("once", once_text))
        again = in_thread(lambda: paused.send("again", again_text))
        eventually(lambda: site.agent.sent(once_text) and site.agent.sent(again_text))
        cancelled, cancelled_text = hold(site, paused, "once")
        with paused.paused():
            site.agent.let_go(once_text)  # its answer is there when it wakes
            assert state(other.ask("once", "CancelTask", cancelled)) == "canceled"
            eventually(lambda: len(site.agent.sent(again_text)) == 2 and len(endings(site)) == 2)
        assert slug(once()) == "run-interrupted"
        assert once() == other.ask("once", "GetTask", once())
        eventually(lambda: cancelled_text in site.agent.cancelled())
        assert state(paused.send("once", "it serves again")) == "completed"
        site.agent.let_go(again_text)
        assert state(again()) == "completed"
        assert again_text not in site.agent.cancelled()
        assert set(endings(site).values()) == {1}
        kinds = [h for h in headers_in(site.database) if h["run"] == again()["id"]]
        assert [h["chain"] == kinds[0]["chain"] for h in kinds[:3]] == [True, False, False]


def test_a_replica_that_drains_keeps_its_runs_for_longer_than_the_timeout(tmp_path):
    with cluster(tmp_path, 2, shutdown_grace_s=60) as site:
        leaving, other = site.every
        task, text = hold(site, leaving, "once")
        leaving.process.send_signal(signal.SIGTERM)
        since = sql(site.database, "SELECT now()")[0][0]
        beaten = "SELECT 1 FROM procrastinate_workers WHERE last_heartbeat > %s + interval '7 s'"
        eventually(lambda: sql(site.database, beaten, [since]))
        site.agent.let_go(text)
        assert state(other.ended("once", task)) == "completed"
        assert leaving.process.wait(60) == 0
        assert sql(site.database, "SELECT name FROM dd_replicas") == [(other.name,)]


def test_while_the_database_is_away_calls_get_503_and_then_service_resumes(tmp_path):
    with cluster(tmp_path, 2) as site:
        task, text = hold(site, site.every[0], "once")
        site.postgres.stop()
        for replica in site.every:
            refused = replica.offer("once", "while away")
            assert (refused.status_code, "Retry-After" in refused.headers) == (503, True)
            assert replica.http.get(f"{replica.url}/runs").status_code == 503
            assert replica.http.get(f"{replica.url}/healthz").status_code == 200
            assert not replica.is_ready()
        threading.Event().wait(6)  # every heartbeat is now older than the timeout
        site.postgres.start()
        for replica in site.every:
            eventually(replica.is_ready)
            assert state(replica.send("once", "afterwards")) == "completed"
        threading.Event().wait(2)  # two sweeps, neither of which may take the run
        site.agent.let_go(text)
        assert state(site.every[1].ended("once", task)) == "completed"
        assert site.agent.sent("while away") == []
        assert all(PASSWORD not in replica.log for replica in site.every)


def test_three_replicas_under_load_survive_a_kill_a_pause_and_a_database_crash(tmp_path):
    with cluster(tmp_path, 3) as site, ThreadPoolExecutor(12) as pool:
        killed, paused, steady = site.every
        answered, numbers, done = [], itertools.count(), threading.Event()

        def keep_calling(replica, agent):
            """As a careful caller does: with a key, and again elsewhere if there is no answer."""
            while not done.is_set():
                text = f"slow {agent} {next(numbers)}"
                for asked in itertools.chain([replica], itertools.cycle(site.every)):
                    with suppress(httpx.TransportError):
                        reply = asked.offer(agent, text, key=text)
                        untold = reply.status_code == 500 and "ledger-unavailable" in reply.text
                        if reply.status_code != 503 and not untold:
                            answered.append((agent, text, reply.json()["result"]["task"]))
                            break
                    threading.Event().wait(0.1)

        def go_on(by=40):
            so_far = len(answered)
            eventually(lambda: len(answered) >= so_far + by, timeout=120)

        pairs = list(itertools.product(site.every, ("once", "again"))) * 2
        callers = [pool.submit(keep_calling, *pair) for pair in pairs]
        try:
            go_on()
            held = [hold(site, replica, "once") for replica in (killed, paused)]
            killed.stop(signal.SIGKILL)
            go_on()
            with paused.paused():
                for task, _ in held:
                    assert slug(steady.ended("once", task)) == "run-interrupted"
            go_on()
            site.postgres.stop(crash=True)
            site.postgres.start()
            go_on()
            killed.start()
            go_on()
        finally:
            done.set()
        for caller in callers:
            caller.result()
        eventually(lambda: none_is_working(site), timeout=60)

        for agent, text, task in answered:
            assert killed.ask(agent, "GetTask", task) == task
            if state(task) == "completed":
                assert task["artifacts"][0]["parts"] == [{"text": text}]
            else:
                assert (agent, slug(task)) == ("once", "run-interrupted")
        runs = sql(site.database, "SELECT id FROM dd_runs")
        assert endings(site) == {run: 1 for (run,) in runs} and len(runs) == len(answered) + 2
        repeated = [text for text, times in site.agent.times_sent().items() if times > 1]
        assert all(text.startswith("slow again") for text in repeated)
        receipts = [
            w for *_, task in answered for w in ("--receipt", task["metadata"]["dd.receipt"])
        ]
        verified = steady.command("verify", *receipts)
        assert verified.returncode == 0, verified.stdout + verified.stderr
