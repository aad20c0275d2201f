"""What a signed token says: whether it is meant for this harness, and whom it names."""

import re
from typing import Any
from urllib.parse import quote

from joserfc.errors import ExpiredTokenError, InvalidClaimError, MissingClaimError
from joserfc.jwt import JWTClaimsRegistry

from dd_harness.errors import Refused
from dd_harness.identity.options import OidcOptions
from dd_harness.identity.principal import Principal
from dd_sdk.documents import Json

LEEWAY_S = 60
MAX_NAME_LENGTH = 256
"""For a subject, a tenant and a name."""

_CLOCK_FAULTS = {"iat": "was issued in the future", "nbf": "is not valid yet"}
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_CLIENT_CLAIMS = ("client_id", "azp", "appid", "cid", "clientId")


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
