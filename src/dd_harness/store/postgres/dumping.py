"""Writes the ledger in the database as the files that an auditor reads."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dd_harness.errors import ConfigError, HarnessError
from dd_harness.files import private_directory, private_opener
from dd_harness.store import receipts, segments
from dd_harness.store.audit import is_chain_name
from dd_harness.store.lock import retire
from dd_harness.store.postgres.database import Database
from dd_harness.store.postgres.snapshot import Snapshot, snapshot
from dd_harness.store.reading import LEDGER_DIR


def dump_to(directory: Path, database: Database) -> int:
    """Copy every line unchecked, and count them. Without its checkpoint, a dump is not whole."""
    with snapshot(database) as source:
        if absence := source.absence():
            raise HarnessError(*absence)
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(directory.iterdir()):
                raise ConfigError(directory, None, "is not empty", "name a new folder")
            try:
                return _write(directory, source)
            except BaseException:
                shutil.rmtree(directory / LEDGER_DIR, ignore_errors=True)
                for left in directory.iterdir():
                    left.unlink()
                raise
        except OSError as error:
            raise ConfigError(directory, None, f"cannot be written ({error.strerror})") from None


def _write(directory: Path, source: Snapshot) -> int:
    retire(directory, "is a dump of one in a database, and only `verify` reads it")
    token, count = source.checkpoint(), 0
    signed = source.chains()
    with suppress(receipts.BadSignature):
        signed = set(receipts.heads_named(token or "", receipts.CHECKPOINT))
    for chain in sorted(source.chains()):
        if not is_chain_name(chain):
            raise HarnessError(f"{chain!r} is no name for a chain", "run `dd-harness verify`")
        # A chain that was begun this instant has one entry, and in files it would be a stray.
        if chain in signed or any(seq > 1 for seq, _ in source.lines(chain)):
            count += _write_chain(directory / LEDGER_DIR / chain, source.lines(chain))
    if token is not None:
        with open(directory / receipts.CHECKPOINT_FILE, "w", opener=private_opener) as file:
            file.write(f"{token}\n")
    return count


def _write_chain(folder: Path, lines: Iterable[tuple[int, bytes]]) -> int:
    private_directory(folder)
    rest, count = iter(lines), 0
    for first, line in rest:
        with open(segments.Segments(folder).path(first), "wb", opener=private_opener) as file:
            size, count = file.write(line), count + 1
            while size < segments.SEGMENT_BYTES and (more := next(rest, None)):
                size, count = size + file.write(more[1]), count + 1
    return count
