"""Brings a database to where a replica may write it. Everything here blocks."""

import logging

from dd_harness.clock import stamp, uuid7
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.store import receipts
from dd_harness.store.entries import Draft, Entry, Head, seal
from dd_harness.store.keys import (
    PSEUDONYM_FILE,
    PUBLISHED,
    SIGNING_FILE,
    VOUCHED_FILE,
    Keys,
    new_signing_key,
    public_half,
)
from dd_harness.store.postgres import schema, vouching
from dd_harness.store.postgres.database import Connection, streamed
from dd_harness.store.postgres.reading import entry_of, ledger_in, whole_ledger_in
from dd_harness.store.postgres.rows import as_json, derived, heads_as_json
from dd_harness.store.reading import CHAIN

INSERT = "SELECT dd_insert(%s, %b, %s::jsonb)"
LOST_ENTRIES = "the stored checkpoint names entries that the ledger no longer holds"
ACCEPT_LOSS = "restore a backup, or accept the loss with `UPDATE dd_ledger SET checkpoint = NULL`"

log = logging.getLogger(__name__)


def start(connection: Connection, keys: Keys) -> str:
    """The ledger's id. Of replicas that start together, the first makes it, and its keys."""
    schema.upgrade(connection)
    try:
        return _start(connection, keys)
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise ConfigError(keys.directory, None, cause, "check DD_KEYS_DIR") from None


def _start(connection: Connection, keys: Keys) -> str:
    with schema.alone(connection):
        if ledger_in(connection) is None:
            _found(connection, keys)
        ledger = whole_ledger_in(connection)
        _settle_keys(connection, keys)
        if not keys.can_sign(ledger.kid):
            _replace_lost_key(connection, keys)
    with schema.alone(connection):
        connection.execute("SELECT FROM dd_ledger FOR SHARE")  # no rotation comes in between
        ledger = whole_ledger_in(connection)
        if not keys.adopt(ledger.kid):
            cause = f"the signing key is not {ledger.kid}, with which this ledger is signed"
            raise HarnessError(cause, f"give every replica the current {SIGNING_FILE}")
        if ledger.checkpoint is not None:
            _check_against(connection, ledger.checkpoint)
        for last in _of_kind(connection, "publication")[-1:]:  # a restore leaves none noted
            if last.kind == "publication" and vouching.is_vouched(keys, last):
                keys.note_publication(last.facts["number"], last.hash)
    return ledger.id


def first_entry(ledger_id: str, keys: Keys) -> Draft:
    return Draft("chain", None, {"ledger": ledger_id, "pseudonyms": keys.pseudonym("check")}, {})


def check_pseudonyms(first: Entry, keys: Keys) -> None:
    if first.facts.get("pseudonyms") != keys.pseudonym("check"):
        remedy = "set DD_KEYS_DIR to where this ledger's keys are"
        raise ConfigError(keys.directory, None, "holds another ledger's keys", remedy)


def register(connection: Connection, ledger_id: str, *, moving: bool) -> None:
    connection.execute("INSERT INTO dd_ledger (id, moving) VALUES (%s, %s)", [ledger_id, moving])
    connection.execute("INSERT INTO dd_chains VALUES (%s)", [CHAIN])


def _found(connection: Connection, keys: Keys) -> None:
    if keys.newest_publication()[0]:
        cause = "belongs to a ledger that has published a release, and the database has no ledger"
        remedy = f"check DD_DATABASE_URL or, to begin anew, delete {PUBLISHED}.* there"
        raise ConfigError(keys.directory, None, cause, remedy)
    keys.create_missing(new_ledger=True)
    vouching.vouch_for(keys, ())
    ledger_id, head = uuid7(), Head()
    register(connection, ledger_id, moving=False)
    for draft in (first_entry(ledger_id, keys), Draft("key", None, {"jwk": keys.public_jwk}, {})):
        head = _insert(connection, keys, draft, CHAIN, head)
    token = receipts.checkpoint(keys, ledger_id, {CHAIN: head}, stamp())
    connection.execute("UPDATE dd_ledger SET checkpoint = %s", [token])


def _replace_lost_key(connection: Connection, keys: Keys) -> None:
    """Not while another replica writes: it has the key, and this one was merely not given it."""
    if _others_write(connection):
        return
    log.warning("the signing key is new, and no earlier key vouches for it")
    keys.stage(secret := new_signing_key())
    ((chain, *head),) = connection.execute("SELECT * FROM dd_claim('')")
    draft = Draft("key", None, {"jwk": public_half(secret)}, {})
    _insert(connection, keys, draft, chain, Head(*head))


def _insert(connection: Connection, keys: Keys, draft: Draft, chain: str, after: Head) -> Head:
    mac = vouching.mac_for(keys, draft) if vouching.needs_vouching(draft) else None
    entry, line = seal(draft, chain, after, stamp(), mac)
    connection.execute(INSERT, [chain, line, as_json(derived(entry))])
    return entry.head


def _others_write(connection: Connection) -> bool:
    return connection.execute("SELECT FROM dd_writers").rowcount > 0


def _settle_keys(connection: Connection, keys: Keys) -> None:
    """Have the keys in their directory alone, and know that they are this ledger's.

    An earlier version may have left them in `dd_secrets`. They leave it only once they are on disk,
    so a start that is cut off loses nothing. What the database holds is trusted just once, and it
    is the directory that says whether that has been.
    """
    held = "SELECT name, secret FROM dd_secrets WHERE name = ANY (%s)"
    names = [PSEUDONYM_FILE, SIGNING_FILE]
    secrets: dict[str, bytes] = dict(connection.execute(held, [names]).fetchall())
    first_time = not keys.has(VOUCHED_FILE)
    if first_time and (secrets or keys.has(PSEUDONYM_FILE)) and _others_write(connection):
        cause = f"has no file {VOUCHED_FILE!r}, and other replicas are writing the ledger"
        remedy = (
            "share their DD_KEYS_DIR or, if they are of an earlier version, stop them all first"
        )
        raise ConfigError(keys.directory, None, cause, remedy)
    if secrets:
        keys.take({n: s for n, s in secrets.items() if first_time or keys.has(n)}, "the database")
    keys.pseudonym("readable")
    for first in _of_kind(connection, "chain")[:1]:
        check_pseudonyms(first, keys)
    if first_time:
        kinds = ["key", *(f"{start}%" for start in vouching.GOVERNING)]
        select = "SELECT line FROM dd_entries WHERE run IS NULL AND kind LIKE ANY (%s)"
        vouching.vouch_for(
            keys, (entry_of(one) for (one,) in streamed(connection, select, [kinds]))
        )
        log.warning("the keys now vouch for the releases and documents that the database holds")
    if secrets:
        keys.sign({}, "readable")
        connection.execute("TRUNCATE dd_secrets")  # DELETE would leave them in the table's file
        moved = "the keys have moved from the database to %s: back that up, then rotate the key"
        log.warning(moved, keys.directory)


def _check_against(connection: Connection, token: str) -> None:
    """Refuse a ledger that has lost entries: writing on would hide the loss."""
    try:
        heads = heads_as_json(receipts.heads_named(token, receipts.CHECKPOINT))
        if connection.execute("SELECT dd_holds(%s::jsonb)", [heads]).fetchone() != (True,):
            raise HarnessError(LOST_ENTRIES, ACCEPT_LOSS)
        published = [entry.facts["jwk"] for entry in _of_kind(connection, "key")]
        receipts.claims_of(token, receipts.CHECKPOINT, published)
    except receipts.BadSignature as error:
        cause = f"the stored checkpoint does not fit the ledger: {error}"
        raise HarnessError(cause, ACCEPT_LOSS) from None


def _of_kind(connection: Connection, kind: str) -> list[Entry]:
    select = "SELECT line FROM dd_entries WHERE run IS NULL AND kind = %s ORDER BY position"
    return [entry_of(line) for (line,) in connection.execute(select, [kind])]
