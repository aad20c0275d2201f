"""Brings a database's tables up to this release: ours, and Procrastinate's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from dd_harness.errors import HarnessError
from dd_harness.store.postgres.database import Connection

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
        _check_server(connection)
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
