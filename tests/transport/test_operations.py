"""A route that is declared anywhere is guarded, validated and described."""

import httpx
import pytest
from pydantic import BaseModel, Field
from support.parts import make_conductor

from dd_harness.domain.principal import Asserted, Principal
from dd_harness.server import build_app
from dd_harness.settings import Settings
from dd_harness.transport.http import Site
from dd_harness.transport.rest.operations import Given, Operations

PROFILE = {"profile_id": "test", "version": 1, "roles": {"steward": ["sam"]}}


class Note(Given):
    text: str = Field(max_length=5)


class Noted(BaseModel):
    said: str


@pytest.fixture
async def client_of(tmp_path):
    def client(who):
        site = Site(
            conductor.parts, Asserted(Principal(who, who)), "https://h.example/dd", Settings()
        )
        api, app = Operations(site), build_app(site)

        @api.route("POST", "/notes/{topic}", "Add a note", who=frozenset({"steward"}), reply=Noted)
        async def add_note(caller: Principal, topic: str, body: Note) -> Noted:
            return Noted(said=f"{caller.id} on {topic}: {body.text}")

        app.routes.extend(api.routes)
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    async with make_conductor(tmp_path, profile=PROFILE) as conductor:
        yield client


async def test_a_handler_gets_its_caller_path_and_body(client_of):
    reply = await client_of("sam").post("/notes/tea", json={"text": "hot"})
    assert reply.json() == {"said": "sam on tea: hot"}


async def test_the_role_is_checked_before_the_body(client_of):
    reply = await client_of("ada").post("/notes/tea", json=[])
    assert (reply.status_code, reply.json()["detail"]) == (403, "this needs the role steward")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({}, "text is missing"),
        ({"text": "too long"}, "at most 5"),
        ({"txet": "hot"}, "'txet' is unknown"),
        ([], "JSON object"),
    ],
)
async def test_a_bad_body_is_refused_by_name(client_of, body, said):
    reply = await client_of("sam").post("/notes/tea", json=body)
    assert (reply.status_code, said in reply.json()["detail"]) == (400, True)


async def test_a_route_declared_elsewhere_is_described(client_of):
    described = (await client_of("ada").get("/openapi.json")).json()
    operation = described["paths"]["/notes/{topic}"]["post"]
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    assert described["servers"] == [{"url": "https://h.example/dd"}]
    assert (operation["operationId"], operation["x-roles"]) == ("add_note", ["steward"])
    assert body == {"$ref": "#/components/schemas/Note"}
    assert described["components"]["schemas"]["Note"]["required"] == ["text"]
    assert {"200", "400", "403", "413", "415"} <= operation["responses"].keys()
