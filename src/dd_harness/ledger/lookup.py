"""Finds what a person means by an id or a name, as a screen printed it or as they typed it.

What is exact wins. Each function looks only `within` the runs that the asker may read, gives `None`
where nothing matches, and raises `Refused` with the candidates where several do.
"""

import asyncio
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import citing, citing_in_any_case, context_of, owner_of

MAX_OFFERED = 10
MAX_KNOWN = 1_000_000
"""Of people, and of agents."""

_PART_OF_AN_ID = re.compile(r"[0-9a-f-]{6,35}")


async def run(store: Reader, within: Query, given: str) -> str | None:
    """A run's id, from any six or more of its characters."""
    text = given.strip().strip("…").lower()
    if not text.isascii():
        return None
    like = Query(id_part=text) if _PART_OF_AN_ID.fullmatch(text) else Query(id=text)
    query = replace(within, id=like.id, id_part=like.id_part)
    rows = await store.runs(query, limit=MAX_OFFERED + 1)
    return _only(given, {r.id: f"{r.id} ({r.agent}, {r.started[:19]}Z)" for r in rows})


async def agent(store: Reader, within: Query, given: str) -> str | None:
    if await store.runs(replace(within, agent=given), limit=1):
        return given
    rows = await store.runs(replace(within, newest_per="agent"), limit=MAX_KNOWN)
    return _only(given, {r.agent: repr(r.agent) for r in rows if _alike(r.agent, given)})


async def owner(store: Reader, within: Query, named: Principal) -> str | None:
    """The pseudonym of whoever has the id of `named` or, failing that, has it as their name."""
    exact = owner_of(store.keys, named)
    if within.owner in (None, exact) and await store.runs(replace(within, owner=exact), limit=1):
        return exact
    known = await people(store, within)
    if app := named.via:
        known = [
            p for p in known if p.via and any(_alike(t, app.id) for t in (p.via.id, p.via.name))
        ]
    found = [one for one in known if _alike(one.id, named.id)]
    found = found or [one for one in known if _alike(one.name, named.id)]
    return _only(named.id, {owner_of(store.keys, p): described(p, named.tenant) for p in found})


async def people(store: Reader, within: Query) -> list[Principal]:
    """Everyone who has a run that is not erased, as their newest names them."""
    found = []
    for row in await store.runs(replace(within, erased=False, newest_per="owner"), limit=MAX_KNOWN):
        await asyncio.sleep(0)  # calls go first
        record = Record(await store.entries(row.id, alone=True))
        if not record.erased and not record.evaluation:
            found.append(record.principal)
    return found


def described(one: Principal, tenant: str) -> str:
    """With all that must be given to choose them, by someone who acts in `tenant`."""
    notes = [one.name] if one.name != one.id else []
    notes += [f"with the app {one.via.id!r}"] if one.via else []
    notes += [f"in the tenant {one.tenant!r}"] if one.tenant != tenant else []
    return repr(one.id) + (f" ({', '.join(notes)})" if notes else "")


async def cited(store: Reader, within: Query, given: str) -> str | None:
    """The tag of the runs that cite a record. The index has no ids, so a run gives the spelling."""
    spellings = list(_spellings(given))
    tag = citing_in_any_case(store.keys, given.strip())
    for row in await store.runs(replace(within, tag=tag, erased=False), limit=1):
        ending = Record(await store.entries(row.id, alone=True)).ending
        items = ending.get("envelope", {}).get("evidence", [])
        items = [*items, *ending["withheld"]["sources"]] if "withheld" in ending else items
        spellings += [i["source_id"] for i in items if _alike(i.get("source_id") or "", given)]
    for tag in (citing(store.keys, text) for text in spellings):
        if await store.runs(replace(within, tag=tag), limit=1):
            return tag
    return None


async def context(store: Reader, within: Query, given: str) -> str | None:
    """The pseudonym of a conversation."""
    for name in (context_of(store.keys, text) for text in _spellings(given)):
        if await store.runs(replace(within, context=name), limit=1):
            return name
    return None


def _spellings(given: str) -> Iterable[str]:
    text = given.strip()
    return dict.fromkeys((given, text, text.lower(), text.upper()))


def _alike(one: str, other: str) -> bool:
    ours, theirs = (unicodedata.normalize("NFKC", t).casefold().split() for t in (one, other))
    return ours == theirs


def _only(given: str, candidates: Mapping[str, str]) -> str | None:
    """The one key. The values are what a person is told of each."""
    if len(candidates) > 1:
        offered = ", ".join(list(candidates.values())[:MAX_OFFERED])
        more = " and others" * (len(candidates) > MAX_OFFERED)
        raise Refused("invalid-params", f"{given[:200]!r} could mean {offered}{more}; say which")
    return next(iter(candidates), None)
