"""Projects, releases and evaluations on two servers that share a database and nothing else."""

import asyncio
import json
import shutil
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from pydantic import SecretStr
from support.doubles import serving
from support.issuer import issuer
from support.processes import COMMAND, ROOT, environment, eventually, keys_of
from support.releasing import Place, Question, Releasing, cases, question, records

import dd_sdk
from dd_harness.base.errors import HarnessError

pytestmark = pytest.mark.full

PROFILE = {"profile_id": "test", "agents": {"atlas": "advise"}}
WHY = {"reason": "It went wrong."}
asked = Counter()


@dd_sdk.agent("atlas", grounding_mode="retrieval")
async def stalling(question: Question, run: dd_sdk.Run) -> Place | dd_sdk.Answer:
    """Names a country's capital, unless it is told to stall."""
    asked[question.text] += 1
    if question.text.startswith("stall"):
        await asyncio.sleep(600)
    hits = await run.search("atlas", question.text, limit=1)
    return Place(capital=hits[0].content["capital"], grounded_on=[hits[0].reference])


def sql(*statement):
    from support import postgres

    return postgres.sql(*statement)


class Replica(Releasing):
    def send(self, who, path, body=None):
        headers = {"Authorization": f"Bearer {self.token(who)}"}
        method = "GET" if body is None else "POST"
        return httpx.request(method, self.url + path, json=body, headers=headers, timeout=90)

    def do(self, who, path, body=None):
        reply = self.send(who, path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def ask(self, **more):
        headers = {"Authorization": f"Bearer {self.token('rita')}"}
        return self.envelope("atlas", question("Australia"), headers=headers, **more)

    def ready(self, version=None):
        """A release that has passed: the files, or the current one under a new profile."""
        body = {"base": "current", "profile": PROFILE | {"version": version}} if version else {}
        release = self.do("sam", "/releases", body)["id"]
        assert self.do("sam", f"/releases/{release}/evaluate", {})["passed"]
        return release

    def publish(self, release):
        return self.do("pat", f"/releases/{release}/publish", {})["release"]

    def report(self, evaluation):
        return self.do("sam", f"/evaluations/{evaluation}")

    def run(self, who, *arguments):
        done = self.command(*arguments, "--json", DD_TOKEN=self.token(who))
        assert done.stdout, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def replica(tmp_path_factory, postgres):
    """Makes a deployment with files of its own."""
    database = postgres.new_database()
    with issuer() as provider, serving(lambda url: dd_sdk.asgi_app(stalling)) as url:

        def make(database_url=database):
            settings = (
                {"database_url": database_url, "replica_timeout_s": 4} if database_url else {}
            )
            made = Replica(tmp_path_factory.mktemp("replica"), provider, url=url, **settings)
            made.database = database_url
            return made

        yield make


@pytest.fixture(scope="module")
def pair(replica):
    with replica() as one, replica() as two:
        yield one, two


@pytest.fixture
def one(pair):
    yield pair[0]
    pair[0].send("pat", "/releases/current/rollback", WHY | {"withdraw": True})


@pytest.fixture
def two(pair):
    return pair[1]


def test_both_write_one_project_at_once_and_its_chain_holds(one, two):
    id = one.do("rita", "/projects", {"title": "Tides"})["id"]

    def write(n):
        return (one, two)[n % 2].do("rita", f"/projects/{id}/fields", {"fields": {f"f{n}": "x"}})

    with ThreadPoolExecutor(8) as pool:
        answered = {event["hash"] for event in pool.map(write, range(60))}
    part = one.do("rita", f"/projects/{id}/parts", {"files": [{"path": "a", "size": 1}]})["sha256"]
    two.do("rita", f"/projects/{id}/inventories", {"name": "raw", "parts": [part]})
    run = two.ask(project=id)["invocation_id"]
    history, shown = (one.do("rita", f"/projects/{id}{path}") for path in ("/events", ""))
    assert (history["verified"], history["runs_checked"]) == (True, 1)
    assert {event["hash"] for event in history["events"][1:-1]} == answered
    assert (len(shown["fields"]), shown["runs"][0]["invocation_id"]) == (61, run)
    assert not list(one.folder.rglob("events"))


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ("UPDATE dd_project_events SET line = line || ' ' WHERE seq = 2 AND", "event 2: "),
        ("DELETE FROM dd_project_events WHERE seq = 2 AND", "entry 3 stands where entry 2 should"),
        ("UPDATE dd_project_blobs SET data = data || ' ' WHERE", "does not match its hash"),
        ("DELETE FROM dd_project_blobs WHERE", "it is not in the database"),
    ],
)
def test_a_changed_or_missing_row_is_a_finding(one, change, found):
    id = one.do("rita", "/projects", {"title": "T"})["id"]
    for name in "ab":
        added = {"name": name, "files": [{"path": name, "size": 1}]}
        one.do("rita", f"/projects/{id}/inventories", added)
    sql(one.database, f"{change} project = %s", [id])
    assert found in one.do("rita", f"/projects/{id}/events")["findings"][0]


def test_the_next_call_on_the_other_replica_runs_under_each_switch(one, two):
    first = one.publish(two.ready(11))
    assert two.ask()["release"] == first
    second = two.publish(one.ready(12))
    assert one.ask()["release"] == second
    one.do("pat", f"/releases/{second}/rollback", WHY)
    assert two.ask()["release"] == first
    two.do("pat", f"/releases/{first}/rollback", WHY | {"withdraw": True})
    assert "release" not in one.ask()


def test_of_two_publishers_on_two_replicas_one_wins(one, two):
    rivals = [(one, one.ready(21)), (two, two.ready(22))]
    with ThreadPoolExecutor(2) as pool:
        sent = [pool.submit(at.send, "pat", f"/releases/{id}/publish", {}) for at, id in rivals]
    won, lost = sorted((each.result() for each in sent), key=lambda reply: reply.status_code)
    assert (won.status_code, lost.status_code) == (200, 409)
    assert one.ask()["release"] == two.ask()["release"] == won.json()["release"]


def test_a_release_s_data_reaches_replicas_that_never_had_it(one, two, replica):
    padding = [{"id": f"Pad{n}", "capital": "x", "note": "y" * 2**16} for n in range(70)]
    one.pin([*records("Canberra"), *padding])
    release = one.publish(one.ready())
    one.pin(records())
    assert two.ask()["payload"]["capital"] == "Canberra"
    [kept] = (path for path in (two.runs / "released").iterdir() if path.stat().st_size > 2**22)
    kept.write_bytes(b"spoilt")
    two.do("ada", "/admin/reload", {})
    with replica() as new:
        for answer in (two.ask(), new.ask()):
            assert (answer["release"], answer["payload"]["capital"]) == (release, "Canberra")


def test_a_replica_replays_the_runs_of_a_release_that_it_never_loaded(one, replica):
    one.pin(records("Cairns"))
    one.publish(one.ready())
    one.pin(records())
    one.ask()
    one.do("pat", "/releases/current/rollback", WHY | {"withdraw": True})
    with replica() as new:
        tried = new.do("sam", "/profile/replay", {"profile": PROFILE | {"version": 1}, "runs": 1})
        assert [b"Cairns" in kept.read_bytes() for kept in new.runs.glob("released/*")] == [True]
    assert (tried["same"], tried["unreplayable"]) == (1, 0)


def test_a_replica_that_cannot_load_the_release_fails_closed_until_it_can(one, two):
    one.pin(records("Perth"))
    release = one.ready()
    name = one.do("sam", f"/releases/{release}")["manifest"]["sources"]["sources"][0]["sha256"]
    sql(one.database, "UPDATE dd_released SET data = data || ' ' WHERE name = %s", [name])
    one.publish(release)
    refused, unready = two.send("rita", "/runs"), httpx.get(f"{two.url}/readyz")
    assert (refused.status_code, unready.status_code) == (503, 503)
    with pytest.raises(AssertionError, match="release-unavailable"):
        two.ask()
    why = f"the database has no whole copy of released/{name}"
    assert "cannot load the release" in unready.json()["detail"]
    assert why in two.log and why not in refused.text
    assert one.do("sam", "/releases", {})["id"] == release  # proposing it again mends the copy
    one.pin(records())
    eventually(lambda: httpx.get(f"{two.url}/readyz").is_success)
    assert two.ask()["payload"]["capital"] == "Perth"


def test_the_route_reloads_every_replica_and_a_signal_only_its_own(one, two):
    def versions():
        return [each.ask()["policy_bundle_ref"].rpartition("@v")[2] for each in (one, two)]

    assert versions() == ["1", "1"]
    for each in (one, two):
        each.edit("profile.yaml", version=2)
    one.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded under profile:test@v2" in one.log)
    assert versions() == ["2", "1"]
    one.do("ada", "/admin/reload", {})
    assert versions() == ["2", "2"]
    one.edit("profile.yaml", version=3)
    two.edit("profile.yaml", version=3, agnets={})
    one.do("ada", "/admin/reload", {})
    assert versions() == ["3", "2"] and "the old configuration stays" in two.log
    two.write("profile.yaml", PROFILE | {"version": 3})


def stalling_cases(text):
    stalls = {"id": "stalls", "input": question(text), "expect": {"outcome": "succeeded"}}
    return cases() | {"name": text, "cases": [*cases()["cases"], stalls]}


@contextmanager
def evaluating(there, watcher, text, path="/evaluations"):
    """Gives the id, once `watcher` reports that all but the stalled case are done, and the call."""
    body = {"dataset": stalling_cases(text)} if path == "/evaluations" else {}
    pool = ThreadPoolExecutor(1)
    call = pool.submit(there.send, "sam", path, body)
    try:
        yield under_way(watcher, text), call
    finally:
        pool.shutdown(wait=False)


def under_way(watcher, text):
    def stalled():
        listed = watcher.do("sam", "/evaluations")["items"]
        found = (e["id"] for e in listed if (e["dataset"]["name"], e["done"]) == (text, 2))
        return asked[text] and next(found, None)

    return eventually(stalled, timeout=90)


def test_another_replica_reports_an_evaluation_s_progress_and_cancels_it(one, two):
    with evaluating(one, two, "stall to cancel") as (id, call):
        jobs = "SELECT args FROM procrastinate_jobs WHERE task_name = 'evaluation'"
        assert sql(one.database, jobs) == [({"evaluation": id},)]
        assert two.run("sam", "eval", "show", id)["state"] == "running"
        report = two.do("sam", f"/evaluations/{id}/cancel", {})
        assert report["reasons"] == ["interrupted after 2 of 3 cases: it was cancelled"]
        assert call.result().json() == report
    eventually(lambda: not sql(one.database, jobs))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_gate_of_a_lost_replica_is_ended_by_another_and_calls_nothing_twice(two, replica, how):
    text = f"stall until {how.name}"
    with replica() as lost:
        lost.write("cases.yaml", stalling_cases(text))
        release = lost.do("sam", "/releases", {"profile": PROFILE | {"version": 30 + how}})["id"]
        with evaluating(lost, two, text, f"/releases/{release}/evaluate") as (id, call):
            lost.process.send_signal(how)
            try:
                eventually(lambda: two.report(id)["ended"], timeout=90)
            finally:
                lost.process.send_signal(signal.SIGCONT)
            report = two.report(id)
            if how == signal.SIGSTOP:
                assert call.result().json()["report"] == report
    assert (report["state"], report["passed"], asked[text]) == ("interrupted", False, 1)
    assert "did not pass" in two.send("pat", f"/releases/{release}/publish", {}).text


def test_an_evaluation_that_loses_the_database_ends_and_the_next_one_runs(one, two, postgres):
    text = "stall until the database goes"
    with evaluating(one, two, text) as (id, call):
        postgres.stop(crash=True)
        try:
            assert call.result(90).status_code == two.send("rita", "/projects").status_code == 503
        finally:
            postgres.start()
    eventually(lambda: two.send("sam", f"/evaluations/{id}").json().get("ended"), timeout=90)
    assert (two.report(id)["state"], asked[text]) == ("interrupted", 1)
    eventually(lambda: httpx.get(f"{one.url}/readyz").is_success)
    assert one.do("sam", "/evaluations", {"dataset": cases() | {"name": "next"}})["passed"]


@pytest.mark.parametrize("how", ["killed", "cancelled"])
def test_a_command_s_evaluation_runs_until_it_is_killed_or_cancelled(replica, database, how):
    here, text = replica(database), f"stall until {how}"
    here.write("set.yaml", stalling_cases(text))
    variables = environment(DD_CONFIG=here.config, DD_TOKEN=here.token("sam"))
    arguments = [*COMMAND, "eval", "run", here.folder / "set.yaml"]
    with subprocess.Popen(arguments, env=variables) as process:
        try:
            eventually(lambda: asked[text], timeout=90)
            [running] = here.run("sam", "eval", "list")
            assert running["state"] == "running"
            if how == "cancelled":
                here.run("sam", "eval", "cancel", running["id"])
                assert process.wait(60) == 1
        finally:
            process.kill()
    eventually(lambda: here.run("sam", "eval", "show")["state"] == "interrupted", timeout=90)


def test_commands_publish_with_no_server_and_a_new_replica_starts_under_it(replica, database):
    here = replica(database)
    here.pin(records("Hobart"))
    release = here.run("sam", "release", "propose")["id"]
    assert here.run("sam", "release", "evaluate", release)["passed"]
    here.run("pat", "release", "publish", release)
    with replica(database) as new:
        assert new.ask()["payload"]["capital"] == "Hobart"


def test_moving_projects_resumes_and_refuses_the_damaged_and_the_diverged(database, tmp_path):
    from dd_harness.domain.principal import Principal
    from dd_harness.ledger.postgres.database import Database
    from dd_harness.projects import service
    from dd_harness.projects.postgres import move_projects
    from dd_harness.settings import Settings, open_projects

    folder, me = tmp_path / "projects", Principal("urn:example:researcher", "Ada")
    shutil.copytree(ROOT / "tests/fixtures/v1/projects", folder)
    [id] = (path.name for path in folder.iterdir())
    log = folder / id / "events/000000000001.jsonl"
    here = open_projects(Settings(projects_dir=folder))
    there = open_projects(Settings(runs=tmp_path / "runs", database_url=database))

    def move():
        return move_projects(folder, Database(SecretStr(database)))

    def describe(projects, creator):
        return projects.describe(me, id, service.NewFields(fields={"creator": creator}), None)

    whole = log.read_bytes()
    log.write_bytes(whole.replace(b"coast", b"toast"))
    with pytest.raises(HarnessError, match="is damaged: event 3"):
        move()
    log.write_bytes(whole + b'{"hash":"cut sh')
    assert move() == 1
    sql(database, "DELETE FROM dd_project_blobs WHERE digest < '5'")
    head = describe(here, "Bo")["hash"]
    assert move() == move() == 1
    assert asyncio.run(there.history(me, id, service.KeptHead(head=head), None))["verified"]
    describe(here, "Cy")
    describe(there, "Di")
    with pytest.raises(HarnessError, match="has gone on differently"):
        move()


def test_a_migrated_deployment_starts_under_its_release_with_none_of_its_files(replica, database):
    old = replica(None)
    old.pin(records("Darwin"))
    with old:
        release = old.publish(old.ready())
    moved = old.command("store", "migrate", DD_DATABASE_URL=database, DD_KEYS_DIR=keys_of(database))
    assert moved.returncode == 0, moved.stderr
    with replica(database) as new:
        assert (new.ask()["release"], new.ask()["payload"]["capital"]) == (release, "Darwin")
