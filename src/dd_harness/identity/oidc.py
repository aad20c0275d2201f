"""Signs callers in by their OpenID Connect ID token or JWT access token."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from joserfc import jwk, jws
from joserfc.errors import JoseError

from dd_harness.errors import Refused
from dd_harness.identity.claims import LEEWAY_S, check_issuer, principal_of, unauthenticated
from dd_harness.identity.issuer import Issuer
from dd_harness.identity.options import OidcOptions
from dd_harness.identity.principal import Principal
from dd_sdk.documents import DocumentError, Json, parse

ALGORITHMS = (
    *("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512", "EdDSA", "Ed25519"),
)
MAX_TOKEN_LENGTH = 16 * 1024
MAX_REMEMBERED = 4096


class _Registry(jws.JWSRegistry):
    max_header_length = MAX_TOKEN_LENGTH  # a header may carry a certificate chain
    max_signature_length = 2048


_REGISTRY = _Registry(algorithms=ALGORITHMS, strict_check_header=False)


class _Verified(NamedTuple):
    principal: Principal
    until: float
    keys: tuple[jwk.Key, ...]


class Oidc:
    """Contacts the issuer only when a token comes, so an issuer that is down stops nothing else."""

    def __init__(self, options: OidcOptions, clock: Callable[[], float] = time.time) -> None:
        assert options.oidc_issuer
        self._options = options
        self._clock = clock
        self._issuer = Issuer(options.oidc_issuer, clock)
        self._verified: OrderedDict[bytes, _Verified] = OrderedDict()

    async def authenticate(self, token: str | None) -> Principal:
        if not token:
            raise unauthenticated("there is no token; send Authorization: Bearer <token>")
        if len(token) > MAX_TOKEN_LENGTH:
            raise unauthenticated(f"the token is over the limit of {MAX_TOKEN_LENGTH} characters")
        raw = token.encode(errors="replace")
        digest = hashlib.sha256(raw).digest()
        known = self._verified.pop(digest, None)
        if not (known and self._clock() < known.until and known.keys is await self._issuer.keys()):
            known = await self._verify(raw)
        self._verified[digest] = known
        if len(self._verified) > MAX_REMEMBERED:
            self._verified.popitem(last=False)
        return known.principal

    def security_schemes(self) -> Json:
        scheme = {"openIdConnectUrl": self._issuer.discovery_url, "description": self._wanted()}
        return {"oidc": {"openIdConnectSecurityScheme": scheme}}

    async def check(self) -> str:
        """What the issuer offers, in a line, or `HarnessError` with the cause."""
        count = len(await self._issuer.fetch())
        return f"{self._issuer.url} publishes {count} signing key{'s' * (count != 1)}"

    async def close(self) -> None:
        await self._issuer.close()

    def _wanted(self) -> str:
        client, audience = self._options.oidc_client_id, self._options.oidc_audience
        kinds = [
            client and f"an ID token for the client {client}",
            audience and f"a JWT access token for the audience {audience}",
        ]
        return f"Send, as a bearer token, {' or '.join(filter(None, kinds))}."

    async def _verify(self, raw: bytes) -> _Verified:
        signed, claims = unverified(raw)
        check_issuer(claims, self._options)  # first, so that a stranger's token causes no fetch
        keys = await self._keys_behind(signed)
        principal = principal_of(signed.headers(), claims, self._options, self._clock())
        return _Verified(principal, claims["exp"] + LEEWAY_S, keys)

    async def _keys_behind(self, signed: jws.CompactSignature) -> tuple[jwk.Key, ...]:
        """The issuer's keys, if one of them made this signature."""
        keys, kid = await self._issuer.keys(), signed.headers().get("kid")
        if _signed_by(signed, keys):
            return keys
        try:  # even for a known kid: some issuers rotate a key and keep its id, or give none
            keys = await self._issuer.newest_keys()
        except Refused:
            if not _named(keys, kid):
                raise
        if not _named(keys, kid):
            raise unauthenticated("the token's key (kid) is not among the issuer's keys")
        if not _signed_by(signed, keys):
            raise unauthenticated("the token's signature does not verify")
        return keys


def unverified(raw: bytes) -> tuple[jws.CompactSignature, Json]:
    """A token's parts, none of which is to be trusted yet."""
    try:
        signed = jws.extract_compact(raw, registry=_REGISTRY)
        _REGISTRY.check_header(signed.headers())
        claims = parse(signed.payload)
    except DocumentError as error:
        raise unauthenticated(f"the token's claims cannot be read: {error.cause}") from None
    except (JoseError, ValueError, TypeError, AttributeError, RecursionError):
        claims = None
    if not isinstance(claims, dict):
        raise unauthenticated("the token is not a signed JWT; an opaque token cannot be checked")
    if signed.headers()["alg"] not in ALGORITHMS:
        raise unauthenticated(f"the token's algorithm is not one of {', '.join(ALGORITHMS)}")
    return signed, claims


def _named(keys: Iterable[jwk.Key], kid: str | None) -> list[jwk.Key]:
    return [key for key in keys if kid is None or key.kid in (kid, None)]


def _signed_by(signed: jws.CompactSignature, keys: Iterable[jwk.Key]) -> bool:
    for key in _named(keys, signed.headers().get("kid")):
        with suppress(JoseError, ValueError):  # a key of another type, curve or algorithm
            if jws.validate_compact(signed, key, registry=_REGISTRY):
                return True
    return False
