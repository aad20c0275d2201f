"""The commands of docs/operations.md, run as they are written, and `store migrate`."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psycopg
import pytest
from pydantic import SecretStr
from support.ledgers import cli, closing, draft, segment_files, store_in, store_on  # noqa: F401
from support.parts import build_conductor
from support.postgres import program, sql
from support.processes import COMMAND, Deployment, environment, eventually
from support.stored_runs import PROFILE, RECORDS, agents, asking

from dd_harness import Settings
from dd_harness.base.errors import HarnessError
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.entries import Draft
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.store import Conflict, Query
from dd_harness.testing import TEST_PRINCIPAL

# ruff: noqa: F811

PAGE = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
PAGE += (Path(__file__).parents[2] / "docs" / "audit.md").read_text()


class Site:
    def __init__(self, folder, **variables):
        pins = {"licences:1": RECORDS}
        self.files = Deployment(folder, profile=PROFILE, sources=pins, projects_dir="projects")
        self.variables = {"DD_RUNS_DIR": str(self.files.runs), **variables}

    def conductor(self):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.variables.items():
                patch.setenv(name, value)
            return build_conductor(Settings.from_env(config=self.files.config), agents())

    def command(self, *arguments):
        return self.files.command(*arguments, **self.variables)

    async def follow(self, heading):
        """Run the commands under a heading of the page."""
        script = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)[1]
        env = environment(DD_CONFIG=self.files.config, **self.variables)
        folders = [Path(sys.executable).parent]
        if "DD_DATABASE_URL" in self.variables:
            folders.append(Path(program("pg_dump")).parent)
        env["PATH"] = ":".join([*map(str, folders), env["PATH"]])
        how = {"cwd": self.files.folder, "env": env, "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, ["sh", "-ec", script], **how)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@asynccontextmanager
async def under_load(conductor):
    async def call():
        while not stop:
            await conductor.invoke(asking("honest"))
            await asyncio.sleep(0.02)

    stop, calling = False, asyncio.gather(call(), call())
    try:
        yield
    finally:
        stop = True
        await calling


@pytest.mark.parametrize("store", ["files", pytest.param("PostgreSQL", marks=pytest.mark.full)])
async def test_a_backup_taken_under_load_restores_and_a_receipt_shows_the_loss(
    tmp_path, request, store
):
    def new_database():
        if store == "PostgreSQL":
            site.variables["DD_DATABASE_URL"] = request.getfixturevalue("postgres").new_database()
            site.variables["DD_KEYS_DIR"] = str(tmp_path / "vault")

    site = Site(tmp_path)
    new_database()
    async with site.conductor() as conductor:
        before = await conductor.invoke(asking("honest"))
        async with under_load(conductor):
            await site.follow(f"Back up {store}")
        after = await conductor.invoke(asking("honest"))
    new_database()
    assert "is intact" in await site.follow(f"Restore {store}")
    assert "it is missing" in site.command("verify", "--receipt", after.receipt).stdout
    async with site.conductor() as conductor:
        assert (await conductor.read(before.id)).receipt == before.receipt
        assert await conductor.parts.store.entries(after.id) == []
        new = await conductor.invoke(asking("honest"))
    done = site.command("verify", "--receipt", before.receipt, "--receipt", new.receipt)
    assert done.returncode == 0, done.stdout


@pytest.mark.full
@pytest.mark.parametrize("outside", [False, True], ids=["keys beside it", "keys elsewhere"])
async def test_a_moved_ledger_is_the_same_ledger(tmp_path, database, outside):
    site = Site(tmp_path, **({"DD_KEYS_DIR": str(tmp_path / "vault")} if outside else {}))
    async with site.conductor() as conductor:
        store = conductor.parts.store
        gone = await conductor.invoke(asking("careless"))
        await erase(store, site.files.runs, Erasure(run=gone.id, reason="asked"), TEST_PRINCIPAL)
        old_receipt = (await conductor.invoke(asking("honest"))).receipt
        await store.rotate_key({}, {})
        await store.append(Draft("note", None, {"keys": ["once"], "counts": {"c": 3}}, {}))
        last = await conductor.invoke(asking("plain"))
        rows, checkpoint = await store.runs(Query()), await store.checkpoint()
    made = site.command("project", "create", "Soil cores")
    assert made.returncode == 0, made.stderr
    projects = site.command("project", "list", "--json").stdout
    site.variables |= {"DD_DATABASE_URL": database, "DD_KEYS_DIR": str(tmp_path / "vault")}
    assert "is intact" in await site.follow("Move from files to PostgreSQL")
    assert sql(database, "TABLE dd_secrets") == []
    with pytest.raises(HarnessError, match="was moved to a database; set DD_DATABASE_URL"):
        store_on(site.files.runs)
    async with site.conductor() as conductor:
        assert [row[1:] for row in await conductor.parts.store.runs(Query())] == [
            r[1:] for r in rows
        ]
        assert (await conductor.read(last.id)).receipt == last.receipt
        assert {entry.body for entry in await conductor.parts.store.entries(gone.id)} == {None}
        assert await conductor.parts.store.counter("c") == 3
        with pytest.raises(Conflict):
            await conductor.parts.store.append(draft("r", keys=["once"]))
        await conductor.invoke(asking("honest"))
    assert "in the database already" in site.command("store", "migrate").stdout
    shutil.rmtree(site.files.runs)
    shutil.rmtree(tmp_path / "projects")
    assert site.command("project", "list", "--json").stdout == projects
    assert (
        site.command("verify", "--receipt", old_receipt, "--checkpoint", checkpoint).returncode == 0
    )
    assert "is intact (4 runs" in await site.follow("Give an auditor the ledger")


async def fill(runs, count):
    async with closing(store_on(runs)) as store:
        await asyncio.gather(*(store.append(draft(f"r{n}", counts={"c": 1})) for n in range(count)))


@pytest.mark.full
def test_a_move_that_is_killed_serves_nobody_and_goes_on(cli, tmp_path, database, monkeypatch):
    asyncio.run(fill(tmp_path, 1500))
    InDatabase(SecretStr(database)).with_tables()
    monkeypatch.setenv("DD_DATABASE_URL", database)
    monkeypatch.setenv("DD_KEYS_DIR", str(tmp_path / "keys"))
    # An open transaction holds the place of entry 1200, so the move stops there.
    with psycopg.connect(database) as obstacle:
        obstacle.execute("INSERT INTO dd_entries VALUES (DEFAULT, 1200, 'main', NULL, '', '')")
        env = environment(
            DD_RUNS_DIR=tmp_path, DD_DATABASE_URL=database, DD_KEYS_DIR=tmp_path / "keys"
        )
        with subprocess.Popen([*COMMAND, "store", "migrate"], env=env) as moving:
            try:
                eventually(lambda: sql(database, "SELECT seq FROM dd_heads") == [(1000,)], 120)
            finally:
                moving.kill()
        obstacle.rollback()
    with pytest.raises(HarnessError, match="half moved"):
        store_in(database)
    with pytest.raises(HarnessError, match="is being moved"):
        store_on(tmp_path)
    assert json.loads(cli(tmp_path, "store", "migrate", "--json").out)["entries"] == 1502
    assert "is intact (1,500 runs" in cli(None, "verify").out
    assert sql(database, "TABLE dd_counters") == [("c", 1500)]


@pytest.mark.full
def test_a_move_that_could_lose_or_fork_a_ledger_is_refused(cli, tmp_path, postgres, monkeypatch):
    def refusal(runs):
        done = cli(runs, "store", "migrate")
        assert done.code == 2
        return done.err

    runs, other, twin = tmp_path / "runs", tmp_path / "other", tmp_path / "twin"
    asyncio.run(fill(runs, 2))
    asyncio.run(fill(other, 2))
    shutil.copytree(runs, twin)
    assert "DD_DATABASE_URL is not set" in refusal(runs)
    monkeypatch.setenv("DD_DATABASE_URL", postgres.new_database())
    assert "DD_KEYS_DIR is not set" in refusal(runs)
    monkeypatch.setenv("DD_KEYS_DIR", str(tmp_path / "vault"))
    assert "there is no ledger" in refusal(tmp_path / "typo")
    held = store_on(runs)
    assert "stop it first" in refusal(runs)
    asyncio.run(held.close())
    (file,) = segment_files(runs)
    whole = file.read_bytes()
    file.write_bytes(whole.replace(b"words", b"wards"))
    assert "does not verify: entry 3" in refusal(runs)
    file.write_bytes(whole + b'{"hash":"torn')
    with monkeypatch.context() as patch:
        patch.setenv("DD_KEYS_DIR", str(other / "keys"))
        assert "another ledger's keys" in refusal(runs)
    assert not (runs / "retired").exists()
    assert cli(runs, "store", "migrate").code == 0
    assert "holds another ledger" in refusal(other)
    asyncio.run(fill(twin, 1))
    assert "gone on differently" in refusal(twin)
    monkeypatch.setenv("DD_DATABASE_URL", postgres.new_database())
    assert "was moved to a database, and this is another" in refusal(runs)


@pytest.mark.full
def test_a_move_finishes_an_erasure_that_a_crash_cut_short(cli, tmp_path, database, monkeypatch):
    async def erase_first():
        async with closing(store_on(tmp_path)) as store:
            await store.erase(["r0"], [], {}, {})

    asyncio.run(fill(tmp_path, 1))
    (file,) = segment_files(tmp_path)
    before = file.read_bytes()
    asyncio.run(erase_first())
    file.write_bytes(before + file.read_bytes()[len(before) :])
    monkeypatch.setenv("DD_DATABASE_URL", database)
    monkeypatch.setenv("DD_KEYS_DIR", str(tmp_path / "keys"))
    assert cli(tmp_path, "store", "migrate").code == 0
    assert cli(None, "verify").out.endswith("(1 run, 4 entries, 1 erased)\n")
