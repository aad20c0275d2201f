"""A runs directory as an audit reads it: no index, no lock and no private key."""

import time
from collections.abc import Iterator
from pathlib import Path

from dd_harness.store.entries import BodyDamaged, Damaged, Entry, unseal
from dd_harness.store.findings import MAX_NOTES, Fault, Report
from dd_harness.store.lock import LOCK_FILE, is_locked
from dd_harness.store.reading import INDEX_FILE, LEDGER_DIR
from dd_harness.store.receipts import CHECKPOINT_FILE
from dd_harness.store.segments import SEGMENT_NAME, START, Location, Segments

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

    def entries(self, chain: str, report: Report) -> Iterator[Entry]:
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

    def check_place(self, entry: Entry) -> None:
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

    def _unsealed(self, segments: Segments, location: Location, line: bytes) -> Entry:
        try:
            return unseal(line)
        except BodyDamaged:
            if not self.is_written():
                raise
            time.sleep(0.2)  # the writer may be blanking this very line
            return unseal(segments.read(location))
