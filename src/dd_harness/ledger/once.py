"""Stores each thing that a task says once. docs/ledger.md gives the stored form.

A later turn holds only what it adds to its task, a large value that a run already holds is named
and not written again, and the pieces of a long answer are only measured. `lean` takes all these out
of a body. `whole` puts them back as a store reads a run, so no other code meets the stored form.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from dd_harness.base import cached
from dd_harness.base.errors import HarnessError
from dd_harness.base.room import ON_THE_LOOP_BYTES, Share, aside, room_to_read, size_of, weigh
from dd_harness.domain.answer import is_aside, is_same
from dd_harness.ledger.entries import AnyEntry, Entry
from dd_harness.ledger.kinds import ERASURE, Earlier
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Reader
from dd_sdk.documents import Json

LARGE = 1024
"""The bytes from which a value is worth naming."""
_SEARCHED = 4 * LARGE
"""In less, a search for repeats would cost more than their bytes."""
MAX_PLACES = 2000
"""How many places of a body are compared. A repeat in any other is merely stored again."""
_COMPARED: tuple[tuple[str, ...], ...] = (
    ("envelope", "payload"),
    ("envelope", "evidence"),
    ("run", "request"),
    ("held",),
    ("reply",),
)
"""Where a body has what was said."""
_NESTED = (dict, list)
_DOCUMENTS = ("input", "payload", "data")
"""The keys whose values are compared as a whole, as text is anywhere."""
MAX_REMEMBERED_BYTES = 2**24
"""Of the tasks last read, so that a turn need not read all those before it again."""
LOOK_S = 2.0
"""How often a replica looks for another's erasures."""
Read = Callable[[str, Share | None], Awaitable[list[AnyEntry]]]
"""Gives any run's entries as they are stored, once the share has room for them."""

Path = tuple[str | int, ...]


async def lean(body: Json, earlier: Earlier, before: Sequence[Entry]) -> Json:
    """The body as it is stored. `earlier` is what its task had, and `before` its run's entries."""
    if "run" not in body and "reply" not in body:
        return body
    body = _this_turn(body, earlier) if earlier else body
    if (size := _said(body)) < 2 * LARGE:
        return body
    if _SEARCHED <= size <= ON_THE_LOOP_BYTES:  # a search takes in the envelope
        size = weigh(body)
    return await aside(size, _once, body, earlier, before)


def _said(body: Json) -> int:
    """The size of what may be left out."""
    return weigh(body.get("run"), body.get("held"), body.get("reply"))


def _once(body: Json, earlier: Earlier, before: Sequence[Entry]) -> Json:
    body = _measured(body)
    if _said(body) < _SEARCHED:
        return body
    held: dict[str | bytes, tuple[int, Path]] = {}
    for version, entry in enumerate(before, 1):
        if isinstance(old := entry.body, dict) and ("run" in old or "reply" in old):
            # An earlier release kept a later turn whole, so its places are not these.
            _repeats(_this_turn(old, earlier) | {"reply": {}} if earlier else old, version, held)
    repeats = _repeats(body, len(before) + 1, held)
    for path, _, _ in repeats:
        body = _put(body, path, None)
    return {**body, "repeats": repeats} if repeats else body


async def whole(read: Read, run: str, alone: bool) -> list[Entry]:
    """A run's entries as they were before `lean`."""
    async with room_to_read() as share:
        return await _whole(read, run, alone, share)


async def _whole(read: Read, run: str, alone: bool, share: Share | None) -> list[Entry]:
    erasures = _REMEMBERED.erasures
    entries = await _restored(await read(run, share))
    if alone or not entries or "previous" not in entries[0].facts:
        return list(entries)
    turns, task, waits = [Record(entries)], entries[0].facts["task"], share and share.waits
    known = _REMEMBERED.get(task)
    # An erasure, by whatever process, always takes the first turn, whose id the task has.
    if known and not any(entry.body for entry in (await read(task, share))[:1]):
        known = None
    while (turn := turns[-1]).earlier and "history" not in turn.earlier:
        if known and known.before == turn.entries[0].hash:
            start, size = known.earlier, known.size
            break
        turns.append(Record(await _restored(await read(str(turn.previous), share))))
    else:
        start, size = turn.earlier, size_of(turn.earlier)
    if share and share.waits != waits:  # meanwhile the run may have ended or been erased
        del entries, turns, turn, start
        return await _whole(read, run, alone, None)
    history, artifacts = list(start.get("history", ())), _by_id(start.get("artifacts", ()))
    for turn in reversed(turns[1:]):
        size += size_of(turn.message, turn.reply)
        history += turn.said
        if turn.released:
            artifacts = _added(
                artifacts if "appends" in turn.ending else {}, turn.reply, dict(turn.ending)
            )
    now: Earlier = {"history": list(history), "artifacts": list(artifacts.values())}
    if not turns[-1].erased and erasures == _REMEMBERED.erasures:
        _REMEMBERED.put(task, _Past(entries[0].hash, now, size), size)
    else:
        _REMEMBERED.drop(task)
    return [replace(e, body=_in_task(e.body, history, artifacts)) if e.body else e for e in entries]


async def keep_forgetting(store: Reader) -> None:
    """Where other processes erase too. Until this has heard, `whole` finds out as it reads."""
    seen = 0
    while True:
        await asyncio.sleep(LOOK_S)
        try:
            async for cursor, erasure in ERASURE.scan(store, seen, page=50):
                seen = cursor
                if runs := erasure.facts["runs"]:  # else it may only end a sealed request
                    cached.forget(runs)
        except HarnessError:  # there may have been one
            cached.forget(())


# What earlier turns hold


class _Past(NamedTuple):
    before: str
    """The hash of the first entry of the turn that came next."""
    earlier: Earlier
    size: int


class _Remembered(cached.Latest[str, _Past]):
    """By task. Each is tied to a hash, so one memory serves every store."""

    erasures = 0

    def forget(self, _: object) -> None:
        """Every task goes, and any that is being read."""
        self.clear()
        self.erasures += 1


_REMEMBERED = _Remembered(MAX_REMEMBERED_BYTES)
cached.ON_ERASURE.append(_REMEMBERED.forget)


def _this_turn(body: Json, earlier: Earlier) -> Json:
    if "earlier" in body.get("run", ()):
        body = _put(body, ("run", "earlier"), {"paused": earlier["paused"]})
    had, has = _by_id(earlier["artifacts"]), body.get("reply", {}).get("artifacts", [])
    if not had or list(had) != [artifact["artifactId"] for artifact in has[: len(had)]]:
        return body
    changed, appends = [], []
    for artifact in has:
        old = had.get(name := artifact["artifactId"])
        if is_same(old, artifact):
            continue
        if old and is_same(artifact["parts"][: (kept := len(old["parts"]))], old["parts"]):
            appends.append(name)
            artifact = {**artifact, "parts": artifact["parts"][kept:]}
        changed.append(artifact)
    return {**_put(body, ("reply", "artifacts"), changed), "appends": appends}


def _added(artifacts: dict[str, Json], reply: Json, body: Json) -> dict[str, Json]:
    """Brings `artifacts` up to the end of a turn, in place."""
    appends = set(body.get("appends", ()))
    for name, artifact in _by_id(reply.get("artifacts", ())).items():
        kept = artifacts[name]["parts"] if name in appends and name in artifacts else []
        artifacts[name] = {**artifact, "parts": kept + artifact["parts"]}
    return artifacts


def _in_task(body: Json, history: list[Json], artifacts: dict[str, Json]) -> Json:
    if (earlier := body.get("run", {}).get("earlier")) and "history" not in earlier:
        before = {"history": history, "artifacts": list(artifacts.values())}
        body = _put(body, ("run", "earlier"), before | earlier)
    if "appends" in body:
        now = _added(dict(artifacts), body["reply"], body)
        body = _put(body, ("reply", "artifacts"), list(now.values()))
        del body["appends"]
    return body


def _by_id(artifacts: Sequence[Json]) -> dict[str, Json]:
    return {artifact["artifactId"]: artifact for artifact in artifacts}


# The pieces of an answer


def _measured(body: Json) -> Json:
    """Each piece that comes next in the answer's text gives way to its length."""
    text, at = _answer(body), 0
    if len(text) < LARGE or not body.get("reply"):
        return body

    def measure(part: Json) -> Json:
        nonlocal at
        if (piece := part.get("text")) and not is_aside(part):
            for gap in (0, 1):  # separate statements have a line each
                if text.startswith(piece, at + gap):
                    at += gap + len(piece)
                    return {**part, "text": [gap, len(piece)] if gap else len(piece)}
        return part

    reply = dict(body["reply"])
    for key in reply.keys() & {"artifacts", "history"}:
        reply[key] = [dict(holder) for holder in reply[key]]
    if "message" in reply:
        reply["message"] = dict(reply["message"])
    for holder in _holders(reply):
        holder["parts"] = [measure(part) for part in holder["parts"]]
    return {**body, "reply": reply, "measured": True} if at else body


def _cut_again(body: Json) -> None:
    text, at = _answer(body), 0
    for holder in _holders(body["reply"]):
        for part in holder["parts"]:
            if isinstance(measure := part.get("text"), int | list):
                gap, length = measure if isinstance(measure, list) else (0, measure)
                at += gap + length
                part["text"] = text[at - length : at]


def _answer(body: Json) -> str:
    payload = (body.get("held") or body.get("envelope") or {}).get("payload") or {}
    return text if isinstance(text := payload.get("message_text"), str) else ""


def _holders(reply: Json) -> Iterator[Json]:
    yield from reply.get("artifacts", ())
    yield from reply.get("history", ())
    yield from [reply["message"]] if "message" in reply else ()


# What the run itself holds


def _repeats(
    body: Json, version: int, held: dict[str | bytes, tuple[int, Path]]
) -> list[tuple[Path, int, Path]]:
    """Each place whose value is in `held`, and where that stands. The others join `held`.

    The envelope comes first and keeps all of its own, so that it reads as the caller got it.
    """
    found: list[tuple[Path, int, Path]] = []
    for start in _COMPARED:
        if not (holder := body.get(top := start[0])):
            continue
        unseen: list[tuple[Any, Path]] = [(holder.get(start[1]) if start[1:] else holder, start)]
        for _ in range(MAX_PLACES):
            if not unseen:
                break
            value, path = unseen.pop()
            form: str | bytes = value if isinstance(value, str) else b""
            if path[-1] in _DOCUMENTS and isinstance(value, _NESTED):
                form = orjson.dumps(value)
                if len(form) < LARGE:
                    continue
            if len(form) >= LARGE:
                if form in held and top != "envelope":
                    found.append((path, *held[form]))
                    continue
                held.setdefault(form, (version, path))
            if isinstance(value, _NESTED) and len(value) <= 100:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                unseen += [
                    (item, (*path, key))
                    for key, item in items
                    if (len(item) >= LARGE if type(item) is str else isinstance(item, _NESTED))
                ][::-1]
    return found


async def _restored(entries: list[AnyEntry]) -> list[AnyEntry]:
    """The bodies are fresh from their lines, so they are changed in place."""
    for entry in entries:
        for path, version, source in entry.body.pop("repeats", ()) if entry.body else ():
            _at(entry.body, path[:-1])[path[-1]] = _at(entries[version - 1].body, source)
        if entry.body and entry.body.pop("measured", False):
            await aside(weigh(entry.body["reply"]), _cut_again, entry.body)
    return entries


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _put(within: Any, path: Path, value: Any) -> Any:
    """A copy with `value` at the path, which shares all the rest."""
    copy = within.copy()
    copy[path[0]] = _put(within[path[0]], path[1:], value) if path[1:] else value
    return copy
