"""What either store promises."""

import asyncio
import itertools
import random
import tracemalloc
from contextlib import nullcontext

import pytest
from support.ledgers import closing, draft, store_in, store_on, winners
from support.wire_agent import until

from dd_harness.base.errors import Refused
from dd_harness.base.room import SMALL_BYTES, Room, Share, reading
from dd_harness.ledger import jsonl, receipts
from dd_harness.ledger.entries import Draft
from dd_harness.ledger.store import Conflict, Query


@pytest.fixture(params=["jsonl", pytest.param("postgres", marks=pytest.mark.full)])
def opening(request, tmp_path):
    if request.param == "jsonl":
        return lambda: store_on(tmp_path)
    url = request.getfixturevalue("database")
    return lambda: store_in(url)


@pytest.fixture
async def store(opening):
    async with closing(opening()) as opened:
        yield opened


@pytest.mark.parametrize(
    ("said", "of"),
    [("x" * SMALL_BYTES, "bytes"), ([100_000] * 160_000, "values")],
    ids=["text", "table"],
)
async def test_a_large_run_is_read_once_there_is_room_for_it(store, said, of):
    await store.append(draft("small"))
    for text in ("first", said, "last"):
        await store.append(draft("large", text))
    room = Room(4 * SMALL_BYTES)
    await (holder := Share(room)).take(SMALL_BYTES + 1)
    await holder.take(4 * SMALL_BYTES, of)
    with reading(Share(room, patience_s=0)):
        assert len(await store.entries("small")) == 1
        with pytest.raises(Refused, match="max_bytes_in_flight"):
            await store.entries("large")
        holder.close()
        assert [one.body["text"] for one in await store.entries("large")] == ["first", said, "last"]
        held = dict(room.held)
        await store.entries("large")
        assert room.held == held


@pytest.mark.parametrize("kept", ["never", "no longer"])
async def test_large_runs_are_read_one_at_a_time_where_nobody_keeps_room(store, kept):
    await store.append(draft("large", "x" * SMALL_BYTES))
    (closed := Share(Room(2**30))).close()

    async def length():
        with reading(closed) if kept == "no longer" else nullcontext():
            return len((await store.entries("large"))[0].body["text"])

    async def peak(count):
        tracemalloc.start()
        try:
            assert await asyncio.gather(*(length() for _ in range(count))) == [SMALL_BYTES] * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert await peak(20) - await peak(1) < 5 * SMALL_BYTES


@pytest.mark.parametrize("opening", ["jsonl"], indirect=True)  # whose reads wait for nothing else
async def test_one_who_reads_large_runs_in_a_row_lets_others_have_their_turn(store):
    await store.append(draft("large", "x" * SMALL_BYTES))
    order = []

    async def read(who, times):
        for _ in range(times):
            await store.entries("large")
            order.append(who)

    await asyncio.gather(read("export", 6), read("caller", 1))
    assert order.index("caller") <= 2


@pytest.mark.parametrize("of", ["bytes", "values"])
async def test_a_read_that_waited_for_room_gives_the_run_as_it_then_is(store, of):
    await store.append(draft("large", [100_000] * 160_000))
    room = Room(4 * SMALL_BYTES)
    await (holder := Share(room)).take(SMALL_BYTES + 1)
    await holder.take(4 * SMALL_BYTES, of)
    with reading(Share(room)) as share:
        read = asyncio.create_task(store.entries("large"))
    await until(lambda: share.waiting)
    await store.append(draft("large", "last"))
    holder.close()
    assert (await read)[-1].body["text"] == "last"


@pytest.mark.parametrize("spread", [0, 0.001], ids=["one batch", "many batches"])
async def test_versions_keys_and_counters_admit_no_more_than_they_should(store, spread):
    async def append(n, *arguments, **conditions):
        await asyncio.sleep(n * spread)
        return await store.append(*arguments, **conditions)

    ns = range(20)
    assert await winners(append(n, draft("same"), expect=0) for n in ns) == 1
    assert await winners(append(n, draft(f"k{n}", keys=["once"]), expect=0) for n in ns) == 1
    spending = (append(n, draft(f"c{n}", counts={"spent": 3}), reserve={"spent": 10}) for n in ns)
    assert await winners(spending) == 3
    assert (await store.counter("spent"), await store.count(Query())) == (9, 5)


@pytest.mark.parametrize(
    "facts",
    [
        {"agent": ["a"]},
        {"keys": [["k"]]},
        {"counts": {"c": 2**64}},
        {"counts": {"c": "1"}},
        {"x": {"a": 1, "seq": 1, "v": 1}},
    ],
)
async def test_a_draft_that_could_not_be_read_back_fails_alone(store, facts):
    bad, good = store.append(draft("bad", **facts)), store.append(draft("good"))
    refused, entry = await asyncio.gather(bad, good, return_exceptions=True)
    assert isinstance(refused, ValueError)
    assert await store.entries("good") == [entry]


async def test_facts_and_bodies_that_look_like_the_framing_read_back(store):
    odd = {"a": '","body":\n', "salt": "x", "seq": 1, "v": 1}
    entry = await store.append(Draft("x", "r", {"a": 1, "salt": "y", "keys": ["k", "k"]}, odd))
    assert await store.entries("r") == [entry]


async def test_a_caller_that_gives_up_harms_no_other(store):
    first, second = (asyncio.create_task(store.append(draft(run))) for run in "ab")
    await asyncio.sleep(0)
    first.cancel()
    assert (await second).run == "b"


async def test_every_filter_and_page_agrees_with_a_plain_search(store, monkeypatch):
    pick = random.Random(5)
    # The clock mostly advances, and is sometimes set back.
    ticks = itertools.accumulate(iter(lambda: pick.choice([0, 1, 2, 9, -6]), None), initial=1000)
    monkeypatch.setattr(jsonl, "stamp", lambda: f"T{next(ticks)}")
    values = {"owner": "xyz", "tenant": "tu", "agent": "ab", "status": "fs", "context": "cdefg"}
    made = [{name: pick.choice(among) for name, among in values.items()} for _ in range(120)]
    drafts = (draft(f"r{n}", tags=[f"m{n % 4}"], **facts) for n, facts in enumerate(made))
    entries = await asyncio.gather(*map(store.append, drafts))
    last = {(e.facts["owner"], e.facts["context"]): e.run for e in entries}.values()
    values |= {"tag": ["m0", "m1", "none"], "states": [[], ["completed", "failed"]]}
    values |= {"since": [e.at for e in entries], "until": [e.at for e in entries]}
    values |= {"last_in_conversation": [True]}
    holds = {
        "tag": lambda e, v: v in e.facts["tags"],
        "states": lambda e, v: e.facts["state"] in v,
        "since": lambda e, v: e.at >= v,
        "until": lambda e, v: e.at < v,
        "last_in_conversation": lambda e, v: e.run in last,
    }
    for _ in range(400):
        given = {n: pick.choice(values[n]) for n in pick.sample(sorted(values), pick.randint(0, 3))}
        expected = [
            e.run
            for e in reversed(entries)
            if all(holds[n](e, v) if n in holds else e.facts[n] == v for n, v in given.items())
        ]
        found = []
        while page := await store.runs(
            Query(**given), limit=25, after=found[-1] if found else None
        ):
            found += page
        assert [row.id for row in found] == expected, given
        assert await store.count(Query(**given)) == len(expected)


async def test_an_entry_that_loses_takes_nothing_from_the_next(store):
    await store.append(draft("old"))
    loser = store.append(draft("old", keys=["k"], counts={"c": 1}), expect=0)
    winner = store.append(draft("new", keys=["k"], counts={"c": 1}), reserve={"c": 1})
    third = store.append(draft("third", keys=["k"]))
    stale, entry, taken = await asyncio.gather(loser, winner, third, return_exceptions=True)
    assert [(c.what, c.name) for c in (stale, taken)] == [("version", "old"), ("key", "k")]
    assert (await store.holder("k"), await store.counter("c")) == (entry, 1)


async def test_a_counter_can_be_required_to_stand_still(store):
    await store.append(Draft("x", None, {"counts": {"other": 1}}, {}), reserve={"c": 0})
    await store.append(Draft("x", None, {"counts": {"c": 1}}, {}))
    with pytest.raises(Conflict, match="counter c"):
        await store.append(Draft("x", None, {"counts": {"c": 0}}, {}), reserve={"c": 0})


async def test_entries_that_expect_nothing_follow_each_other(store):
    await store.append(draft("r"))
    entries = await asyncio.gather(*(store.append(draft("r")) for _ in range(3)))
    assert [entry.facts["version"] for entry in entries] == [2, 3, 4]
    assert (await store.entries("r"))[1:] == entries


async def test_a_row_is_its_run_s_facts_merged_in_order(store):
    first = await store.append(draft("r", state="waiting", agent="a", expires="2030", problem="p"))
    second = await store.append(draft("r", state="input-required", problem=None, tags=["t"]))
    await store.append(Draft("late", "r", {}, {}))
    (row,) = await store.runs(Query(tag="t", expired_by="2031", latest=True))
    assert (row.version, row.agent, row.state, row.problem) == (3, "a", "input-required", None)
    assert (row.started, row.updated) == (first.at, second.at)
    await store.append(draft("next", previous="r"))
    assert [(r.id, r.expires) for r in await store.runs(Query(latest=False))] == [("r", None)]
    (newest,) = await store.runs(Query(), order="updated", limit=1)
    assert [row.id for row in await store.runs(Query(), order="updated", after=newest)] == ["r"]


async def test_any_text_is_kept_and_found_as_it_is(store):
    names = ["a\0b", "a\\0b", "a\\", "a", "%s ' \" é 🙂"]
    for n, name in enumerate(names, 1):
        entry = await store.append(draft(name, name, keys=[name], tags=[name], counts={name: n}))
        assert (await store.entries(name), await store.holder(name)) == ([entry], entry)
        assert await store.counter(name) == n
        assert [row.task for row in await store.runs(Query(id=name, tag=name))] == [name]
        with pytest.raises(Conflict) as conflict:
            await store.append(draft("other", keys=[name]))
        assert conflict.value.name == name


async def test_scans_that_are_asked_together_each_get_their_own_page(store):
    made = [await store.append(Draft("ab"[n % 2], None, {}, {"n": n})) for n in range(6)]
    await store.append(Draft("a", "of a run", {}, {}))
    first, other = await asyncio.gather(store.scan("a", limit=2), store.scan("b"))
    rest = await store.scan("a", after=first[-1][0])
    assert [entry for _, entry in first + rest + other] == made[::2] + made[1::2]


async def test_an_erasure_takes_the_bodies_that_it_names_and_those_that_come_later(store):
    kept = await store.append(draft("kept", keys=["p"]))
    await store.append(draft("gone", ',"seq":4,"v":1}'))
    await store.append(Draft("push", None, {"keys": ["p:1"]}, {"text": "words"}))
    erasure = await store.erase(["gone"], ["p:"], {"by": "x"}, {"reason": "asked"})
    assert erasure.facts["erases"] == {"main": [4, 5]}
    await store.append(draft("gone"), expect=1)
    await store.append(draft("gone"))
    assert [entry.body for entry in await store.entries("gone")] == [None, {}, {}]
    assert ((await store.holder("p:1")).body, await store.holder("p")) == (None, kept)
    assert [row.id for row in await store.runs(Query(erased=True))] == ["gone"]


async def test_the_ledger_and_a_rotated_key_outlast_the_store(opening):
    async with closing(opening()) as first:
        entry = await first.append(draft("r"))
        rotation = await first.rotate_key({}, {})
        assert first.keys.public_jwk == rotation.facts["jwk"]
    with pytest.raises(Refused, match="closed"):
        await first.append(draft("late"))
    assert not await first.writable()
    async with closing(opening()) as second:
        assert (second.ledger_id, await second.entries("r")) == (first.ledger_id, [entry])
        _, new = await second.public_keys()
        claims = receipts.claims_of(await second.checkpoint(), receipts.CHECKPOINT, [new])
        assert claims["chains"] == {"main": rotation.head._asdict()}
