"""Brings a database to where a replica may write it. Everything here blocks."""

import logging
from pathlib import Path

from dd_harness.clock import stamp, uuid7
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.store import receipts
from dd_harness.store.entries import Draft, Entry, Head, seal
from dd_harness.store.keys import (
    PSEUDONYM_FILE,
    SIGNING_FILE,
    HeldKeys,
    Keys,
    new_pseudonym_key,
    new_signing_key,
    public_half,
)
from dd_harness.store.postgres import schema
from dd_harness.store.postgres.database import Connection
from dd_harness.store.postgres.reading import entry_of, ledger_in, secrets_in, whole_ledger_in
from dd_harness.store.postgres.rows import as_json, derived, heads_as_json
from dd_harness.store.reading import CHAIN

INSERT = "SELECT dd_insert(%s, %b, %s::jsonb)"
LOST_ENTRIES = "the stored checkpoint names entries that the ledger no longer holds"
ACCEPT_LOSS = "restore a backup, or accept the loss with `UPDATE dd_ledger SET checkpoint = NULL`"

log = logging.getLogger(__name__)


def start(connection: Connection, keys_dir: Path | None) -> tuple[str, Keys]:
    """The ledger's id and keys. Of replicas that start together, the first makes them."""
    schema.upgrade(connection)
    try:
        return _start(connection, keys_dir)
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise ConfigError(str(keys_dir), None, cause, "check DD_KEYS_DIR") from None


def _start(connection: Connection, keys_dir: Path | None) -> tuple[str, Keys]:
    with schema.alone(connection):
        if ledger_in(connection) is None:
            _found(connection, _new_keys(connection, keys_dir))
        ledger, keys = whole_ledger_in(connection), _keys(connection, keys_dir)
        if keys_dir and not keys.can_sign(ledger.kid):
            _replace_lost_key(connection, keys)
    with schema.alone(connection):
        connection.execute("SELECT FROM dd_ledger FOR SHARE")  # no rotation comes in between
        ledger, keys = whole_ledger_in(connection), _keys(connection, keys_dir)
        if not keys.adopt(ledger.kid):
            cause = f"the signing key is not {ledger.kid}, with which this ledger is signed"
            raise HarnessError(cause, f"give every replica the current {SIGNING_FILE}")
        if ledger.checkpoint is not None:
            _check_against(connection, ledger.checkpoint)
    return ledger.id, keys


def first_entry(ledger_id: str, keys: Keys) -> Draft:
    return Draft("chain", None, {"ledger": ledger_id, "pseudonyms": keys.pseudonym("check")}, {})


def check_pseudonyms(first: Entry, keys: Keys, where: Path | str) -> None:
    if first.facts.get("pseudonyms") != keys.pseudonym("check"):
        remedy = "set DD_KEYS_DIR to where this ledger's keys are"
        raise ConfigError(where, None, "holds another ledger's keys", remedy)


def register(connection: Connection, ledger_id: str, *, moving: bool) -> None:
    connection.execute("INSERT INTO dd_ledger (id, moving) VALUES (%s, %s)", [ledger_id, moving])
    connection.execute("INSERT INTO dd_chains VALUES (%s)", [CHAIN])


def keep_secrets(connection: Connection, secrets: dict[str, bytes]) -> None:
    connection.cursor().executemany("INSERT INTO dd_secrets VALUES (%s, %b)", secrets.items())


def _new_keys(connection: Connection, keys_dir: Path | None) -> Keys:
    if keys_dir is None:
        secrets = {PSEUDONYM_FILE: new_pseudonym_key(), SIGNING_FILE: new_signing_key()}
        keep_secrets(connection, secrets)
        return HeldKeys(secrets)
    keys = Keys(keys_dir)
    keys.create_missing(new_ledger=True)
    return keys


def _found(connection: Connection, keys: Keys) -> None:
    ledger_id, head = uuid7(), Head()
    register(connection, ledger_id, moving=False)
    for draft in (first_entry(ledger_id, keys), Draft("key", None, {"jwk": keys.public_jwk}, {})):
        entry, line = seal(draft, CHAIN, head, stamp())
        connection.execute(INSERT, [CHAIN, line, as_json(derived(entry))])
        head = entry.head
    token = receipts.checkpoint(keys, ledger_id, {CHAIN: head}, stamp())
    connection.execute("UPDATE dd_ledger SET checkpoint = %s", [token])


def _replace_lost_key(connection: Connection, keys: Keys) -> None:
    """Not while another replica writes: it has the key, and this one was merely not given it."""
    if connection.execute("SELECT FROM dd_writers").rowcount:
        return
    log.warning("the signing key is new, and no earlier key vouches for it")
    keys.stage(secret := new_signing_key())
    ((chain, *head),) = connection.execute("SELECT * FROM dd_claim('')")
    draft = Draft("key", None, {"jwk": public_half(secret)}, {})
    entry, line = seal(draft, chain, Head(*head), stamp())
    connection.execute(INSERT, [chain, line, as_json(derived(entry))])


def _keys(connection: Connection, keys_dir: Path | None) -> Keys:
    secrets = secrets_in(connection)
    if keys_dir and secrets:
        raise HarnessError("this ledger's keys are in the database", "unset DD_KEYS_DIR")
    if not (keys_dir or secrets):
        raise HarnessError("this ledger's keys are not in the database", "set DD_KEYS_DIR")
    keys = Keys(keys_dir) if keys_dir else HeldKeys(secrets)
    for first in _of_kind(connection, "chain")[:1]:
        check_pseudonyms(first, keys, keys_dir or "dd_secrets")
    return keys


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
