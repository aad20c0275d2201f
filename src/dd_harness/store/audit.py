"""Checks a runs directory from its files alone: no index, no lock and no private key."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from dd_harness.errors import HarnessError
from dd_harness.store import receipts
from dd_harness.store.entries import BodyDamaged, Damaged, Entry, Head, check_link, unseal
from dd_harness.store.lock import LOCK_FILE, is_locked
from dd_harness.store.reading import CHAIN, INDEX_FILE, LEDGER_DIR
from dd_harness.store.segments import SEGMENT_NAME, START, Location, Segments
from dd_sdk.documents import Json

MAX_NOTES = 100

_LEFT_BY_FILE_BROWSERS = frozenset({".DS_Store", "Thumbs.db"})
_SIGNS_OF_A_LEDGER = (LEDGER_DIR, receipts.CHECKPOINT_FILE, INDEX_FILE, LOCK_FILE, "keys")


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

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(text)


def audit(directory: Path, kept: Sequence[Kept] = (), trusted: Sequence[Json] = ()) -> Report:
    """With `trusted` keys, only they and the keys that they vouch for may have signed."""
    if not kept and not any((directory / name).exists() for name in _SIGNS_OF_A_LEDGER):
        raise HarnessError(f"there is no ledger in {directory}", "check DD_RUNS_DIR")
    try:
        with closing(sqlite3.connect("")) as scratch:
            return _Audit(directory, scratch, trusted).run(kept)
    except (OSError, sqlite3.Error) as error:
        raise HarnessError(f"the ledger cannot be read ({error})", "check rights") from None


class _Audit:
    def __init__(
        self, directory: Path, scratch: sqlite3.Connection, trusted: Sequence[Json]
    ) -> None:
        self._directory = directory
        self._report = Report()
        self._trusted = list(trusted)
        self._seen: dict[tuple[str, int], str | None] = {}
        """The hashes of the entries that a receipt or checkpoint names."""
        self._broken: set[str] = set()
        # A blank body comes before the erasure that excuses it, and there may be millions.
        self._blank = scratch
        scratch.execute("CREATE TABLE blank (chain, seq, file, line, PRIMARY KEY (chain, seq))")

    def run(self, kept: Sequence[Kept]) -> Report:
        report = self._report
        stored = self._stored_checkpoint()  # read first, so that a writer cannot outrun the walk
        named = {one: self._heads_named(one) for one in (*stored, *kept)}
        self._seen = {(c, at.seq): None for heads in named.values() for c, at in heads.items()}
        signed = named[stored[0]] if stored else {}
        chains = sorted({CHAIN, *signed}, key=lambda chain: (chain != CHAIN, chain))
        for chain in chains:
            self._walk(chain)
        for one, heads in named.items():
            if heads:
                self._check_statement(one, heads)
        if not any(fault.seq for fault in report.findings):  # or the erasure may be what is lost
            self._check_blanks()
        report.findings.sort(key=lambda fault: (fault.seq is None, fault.seq))
        self._check_for_strays(chains)
        unsigned = sum(report.chains[chain].seq - at.seq for chain, at in signed.items())
        if unsigned > 0 and not is_locked(self._directory):
            report.note(f"the last {unsigned} entries are newer than the checkpoint")
        return report

    def _fault(self, fault: Fault) -> None:
        self._report.findings.append(fault)

    def _stored_checkpoint(self) -> list[Kept]:
        name = receipts.CHECKPOINT_FILE
        try:
            token = (self._directory / name).read_text(errors="replace")
        except FileNotFoundError:
            self._fault(Fault("the checkpoint is missing, so a cut tail would not show", file=name))
            return []
        return [Kept(name, receipts.CHECKPOINT, token)]

    def _heads_named(self, one: Kept) -> dict[str, Head]:
        try:
            heads = receipts.heads_named(one.token, one.typ)
            if not heads or not all(name.replace("-", "").isalnum() for name in heads):
                raise receipts.BadSignature("it names no proper chain")
        except receipts.BadSignature as error:
            self._fault(Fault(str(error), file=one.name))
            return {}
        return heads

    def _walk(self, chain: str) -> None:
        """Follow a chain to its end, or to its first bad entry."""
        segments = Segments(self._directory / LEDGER_DIR / chain)
        head, last, number, torn = Head(), START, 0, None
        # The second pass takes in a file begun meanwhile, which may hold an erasure.
        for _ in range(2):
            torn = None
            for location, line in segments.lines(last):
                if not torn and not line.endswith(b"\n"):
                    torn = location
                    continue
                at = torn or location
                number = number + 1 if at.offset else 1
                try:
                    if torn:
                        raise Damaged("the line is not a whole entry")
                    entry = self._unsealed(segments, location, line)
                    check_link(entry, chain, head)
                    if location.offset == 0 and location.segment != entry.seq:
                        raise Damaged("the file is not named for its first entry")
                    if entry.body is None:
                        place = chain, entry.seq, self._name(segments, at), number
                        self._blank.execute("INSERT INTO blank VALUES (?, ?, ?, ?)", place)
                    self._take_in(entry)
                except Damaged as error:
                    file = self._name(segments, at)
                    self._fault(Fault(str(error), chain, head.seq + 1, file, number))
                    self._broken.add(chain)
                    self._report.chains[chain] = head
                    return
                head, last = entry.head, location
        self._report.chains[chain] = head
        if head.seq == 0:
            self._fault(Fault("the chain is missing", chain, 1, f"{LEDGER_DIR}/{chain}"))
            self._broken.add(chain)
        elif torn and not is_locked(self._directory):
            self._report.note(
                f"{self._name(segments, torn)} ends in a torn line, which is no entry"
            )

    def _name(self, segments: Segments, location: Location) -> str:
        return str(segments.path(location.segment).relative_to(self._directory))

    def _unsealed(self, segments: Segments, location: Location, line: bytes) -> Entry:
        try:
            return unseal(line)
        except BodyDamaged:
            if not is_locked(self._directory):
                raise
            time.sleep(0.2)  # the writer may be blanking this very line
            return unseal(segments.read(location))

    def _take_in(self, entry: Entry) -> None:
        report = self._report
        try:
            if entry.seq == 1:
                report.ledger = report.ledger or entry.facts["ledger"]
                if entry.kind != "chain" or entry.facts["ledger"] != report.ledger:
                    raise Damaged("the chain does not begin as one of this ledger")
            elif entry.kind == "key":
                self._take_key(entry)
            elif entry.kind == "erasure":
                self._take_erasure(entry)
            elif entry.kind == "unanchored":
                report.note(f"entry {entry.seq}: the harness started without its checkpoint")
        except (AttributeError, KeyError, TypeError, sqlite3.ProgrammingError):
            raise Damaged(f"the entry lacks the facts of its kind, {entry.kind!r}") from None
        report.entries += 1
        report.runs += entry.run is not None and entry.facts.get("version") == 1
        report.erased += entry.body is None
        if (entry.chain, entry.seq) in self._seen:
            self._seen[entry.chain, entry.seq] = entry.hash

    def _take_key(self, entry: Entry) -> None:
        jwk, vouch, report = entry.facts["jwk"], entry.facts.get("vouch"), self._report
        kid = jwk["kid"]
        if vouch is not None:
            if not self._vouches(vouch, jwk, report.keys):
                raise Damaged(f"no earlier key signed the word for key {kid}")
            if self._vouches(vouch, jwk, self._trusted):
                self._trusted.append(jwk)
        elif report.keys:
            report.note(f"entry {entry.seq}: no earlier key vouches for key {kid}")
        report.keys.append(jwk)

    def _vouches(self, token: str, jwk: Json, keys: Sequence[Json]) -> bool:
        try:
            claims = receipts.claims_of(token, receipts.SUCCESSION, keys)
        except receipts.BadSignature:
            return False
        return (claims.get("jwk"), claims.get("ledger")) == (jwk, self._report.ledger)

    def _take_erasure(self, entry: Entry) -> None:
        for chain in entry.facts["erases"]:
            named = [(chain, seq) for seq in entry.erases(chain)]
            excuse = "DELETE FROM blank WHERE chain = ? AND seq = ?"
            left = len(named) - self._blank.executemany(excuse, named).rowcount
            if left and not is_locked(self._directory):
                self._report.note(
                    f"entry {entry.seq}: {left} bodies that it erases are still there"
                )

    def _check_blanks(self) -> None:
        for place in self._blank.execute("SELECT * FROM blank ORDER BY chain, seq LIMIT 1"):
            self._fault(Fault("the body is gone, and no erasure names it", *place))

    def _check_statement(self, one: Kept, heads: dict[str, Head]) -> None:
        if self._broken and not any(self._seen[chain, at.seq] for chain, at in heads.items()):
            return  # it speaks of what lies beyond the damage
        try:
            claims = receipts.claims_of(one.token, one.typ, self._trusted or self._report.keys)
            if claims.get("ledger") != self._report.ledger:
                raise receipts.BadSignature(f"it is of another ledger, {claims.get('ledger')}")
        except receipts.BadSignature as error:
            self._fault(Fault(str(error), file=one.name))
            if one.name != receipts.CHECKPOINT_FILE or self._trusted:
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

    def _check_for_strays(self, chains: Sequence[str]) -> None:
        root = self._directory / LEDGER_DIR
        strays = [path for path in root.glob("*") if path.name not in chains]
        for chain in chains:
            for path in (root / chain).glob("*"):
                if not (SEGMENT_NAME.fullmatch(path.name) and path.is_file()):
                    strays.append(path)
                elif chain not in self._broken and path.stat().st_size == 0:
                    # A first write that failed leaves an empty file, but only after the last entry.
                    strays += [path] if int(path.stem) <= self._report.chains[chain].seq else []
        for path in sorted(strays)[:MAX_NOTES]:
            if path.name not in _LEFT_BY_FILE_BROWSERS:
                file = str(path.relative_to(self._directory))
                self._fault(Fault("this is no part of the ledger", file=file))
