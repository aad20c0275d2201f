"""What the replicas keep in common about the ledger: the key that signs, and the checkpoint."""

import logging
from contextlib import suppress

from dd_harness.clock import stamp
from dd_harness.errors import ConfigError, Refused
from dd_harness.store import receipts
from dd_harness.store.entries import Head
from dd_harness.store.keys import SIGNING_FILE, Keys
from dd_harness.store.postgres.database import Database
from dd_harness.store.postgres.rows import heads_as_json
from dd_harness.store.postgres.starting import ACCEPT_LOSS, LOST_ENTRIES

_LOOK = """SELECT kid, checkpoint,
    (SELECT jsonb_object_agg(chain, jsonb_build_array(seq, hash)) FROM dd_heads) FROM dd_ledger"""
# A checkpoint replaces only the one that was read with its heads, so none goes back in time.
_STORE = """WITH stored AS (
        UPDATE dd_ledger SET checkpoint = %(new)s
        WHERE checkpoint IS NOT DISTINCT FROM %(old)s AND dd_holds(%(signed)s::jsonb) RETURNING 1)
    SELECT dd_holds(%(signed)s::jsonb), EXISTS (SELECT FROM stored)"""

log = logging.getLogger(__name__)


class Anchor:
    def __init__(self, database: Database, ledger_id: str, keys: Keys) -> None:
        self._database = database
        self._ledger_id = ledger_id
        self._keys = keys
        self.fault: str | None = None
        """Why this replica must not write, until `store` succeeds."""

    async def look(self) -> tuple[dict[str, Head], str | None]:
        """Every chain's head, and the stored checkpoint, at one moment."""
        ((kid, token, heads),) = await self._database.fetch(_LOOK)
        await self._take_up(kid)
        return {chain: Head(*head) for chain, head in sorted((heads or {}).items())}, token

    async def follow(self, kid: str | None) -> None:
        """Take up a new signing key if that can be done now. The old one stays published."""
        with suppress(Refused):
            await self._take_up(kid)

    async def store(self, *, insist: bool = True, anew: bool = False) -> None:
        """Bring the stored checkpoint up to date. A missing one is replaced only if `anew`."""
        while True:
            heads, old = await self.look()
            try:
                signed = {} if old is None else receipts.heads_named(old, receipts.CHECKPOINT)
            except receipts.BadSignature as error:
                raise self._faulty(f"the stored checkpoint is damaged: {error}") from None
            if signed.keys() - heads.keys():
                raise self._faulty(f"{LOST_ENTRIES}; {ACCEPT_LOSS}")
            if signed == heads or (old is None and not anew):
                break
            new = receipts.checkpoint(self._keys, self._ledger_id, heads, stamp())
            values = {"new": new, "old": old, "signed": heads_as_json(signed)}
            ((held, stored),) = await self._database.fetch(_STORE, values)
            if not held:
                raise self._faulty(f"{LOST_ENTRIES}; {ACCEPT_LOSS}")
            if stored or not insist:
                break
        self.fault = None

    async def _take_up(self, kid: str | None) -> None:
        if kid == self._keys.public_jwk["kid"]:
            return
        ((kid,),) = await self._database.fetch("SELECT kid FROM dd_ledger")
        with suppress(ConfigError, OSError):
            if self._keys.adopt(str(kid)):
                return
        raise self._faulty(f"this replica lacks the key {kid}; give it the current {SIGNING_FILE}")

    def _faulty(self, fault: str) -> Refused:
        if fault != self.fault:
            log.error("the ledger cannot be written: %s", fault)
        self.fault = fault
        return Refused("ledger-unavailable", "the ledger cannot be written; try again later")
