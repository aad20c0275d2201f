"""Removes secrets that an agent echoes, however it cuts its answer into pieces.

A change whose text ends in what could begin a secret waits, with those behind it, until later text
settles the doubt. No text moves from one piece to another.
"""

from base64 import b64encode
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal, TypeVar

from dd_harness.base.scrub import REMOVED, could_begin, scrub
from dd_harness.domain.answer import bytes_of, is_aside
from dd_harness.domain.events import Chunk, Status
from dd_harness.domain.failure import Failure
from dd_sdk.documents import Json

TELLING = 12
"""A piece that ends in so many of a secret's first characters loses them, whatever follows."""
CHANCE = 3
"""So few of them are most often a word's end. Such a piece waits for `PATIENCE` others at most."""
PATIENCE = 8

T = TypeVar("T", bound=Status | Chunk | Failure)
_Field = Literal["text", "raw"]
_FIELDS: tuple[_Field, ...] = ("text", "raw")


def scrubbed(said: T, secrets: Collection[str]) -> T:
    """Without any secret that stands whole in one of its strings."""
    values = vars(said)
    clean = scrub(values, secrets)
    return said if clean is values else replace(said, **clean)


@dataclass(eq=False)
class _Piece:
    """The text of neighbouring parts of a change, or the bytes of their files read as Latin-1."""

    of: _Field
    text: str
    number: int
    among: slice
    """Which of the change's parts."""
    cuts: set[tuple[int, int, str]] = field(default_factory=set)
    """Spans of the text, each with what stands in its place."""

    def parts(self, given: list[Json]) -> list[Json]:
        cuts = sorted(self.cuts, key=lambda cut: (cut[0], -cut[1], cut[2]), reverse=True)
        parts, done, limit = [], 0, 0
        for part in given[self.among]:
            limit += len(_content(part, self.of))
            kept = []
            while cuts and cuts[-1][0] < limit:
                start, end, mark = cuts.pop()
                if start >= done:
                    kept += [self.text[done:start], mark]
                done = max(done, end)
            text, done = "".join([*kept, self.text[done:limit]]), max(done, limit)
            if self.of == "raw":
                text = b64encode(text.encode("latin-1")).decode()
            parts.append({**part, self.of: text} if self.of in part else part)
        return [*given[: self.among.start], *parts, *given[self.among.stop :]]


_Tail = list[tuple[_Piece, int]]
"""Text that runs over pieces: each with the place in it from which it counts."""


class Pieces:
    """For one call. `secrets` may grow while it lasts."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = secrets
        self._waiting: list[tuple[Status | Chunk, list[_Piece]]] = []
        self._tails: dict[tuple[str, ...], _Tail] = {}
        """The end of each sequence of pieces, while it could begin a secret."""
        self._doubts = OrderedDict[tuple[str, ...], float]()
        """For the tails that hold changes back: until the piece of which number."""
        self._latest: tuple[Json | None, list[_Piece]] = None, []
        self._endings: _Tail = []
        """Of the waiting pieces, for an agent that sends all its text so far each time."""
        self._count = 0

    def take(self, change: Status | Chunk) -> list[Status | Chunk]:
        """The changes that need wait no longer, in their order and without secrets."""
        if not self._secrets:
            return [change]
        if isinstance(change, Chunk):
            own = "artifact", change.artifact["artifactId"]
            pieces = self._take(change.artifact, (), ("artifacts",), own)
        elif change.message:
            if change.anew or change.message != self._latest[0]:  # a poll shows it again
                self._latest = change.message, self._take(change.message, (), ("messages",))
            pieces = self._latest[1]
        else:
            pieces = []
        self._waiting.append((change, pieces))
        while self._doubts:
            sequence, until = next(iter(self._doubts.items()))
            if until > self._count:
                return []
            del self._doubts[sequence]
        return self.rest()

    def rest(self, *, broken: bool = False) -> list[Status | Chunk]:
        """All that waits. `broken`: the reply ended early, perhaps in the middle of a secret."""
        if not self._secrets:
            return []
        for tail in self._tails.values() if broken else ():
            _cut(tail, 0, len(_text(tail)))
        waiting, self._waiting, self._endings = self._waiting, [], []
        self._doubts.clear()
        return [_cleaned(change, pieces, self._secrets) for change, pieces in waiting]

    def _take(self, holder: Json, *sequences: tuple[str, ...]) -> list[_Piece]:
        """Texts and files run on separately, so that neither interrupts a secret in the other.

        So do thoughts and the answer, beside running on together.
        """
        pieces, end = [], 0
        for aside, group in groupby(holder["parts"], is_aside):
            parts, start = list(group), end
            end += len(parts)
            own = "asides" if aside else "answer", *sequences[-1]
            for of in _FIELDS:
                if text := "".join(_content(part, of) for part in parts):
                    self._count += 1
                    pieces.append(piece := _Piece(of, text, self._count, slice(start, end)))
                    self._read(piece, *((of, *one) for one in (*sequences, own[:1], own)))
        return pieces

    def _read(self, piece: _Piece, *sequences: tuple[str, ...]) -> None:
        if not self._tails and all(_is_clear_of(secret, piece.text) for secret in self._secrets):
            return
        for sequence in sequences:
            tail = [*self._tails.pop(sequence, ()), (piece, 0)]
            text = _text(tail)
            spans = [span for secret in self._secrets for span in _spans(secret, text)]
            for start, end in spans:
                _cut(tail, start, end)
            start = min(could_begin(secret, text) for secret in self._secrets)
            if start >= max((end for _, end in spans), default=0) and start < len(text):
                self._doubts[sequence] = (
                    piece.number + PATIENCE if len(text) - start <= CHANCE else float("inf")
                )
            else:
                self._doubts.pop(sequence, None)
            if start < len(text):
                self._tails[sequence] = _from(tail, start)
        if piece.cuts:
            for earlier, start in self._endings:
                if piece.text.startswith(earlier.text):
                    earlier.cuts.add((start, len(earlier.text), REMOVED))
            self._endings = [ending for ending in self._endings if ending[0].of != piece.of]
        elif ending := self._tails.get((piece.of,)):
            self._endings.append(ending[-1])


def _is_clear_of(secret: str, text: str) -> bool:
    return secret[:TELLING] not in text and could_begin(secret, text) == len(text)


def _spans(secret: str, text: str) -> list[tuple[int, int]]:
    """Where the secret stands, and where the text ends in a telling beginning of it."""
    spans, start = [], text.find(secret[:TELLING])
    while start >= 0:
        end = min(start + len(secret), len(text))
        if secret.startswith(text[start:end]):
            spans.append((start, end))
        start = text.find(secret[:TELLING], start + 1)
    return spans


def _text(tail: _Tail) -> str:
    return "".join(piece.text[start:] for piece, start in tail)


def _from(tail: _Tail, place: int) -> _Tail:
    rest = []
    for piece, start in tail:
        if start + place < len(piece.text):
            rest.append((piece, start + place))
        place = max(place - (len(piece.text) - start), 0)
    return rest


def _cut(tail: _Tail, start: int, end: int) -> None:
    """The marker stands in the piece where the secret began."""
    left, mark = end - start, REMOVED
    for piece, begin in _from(tail, start):
        if left <= 0:
            break
        stop = min(begin + left, len(piece.text))
        piece.cuts.add((begin, stop, mark))
        left, mark = left - (stop - begin), ""


def _cleaned(
    change: Status | Chunk, pieces: list[_Piece], secrets: Collection[str]
) -> Status | Chunk:
    for piece in pieces:
        if piece.cuts and isinstance(change, Chunk):
            parts = piece.parts(change.artifact["parts"])
            change = replace(change, artifact=change.artifact | {"parts": parts})
        elif piece.cuts and isinstance(change, Status) and change.message:
            parts = piece.parts(change.message["parts"])
            change = replace(change, message=change.message | {"parts": parts})
    return scrubbed(change, secrets)


def _content(part: Json, of: _Field) -> str:
    if of not in part:
        return ""
    return bytes_of(part).decode("latin-1") if of == "raw" else str(part["text"])
