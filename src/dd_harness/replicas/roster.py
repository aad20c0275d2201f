"""Which replicas live, by their heartbeats in Procrastinate's register of workers.

Nothing but timing rests on this. A replica that is wrongly taken for dead loses its runs, and their
versions keep it from writing to them again.
"""

import asyncio
import hmac
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from pydantic import SecretStr

from dd_harness.background import Background
from dd_harness.errors import Refused
from dd_harness.store.keys import Keys
from dd_harness.store.postgres.database import Database
from dd_harness.store.postgres.schema import has_table

if TYPE_CHECKING:
    from dd_harness.replicas.queue import DatabaseJobs

BEATS = 5
"""In the time after which a silent replica counts as dead."""

_ENROL = """INSERT INTO dd_replicas VALUES (%s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET url = excluded.url, worker = excluded.worker"""
_ROSTER = """SELECT name, url, {} > now() - make_interval(secs => %s)
    FROM dd_replicas JOIN procrastinate_workers ON worker = id ORDER BY last_heartbeat DESC"""
_HEARD = _ROSTER.format("last_heartbeat")
# Nobody could beat while the database was down.
_SURVEY = _ROSTER.format("greatest(last_heartbeat, pg_postmaster_start_time())")

log = logging.getLogger(__name__)


def living(database_url: SecretStr, timeout_s: float) -> dict[str, str | None]:
    """To show: the replicas, each with the address that the database gives if it is a server."""
    return {name: at and at.rpartition("#")[0] for name, at in _heard(database_url, timeout_s)}


def server_among(database_url: SecretStr, timeout_s: float, keys: Keys) -> str | None:
    """To call: the address of a living server, if the keys vouch for it."""
    vouched = (_address(keys, *row) for row in _heard(database_url, timeout_s))
    return next(filter(None, vouched), None)


def _heard(database_url: SecretStr, timeout_s: float) -> list[tuple[str, str | None]]:
    with Database(database_url).connect() as connection:
        if not has_table(connection, "dd_replicas"):
            return []
        return [(name, at) for name, at, fresh in connection.execute(_HEARD, [timeout_s]) if fresh]


def _marked(keys: Keys, name: str, url: str) -> str:
    """Tokens and grants are sent to a replica's address, so the database's word is not enough."""
    return f"{url}#{keys.pseudonym('replica address', name, url)}"


def _address(keys: Keys, name: str, marked: str | None) -> str | None:
    if not marked:
        return None
    url = marked.rpartition("#")[0]
    return url if hmac.compare_digest(marked.encode(), _marked(keys, name, url).encode()) else None


class Roster:
    def __init__(
        self, database: Database, jobs: "DatabaseJobs", keys: Keys, name: str, timeout_s: float
    ) -> None:
        self.url: str | None = None
        """Where the others reach this replica. Set it before `join`."""
        self.others: dict[str, str | None] = {}
        """Those that lived at the last survey, and their addresses."""
        self._database = database
        self._jobs = jobs
        self._keys = keys
        self._name = name
        self._timeout_s = timeout_s
        self._worker: int | None = None
        self._joining = asyncio.Lock()
        self._beating = Background()
        self._beat_at = self._in_touch_since = -math.inf
        self._lost = False
        self._waits: dict[asyncio.Timeout, str] = {}

    async def join(self) -> None:
        """Before its first run, or the others would take that run for a dead replica's."""
        if not self._beating:
            async with self._joining:
                if not self._beating:
                    await self._beat()
                    self._beating.spawn(self._keep_beating())

    async def leave(self) -> None:
        await self._beating.close()
        if self._worker is not None:
            with suppress(Refused):  # its silence will tell
                await self._jobs.manager.unregister_worker(self._worker)

    async def lives(self, name: str) -> bool:
        """Of another replica. One that is not known may have joined since the last survey."""
        if name != self._name and name not in self.others:
            await self._survey()
        return name in self.others

    @asynccontextmanager
    async def while_alive(self, name: str) -> AsyncIterator[None]:
        """Raises `TimeoutError` in the block once that replica counts as dead."""
        async with asyncio.timeout(None) as wait:
            self._waits[wait] = name
            try:
                yield
            finally:
                del self._waits[wait]

    @property
    def stands_back(self) -> bool:
        """With no address it gives no grants and sends no pushes, so a server does better."""
        return self.url is None and any(self.others.values())

    @property
    def _can_judge(self) -> bool:
        """A gap in its own beats may have been everybody's, so the others get time to return."""
        now = time.monotonic()
        unbroken = now - self._beat_at < self._timeout_s / 2
        return unbroken and now - self._in_touch_since > self._timeout_s

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(self._timeout_s / BEATS)
            try:
                await self._beat()
                silent_s = self._timeout_s if self._can_judge else 10**9
                await self._jobs.recover([self._name, *self.others], silent_s)
                if self._lost:
                    await self._jobs.note_loss()
                    self._lost = False
            except Refused:
                self._beat_at = -math.inf
            except Exception:
                log.exception("the heartbeat failed")

    async def _beat(self) -> None:
        if self._worker is not None:
            await self._jobs.manager.update_heartbeat(self._worker)
        if not await self._survey() or self._worker is None:
            self._worker = await self._jobs.manager.register_worker()
            marked = self.url and _marked(self._keys, self._name, self.url)
            await self._database.fetch(_ENROL, [self._name, marked, self._worker])
        if (now := time.monotonic()) - self._beat_at >= self._timeout_s / 2 and self._beating:
            self._in_touch_since = now
        self._beat_at = now

    async def _survey(self) -> bool:
        """Whether this replica is on the roster."""
        rows = await self._database.fetch(_SURVEY, [self._timeout_s])
        spared = () if self._can_judge else self.others
        listed = {name: url for name, url, fresh in rows if fresh or name in spared}
        for name, _, _ in rows:
            if name not in listed and name in self.others:
                log.warning("replica %s is silent, so its runs are taken over", name)
        self._lost |= bool(self.others.keys() - listed.keys())
        self.others = {
            name: _address(self._keys, name, at)
            for name, at in listed.items()
            if name != self._name
        }
        self._jobs.stand_back(self.stands_back)
        for wait, name in self._waits.items():
            if name not in self.others and not wait.expired():
                wait.reschedule(0)
        return any(name == self._name for name, _, _ in rows)
