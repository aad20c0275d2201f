"""The stored form of one ledger entry. docs/ledger.md is its specification."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple

import orjson
from typing_extensions import TypeVar

from dd_harness.base.clock import random_hex
from dd_harness.base.errors import HarnessError
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

FORMAT = 1
NO_PREVIOUS = "0" * 64

_HASH, _HEADER, _SALT, _BODY, _END = (
    b'{"hash":"',
    b'","header":',
    b',"salt":"',
    b'","body":',
    b"}\n",
)
_HEADER_AT = len(_HASH) + 64 + len(_HEADER)
_SALT_END = len(_SALT) + 32
_HEADER_END = re.compile(rb',"seq":\d{1,16},"v":(\d{1,4})}')
"""Finds the header's end without the bytes after it, which an erasure may have half blanked."""
_FIELDS = ("chain", "seq", "prev", "at", "kind", "run", "facts")


class Damaged(HarnessError):
    """A line that is not the entry it claims to be."""


class BodyDamaged(Damaged):
    """A line whose header holds, and whose body is neither whole nor wholly blank."""

    def __init__(self, entry: "AnyEntry") -> None:
        super().__init__("the body does not match its digest")
        self.entry = entry


class NewerFormat(HarnessError):
    """An intact entry that a later release wrote."""


class Head(NamedTuple):
    """The newest entry of a chain."""

    seq: int = 0
    hash: str = NO_PREVIOUS


@dataclass(slots=True)
class Draft:
    """An entry before it has a place. `facts` name no one and are kept for ever."""

    kind: str
    run: str | None
    facts: Json
    body: Json


F_co = TypeVar("F_co", covariant=True, default=object)
B_co = TypeVar("B_co", covariant=True, default=object)


@dataclass
class Entry(Generic[F_co, B_co]):
    """An entry in its place. Its `EntryKind` gives it the types of its facts and its body."""

    chain: str
    seq: int
    prev: str
    at: str
    kind: str
    run: str | None
    facts: F_co
    hash: str
    body: B_co | None
    """`None` once erased."""
    body_digest: str

    @property
    def head(self) -> Head:
        return Head(self.seq, self.hash)


AnyEntry = Entry[Json, Json]
"""An entry as a store handles it: of any kind, known to this release or not."""


Mac = Callable[[str, str, str], str]
"""A keyed digest of an entry's run, `prev` and `body_digest`."""


def seal(
    draft: Draft, chain: str, after: Head, at: str, mac: Mac | None = None
) -> tuple[AnyEntry, bytes]:
    """Give a draft the place after a head: the entry, and its line."""
    salt, body = random_hex().encode(), orjson.dumps(draft.body)
    body_digest, facts = _sha256(salt + body), draft.facts
    if mac:
        facts = {**facts, "mac": mac(draft.run or "", after.hash, body_digest)}
    seq, prev = after.seq + 1, after.hash
    fields: Json = {
        "v": FORMAT,
        "chain": chain,
        "seq": seq,
        "prev": prev,
        "at": at,
        "kind": draft.kind,
        "run": draft.run,
        "facts": facts,
        "body_digest": body_digest,
    }
    header = canonical(fields)
    if len(_HEADER_END.findall(header)) != 1:
        raise ValueError("facts may not hold an object that ends as a header does")
    digest = _sha256(header)
    line = b"".join((_HASH, digest.encode(), _HEADER, header, _SALT, salt, _BODY, body, _END))
    said = draft.kind, draft.run, facts
    return Entry(chain, seq, prev, at, *said, digest, draft.body, body_digest), line


def unseal(line: bytes) -> AnyEntry:
    """Read a line, checking every byte of it against its hashes."""
    fields, body_digest, tail = _split(line)
    if not tail.strip(b" "):
        return Entry(**fields, body=None)
    salt, body = tail[len(_SALT) : _SALT_END], tail[_SALT_END + len(_BODY) :]
    framed = tail.startswith(_SALT) and tail.startswith(_BODY, _SALT_END)
    if framed and _sha256(salt + body) == body_digest:
        with suppress(orjson.JSONDecodeError):
            if isinstance(value := orjson.loads(body), dict):
                return Entry(**fields, body=value)
    raise BodyDamaged(Entry(**fields, body=None))


def blanked(line: bytes) -> bytes:
    """The line with spaces for its salt and body, or for what a crash left of them."""
    size = len(_split(line)[2])
    return line[: -len(_END) - size] + b" " * size + _END


def _split(line: bytes) -> tuple[Json, str, bytes]:
    """An entry's checked fields, the digest of its body, and the bytes after its header."""
    framed = line.startswith(_HASH) and line.startswith(_HEADER, _HEADER_AT - len(_HEADER))
    end = _HEADER_END.search(line, _HEADER_AT)
    if not (framed and end and line.endswith(_END)):
        raise Damaged("the line is not a whole entry")
    header = line[_HEADER_AT : end.end()]
    digest = _sha256(header)
    if digest.encode() != line[len(_HASH) : len(_HASH) + 64]:
        raise Damaged("the header does not match its hash")
    if (version := int(end[1])) != FORMAT:
        cause = f"the ledger has entries in format {version}, and this release reads {FORMAT}"
        raise NewerFormat(cause, "upgrade dd-harness")
    try:
        given = orjson.loads(header)
        fields = {name: given[name] for name in _FIELDS}
        if not isinstance(fields["facts"], dict):
            raise TypeError
        return (
            fields | {"hash": digest, "body_digest": given["body_digest"]},
            given["body_digest"],
            line[end.end() : -len(_END)],
        )
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise Damaged("the header lacks the fields of an entry") from None


def check_link(entry: Entry, chain: str, after: Head) -> None:
    """Raise `Damaged` unless the entry is the one that follows the head."""
    if entry.chain != chain:
        raise Damaged(f"the entry belongs to chain {entry.chain!r}")
    if entry.seq != after.seq + 1:
        raise Damaged(f"entry {entry.seq} stands where entry {after.seq + 1} should")
    if entry.prev != after.hash:
        raise Damaged("the entry does not name the hash of the one before it")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
