"""Projects."""

from transport.routes import MARK, READERS, SIGNED_IN, Row

FILES = {"files": [{"path": "a.csv", "size": 1}]}


async def a_project(world):
    made = await world.send("owner", "POST", "/projects", {"title": MARK})
    return {"id": made.raise_for_status().json()["id"]}


async def a_part(world):
    project = await a_project(world)
    made = await world.send("owner", "POST", f"/projects/{project['id']}/parts", FILES)
    return project | made.raise_for_status().json()


ROWS = [
    Row("GET /projects", SIGNED_IN, private=True),
    Row("POST /projects", SIGNED_IN, body={"title": "A project"}),
    Row("GET /projects/{id}", READERS, a_project),
    Row("GET /projects/{id}/events", READERS, a_project),
    Row("GET /projects/{id}/parts/{sha256}", READERS, a_part),
    Row("POST /projects/{id}/fields", {"owner"}, a_project, {"fields": {"title": "x"}}),
    Row("POST /projects/{id}/parts", {"owner"}, a_project, FILES),
    Row("POST /projects/{id}/inventories", {"owner"}, a_project, {"name": "n", **FILES}),
    Row("POST /projects/{id}/repository", {"owner"}, a_project, {"re3data": "r3d100010468"}),
]
