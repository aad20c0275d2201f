"""After an erasure no file and no table holds the person's text, and a wrong id is no success."""

import asyncio
import json
import sqlite3
import zipfile
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from support.issuer import issuer
from support.ledgers import draft, segment_files, store_on, stored
from support.postgres import sql
from support.releasing import Releasing, atlas, question
from support.stored_runs import asking, conductor_on

from dd_harness.base.clock import stamp
from dd_harness.ledger.entries import Head, seal
from dd_harness.ledger.erasure import Erasure, erase
from dd_harness.ledger.runs_directory import crate_path
from dd_harness.ledger.verify import audit
from dd_harness.ledger.view import owner_of, tenant_of
from dd_harness.releases import evaluations
from dd_harness.testing import TEST_PRINCIPAL

WORD = "Quokkaberry"
ALICE = replace(TEST_PRINCIPAL, id="https://id.test/alice", name="Alice Ng")


def contents(path):
    yield path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    if path.read_bytes().startswith(b"SQLite format 3"):  # a value may be split over pages
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
            for (table,) in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'"):
                yield repr(db.execute(f'SELECT * FROM "{table}"').fetchall()).encode()


def holding(folder, text, database=None):
    """The names of the files and tables that hold a text."""
    found = set()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with suppress(FileNotFoundError):  # a checkpoint on its way to its name
            if any(text.encode() in content for content in contents(path)):
                found.add(path.relative_to(folder).parts[0])
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    for (table,) in sql(database, tables) if database else ():
        if text in repr(sql(database, f'SELECT * FROM "{table}"')):
            found.add(table)
    return found


@pytest.fixture(scope="module")
def provider():
    with issuer() as running:
        yield running


@pytest.fixture
def deployment(request, tmp_path, provider):
    settings = {"write_crate": True}
    if getattr(request, "param", None) == "database":
        settings = {"database_url": request.getfixturevalue("database"), "keys_dir": "keys"}
    made = Releasing(
        tmp_path, provider, oidc_tenant_claim="org", release_tenant="north", **settings
    )
    made.holding = lambda text: holding(made.runs, text, settings.get("database_url"))
    return made


async def erasing(people, who, **more):
    runs = (await people.do("ada", "/runs"))["items"]
    ids = {one["name"]: one["principal_id"] for run in runs if (one := run["acting_for"])}
    chosen = {"principal": ids[who]}
    return await people.do("ada", "/admin/erase", chosen | {"reason": "Asked."} | more)


async def with_cases(people):
    """A release to evaluate, with a failing case from each of two people."""
    await people.release()
    await people.decide(await people.correct(f"Australia {WORD}", WORD, "rosalind", comment=WORD))
    await people.decide(await people.correct("Australia Wombat", "Wombat", "rob"))
    people.deployment.edit("profile.yaml", version=2)
    return await people.propose()


@pytest.mark.parametrize(
    "deployment", ["files", pytest.param("database", marks=pytest.mark.full)], indirect=True
)
async def test_no_file_or_table_keeps_an_erased_persons_text(deployment):
    async with deployment.running(atlas) as people:
        before = (await people.evaluate(await with_cases(people)))["report"]
        assert WORD in json.dumps(before) and deployment.holding(WORD)
        would = await erasing(people, "rosalind", dry_run=True)
        assert await people.do("sam", f"/evaluations/{before['id']}") == before
        done = await erasing(people, "rosalind")
        assert (done["erased"], done["runs"], done["spared"]) == (3, would["runs"], 0)
        assert deployment.holding(WORD) == deployment.holding("rosalind") == set()

        after = await people.do("sam", f"/evaluations/{before['id']}")
        assert after | {"cases": None} == before | {"cases": None}
        changed = [
            new for old, new in zip(before["cases"], after["cases"], strict=True) if old != new
        ]
        assert [case["candidate"]["misses"][0]["expected"] for case in changed] == ["(erased)"]
        assert "Wombat" in json.dumps(after)
        await erasing(people, "rob")
        assert deployment.holding("Wombat") == set()
        assert (await people.do("sam", f"/evaluations/{before['id']}"))["total"] == before["total"]
    assert deployment.holding(WORD) == set()
    assert deployment.command("verify").returncode == 0


@pytest.mark.parametrize("by", ["principal", "age"])
async def test_the_cases_of_an_evaluation_go_with_whoever_ran_it(deployment, by):
    case = {"id": "one", "input": question(f"Land0 {WORD}"), "expect": {"payload": {"a": WORD}}}
    deployment.write("cases.yaml", {"agent": "atlas", "cases": [case]})
    async with deployment.running(atlas) as people:
        report = (await people.evaluate(await people.propose()))["report"]
        assert WORD in json.dumps(report)
        chosen = {"principal": report["by"]["principal_id"]}
        chosen = (chosen if by == "principal" else {"before": stamp()}) | {"reason": "Asked."}
        assert (await people.send("ada@south", "/admin/erase", chosen)).json().get("erased", 0) == 0
        assert (await people.do("ada", "/admin/erase", chosen))["erased"] == 1
    assert deployment.holding(WORD) == set()


async def test_an_evaluation_under_way_spares_the_run_and_one_cut_off_loses_its_copies(
    deployment, monkeypatch
):
    reached, go_on = asyncio.Event(), asyncio.Event()

    async def killed(store, report):
        reached.set()
        await go_on.wait()
        return report

    async with deployment.running(atlas) as people:
        release = await with_cases(people)
        monkeypatch.setattr(evaluations, "record_end", killed)
        monkeypatch.setattr(evaluations, "end_if_open", lambda *_: asyncio.sleep(0))
        evaluating = asyncio.create_task(people.evaluate(release))
        await reached.wait()
        done = await erasing(people, "rosalind")
        go_on.set()
        await evaluating
        assert (done["erased"], "is using it" in done["spared_runs"][0]["why"]) == (0, True)
        assert (await erasing(people, "rosalind"))["spared"] == 0
        assert deployment.holding(WORD) == set()
        assert deployment.holding("Wombat")


async def test_an_evaluation_that_read_a_case_just_before_its_erasure_keeps_nothing(
    deployment, monkeypatch
):
    record_start = evaluations.record_start

    async def after_an_erasure(*arguments):
        assert (await erasing(people, "rosalind"))["erased"] == 1
        await record_start(*arguments)

    async with deployment.running(atlas) as people:
        release = await with_cases(people)
        monkeypatch.setattr(evaluations, "record_start", after_an_erasure)
        await people.evaluate(release)
    assert deployment.holding(WORD) == set()


async def tear(runs, run, text, who):
    """Leave the first line of a run cut short, as a crash would."""
    await (store := store_on(runs)).close()
    facts = {"owner": owner_of(store.keys, who), "tenant": tenant_of(store.keys, who)}
    with segment_files(runs)[-1].open("ab") as file:
        file.write(seal(draft(run, text, **facts), "main", Head(), stamp())[1][:-2])


@pytest.mark.parametrize("chosen", [["--principal", ALICE.id], ["hers"], ["--older-than", "0s"]])
def test_a_torn_line_goes_though_it_is_all_there_is_of_a_person(cli, tmp_path, chosen):
    asyncio.run(tear(tmp_path, "hers", WORD, ALICE))
    asyncio.run(tear(tmp_path, "his", "Wombat", replace(ALICE, tenant="south")))
    command = ("runs", "erase", *chosen, "--reason", "Asked.")
    assert "would erase" in cli(*command, "--dry-run", DD_RUNS_DIR=tmp_path).out
    assert holding(tmp_path, WORD) == {"torn"}
    done = cli(*command, DD_RUNS_DIR=tmp_path)
    assert (done.code, "torn line" in done.out, holding(tmp_path, WORD)) == (0, True, set())
    assert bool(holding(tmp_path, "Wombat")) == ("--older-than" not in chosen)
    assert stored(tmp_path)[-1]["header"]["kind"] == "erasure"
    assert audit(tmp_path).findings == []


async def test_a_crate_that_a_kill_left_goes_at_the_next_start_or_erasure(tmp_path):
    def leave(run):
        (path := crate_path(tmp_path, run.id)).parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("request.json", WORD * 9)
        assert holding(tmp_path, WORD) == {"crates"}

    wanted = Erasure(principal=ALICE.id, reason="Asked.")
    async with conductor_on(tmp_path) as conductor:
        run = await conductor.invoke(asking("plain", WORD), ALICE)
        await erase(conductor.parts.store, tmp_path, wanted, TEST_PRINCIPAL)
        leave(run)
        await erase(conductor.parts.store, tmp_path, wanted, TEST_PRINCIPAL)
        assert holding(tmp_path, WORD) == set()
    leave(run)
    await store_on(tmp_path).close()
    assert holding(tmp_path, WORD) == set()


def test_an_id_that_matches_nobody_exits_1_and_offers_those_it_could_mean(cli, tmp_path):
    app = replace(TEST_PRINCIPAL, id="urn:app:portal")
    others = [
        replace(ALICE, id="https://id.test/bob", name="Bob"),
        replace(ALICE, id="u7", via=app),
    ]

    async def calls():
        async with conductor_on(tmp_path) as conductor:
            for who in (ALICE, *others, replace(ALICE, tenant="south")):
                await conductor.invoke(asking("plain"), who)

    def command(principal, *more):
        arguments = ("--principal", principal, "--reason", "Asked.", *more)
        return cli("runs", "erase", *arguments, DD_RUNS_DIR=tmp_path)

    asyncio.run(calls())
    for given in ("alice", "ALICE", "alise", "http://id.test/alice", "Alice Ng"):
        done = command(given)
        assert (done.code, done.out, "bob" in done.err) == (1, "", False)
        assert f"'{ALICE.id}' (Alice Ng)" in done.err and "in the tenant 'south'" in done.err
    assert "'u7' (Alice Ng, with the app 'urn:app:portal')" in command("u7").err
    assert command("alice", "--tenant", "south").err.count("Alice Ng") == 1
    assert (command("zebedee", "--dry-run").code, "could mean" in command("zebedee").err) == (
        1,
        False,
    )
    assert "erasure" not in [line["header"]["kind"] for line in stored(tmp_path)]

    assert command(ALICE.id, "--older-than", "1d").code == 0
    done = command(ALICE.id)
    assert (done.code, "pseudonyms" in done.err, "backups" in done.err) == (0, True, True)
    assert (command(ALICE.id).code, command(ALICE.id).out) == (0, "erased 0 runs\n")


async def test_a_server_offers_no_id_of_another_tenant(deployment):
    async with deployment.running(atlas) as people:
        for who in ("rosalind", "rosalinda@south"):
            await people.ask("Australia", who)
        said = await people.refusal(
            "ada", "/admin/erase", {"principal": "rosa", "reason": "Asked."}
        )
    assert said.startswith("not-found") and "rosalind" in said and "rosalinda" not in said
