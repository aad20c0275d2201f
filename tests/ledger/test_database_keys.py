"""The keys stay out of the database, and a write to it configures no replica."""

import asyncio
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr
from support.issuer import issuer
from support.ledgers import closing, draft, store_in
from support.postgres import sql
from support.processes import ROOT, keys_of
from support.releasing import Releasing, atlas, question

from dd_harness import Principal, Request, Settings, build_conductor
from dd_harness.base.clock import stamp
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.conductor.replicas import server_among
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.entries import Draft, Head, seal, unseal
from dd_harness.ledger.keys import Keys, new_signing_key, public_half
from dd_harness.ledger.manifests import ReleaseFiles
from dd_harness.ledger.postgres.reader import as_json, derived
from dd_harness.testing import ScriptedAgent

pytestmark = pytest.mark.full

FIXTURE = ROOT / "tests/fixtures/v1/deployment"
SECRETS = {path.name: path.read_bytes() for path in (FIXTURE / "runs/keys").iterdir()}


def slip_in(database, one):
    """Write a well-formed entry without the keys, on a chain of its own."""
    sql(database, "INSERT INTO dd_chains VALUES ('chain-9') ON CONFLICT DO NOTHING")
    heads = sql(database, "SELECT seq, hash FROM dd_heads WHERE chain = 'chain-9'")
    entry, line = seal(one, "chain-9", Head(*heads[0]) if heads else Head(), stamp())
    terms = {name: value for name, value in derived(entry).items() if name != "kid"}
    sql(database, "SELECT dd_insert('chain-9', %s, %s::jsonb)", [line, as_json(terms)])


@pytest.fixture
def old(tmp_path, database, cli):
    """The deployment of version 1 in a database that holds its keys. Gives its `harness.yaml`."""
    config = shutil.copytree(FIXTURE, tmp_path / "old") / "harness.yaml"
    config.write_text(f"{config.read_text()}database_url: {database}\n")
    moved = cli("store", "migrate", DD_CONFIG=config, DD_KEYS_DIR=tmp_path / "unused")
    assert moved.code == 0, moved.err
    shutil.rmtree(config.parent / "runs")
    for row in SECRETS.items():
        sql(database, "INSERT INTO dd_secrets VALUES (%s, %s)", row)
    return config


def test_a_database_needs_a_folder_for_the_keys(database):
    with pytest.raises(HarnessError, match="DD_KEYS_DIR is not set"):
        InDatabase(SecretStr(database)).store()
    assert sql(database, "SELECT 1 FROM pg_tables WHERE tablename LIKE 'dd%'") == []


@pytest.mark.parametrize("were", ["in the database", "outside"])
async def test_an_older_ledger_keeps_its_receipts_and_its_release(old, database, cli, were):
    folder = keys_of(database)
    if were == "outside":
        sql(database, "DELETE FROM dd_secrets")
        shutil.copytree(FIXTURE / "runs/keys", folder)
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(store_in, [database] * 4))
    for store in stores:
        assert await store.public_keys() != []
        await store.close()
    assert sql(database, "TABLE dd_secrets") == []
    assert {name: (folder / name).read_bytes() for name in SECRETS} == SECRETS
    if were != "outside":
        assert [p.name for p in (folder, *folder.iterdir()) if p.stat().st_mode & 0o077] == []
    agents = [atlas, *(ScriptedAgent(name, "Fine.") for name in ("plain", "depositor"))]
    conductor = build_conductor(Settings.from_env({"keys_dir": folder}, config=old), agents)
    rita = Principal("urn:example:rita", "rita", assurance="authenticated")
    new = await conductor.invoke(Request("atlas", question("Land1")), rita)
    await conductor.close()
    answers = json.loads((FIXTURE / "answers.json").read_text(encoding="utf-8"))
    listed = next(one["said"] for one in answers if one["asked"][1] == "/releases")
    assert new.document["release"] == listed["published"]
    receipts = [*(FIXTURE / "receipts.txt").read_text().split(), new.receipt]
    kept = [word for receipt in receipts for word in ("--receipt", receipt)]
    assert (await asyncio.to_thread(cli, "verify", *kept, DD_CONFIG=old)).code == 0


async def test_a_move_of_the_keys_that_is_cut_off_loses_nothing(old, database, monkeypatch):
    write, folder = Keys._write, keys_of(database)

    def then_fail(keys, name, secret):
        write(keys, name, secret)
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Keys, "_write", then_fail)
        for files in range(1, 5):  # two keys, the publication, and the list
            with pytest.raises(HarnessError, match="No space left"):
                store_in(database)
            assert len(list(folder.iterdir())) == files
            assert dict(sql(database, "TABLE dd_secrets")) == SECRETS
    async with closing(store_in(database)) as store:
        await store.append(draft("r"))
    assert sql(database, "TABLE dd_secrets") == []


def test_keys_in_the_database_replace_none_on_disk(old, database, tmp_path):
    other = Keys(tmp_path / "other")
    other.create_missing(new_ledger=True)
    before = {path: path.read_bytes() for path in other.directory.iterdir()}
    with pytest.raises(HarnessError, match="is not the one in the database"):
        store_in(database, other.directory)
    assert {path: path.read_bytes() for path in other.directory.iterdir()} == before
    assert dict(sql(database, "TABLE dd_secrets")) == SECRETS


async def test_the_database_is_not_taken_on_trust_while_others_write(database):
    async with closing(store_in(database)) as store:
        await store.append(draft("r"))
        (keys_of(database) / "vouched").unlink()
        with pytest.raises(HarnessError, match="stop them all first"):
            store_in(database)


@pytest.mark.parametrize("kind", ["release-proposal", "release-verdict", "document", "exception"])
async def test_an_entry_that_no_replica_wrote_is_not_read(database, kind):
    async with closing(store_in(database)) as store:
        ours = await store.append(Draft(kind, None, {"keys": [f"{kind}:ours"]}, {"n": 1}))
        slip_in(database, Draft(kind, None, ours.facts | {"keys": [f"{kind}:new"]}, {"n": 1}))
        slip_in(database, Draft("note", None, {"keys": [f"{kind}:note"]}, {}))
        alias = "INSERT INTO dd_keys VALUES (%s, %s, %s)"
        sql(database, alias, [f"{kind}:alias", ours.chain, ours.seq])
    async with closing(store_in(database)) as store:  # nor after a start
        assert await store.holder(f"{kind}:ours") == ours
        for read in (store.holder(f"{kind}:new"), store.holder(f"{kind}:note"), store.scan(kind)):
            with pytest.raises(HarnessError, match="the keys do not vouch for entry"):
                await read
        with pytest.raises(HarnessError, match="wrongly leads"):
            await store.holder(f"{kind}:alias")


async def test_a_public_key_that_no_replica_wrote_is_not_served(database):
    async with closing(store_in(database)) as store:
        slip_in(database, Draft("key", None, {"jwk": public_half(new_signing_key())}, {}))
        assert await store.public_keys() == [store.keys.public_jwk]


def publish_the_first_again(database):
    select = "SELECT line FROM dd_entries WHERE kind = 'publication' ORDER BY position"
    first = unseal(sql(database, select)[0][0])
    facts = first.facts | {"number": 3, "keys": ["publication:3"]}
    slip_in(database, Draft("publication", None, facts, first.body))


def counted(number):
    change = f"""UPDATE dd_counters SET value = CASE name WHEN 'switches' THEN value + 1
        ELSE {number} END WHERE name IN ('switches', 'publications')"""
    return lambda database: sql(database, change)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (publish_the_first_again, "do not vouch"),
        (counted(1), "no longer leads to publication 2"),
        (counted(0), "no longer leads to publication 2"),
        (counted(7), "publication 7 is not in the ledger"),
    ],
    ids=["a copied publication", "an earlier one", "none", "one that is not there"],
)
async def test_only_a_publisher_changes_the_release_in_force(tmp_path, database, change, why):
    with issuer() as provider:
        site = Releasing(tmp_path, provider, database_url=database)
        async with site.running(atlas) as people:
            await people.release()
            site.edit("profile.yaml", version=2)
            await people.release()
            change(database)
            with pytest.raises(Refused, match="cannot load the release in force"):
                await people.ask("Land0")
        with pytest.raises(HarnessError, match=why):
            build_conductor(Settings.from_env(config=site.config), [atlas])


async def test_a_restore_to_an_earlier_publication_is_the_operator_s_to_accept(tmp_path, database):
    with issuer() as provider:
        site = Releasing(tmp_path, provider, database_url=database)
        async with site.running(atlas) as people:
            first = await people.release()
        server, _, name = database.rpartition("/")
        sql(f"{server}/postgres", f"CREATE DATABASE {name}_backup TEMPLATE {name}")
        async with site.running(atlas) as people:
            site.edit("profile.yaml", version=2)
            await people.release()
        site.edit("harness.yaml", database_url=f"{database}_backup")
        with pytest.raises(HarnessError, match=r"if you restored a backup, delete .*published"):
            build_conductor(Settings.from_env(config=site.config), [atlas])
        (noted,) = keys_of(database).glob("published.*")
        noted.unlink()
        async with site.running(atlas) as people:
            assert (await people.ask("Land0"))["release"] == first
        assert Keys(keys_of(database)).newest_publication()[0] == 1


def test_an_emptied_database_does_not_end_a_release(old, postgres, tmp_path):
    with pytest.raises(HarnessError, match="has published a release"):
        store_in(postgres.new_database(), tmp_path / "unused")


def test_no_released_file_is_written_outside_its_folder(database, tmp_path):
    InDatabase(SecretStr(database)).with_tables()
    name = f"../{hashlib.sha256(b'text').hexdigest()}.py"
    sql(database, "INSERT INTO dd_released VALUES (%s, 0, 'text')", [name])
    assert ReleaseFiles(tmp_path, SecretStr(database)).fetch([name]) == [name]
    assert list(tmp_path.iterdir()) == []


async def test_an_address_that_no_replica_gave_is_not_used(tmp_path, database):
    from dd_harness.conductor.replicas import Replicas

    url = SecretStr(database)
    async with (
        closing(store_in(database)) as a,
        closing(store_in(database)) as b,
        closing(Replicas(a, url, 60)) as first,
        closing(Replicas(b, url, 60)) as second,
    ):
        first.roster.url = "http://127.0.0.1:1"
        await first.present()
        assert server_among(url, 60, a.keys) == first.roster.url
        sql(database, "UPDATE dd_replicas SET url = replace(url, ':1#', ':2#')")
        assert server_among(url, 60, a.keys) is None
        await second.present()
        assert second.roster.others == {first.name: None}
