"""Connections to the database, with a bound on every wait, and the migration of its tables."""

import asyncio
import logging
import os
import select
import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow
from pydantic import SecretStr

from dd_harness.base.errors import ConfigError, HarnessError, Refused

POOL_SIZE = 5
"""With the jobs' 2, a writer and a listener, two replicas fit in PgBouncer's default pool of 20."""
STATEMENT_S = 5.0
"""The server ends a statement after this long. One that stays silent is cut off `GRACE_S` later."""
GRACE_S = 1.0
RETURN_S = 1.0
"""While the database is unavailable, how long a call waits to see whether it is back."""
BLOCKING_S = 60.0
"""For each statement of a start-up or a command."""

Connection = psycopg.Connection[TupleRow]
AsyncConnection = psycopg.AsyncConnection[TupleRow]
Values = Sequence[Any] | Mapping[str, Any] | None

_UNLESS_GIVEN = {
    "application_name": "dd-harness",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}
_LIMIT = "SELECT set_config('statement_timeout', %(ms)s, false)"
# Whatever the server's defaults: commits are durable, each statement sees the latest commits, a
# client that stops or vanishes does not keep its locks, and one that waits for jobs is left to.
_SESSION = f"""{_LIMIT},
    set_config('idle_in_transaction_session_timeout', %(ms)s, false),
    set_config('idle_session_timeout', '0', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('tcp_keepalives_idle', '30', false),
    set_config('jit', 'off', false),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', false) END"""
_AWAY = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)
_IN_SESSIONS: set[str] = set()
"""The poolers that were found to be in session mode."""

log = logging.getLogger(__name__)


class Database:
    """Connects when first asked. Connections commit each statement, unless a transaction is begun.

    The idle ones are kept here and not in `psycopg_pool`, which makes callers wait out a timeout
    when the server refuses, and backs off when it is wanted back at once.
    """

    def __init__(self, url: SecretStr, pool_size: int = POOL_SIZE) -> None:
        try:
            given = conninfo_to_dict(url.get_secret_value())
        except (psycopg.Error, UnicodeError):  # its message may quote the password
            remedy = "check the parameters after the ?"
            raise ConfigError("DD_DATABASE_URL", None, "is not a PostgreSQL URL", remedy) from None
        options: dict[str, Any] = {**_UNLESS_GIVEN, **given, "client_encoding": "utf8"}
        self.conninfo = make_conninfo(**options)
        """For a library that makes its own connections. It holds the password."""
        self._idle: list[AsyncConnection] = []
        self._slots = asyncio.Semaphore(pool_size)
        self._away = False
        self._returning: asyncio.Task[None] | None = None
        self._closed = False

    @contextmanager
    def connect(self, timeout_s: float = BLOCKING_S) -> Iterator[Connection]:
        """A blocking connection, for start-up and commands. A `timeout_s` of 0 is no limit."""
        try:
            with psycopg.connect(self.conninfo, autocommit=True) as connection:
                _check_server(connection)
                self._check_pooler(connection)
                connection.execute(_SESSION, _milliseconds(timeout_s))
                yield connection
        except (*_AWAY, psycopg.errors.InsufficientPrivilege) as error:
            detail = f"the database cannot be used ({_said(error)}); check DD_DATABASE_URL"
            raise Refused("ledger-unavailable", detail) from None

    async def fetch(
        self,
        statement: str,
        values: Values = None,
        *,
        timeout_s: float = STATEMENT_S,
        prepare: bool | None = None,
    ) -> list[TupleRow]:
        """Run one statement. If it writes and is `Refused`, it may or may not have been done."""
        async with self.connection(timeout_s) as connection:
            cursor = await connection.execute(statement, values, prepare=prepare, binary=True)
            return await cursor.fetchall() if cursor.rownumber is not None else []

    @asynccontextmanager
    async def connection(self, timeout_s: float = STATEMENT_S) -> AsyncIterator[AsyncConnection]:
        """One of the pool, for a block that takes `timeout_s` at most."""
        try:
            async with asyncio.timeout(STATEMENT_S + GRACE_S):
                await self._slots.acquire()
        except TimeoutError:
            raise _unavailable() from None
        try:
            connection = await self.take()
            try:
                async with self.watched(connection, timeout_s):
                    yield connection
            finally:
                if self._closed or not is_ready(connection):
                    await connection.close()
                else:
                    self._idle.append(connection)
        finally:
            self._slots.release()

    async def take(self) -> AsyncConnection:
        """A connection that is the caller's to close. Use it under `watched`."""
        if self._closed:
            raise Refused("ledger-unavailable", "the ledger is closed")
        if self._away:
            if self._returning is None or self._returning.done():
                self._returning = asyncio.create_task(self._return())
            await asyncio.wait([self._returning], timeout=RETURN_S)
            if self._away:
                raise _unavailable()
        while self._idle:
            if is_ready(connection := self._idle.pop()):
                return connection
            await connection.close()
        return await self._open()

    @asynccontextmanager
    async def watched(
        self, connection: AsyncConnection, timeout_s: float = STATEMENT_S
    ) -> AsyncIterator[None]:
        """Bounds a block's use of a connection, and turns an outage into `Refused`."""
        # Cancelling the task would not do: psycopg then waits for the server to confirm.
        alarm = asyncio.get_running_loop().call_later(timeout_s + GRACE_S, _cut, connection)
        try:
            if timeout_s == STATEMENT_S:
                yield
                return
            await connection.execute(_LIMIT, _milliseconds(timeout_s))
            try:
                yield
            finally:
                if is_ready(connection):
                    await connection.execute(_LIMIT, _milliseconds(STATEMENT_S))
        except _AWAY as error:
            if connection.broken:
                await self._note_away(error)
            else:
                log.error("the database refused a statement: %s", _said(error))
                await connection.close()  # after a failover, a new one may reach the primary
            raise _unavailable() from None
        finally:
            alarm.cancel()

    async def close(self) -> None:
        self._closed = True
        if self._returning and not self._returning.done():
            self._returning.cancel()
            await asyncio.wait([self._returning])
        await self._drop_idle()

    def _check_pooler(self, one: Connection) -> None:
        """A chain's lock, `LISTEN` and the time limits need a server process to each connection."""
        if self.conninfo in _IN_SESSIONS or _backend(one) == one.info.backend_pid:
            return  # a pooler makes up the process id that it tells its client
        with psycopg.connect(self.conninfo, autocommit=True) as other:
            turns = {(_backend(one), _backend(other)) for _ in range(8)}
        if len(turns) > 1 or len(set(*turns)) == 1:
            cause = "DD_DATABASE_URL leads to a pooler in transaction or statement mode"
            remedy = "set pool_mode = session for this database, or connect directly"
            raise HarnessError(cause, remedy)
        _IN_SESSIONS.add(self.conninfo)

    async def _open(self) -> AsyncConnection:
        try:
            connection = await psycopg.AsyncConnection.connect(self.conninfo, autocommit=True)
        except _AWAY as error:
            await self._note_away(error)
            raise _unavailable() from None
        try:
            async with self.watched(connection):
                await connection.execute(_SESSION, _milliseconds(STATEMENT_S))
        except BaseException:
            await connection.close()
            raise
        return connection

    async def _return(self) -> None:
        with suppress(Refused):
            self._idle.append(await self._open())
            self._away = False
            log.warning("the database is back")

    async def _note_away(self, error: psycopg.Error) -> None:
        if not self._away:
            log.error("the database is unavailable: %s", _said(error))
        self._away = True
        await self._drop_idle()

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


def streamed(connection: Connection, select: str, values: Values = None) -> Iterator[TupleRow]:
    """The rows of a long answer, a few at a time. It needs a transaction, and ends with it."""
    name = f"rows_{os.urandom(8).hex()}"
    connection.execute(f"DECLARE {name} NO SCROLL CURSOR FOR {select}", values)
    while rows := connection.execute(
        f"FETCH 200 FROM {name}", prepare=False, binary=True
    ).fetchall():
        yield from rows


def is_ready(connection: AsyncConnection) -> bool:
    """An idle connection has nothing to read, unless its server has said goodbye."""
    if connection.pgconn.transaction_status != psycopg.pq.TransactionStatus.IDLE:
        return False
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    return not poll.poll(0)


def _cut(connection: AsyncConnection) -> None:
    with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)


def _milliseconds(seconds: float) -> dict[str, str]:
    return {"ms": str(round(seconds * 1000))}


def _said(error: psycopg.Error) -> str:
    """The first line, since later ones may quote a row."""
    return " ".join(str(error).partition("\n")[0].split())


def _unavailable() -> Refused:
    return Refused("ledger-unavailable", "the ledger's database is unavailable; try again later")


MIGRATIONS = Path(__file__).with_name("migrations")
OLDEST_SERVER = 14

_JOBS = "procrastinate/"
_SETTING_UP = int.from_bytes(b"dd-setup")


@contextmanager
def alone(connection: Connection) -> Iterator[None]:
    """A transaction that no other process's setting up overlaps."""
    with connection.transaction():
        connection.execute("SET LOCAL statement_timeout = 0")  # building an index takes its time
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SETTING_UP])
        yield


def upgrade(connection: Connection) -> None:
    """Apply each file that the database lacks, whole or not at all."""
    from procrastinate.schema import SchemaManager  # slow to import, and readers do without it

    jobs = _files(Path(SchemaManager.get_migrations_path()), _JOBS)
    known = jobs | _files(MIGRATIONS)  # ours may refer to its tables
    applied = _applied(connection)
    while _lacking(applied, known):
        with alone(connection):
            connection.execute(
                "CREATE TABLE IF NOT EXISTS dd_migrations"
                " (name text PRIMARY KEY, applied timestamptz NOT NULL DEFAULT now())"
            )
            applied = _applied(connection)
            if not (names := _lacking(applied, known)[:1]):
                break
            script = known[names[0]].read_text(encoding="utf-8")
            if names[0] in jobs and applied.isdisjoint(jobs):
                names, script = list(jobs), SchemaManager.get_schema()
            try:
                connection.execute(script)
            except (psycopg.ProgrammingError, psycopg.DataError, psycopg.IntegrityError) as error:
                cause = f"the migration {names[0]} failed ({error.diag.message_primary})"
                raise HarnessError(cause, "give the harness a schema of its own") from None
            connection.execute("INSERT INTO dd_migrations SELECT unnest(%s::text[])", [names])
        applied.update(names)


def check_current(connection: Connection) -> None:
    """For a reader, which changes nothing."""
    ours = {name for name in _applied(connection) if not name.startswith(_JOBS)}
    if lacking := _lacking(ours, _files(MIGRATIONS)):
        cause = f"the database lacks the migration {lacking[0]}"
        raise HarnessError(cause, "start a server of this release once, which applies it")


def has_table(connection: Connection, name: str) -> bool:
    # Not `to_regclass`, whose cache may be older than the lock that this session waited for.
    found = (
        "SELECT FROM pg_tables WHERE tablename = %s AND schemaname = ANY (current_schemas(false))"
    )
    return connection.execute(found, [name]).rowcount > 0


def _files(folder: Path, prefix: str = "") -> dict[str, Path]:
    return {prefix + path.name: path for path in sorted(folder.glob("*.sql"))}


def _applied(connection: Connection) -> set[str]:
    if not has_table(connection, "dd_migrations"):
        return set()
    return {name for (name,) in connection.execute("SELECT name FROM dd_migrations")}


def _lacking(applied: set[str], known: dict[str, Path]) -> list[str]:
    if unknown := sorted(applied - known.keys()):
        newer = "procrastinate" if unknown[0].startswith(_JOBS) else "dd-harness"
        cause = f"the database has the migration {unknown[0]}, which is newer than this release"
        raise HarnessError(cause, f"upgrade {newer}")
    return [name for name in known if name not in applied]


def _check_server(connection: Connection) -> None:
    if (version := connection.info.server_version // 10_000) < OLDEST_SERVER:
        raise HarnessError(f"the server is PostgreSQL {version}", f"use {OLDEST_SERVER} or later")
    if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
        cause = f"the database's encoding is {encoding}"
        raise HarnessError(cause, "make one with `createdb --encoding UTF8 --template template0`")


def _backend(connection: Connection) -> int:
    return int(connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])
