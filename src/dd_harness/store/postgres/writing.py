"""The PostgreSQL store: any number of writers, each with a chain of its own."""

import asyncio
import contextvars
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from psycopg.rows import TupleRow

from dd_harness.clock import stamp
from dd_harness.errors import HarnessError, Refused
from dd_harness.store import receipts
from dd_harness.store.batch import Append, sealed
from dd_harness.store.entries import Draft, Entry, Head, seal
from dd_harness.store.facts import check_indexable
from dd_harness.store.grouping import Grouped
from dd_harness.store.keys import new_signing_key, public_half
from dd_harness.store.postgres import starting, vouching
from dd_harness.store.postgres.anchor import Anchor
from dd_harness.store.postgres.chain import Chain, Sealed
from dd_harness.store.postgres.database import STATEMENT_S, Connection, Values
from dd_harness.store.postgres.reading import PostgresReader
from dd_harness.store.postgres.rows import as_json, derived, escaped, unescaped
from dd_harness.store.protocol import Conflict
from dd_sdk.documents import Json

BATCH = 128
"""Each entry takes a few locks, of which a server has room for some thousands."""
BATCH_BYTES = 32 * 2**20
"""A batch takes no further entry once it is this large."""
WATCH_EVERY_S = 1.0

Standing = dict[str, tuple[int, bool]]
"""The versions of runs, and whether they are erased."""

log = logging.getLogger(__name__)


class PostgresStore(PostgresReader):
    """Seals entries as if they will win, and lets one statement check and write them all."""

    def _open(self, connection: Connection) -> None:
        self.ledger_id = starting.start(connection, self.keys)
        self.replica = os.urandom(6).hex()
        """Names this process in the runs that it works on."""
        self._chain = Chain(self.database)
        self._anchor = Anchor(self.database, self.ledger_id, self.keys)
        self._appends = Grouped[Append, Entry](self._commit, self._background, BATCH)
        self._turn = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    async def append(
        self, draft: Draft, *, expect: int | None = None, reserve: Mapping[str, int] | None = None
    ) -> Entry:
        """If the database goes away in mid-write and stays away, a `Refused` entry may be there."""
        self._check_open()
        check_indexable(draft.facts)
        if draft.facts.get("state") == "working":
            draft = replace(draft, facts={**draft.facts, "replica": self.replica})
        return await self._appends.ask(Append(draft, expect, reserve))

    async def public_keys(self) -> list[Json]:
        """Whoever fetches these believes what they sign, so one that was slipped in is left out."""
        found = (entry for _, entry in await self.scan("key", limit=2**31) if entry.kind == "key")
        return [entry.facts["jwk"] for entry in found if vouching.is_vouched(self.keys, entry)]

    async def working(self, *, except_of: Sequence[str]) -> list[tuple[str, int]]:
        """The id and version of each working run whose replica is none of these."""
        select = """SELECT id, version FROM dd_runs WHERE state = 'working'
            AND (replica = ANY (%s::text[])) IS NOT TRUE ORDER BY position"""
        rows = await self._fetch(select, [list(except_of)], prepare=False)
        return [(unescaped(run), version) for run, version in rows]

    async def erase(
        self, runs: Sequence[str], key_prefixes: Sequence[str], facts: Json, body: Json
    ) -> Entry:
        ids, prefixes = [escaped(run) for run in runs], [escaped(p) for p in key_prefixes]

        async def erasure() -> tuple[Draft, Json]:
            select = "SELECT * FROM dd_erasable(%s::jsonb, %s::jsonb) ORDER BY chain, seq"
            places = await self._fetch(select, [as_json(ids), as_json(prefixes)])
            erases: dict[str, list[int]] = {}
            for chain, seq in places:
                erases.setdefault(chain, []).append(seq)
            draft = Draft("erasure", None, {**facts, "runs": list(runs), "erases": erases}, body)
            return draft, {"prefixes": prefixes, "blanks": len(places)}

        return await self._write_alone(erasure)

    async def rotate_key(self, facts: Json, body: Json) -> Entry:
        secret = new_signing_key()
        jwk = public_half(secret)
        try:
            await asyncio.to_thread(self.keys.stage, secret)
        except OSError as error:
            detail = f"the new key cannot be written to DD_KEYS_DIR ({error.strerror})"
            raise Refused("ledger-unavailable", detail) from None

        async def rotation() -> tuple[Draft, Json]:
            vouched = {"jwk": jwk, "vouch": receipts.succession(self.keys, self.ledger_id, jwk)}
            draft = Draft("key", None, facts | vouched, body)
            return draft, {"replaces": self.keys.public_jwk["kid"]}

        return await self._write_alone(rotation)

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
        drafts = [] if self._chain.head.seq else [starting.first_entry(self.ledger_id, self.keys)]
        if (await self._anchor.look())[1] is None:
            log.warning("the checkpoint is missing, so entries may have been lost unnoticed")
            drafts.append(Draft("unanchored", None, {}, {}))
        for draft in drafts:
            if not await self._chain.write([self._seal(Append(draft), self._chain.head, {})]):
                return
        await self._anchor.store(anew=True)

    async def _write_alone(self, make: Callable[[], Awaitable[tuple[Draft, Json]]]) -> Entry:
        """An entry that is made again if another writer changes what it was made from."""

        async def work() -> Entry:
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
        return await asyncio.shield(self._background.spawn(work()))

    async def _commit(self, appends: list[Append]) -> list[Entry | Exception]:
        outcomes: dict[int, Entry | Exception] = {}
        async with self._turn:
            try:
                while left := {n: one for n, one in enumerate(appends) if n not in outcomes}:
                    outcomes |= await self._write_some(left)
            except Exception as error:
                return [outcomes.get(n, error) for n in range(len(appends))]
        return [outcomes[n] for n in range(len(appends))]

    async def _write_some(self, left: dict[int, Append]) -> dict[int, Entry | Exception]:
        """Drop the losers and seal again, until a batch is written or none is left."""
        until = time.monotonic() + STATEMENT_S
        known: Standing = {}
        unfit: dict[int, Entry | Exception] = {}
        losers: dict[int, Entry | Exception] = {}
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
        if vouching.needs_vouching(draft):
            mac = vouching.mac_for(self.keys, draft)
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
