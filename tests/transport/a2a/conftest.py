import uuid
from contextlib import ExitStack

import httpx
import pytest
from support.doubles import serving
from support.issuer import issuer
from support.processes import Deployment, free_port
from support.sdk_agent import DIALECTS, SdkAgent, message, sdk_client

from transport.a2a.peers import ExactEcho, Webhook

EXTENSION = "https://ext.example/citations/v1"


def revealing(url):
    """A card that names its agent's address wherever a card can."""
    flows = {"clientCredentials": {"tokenUrl": f"{url}/token"}}
    skill = {"id": "s", "name": "S", "description": f"See {url}/skill.", "tags": ["t"]}
    return {
        "description": f"Lives at {url.removeprefix('http://')}, described at {url}/about",
        "documentationUrl": f"{url}/docs",
        "iconUrl": f"{url}/icon.png",
        "provider": {"organization": "Inner Ltd", "url": url},
        "securitySchemes": {"theirs": {"oauth2SecurityScheme": {"flows": flows}}},
        "securityRequirements": [{"schemes": {"theirs": {}}}],
        "skills": [skill | {"securityRequirements": [{"schemes": {"theirs": {}}}]}],
        "signatures": [{"protected": "eyJhbGciOiJFUzI1NiJ9", "signature": "c3RhbGU"}],
    }


class World:
    """A harness at which callers sign in, in front of agents of every dialect."""

    def __init__(self, stack, folder):
        self.issuer, self.webhook = stack.enter_context(issuer()), Webhook()
        stack.enter_context(serving(self.webhook.app))
        required = {"streaming": True, "extensions": [{"uri": EXTENSION, "required": True}]}
        self.agents = {f"sdk{n}": SdkAgent([dialect]) for n, dialect in enumerate(DIALECTS)} | {
            "polled": SdkAgent(DIALECTS[3:], card={"capabilities": {}}),
            "inner": SdkAgent(mount="/inner/a", card=revealing, extended={"name": "More"}),
            "extended": SdkAgent(card={"capabilities": required}),
        }
        urls = {name: stack.enter_context(a.serving()).url for name, a in self.agents.items()}
        for n, dialect in enumerate(DIALECTS):
            urls[f"exact{n}"] = stack.enter_context(serving(ExactEcho(dialect).app))
        urls |= {"checked": urls["sdk0"], "down": f"http://127.0.0.1:{free_port()}"}
        terms = {name: {"action_class": "advise", "sources": []} for name in urls}
        self.harness = stack.enter_context(
            Deployment(
                folder,
                urls | {"forbidden": urls["sdk0"]},
                profile={"agents": terms | {"checked": "advise"}},
                sources={"ids:1": {"records": [{"id": "twa"}], "id_pattern": r"\btw[ao]\b"}},
                push_hosts=[self.webhook.url.removeprefix("http://")],
                write_crate=False,
                **self.issuer.settings,
            )
        )
        self.http = stack.enter_context(
            httpx.Client(timeout=60, limits=httpx.Limits(keepalive_expiry=1))
        )


class Caller:
    """Somebody who has signed in, and has no tasks yet."""

    def __init__(self, world):
        self.world, self.headers = world, world.issuer.headers(uuid.uuid4().hex)

    def base(self, agent):
        return self.world.harness.url + (f"/agents/{agent}" if agent else "")

    def client(self, agent, dialect=DIALECTS[0], **options):
        return sdk_client(self.base(agent), dialect, headers=self.headers, **options)

    def request(self, verb, path="", agent="sdk0", headers=None, **given):
        url, headers = f"{self.base(agent)}/a2a{path}", self.headers | (headers or {})
        return self.world.http.request(verb, url, headers=headers, **given)

    def rpc(self, method, params, agent="sdk0", headers=None):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.request("POST", "", agent, headers, json=call).json()

    def task(self, *parts, agent="sdk0", configuration=None, **fields):
        params = {"message": message(*parts, **fields), "configuration": configuration}
        return self.rpc("SendMessage", params, agent)["result"]["task"]


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    with ExitStack() as stack:
        made = World(stack, tmp_path_factory.mktemp("protocol"))
        yield made
    assert "Traceback" not in made.harness.log


@pytest.fixture
def caller(world):
    return Caller(world)


@pytest.fixture
def stranger(world):
    return Caller(world)


@pytest.fixture(params=DIALECTS, ids="-".join)
def dialect(request):
    return request.param
