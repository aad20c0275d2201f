"""The two ways in which `dd-harness project` reaches projects: directly, or by a server."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel

from dd_harness.cli import ledger
from dd_harness.cli.remote import Remote
from dd_harness.cli.shared import settings_from
from dd_harness.cli.source_import import cache_of
from dd_harness.policy.profile import Profile
from dd_harness.projects import shapes
from dd_harness.projects.library import NoProject
from dd_harness.projects.log import Broken
from dd_harness.runs.listing import Paging
from dd_harness.settings import Settings, open_projects
from dd_harness.sources.library import Sources
from dd_harness.store.protocol import Reader
from dd_sdk.documents import Json


def access(url: str | None, config: Path | None) -> "Local | Served":
    return Served(Remote(url)) if url else Local(settings_from(config))


class Local:
    """Needs no lock on the ledger, so it works beside a running server."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._projects = open_projects(settings)
        who = asyncio.run(ledger.signed_in(settings)) if settings.oidc_issuer else None
        who = who or ledger.operator(settings)
        self._me = Profile.load(settings.profile).with_roles(who) if settings.profile else who

    def create(self, asked: shapes.NewProject) -> Json:
        return self._projects.create(self._me, asked)

    def page(self, paging: Paging) -> Json:
        return self._projects.page(self._me, paging)

    def describe(self, project: str, asked: shapes.NewFields) -> Json:
        sources = Sources()
        with cache_of(self._settings) as cache:
            if "licence" in asked.fields and self._settings.sources:
                sources = Sources.load(self._settings.sources, cache)
            return self._projects.describe(self._me, project, asked, sources)

    def add_part(self, project: str, asked: shapes.NewPart) -> Json:
        return self._projects.add_part(self._me, project, asked)

    def part(self, project: str, digest: str) -> Json:
        return self._projects.part(self._me, project, digest)

    def add_inventory(self, project: str, asked: shapes.NewInventory) -> Json:
        return self._projects.add_inventory(self._me, project, asked)

    def choose_repository(self, project: str, asked: shapes.RepositoryChoice) -> Json:
        sets = self._settings.path("repositories_dir")
        with cache_of(self._settings) as cache:
            sources = Sources.load(self._settings.path("sources"), cache)
            return self._projects.choose_repository(self._me, project, asked, sources, sets)

    def show(self, project: str) -> Json:
        return self._with_ledger(lambda runs: self._projects.show(self._me, project, runs))

    def history(self, project: str, kept: shapes.KeptHead) -> Json:
        try:
            return self._with_ledger(lambda r: self._projects.history(self._me, project, kept, r))
        except Broken as broken:
            return {
                "verified": False,
                "findings": [broken.finding],
                "events": [],
                "runs_checked": 0,
            }

    def _with_ledger(self, work: Callable[[Reader | None], Awaitable[Json]]) -> Json:
        async def without() -> Json:
            return await work(None)

        settings = self._settings
        try:
            if ledger.is_at_hand(settings):
                return ledger.reading(settings, work)
            return asyncio.run(without())
        except NoProject as error:
            raise Broken(error.damage) if error.damage else error from None


class Served:
    def __init__(self, server: Remote) -> None:
        self._server = server

    def create(self, asked: shapes.NewProject) -> Json:
        return self._post("/projects", asked)

    def page(self, paging: Paging) -> Json:
        return self._get("/projects", paging)

    def describe(self, project: str, asked: shapes.NewFields) -> Json:
        return self._post(f"{_path(project)}/fields", asked)

    def add_part(self, project: str, asked: shapes.NewPart) -> Json:
        return self._post(f"{_path(project)}/parts", asked)

    def part(self, project: str, digest: str) -> Json:
        return self._get(f"{_path(project)}/parts/{digest}")

    def add_inventory(self, project: str, asked: shapes.NewInventory) -> Json:
        return self._post(f"{_path(project)}/inventories", asked)

    def choose_repository(self, project: str, asked: shapes.RepositoryChoice) -> Json:
        return self._post(f"{_path(project)}/repository", asked)

    def show(self, project: str) -> Json:
        return self._get(_path(project))

    def history(self, project: str, kept: shapes.KeptHead) -> Json:
        return self._get(f"{_path(project)}/events", kept)

    def _get(self, path: str, query: BaseModel | None = None) -> Json:
        return dict(self._server.get(path, query.model_dump() if query else None))

    def _post(self, path: str, body: BaseModel) -> Json:
        return dict(self._server.post(path, body.model_dump(exclude_defaults=True)))


def _path(project: str) -> str:
    if not project.strip("./"):  # an unset variable, say, which would name another route
        raise NoProject(project)
    return f"/projects/{quote(project, safe='', errors='replace')}"
