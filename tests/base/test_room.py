"""The bound on bytes in flight, and the short cuts that large inputs take."""

import asyncio
import json
import random
import time

import orjson
import pytest
import rfc8785
from support.wire_agent import until

from dd_harness.base import http
from dd_harness.base.cached import Latest
from dd_harness.base.errors import Refused
from dd_harness.base.room import SMALL_BYTES, Room, Share, Unsent, heavy
from dd_harness.checks.detectors import STRETCH
from dd_harness.checks.privacy import screen
from dd_harness.domain.answer import Output, text_of
from dd_harness.domain.events import Chunk
from dd_harness.domain.profile import Privacy
from dd_sdk.documents import MAX_WIRE_DEPTH, DocumentError, parse, parsed_size
from dd_sdk.hashing import canonical

LARGE = 2 * SMALL_BYTES


async def taking(share, size):
    task = asyncio.create_task(share.take(size))
    await asyncio.sleep(0)
    return task


async def test_a_large_body_waits_for_room_and_a_small_one_does_not():
    room = Room(2 * LARGE)
    first, second, third = Share(room), Share(room), Share(room)
    await first.take(LARGE)
    await second.take(LARGE)
    waiting = await taking(third, LARGE)
    assert not waiting.done() and third.waiting
    assert (await taking(Share(room), SMALL_BYTES)).done()
    first.close()
    await waiting
    assert room.held == {"bytes": 2 * LARGE, "values": 0}


async def test_the_oldest_body_goes_on_when_all_have_filled_the_room():
    room = Room(2 * LARGE)
    first, second = Share(room), Share(room)
    await first.take(LARGE)
    await second.take(LARGE)
    waiting = await taking(second, 1)
    assert (await taking(first, LARGE)).done() and not waiting.done()
    second.close()  # its run has ended, and a late answer is still being read
    await waiting
    first.close()
    assert (room.held, room.shares) == ({"bytes": 0, "values": 0}, {})


async def test_a_table_waits_for_other_tables_and_text_does_not():
    room, cells = Room(4 * LARGE), [7] * SMALL_BYTES

    async def parsing(value):
        share, written = Share(room, patience_s=0), orjson.dumps(value)
        await share.take(len(written))
        await share.take_values(written)
        return share

    text, table = await parsing("x" * SMALL_BYTES), await parsing(cells)
    text.close()
    with pytest.raises(Refused, match="max_bytes_in_flight"):
        await parsing(cells)
    await parsing("7," * SMALL_BYTES)
    await parsing(cells[: SMALL_BYTES // 2 - 1])  # its bytes are few
    assert room.held["values"] == table._held["values"] > room.limit


async def test_a_body_gives_back_the_room_of_a_small_table_when_it_grows_large_or_ends():
    room, written = Room(LARGE), orjson.dumps([7] * 100_000)

    async def parsing(share):
        await share.take(len(written))
        await share.take_values(written)

    await parsing(first := Share(room))
    with pytest.raises(Refused, match="max_bytes_in_flight"):
        await parsing(refused := Share(room, patience_s=0))
    assert refused.waits == 1
    await first.take(SMALL_BYTES)
    await parsing(second := Share(room, patience_s=0))
    waiting = asyncio.create_task(parsing(third := Share(room)))
    await until(lambda: third.waiting)
    third.close()
    await waiting
    second.close()
    assert not room.for_small_tables.shares


@pytest.mark.parametrize("write", [orjson.dumps, lambda one: json.dumps(one, indent=1).encode()])
@pytest.mark.parametrize("text", ["", ",", '",', ',"",', "\\", '\\",', "é,"])
def test_what_strings_hold_is_no_structure(write, text):
    value = {text: [text, 1.5, {}], "next": [[None], f"[{text}"]}
    commas, strings, containers = 4, 4, 5
    assert parsed_size(write(value)) == 16 * (commas + strings) + 32 * containers


@pytest.mark.parametrize("is_sent", [True, False])
async def test_an_unsent_answer_keeps_its_room_for_a_while(monkeypatch, is_sent):
    monkeypatch.setattr("dd_harness.base.room.UNSENT_S", 60 if is_sent else 0.05)
    room, unsent = Room(LARGE), Unsent()
    await (answer := unsent.keep(Share(room))).take(LARGE)
    unsent.ready()
    waiting = await taking(Share(room, patience_s=10), LARGE)
    assert not waiting.done()
    if is_sent:
        unsent.close()
    await waiting
    answer.close()
    assert room.held["bytes"] == LARGE


@pytest.mark.parametrize("write", [orjson.dumps, json.dumps])
@pytest.mark.parametrize("text", ["", "[[{", "]]}", '"[', "\\", '\\"]', '""'])
def test_brackets_in_strings_are_no_nesting(write, text):
    value = text
    for level in range(MAX_WIRE_DEPTH):
        value = [text, value, text] if level % 2 else {text: value}
    assert parse(write(value)) == value
    with pytest.raises(DocumentError, match="deeper"):
        parse(write([[], value]))


async def test_large_work_does_not_go_on_while_the_loop_is_busy():
    done = []
    pieces = asyncio.gather(*(heavy(done.append, n) for n in range(10)))
    await asyncio.sleep(0)
    time.sleep(0.05)
    assert len(done) <= 2
    await pieces
    assert sorted(done) == list(range(10))


@pytest.mark.parametrize(("size", "most"), [(10, 64), (10_000, 14), (200_000, 1)])
async def test_others_are_served_between_the_events_of_a_buffered_stream(size, most):
    async def chunks():
        yield b"data: %b\n\n" % (b"x" * size) * 70

    heard = 0

    async def listen():
        nonlocal heard
        async for _ in http.sse_data(http.Response(200, {}, chunks(), tuple), 2**24):
            heard += 1

    listening = asyncio.create_task(listen())
    await asyncio.sleep(0)
    assert heard == most
    await listening
    assert heard == 70


def test_an_artifact_is_held_only_if_it_is_the_same_as_json():
    artifact = {"artifactId": "a", "parts": [{"data": {"n": 1}}], "metadata": {"n": 1}}
    output = Output(artifacts=[artifact])
    changes = [{}, {"parts": [{"data": {"n": 1.0}}]}, {"parts": [{"data": {"n": True}}]}]
    changes += [{"metadata": {"n": True}}, {"parts": artifact["parts"] * 2}]
    assert [output.holds(artifact | one) for one in changes] == [True, True, False, False, False]


def test_an_append_changes_no_chunk_and_no_earlier_copy():
    def piece(text):
        return {"artifactId": "a", "parts": [{"text": text}], "metadata": {text: 1}}

    output, copies, pieces = Output(), [], [piece(text) for text in "abcde"]
    for one, append in zip(pieces, [False, True, True, False, True], strict=True):
        output.apply(Chunk(one, append))
        copies.append(output.copy())
    copies[1].apply(Chunk(piece("x"), append=True))
    said = ["a", "abx", "abc", "d", "de"]
    assert [text_of(one.parts, "") for one in copies] == said
    assert ["".join(one.artifacts[0]["metadata"]) for one in copies] == said
    assert pieces == [piece(text) for text in "abcde"]


def test_floats_of_every_size_have_their_canonical_form():
    draw = random.Random(1)
    floats = [draw.uniform(-10, 10) * 10.0**power for power in range(-9, 24) for _ in range(50)]
    value = {"all": [*floats, *(float(round(one)) for one in floats), -0.0, 0.001, 1e15]}
    value["rows"] = [{"z": one, "a": [one]} for one in floats[:1001]]
    for document in (value, value | {"more": [{"\uffff": 2.5, "😀": 1.0}] * 501}):
        assert canonical(document) == rfc8785.dumps(document)


@pytest.mark.parametrize(
    "value",
    ["ada@example.org", "4111 1111 1111 1111", "Token: a8f3k2m9x7q1w5e6r4", "password=h0rse!x"],
)
def test_personal_data_is_found_wherever_a_long_text_is_divided(value):
    policy = Privacy.model_validate({"stored": "redact"}).stored
    alone = screen(policy, value).value
    assert "removed]" in alone
    for start in (STRETCH - len(value), STRETCH - 5, STRETCH - 1, STRETCH, STRETCH + 1):
        assert screen(policy, f"{' ' * start}{value} ").value == f"{' ' * start}{alone} "


def test_a_memory_keeps_the_values_that_were_put_last():
    memory = Latest(10)
    for key in "abca":
        memory.put(key, key.upper(), 3)
    memory.put("d", "D", 4)
    assert [memory.get(key) for key in "abcd"] == ["A", None, "C", "D"]
    memory.put("c", "too large", 11)
    assert ([memory.get(key) for key in "acd"], memory.size) == (["A", None, "D"], 7)
