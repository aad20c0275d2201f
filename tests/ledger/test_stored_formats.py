"""What each release stored opens whole. Nothing in tests/fixtures is ever written again."""

import hashlib
import json
import shutil
from contextlib import asynccontextmanager
from importlib.resources import files

import httpx
import pytest
from support import second_verifier
from support.parts import build_conductor
from support.processes import ROOT, command
from support.releasing import atlas, question

from dd_harness import Principal, Request, Settings
from dd_harness.server import build_app
from dd_harness.testing import ScriptedAgent
from dd_harness.transport.http import Site

FIXTURE = ROOT / "tests/fixtures/v1/deployment"


class ByName:
    """A token is the person's name. The profile gives the roles."""

    async def authenticate(self, token):
        return Principal(f"urn:example:{token}", token, assurance="authenticated")

    def security_schemes(self):
        return {}


@asynccontextmanager
async def opened(folder, *agents):
    """With no upkeep, which would let the runs that wait expire."""
    settings = Settings.from_env(config=folder / "harness.yaml")
    others = agents or [ScriptedAgent(name, "Fine.") for name in ("plain", "depositor")]
    conductor = build_conductor(settings, [atlas, *others])
    transport = httpx.ASGITransport(
        build_app(Site(conductor.parts, ByName(), "http://h", settings))
    )

    async def ask(who, path, body=None):
        request = httpx.Request(
            "GET" if body is None else "POST",
            f"http://h{path}",
            json=body,
            headers={"Authorization": f"Bearer {who}"},
        )
        reply = await transport.handle_async_request(request)
        assert reply.status_code == 200, await reply.aread()
        return json.loads(await reply.aread())

    try:
        yield conductor, ask
    finally:
        await conductor.close()


def lacking(now, then, place=""):
    """Where an answer no longer says what it said. It may say more."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [p for key in then for p in lacking(now.get(key), then[key], f"{place}/{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return [p for n, item in enumerate(then) for p in lacking(now[n], item, f"{place}/{n}")]
    return [] if now == then else [place]


@pytest.fixture
def stored():
    return FIXTURE


@pytest.fixture(params=["files", pytest.param("database", marks=pytest.mark.full)])
def folder(request, tmp_path, stored):
    folder = shutil.copytree(stored, tmp_path / "deployment")
    if request.param == "database":
        with (folder / "harness.yaml").open("a") as settings:
            settings.write(f"database_url: {request.getfixturevalue('database')}\nkeys_dir: keys\n")
        moved = command("store", "migrate", DD_CONFIG=folder / "harness.yaml")
        assert moved.returncode == 0, moved.stderr
        shutil.rmtree(folder / "runs")
    return folder


async def test_the_ledger_gives_the_same_answers_and_goes_on(folder):
    answers = json.loads((folder / "answers.json").read_text(encoding="utf-8"))
    receipts = (folder / "receipts.txt").read_text().split()
    rita = await ByName().authenticate("rita")
    async with opened(folder) as (conductor, ask):
        for answer in answers:
            assert lacking(await ask(*answer["asked"]), answer["said"]) == [], answer["asked"]
        first = await conductor.invoke(Request("atlas", question("Land0"), "first"), rita)
        new = await conductor.invoke(Request("atlas", question("Land1")), rita)
    assert first.document == answers[0]["said"]["envelope"]
    published = next(a["said"]["items"] for a in answers if a["asked"][1] == "/releases")
    assert (new.document["payload"]["capital"], new.document["release"]) == (
        "Town1",
        published[0]["id"],
    )
    kept = [word for receipt in (*receipts, new.receipt) for word in ("--receipt", receipt)]
    for asked in (["verify", *kept], ["runs", "replay", first.id]):
        done = command(*asked, DD_CONFIG=folder / "harness.yaml")
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("stored", [ROOT / "tests/fixtures/v2/deployment"], ids=["v2"])
async def test_tool_calls_claims_turns_and_tallies_read_as_they_did(folder):
    answers = json.loads((folder / "answers.json").read_text(encoding="utf-8"))
    async with opened(folder, ScriptedAgent("talk", "Fine.")) as (_, ask):
        for answer in answers:
            assert lacking(await ask(*answer["asked"]), answer["said"]) == [], answer["asked"]
    receipts = (folder / "receipts.txt").read_text().split()
    kept = [word for receipt in receipts for word in ("--receipt", receipt)]
    keys = command("store", "keys", DD_CONFIG=folder / "harness.yaml").stdout
    (folder / "jwks.json").write_text(keys)
    export = ["--export", folder / "runs.csv", "--jwks", folder / "jwks.json"]
    for asked in (["verify", *kept], ["verify", *export], ["runs", "replay"]):
        done = command(*asked, DD_CONFIG=folder / "harness.yaml")
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_ledger_is_in_the_documented_format():
    _, hashes, _ = second_verifier.check_ledger(FIXTURE / "runs")
    assert len(hashes) == 59


def test_no_released_migration_has_changed():
    """A database has run them already, so a change must be a new one."""
    migrations = files("dd_harness.ledger.postgres") / "migrations"
    listed = ROOT.glob("tests/fixtures/*/migrations.sha256")
    for line in "".join(file.read_text() for file in listed).splitlines():
        digest, name = line.split()
        assert hashlib.sha256((migrations / name).read_bytes()).hexdigest() == digest, name
