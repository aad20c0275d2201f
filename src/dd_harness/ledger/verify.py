"""Verifies a ledger from its entries alone, with no index, no lock and no private key."""

import sqlite3
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from dd_harness.base.errors import HarnessError
from dd_harness.ledger import receipts
from dd_harness.ledger.entries import AnyEntry, BodyDamaged, Damaged, Head, check_link, unseal
from dd_harness.ledger.jsonl import CHAIN, INDEX_FILE, LEDGER_DIR
from dd_harness.ledger.kinds import CHAIN_START, ERASURE, KEY, UNANCHORED
from dd_harness.ledger.receipts import CHECKPOINT_FILE
from dd_harness.ledger.runs_directory import LOCK_FILE, is_locked
from dd_harness.ledger.segments import SEGMENT_NAME, START, Location, Segments
from dd_sdk.documents import Json

MAX_NOTES = 100


@dataclass(frozen=True)
class Kept:
    """A receipt or checkpoint, and what to call it in a finding."""

    name: str
    typ: str
    token: str


@dataclass(frozen=True)
class Fault:
    cause: str
    chain: str | None = None
    seq: int | None = None
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        entry = f"entry {self.seq} of chain {self.chain}" if self.seq else ""
        file = f"{self.file}:{self.line}" if self.line else self.file
        place = f"{entry} ({file})" if entry and file else entry or file
        return f"{place}: {self.cause}" if place else self.cause


@dataclass
class Report:
    ledger: str | None = None
    entries: int = 0
    runs: int = 0
    erased: int = 0
    """Entries whose bodies are gone."""
    chains: dict[str, Head] = field(default_factory=dict)
    keys: list[Json] = field(default_factory=list)
    findings: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What an auditor should know, though an honest ledger can show it."""

    @property
    def broken(self) -> set[str]:
        """The chains that a finding is about."""
        return {fault.chain for fault in self.findings if fault.chain}

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(text)


_LEFT_BY_FILE_BROWSERS = frozenset({".DS_Store", "Thumbs.db"})
_SIGNS_OF_A_LEDGER = (LEDGER_DIR, CHECKPOINT_FILE, INDEX_FILE, LOCK_FILE, "keys")


class Files:
    checkpoint_name = CHECKPOINT_FILE
    erases_at_once = False

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._chain, self._segment, self._line = "", 0, 0

    def absence(self) -> tuple[str, str] | None:
        if any((self._directory / name).exists() for name in _SIGNS_OF_A_LEDGER):
            return None
        return f"there is no ledger in {self._directory}", "check DD_RUNS_DIR"

    def checkpoint(self) -> str | None:
        try:
            return (self._directory / CHECKPOINT_FILE).read_text(errors="replace")
        except FileNotFoundError:
            return None

    def chains(self) -> set[str]:
        """Only a checkpoint can tell a chain's folder from a stray one."""
        return set()

    def is_written(self) -> bool:
        return is_locked(self._directory)

    def entries(self, chain: str, report: Report) -> Iterator[AnyEntry]:
        segments = Segments(self._directory / LEDGER_DIR / chain)
        self._chain, self._segment, self._line = chain, 0, 0
        last, torn = START, None
        # The second pass takes in a file begun meanwhile, which may hold an erasure.
        for _ in range(2):
            torn = None
            for location, line in segments.lines(last):
                if not torn and not line.endswith(b"\n"):
                    torn = location
                    continue
                at = torn or location
                self._segment, self._line = at.segment, self._line + 1 if at.offset else 1
                if torn:
                    raise Damaged("the line is not a whole entry")
                yield self._unsealed(segments, location, line)
                last = location
        if torn and last != START and not self.is_written():
            report.note(f"{self._name(torn.segment)} ends in a torn line, which is no entry")

    def check_place(self, entry: AnyEntry) -> None:
        if self._line == 1 and self._segment != entry.seq:
            raise Damaged("the file is not named for its first entry")

    def place(self) -> tuple[str | None, int | None]:
        if not self._line:
            return f"{LEDGER_DIR}/{self._chain}", None
        return self._name(self._segment), self._line

    def other_faults(self, report: Report) -> Iterator[Fault]:
        root, broken = self._directory / LEDGER_DIR, report.broken
        strays = [path for path in root.glob("*") if path.name not in report.chains]
        for chain, head in report.chains.items():
            for path in (root / chain).glob("*"):
                if not (SEGMENT_NAME.fullmatch(path.name) and path.is_file()):
                    strays.append(path)
                elif chain not in broken and path.stat().st_size == 0:
                    # A first write that failed leaves an empty file, but only after the last entry.
                    strays += [path] if int(path.stem) <= head.seq else []
        for path in sorted(strays)[:MAX_NOTES]:
            if path.name not in _LEFT_BY_FILE_BROWSERS:
                file = str(path.relative_to(self._directory))
                yield Fault("this is no part of the ledger", file=file)

    def _name(self, segment: int) -> str:
        return str(Segments(Path(LEDGER_DIR, self._chain)).path(segment))

    def _unsealed(self, segments: Segments, location: Location, line: bytes) -> AnyEntry:
        try:
            return unseal(line)
        except BodyDamaged:
            if not self.is_written():
                raise
            time.sleep(0.2)  # the writer may be blanking this very line
            return unseal(segments.read(location))


# A blank body may be met before or after the erasure that excuses it, and there may be millions.
_SCRATCH = """
CREATE TABLE blank (chain, seq, file, line, PRIMARY KEY (chain, seq));
CREATE TABLE named (chain, seq, by_chain, by_seq);
"""
_UNEXCUSED = """SELECT * FROM blank WHERE (chain, seq) IN (
    SELECT chain, seq FROM blank EXCEPT SELECT chain, seq FROM named) ORDER BY chain, seq LIMIT 1"""
_UNFINISHED = """SELECT by_chain, by_seq, count(*) FROM named LEFT JOIN blank USING (chain, seq)
    WHERE blank.seq IS NULL GROUP BY by_chain, by_seq"""


class Source(Protocol):
    """Where a ledger's entries are read from."""

    checkpoint_name: str
    erases_at_once: bool

    def absence(self) -> tuple[str, str] | None:
        """A cause and a remedy, if there is no sign of a ledger."""

    def checkpoint(self) -> str | None: ...

    def chains(self) -> set[str]:
        """Those that it knows of, whatever the checkpoint says."""

    def is_written(self) -> bool: ...

    def entries(self, chain: str, report: Report) -> Iterator[AnyEntry]:
        """In their stored order, each checked against its own hashes. Raises `Damaged`."""

    def check_place(self, entry: AnyEntry) -> None:
        """Raise `Damaged` if the entry last read, which fits its chain, is filed wrongly."""

    def place(self) -> tuple[str | None, int | None]:
        """The file and line last read."""

    def other_faults(self, report: Report) -> Iterator[Fault]:
        """In what lies beside the entries."""


class _Key(NamedTuple):
    entry: AnyEntry
    place: tuple[str | None, int | None]


def audit(ledger: Path | Source, kept: Sequence[Kept] = (), trusted: Sequence[Json] = ()) -> Report:
    """With `trusted` keys, only they and the keys that they vouch for may have signed."""
    source = Files(ledger) if isinstance(ledger, Path) else ledger
    if not kept and (absence := source.absence()):
        raise HarnessError(*absence)
    try:
        with closing(sqlite3.connect("")) as scratch:
            return _Audit(source, scratch, trusted).run(kept)
    except (OSError, sqlite3.Error) as error:
        raise HarnessError(f"the ledger cannot be read ({error})", "check rights") from None


def is_chain_name(name: str) -> bool:
    """Whether it is safe as a folder's."""
    return name.replace("-", "").isalnum()


class _Audit:
    def __init__(
        self, source: Source, scratch: sqlite3.Connection, trusted: Sequence[Json]
    ) -> None:
        self._source = source
        self._report = Report()
        self._trusted = list(trusted)
        self._seen: dict[tuple[str, int], str | None] = {}
        """The hashes of the entries that a receipt or checkpoint names."""
        self._broken: set[str] = set()
        self._keys: dict[str, deque[_Key]] = {}
        self._scratch = scratch
        scratch.executescript(_SCRATCH)

    def run(self, kept: Sequence[Kept]) -> Report:
        report, source = self._report, self._source
        stored = self._stored_checkpoint()  # read first, so that a writer cannot outrun the walk
        named = {one: self._heads_named(one) for one in (*stored, *kept)}
        self._seen = {(c, at.seq): None for heads in named.values() for c, at in heads.items()}
        signed = named[stored[0]] if stored else {}
        for chain in sorted({CHAIN, *signed, *source.chains()}, key=lambda c: (c != CHAIN, c)):
            self._walk(chain)
        self._take_keys()
        for one, heads in named.items():
            if heads:
                self._check_statement(one, heads)
        if not report.broken:  # or the erasure may be what is lost
            self._check_erasures()
        report.findings.sort(key=lambda fault: (fault.seq is None, fault.seq))
        report.findings += list(source.other_faults(report))
        unsigned = sum(report.chains[chain].seq - at.seq for chain, at in signed.items())
        if unsigned > 0 and not source.is_written():
            report.note(f"the last {unsigned} entries are newer than the checkpoint")
        return report

    def _fault(self, fault: Fault) -> None:
        self._report.findings.append(fault)

    def _note(self, chain: str, seq: int, text: str) -> None:
        self._report.note(f"entry {seq}{f' of chain {chain}' * (chain != CHAIN)}: {text}")

    def _stored_checkpoint(self) -> list[Kept]:
        name, token = self._source.checkpoint_name, self._source.checkpoint()
        if token is None:
            self._fault(Fault("the checkpoint is missing, so a cut tail would not show", file=name))
            return []
        return [Kept(name, receipts.CHECKPOINT, token)]

    def _heads_named(self, one: Kept) -> dict[str, Head]:
        try:
            heads = receipts.heads_named(one.token, one.typ)
            if not heads or not all(map(is_chain_name, heads)):
                raise receipts.BadSignature("it names no proper chain")
        except receipts.BadSignature as error:
            self._fault(Fault(str(error), file=one.name))
            return {}
        return heads

    def _walk(self, chain: str) -> None:
        """Follow a chain to its end, or to its first bad entry."""
        source, head = self._source, Head()
        try:
            for entry in source.entries(chain, self._report):
                check_link(entry, chain, head)
                self._take_in(entry)
                head = entry.head
            if head.seq == 0:
                raise Damaged("the chain is missing")
        except Damaged as error:
            self._fault(Fault(str(error), chain, head.seq + 1, *source.place()))
            self._broken.add(chain)
        self._report.chains[chain] = head

    def _take_in(self, entry: AnyEntry) -> None:
        report, facts = self._report, entry.facts
        try:
            self._source.check_place(entry)
            if entry.seq == 1:
                report.ledger = report.ledger or facts["ledger"]
                if entry.kind != CHAIN_START or facts["ledger"] != report.ledger:
                    raise Damaged("the chain does not begin as one of this ledger")
            elif entry.kind == KEY:
                if not (isinstance(facts["jwk"]["kid"], str) and isinstance(_vouch(entry), str)):
                    raise TypeError
                self._keys.setdefault(entry.chain, deque()).append(
                    _Key(entry, self._source.place())
                )
            elif erasure := ERASURE.of(entry):
                by, erases = (entry.chain, entry.seq), erasure.facts["erases"]
                named = [(c, seq, *by) for c, seqs in erases.items() for seq in seqs]
                self._scratch.executemany("INSERT INTO named VALUES (?, ?, ?, ?)", named)
            elif entry.kind == UNANCHORED:
                self._note(entry.chain, entry.seq, "the harness started without its checkpoint")
        except (AttributeError, KeyError, TypeError, ValueError, sqlite3.ProgrammingError):
            raise Damaged(f"the entry lacks the facts of its kind, {entry.kind!r}") from None
        if entry.body is None:
            place = entry.chain, entry.seq, *self._source.place()
            self._scratch.execute("INSERT INTO blank VALUES (?, ?, ?, ?)", place)
        report.entries += 1
        report.runs += entry.run is not None and facts.get("version") == 1
        report.erased += entry.body is None
        if (entry.chain, entry.seq) in self._seen:
            self._seen[entry.chain, entry.seq] = entry.hash

    def _take_keys(self) -> None:
        """Chains have no order among them, so take whichever chain's next key can be taken."""
        report = self._report
        while queues := [queue for queue in self._keys.values() if queue]:
            ready = [queue for queue in queues if self._is_vouched(queue[0].entry, report.keys)]
            unvouched = [queue for queue in queues if not _vouch(queue[0].entry)]
            entry, place = (ready or unvouched or queues)[0].popleft()
            jwk = entry.facts["jwk"]
            if ready:
                if self._is_vouched(entry, self._trusted):
                    self._trusted.append(jwk)
            elif unvouched:
                if report.keys:
                    cause = f"no earlier key vouches for key {jwk['kid']}"
                    self._note(entry.chain, entry.seq, cause)
            elif self._broken <= {entry.chain}:  # or that key may lie beyond the damage
                cause = f"no earlier key signed the word for key {jwk['kid']}"
                self._fault(Fault(cause, entry.chain, entry.seq, *place))
            report.keys.append(jwk)

    def _is_vouched(self, entry: AnyEntry, keys: Sequence[Json]) -> bool:
        try:
            claims = receipts.claims_of(_vouch(entry), receipts.SUCCESSION, keys)
        except receipts.BadSignature:
            return False
        expected = entry.facts["jwk"], self._report.ledger
        return (claims.get("jwk"), claims.get("ledger")) == expected

    def _check_erasures(self) -> None:
        for place in self._scratch.execute(_UNEXCUSED):
            self._fault(Fault("the body is gone, and no erasure names it", *place))
        if self._source.erases_at_once or not self._source.is_written():
            for chain, seq, left in self._scratch.execute(_UNFINISHED):
                self._note(chain, seq, f"{left} bodies that it erases are still there")

    def _check_statement(self, one: Kept, heads: dict[str, Head]) -> None:
        if self._broken and not any(self._seen[chain, at.seq] for chain, at in heads.items()):
            return  # it speaks of what lies beyond the damage
        try:
            claims = receipts.claims_of(one.token, one.typ, self._trusted or self._report.keys)
            if claims.get("ledger") != self._report.ledger:
                raise receipts.BadSignature(f"it is of another ledger, {claims.get('ledger')}")
        except receipts.BadSignature as error:
            self._fault(Fault(str(error), file=one.name))
            if one.name != self._source.checkpoint_name or self._trusted:
                return
            # A cut tail can take the key with it, and the place of the cut is still worth naming.
        for chain, at in heads.items():
            found, end = self._seen[chain, at.seq], self._report.chains.get(chain, Head()).seq
            if found is None and chain not in self._broken:
                cause = f"it is missing: the chain ends at {end}, and {one.name} names {at.seq}"
                self._fault(Fault(cause, chain, end + 1))
            elif found not in (None, at.hash):
                cause = f"it is not the entry that {one.name} names; the chain was rewritten"
                self._fault(Fault(cause, chain, at.seq))


def _vouch(entry: AnyEntry) -> str:
    token: str = entry.facts.get("vouch") or ""
    return token
