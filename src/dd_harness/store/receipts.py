"""Signed statements about the ledger: a receipt for one entry, a checkpoint for every chain."""

from collections.abc import Mapping, Sequence

import jwt

from dd_harness.errors import HarnessError
from dd_harness.store.entries import FORMAT, Entry, Head
from dd_harness.store.keys import Keys
from dd_sdk.documents import Json

RECEIPT = "dd-receipt+jwt"
CHECKPOINT = "dd-checkpoint+jwt"
CHECKPOINT_FILE = "checkpoint.jws"


class BadSignature(HarnessError):
    """A receipt or checkpoint that none of the keys signed."""


def receipt(keys: Keys, ledger_id: str, entry: Entry, released: Mapping[str, str]) -> str:
    """`released` holds the hashes of what the caller was given."""
    place = {"chain": entry.chain, "seq": entry.seq, "hash": entry.hash, "run": entry.run}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, **place, **released}, RECEIPT)


def checkpoint(keys: Keys, ledger_id: str, heads: Mapping[str, Head], at: str) -> str:
    chains = {chain: head._asdict() for chain, head in heads.items()}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, "at": at, "chains": chains}, CHECKPOINT)


def claims_of(token: str, typ: str, public_keys: Sequence[Json]) -> Json:
    """The claims of a receipt or checkpoint, once its signature holds."""
    try:
        header = jwt.get_unverified_header(token.strip())
        if header.get("typ") != typ:
            raise BadSignature(f"its type is {header.get('typ')!r}, not {typ!r}")
        key = next((key for key in public_keys if key.get("kid") == header.get("kid")), None)
        if key is None:
            raise BadSignature(f"it is signed by an unknown key, {header.get('kid')!r}")
        return jwt.decode(token.strip(), jwt.PyJWK(key), algorithms=["EdDSA"])
    except jwt.PyJWTError as error:
        raise BadSignature(f"its signature does not hold ({error})") from None
