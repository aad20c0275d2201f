"""Brings a runs directory to where it can be written: on start-up, and after a failure."""

import logging
import sqlite3
from contextlib import ExitStack, suppress

from dd_harness.clock import stamp, uuid7
from dd_harness.errors import ConfigError
from dd_harness.files import PRIVATE, private_directory, replacing
from dd_harness.store import receipts
from dd_harness.store.batch import Batch
from dd_harness.store.directory import TORN_DIR, close_to_others, remove, remove_crates, torn_lines
from dd_harness.store.entries import Damaged, Draft, Head, blanked, unseal
from dd_harness.store.index import Index, is_damage
from dd_harness.store.lock import check_not_retired, take_lock
from dd_harness.store.reading import CHAIN, INDEX_FILE, JsonlReader

log = logging.getLogger(__name__)


class LockedLedger(JsonlReader):
    """A reader that holds the lock, and so may mend. Everything here blocks."""

    def _open(self) -> None:
        with ExitStack() as on_failure:
            try:
                private_directory(self.directory)
                self._lock = on_failure.enter_context(take_lock(self.directory))
                close_to_others(self.directory)
                check_not_retired(self.directory)
                on_failure.callback(self._segments.close)
                on_failure.callback(self._close_index)
                # A killed writer's last lines may be unsynced, and are about to be signed for.
                self._segments.sync(self._segments.numbers()[-1:])
                try:
                    self._index = Index.to_write(self.directory / INDEX_FILE)
                    if not self._describes_the_files(self._index):
                        raise sqlite3.DatabaseError("it does not match the ledger")
                    self._start()
                except sqlite3.DatabaseError as error:
                    if not is_damage(error):
                        raise
                    self._rebuild_index(error)
                    self._start()
            except (OSError, sqlite3.Error) as error:
                cause = f"the ledger cannot be written ({error})"
                raise ConfigError(self.directory, None, cause, "check rights and space") from None
            on_failure.pop_all()

    def _start(self) -> None:
        self._catch_up()
        anchored = self._check_against_checkpoint()
        self._set_aside_torn_line()
        self._segments.sync(self._finish_erasure())
        self._introduce(anchored)
        self._read_ledger_id()
        self._signed = Head()
        self._write_checkpoint(self._head, self._sign_checkpoint())

    def _close_index(self) -> None:
        with suppress(AttributeError):  # none could be opened
            self._index.close()

    def _rebuild_index(self, why: BaseException) -> None:
        log.warning("the index is unusable (%s), and is rebuilt", why)
        self._close_index()
        for stale in self.directory.glob(f"{INDEX_FILE}*"):
            stale.unlink()
        self._index = Index.to_write(self.directory / INDEX_FILE)
        self._catch_up()

    def _check_against_checkpoint(self) -> bool:
        """Refuse a ledger that has lost entries: writing on would hide the loss."""
        path = self.directory / receipts.CHECKPOINT_FILE
        if not path.exists():
            return False
        remedy = "restore the ledger from a backup, or move this file away to accept the loss"
        token = path.read_text(errors="replace")
        try:
            for chain, signed in receipts.heads_named(token, receipts.CHECKPOINT).items():
                location = self._index.at(signed.seq) if chain == CHAIN else None
                if location is None or self._read(location).head != signed:
                    cause = f"names entry {signed.seq}, which the ledger no longer holds"
                    raise ConfigError(path, None, cause, remedy)
            receipts.claims_of(token, receipts.CHECKPOINT, self._public_keys())
        except receipts.BadSignature as error:
            raise ConfigError(path, None, f"does not fit the ledger: {error}", remedy) from None
        return True

    def _set_aside_torn_line(self) -> None:
        if self._torn:
            target = self.directory / TORN_DIR / f"{uuid7()}.torn"
            self._segments.set_aside(self._torn, target)
            log.warning("a torn last line, never answered, was set aside in %s", target)
            self._torn = None

    def _finish_erasure(self) -> set[int]:
        """Blank what the last erasure names, and give the segments to sync.

        No erasure is recorded before the one before it is finished, so no other can be open.
        """
        last = self._index.last_of_kind("erasure")
        if last is None:
            return set()
        erasure = self._read(last)
        marks, touched = set(erasure.facts["runs"]), set()
        for location in filter(None, map(self._index.at, erasure.erases(CHAIN))):
            line = self._segments.read(location)
            try:
                blank = blanked(line)
            except Damaged as error:
                raise self._damaged(location, error) from None
            if blank != line:
                self._segments.overwrite(location, blank)
            touched.add(location.segment)
            marks.update(map(unseal(blank).facts.get, ("task", "owner")))
        if erasure.facts["runs"] or "by" in erasure.facts:  # else it only ends a sealed request
            remove_crates(self.directory, erasure.facts["runs"])
            self._remove_torn_lines([*filter(None, marks)], erasure.at)
        return touched

    def _remove_torn_lines(self, marks: list[str], before: str) -> None:
        older = (line for line in torn_lines(self.directory) if (line.field("at") or "") < before)
        remove([one.path for one in older if one.could_be_anyones or any(map(one.names, marks))])

    def _introduce(self, anchored: bool) -> None:
        """Begin the chain if it is new, and publish the signing key if it is."""
        batch, published = Batch(CHAIN, self._index), self._public_keys()
        self.keys.settle_succession(published)
        self.keys.create_missing(new_ledger=batch.head.seq == 0)
        check = self.keys.pseudonym("check")
        if batch.head.seq == 0:
            batch.add(Draft("chain", None, {"ledger": uuid7(), "pseudonyms": check}, {}))
        elif (first := self._index.at(1)) and self._read(first).facts.get(
            "pseudonyms", check
        ) != check:
            remedy = "set DD_KEYS_DIR to where this ledger's keys are"
            raise ConfigError(self.keys.directory, None, "holds another ledger's keys", remedy)
        elif not anchored:
            log.warning("the checkpoint is missing, so entries may have been lost unnoticed")
            batch.add(Draft("unanchored", None, {}, {}))
        if self.keys.public_jwk not in published:
            if published:
                log.warning("the signing key is new, and no earlier key vouches for it")
            batch.add(Draft("key", None, {"jwk": self.keys.public_jwk}, {}))
        if batch.placed:
            self._segments.write(batch.segment, batch.offset, bytes(batch.data))
            self._index.add(batch.placed)
        self._head = batch.head

    def _sign_checkpoint(self) -> str:
        return receipts.checkpoint(self.keys, self.ledger_id, {CHAIN: self._head}, stamp())

    def _write_checkpoint(self, head: Head, token: str) -> None:
        try:
            with replacing(self.directory / receipts.CHECKPOINT_FILE, mode=PRIVATE) as file:
                file.write(f"{token}\n".encode())
        except OSError as error:
            log.error("the checkpoint cannot be written: %s", error)
        else:
            self._signed = head
