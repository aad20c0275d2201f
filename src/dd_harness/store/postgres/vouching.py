"""Tells the entries that replicas wrote from those that only the database has seen.

Hashes cannot do that, since whoever writes the database can compute them. So an entry that becomes
configuration carries a MAC. Those that were written without one, in files or by an earlier version,
are listed once in the keys' directory.
"""

from collections.abc import Iterable
from functools import partial
from hmac import compare_digest

from dd_harness.errors import ConfigError
from dd_harness.store.entries import Damaged, Draft, Entry, Mac
from dd_harness.store.keys import VOUCHED_FILE, Keys
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

GOVERNING = ("release", "publication", "document", "exception")
"""How the kinds of such entries begin, and the keys that they hold."""


def needs_vouching(entry: Draft | Entry) -> bool:
    return entry.run is None and (entry.kind == "key" or entry.kind.startswith(GOVERNING))


def mac_for(keys: Keys, draft: Draft) -> Mac:
    return partial(_mac, keys, draft.kind, draft.facts)


def vouch_for(keys: Keys, entries: Iterable[Entry]) -> None:
    """List those that need it. Once there is a list, even an empty one, no start adds to it."""
    listed = set(keys.vouched() if keys.has(VOUCHED_FILE) else ())
    newest = 0, ""
    for entry in filter(needs_vouching, entries):
        listed.add(entry.hash)
        if entry.kind == "publication":
            newest = max(newest, (entry.facts["number"], entry.hash))
    if newest[0]:
        keys.note_publication(*newest)
    keys.list_vouched(listed)


def is_vouched(keys: Keys, entry: Entry) -> bool:
    facts = dict(entry.facts)
    given = str(facts.pop("mac", ""))
    made = _mac(keys, entry.kind, facts, entry.run or "", entry.prev, entry.body_digest)
    return compare_digest(given.encode(), made.encode()) or entry.hash in keys.vouched()


def check(keys: Keys, entry: Entry, *, as_asked: bool) -> None:
    """`as_asked` says that it has the kind or the key by which a look-up table gave it."""
    if not keys.has(VOUCHED_FILE):
        remedy = "restore it or, after an upgrade, start a server once"
        raise ConfigError(keys.directory / VOUCHED_FILE, None, "is missing", remedy)
    place = f"entry {entry.seq} of chain {entry.chain}"
    if not as_asked:
        raise Damaged(f"a look-up wrongly leads to {place}", "run `dd-harness store reindex`")
    if not is_vouched(keys, entry):
        remedy = "find out who else writes the database, and restore a backup"
        raise Damaged(f"the keys do not vouch for {place}", remedy)


def _mac(keys: Keys, kind: str, facts: Json, run: str, prev: str, body_digest: str) -> str:
    return keys.pseudonym("vouched", kind, content_hash(facts), run, prev, body_digest)
