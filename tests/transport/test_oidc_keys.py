"""Discovery, rotation, caching, and an issuer that misbehaves."""

import asyncio
import time
import warnings
from collections import Counter

import pytest
from joserfc.jwk import ECKey, RSAKey
from starlette.responses import JSONResponse, RedirectResponse, Response
from support.issuer import issuer
from support.processes import free_port

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.settings import OidcOptions
from dd_harness.transport.oidc import COOL_DOWN_S, FRESH_S, MAX_REMEMBERED, STALE_S, Oidc


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


@pytest.fixture(scope="module")
def running():
    with issuer("/o/app/") as double:
        yield double


@pytest.fixture
def idp(running):
    running.come_up()
    running.rotate(keep=False)
    running.discovery, running.fetches, running.delay_s = {}, Counter(), 0
    return running


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def make(idp, clock):
    made = []

    def make(**options):
        made.append(Oidc(OidcOptions(**idp.settings | options), clock))
        return made[-1]

    yield make
    for oidc in made:
        await oidc.close()


async def answer(oidc, token):
    """The holder's name, or the refusal's slug."""
    try:
        return (await oidc.authenticate(token)).name
    except Refused as refused:
        return refused.slug


async def test_an_issuer_with_a_trailing_slash_works_as_it_spells_itself(idp, make):
    assert (await make().authenticate(idp.token("ada"))).id == f"{idp.url}ada"
    assert await make().check() == f"{idp.url} publishes 1 signing key"


async def test_an_issuer_configured_without_its_slash_is_shown_both_spellings(idp, make):
    trimmed = idp.url.rstrip("/")
    oidc = make(oidc_issuer=trimmed)
    for attempt in (oidc.check(), oidc.authenticate(idp.token("ada"))):
        with pytest.raises(HarnessError) as error:
            await attempt
        assert repr(trimmed) in str(error.value) and repr(idp.url) in str(error.value)


async def test_many_first_callers_share_one_fetch(idp, make):
    oidc, names = make(), [f"user{n}" for n in range(50)]
    assert await asyncio.gather(*(answer(oidc, idp.token(name)) for name in names)) == names
    assert idp.fetches == {"discovery": 1, "keys": 1}


async def test_a_caller_who_hangs_up_does_not_end_the_fetch_for_others(idp, make):
    oidc = make()
    first, second = (asyncio.create_task(answer(oidc, idp.token(name))) for name in "ab")
    await asyncio.sleep(0)
    first.cancel()
    assert await second == "b"


async def test_another_issuers_token_causes_no_fetch(idp, make):
    assert await answer(make(), idp.token("ada", iss="https://x.example")) == "unauthenticated"
    assert not idp.fetches


@pytest.mark.parametrize("same_id", [False, True])
async def test_a_rotated_key_is_used_after_the_cool_down(idp, make, clock, same_id):
    oidc, old = make(), idp.token("ada")
    assert await answer(oidc, old) == "ada"
    kid = {"kid": idp.keys[0].kid} if same_id else None
    idp.rotate(ECKey.generate_key("P-256", kid), keep=False)
    clock.now += COOL_DOWN_S
    assert COOL_DOWN_S <= 30
    assert await answer(oidc, idp.token("bob")) == "bob"
    assert await answer(oidc, old) == "unauthenticated"


async def test_unknown_key_ids_cause_one_fetch_in_a_cool_down(idp, make, clock):
    oidc = make()
    for fetches in (1, 2):
        for n in range(20):
            assert await answer(oidc, idp.token("a", header={"kid": str(n)})) == "unauthenticated"
        assert idp.fetches["keys"] == fetches
        clock.now += COOL_DOWN_S


async def test_a_withdrawn_key_ages_out_with_no_prompting(idp, make, clock):
    oidc, token = make(), idp.token("ada")
    assert await answer(oidc, token) == "ada"
    idp.rotate(keep=False)
    clock.now += FRESH_S + 1
    assert await answer(oidc, token) == "ada"  # the fetch goes on behind this call
    async with asyncio.timeout(30):
        while await answer(oidc, token) == "ada":
            await asyncio.sleep(0.01)
    assert await answer(oidc, token) == "unauthenticated"


async def test_a_clock_set_back_does_not_keep_old_keys(idp, make, clock):
    oidc, token = make(), idp.token("ada", iat=0)
    assert await answer(oidc, token) == "ada"
    idp.rotate(keep=False)
    clock.now -= 86400
    assert await answer(oidc, token) == "unauthenticated"


async def test_cached_keys_serve_through_an_outage_but_not_for_ever(idp, make, clock):
    oidc, token = make(), idp.token("ada", exp=clock.now + 86400)
    assert await answer(oidc, token) == "ada"
    idp.go_down()
    clock.now += FRESH_S + 1
    stranger = ECKey.generate_key("P-256", auto_kid=True)
    assert await answer(oidc, idp.token("eve", key=stranger)) == "issuer-unavailable"
    forged = idp.token("eve", key=stranger, header={"kid": idp.keys[0].kid})
    assert await answer(oidc, forged) == "unauthenticated"
    assert await answer(oidc, idp.token("bob")) == "bob"
    clock.now += STALE_S
    assert await answer(oidc, token) == "issuer-unavailable"
    idp.come_up()
    clock.now += COOL_DOWN_S
    assert await answer(oidc, token) == "ada"


async def test_an_issuer_that_is_down_is_asked_once_in_a_cool_down(idp, make):
    idp.go_down()
    oidc = make()
    assert {await answer(oidc, idp.token("ada")) for _ in range(10)} == {"issuer-unavailable"}
    assert idp.fetches == {"discovery": 1}


async def test_a_remembered_token_still_expires(idp, make, clock):
    oidc, token = make(), idp.token("ada", exp=int(clock.now) + 10)
    first = await oidc.authenticate(token)
    clock.now += 68
    assert await oidc.authenticate(token) is first
    clock.now += 3
    with pytest.raises(Refused, match="expired"):
        await oidc.authenticate(token)


async def test_only_the_most_recently_used_tokens_are_remembered(idp, make):
    oidc, idle, busy = make(), idp.token("idle"), idp.token("busy")
    before = [await oidc.authenticate(token) for token in (idle, busy)]
    for n in range(MAX_REMEMBERED):
        await oidc.authenticate(idp.token(str(n)))
        assert await oidc.authenticate(busy) is before[1]
    assert await oidc.authenticate(idle) is not before[0]


@pytest.mark.parametrize(
    ("name", "reply", "cause"),
    [
        ("discovery", Response(status_code=404), "answered HTTP 404"),
        ("discovery", RedirectResponse("/o/app/keys"), "redirects are not followed"),
        ("discovery", Response("<html>"), "not JSON"),
        ("discovery", JSONResponse([]), "not a JSON object"),
        ("keys", Response(b" " * (2**20 + 1)), "over the cap"),
        ("keys", JSONResponse({"keys": "none"}), "not a key set"),
        ("keys", JSONResponse({"keys": [{}] * 101}), "at most 100"),
        ("keys", JSONResponse({"keys": []}), "no usable signing key"),
    ],
)
async def test_an_issuer_that_answers_rubbish_is_explained(idp, make, name, reply, cause):
    idp.replies[name] = reply
    with pytest.raises(HarnessError, match=cause):
        await make().check()
    assert await answer(make(), idp.token("ada")) == "issuer-unavailable"


@pytest.mark.parametrize(
    ("jwks_uri", "cause"), [(None, "names no jwks_uri"), ("keys.json", "give a URL")]
)
async def test_discovery_must_name_the_keys_by_url(idp, make, jwks_uri, cause):
    idp.discovery = {"jwks_uri": jwks_uri}
    with pytest.raises(HarnessError, match=cause):
        await make().check()


async def test_keys_over_plain_http_are_for_loopback_only(idp, make, monkeypatch):
    oidc = make()
    monkeypatch.setattr("dd_harness.base.urls.is_loopback", lambda host: False)
    with pytest.raises(HarnessError, match=r"jwks_uri .* use HTTPS"):
        await oidc.check()
    assert idp.fetches == {"discovery": 1}


async def test_an_issuer_that_is_absent_or_slow_is_explained(idp, make, monkeypatch):
    with pytest.raises(HarnessError, match="cannot be reached"):
        await make(oidc_issuer=f"http://127.0.0.1:{free_port()}").check()
    monkeypatch.setattr("dd_harness.transport.oidc.FETCH_TIMEOUT_S", 0.05)
    idp.delay_s = 30
    with pytest.raises(HarnessError, match=r"did not answer within 0\.05 s"):
        await make().check()


async def test_unusable_keys_are_left_out_and_spoil_nothing(idp, make):
    with warnings.catch_warnings(action="ignore"):
        weak = RSAKey.generate_key(1024, auto_kid=True)
        good = idp.keys[0].as_dict(private=False)
        others = [
            *(None, {"kty": "AKP"}, {"kty": []}, {"kty": "RSA"}, {"kty": "oct", "k": "c2VjcmV0"}),
            *(good | {"x": "!"}, good | {"crv": "P-1"}, good | {"use": "enc"}),
            *(good | {"key_ops": ["deriveKey"]}, weak.as_dict(private=False)),
        ]
        idp.replies["keys"] = JSONResponse({"keys": [*others, good]})
        oidc = make()
        assert (await oidc.check()).endswith("1 signing key")
        assert await answer(oidc, idp.token("ada")) == "ada"
        assert await answer(oidc, idp.token("ada", key=weak)) == "unauthenticated"
