"""Signed statements about the ledger: receipts, checkpoints, and one key's word for the next."""

from collections.abc import Mapping, Sequence

import jwt

from dd_harness.base.errors import HarnessError
from dd_harness.ledger.entries import FORMAT, Entry, Head
from dd_harness.ledger.keys import Keys
from dd_sdk.documents import Json

RECEIPT = "dd-receipt+jwt"
CHECKPOINT = "dd-checkpoint+jwt"
SUCCESSION = "dd-key+jwt"
CHECKPOINT_FILE = "checkpoint.jws"


class BadSignature(HarnessError):
    """A receipt or checkpoint that none of the keys signed."""


def receipt(keys: Keys, ledger_id: str, entry: Entry, released: Mapping[str, str]) -> str:
    """`released` holds the hashes of what the caller was given."""
    place = {"chain": entry.chain, "seq": entry.seq, "hash": entry.hash, "run": entry.run}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, **place, **released}, RECEIPT)


def is_ours(keys: Keys, entry: Entry) -> bool:
    """A receipt is signed whenever it is read, so it must not vouch for whatever the disk holds."""
    return bool(entry.facts.get("mac") == keys.mac(entry.run or "", entry.prev, entry.body_digest))


def checkpoint(keys: Keys, ledger_id: str, heads: Mapping[str, Head], at: str) -> str:
    chains = {chain: head._asdict() for chain, head in heads.items()}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, "at": at, "chains": chains}, CHECKPOINT)


def succession(keys: Keys, ledger_id: str, successor: Json) -> str:
    return keys.sign({"v": FORMAT, "ledger": ledger_id, "jwk": successor}, SUCCESSION)


def heads_named(token: str, typ: str) -> dict[str, Head]:
    """The entries that a receipt or checkpoint names. Its signature is not looked at."""
    try:
        _check_type(token, typ)
        claims = jwt.decode(token.strip(), options={"verify_signature": False})
        chains = {claims["chain"]: claims} if typ == RECEIPT else claims["chains"]
        return {str(name): Head(int(at["seq"]), str(at["hash"])) for name, at in chains.items()}
    except (jwt.PyJWTError, AttributeError, KeyError, TypeError, ValueError):
        raise BadSignature("it is not a whole signed token") from None


def claims_of(token: str, typ: str, public_keys: Sequence[Json]) -> Json:
    """The claims of a receipt or checkpoint, once its signature holds."""
    try:
        kid = _check_type(token, typ).get("kid")
        key = next((key for key in public_keys if key.get("kid") == kid), None)
        if key is None:
            raise BadSignature(f"it is signed by an unknown key, {kid!r}")
        return jwt.decode(token.strip(), jwt.PyJWK(key), algorithms=["EdDSA"])
    except (jwt.PyJWTError, TypeError, ValueError) as error:
        raise BadSignature(f"its signature does not hold ({error})") from None


def _check_type(token: str, typ: str) -> Json:
    header = jwt.get_unverified_header(token.strip())
    if header.get("typ") != typ:
        raise BadSignature(f"its type is {header.get('typ')!r}, not {typ!r}")
    return header
