"""An agent uses its grant through a replica that does not hold its run."""

from types import SimpleNamespace

import httpx
import pytest
from support.doubles import serving
from support.processes import eventually
from support.providers import HANG, Provider, chunk, chunks
from support.replicas import Agent, hold, replicas

pytestmark = pytest.mark.full

ASKED = {"model": "near", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres):
    provider = Provider()

    def add_model(replica):
        target = {"name": "near", "transport": "openai", "boundary": "local", "model": "m"}
        replica.write("models.yaml", {"targets": [target | {"url": f"{provider.url}/v1"}]})

    with (
        serving(provider.app),
        Agent().serving() as agent,
        replicas(
            tmp_path_factory.mktemp("relay"),
            postgres.new_database(),
            2,
            {"plain": {"url": agent.url, "grant": True}},
            prepare=add_model,
            profile={"agents": {"plain": {"action_class": "advise", "models": ["near"]}}},
            models="models.yaml",
        ) as (holder, other),
    ):
        yield SimpleNamespace(**locals())


@pytest.fixture
def grant(site):
    _, text = hold(site, site.holder, "plain")
    token = site.agent.sent(text)[0]["metadata"]["dd.grant_token"]
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=f"{site.other.url}/grant/v1", headers=headers, timeout=60) as client:
        yield client
    site.agent.let_go(text)


def test_a_model_s_stream_is_passed_on_whole(site, grant):
    site.provider.script(chunks("one", "two"))
    said = grant.post("/chat/completions", json=ASKED | {"stream": True}).text
    assert said.index('"one"') < said.index('"two"') < said.index("[DONE]")


def test_an_agent_that_abandons_a_stream_interrupts_the_model(site, grant):
    site.provider.script([chunk("a"), HANG])
    with grant.stream("POST", "/chat/completions", json=ASKED | {"stream": True}) as reply:
        assert '"a"' in next(reply.iter_lines())
    eventually(lambda: site.provider.hung_up, timeout=20)


def test_an_agent_that_stops_waiting_interrupts_the_model(site, grant):
    site.provider.script(HANG)
    with pytest.raises(httpx.ReadTimeout):
        grant.post("/chat/completions", json=ASKED, timeout=2)
    eventually(lambda: site.provider.hung_up, timeout=20)
