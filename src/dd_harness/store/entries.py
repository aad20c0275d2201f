"""The stored form of one ledger entry. docs/ledger.md is its specification."""

import hashlib
import os
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from dd_harness.errors import HarnessError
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


class Damaged(HarnessError):
    """A line that is not the entry it claims to be."""


class NewerFormat(HarnessError):
    """An intact entry that a later release wrote."""


class Head(NamedTuple):
    """The newest entry of a chain."""

    seq: int = 0
    hash: str = NO_PREVIOUS


@dataclass(frozen=True, slots=True)
class Draft:
    """An entry before it has a place. `facts` name no one and are kept for ever."""

    kind: str
    run: str | None
    facts: Json
    body: Json


@dataclass(frozen=True, slots=True)
class Entry:
    chain: str
    seq: int
    prev: str
    at: str
    kind: str
    run: str | None
    facts: Json
    hash: str
    body: Json | None
    """`None` once erased."""

    @property
    def head(self) -> Head:
        return Head(self.seq, self.hash)


def seal(draft: Draft, chain: str, after: Head, at: str) -> tuple[Entry, bytes]:
    """Give a draft the place after a head: the entry, and its line."""
    salt, body = os.urandom(16).hex().encode(), orjson.dumps(draft.body)
    fields: Json = {
        "chain": chain,
        "seq": after.seq + 1,
        "prev": after.hash,
        "at": at,
        "kind": draft.kind,
        "run": draft.run,
        "facts": draft.facts,
    }
    header = canonical({"v": FORMAT, **fields, "body_digest": _sha256(salt + body)})
    digest = _sha256(header)
    line = b"".join((_HASH, digest.encode(), _HEADER, header, _SALT, salt, _BODY, body, _END))
    return Entry(**fields, hash=digest, body=draft.body), line


def unseal(line: bytes) -> Entry:
    """Read a line, checking every byte of it against its hashes."""
    framed = line.startswith(_HASH) and line[_HEADER_AT - len(_HEADER) : _HEADER_AT] == _HEADER
    if not framed or not line.endswith(_END):
        raise Damaged("the line is not a whole entry")
    header, has_body, rest = line[_HEADER_AT : -len(_END)].partition(_SALT)
    if not has_body:
        header = header.rstrip(b" ")
    digest = _sha256(header)
    if digest.encode() != line[len(_HASH) : len(_HASH) + 64]:
        raise Damaged("the header does not match its hash")
    try:
        fields = orjson.loads(header)
        if (version := fields.pop("v")) != FORMAT:
            cause = f"the ledger has entries in format {version}, and this release reads {FORMAT}"
            raise NewerFormat(cause, "upgrade dd-harness")
        body_digest = fields.pop("body_digest")
        if not has_body:
            return Entry(**fields, hash=digest, body=None)
        salt, body = rest[:32], rest[32 + len(_BODY) :]
        if rest[32 : 32 + len(_BODY)] != _BODY or _sha256(salt + body) != body_digest:
            raise Damaged("the body does not match its digest")
        return Entry(**fields, hash=digest, body=orjson.loads(body))
    except (orjson.JSONDecodeError, AttributeError, KeyError, TypeError):
        raise Damaged("the line lacks the fields of an entry") from None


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
