"""Where the source data and model code of releases are kept. All of this blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from dd_harness.errors import HarnessError
from dd_harness.runs.frozen import KEPT_DIR


@dataclass(frozen=True)
class Kept:
    """A directory or, with a database, the database, of which the directory is a cache."""

    runs: Path
    database_url: SecretStr | None = None

    @property
    def directory(self) -> Path:
        return self.runs.absolute() / KEPT_DIR

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Have the directory hold what the database does. Gives those that neither holds whole."""
        if self.database_url is None:
            return []
        from dd_harness.store.postgres import database, released

        return released.fetch(database.Database(self.database_url), self.directory, names)

    def require(self, names: Iterable[str]) -> None:
        if lost := self.fetch(names):
            remedy = "restore a backup, or propose a release that has that file"
            raise HarnessError(f"the database has no whole copy of {KEPT_DIR}/{lost[0]}", remedy)

    def share(self, names: Iterable[str]) -> None:
        """Give files of the directory to the other replicas."""
        if self.database_url is not None:
            from dd_harness.store.postgres import database, released

            files = (self.directory / name for name in names)
            released.send(database.Database(self.database_url), files)
