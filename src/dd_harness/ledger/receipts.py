"""Signed statements about the ledger: receipts, checkpoints, exports and changes of key."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson
from joserfc import jws
from joserfc.errors import JoseError
from joserfc.jwk import OKPKey

from dd_harness.base.errors import HarnessError
from dd_harness.domain.request import Request
from dd_harness.ledger.entries import FORMAT, Entry, Head
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.kinds import Facts
from dd_sdk.documents import Json

RECEIPT = "dd-receipt+jwt"
CHECKPOINT = "dd-checkpoint+jwt"
EXPORT = "dd-export+jwt"
SUCCESSION = "dd-key+jwt"
CHECKPOINT_FILE = "checkpoint.jws"

_MALFORMED = (JoseError, AttributeError, KeyError, TypeError, ValueError)


class _Registry(jws.JWSRegistry):
    max_payload_length = 2**24  # a checkpoint names every chain

    def get_alg(self, name: str) -> Any:
        """The ledger's tokens say `EdDSA`, an older name for which joserfc prints a warning."""
        return super().get_alg("Ed25519" if name == "EdDSA" else name)


_REGISTRY = _Registry(algorithms=["Ed25519"])


class BadSignature(HarnessError):
    """A receipt or checkpoint that none of the keys signed."""


def receipt(keys: Keys, ledger_id: str, entry: Entry, released: Mapping[str, str]) -> str:
    """`released` holds the hashes of what the caller asked and was given."""
    place = {"chain": entry.chain, "seq": entry.seq, "hash": entry.hash, "run": entry.run}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, **place, **released}, RECEIPT)


def asked_in(request: Request) -> Json | list[Json]:
    """What a `request_hash` is of: the parts of a message to a plain agent, or else the input."""
    parts: list[Json] | None = request.message.get("parts")
    return parts or request.input


def export(keys: Keys, ledger_id: str, entry: Entry[object, object], about: Json) -> str:
    """`entry` records the export."""
    place = {"chain": entry.chain, "seq": entry.seq, "hash": entry.hash}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, **place, **about}, EXPORT)


def is_ours(keys: Keys, entry: Entry[Facts]) -> bool:
    """A receipt is signed whenever it is read, so it must not vouch for whatever the disk holds."""
    return entry.facts.get("mac") == keys.mac(entry.run or "", entry.prev, entry.body_digest)


def checkpoint(keys: Keys, ledger_id: str, heads: Mapping[str, Head], at: str) -> str:
    chains = {chain: head._asdict() for chain, head in heads.items()}
    return keys.sign({"v": FORMAT, "ledger": ledger_id, "at": at, "chains": chains}, CHECKPOINT)


def succession(keys: Keys, ledger_id: str, successor: Json) -> str:
    return keys.sign({"v": FORMAT, "ledger": ledger_id, "jwk": successor}, SUCCESSION)


def heads_named(token: str, typ: str) -> dict[str, Head]:
    """The entries that a receipt or checkpoint names. Its signature is not looked at."""
    try:
        claims = orjson.loads(_parts(token, typ).payload)
        chains = {claims["chain"]: claims} if typ == RECEIPT else claims["chains"]
        return {str(name): Head(int(at["seq"]), str(at["hash"])) for name, at in chains.items()}
    except _MALFORMED:
        raise BadSignature("it is not a whole signed token") from None


def claims_of(token: str, typ: str, public_keys: Sequence[Json]) -> Json:
    """The claims of a receipt or checkpoint, once its signature holds."""
    try:
        signed = _parts(token, typ)
        kid = signed.headers().get("kid")
        key = next((key for key in public_keys if key.get("kid") == kid), None)
        if key is None:
            raise BadSignature(f"it is signed by an unknown key, {kid!r}")
        public = OKPKey.import_key({name: key[name] for name in ("kty", "crv", "x")})
        if not jws.validate_compact(signed, public, registry=_REGISTRY):
            raise BadSignature("its signature does not hold")
        claims: Json = orjson.loads(signed.payload)
        return claims
    except _MALFORMED as error:
        raise BadSignature(f"its signature does not hold ({error})") from None


def _parts(token: str, typ: str) -> jws.CompactSignature:
    signed = jws.extract_compact(token.strip().encode(), registry=_REGISTRY)
    if (found := signed.headers().get("typ")) != typ:
        raise BadSignature(f"its type is {found!r}, not {typ!r}")
    return signed
