"""A deployment that publishes releases: an agent that looks names up, and the people around it."""

from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import yaml
from pydantic import BaseModel

import dd_sdk
from dd_harness import Request, Settings
from dd_harness.server import build_app
from dd_harness.transport.http import Site
from dd_harness.transport.identity import build_identity
from support.parts import build_conductor
from support.processes import Deployment

ROLES = {
    "sam": ["steward", "publisher"],
    "sue": ["steward"],
    "pat": ["publisher"],
    "pia": ["publisher"],
    "ada": ["admin", "auditor"],
}
"""Anyone else has no role."""


class Question(BaseModel):
    text: str


class Place(dd_sdk.Grounded):
    capital: str


@dd_sdk.agent("atlas", grounding_mode="retrieval")
async def atlas(question: Question, run: dd_sdk.Run) -> Place | dd_sdk.Answer:
    """Names a country's capital."""
    hits = await run.search("atlas", question.text.split()[0], limit=1)
    if not hits:
        return dd_sdk.abstain("No such country is known.")
    return Place(capital=hits[0].content["capital"], grounded_on=[hits[0].reference])


def question(text):
    return {"schema_class": "Question", "text": text}


def records(australia="Sydney", count=2):
    made_up = [{"id": f"Land{n}", "capital": f"Town{n}"} for n in range(count)]
    return [*made_up, {"id": "Australia", "capital": australia}]


def cases(count=2):
    expected = {f"Land{n}": {"payload": {"capital": f"Town{n}"}} for n in range(count)}
    listed = [{"id": k, "input": question(k), "expect": e} for k, e in expected.items()]
    return {"agent": "atlas", "cases": listed}


class Releasing(Deployment):
    """`url` is that of `atlas`. Without it, the agent is to run in the harness's process."""

    def __init__(self, folder, provider, *, url=None, count=2, profile=None, **settings):
        super().__init__(
            folder,
            {"atlas": url} if url else {},
            profile={"agents": {"atlas": "advise"}} | (profile or {}),
            sources={"atlas": records(count=count)},
            **{"release_dataset": "cases.yaml", "release_min_cases": count}
            | provider.settings
            | settings,
        )
        self.provider = provider
        self.write("cases.yaml", cases(count))

    def token(self, who):
        """`sam@south` is of the tenant south."""
        name, _, tenant = who.partition("@")
        return self.provider.token(
            name, name=name, roles=ROLES.get(name, []), org=tenant or "north"
        )

    def edit(self, file, **changes):
        self.write(file, yaml.safe_load((self.folder / file).read_text()) | changes)

    def pin(self, new_records, **keys):
        self.write(
            "sources.yaml", {"sources": [self._pin("atlas", {"records": new_records} | keys)]}
        )

    @asynccontextmanager
    async def running(self, *agents):
        """The real application, in this process."""
        settings = Settings.from_env(config=self.config)
        async with build_conductor(settings, agents) as conductor:
            site = Site(conductor.parts, build_identity(settings), "http://127.0.0.1", settings)
            conductor.parts.lifetime.attach(close=site.identity.close)
            transport = httpx.ASGITransport(build_app(site))
            async with httpx.AsyncClient(transport=transport, base_url=site.url) as http:
                yield People(self, site, http)


class People:
    def __init__(self, deployment, site, http):
        self.deployment, self.conductor, self._site, self._http = (
            deployment,
            site.harness.conductor,
            site,
            http,
        )

    async def send(self, who, path, body=None):
        """A POST if there is a body."""
        headers = {"Authorization": f"Bearer {self.deployment.token(who)}"}
        method = "GET" if body is None else "POST"
        return await self._http.request(method, path, json=body, headers=headers)

    async def do(self, who, path, body=None):
        reply = await self.send(who, path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    async def refusal(self, who, path, body=None):
        """As `slug: detail`."""
        reply = await self.send(who, path, body)
        assert 400 <= reply.status_code != 500, reply.text
        return f"{reply.json()['type'].removeprefix('/problems/')}: {reply.json()['detail']}"

    async def ask(self, text, who="rita", agent="atlas"):
        caller = await self._site.identity.authenticate(self.deployment.token(who))
        return (await self.conductor.invoke(Request(agent, question(text)), caller)).document

    async def propose(self, **body):
        return (await self.do("sam", "/releases", body))["id"]

    async def evaluate(self, release):
        return await self.do("sam", f"/releases/{release}/evaluate", {})

    async def ready(self, **body):
        release = await self.propose(**body)
        evaluated = await self.evaluate(release)
        assert evaluated["passed"], evaluated["reasons"]
        return release

    async def release(self, **body):
        release = await self.ready(**body)
        await self.do("pat", f"/releases/{release}/publish", {})
        return release

    async def correct(self, text="Australia", capital="Canberra", who="rita", **more):
        run = (await self.ask(text, who))["invocation_id"]
        said = {"expect": {"payload": {"capital": capital}}} | more
        return await self.do(who, f"/runs/{run}/feedback", said)

    async def decide(self, feedback, decision="verify", who="sue"):
        body = {"decision": decision, "reason": "Looked up."}
        return await self.do(who, f"/feedback/{feedback['id']}", body)


def version_of_atlas(version):
    return replace(atlas, version=version)
