"""The PostgreSQL store: any number of writers, each with a chain of its own."""

import asyncio
import contextvars
import logging
import os
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from psycopg.rows import TupleRow

from dd_harness.base.clock import stamp, uuid7
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.base.jobs import Grouped
from dd_harness.ledger import receipts
from dd_harness.ledger.entries import AnyEntry, Draft, Entry, Head, seal
from dd_harness.ledger.feature_kinds import PUBLICATION
from dd_harness.ledger.jsonl import CHAIN, Append, sealed
from dd_harness.ledger.keys import (
    PSEUDONYM_FILE,
    PUBLISHED,
    SIGNING_FILE,
    VOUCHED_FILE,
    Keys,
    new_signing_key,
    public_half,
)
from dd_harness.ledger.kinds import (
    CHAIN_START,
    ERASURE,
    KEY,
    UNANCHORED,
    ActorBody,
    ActorFacts,
    KeyFacts,
)
from dd_harness.ledger.postgres import reader
from dd_harness.ledger.postgres.database import (
    STATEMENT_S,
    AsyncConnection,
    Connection,
    Database,
    Values,
    alone,
    is_ready,
    streamed,
    upgrade,
)
from dd_harness.ledger.postgres.reader import (
    PostgresReader,
    as_json,
    derived,
    entry_of,
    escaped,
    heads_as_json,
    ledger_in,
    unescaped,
    whole_ledger_in,
)
from dd_harness.ledger.store import Conflict, check_indexable
from dd_sdk.documents import Json

INSERT = "SELECT dd_insert(%s, %b, %s::jsonb)"
LOST_ENTRIES = "the stored checkpoint names entries that the ledger no longer holds"
ACCEPT_LOSS = "restore a backup, or accept the loss with `UPDATE dd_ledger SET checkpoint = NULL`"

log = logging.getLogger(__name__)


def start(connection: Connection, keys: Keys) -> str:
    """The ledger's id. Of replicas that start together, the first makes it, and its keys."""
    upgrade(connection)
    try:
        return _start(connection, keys)
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise ConfigError(keys.directory, None, cause, "check DD_KEYS_DIR") from None


def _start(connection: Connection, keys: Keys) -> str:
    with alone(connection):
        if ledger_in(connection) is None:
            _found(connection, keys)
        ledger = whole_ledger_in(connection)
        _settle_keys(connection, keys)
        if not keys.can_sign(ledger.kid):
            _replace_lost_key(connection, keys)
    with alone(connection):
        connection.execute("SELECT FROM dd_ledger FOR SHARE")  # no rotation comes in between
        ledger = whole_ledger_in(connection)
        if not keys.adopt(ledger.kid):
            cause = f"the signing key is not {ledger.kid}, with which this ledger is signed"
            raise HarnessError(cause, f"give every replica the current {SIGNING_FILE}")
        if ledger.checkpoint is not None:
            _check_against(connection, ledger.checkpoint)
        for last in PUBLICATION.among(_of_kind(connection, PUBLICATION)[-1:]):
            # A restore leaves none noted.
            if reader.is_vouched(keys, last):
                keys.note_publication(last.facts["number"], last.hash)
    return ledger.id


def first_entry(ledger_id: str, keys: Keys) -> Draft:
    return CHAIN_START.draft({"ledger": ledger_id, "pseudonyms": keys.pseudonym("check")}, {})


def check_pseudonyms(first: AnyEntry, keys: Keys) -> None:
    if first.facts.get("pseudonyms") != keys.pseudonym("check"):
        remedy = "set DD_KEYS_DIR to where this ledger's keys are"
        raise ConfigError(keys.directory, None, "holds another ledger's keys", remedy)


def register(connection: Connection, ledger_id: str, *, moving: bool) -> None:
    connection.execute("INSERT INTO dd_ledger (id, moving) VALUES (%s, %s)", [ledger_id, moving])
    connection.execute("INSERT INTO dd_chains VALUES (%s)", [CHAIN])


def _found(connection: Connection, keys: Keys) -> None:
    if keys.newest_publication()[0]:
        cause = "belongs to a ledger that has published a release, and the database has no ledger"
        remedy = f"check DD_DATABASE_URL or, to begin anew, delete {PUBLISHED}.* there"
        raise ConfigError(keys.directory, None, cause, remedy)
    keys.create_missing(new_ledger=True)
    reader.vouch_for(keys, ())
    ledger_id, head = uuid7(), Head()
    register(connection, ledger_id, moving=False)
    for draft in (first_entry(ledger_id, keys), KEY.draft({"jwk": keys.public_jwk}, {})):
        head = _insert(connection, keys, draft, CHAIN, head)
    token = receipts.checkpoint(keys, ledger_id, {CHAIN: head}, stamp())
    connection.execute("UPDATE dd_ledger SET checkpoint = %s", [token])


def _replace_lost_key(connection: Connection, keys: Keys) -> None:
    """Not while another replica writes: it has the key, and this one was merely not given it."""
    if _others_write(connection):
        return
    log.warning("the signing key is new, and no earlier key vouches for it")
    keys.stage(secret := new_signing_key())
    ((chain, *head),) = connection.execute("SELECT * FROM dd_claim('')")
    draft = KEY.draft({"jwk": public_half(secret)}, {})
    _insert(connection, keys, draft, chain, Head(*head))


def _insert(connection: Connection, keys: Keys, draft: Draft, chain: str, after: Head) -> Head:
    mac = reader.mac_for(keys, draft) if reader.needs_vouching(draft) else None
    entry, line = seal(draft, chain, after, stamp(), mac)
    connection.execute(INSERT, [chain, line, as_json(derived(entry))])
    return entry.head


def _others_write(connection: Connection) -> bool:
    return connection.execute("SELECT FROM dd_writers").rowcount > 0


def _settle_keys(connection: Connection, keys: Keys) -> None:
    """Have the keys in their directory alone, and know that they are this ledger's.

    An earlier version may have left them in `dd_secrets`. They leave it only once they are on disk,
    so a start that is cut off loses nothing. What the database holds is trusted just once, and it
    is the directory that says whether that has been.
    """
    held = "SELECT name, secret FROM dd_secrets WHERE name = ANY (%s)"
    names = [PSEUDONYM_FILE, SIGNING_FILE]
    secrets: dict[str, bytes] = dict(connection.execute(held, [names]).fetchall())
    first_time = not keys.has(VOUCHED_FILE)
    if first_time and (secrets or keys.has(PSEUDONYM_FILE)) and _others_write(connection):
        cause = f"has no file {VOUCHED_FILE!r}, and other replicas are writing the ledger"
        remedy = (
            "share their DD_KEYS_DIR or, if they are of an earlier version, stop them all first"
        )
        raise ConfigError(keys.directory, None, cause, remedy)
    if secrets:
        keys.take({n: s for n, s in secrets.items() if first_time or keys.has(n)}, "the database")
    keys.pseudonym("readable")
    for first in _of_kind(connection, CHAIN_START)[:1]:
        check_pseudonyms(first, keys)
    if first_time:
        kinds = ["key", *(f"{start}%" for start in reader.GOVERNING)]
        select = "SELECT line FROM dd_entries WHERE run IS NULL AND kind LIKE ANY (%s)"
        reader.vouch_for(keys, (entry_of(one) for (one,) in streamed(connection, select, [kinds])))
        log.warning("the keys now vouch for the releases and documents that the database holds")
    if secrets:
        keys.sign({}, "readable")
        connection.execute("TRUNCATE dd_secrets")  # DELETE would leave them in the table's file
        moved = "the keys have moved from the database to %s: back that up, then rotate the key"
        log.warning(moved, keys.directory)


def _check_against(connection: Connection, token: str) -> None:
    """Refuse a ledger that has lost entries: writing on would hide the loss."""
    try:
        heads = heads_as_json(receipts.heads_named(token, receipts.CHECKPOINT))
        if connection.execute("SELECT dd_holds(%s::jsonb)", [heads]).fetchone() != (True,):
            raise HarnessError(LOST_ENTRIES, ACCEPT_LOSS)
        published = [entry.facts["jwk"] for entry in KEY.among(_of_kind(connection, KEY))]
        receipts.claims_of(token, receipts.CHECKPOINT, published)
    except receipts.BadSignature as error:
        cause = f"the stored checkpoint does not fit the ledger: {error}"
        raise HarnessError(cause, ACCEPT_LOSS) from None


def _of_kind(connection: Connection, kind: str) -> list[AnyEntry]:
    select = "SELECT line FROM dd_entries WHERE run IS NULL AND kind = %s ORDER BY position"
    return [entry_of(line) for (line,) in connection.execute(select, [kind])]


_LOOK = """SELECT kid, checkpoint,
    (SELECT jsonb_object_agg(chain, jsonb_build_array(seq, hash)) FROM dd_heads) FROM dd_ledger"""
# A checkpoint replaces only the one that was read with its heads, so none goes back in time.
_STORE = """WITH stored AS (
        UPDATE dd_ledger SET checkpoint = %(new)s
        WHERE checkpoint IS NOT DISTINCT FROM %(old)s AND dd_holds(%(signed)s::jsonb) RETURNING 1)
    SELECT dd_holds(%(signed)s::jsonb), EXISTS (SELECT FROM stored)"""


class Anchor:
    def __init__(self, database: Database, ledger_id: str, keys: Keys) -> None:
        self._database = database
        self._ledger_id = ledger_id
        self._keys = keys
        self.fault: str | None = None
        """Why this replica must not write, until `store` succeeds."""

    async def look(self) -> tuple[dict[str, Head], str | None]:
        """Every chain's head, and the stored checkpoint, at one moment."""
        ((kid, token, heads),) = await self._database.fetch(_LOOK)
        await self._take_up(kid)
        return {chain: Head(*head) for chain, head in sorted((heads or {}).items())}, token

    async def follow(self, kid: str | None) -> None:
        """Take up a new signing key if that can be done now. The old one stays published."""
        with suppress(Refused):
            await self._take_up(kid)

    async def store(self, *, insist: bool = True, anew: bool = False) -> None:
        """Bring the stored checkpoint up to date. A missing one is replaced only if `anew`."""
        while True:
            heads, old = await self.look()
            try:
                signed = {} if old is None else receipts.heads_named(old, receipts.CHECKPOINT)
            except receipts.BadSignature as error:
                raise self._faulty(f"the stored checkpoint is damaged: {error}") from None
            if signed.keys() - heads.keys():
                raise self._faulty(f"{LOST_ENTRIES}; {ACCEPT_LOSS}")
            if signed == heads or (old is None and not anew):
                break
            new = receipts.checkpoint(self._keys, self._ledger_id, heads, stamp())
            values = {"new": new, "old": old, "signed": heads_as_json(signed)}
            ((held, stored),) = await self._database.fetch(_STORE, values)
            if not held:
                raise self._faulty(f"{LOST_ENTRIES}; {ACCEPT_LOSS}")
            if stored or not insist:
                break
        self.fault = None

    async def _take_up(self, kid: str | None) -> None:
        if kid == self._keys.public_jwk["kid"]:
            return
        ((kid,),) = await self._database.fetch("SELECT kid FROM dd_ledger")
        with suppress(ConfigError, OSError):
            if self._keys.adopt(str(kid)):
                return
        raise self._faulty(f"this replica lacks the key {kid}; give it the current {SIGNING_FILE}")

    def _faulty(self, fault: str) -> Refused:
        if fault != self.fault:
            log.error("the ledger cannot be written: %s", fault)
        self.fault = fault
        return Refused("ledger-unavailable", "the ledger cannot be written; try again later")


SETTLE_S = 2.0
"""How long to try to learn what became of a batch whose connection was lost."""
BYTES_PER_S = 4 * 2**20
"""A batch gets one more second for each so many bytes."""
ERASURE_S = 60.0

_APPEND = "SELECT dd_append(%s, %s, %s, %s::integer[], %b, %s::jsonb)"


class Sealed(NamedTuple):
    entry: AnyEntry
    line: bytes
    terms: Json
    """What is derived from it, and the conditions that `dd_objection` checks."""


class Written(NamedTuple):
    lost: list[tuple[int, Any, str]]
    """The index, what and name of each entry that stood in the way. Then nothing was written."""
    kid: str | None = None


class Chain:
    """Held for as long as its connection lasts. The next connection may get another."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: AsyncConnection | None = None
        self._writer = ""
        self.name = ""
        self.head = Head()

    @property
    def held(self) -> bool:
        return self._connection is not None and is_ready(self._connection)

    async def claim(self) -> None:
        await self.release()
        if self.head.seq:
            held = "SELECT dd_holds(%s::jsonb)"
            last = heads_as_json({self.name: self.head})
            if await self._database.fetch(held, [last]) != [(True,)]:
                lost = "the database has lost entry %d of chain %s, which it had confirmed"
                log.error(lost, self.head.seq, self.name)
        self._connection, self._writer = await self._database.take(), os.urandom(16).hex()
        try:
            self.name, seq, digest = await self._call("SELECT * FROM dd_claim(%s)", [self._writer])
        except BaseException:
            await self.release()
            raise
        self.head = Head(seq, digest) if seq else Head()

    async def release(self) -> None:
        if self._connection:
            await self._connection.close()
            self._connection = None

    async def write(self, batch: Sequence[Sealed]) -> Written | None:
        """`None` says that nothing was written, and that the chain is no longer held."""
        lines = b"".join(one.line for one in batch)
        terms = as_json([{**one.terms, "size": len(one.line)} for one in batch])
        numbers = {zlib.crc32(name.encode()) >> 1 for one in batch for name in _touched(one.terms)}
        locks = f"{{{','.join(map(str, sorted(numbers)))}}}"
        values = [self.name, self._writer, self.head.hash, locks, lines, terms]
        slow = ERASURE_S if "blanks" in batch[0].terms else STATEMENT_S + len(lines) // BYTES_PER_S
        head = batch[-1].entry.head
        try:
            (answer,) = await self._call(_APPEND, values, slow)
        except Refused:
            await self.release()
            answer = {"lost": []} if await self._was_written(head) else None
        if answer is None:
            await self.release()
            return None
        if not answer["lost"]:
            self.head = head
        return Written(**answer)

    async def _call(self, statement: str, values: list[Any], slow: float = STATEMENT_S) -> TupleRow:
        assert self._connection is not None
        async with self._database.watched(self._connection, slow):
            cursor = await self._connection.execute(statement, values)
            return (await cursor.fetchall())[0]

    async def _was_written(self, head: Head) -> bool:
        values = [self._writer, heads_as_json({self.name: head})]
        until = time.monotonic() + SETTLE_S
        while True:
            with suppress(Refused):
                found = await self._database.fetch("SELECT dd_settle(%s, %s::jsonb)", values)
                return bool(found[0][0])
            if time.monotonic() >= until:
                log.error("chain %s may or may not reach entry %d", self.name, head.seq)
                detail = "the ledger's database became unavailable during a write; try again later"
                raise Refused("ledger-unavailable", detail)
            await asyncio.sleep(0.1)


def _touched(terms: Json) -> Iterator[str]:
    """What no other batch may touch at the same time."""
    # Entries of no run share one name, so that their positions are in the order of their commits.
    yield terms.get("run", "")
    if "previous" in terms:
        yield terms["previous"]
    for names in ("keys", "counts", "room"):
        yield from terms.get(names, ())


BATCH = 128
"""Each entry takes a few locks, of which a server has room for some thousands."""
BATCH_BYTES = 32 * 2**20
"""A batch takes no further entry once it is this large."""
WATCH_EVERY_S = 1.0

Standing = dict[str, tuple[int, bool]]
"""The versions of runs, and whether they are erased."""


class PostgresStore(PostgresReader):
    """Seals entries as if they will win, and lets one statement check and write them all."""

    def _open(self, connection: Connection) -> None:
        self.ledger_id = start(connection, self.keys)
        self.replica = os.urandom(6).hex()
        """Names this process in the runs that it works on."""
        self._chain = Chain(self.database)
        self._anchor = Anchor(self.database, self.ledger_id, self.keys)
        self._appends = Grouped[Append, AnyEntry](self._commit, self._background, BATCH)
        self._turn = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> AnyEntry:
        """After an outage that began in mid-write, a `Refused` entry may have been written."""
        self._check_open()
        check_indexable(draft.facts)
        if draft.facts.get("state") == "working":
            draft = replace(draft, facts={**draft.facts, "replica": self.replica})
        return await self._appends.ask(Append(draft, expect, reserve))

    async def public_keys(self) -> list[Json]:
        """Whoever fetches these believes what they sign, so one that was slipped in is left out."""
        found = KEY.among([entry async for _, entry in KEY.scan(self)])
        return [entry.facts["jwk"] for entry in found if reader.is_vouched(self.keys, entry)]

    async def working(self, *, except_of: Sequence[str]) -> list[tuple[str, int]]:
        """The id and version of each working run whose replica is none of these."""
        select = """SELECT id, version FROM dd_runs WHERE state = 'working'
            AND (replica = ANY (%s::text[])) IS NOT TRUE ORDER BY position"""
        rows = await self._fetch(select, [list(except_of)], prepare=False)
        return [(unescaped(run), version) for run, version in rows]

    async def erase(
        self, runs: Sequence[str], key_prefixes: Sequence[str], facts: ActorFacts, body: ActorBody
    ) -> AnyEntry:
        ids, prefixes = [escaped(run) for run in runs], [escaped(p) for p in key_prefixes]

        async def erasure() -> tuple[Draft, Json]:
            select = "SELECT * FROM dd_erasable(%s::jsonb, %s::jsonb) ORDER BY chain, seq"
            places = await self._fetch(select, [as_json(ids), as_json(prefixes)])
            erases: dict[str, list[int]] = {}
            for chain, seq in places:
                erases.setdefault(chain, []).append(seq)
            draft = ERASURE.draft({**facts, "runs": list(runs), "erases": erases}, body)
            return draft, {"prefixes": prefixes, "blanks": len(places)}

        return await self._write_alone(erasure)

    async def rotate_key(self, facts: ActorFacts, body: ActorBody) -> Entry[KeyFacts, ActorBody]:
        secret = new_signing_key()
        jwk = public_half(secret)
        try:
            await asyncio.to_thread(self.keys.stage, secret)
        except OSError as error:
            detail = f"the new key cannot be written to DD_KEYS_DIR ({error.strerror})"
            raise Refused("ledger-unavailable", detail) from None

        async def rotation() -> tuple[Draft, Json]:
            vouch = receipts.succession(self.keys, self.ledger_id, jwk)
            draft = KEY.draft({**facts, "jwk": jwk, "vouch": vouch}, body)
            return draft, {"replaces": self.keys.public_jwk["kid"]}

        return KEY.among([await self._write_alone(rotation)])[0]

    async def checkpoint(self) -> str:
        self._check_open()
        heads, _ = await self._anchor.look()
        return receipts.checkpoint(self.keys, self.ledger_id, heads, stamp())

    async def writable(self) -> bool:
        try:
            self._check_open()
            await self.counter("")
        except Refused:
            return False
        return self._anchor.fault is None

    async def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        await self._background.finish()
        if self._chain.head.seq:
            with suppress(HarnessError):
                await self._anchor.store()
        await self._chain.release()
        await super().close()

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise Refused("ledger-unavailable", "the ledger is closed")
        self._keep_watch()

    async def _fetch(
        self, select: str, values: Values = None, *, prepare: bool | None = None
    ) -> list[TupleRow]:
        self._keep_watch()
        return await super()._fetch(select, values, prepare=prepare)

    def _keep_watch(self) -> None:
        """There may have been no event loop when the store was opened."""
        if (self._watching is None or self._watching.done()) and not self._closing.is_set():
            self._watching = contextvars.Context().run(self._background.spawn, self._watch())

    async def _watch(self) -> None:
        while not self._closing.is_set():
            try:
                await asyncio.wait_for(self._closing.wait(), WATCH_EVERY_S)
            except TimeoutError:
                with suppress(Refused):
                    await self._anchor.store(insist=False)

    async def _hold_chain(self, until: float) -> None:
        """A chain is in the stored checkpoint before any run is in the chain."""
        if self._anchor.fault:
            await self._anchor.store()
        while not self._chain.held:
            if time.monotonic() > until:
                raise Refused("ledger-unavailable", "the ledger cannot be written; try again later")
            await self._chain.claim()
            try:
                await self._introduce()
            except BaseException:
                await self._chain.release()
                raise

    async def _introduce(self) -> None:
        drafts = [] if self._chain.head.seq else [first_entry(self.ledger_id, self.keys)]
        if (await self._anchor.look())[1] is None:
            log.warning("the checkpoint is missing, so entries may have been lost unnoticed")
            drafts.append(UNANCHORED.draft({}, {}))
        for draft in drafts:
            if not await self._chain.write([self._seal(Append(draft), self._chain.head, {})]):
                return
        await self._anchor.store(anew=True)

    async def _write_alone(self, make: Callable[[], Awaitable[tuple[Draft, Json]]]) -> AnyEntry:
        """An entry that is made again if another writer changes what it was made from."""

        async def work() -> AnyEntry:
            async with self._turn:
                until = time.monotonic() + STATEMENT_S
                while True:
                    await self._hold_chain(until)
                    draft, terms = await make()
                    one = self._seal(Append(draft), self._chain.head, {})
                    one.terms.update(terms)
                    if written := await self._chain.write([one]):
                        await self._anchor.follow(written.kid)
                        if not written.lost:
                            return one.entry

        self._check_open()
        return await self._background.to_its_end(work())

    async def _commit(self, appends: list[Append]) -> list[AnyEntry | Exception]:
        outcomes: dict[int, AnyEntry | Exception] = {}
        async with self._turn:
            try:
                while left := {n: one for n, one in enumerate(appends) if n not in outcomes}:
                    outcomes |= await self._write_some(left)
            except Exception as error:
                return [outcomes.get(n, error) for n in range(len(appends))]
        return [outcomes[n] for n in range(len(appends))]

    async def _write_some(self, left: dict[int, Append]) -> dict[int, AnyEntry | Exception]:
        """Drop the losers and seal again, until a batch is written or none is left."""
        until = time.monotonic() + STATEMENT_S
        known: Standing = {}
        unfit: dict[int, AnyEntry | Exception] = {}
        losers: dict[int, AnyEntry | Exception] = {}
        while left:
            await self._hold_chain(until)
            batch: dict[int, Sealed] = {}
            head, standing, size = self._chain.head, dict(known), 0
            for n, one in list(left.items()):
                if size >= BATCH_BYTES:
                    break
                try:
                    batch[n] = self._seal(one, head, standing)
                    head, size = batch[n].entry.head, size + len(batch[n].line)
                except (TypeError, ValueError) as error:
                    unfit[n] = error
                    del left[n]
            if not batch or not (written := await self._chain.write(list(batch.values()))):
                continue
            await self._anchor.follow(written.kid)
            if not written.lost:
                return unfit | losers | {n: one.entry for n, one in batch.items()}
            # Earlier losers may have lost to an entry that has now lost itself, so they go again.
            losers, numbers = {}, list(batch)
            for index, what, name in written.lost:
                if what != "stale":
                    losers[numbers[index]] = Conflict(what, unescaped(name))
                    del left[numbers[index]]
            if len(losers) < len(written.lost):
                known = await self._standing([one.draft.run for one in left.values()])
        return unfit | losers

    def _seal(self, append: Append, after: Head, standing: Standing) -> Sealed:
        draft, expect, reserve = append
        version, erased = standing.get(draft.run or "", (0, False))
        version = version if expect is None else expect
        if reader.needs_vouching(draft):
            mac = reader.mac_for(self.keys, draft)
            entry, line = seal(draft, self._chain.name, after, stamp(), mac)
        else:
            entry, line = sealed(draft, self._chain.name, after, (version, erased), self.keys.mac)
        terms = derived(entry)
        if reserve:
            counts = draft.facts.get("counts", {})
            terms["room"] = {escaped(n): most - counts.get(n, 0) for n, most in reserve.items()}
        if draft.run is not None:
            standing[draft.run] = version + 1, erased
            if expect is None:
                terms["guessed"] = True
            if erased:
                terms["emptied"] = True
        return Sealed(entry, line, terms)

    async def _standing(self, runs: list[str | None]) -> Standing:
        select = "SELECT id, version, erased FROM dd_runs WHERE id = ANY (%s::text[])"
        rows = await self._fetch(select, [[escaped(run) for run in runs if run]], prepare=False)
        return {unescaped(run): (version, erased) for run, version, erased in rows}
