"""Several stores on one database, and a database that comes and goes."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import psycopg
import pytest
from pydantic import SecretStr
from support.ledgers import closing, draft, store_in, store_on, winners
from support.postgres import PASSWORD, sql
from support.processes import eventually

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.ledger import receipts
from dd_harness.ledger.backends import InDatabase
from dd_harness.ledger.entries import Draft
from dd_harness.ledger.postgres import database as connections
from dd_harness.ledger.postgres import database as schema
from dd_harness.ledger.postgres import store as writing
from dd_harness.ledger.store import Conflict, Query

pytestmark = pytest.mark.full


@pytest.fixture
async def opened():
    async with AsyncExitStack() as stack:

        def open_one(url, keys_dir=None):
            store = store_in(url, keys_dir)
            stack.push_async_callback(store.close)
            return store

        yield open_one


@pytest.fixture
def stores(opened, database):
    return [opened(database) for _ in range(3)]


async def until(check):
    async with asyncio.timeout(60):
        while not await check():
            await asyncio.sleep(0.02)


class Wire:
    """Stands between a store and its database, and loses what it is told to."""

    def __init__(self, postgres, url):
        self._port, self._url = postgres.port, url
        self.lose = None
        """Of the next batch: "question" or "answer"."""
        self.silent = False
        self._tasks = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._url.replace(f":{self._port}/", f":{port}/") + "?connect_timeout=2"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _join(self, from_store, to_store):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        lost = []

        async def pass_on(source, target):
            try:
                while data := await source.read(2**20):
                    if self.lose and b'{"hash":"' in data and target is to_server:
                        lost.append(self.lose)
                        self.lose = None
                    if lost and (lost == ["question"] or target is to_store):
                        break
                    if not self.silent:
                        target.write(data)
            finally:
                to_store.close()
                to_server.close()

        for ends in ((from_store, to_server), (from_server, to_store)):
            self._tasks.append(asyncio.create_task(pass_on(*ends)))


async def test_versions_keys_and_counters_hold_across_stores(stores):
    async def append(n, *arguments, **conditions):
        await asyncio.sleep(n // 6 * 0.001)
        return await stores[n % 3].append(*arguments, **conditions)

    ns = range(60)
    assert await winners(append(n, draft(f"v{n // 6}"), expect=0) for n in ns) == 10
    keyed = (
        append(n, draft(f"k{n}", keys=[f"a{n // 6}", f"b{n // 6}"][:: n % 2 or -1])) for n in ns
    )
    assert await winners(keyed) == 10
    spending = (append(n, draft(f"c{n}", counts={"c": 3}), reserve={"c": 100}) for n in ns)
    assert await winners(spending) == 33
    assert await winners(append(n, draft("shared")) for n in ns) == 60
    entries = await stores[0].entries("shared")
    assert [entry.facts["version"] for entry in entries] == [n + 1 for n in ns]
    assert {entry.chain for entry in entries} == {"main", "chain-2", "chain-3"}
    assert await stores[1].counter("c") == 99


async def test_entries_too_large_for_one_statement_go_in_several(opened, database, monkeypatch):
    monkeypatch.setattr(writing, "BATCH_BYTES", 3000)
    store = opened(database)
    appends = (store.append(draft(f"r{n}", "x" * 1000, keys=[f"k{n % 7}"])) for n in range(10))
    assert await winners(appends) == 7
    assert sql(database, "SELECT count(DISTINCT xmin::text) FROM dd_runs")[0][0] > 1


async def test_a_cursor_misses_nothing_that_other_stores_write(stores):
    async def write(store):
        for _ in range(40):
            await asyncio.gather(
                store.append(Draft("note", None, {}, {})),
                *(store.append(draft(f"{store.replica}{n}")) for n in range(3)),
            )

    writers, seen = asyncio.gather(*map(write, stores)), []
    while not writers.done():
        seen += await stores[0].scan("note", after=seen[-1][0] if seen else 0)
    await writers
    seen += await stores[0].scan("note", after=seen[-1][0])
    assert len(seen) == 120


async def test_a_read_never_shares_a_statement_that_began_before_it(stores):
    async def keep_reading():
        while True:
            await stores[0].counter("c")

    others = [asyncio.create_task(keep_reading()) for _ in range(3)]
    for n in range(1, 30):
        await stores[1].append(Draft("x", None, {"counts": {"c": 1}}, {}))
        assert await stores[0].counter("c") == n
    for task in others:
        task.cancel()


async def test_working_runs_are_known_by_the_replica_that_has_them(stores):
    a, b, _ = stores
    for store, run in ((a, "a"), (b, "b"), (b, "ended"), (b, "taken")):
        await store.append(draft(run, state="working"))
    await b.append(draft("ended"))
    await b.append(Draft("step", "a", {}, {}))
    await a.append(draft("taken", state="working"), expect=1)
    assert await a.working(except_of=[a.replica]) == [("b", 1)]
    assert await a.working(except_of=[b.replica]) == [("a", 2), ("taken", 2)]
    assert len(await a.working(except_of=[])) == 3
    with pytest.raises(Conflict):
        await b.append(draft("taken"), expect=1)


async def test_an_erasure_reaches_every_chain_while_they_are_written(stores, database):
    for store in stores:
        await store.append(draft("r", "secret"))

    async def write(store):
        for _ in range(10):
            await store.append(draft("r", "secret"))

    erasure, *_ = await asyncio.gather(stores[0].erase(["r"], [], {}, {}), *map(write, stores[1:]))
    entries = await stores[1].entries("r")
    blank = {(entry.chain, entry.seq) for entry in entries if entry.body is None}
    assert blank == {
        (c, seq) for c in erasure.facts["erases"] for seq in erasure.facts["erases"][c]
    }
    assert (len(entries), len(erasure.facts["erases"])) == (23, 3)
    assert sql(database, "SELECT seq FROM dd_entries WHERE position('secret' IN line) > 0") == []


async def test_chains_are_used_again_and_the_stored_checkpoint_names_them_all(database):
    for n in range(3):
        async with closing(store_in(database)) as a, closing(store_in(database)) as b:
            last = [await store.append(draft(f"r{n}")) for store in (a, b)]
        eventually(lambda: not sql(database, "TABLE dd_writers"))
    ((token,),) = sql(database, "SELECT checkpoint FROM dd_ledger")
    assert receipts.heads_named(token, receipts.CHECKPOINT) == {e.chain: e.head for e in last}


async def test_stores_that_start_together_share_their_keys_and_each_new_one(opened, database):
    with ThreadPoolExecutor(4) as threads:
        stores = list(threads.map(opened, [database] * 4))
    assert len({(s.ledger_id, s.keys.pseudonym("x"), s.keys.sign({}, "t")) for s in stores}) == 1
    assert sql(database, "TABLE dd_secrets") == []
    await asyncio.gather(*(store.rotate_key({}, {}) for store in stores[:2]))
    *_, newest = keys = await stores[3].public_keys()
    await stores[2].append(draft("r"))
    assert (len(keys), stores[2].keys.public_jwk) == (3, newest)
    await until(lambda: asyncio.sleep(0, all(s.keys.public_jwk == newest for s in stores)))


async def test_a_ledger_begun_while_another_start_looks_is_not_taken_for_damaged(database):
    await store_in(database).close()
    exists = InDatabase(SecretStr(database)).exists
    sql(database, "CREATE TABLE kept AS TABLE dd_ledger; DELETE FROM dd_ledger")
    with pytest.raises(HarnessError, match="has entries, and dd_ledger is empty"):
        exists()
    with ThreadPoolExecutor(1) as thread:
        with psycopg.connect(database) as first:  # it commits while the other waits to read entries
            first.execute("LOCK dd_entries; INSERT INTO dd_ledger TABLE kept")
            found = thread.submit(exists)
            waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
            eventually(lambda: found.done() or sql(database, waiting))
        assert found.result(60)


async def test_a_store_with_other_keys_than_the_ledger_s_does_not_write(opened, database, tmp_path):
    first = opened(database, tmp_path / "a")
    await store_on(tmp_path / "other").close()
    for keys_dir, why in (
        (tmp_path / "empty", "pseudonym.key: cannot be read"),
        (tmp_path / "other" / "keys", "another ledger's keys"),
    ):
        with pytest.raises(HarnessError, match=why):
            opened(database, keys_dir)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    second = opened(database, tmp_path / "b")
    await first.rotate_key({}, {})
    with pytest.raises(HarnessError, match="the signing key is not"):
        opened(database, tmp_path / "b")
    with pytest.raises(Refused):
        await second.append(draft("r"))
    assert not await second.writable()
    shutil.copy(tmp_path / "a" / "signing.pem", tmp_path / "b")
    await second.append(draft("r"), expect=0)
    assert await second.writable()


async def test_a_lost_signing_key_is_replaced_only_when_nobody_writes(opened, database, tmp_path):
    async with closing(store_in(database, tmp_path)) as store:
        await store.append(draft("r"))
        (tmp_path / "signing.pem").unlink()
        with pytest.raises(HarnessError, match=r"signing\.pem: cannot be read"):
            opened(database, tmp_path)
    eventually(lambda: not sql(database, "TABLE dd_writers"))
    later = opened(database, tmp_path)
    assert await later.public_keys() == [store.keys.public_jwk, later.keys.public_jwk]


async def test_a_chain_cannot_be_dropped_from_the_checkpoint(stores, database):
    for store in stores[:2]:
        await store.append(draft("r"))
    sql(database, "DELETE FROM dd_chains WHERE name = 'chain-2'")
    async with asyncio.timeout(60):
        while await stores[0].writable():
            await asyncio.sleep(0.02)
    ((token,),) = sql(database, "SELECT checkpoint FROM dd_ledger")
    assert "chain-2" in receipts.heads_named(token, receipts.CHECKPOINT)


async def test_no_store_papers_over_lost_entries(opened, database):
    async with closing(store_in(database)) as store:
        await store.append(draft("r"))
    running = opened(database)
    sql(database, "DELETE FROM dd_entries WHERE seq = 3")
    with pytest.raises(HarnessError, match="no longer holds"):
        opened(database)
    with pytest.raises(Refused):
        await running.append(draft("s"))
    sql(database, "UPDATE dd_ledger SET checkpoint = NULL")
    await running.append(draft("s"))
    assert len(await running.scan("unanchored")) == 1


async def test_service_resumes_by_itself_after_a_restart(stores, postgres):
    for store in stores:
        await asyncio.gather(store.append(draft("r")), store.count(Query()), store.counter("c"))
    postgres.stop(crash=True)
    try:
        for call in (stores[0].append(draft("r")), stores[0].entries("r")):
            with pytest.raises(Refused, match="database is unavailable"):
                await call
        assert not await stores[0].writable()
    finally:
        postgres.start()
    await until(stores[0].writable)
    for store in reversed(stores):
        await store.append(draft("r"))
    assert len(await stores[1].entries("r")) == 6


@pytest.mark.parametrize("lost", ["question", "answer"])
async def test_a_batch_whose_connection_is_lost_is_written_once(postgres, database, lost):
    async with (
        Wire(postgres, database) as wire,
        closing(await asyncio.to_thread(store_in, wire.url)) as store,
    ):
        first = await store.append(draft("r"))
        wire.lose = lost
        second = await store.append(draft("r", counts={"c": 1}))
        third = await store.append(draft("r"), expect=2)
        assert wire.lose is None
        assert await store.entries("r") == [first, second, third]
        assert await store.counter("c") == 1


async def test_a_database_that_hangs_is_one_that_is_away(postgres, database, monkeypatch):
    async with (
        Wire(postgres, database) as wire,
        closing(await asyncio.to_thread(store_in, wire.url)) as store,
    ):
        await asyncio.gather(store.append(draft("r")), store.entries("r"))
        with monkeypatch.context() as patch:
            patch.setattr(connections, "GRACE_S", 0.2 - connections.STATEMENT_S)
            wire.silent = True
            calls = [store.append(draft("s")), *(store.entries("r") for _ in range(20))]
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(outcome) for outcome in outcomes} == {Refused}
        wire.silent = False
        await until(store.writable)
        await store.append(draft("s"), expect=0)


async def test_commits_are_durable_whatever_the_server_s_default(opened, database):
    name = database.rpartition("/")[2]
    sql(database, f"ALTER DATABASE {name} SET synchronous_commit = off")
    assert await opened(database).database.fetch("SHOW synchronous_commit") == [("on",)]


async def test_migrations_are_applied_once_and_a_newer_schema_is_refused(
    opened, database, tmp_path, monkeypatch
):
    opened(database)
    shutil.copytree(schema.MIGRATIONS, tmp_path / "later")
    (tmp_path / "later" / "999_more.sql").write_text("CREATE TABLE dd_more (x text DEFAULT '%')")
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", tmp_path / "later")
        with pytest.raises(HarnessError, match="lacks the migration 999_more"):
            InDatabase(SecretStr(database)).reader()
        opened(database), opened(database)
    assert sql(database, "SELECT 1 FROM dd_more, procrastinate_jobs") == []
    with pytest.raises(HarnessError, match=r"newer than this release; upgrade dd-harness"):
        opened(database)


async def test_an_upgrade_of_procrastinate_brings_its_own_migrations(opened, database):
    from procrastinate.schema import migrations_path

    files = sorted(migrations_path.glob("*.sql"))
    sql(database, "CREATE TABLE dd_migrations (name text PRIMARY KEY)")
    for file in files[:-6]:
        sql(database, file.read_text())
        sql(database, "INSERT INTO dd_migrations VALUES (%s)", [f"procrastinate/{file.name}"])
    newer = "SELECT 1 FROM pg_proc WHERE proname = 'procrastinate_defer_jobs_v1'"
    assert not sql(database, newer)
    opened(database)
    assert sql(database, newer)


async def test_an_empty_database_does_not_take_the_place_of_a_ledger_in_files(database, tmp_path):
    await store_on(tmp_path).close()
    with pytest.raises(HarnessError, match="store migrate"):
        InDatabase(SecretStr(database), tmp_path / "keys", tmp_path).store()


@pytest.mark.parametrize("change", [("@127", "x@127"), ("/test", "/none"), ("/test", "/t?a=")])
def test_a_database_that_cannot_be_used_is_one_line_without_the_password(database, change):
    with pytest.raises(HarnessError, match="DD_DATABASE_URL") as error:
        store_in(database.replace(*change))
    assert PASSWORD not in str(error.value)
    assert "\n" not in str(error.value)


async def test_a_server_that_ends_idle_sessions_leaves_ours(opened, database):
    sql(database, f"ALTER DATABASE {database.rpartition('/')[2]} SET idle_session_timeout = '1min'")
    assert await opened(database).database.fetch("SHOW idle_session_timeout") == [("0",)]


async def test_work_that_is_cancelled_while_the_database_hangs_stays_cancelled(postgres, database):
    async with (
        Wire(postgres, database) as wire,
        closing(connections.Database(SecretStr(wire.url))) as pool,
    ):
        await pool.fetch("SELECT 1")
        wire.silent = True
        asking = asyncio.create_task(pool.fetch("SELECT 1"))
        await asyncio.sleep(2)
        asking.cancel()
        await asyncio.wait([asking])
        assert asking.cancelled()  # a loop that outlasts outages would go on for ever
