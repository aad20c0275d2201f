"""Moves a ledger from files into a database, line for line.

At no moment do both take writes: the directory is retired before the database has a line, and the
database is marked as `moving` until it has them all.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import psycopg

from dd_harness.clock import stamp
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.store import receipts
from dd_harness.store.audit import audit
from dd_harness.store.entries import Damaged, Head, check_link, unseal
from dd_harness.store.findings import Report
from dd_harness.store.keys import PSEUDONYM_FILE, SIGNING_FILE, Keys
from dd_harness.store.lock import RETIRED_FILE, Locked, retire, take_lock, why_retired
from dd_harness.store.postgres import schema, starting, vouching
from dd_harness.store.postgres.database import Connection, Database
from dd_harness.store.postgres.deriving import AT_ONCE, Show
from dd_harness.store.postgres.reading import ledger_in
from dd_harness.store.postgres.rows import as_json, derived, heads_as_json
from dd_harness.store.reading import CHAIN, LEDGER_DIR, holds_ledger
from dd_harness.store.segments import Segments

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
            schema.upgrade(connection)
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
    with schema.alone(connection):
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
            starting.register(connection, str(report.ledger), moving=True)
    return True


def _check_keys(runs: Path, keys: Keys, report: Report) -> None:
    _, first = next(_segments(runs).lines())
    beside = Keys(runs / "keys")
    if beside.has(PSEUDONYM_FILE) and not (keys.has(PSEUDONYM_FILE) and keys.has(SIGNING_FILE)):
        starting.check_pseudonyms(unseal(first), beside)
        beside.settle_succession(report.keys)
        files = (beside.directory / name for name in (PSEUDONYM_FILE, SIGNING_FILE))
        keys.take({file.name: file.read_bytes() for file in files}, str(beside.directory))
    starting.check_pseudonyms(unseal(first), keys)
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
            erased += entry.erases(CHAIN)
        with connection.transaction():
            connection.cursor().executemany(starting.INSERT, values)
            if erased:  # a crash may have left that erasure unfinished
                connection.execute(_BLANK, [CHAIN, erased])
        show("moving entries", head.seq, end.seq)
    if head != end:
        raise _forked()


def _finish(connection: Connection, runs: Path, keys: Keys, report: Report) -> None:
    lines = (line for _, line in islice(_segments(runs).lines(), report.chains[CHAIN].seq))
    vouching.vouch_for(keys, (unseal(line) for line in lines if b'"run":null' in line))
    connection.execute("ANALYZE dd_entries, dd_runs, dd_keys, dd_tags, dd_counters")
    token = receipts.checkpoint(keys, str(report.ledger), report.chains, stamp())
    with schema.alone(connection):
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
