"""The files that releases keep, in parts. Each is named for its SHA-256. All of this blocks."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from dd_harness.base.errors import HarnessError
from dd_harness.base.files import private_directory, replacing
from dd_harness.ledger.postgres.database import Connection, Database

PART_BYTES = 4 * 2**20

_NAME = re.compile(r"[0-9a-f]{64}(\.py)?")
_PUT = """INSERT INTO dd_released VALUES (%s, %s, %b)
    ON CONFLICT (name, part) DO UPDATE SET data = excluded.data"""


def send(database: Database, files: Iterable[Path]) -> None:
    """Only the parts that are missing or damaged, so sending again resumes, and mends."""
    with database.connect() as connection:
        for path in files:
            try:
                _send(connection, path)
            except OSError as error:
                raise HarnessError(f"{path} cannot be read ({error.strerror})") from None


def fetch(database: Database, directory: Path, names: Iterable[str]) -> list[str]:
    """Bring in each that is not whole on disk. Gives those that the database lacks too."""
    if not (wanted := [name for name in names if not _is_whole(directory, name)]):
        return []
    with database.connect() as connection:
        return [n for n in wanted if not (_NAME.fullmatch(n) and _fetch(connection, directory / n))]


def move_released(directory: Path, database: Database) -> int:
    """Copy what the database lacks, and count the files. The directory is left as it is."""
    files = sorted(path for path in directory.glob("*") if _NAME.fullmatch(path.name))
    send(database, files)
    return len(files)


def _send(connection: Connection, path: Path) -> None:
    if not _is_whole(path.parent, path.name):  # else it would spoil a good copy
        raise HarnessError(f"{path} is not the file that was released", "restore or delete it")
    asked = "SELECT part, sha256(data) FROM dd_released WHERE name = %s"
    held: dict[int, bytes] = dict(connection.execute(asked, (path.name,)).fetchall())
    with path.open("rb") as file:
        for part, data in enumerate(iter(lambda: file.read(PART_BYTES), b"")):
            if held.get(part) != hashlib.sha256(data).digest():
                connection.execute(_PUT, (path.name, part, data))


def _fetch(connection: Connection, path: Path) -> bool:
    asked = "SELECT data FROM dd_released WHERE name = %s AND part = %s"
    digest, part = hashlib.sha256(), 0
    try:
        private_directory(path.parent)
        with replacing(path, mode=0o600, durable=False) as file:
            while row := connection.execute(asked, (path.name, part), binary=True).fetchone():
                digest.update(row[0])
                file.write(row[0])
                part += 1
            if digest.hexdigest() != path.stem:
                raise LookupError
    except LookupError:
        return False
    except OSError as error:
        cause = f"{path.parent} cannot be written ({error.strerror})"
        raise HarnessError(cause, "check DD_RUNS_DIR") from None
    return True


def _is_whole(directory: Path, name: str) -> bool:
    if not _NAME.fullmatch(name):  # any other could lead out of the directory
        return False
    path = directory / name
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == path.stem
    except OSError:
        return False
