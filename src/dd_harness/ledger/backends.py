"""Which store a deployment has, and how to open it."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, SecretStr

from dd_harness.base.config import Mistake
from dd_harness.base.errors import HarnessError
from dd_harness.ledger.jsonl import JsonlReader, JsonlStore, holds_ledger
from dd_harness.ledger.keys import Keys, required
from dd_harness.ledger.runs_directory import check_not_retired, close_to_others
from dd_harness.ledger.store import Reader, Store
from dd_harness.ledger.verify import Files, Source

if TYPE_CHECKING:
    from dd_harness.ledger.postgres.database import Database


_DATABASE_URL = re.compile(r"postgres(ql)?://([^@/?\s]*@)?[^@\s]*")


def _database_url(url: SecretStr) -> SecretStr:
    """A password with a bare `@` or `/` would be read as a host, and quoted in errors."""
    text = url.get_secret_value().strip()
    if not text.startswith(("postgresql://", "postgres://")):
        raise Mistake("give a URL such as postgresql://user:password@host:5432/database")
    if not (_DATABASE_URL.fullmatch(text) and text.isprintable()) or re.search(
        "%(?![0-9a-fA-F]{2})", text
    ):
        raise Mistake("percent-encode each @, /, ?, % and space in the URL's user and password")
    return SecretStr(text)


DatabaseUrl = Annotated[SecretStr, AfterValidator(_database_url)]


@dataclass(frozen=True)
class InFiles:
    runs: Path
    keys: Keys

    def __str__(self) -> str:
        return str(self.runs)

    def exists(self) -> bool:
        return holds_ledger(self.runs)

    def reader(self) -> Reader:
        check_not_retired(self.runs)
        return JsonlReader(self.runs, self.keys)

    def source(self) -> AbstractContextManager[Source]:
        return nullcontext(Files(self.runs))

    def store(self) -> Store:
        return JsonlStore(self.runs, self.keys)


@dataclass(frozen=True)
class InDatabase:
    """Imports the driver only when it is used."""

    url: SecretStr
    keys_dir: Path | None = None
    runs: Path | None = None

    def __str__(self) -> str:
        return "the database"

    def database(self) -> "Database":
        if not (find_spec("psycopg") and find_spec("procrastinate")):
            cause = "DD_DATABASE_URL is set, and the PostgreSQL extra is not installed"
            raise HarnessError(cause, "run `pip install '.[postgres]'` in its source tree")
        from dd_harness.ledger.postgres.database import Database

        return Database(self.url)

    def with_tables(self) -> "Database":
        """For what keeps its own tables beside the ledger's, and may be the first to come."""
        database = self.database()
        from dd_harness.ledger.postgres.database import upgrade

        with database.connect() as connection:
            upgrade(connection)
        return database

    def exists(self) -> bool:
        with self.database().connect() as connection:
            from dd_harness.ledger.postgres.reader import ledger_in

            return ledger_in(connection) is not None

    def reader(self) -> Reader:
        database = self.database()
        from dd_harness.ledger.postgres.reader import PostgresReader

        return PostgresReader(database, self.keys_dir)

    def source(self) -> AbstractContextManager[Source]:
        database = self.database()
        from dd_harness.ledger.postgres.verify import snapshot

        return snapshot(database)

    def store(self) -> Store:
        database = self.database()
        from dd_harness.ledger.postgres.store import PostgresStore

        required(self.keys_dir)
        if self.runs and holds_ledger(self.runs) and not self.exists():
            cause = f"the database has no ledger, and {self.runs} has one"
            remedy = "move it with `dd-harness store migrate`, or use another runs directory"
            raise HarnessError(cause, remedy)
        if self.runs:
            close_to_others(self.runs)
        return PostgresStore(database, self.keys_dir)
