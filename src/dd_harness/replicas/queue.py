"""Jobs in Procrastinate's queue, for whichever replica takes them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import procrastinate
from procrastinate.connector import Notify
from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager, NotificationCallback
from psycopg.sql import SQL, Identifier

from dd_harness.background import Background
from dd_harness.errors import Refused
from dd_harness.jobs import Argument, Work, perform
from dd_harness.store.postgres.database import AsyncConnection, Database
from dd_sdk.hashing import content_hash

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
