"""The database fails, or a replica dies, at the worst moment of some background work."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import psycopg
import pytest
from support.doubles import serving
from support.issuer import issuer
from support.postgres import sql
from support.processes import environment, eventually
from support.replicas import cluster, hold, in_thread, state, unique
from transport.a2a.peers import Webhook

pytestmark = pytest.mark.full

OURS = "FROM pg_stat_activity WHERE application_name = 'dd-harness'"
APPROVAL = {
    "agents": {"once": "deposit", "again": "advise", "flow": "advise"},
    "actions_requiring_approval": ["deposit"],
}
PROGRAM = """
import asyncio, sys
from dd_harness import Settings, build_conductor

async def main():
    async with build_conductor(Settings.from_env()):
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@contextmanager
def own_process(replica):
    """A user's program with a replica's files. Its conductor is open until its input ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    variables = environment(DD_CONFIG=replica.config)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=variables, **pipes) as program:
        try:
            assert program.stdout.readline()
            yield program
        finally:
            program.kill()


def no_jobs(site):
    return not sql(site.database, "SELECT 1 FROM procrastinate_jobs")


@contextmanager
def locked(site, table):
    """Statements on the table wait. It gives a function that finds their backends."""
    with psycopg.connect(site.database) as connection:
        connection.execute(f"LOCK TABLE {table}")
        waiting = f"SELECT pid {OURS} AND wait_event_type = 'Lock' AND query LIKE %s"
        yield lambda words: sql(site.database, waiting, [f"%{words}%"])


def drop(site, backends):
    for backend in backends:
        sql(site.database, "SELECT pg_terminate_backend(%s, 30000)", backend)


def keep_dropping(site, waiting, seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        drop(site, waiting(""))


def test_a_conductor_with_no_address_leaves_jobs_to_a_server(tmp_path):
    with issuer() as provider, cluster(tmp_path, 1, profile=APPROVAL, **provider.settings) as site:
        (server,), said = site.every, {"decision": "approve", "reason": "Fine."}
        ada, sam = provider.headers("ada"), provider.headers("sam", roles=["steward"])
        with own_process(server):
            for _ in range(8):
                task = server.send("once", unique("hello"), headers=ada)
                review = f"{server.url}/reviews/{task['id']}"
                server.http.post(review, json=said, headers=sam).raise_for_status()
                server.ended("once", task, ada)
        assert sql(site.database, "SELECT DISTINCT replica FROM dd_runs") == [(server.name,)]


@pytest.mark.parametrize("table", ["procrastinate_jobs", "dd_keys"])
def test_a_push_outlasts_connections_that_are_lost_before_it_is_queued(tmp_path, table):
    webhook = Webhook()
    with serving(webhook.app), cluster(tmp_path, 1, push_hosts=["127.0.0.1"]) as site:
        pushed = {"taskPushNotificationConfig": {"url": f"{webhook.url}/hook"}}
        _, text = hold(site, site.every[0], "once", **pushed)
        eventually(lambda: webhook.bodies("hook") and no_jobs(site))
        with locked(site, table) as waiting:
            site.agent.let_go(text)
            keep_dropping(site, waiting, 3)
        webhook.until("hook", "completed")


def test_a_push_outlasts_connections_that_are_lost_between_its_attempts(tmp_path):
    webhook = Webhook()
    with serving(webhook.app), cluster(tmp_path, 1, push_hosts=["127.0.0.1"]) as site:
        webhook.statuses["hook"] = [503, 503]
        pushed = {"taskPushNotificationConfig": {"url": f"{webhook.url}/hook"}}
        hold(site, site.every[0], "once", **pushed)
        eventually(lambda: len(webhook.bodies("hook")) >= 2)
        with locked(site, "dd_keys") as waiting:
            keep_dropping(site, waiting, 4)
        first = webhook.bodies("hook")[0]
        eventually(lambda: webhook.bodies("hook").count(first) > 2)


def test_a_workflow_that_an_outage_cut_off_goes_on_on_another_replica(tmp_path):
    with cluster(tmp_path, 2, shutdown_grace_s=120) as site:
        first, other = site.every
        job = {"schema_class": "Job", "first": unique("hello"), "second": unique("hold")}
        cut_off = in_thread(lambda: first.rpc("SendMessage", flow(job)))
        eventually(lambda: site.agent.sent(job["second"]))
        hold(site, first, "once")
        first.process.send_signal(signal.SIGTERM)  # it lives on, and leaves jobs to the other
        eventually(lambda: not first.is_ready())
        site.postgres.stop()
        site.agent.let_go(job["second"])
        assert "error" in cut_off()
        site.postgres.start()
        eventually(other.is_ready)
        envelope = other.envelope("flow", job, idempotency_key="k")
        assert envelope.get("payload", {}).get("said") == "last words", envelope


def test_an_outage_while_the_agent_works_names_the_run_and_a_retry_does_not_act(tmp_path):
    with cluster(tmp_path, 2) as site:
        first, other = site.every
        texts = {name: unique("hold") for name in ("once", "again", "streamed")}

        def send(replica, name):
            message = {"messageId": name, "role": "ROLE_USER", "parts": [{"text": texts[name]}]}
            if name == "streamed":
                return replica.post("once", "SendStreamingMessage", {"message": message})
            return replica.post(name, "SendMessage", {"message": message})

        def last_said(reply):
            return json.loads(reply.text.strip().rpartition("data: ")[2])

        calls = {name: in_thread(partial(send, first, name)) for name in texts}
        eventually(lambda: all(map(site.agent.sent, texts.values())))
        site.postgres.stop()
        for text in texts.values():
            site.agent.let_go(text)
        replies = {name: reply() for name, reply in calls.items()}
        about = {name: last_said(r)["error"]["data"][0]["metadata"] for name, r in replies.items()}
        assert {name: (one["effect"], one["retryable"]) for name, one in about.items()} == {
            "once": ("unknown", "false"),
            "again": ("unknown", "true"),
            "streamed": ("unknown", "false"),
        }
        assert (replies["once"].status_code, replies["again"].status_code) == (500, 503)
        assert "Retry-After" not in replies["once"].headers
        for replica in site.every:
            assert "error" in send(replica, "once").json()

        site.postgres.start()
        for replica in (other, first):
            eventually(replica.is_ready)
            task = send(replica, "once").json()["result"]["task"]
            assert task["id"] == about["once"]["dd.invocation_id"]
            problem = task["metadata"]["dd.problem"]
            assert (problem["effect"], problem["retryable"]) == ("unknown", False)
            assert about["streamed"]["dd.invocation_id"] in send(replica, "streamed").text
        assert [len(site.agent.sent(texts[name])) for name in ("once", "streamed")] == [1, 1]


def flow(job):
    data = {"agent_id": "flow", "input": job, "idempotency_key": "k"}
    return {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"data": data}]}}


def test_a_workflow_goes_on_though_the_replica_that_ended_its_step_died(tmp_path):
    with cluster(tmp_path, 2, profile=APPROVAL) as site:
        dying, other = site.every
        task = dying.task("flow", {"schema_class": "Job", "first": "a", "second": "b"})
        step = {"id": task["metadata"]["dd.review"]["invocation_id"]}
        eventually(lambda: no_jobs(site))
        with locked(site, "procrastinate_jobs") as waiting:
            assert state(dying.ask("once", "CancelTask", step)) == "canceled"
            deferring = eventually(lambda: waiting("defer_jobs"))
            dying.stop(signal.SIGKILL)
            drop(site, deferring)
        eventually(lambda: state(other.ask("flow", "GetTask", task)) != "auth_required")


def test_a_replica_that_wakes_to_a_refused_release_logs_no_traceback(tmp_path):
    with cluster(tmp_path, 2) as site:
        paused, other = site.every
        task, text = hold(site, paused, "once")
        with paused.paused():
            site.agent.let_go(text)
            other.ended("once", task)
        assert state(paused.send("once", "it serves again")) == "completed"
        assert "Traceback" not in paused.log
