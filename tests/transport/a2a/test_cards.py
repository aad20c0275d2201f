"""The cards at both doors, and the extensions that they declare."""

import copy
import json
import re

import httpx
import jwt
import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as legacy
from a2a.types import AgentCard, GetExtendedAgentCardRequest
from a2a.utils.signing import InvalidSignaturesError, create_signature_verifier
from google.protobuf.json_format import ParseDict
from support.processes import Deployment
from support.sdk_agent import message

from transport.a2a.conftest import EXTENSION

CARD = "/.well-known/agent-card.json"
CURRENT = {"A2A-Version": "1.0"}
HTTP = httpx.Client(timeout=60, headers={"Connection": "close"})
PUBLIC = "https://gw.example/x"


def verify(card, url):
    keys = jwt.PyJWKSet.from_dict(HTTP.get(f"{url}/.well-known/jwks.json").json())
    verifier = create_signature_verifier(lambda kid, jku: keys[kid], ["EdDSA"])
    verifier(parse_agent_card(copy.deepcopy(card)))


@pytest.fixture(scope="module")
def proxied(world, tmp_path_factory):
    """A harness behind a path prefix, with no sign-in and no push."""
    agents = {"inner": world.agents["inner"].url}
    with Deployment(tmp_path_factory.mktemp("x"), agents, harness_url=f"{PUBLIC}/") as harness:
        yield harness


@pytest.mark.parametrize("door", ["", "/agents/inner"])
@pytest.mark.parametrize("version", [{}, CURRENT])
def test_every_url_comes_from_the_public_url_alone(proxied, door, version):
    HTTP.get(f"{proxied.url}/agents/inner{CARD}")
    lies = {"Host": "evil.example", "X-Forwarded-Host": "evil.example"}
    reply = HTTP.get(proxied.url + door + CARD, headers=version | lies)
    assert {i["url"] for i in reply.json()["supportedInterfaces"]} == {f"{PUBLIC}{door}/a2a"}
    assert all(url.startswith(PUBLIC + door) for url in re.findall(r"\w+://[^\s\"]+", reply.text))
    assert not re.search(r'127\.0\.0\.1|/inner/a(?!2a)|evil|"theirs"', reply.text)


def test_push_is_neither_advertised_nor_accepted_without_hosts(proxied, world):
    assert HTTP.get(proxied.url + CARD).json()["capabilities"]["pushNotifications"] is False
    config = {"taskId": "t", "id": "c", "url": f"{world.webhook.url}/off"}
    inline = {"message": message("hi"), "configuration": {"taskPushNotificationConfig": config}}
    for method, params in [
        *((f"{verb}TaskPushNotificationConfig", config) for verb in ("Create", "Get", "Delete")),
        ("ListTaskPushNotificationConfigs", config),
        ("SendMessage", inline),
    ]:
        assert proxied.rpc(method, params, agent="inner")["error"]["code"] == -32003


@pytest.mark.parametrize("agent", [None, "inner", "exact3"])
def test_both_versions_can_read_a_card_and_learn_how_to_sign_in(caller, agent):
    url = caller.base(agent) + CARD
    current = ParseDict(HTTP.get(url, headers=CURRENT).json(), AgentCard())  # no unknown field
    both = HTTP.get(url).json()
    old = legacy.AgentCard.model_validate(both)
    discovery = f"{caller.world.issuer.url}/.well-known/openid-configuration"
    assert old.url == f"{caller.base(agent)}/a2a"
    assert [(i.transport, i.url) for i in old.additional_interfaces] == [
        ("JSONRPC", old.url),
        ("HTTP+JSON", old.url),
    ]
    assert old.security == [{"oidc": []}]
    assert old.security_schemes["oidc"].root.open_id_connect_url == discovery
    assert list(current.security_schemes) == ["oidc"]
    assert parse_agent_card(both) == current


@pytest.mark.parametrize("agent", [None, "inner", "extended"])
@pytest.mark.parametrize("version", [{}, CURRENT])
def test_a_card_bears_our_signature_alone(caller, agent, version):
    card = HTTP.get(caller.base(agent) + CARD, headers=version).json()
    assert len(card["signatures"]) == 1
    verify(card, caller.base(None))
    with pytest.raises(InvalidSignaturesError):
        verify(card | {"name": "another"}, caller.base(None))


@pytest.mark.parametrize("version", [{}, CURRENT])
def test_go_s_client_gets_a_card_without_the_scopes_that_it_cannot_read(caller, version):
    url, go = caller.base("inner") + CARD, {"User-Agent": "Go-http-client/1.1"}
    card = HTTP.get(url, headers=version | go).json()
    extended = caller.rpc("GetExtendedAgentCard", {}, "inner", go)["result"]
    for one in (card, extended):
        assert "securityRequirements" not in one and list(one["securitySchemes"]) == ["oidc"]
        verify(one, caller.base(None))
    usual = HTTP.get(url, headers=version).json()
    assert usual["securityRequirements"] == [{"schemes": {"oidc": {}}}]


def test_a_card_is_signed_again_when_the_key_rotates(caller):
    url = caller.base("sdk1") + CARD
    before = HTTP.get(url)
    admin = caller.world.issuer.headers("operator", roles=["admin"])
    rotate = f"{caller.base(None)}/admin/rotate-key"
    HTTP.post(rotate, json={"reason": "a drill"}, headers=admin).raise_for_status()
    after = HTTP.get(url, headers={"If-None-Match": before.headers["etag"]})
    assert after.json()["signatures"] != before.json()["signatures"]
    for reply in (before, after):
        verify(reply.json(), caller.base(None))


def test_a_card_can_be_cached_and_revalidated(caller):
    url = caller.base("sdk0") + CARD
    first = HTTP.get(url)
    etag, modified = first.headers["etag"], first.headers["last-modified"]
    assert first.headers["cache-control"] == "public, max-age=60"
    assert first.headers["vary"] == "A2A-Version, User-Agent"
    for headers, status in [
        ({"If-None-Match": f'"other", W/{etag}'}, 304),
        ({"If-Modified-Since": modified}, 304),
        ({"If-None-Match": '"other"', "If-Modified-Since": modified}, 200),
        ({"If-Modified-Since": "Mon, 01 Jan 2001 00:00:00 GMT"}, 200),
        ({"If-Modified-Since": "rubbish"}, 200),
        ({"If-None-Match": etag, **CURRENT}, 200),
    ]:
        reply = HTTP.get(url, headers=headers)
        assert (reply.status_code, "etag" in reply.headers) == (status, True), headers


def test_an_agent_that_is_not_permitted_has_no_card_and_no_skill(caller):
    hidden, unknown = (HTTP.get(caller.base(name) + CARD) for name in ("forbidden", "nobody"))
    assert hidden.status_code == unknown.status_code == 404
    assert hidden.text.replace("forbidden", "nobody") == unknown.text
    skills = {skill["id"] for skill in HTTP.get(caller.base(None) + CARD).json()["skills"]}
    assert {"sdk0", "down"} <= skills and "forbidden" not in skills


def test_the_card_of_an_agent_that_is_down_is_unavailable(caller):
    reply = HTTP.get(caller.base("down") + CARD)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert "127.0.0.1" not in reply.text


async def test_the_extended_card_is_the_agent_s_rewritten(caller, dialect):
    async with caller.client("inner", dialect) as client:
        card = await client.get_extended_agent_card(GetExtendedAgentCardRequest())
    assert card.name == "More"
    assert {i.url for i in card.supported_interfaces} == {f"{caller.base('inner')}/a2a"}
    assert caller.world.agents["inner"].url not in str(card)


def test_the_extended_card_is_signed_and_needs_a_token_and_an_agent_with_one(caller):
    verify(caller.rpc("GetExtendedAgentCard", {}, "inner")["result"], caller.base(None))
    assert HTTP.get(f"{caller.base('inner')}/a2a/extendedAgentCard").status_code == 401
    for agent in (None, "sdk0"):
        assert caller.rpc("GetExtendedAgentCard", {}, agent)["error"]["code"] == -32004


def test_a_required_extension_must_be_asked_for(caller):
    card = HTTP.get(caller.base("extended") + CARD).json()
    assert card["capabilities"]["extensions"] == [{"uri": EXTENSION, "required": True}]
    error = caller.rpc("SendMessage", {"message": message("hi")}, "extended")["error"]
    assert error["code"] == -32008 and EXTENSION in error["message"]


@pytest.mark.parametrize(
    ("prefix", "header"), [("", "A2A-Extensions"), ("/v1", "X-A2A-Extensions")]
)
def test_extensions_reach_the_agent_and_the_declared_ones_are_named_back(caller, prefix, header):
    asked, body = {header: f"urn:other,{EXTENSION}"}, {"message": message("hi")}
    reply = caller.request("POST", f"{prefix}/message:send", "extended", asked, json=body)
    assert "TASK_STATE_COMPLETED" in json.dumps(reply.json())
    assert reply.headers[header] == EXTENSION
    _, heard = caller.world.agents["extended"].received[-1]
    assert heard["a2a-extensions"] == f"urn:other, {EXTENSION}"
