"""Work on a whole ledger: moving it into a database, dumping it to files, and reindexing it.

At no moment do both take writes: the directory is retired before the database has a line, and the
database is marked as `moving` until it has them all.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psycopg

from dd_harness.base.clock import stamp
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import private_directory, private_opener
from dd_harness.ledger import receipts, segments
from dd_harness.ledger.entries import Damaged, Head, check_link, unseal
from dd_harness.ledger.jsonl import CHAIN, LEDGER_DIR, holds_ledger
from dd_harness.ledger.keys import PSEUDONYM_FILE, SIGNING_FILE, Keys
from dd_harness.ledger.kinds import erased_by
from dd_harness.ledger.postgres import reader, store
from dd_harness.ledger.postgres.database import Connection, Database, alone, streamed, upgrade
from dd_harness.ledger.postgres.reader import (
    as_json,
    derived,
    entry_of,
    heads_as_json,
    ledger_in,
    whole_ledger_in,
)
from dd_harness.ledger.postgres.verify import Snapshot, snapshot
from dd_harness.ledger.runs_directory import RETIRED_FILE, Locked, retire, take_lock, why_retired
from dd_harness.ledger.segments import Segments
from dd_harness.ledger.verify import Report, audit, is_chain_name

AT_ONCE = 500

Show = Callable[[str, int, int | None], None]
"""Is told what is being done, how much of it is, and of how much."""


def derive_again(database: Database, show: Show) -> int:
    """In one transaction, so readers see the old tables until the new ones are whole."""
    with snapshot(database) as source:
        report = audit(source)
    if damage := [fault for fault in report.findings if fault.chain]:
        raise Damaged(f"the ledger does not verify: {damage[0]}", "restore a backup")
    with database.connect(timeout_s=0) as connection, connection.transaction():
        whole_ledger_in(connection)
        connection.execute("SELECT pg_advisory_xact_lock('dd_ledger'::regclass::oid::integer, 0)")
        connection.execute("UPDATE dd_ledger SET id = %s", [report.ledger])
        connection.execute(
            """DELETE FROM dd_runs; DELETE FROM dd_keys; DELETE FROM dd_tags;
            DELETE FROM dd_counters; DELETE FROM dd_tallies; SET LOCAL enable_seqscan = off;
            INSERT INTO dd_chains SELECT DISTINCT chain FROM dd_entries ON CONFLICT DO NOTHING"""
        )
        rows = streamed(
            connection, "SELECT chain, position, line FROM dd_entries ORDER BY position"
        )
        made = ((chain, at, as_json(derived(entry_of(line)))) for chain, at, line in rows)
        done = 0
        while some := list(islice(made, AT_ONCE)):
            connection.cursor().executemany("SELECT dd_derive(%s, %s::bigint, %s::jsonb)", some)
            show("indexing", done := done + len(some), report.entries)
    return done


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


BYTES_AT_ONCE = 16 * 2**20

_MOVING = "is being moved to a database by `dd-harness store migrate`"
_MOVED = "was moved to a database"
_BLANK = """UPDATE dd_entries SET line = dd_blanked(line, seq)
    WHERE chain = %s AND seq = ANY (%s::bigint[]) AND line <> dd_blanked(line, seq)"""


def move(
    runs: Path, keys: Keys, database: Database, the_rest: Callable[[], None], show: Show
) -> tuple[Report, bool]:
    """What the ledger holds, and whether anything was left to do.

    `the_rest` moves what must be there before a replica starts.
    """
    if not holds_ledger(runs):
        raise HarnessError(f"there is no ledger in {runs}", "check DD_RUNS_DIR")
    try:
        with take_lock(runs), database.connect(timeout_s=0) as connection:
            report = audit(runs)
            if report.findings:
                cause = f"the ledger does not verify: {report.findings[0]}"
                raise HarnessError(cause, "restore it from a backup first")
            upgrade(connection)
            if needed := _begin(connection, runs, keys, report):
                _copy(connection, runs, report.chains[CHAIN], show)
                show("moving projects and releases", report.entries, None)
                the_rest()
                _finish(connection, runs, keys, report)
            retire(runs, _MOVED)
            return report, needed
    except Locked:
        raise Locked(f"a server or a command is writing {runs}", "stop it first") from None
    except psycopg.errors.UniqueViolation:
        raise HarnessError("another `store migrate` is writing this database") from None
    except OSError as error:
        cause = f"cannot be used ({error.strerror})"
        raise ConfigError(error.filename or runs, None, cause, "check rights and space") from None


def _begin(connection: Connection, runs: Path, keys: Keys, report: Report) -> bool:
    with alone(connection):
        there = ledger_in(connection)
        if there and there.id != report.ledger:
            raise HarnessError(f"the database holds another ledger, {there.id}", "use an empty one")
        if there and not there.moving:
            heads = [heads_as_json(report.chains)]
            if connection.execute("SELECT dd_holds(%s::jsonb)", heads).fetchone() != (True,):
                raise _forked()
            return False
        if (why := why_retired(runs)) not in (None, _MOVING):
            remedy = f"if that database is given up for good, delete {runs / RETIRED_FILE}"
            raise HarnessError(f"the ledger in {runs} {why}, and this is another", remedy)
        _check_keys(runs, keys, report)
        retire(runs, _MOVING)
        if there is None:
            store.register(connection, str(report.ledger), moving=True)
    return True


def _check_keys(runs: Path, keys: Keys, report: Report) -> None:
    _, first = next(_segments(runs).lines())
    beside = Keys(runs / "keys")
    if beside.has(PSEUDONYM_FILE) and not (keys.has(PSEUDONYM_FILE) and keys.has(SIGNING_FILE)):
        store.check_pseudonyms(unseal(first), beside)
        beside.settle_succession(report.keys)
        files = (beside.directory / name for name in (PSEUDONYM_FILE, SIGNING_FILE))
        keys.take({file.name: file.read_bytes() for file in files}, str(beside.directory))
    store.check_pseudonyms(unseal(first), keys)
    keys.settle_succession(report.keys)
    if keys.public_jwk != report.keys[-1]:
        cause = f"is not the key {report.keys[-1]['kid']}, with which this ledger is signed"
        raise ConfigError(keys.directory / SIGNING_FILE, None, cause, "restore it")


def _copy(connection: Connection, runs: Path, end: Head, show: Show) -> None:
    found = connection.execute("SELECT seq, hash FROM dd_heads").fetchone()
    head = Head(*found) if found else Head()
    lines = (line for _, line in islice(_segments(runs).lines(), head.seq, end.seq))
    connection.execute("SET enable_seqscan = off")  # plans are made while the tables are small
    for some in _batches(lines):
        values, erased = [], []
        for line in some:
            entry = unseal(line)
            try:
                check_link(entry, CHAIN, head)
                values.append((CHAIN, line, as_json(derived(entry))))
            except Damaged:
                raise _forked() from None
            except ValueError as error:
                raise HarnessError(f"entry {entry.seq} cannot be moved: {error}") from None
            head = entry.head
            erased += erased_by(entry, CHAIN)
        with connection.transaction():
            connection.cursor().executemany(store.INSERT, values)
            if erased:  # a crash may have left that erasure unfinished
                connection.execute(_BLANK, [CHAIN, erased])
        show("moving entries", head.seq, end.seq)
    if head != end:
        raise _forked()


def _finish(connection: Connection, runs: Path, keys: Keys, report: Report) -> None:
    lines = (line for _, line in islice(_segments(runs).lines(), report.chains[CHAIN].seq))
    reader.vouch_for(keys, (unseal(line) for line in lines if b'"run":null' in line))
    connection.execute("ANALYZE dd_entries, dd_runs, dd_keys, dd_tags, dd_counters, dd_tallies")
    token = receipts.checkpoint(keys, str(report.ledger), report.chains, stamp())
    with alone(connection):
        connection.execute("UPDATE dd_ledger SET checkpoint = %s, moving = false", [token])


def _batches(lines: Iterator[bytes]) -> Iterator[list[bytes]]:
    for first in lines:
        some, size = [first], len(first)
        while len(some) < AT_ONCE and size < BYTES_AT_ONCE and (line := next(lines, None)):
            some.append(line)
            size += len(line)
        yield some


def _segments(runs: Path) -> Segments:
    return Segments(runs / LEDGER_DIR / CHAIN)


def _forked() -> HarnessError:
    cause = "the ledger has gone on differently in its files and in the database"
    return HarnessError(cause, "the two cannot be joined, so keep one")
