"""The JSONL store: what it promises under concurrency, and what it makes of a damaged directory."""

import asyncio
import errno
import os
import shutil
import sqlite3
import threading
from functools import partial

import pytest
from support.ledgers import closing, draft, segment_files, store_on, stored, winners

from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.ledger import index as planning
from dd_harness.ledger import jsonl, segments
from dd_harness.ledger.entries import Damaged
from dd_harness.ledger.index import Index
from dd_harness.ledger.jsonl import JsonlReader, JsonlStore
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.runs_directory import Locked
from dd_harness.ledger.store import Conflict, Query
from dd_harness.ledger.verify import audit


@pytest.fixture
async def store(tmp_path):
    async with closing(store_on(tmp_path)) as opened:
        yield opened


async def fill(runs, count=5, prefix="r"):
    async with closing(store_on(runs)) as store:
        for n in range(count):
            await store.append(draft(f"{prefix}{n}", keys=[f"{prefix}{n}"], counts={"c": 1}))


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_concurrent_appends_share_a_sync_and_are_unseen_before_it(store, monkeypatch):
    loop, seen_at_sync = asyncio.get_running_loop(), []

    def sync(descriptor):
        seen_at_sync.append(asyncio.run_coroutine_threadsafe(store.count(Query()), loop).result())
        os.fsync(descriptor)

    monkeypatch.setattr(segments, "_sync", sync)
    assert await winners(store.append(draft(f"r{n}")) for n in range(200)) == 200
    assert seen_at_sync == [0]
    assert await store.count(Query()) == 200


async def test_files_roll_over_and_the_chain_runs_through_them(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1500)
    await fill(tmp_path, 8)
    (tmp_path / "index.sqlite").unlink()
    await fill(tmp_path, 8, "s")
    assert len(segment_files(tmp_path)) > 3
    report = audit(tmp_path)
    assert (report.findings, report.notes, report.runs) == ([], [], 16)


async def test_a_torn_last_line_is_set_aside_and_reported(tmp_path, caplog):
    await fill(tmp_path)
    with segment_files(tmp_path)[-1].open("ab") as file:
        file.write(b'{"hash":"12')
    assert audit(tmp_path).findings == []
    assert "torn line" in audit(tmp_path).notes[0]
    await fill(tmp_path, 1, "s")
    assert [path.read_bytes() for path in (tmp_path / "torn").iterdir()] == [b'{"hash":"12']
    assert "set aside" in caplog.text
    assert (audit(tmp_path).findings, audit(tmp_path).notes) == ([], [])


def spoil(index, table):
    """Overwrite the page at a table's root."""
    db = sqlite3.connect(index)
    (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,)).fetchone()
    (size,) = db.execute("PRAGMA page_size").fetchone()
    db.close()
    with index.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


HARMS = {
    "deleted": lambda index: index.unlink(),
    "emptied": lambda index: index.write_bytes(b""),
    "rubbish": lambda index: index.write_bytes(b"rubbish" * 999),
    "cut": lambda index: os.truncate(index, 9000),
    "stale": lambda index: shutil.copy(index.parents[1] / "stale", index),
    "foreign": lambda index: shutil.copy(index.parents[1] / "other" / index.name, index),
    **{
        f"a page of {table}": lambda index, table=table: spoil(index, table)
        for table in ("entries", "entries_by_kind", "runs", "keys", "counters", "runs_by_agent")
    },
}


@pytest.mark.parametrize("harm", HARMS)
async def test_a_harmed_index_loses_nothing_for_a_reader_or_a_writer(tmp_path, harm):
    runs = tmp_path / "runs"
    await fill(tmp_path / "other", 1)
    await fill(runs, 2)
    shutil.copy(runs / "index.sqlite", tmp_path / "stale")
    await fill(runs, 2, "s")
    HARMS[harm](runs / "index.sqlite")
    async with closing(JsonlReader(runs, Keys(runs / "keys"))) as reader:
        assert [row.id for row in await reader.runs(Query())] == ["s1", "s0", "r1", "r0"]
        assert ((await reader.holder("s1")).run, await reader.counter("c")) == ("s1", 4)
    async with closing(store_on(runs)) as store:
        assert await store.counter("c") == 4
        with pytest.raises(Conflict):
            await store.append(draft("t", keys=["s1"]))
        await store.append(draft("t", agent="a"))
        assert [row.id for row in await store.runs(Query(agent="a"))] == ["t"]
        assert await store.count(Query()) == 5
        assert await store.writable()
    assert audit(runs).findings == []


async def test_a_failed_sync_is_refused_and_leaves_no_entry(store, tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "PROBE_EVERY_S", 0)
    await store.append(draft("before"))
    with monkeypatch.context() as full:
        full.setattr(segments, "_sync", no_space)
        full.setattr(os, "fsync", no_space)
        with pytest.raises(Refused, match="cannot be written"):
            await store.append(draft("lost", keys=["k"]))
        assert not await store.writable()
        assert await store.entries("before")
    async with asyncio.timeout(30):
        while not await store.writable():
            await asyncio.sleep(0.01)
    await store.append(draft("after", keys=["k"]))
    assert [line["header"]["run"] for line in stored(tmp_path)[2:]] == ["before", "after"]


async def test_an_entry_counts_as_soon_as_its_writer_is_answered(store):
    for n in range(3):
        entry = await store.append(draft(f"r{n}", keys=[f"k{n}"], counts={"c": 1}))
        with pytest.raises(Conflict):
            await store.append(draft("second", keys=[f"k{n}"]))
        await store.append(draft(f"r{n}", counts={"c": 1}), expect=1)
        assert await store.counter("c") == 2 * (n + 1)
        assert await store.holder(f"k{n}") == entry


@pytest.mark.parametrize("failures", [1, 2])
async def test_no_failure_to_index_an_entry_lets_the_next_take_its_place(
    store, tmp_path, monkeypatch, failures
):
    add, errors = Index.add, [MemoryError] * failures

    def failing(index, placed, *, save=True):
        if errors:
            raise errors.pop()
        add(index, placed, save=save)

    monkeypatch.setattr(Index, "add", failing)
    for run in "ab":
        await store.append(draft(run))
    assert [line["header"]["run"] for line in stored(tmp_path)[2:]] == ["a", "b"]
    assert [row.id for row in await store.runs(Query())] == ["b", "a"]


async def test_what_was_answered_can_be_read_while_the_index_has_no_room(store, monkeypatch):
    add = Index.add

    def full(index, placed, *, save=True):
        if save:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        add(index, placed, save=False)

    with monkeypatch.context() as patch:
        patch.setattr(Index, "add", full)
        entry = await store.append(draft("answered"))
        async with asyncio.timeout(30):
            while await store.writable():  # until the index is due to be saved
                await asyncio.sleep(0.01)
        assert await store.entries("answered") == [entry]
        with pytest.raises(Refused):
            await store.append(draft("refused"))
        assert await store.entries("answered") == [entry]
    await store.append(draft("after"))
    assert [row.id for row in await store.runs(Query())] == ["after", "answered"]


async def test_there_is_one_writer_and_any_number_of_readers(store, tmp_path):
    with pytest.raises(Locked, match=str(os.getpid())):
        store_on(tmp_path)
    entry = await store.append(draft("r"))
    async with closing(JsonlReader(tmp_path, Keys(tmp_path / "nowhere"))) as reader:
        assert await reader.entries("r") == [entry]


@pytest.mark.parametrize("kept", [0, 1, -1], ids=["emptied", "one line", "cut tail"])
async def test_a_writer_does_not_paper_over_lost_entries(tmp_path, kept):
    await fill(tmp_path)
    (file,) = segment_files(tmp_path)
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:kept]))
    with pytest.raises(ConfigError, match="names entry 7, which the ledger no longer holds"):
        store_on(tmp_path)


async def test_starting_without_the_checkpoint_stays_on_the_record(tmp_path):
    await fill(tmp_path)
    (tmp_path / "checkpoint.jws").unlink()
    await fill(tmp_path, 0)
    assert audit(tmp_path).notes == ["entry 8: the harness started without its checkpoint"]


async def test_a_changed_body_is_never_served_or_indexed(tmp_path):
    await fill(tmp_path)
    (file,) = segment_files(tmp_path)
    file.write_bytes(file.read_bytes().replace(b"words", b"wards", 1))
    async with closing(store_on(tmp_path)) as store:
        with pytest.raises(Damaged, match="digest"):
            await store.entries("r0")
    (tmp_path / "index.sqlite").unlink()
    with pytest.raises(Damaged, match="digest"):
        store_on(tmp_path)


async def test_keys_are_private_can_live_elsewhere_and_must_be_this_ledger_s(tmp_path):
    runs, vault = tmp_path / "runs", tmp_path / "vault"
    await JsonlStore(runs, Keys(vault)).close()
    modes = {path.name: path.stat().st_mode & 0o777 for path in (vault, *vault.iterdir())}
    assert modes == {"vault": 0o700, "signing.pem": 0o600, "pseudonym.key": 0o600}
    with pytest.raises(HarnessError, match="DD_KEYS_DIR"):
        store_on(runs)
    assert not (runs / "keys").exists()
    await fill(tmp_path / "other", 0)
    with pytest.raises(HarnessError, match="another ledger's keys"):
        JsonlStore(runs, Keys(tmp_path / "other" / "keys"))


@pytest.mark.parametrize("published", [False, True])
async def test_a_rotation_that_a_crash_cut_short_is_settled_by_the_ledger(tmp_path, published):
    signing, successor = tmp_path / "keys" / "signing.pem", tmp_path / "keys" / "signing.next.pem"
    async with closing(store_on(tmp_path)) as store:
        old = signing.read_bytes()
        await store.rotate_key({}, {}) if published else store.keys.make_successor()
    if published:
        signing.replace(successor)
        signing.write_bytes(old)
    async with closing(store_on(tmp_path)) as store:
        keys = await store.public_keys()
        assert (len(keys), store.keys.public_jwk) == (1 + published, keys[-1])
    assert not successor.exists()
    assert (audit(tmp_path).findings, audit(tmp_path).notes) == ([], [])


@pytest.mark.parametrize(
    "query",
    [Query(expired_by="2999"), Query(states=["gone"]), Query(parent="p"), Query(tag="t")],
    ids=["expiry", "state", "parent", "tag"],
)
async def test_what_is_asked_every_second_does_not_read_every_run(store, query):
    await asyncio.gather(*(store.append(draft(f"r{n}")) for n in range(1000)))
    assert await store.count(Query()) == 1000
    steps = []
    store._index._db.set_progress_handler(lambda: steps.append(1), 1)
    assert await store.runs(query, limit=64) == []
    assert len(steps) < 200


async def test_a_page_of_a_caller_s_many_tasks_does_not_sort_them_all(store, monkeypatch):
    monkeypatch.setattr(planning, "_SAMPLE", 10)
    facts = {"owner": "o", "agent": "a", "state": "working"}
    await asyncio.gather(*(store.append(draft(f"r{n}", **facts)) for n in range(1000)))
    await store.append(draft("r5", state="completed"))
    await store.append(draft("other", **facts | {"owner": "p"}))
    query, steps = Query(owner="o", agent="a", latest=True), []
    assert await store.count(query) == 1000
    store._index._db.set_progress_handler(lambda: steps.append(1), 1)
    first = await store.runs(query, limit=2, order="updated")
    second = await store.runs(query, limit=2, after=first[-1], order="updated")
    assert [row.id for row in first + second] == ["r5", "r999", "r998", "r997"]
    assert len(steps) < 1500


@pytest.mark.parametrize("closed", [False, True])
async def test_steady_traffic_reaches_the_saved_index(tmp_path, closed):
    async with closing(store_on(tmp_path)) as store:
        for n in range(3):
            entry = await store.append(draft(f"r{n}"))
        saved = Index.to_read(tmp_path / "index.sqlite")
        async with asyncio.timeout(30):
            while not closed and saved.head()[0] != entry.head:
                await asyncio.sleep(0.01)
    assert saved.head()[0] == entry.head
    saved.close()


@pytest.mark.parametrize("saves", [True, False])
async def test_a_reader_has_all_that_was_answered_before_it_opened(tmp_path, saves):
    opening = partial(JsonlReader, tmp_path, Keys(tmp_path / "keys"))
    async with closing(store_on(tmp_path)) as store:
        for n in range(60):
            await store.append(draft(f"r{n}"))
        # On the store's own loop, the reader keeps it from saving.
        async with closing(await asyncio.to_thread(opening) if saves else opening()) as reader:
            assert await reader.count(Query()) == 60


async def test_a_store_that_cannot_open_leaves_no_thread(store, tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(Locked):
        store_on(tmp_path)
    assert set(threading.enumerate()) <= before
