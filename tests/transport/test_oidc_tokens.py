"""Which tokens are accepted, whom they name, and why the others are refused."""

import asyncio
import base64
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from joserfc import jws
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey
from support.issuer import CLIENT_ID, issuer

from dd_harness.base.errors import Refused
from dd_harness.settings import OidcOptions
from dd_harness.transport.oidc import Oidc

API = "api://harness"
ONLY_ACCESS = {"oidc_client_id": None, "oidc_audience": API}


@pytest.fixture(scope="module")
def idp():
    with issuer() as double:
        double.rsa = double.rotate(RSAKey.generate_key(2048))
        double.p384 = double.rotate(ECKey.generate_key("P-384"))
        double.okp = double.rotate(OKPKey.generate_key("Ed25519"))
        double.rotate()
        yield double


def holder(idp, token, **options):
    async def authenticate():
        oidc = Oidc(OidcOptions(**idp.settings | options))
        try:
            return await oidc.authenticate(token)
        finally:
            await oidc.close()

    return asyncio.run(authenticate())


def reason(idp, token, **options):
    with pytest.raises(Refused) as refused:
        holder(idp, token, **options)
    assert refused.value.slug == "unauthenticated"
    assert not any(len(p) > 12 and p in refused.value.detail for p in (token or "").split("."))
    return refused.value.detail


def segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).rstrip(b"=").decode()


def test_what_orcid_issues_is_accepted(idp):
    assert "alg" not in idp.rsa.as_dict(private=False)
    claims = {"amr": "pwd", "given_name": "Josiah", "family_name": "Carberry"}
    token = idp.token("0000-0002-1825-0097", key=idp.rsa, header={"typ": "JWT"}, **claims)
    assert holder(idp, token).acting_for() == {
        "principal_id": f"{idp.url}/0000-0002-1825-0097",
        "name": "Josiah Carberry",
        "principal_kind": "person",
        "assurance": "authenticated",
    }


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")
@pytest.mark.parametrize(
    ("key", "alg"),
    [("rsa", "RS512"), ("rsa", "PS256"), ("p384", "ES384"), ("okp", "Ed25519"), ("okp", "EdDSA")],
)
@pytest.mark.parametrize("kid", [{}, {"kid": None}])
def test_each_family_of_algorithm_verifies_with_or_without_a_key_id(idp, key, alg, kid):
    token = idp.token("ada", key=getattr(idp, key), header={"alg": alg, **kid})
    assert holder(idp, token).name == "ada"


def test_a_long_header_with_private_parameters_is_accepted(idp):
    header = {"x5c": ["A" * 3000], "nonce": "n", "ver": 1}
    assert holder(idp, idp.token("ada", header=header)).name == "ada"


@pytest.mark.parametrize(("claim", "offset"), [("iat", 2), ("iat", 55), ("nbf", 55), ("exp", -5)])
def test_a_clock_that_is_a_little_off_is_forgiven(idp, claim, offset):
    assert holder(idp, idp.token("ada", **{claim: time.time() + offset})).name == "ada"


@pytest.mark.parametrize(
    ("claim", "offset", "expected"),
    [
        ("iat", 600, "issued in the future"),
        ("nbf", 600, "not valid yet"),
        ("exp", -600, "has expired"),
        ("exp", -61, "has expired"),
    ],
)
def test_each_wrong_time_has_its_own_reason(idp, claim, offset, expected):
    assert expected in reason(idp, idp.token("ada", **{claim: int(time.time()) + offset}))


@pytest.mark.parametrize(
    "claims", [{"aud": [CLIENT_ID]}, {"aud": ["other", CLIENT_ID], "azp": CLIENT_ID}]
)
def test_the_audience_may_be_a_list(idp, claims):
    assert holder(idp, idp.token("ada", **claims)).name == "ada"


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ({"iss": "https://other.example"}, "issuer is 'https://other.example', not 'http://127."),
        ({"iss": None}, "issuer is None"),
        ({"aud": "other"}, "audience is 'other', not 'test-client'"),
        ({"aud": f"{CLIENT_ID}-2"}, "audience is"),
        ({"aud": None}, "no aud claim"),
        ({"aud": {CLIENT_ID: 1}}, "aud claim is malformed"),
        ({"aud": [CLIENT_ID, "other"]}, "several audiences and no azp"),
        ({"aud": [CLIENT_ID, "other"], "azp": "other"}, "issued to 'other'"),
        ({"azp": "other"}, "issued to 'other'"),
        ({"exp": None}, "no exp claim"),
        ({"exp": "tomorrow"}, "exp claim is malformed"),
        ({"exp": float("nan")}, "claims cannot be read"),
        ({"iat": None}, "no iat claim"),
        ({"iat": "now"}, "iat claim is malformed"),
        ({"header": {"typ": "logout+jwt"}}, "neither an ID token nor"),
        ({"events": {"logout": {}}}, "neither an ID token nor"),
        ({"header": {"typ": "at+jwt"}}, "is an access token"),
        ({"typ": "Bearer"}, "is an access token"),
        ({"cnf": {"jkt": "thumbprint"}}, "bound to a key"),
        ({"padding": "x" * 16384}, "over the limit of 16384"),
    ],
)
def test_a_token_that_is_not_for_this_harness_is_refused_with_the_reason(idp, claims, expected):
    assert expected in reason(idp, idp.token("ada", **claims))


@pytest.mark.parametrize(
    ("sub", "expected"),
    [(None, "no sub claim"), ("", "no sub claim"), (7, "malformed"), ("x" * 257, "at most 256")],
)
def test_a_token_must_name_its_subject(idp, sub, expected):
    assert expected in reason(idp, idp.token(sub))


@pytest.mark.parametrize(
    "token",
    ["opaque", "a.b.c", "a.b.c.d.e", "..", "é.\udcff.x", f"{segment(['alg'])}.{segment({})}."],
)
def test_what_is_no_jwt_is_refused(idp, token):
    assert "not a signed JWT" in reason(idp, token)


def test_a_missing_token_is_told_how_to_send_one(idp):
    assert "Authorization: Bearer" in reason(idp, None)


def test_only_listed_algorithms_count(idp):
    claims = idp.token("ada").split(".")[1]
    assert "algorithm" in reason(idp, f"{segment({'alg': 'none'})}.{claims}.")
    secret = OctKey.generate_key(256, {"kid": idp.rsa.kid})
    assert "algorithm" in reason(idp, idp.token("ada", key=secret))


def test_only_the_issuers_own_keys_count(idp):
    stranger = ECKey.generate_key("P-256", auto_kid=True)
    carried = {"jwk": stranger.as_dict(private=False)}
    assert "not among" in reason(idp, idp.token("ada", key=stranger, header=carried))
    for kid in (idp.keys[-1].kid, idp.rsa.kid, idp.p384.kid, None):
        assert "signature" in reason(idp, idp.token("ada", key=stranger, header={"kid": kid}))


def test_changed_claims_do_not_verify(idp):
    header, _, signature = idp.token("ada").split(".")
    assert "signature" in reason(idp, f"{header}.{idp.token('eve').split('.')[1]}.{signature}")


def test_a_claim_given_twice_is_refused(idp):
    key = idp.keys[-1]
    token = jws.serialize_compact({"alg": "ES256"}, b'{"sub":"ada","sub":"eve"}', key)
    assert "duplicate key" in reason(idp, token)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
HEADERS = ["alg", "kid", "typ", "crit", "b64", "jwk"]
CLAIMS = ["sub", "aud", "azp", "exp", "nbf", "typ", "gty", "name", "roles", "scp", "oid", "tid"]


@settings(max_examples=60)
@given(st.sampled_from(HEADERS), JSON)
def test_any_value_in_the_header_is_a_refusal_not_a_crash(idp, name, value):
    _, claims, signature = idp.token("ada").split(".")
    assert reason(idp, f"{segment({'alg': 'ES256', name: value})}.{claims}.{signature}")


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(CLAIMS), JSON, max_size=3))
def test_any_signed_claims_give_a_storable_principal_or_a_refusal(idp, claims):
    try:
        principal = holder(idp, idp.token(**{"sub": "ada"} | claims))
    except Refused as refused:
        assert refused.slug == "unauthenticated"
    else:
        assert principal.restored(json.loads(json.dumps(principal.stored()))) == principal


def test_the_subject_is_percent_encoded_into_the_id(idp):
    assert holder(idp, idp.token("auth0|a/b é%")).id == f"{idp.url}/auth0%7Ca%2Fb%20%C3%A9%25"


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"name": "Ada L.", "given_name": "Augusta"}, "Ada L."),
        ({"given_name": "Ada", "email": "a@b.example"}, "Ada"),
        ({"name": " ", "preferred_username": "al"}, "al"),
        ({"name": "Ada\r\n\x1bL."}, "Ada L."),
        ({"name": "x" * 999}, "x" * 256),
    ],
)
def test_the_name_is_the_best_that_the_token_offers(idp, claims, name):
    assert holder(idp, idp.token("ada", **claims)).name == name


def test_an_access_token_is_accepted_beside_id_tokens_or_instead(idp):
    access = idp.token("ada", aud=[API, "account"], azp="app", header={"typ": "at+jwt"})
    assert holder(idp, access, oidc_audience=API) == holder(idp, access, **ONLY_ACCESS)
    assert holder(idp, idp.token("ada"), oidc_audience=API).kind == "person"
    assert "audience" in reason(idp, access)
    assert "audience" in reason(idp, idp.token("ada"), **ONLY_ACCESS)
    assert "is an ID token" in reason(idp, idp.token("ada", aud=API, typ="ID"), **ONLY_ACCESS)


@pytest.mark.parametrize(
    ("kind", "sub", "claims"),
    [
        ("service", "app", {"client_id": "app"}),
        ("service", "app", {"cid": "app"}),
        ("service", "app@clients", {"azp": "app", "gty": "client-credentials"}),
        ("service", "app@clients", {"client_id": "app"}),
        ("service", "u1", {"azp": "app", "idtyp": "app"}),
        ("service", "u1", {"appid": "app", "oid": "u1", "tid": "t"}),
        ("service", "u1", {"azp": "app", "preferred_username": "service-account-app"}),
        ("service", "u1", {"client_id": "app", "clientHost": "h", "clientAddress": "h"}),
        ("person", "u1", {"client_id": "app"}),
        ("person", "u1", {"azp": "app", "gty": "password"}),
        ("person", "u1", {"azp": "app", "oid": "u2", "tid": "t", "scp": "read"}),
    ],
)
def test_a_program_signed_in_as_itself_is_a_service(idp, kind, sub, claims):
    principal = holder(idp, idp.token(sub, aud=API, **claims), **ONLY_ACCESS)
    assert (principal.kind, principal.name) == (kind, "app" if kind == "service" else "u1")


@pytest.mark.parametrize(
    ("path", "claims", "roles"),
    [
        ("realm_access.roles", {"realm_access": {"roles": ["steward", "x"]}}, {"steward", "x"}),
        ("https://u.example/roles", {"https://u.example/roles": ["admin"]}, {"admin"}),
        ("https://u.example/a.roles", {"https://u.example/a": {"roles": "admin"}}, {"admin"}),
        ("access.my.app.roles", {"access": {"my.app": {"roles": ["admin"]}}}, {"admin"}),
        ("roles", {"roles": {"auditor": {"org": "u"}}}, {"auditor"}),
        ("roles", {"roles": "not admin"}, {"not admin"}),
        ("roles", {"roles": [1, None, ["admin"]]}, set()),
        ("realm_access.roles", {"realm_access": "admin"}, set()),
        (None, {"roles": ["admin"]}, set()),
    ],
)
def test_roles_come_from_the_configured_path_alone(idp, path, claims, roles):
    assert holder(idp, idp.token("ada", **claims), oidc_roles_claim=path).roles == roles


@pytest.mark.parametrize("claims", [{"scope": "a b"}, {"scp": "a b"}, {"scp": ["a", "b"]}])
def test_scopes_are_read_in_each_spelling(idp, claims):
    assert holder(idp, idp.token("ada", **claims)).scopes == {"a", "b"}


def test_another_claim_may_name_the_subject(idp):
    assert holder(idp, idp.token("ada", oid="o1"), oidc_subject_claim="oid").id == f"{idp.url}/o1"
    assert "no oid claim" in reason(idp, idp.token("ada"), oidc_subject_claim="oid")


def test_a_configured_tenant_must_be_named_and_be_one(idp):
    path = {"oidc_tenant_claim": "org.id"}
    for value in ("42", 42, ["42"]):
        assert holder(idp, idp.token("ada", org={"id": value}), **path).tenant == "42"
    for org in (None, {"id": ""}, {"id": []}):
        assert "no org.id claim" in reason(idp, idp.token("ada", org=org), **path)
    for value in (["a", "b"], True, {"a": 1}):
        assert "must be one text" in reason(idp, idp.token("ada", org={"id": value}), **path)
