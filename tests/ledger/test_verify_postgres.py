"""`verify`, `store dump` and `store reindex` on a ledger of several chains."""

import asyncio
import json
import os
from types import SimpleNamespace

import httpx
import pytest
from support import second_verifier
from support.ledgers import cli, closing, draft, store_in, store_on  # noqa: F401
from support.postgres import sql
from support.processes import Deployment, eventually, keys_of
from support.stored_runs import PROFILE, RECORDS, agents, asking

from dd_harness import Settings, build_conductor
from dd_harness.base.errors import HarnessError
from dd_harness.ledger import receipts, segments
from dd_harness.ledger.entries import Draft

# ruff: noqa: F811

pytestmark = pytest.mark.full

TABLES = (
    "dd_ledger",
    "dd_chains",
    "dd_entries",
    "dd_runs",
    "dd_keys",
    "dd_tags",
    "dd_counters",
    "dd_tallies",
)
THIRD = "chain = 'chain-2' AND seq = 3"


async def make(url):
    """Keys and erasures pass between the chains in both directions."""
    async with closing(store_in(url)) as a, closing(store_in(url)) as b:
        await a.append(draft("gone", state="working"))
        await b.append(draft("gone"))
        for n in range(3):
            await b.append(draft(f"b{n}", keys=[f"k\0{n}"], tags=["t"], counts={"c": 2}, owner="o"))
        await a.append(draft("next", previous="b0"))
        await a.erase(["gone"], [], {}, {})
        first_keys = await a.public_keys()
        for store in (b, a):
            await store.rotate_key({}, {})
        await b.append(Draft("note", None, {}, {}))
        last = await b.append(draft("last"))
        receipt = receipts.receipt(b.keys, b.ledger_id, last, {})
        kept = ["--receipt", receipt, "--checkpoint", await a.checkpoint()]
    return SimpleNamespace(url=url, kept=kept, first_keys=first_keys, last=last)


@pytest.fixture(scope="module")
def made(postgres):
    made = asyncio.run(make(postgres.new_database()))
    eventually(lambda: not sql(made.url, "TABLE dd_writers"))
    sql(made.url, "; ".join(f"CREATE TABLE was_{table} AS TABLE {table}" for table in TABLES))
    return made


@pytest.fixture
def url(made, monkeypatch):
    again = "DELETE FROM {0}; INSERT INTO {0} OVERRIDING SYSTEM VALUE TABLE was_{0}"
    sql(made.url, "; ".join(again.format(table) for table in TABLES))
    monkeypatch.setenv("DD_DATABASE_URL", made.url)
    return made.url


def test_every_chain_verifies_from_the_first_key_alone(cli, url, made, tmp_path):
    (tmp_path / "jwks").write_text(json.dumps({"keys": made.first_keys}))
    done = cli(None, "verify", *made.kept, "--jwks", tmp_path / "jwks", "--json")
    report = json.loads(done.out)
    assert (done.code, report["findings"], report["notes"]) == (0, [], [])
    assert (report["runs"], report["entries"], report["erased"]) == (6, 14, 2)
    keys = json.loads(cli(None, "store", "keys").out)["keys"]
    assert report["keys"] == [key["kid"] for key in keys]
    stored = cli(None, "store", "checkpoint").out
    assert second_verifier.claims(stored, "dd-checkpoint+jwt", keys)["chains"] == report["chains"]


HARMS = {
    "a changed body": (
        f"UPDATE dd_entries SET line = set_byte(line, length(line) - 6, 33) WHERE {THIRD}",
        "entry 3 of chain chain-2: the body does not match its digest",
    ),
    "a changed header": (
        f"UPDATE dd_entries SET line = set_byte(line, 95, 33) WHERE {THIRD}",
        "entry 3 of chain chain-2: the header does not match its hash",
    ),
    "a removed entry": (
        f"DELETE FROM dd_entries WHERE {THIRD}",
        "entry 3 of chain chain-2: entry 4 stands where entry 3 should",
    ),
    "an inserted entry": (
        "INSERT INTO dd_entries (chain, seq, run, kind, line)"
        f" SELECT chain, 99, run, kind, line FROM dd_entries WHERE {THIRD}",
        "entry 9 of chain chain-2: entry 3 stands where entry 9 should",
    ),
    "reordered entries": (
        "UPDATE dd_entries e SET line = (SELECT line FROM dd_entries"
        " WHERE chain = e.chain AND seq = 7 - e.seq) WHERE chain = 'chain-2' AND seq IN (3, 4)",
        "entry 3 of chain chain-2: entry 4 stands where entry 3 should",
    ),
    "a cut tail": (
        "DELETE FROM dd_entries WHERE chain = 'chain-2' AND seq > 6",
        "entry 7 of chain chain-2: it is missing",
    ),
    "a missing chain": (
        "DELETE FROM dd_entries WHERE chain = 'chain-2'; DELETE FROM dd_chains WHERE name > 'c'",
        "entry 1 of chain chain-2: the chain is missing",
    ),
    "a blanked body": (
        f"UPDATE dd_entries SET line = dd_blanked(line, seq) WHERE {THIRD}",
        "entry 3 of chain chain-2: the body is gone, and no erasure names it",
    ),
    "an entry hidden from its run": (
        f"UPDATE dd_entries SET run = 'other' WHERE {THIRD}",
        "entry 3 of chain chain-2: its row in dd_entries has another",
    ),
    "no checkpoint": (
        "UPDATE dd_ledger SET checkpoint = NULL",
        "the stored checkpoint: the checkpoint is missing",
    ),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_found_and_its_first_entry_named(cli, url, harm):
    statement, finding = HARMS[harm]
    sql(url, statement)
    done = cli(None, "verify")
    assert (done.code, done.out[: len(finding) + 8]) == (1, f"FAILED: {finding}")


def test_only_what_was_kept_shows_a_tail_cut_with_its_checkpoint(cli, url, made):
    async def cover_up():
        async with closing(store_in(url)) as store:
            await store.append(Draft("note", None, {}, {}))

    sql(url, "DELETE FROM dd_entries WHERE run = 'last'; DELETE FROM dd_runs WHERE id = 'last'")
    sql(url, "UPDATE dd_ledger SET checkpoint = NULL")
    asyncio.run(cover_up())
    assert cli(None, "verify").code == 0
    for kept in (made.kept[:2], made.kept[2:]):
        assert "entry 8 of chain chain-2: it is missing" in cli(None, "verify", *kept).out


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE dd_counters SET value = 0",
        "DELETE FROM dd_keys WHERE seq = 4",
        "INSERT INTO dd_keys VALUES ('approved', 'main', 3)",
        "UPDATE dd_runs SET owner = 'thief' WHERE id = 'b1'",
        "UPDATE dd_runs SET erased = false",
        "DELETE FROM dd_runs WHERE id = 'last'",
        "DELETE FROM dd_tags",
        "DELETE FROM dd_chains WHERE name = 'main'",
        "UPDATE dd_ledger SET kid = 'old'",
    ],
)
def test_a_changed_look_up_table_is_found_and_made_again(cli, url, statement):
    table = next(word for word in statement.split() if word.startswith("dd_"))
    sql(url, statement)
    done = cli(None, "verify")
    assert (done.code, done.out.split(": ")[:2]) == (1, ["FAILED", table])
    assert cli(None, "store", "reindex").out == "indexed 14 entries\n"
    assert cli(None, "verify").code == 0


def test_damaged_entries_are_not_indexed(cli, url):
    sql(url, HARMS["a removed entry"][0])
    assert "does not verify: entry 3" in cli(None, "store", "reindex").err


def test_an_auditor_s_role_needs_no_secret_and_no_right_to_write(cli, url, monkeypatch):
    role = f"auditor_{os.urandom(4).hex()}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'p'")
    tables = ", ".join((*TABLES, "dd_migrations", "dd_heads", "dd_writers"))
    sql(url, f"GRANT SELECT ON {tables} TO {role}")
    monkeypatch.setenv("DD_DATABASE_URL", f"postgresql://{role}:p@{url.partition('@')[2]}")
    assert (cli(None, "verify").code, cli(None, "store", "keys").code) == (0, 0)
    monkeypatch.setenv("DD_KEYS_DIR", str(keys_of(url)))
    assert "permission denied" in cli(None, "store", "rotate-key").err


def test_a_dump_verifies_without_the_database(cli, url, made, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1500)
    assert cli(None, "store", "dump", tmp_path).code == 0
    assert "is not empty" in cli(None, "store", "dump", tmp_path).err
    in_database = cli(None, "verify", *made.kept, "--json").out
    monkeypatch.delenv("DD_DATABASE_URL")
    assert cli(tmp_path, "verify", *made.kept, "--json").out == in_database
    _, hashes, keys = second_verifier.check_ledger(tmp_path)
    assert (hashes["chain-2", made.last.seq], len(keys)) == (made.last.hash, 3)
    assert len(list(tmp_path.glob("ledger/*/*"))) > 4
    assert "is a dump" in cli(tmp_path, "runs", "list").err
    with pytest.raises(HarnessError, match="is a dump"):
        store_on(tmp_path)


async def test_verify_and_dump_see_one_moment_while_stores_write(
    cli, database, tmp_path, monkeypatch
):
    async def write(store):
        while not stop:
            run = os.urandom(4).hex()
            await store.append(draft(run, keys=[run], counts={"c": 1}, tags=["t"]))
            if run < "4":
                await store.erase([run], [], {}, {})
            await asyncio.sleep(0.005)

    monkeypatch.setenv("DD_DATABASE_URL", database)
    async with closing(store_in(database)) as a, closing(store_in(database)) as b:
        stop, writing = False, asyncio.gather(write(a), write(b))
        try:
            for n in range(5):
                done = await asyncio.to_thread(cli, None, "verify")
                assert done.code == 0, done.out
                await asyncio.to_thread(cli, None, "store", "dump", tmp_path / str(n))
                second_verifier.check_ledger(tmp_path / str(n))
        finally:
            stop = True
            await writing


@pytest.mark.parametrize(
    "command", ["verify", "store keys", "store checkpoint", "store rotate-key"]
)
def test_no_command_begins_a_ledger_in_an_empty_database(cli, postgres, monkeypatch, command):
    monkeypatch.setenv("DD_DATABASE_URL", postgres.url())
    done = cli(None, *command.split())
    assert (done.code, done.err[:35]) == (2, "there is no ledger in the database;")


def test_commands_and_crates_need_no_ledger_in_the_runs_directory(cli, database, tmp_path):
    async def call():
        async with build_conductor(Settings.from_env(config=files.config), agents()) as conductor:
            return (await conductor.invoke(asking("honest"))).id

    def succeeds(*arguments):
        done = cli(None, "--config", files.config, *arguments)
        assert done.code == 0, done.err
        return done.out

    pins = {"licences:1": RECORDS}
    profile = PROFILE | {"roles": {"admin": ["urn:test:researcher"]}}
    files = Deployment(tmp_path, profile=profile, sources=pins, database_url=database)
    run = asyncio.run(call())
    with files:
        assert httpx.get(f"{files.url}/runs/{run}/crate", timeout=60).content[:2] == b"PK"
        assert "ro-crate-metadata.json" in succeeds("crate", run, "--out", tmp_path / "crate")
        assert run in succeeds("runs", "export")
        kid = json.loads(succeeds("store", "rotate-key", "--json"))["kid"]
        signed = httpx.get(f"{files.url}/checkpoint", timeout=60).json()["checkpoint"]
        assert second_verifier.signer(signed) == kid
        assert "erased 1 run" in succeeds("runs", "erase", run, "--reason", "asked")
    assert {path.name for path in files.runs.iterdir()} <= {"cache"}
    assert "(1 run" in succeeds("verify")
