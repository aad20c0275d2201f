"""Signs callers in by their OpenID Connect ID token or JWT access token, with the issuer's keys."""

import asyncio
import hashlib
import logging
import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from joserfc import jwk, jws
from joserfc.errors import ExpiredTokenError, InvalidClaimError, JoseError, MissingClaimError
from joserfc.jwt import JWTClaimsRegistry

from dd_harness.base import http
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.jobs import Background
from dd_harness.base.urls import secure_url
from dd_harness.domain.principal import Principal
from dd_harness.settings import OidcOptions
from dd_sdk.documents import DocumentError, Json, parse

LEEWAY_S = 60
MAX_NAME_LENGTH = 256
"""For a subject, a tenant and a name."""
FETCH_TIMEOUT_S = 5.0
"""For discovery and keys together."""
MAX_DOCUMENT_BYTES = 2**20
MAX_KEYS = 100
MIN_RSA_BITS = 2048
COOL_DOWN_S = 5.0
"""Between fetches, so that made-up key ids cannot turn the harness on its issuer."""
FRESH_S = 300.0
"""Older keys still serve while new ones are fetched behind the call."""
STALE_S = 3600.0
"""Older keys are not trusted, even if the issuer is down: it may have withdrawn them."""
ALGORITHMS = (
    *("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512", "EdDSA", "Ed25519"),
)
MAX_TOKEN_LENGTH = 16 * 1024
MAX_REMEMBERED = 4096

_CLOCK_FAULTS = {"iat": "was issued in the future", "nbf": "is not valid yet"}
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_CLIENT_CLAIMS = ("client_id", "azp", "appid", "cid", "clientId")

log = logging.getLogger(__name__)


def unauthenticated(reason: str) -> Refused:
    return Refused("unauthenticated", reason)


def check_issuer(claims: Json, options: OidcOptions) -> None:
    if (found := claims.get("iss")) != options.oidc_issuer:
        raise unauthenticated(f"the token's issuer is {found!r:.300}, not {options.oidc_issuer!r}")


def principal_of(header: Json, claims: Json, options: OidcOptions, now: float) -> Principal:
    """The holder of a token whose issuer and signature are checked, or `Refused`."""
    _check_form_and_times(claims, now)
    _check_purpose(header, claims, options)
    subject = _required(claims, options.oidc_subject_claim, "subject")
    tenant_claim, roles_claim = options.oidc_tenant_claim, options.oidc_roles_claim
    service = _is_service(claims)
    return Principal(
        id=f"{(options.oidc_issuer or '').rstrip('/')}/{quote(subject, safe='')}",
        name=((_client(claims) if service else _name(claims)) or subject)[:MAX_NAME_LENGTH],
        kind="service" if service else "person",
        assurance="authenticated",
        tenant=_required(claims, tenant_claim, "tenant") if tenant_claim else "",
        roles=_roles(_at(claims, roles_claim)) if roles_claim else frozenset(),
        scopes=_words(claims.get("scope")) | _words(claims.get("scp")),
    )


def _check_form_and_times(claims: Json, now: float) -> None:
    rules = JWTClaimsRegistry(int(now), LEEWAY_S, aud={"essential": True}, exp={"essential": True})
    try:
        rules.validate(claims)
    except MissingClaimError as error:
        raise unauthenticated(f"the token has no {error.claim} claim") from None
    except ExpiredTokenError:
        raise unauthenticated("the token has expired; sign in again") from None
    except InvalidClaimError as error:
        if error.claim in _CLOCK_FAULTS and type(claims[error.claim]) in (int, float):
            fault = f"{_CLOCK_FAULTS[error.claim]}, by more than {LEEWAY_S} s"
            raise unauthenticated(f"the token {fault}; check the clocks") from None
        raise unauthenticated(f"the token's {error.claim} claim is malformed") from None


def _check_purpose(header: Json, claims: Json, options: OidcOptions) -> None:
    """An issuer signs many kinds of token, for many parties, with the one key."""
    kind = header.get("typ", "jwt").lower().removeprefix("application/")
    if kind not in ("jwt", "jose", "at+jwt") or "events" in claims:
        raise unauthenticated("the token is neither an ID token nor an access token")
    if "cnf" in claims:
        raise unauthenticated("the token is bound to a key (cnf); send a bearer token")
    audiences = [claims["aud"]] if isinstance(claims["aud"], str) else claims["aud"]
    client, audience = options.oidc_client_id, options.oidc_audience
    # Keycloak and Cognito say in a claim what RFC 9068 says in the header.
    said = claims.get("typ") or claims.get("token_use")
    if audience in audiences and said not in ("ID", "id"):
        return
    if client not in audiences:
        if audience in audiences:
            raise unauthenticated("the token is an ID token; send an access token")
        wanted = " or ".join(repr(name) for name in (client, audience) if name)
        raise unauthenticated(f"the token's audience is {claims['aud']!r:.300}, not {wanted}")
    if kind == "at+jwt" or said in ("Bearer", "access"):
        remedy = "send the ID token, or set DD_OIDC_AUDIENCE"
        raise unauthenticated(f"the token is an access token for {client!r}; {remedy}")
    if "azp" not in claims and len(set(audiences)) > 1:
        raise unauthenticated("the token has several audiences and no azp claim")
    if (party := claims.get("azp", client)) != client:
        raise unauthenticated(f"the token was issued to {party!r:.300} (azp), not to {client!r}")
    if "iat" not in claims:
        raise unauthenticated("the token has no iat claim")


def _is_service(claims: Json) -> bool:
    """Whether a program signed in as itself. Each provider has its own way to say so."""
    subject, username = claims.get("sub"), _text(claims.get("preferred_username"))
    return (
        (subject is not None and any(subject == claims.get(c) for c in _CLIENT_CLAIMS))  # RFC 9068
        or claims.get("gty") in ("client-credentials", "client_credentials")  # Auth0
        or subject == f"{_client(claims)}@clients"  # Auth0, in its RFC 9068 profile
        or claims.get("idtyp") == "app"  # Entra
        or ("tid" in claims and "oid" in claims and claims["oid"] == subject)  # Entra, by default
        or username.startswith("service-account-")  # Keycloak
        or ("clientHost" in claims and "clientAddress" in claims)  # Keycloak, with no profile
    )


def _client(claims: Json) -> str:
    return next(filter(None, (_text(claims.get(name)) for name in _CLIENT_CLAIMS)), "")


def _name(claims: Json) -> str:
    full = " ".join(_text(claims.get(part)) for part in ("given_name", "family_name"))
    options = (claims.get("name"), full, claims.get("preferred_username"), claims.get("email"))
    return next(filter(None, map(_text, options)), "")


def _text(value: Any) -> str:
    return _BLANKS.sub(" ", value).strip() if isinstance(value, str) else ""


def _required(claims: Json, path: str, purpose: str) -> str:
    value = _at(claims, path)
    if isinstance(value, list) and len(value) == 1:  # as directory attributes come
        value = value[0]
    if value in (None, "", []):
        raise unauthenticated(f"the token has no {path} claim, which names the {purpose}")
    if type(value) not in (str, int) or len(str(value)) > MAX_NAME_LENGTH:
        wanted = f"one text of at most {MAX_NAME_LENGTH} characters"
        raise unauthenticated(f"the token's {path} claim names the {purpose}, so must be {wanted}")
    return str(value)


def _at(value: Any, path: str) -> Any:
    """The value at a dotted path. Names may hold dots themselves, so the longest is tried first."""
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    for cut in reversed([n for n, character in enumerate(path) if character == "."]):
        if (found := _at(value.get(path[:cut]), path[cut + 1 :])) is not None:
            return found
    return None


def _roles(value: Any) -> frozenset[str]:
    """One text is one role, or a group called "not admin" would give the role `admin`."""
    listed = value if isinstance(value, list | dict) else [value]
    return frozenset(role for role in listed if role and isinstance(role, str))


def _words(value: Any) -> frozenset[str]:
    return _roles(value.split() if isinstance(value, str) else value)


class Issuer:
    def __init__(self, url: str, clock: Callable[[], float]) -> None:
        self.url = url
        self.discovery_url = f"{url.rstrip('/')}/.well-known/openid-configuration"
        self._clock = clock
        self._client = http.Client(proxied=True)
        self._background = Background()
        self._fetching: asyncio.Task[None] | None = None
        self._keys: tuple[jwk.Key, ...] = ()
        self._fetched = self._tried = -math.inf
        self._fault: str | None = None

    async def keys(self) -> tuple[jwk.Key, ...]:
        """The keys to trust now. It is the same tuple for as long as the issuer keeps them."""
        if self._age() > FRESH_S:
            self._refresh()
            if self._age() > STALE_S:
                return await self.newest_keys()
        return self._keys

    async def newest_keys(self) -> tuple[jwk.Key, ...]:
        """The keys, fetched again unless that was just done."""
        self._refresh()
        await self._background.wait(None)  # a caller who hangs up does not end the fetch
        if self._fault or self._age() > STALE_S:
            raise Refused("issuer-unavailable", self._fault or "the issuer's keys were not read")
        return self._keys

    async def fetch(self) -> tuple[jwk.Key, ...]:
        """What the issuer publishes now, or `HarnessError` with the cause."""
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                jwks_uri = self._jwks_uri(await self._get(self.discovery_url))
                listed = (await self._get(jwks_uri)).get("keys")
        except TimeoutError:
            cause = f"the issuer {self.url} did not answer within {FETCH_TIMEOUT_S:g} s"
            raise HarnessError(cause) from None
        if not isinstance(listed, list) or len(listed) > MAX_KEYS:
            raise HarnessError(f"{jwks_uri} is not a key set of at most {MAX_KEYS} keys")
        if keys := tuple(key for entry in listed if (key := _signing_key(entry)) is not None):
            return keys
        remedy = f"publish an EC or Ed25519 key, or an RSA key of {MIN_RSA_BITS} bits or more"
        raise HarnessError(f"{jwks_uri} holds no usable signing key", remedy)

    async def close(self) -> None:
        await self._background.close()
        await self._client.aclose()

    def _age(self) -> float:
        return _since(self._fetched, self._clock())

    def _refresh(self) -> None:
        idle = self._fetching is None or self._fetching.done()
        if idle and _since(self._tried, self._clock()) >= COOL_DOWN_S:
            self._fetching = self._background.spawn(self._replace_keys())

    async def _replace_keys(self) -> None:
        try:
            keys = await self.fetch()
        except HarnessError as error:
            if str(error) != self._fault:
                log.warning("the issuer's keys cannot be read: %s", error)
            self._fault = str(error)
        else:
            if [key.as_dict() for key in keys] != [key.as_dict() for key in self._keys]:
                self._keys = keys
            self._fetched, self._fault = self._clock(), None
        finally:
            self._tried = self._clock()

    def _jwks_uri(self, discovery: Json) -> str:
        if (named := discovery.get("issuer")) != self.url:
            cause = f"DD_OIDC_ISSUER is {self.url!r}, but the provider calls itself {named!r:.300}"
            raise HarnessError(cause, "they must be the same to the last character")
        jwks_uri = discovery.get("jwks_uri")
        if not isinstance(jwks_uri, str):
            raise HarnessError(f"{self.discovery_url} names no jwks_uri")
        try:
            return secure_url(jwks_uri)
        except ValueError as error:
            raise HarnessError(f"the issuer's jwks_uri is {jwks_uri!r:.300}", str(error)) from None

    async def _get(self, url: str) -> Json:
        headers = {"Accept": "application/json"}
        try:
            async with self._client.exchange("GET", url, headers) as response:
                if response.status_code != 200:
                    remedy = "redirects are not followed" if response.is_redirect else ""
                    raise HarnessError(f"{url} answered HTTP {response.status_code}", remedy)
                document = parse(await http.read(response, MAX_DOCUMENT_BYTES))
        except (http.TooLarge, DocumentError) as error:
            raise HarnessError(f"{url} cannot be read: {error}") from None
        except http.NETWORK_ERRORS as error:
            raise HarnessError(f"{url} cannot be reached ({http.describe(error)})") from None
        if not isinstance(document, dict):
            raise HarnessError(f"{url} is not a JSON object")
        return document


def _since(then: float, now: float) -> float:
    """A clock that was set back makes things old, or keys would be kept until it caught up."""
    return now - then if now >= then else math.inf


def _signing_key(entry: Any) -> jwk.Key | None:
    """One entry of a key set. An unusable one is left out, and does not spoil the rest."""
    if isinstance(entry, dict) and entry.get("kty") in ("RSA", "EC", "OKP"):
        with suppress(JoseError, ValueError, TypeError, LookupError):
            key = jwk.import_key(entry)
            key.check_use("sig")
            key.check_key_op("verify")
            if not isinstance(key, jwk.RSAKey) or key.public_key.key_size >= MIN_RSA_BITS:
                return key
    return None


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
