"""The routes of projects. A client sends an inventory: no path that a caller names is opened."""

from starlette.routing import BaseRoute

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger.listing import Paging
from dd_harness.projects import service
from dd_harness.projects.service import Projects, in_thread
from dd_harness.settings import open_projects
from dd_harness.transport import http
from dd_harness.transport.rest.operations import Operations
from dd_sdk.documents import Json

_OFF = ["not-found"]
_WRITES = ["not-found", "forbidden", "ledger-unavailable"]


def routes(site: http.Site) -> list[BaseRoute]:
    api, harness, one = Operations(site), site.harness, "/projects/{id}"
    event = service.ProjectEvent

    def projects() -> Projects:
        return open_projects(site.settings, harness.store)

    @api.route(
        "GET",
        "/projects",
        "List projects",
        who="principal",
        reply=service.ProjectPage,
        refuses=_OFF,
    )
    async def list_projects(caller: Principal, query: Paging) -> Json:
        """Newest first: the caller's own or, for an auditor or a steward, their tenant's."""
        return await in_thread(projects().page, caller, query)

    @api.route(
        "POST",
        "/projects",
        "Create a project",
        who="principal",
        reply=service.ProjectRow,
        refuses=[*_OFF, "ledger-unavailable"],
    )
    async def create_project(caller: Principal, body: service.NewProject) -> Json:
        return await in_thread(projects().create, caller, body)

    @api.route("GET", one, "Read a project", who="principal", reply=service.ProjectState)
    async def get_project(caller: Principal, id: str) -> Json:
        """With what is still missing for deposit, and its runs."""
        return await projects().show(caller, id, harness.store)

    @api.route(
        "GET", f"{one}/events", "Verify a project", who="principal", reply=service.ProjectHistory
    )
    async def get_project_events(caller: Principal, id: str, query: service.KeptHead) -> Json:
        """Its events, oldest first, and whether the chain and the blobs hold."""
        return await projects().history(caller, id, query, harness.store)

    @api.route("POST", f"{one}/fields", "Set fields", who="principal", reply=event, refuses=_WRITES)
    async def describe_project(caller: Principal, id: str, body: service.NewFields) -> Json:
        return await in_thread(projects().describe, caller, id, body, harness.snapshot.sources)

    @api.route(
        "POST",
        f"{one}/parts",
        "Send a part of an inventory",
        who="principal",
        reply=service.StoredPart,
        refuses=_WRITES,
    )
    async def add_part(caller: Principal, id: str, body: service.NewPart) -> Json:
        """It counts for nothing until an inventory names it. Sending it again is harmless."""
        return await in_thread(projects().add_part, caller, id, body)

    @api.route(
        "GET", one + "/parts/{sha256}", "Read a part", who="principal", reply=service.PartFiles
    )
    async def get_part(caller: Principal, id: str, sha256: str) -> Json:
        return await in_thread(projects().part, caller, id, sha256)

    @api.route(
        "POST",
        f"{one}/inventories",
        "Add an inventory",
        who="principal",
        reply=event,
        refuses=_WRITES,
    )
    async def add_inventory(caller: Principal, id: str, body: service.NewInventory) -> Json:
        return await in_thread(projects().add_inventory, caller, id, body)

    @api.route(
        "POST",
        f"{one}/repository",
        "Choose a repository",
        who="principal",
        reply=event,
        refuses=_WRITES,
    )
    async def choose_repository(caller: Principal, id: str, body: service.RepositoryChoice) -> Json:
        if (sets := site.settings.repositories_dir) is None:
            raise Refused("not-found", "there are no requirement sets; set DD_REPOSITORIES_DIR")
        sources = harness.snapshot.sources
        return await in_thread(projects().choose_repository, caller, id, body, sources, sets)

    return api.routes
