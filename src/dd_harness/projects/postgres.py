"""Projects in PostgreSQL. Each statement stands alone, so a writer that stalls blocks nobody."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from psycopg.rows import TupleRow

from dd_harness.base.errors import HarnessError
from dd_harness.ledger.postgres.database import Connection, Database, Values
from dd_harness.projects.log import Log
from dd_harness.projects.storage import DirectoryShelf, Unreadable

_AT_ONCE = 200
_FIRSTS = """SELECT project, line FROM dd_project_events
    WHERE seq = 1 AND project < %s ORDER BY project DESC LIMIT %s"""
_ADD = "INSERT INTO dd_project_events VALUES (%s, %s, %s) ON CONFLICT DO NOTHING RETURNING seq"
_ADD_ALL = """INSERT INTO dd_project_events
    SELECT %s, seq, line FROM unnest(%s::bytea[]) WITH ORDINALITY AS given (line, seq)
    ON CONFLICT DO NOTHING"""
_PUT = """INSERT INTO dd_project_blobs AS kept VALUES (%s, %s, %s) ON CONFLICT (project, digest)
    DO UPDATE SET data = excluded.data WHERE kept.data <> excluded.data"""


@dataclass(frozen=True)
class DatabaseShelf:
    fetch: Callable[[str, Values], list[TupleRow]]

    @classmethod
    def serving(cls, database: Database) -> "DatabaseShelf":
        """For other threads, through the pool of the running loop."""
        loop = asyncio.get_running_loop()
        return cls(
            lambda *asked: asyncio.run_coroutine_threadsafe(database.fetch(*asked), loop).result()
        )

    @classmethod
    def commanding(cls, database: Database) -> "DatabaseShelf":
        """A connection for each statement, so that none is held while a folder is scanned."""

        def fetch(statement: str, values: Values) -> list[TupleRow]:
            with database.connect() as connection:
                return _rows(connection, statement, values)

        return cls(fetch)

    def firsts(self, before: str | None = None) -> Iterator[tuple[str, bytes]]:
        while rows := self.fetch(_FIRSTS, (before or "z", _AT_ONCE)):
            yield from ((project, line + b"\n") for project, line in rows)
            before = rows[-1][0]

    def first(self, project: str) -> bytes | None:
        return next((line for _, line in self._numbered(project, 1)), None)

    def lines(self, project: str) -> list[bytes]:
        return [line for _, line in self._numbered(project)]

    def append(self, project: str, following: Callable[[list[bytes]], bytes]) -> None:
        while True:  # each loss is another's event, and a project's events are limited
            kept = self._numbered(project)
            line = following([line for _, line in kept])
            if self.fetch(_ADD, (project, kept[-1][0] + 1 if kept else 1, line[:-1])):
                return

    def digests(self, project: str) -> set[str]:
        rows = self.fetch("SELECT digest FROM dd_project_blobs WHERE project = %s", (project,))
        return {digest for (digest,) in rows}

    def blob(self, project: str, digest: str) -> bytes:
        asked = "SELECT data FROM dd_project_blobs WHERE project = %s AND digest = %s"
        if not (rows := self.fetch(asked, (project, digest))):
            raise Unreadable("it is not in the database")
        return bytes(rows[0][0])

    def put(self, project: str, digest: str, data: bytes) -> None:
        self.fetch(_PUT, (project, digest, data))

    def _numbered(self, project: str, most: int | None = None) -> list[tuple[int, bytes]]:
        asked = "SELECT seq, line FROM dd_project_events WHERE project = %s ORDER BY seq LIMIT %s"
        return [(seq, line + b"\n") for seq, line in self.fetch(asked, (project, most))]


def move_projects(directory: Path, database: Database) -> int:
    """Copy what the database lacks, and count the projects. The directory is left as it is.

    A project's blobs go first and its events in one statement, so none is ever seen in part.
    """
    source, count = DirectoryShelf(directory), 0
    with database.connect() as connection:
        target = DatabaseShelf(partial(_rows, connection))
        for project in source.ids():
            try:
                count += _move(Log(source, project), target)
            except Unreadable as error:
                raise HarnessError(f"{directory / project} cannot be read ({error})") from None
    return count


def _rows(connection: Connection, statement: str, values: Values) -> list[TupleRow]:
    cursor = connection.execute(statement, values, binary=True)
    return cursor.fetchall() if cursor.rownumber is not None else []


def _move(log: Log, target: DatabaseShelf) -> bool:
    chain = log.read()
    lines = log.shelf.lines(log.id)[: len(chain.events)]
    chain.torn = False  # that write was never answered
    if finding := next(log.findings(chain), None):
        remedy = "restore it or take its folder away, and run this again"
        raise HarnessError(f"the project {log.id} is damaged: {finding}", remedy)
    if any(ours != theirs for ours, theirs in zip(lines, target.lines(log.id), strict=False)):
        cause = f"the project {log.id} has gone on differently in its folder and in the database"
        raise HarnessError(cause, "take its folder away, and run this again")
    if lines:
        for digest in log.digests() - target.digests(log.id):
            target.put(log.id, digest, log.shelf.blob(log.id, digest))
        target.fetch(_ADD_ALL, (log.id, [line[:-1] for line in lines]))
    return bool(lines)
