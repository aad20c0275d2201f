"""Replicas on one database: their job queue, their heartbeats, and the runs that each holds.

It needs the `postgres` extra. docs/deploying.md gives the rules.
"""

import asyncio
import hmac
import logging
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import orjson
import procrastinate
from procrastinate.connector import Notify
from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, NotificationCallback
from psycopg.sql import SQL, Identifier
from pydantic import SecretStr

from dd_harness.base import http
from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Argument, Background, Work, perform
from dd_harness.base.urls import url_of
from dd_harness.conductor import relay
from dd_harness.conductor.relay import RUNS_PATH, Peers, Unreachable
from dd_harness.domain.answer import Output
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.postgres.database import AsyncConnection, Database, has_table
from dd_harness.ledger.record import WORKING, Record
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.ledger.postgres.store import PostgresStore


AT_ONCE = 2048
"""Jobs on one replica. They mostly wait, and the runs that they make have limits of their own."""
POLL_S = 2.0
"""New jobs are announced. Those that are handed back are not."""
RESTART_S = 0.5
FORGET_WORKER_S = 86400

_OWN_QUEUE = "replica:"
_PENDING = "SELECT 1 FROM procrastinate_jobs WHERE lock = %s AND status IN ('todo', 'doing')"
_SHARE_OUT = """UPDATE procrastinate_jobs SET queue_name = task_name
    WHERE status = 'todo' AND queue_name <> task_name AND queue_name <> ALL(%s)"""

log = logging.getLogger(__name__)


class _Connector(procrastinate.PsycopgConnector):
    """Gives Procrastinate the harness's connections, on which every wait is bounded."""

    def __init__(self, database: Database) -> None:
        super().__init__()
        self.failed = asyncio.Event()
        self._database = database

    @property
    def pool(self) -> Any:
        return self

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[AsyncConnection]:
        try:
            async with self._database.connection() as connection:
                yield connection
        except Refused:
            self.failed.set()
            raise

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        try:
            async with await self._database.take() as connection:
                async with self._database.watched(connection):
                    for channel in channels:
                        await connection.execute(SQL("LISTEN {}").format(Identifier(channel)))
                async for heard in connection.notifies():
                    await on_notification(channel=heard.channel, payload=heard.payload)
        except Exception:
            self.failed.set()


class _Manager(JobManager):
    """Hands back a job that was cut off, and looks for the next as soon as one ends."""

    _wake: NotificationCallback | None = None
    only: list[str] | None = None
    """The queues to take from, while that is not all of the worker's."""

    async def fetch_job(self, queues: Iterable[str] | None, worker_id: int) -> Job | None:
        return await super().fetch_job(self.only or queues, worker_id)

    async def listen_for_jobs(
        self, *, on_notification: NotificationCallback, queues: Iterable[str] | None = None
    ) -> None:
        self._wake = on_notification
        await super().listen_for_jobs(on_notification=on_notification, queues=queues)

    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        with suppress(Refused, ConnectorException):  # it counts as stalled, or another has it
            if status is Status.ABORTED:
                await self.hand_back(job)
            else:
                await super().finish_job(job, status, delete_job)
        if self._wake and job.id:
            await self._wake(channel="", notification={"type": "job_inserted", "job_id": job.id})

    async def hand_back(self, job: Job) -> None:
        with suppress(ConnectorException):  # another replica was quicker
            try:
                await self.retry_job(job, queue=job.task_name)
            except procrastinate.exceptions.UniqueViolation:  # its equal is waiting
                await super().finish_job(job, Status.ABORTED, delete_job=True)


class DatabaseJobs:
    """A job's queue has its name, so that a replica takes only the jobs that it has defined."""

    def __init__(self, database: Database, replica: str, beat_s: float) -> None:
        # It would log each job's arguments, and a traceback for each outage.
        logging.getLogger("procrastinate").setLevel(logging.CRITICAL)
        self._database = database
        self._connector = _Connector(database)
        self._app = procrastinate.App(connector=self._connector)
        self.manager = self._app.job_manager = _Manager(self._connector)
        self._own_queue = _OWN_QUEUE + replica
        self._beat_s = beat_s
        self._names: list[str] = []
        self._on_loss: list[str] = []
        self._working = Background()

    def define(self, name: str, work: Work, *, grace_s: float = 0, on_loss: bool = False) -> None:
        async def job(**arguments: Argument) -> None:
            await perform(name, work, arguments)

        self._app.task(name=name, queue=name)(job)
        self._names.append(name)
        if on_loss:
            self._on_loss.append(name)

    async def defer(self, name: str, key: str, /, **arguments: Argument) -> None:
        await self._defer(name, name, key, arguments)

    async def defer_here(self, name: str, key: str, /, **arguments: Argument) -> None:
        await self._defer(self._own_queue, name, key, arguments)

    async def pending(self, name: str, key: str) -> bool:
        return bool(await self._database.fetch(_PENDING, [f"{name}:{key}"]))

    async def start(self) -> None:
        self._working.spawn(self._keep_working())

    async def stop(self) -> None:
        await self._working.close()

    close = stop

    async def recover(self, living: Iterable[str], silent_s: float) -> None:
        """Offer to every replica the jobs of those that have been silent for so long."""
        for job in await self.manager.get_stalled_jobs(seconds_since_heartbeat=silent_s):
            await self.manager.hand_back(job)
        await self._database.fetch(_SHARE_OUT, [[_OWN_QUEUE + name for name in living]])

    async def note_loss(self) -> None:
        for name in self._on_loss:
            await self.defer(name, "")

    def stand_back(self, back: bool) -> None:
        """Take only the jobs that need this process."""
        self.manager.only = [self._own_queue] if back else None

    async def _defer(self, queue: str, name: str, key: str, given: dict[str, Argument]) -> None:
        lock = f"{name}:{key}"
        equal = content_hash([lock, given])
        job = self._app.configure_task(name, queue=queue, lock=lock, queueing_lock=equal)
        with suppress(AlreadyEnqueued):
            await job.defer_async(**given)

    async def _keep_working(self) -> None:
        """A worker does not outlive a lost connection, or does so with no heartbeat."""
        while True:
            self._connector.failed.clear()
            worker = asyncio.create_task(self._work())
            try:
                await self._connector.failed.wait()
            finally:
                worker.cancel()
                await asyncio.wait([worker])
            await asyncio.sleep(RESTART_S)

    async def _work(self) -> None:
        try:
            await self._app.run_worker_async(
                queues=[*self._names, self._own_queue],
                concurrency=AT_ONCE,
                fetch_job_polling_interval=POLL_S,
                abort_job_polling_interval=FORGET_WORKER_S,  # no job is aborted from outside
                update_heartbeat_interval=self._beat_s,
                stalled_worker_timeout=FORGET_WORKER_S,
                shutdown_graceful_timeout=0,
                delete_jobs="always",
                install_signal_handlers=False,
            )
        except Exception as error:
            if not isinstance(error, Refused):
                log.error(
                    "the worker for jobs failed, and starts again: %s", error.__cause__ or error
                )
        finally:
            self._connector.failed.set()


BEATS = 5
"""In the time after which a silent replica counts as dead."""

_ENROL = """INSERT INTO dd_replicas VALUES (%s, %s, %s)
    ON CONFLICT (name) DO UPDATE SET url = excluded.url, worker = excluded.worker"""
_ROSTER = """SELECT name, url, {} > now() - make_interval(secs => %s)
    FROM dd_replicas JOIN procrastinate_workers ON worker = id ORDER BY last_heartbeat DESC"""
_HEARD = _ROSTER.format("last_heartbeat")
# Nobody could beat while the database was down.
_SURVEY = _ROSTER.format("greatest(last_heartbeat, pg_postmaster_start_time())")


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


GLANCE_S = 1.0
"""How long `GetTask` waits for a working run's output, before it answers without."""
CANCEL_S = 3.0
"""How long the holder has to end a run, before it is ended over its head."""
MAX_RELAYED_BYTES = 2**30


class Replicas:
    """A working run is held by the replica that last marked it so, for as long as that lives."""

    def __init__(self, store: "PostgresStore", url: SecretStr, timeout_s: float) -> None:
        self.name = store.replica
        self._store = store
        # Its own, so that no heartbeat queues behind callers.
        self._database = Database(url, pool_size=2)
        self.jobs = DatabaseJobs(self._database, self.name, timeout_s / BEATS)
        self.roster = Roster(self._database, self.jobs, store.keys, self.name, timeout_s)
        self.peers = Peers(self.roster, store.keys)
        self.present = self.roster.join
        self.holds = self.roster.lives

    async def close(self) -> None:
        await self.roster.leave()
        await self.peers.close()
        await self._database.close()

    def address_of(self, listener: socket.socket) -> str:
        """A server on every interface is reached by the one on which it reaches the database."""
        host, port = listener.getsockname()[:2]
        if ip_address(host).is_unspecified:
            with (
                self._database.connect() as connection,
                socket.socket(fileno=os.dup(connection.fileno())) as end,
            ):
                loopback = "::1" if ":" in host else "127.0.0.1"
                host = end.getsockname()[0] if end.family == listener.family else loopback
            if ip_address(host).is_loopback:
                log.warning("replicas on other machines cannot reach %s; set DD_REPLICA_URL", host)
        return url_of(host, port)

    async def held_elsewhere(self, record: Record) -> bool:
        name = record.replica
        if record.state != WORKING or name is None or not await self.holds(name):
            return False
        # A step goes with its workflow, which may have left a replica that lives on.
        parent = record.parent if record.kind == "step" else None
        flow = await Record.load(self._store, parent) if parent else None
        return not (flow and flow.state == WORKING and flow.replica == self.name)

    async def for_another(self, record: Record) -> bool:
        """Whether it is another replica's business to recover the run, or to let it expire."""
        ours = record.replica == self.name
        return (self.roster.stands_back and not ours) or await self.held_elsewhere(record)

    async def not_held_elsewhere(self) -> list[tuple[str, int]]:
        """The id and version of each working run that is this replica's, or nobody's."""
        return await self._store.working(except_of=list(self.roster.others))

    async def listen(self, record: Record, hear: Callable[[relay.Released], bool]) -> None:
        """Pass on a run's output from the replica that holds it, while `hear` wants more."""
        if not await self.held_elsewhere(record):
            return
        with suppress(Unreachable, http.TooLarge):
            async with (
                self._ask(record, "GET") as reply,
                aclosing(http.sse_data(reply, MAX_RELAYED_BYTES)) as events,
            ):
                async for event in events:
                    if not hear(relay.read(orjson.loads(event))):
                        return

    async def shown(self, record: Record) -> Output | None:
        """What a run that another replica holds has released so far."""
        heard: list[relay.Released] = []

        def only_the_first(released: relay.Released) -> bool:
            heard.append(released)
            return False

        with suppress(TimeoutError):
            async with asyncio.timeout(GLANCE_S):
                await self.listen(record, only_the_first)
        return next((first for first in heard if isinstance(first, Output)), None)

    async def cancel(self, record: Record) -> None:
        """The holder can tell the agent, and has what it witnessed. The ledger shows if it did."""
        with suppress(TimeoutError, Unreachable):
            async with asyncio.timeout(CANCEL_S), self._ask(record, "DELETE"):
                pass

    def _ask(self, record: Record, method: str) -> AbstractAsyncContextManager[http.Response]:
        name = record.replica or ""
        headers = {"Authorization": f"Bearer {self.peers.pass_for(name, method, record.id)}"}
        return self.peers.ask(name, method, f"{RUNS_PATH}/{record.id}", headers)
