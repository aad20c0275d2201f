"""Wires the routes to a conductor, and serves them until the process is told to stop."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from dd_harness.audit import retention
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.jobs import Background
from dd_harness.base.urls import is_loopback, url_of
from dd_harness.build import build_harness, gaps, idle_terms, tell_of_reviews
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent, AgentFailed
from dd_harness.domain.principal import Identity, Principal
from dd_harness.ledger.runs_directory import note_address
from dd_harness.settings import Settings
from dd_harness.transport import grants, replicas
from dd_harness.transport.a2a.routes import a2a_routes
from dd_harness.transport.http import GRANT_PATH, FreeingRoom, Site, problem_response
from dd_harness.transport.identity import build_identity
from dd_harness.transport.listener import OwnSiteOnly, Server, listen
from dd_harness.transport.local_access import MarkRemote
from dd_harness.transport.logs import Log
from dd_harness.transport.mcp.routes import mcp_routes
from dd_harness.transport.metrics import Traffic
from dd_harness.transport.rest import (
    admin,
    evaluations,
    feedback,
    profile,
    projects,
    releases,
    reviews,
    runs,
    sources,
)
from dd_harness.transport.rest.status import metrics_routes, public_routes, whoami_routes
from dd_harness.transport.tracing import export_traces
from dd_harness.workbench import files, sign_in
from dd_sdk.documents import Json

log = logging.getLogger(__name__)


def build_app(site: Site, traffic: Traffic | None = None, *, workbench: bool = False) -> Starlette:
    site.harness.grants.url = (site.settings.grant_url or site.url).rstrip("/") + GRANT_PATH
    groups = [
        a2a_routes,
        mcp_routes,
        profile.catalogue_routes,
        grants.source_routes,
        grants.model_routes,
        public_routes,
        runs.routes,
        admin.routes,
        projects.routes,
        reviews.routes,
        whoami_routes,
    ]
    groups += [
        releases.routes,
        evaluations.routes,
        feedback.routes,
        runs.overview_routes,
        profile.routes,
        sources.routes,
        replicas.routes,
    ]
    routes = [route for group in groups for route in group(site)]
    if workbench:
        routes += [*sign_in.routes(site), *files.routes()]
    app = Starlette(routes=[*routes, *metrics_routes(site, traffic or Traffic())])
    app.add_middleware(FreeingRoom)
    for status in (404, 405):
        app.add_exception_handler(status, _no_such_route)
    app.router.redirect_slashes = False  # a redirect would be built from the request's Host
    return app


async def serve(
    settings: Settings,
    host: str,
    port: int,
    run_log: Log,
    *,
    workbench: bool = False,
    identity: Identity | None = None,
) -> None:
    for required in ("profile", "agents", "sources", "runs"):
        settings.path(required)
    _keep_the_heap_small()
    is_open = not settings.oidc_issuer
    async with AsyncExitStack() as stack:
        identity = identity or build_identity(settings)
        stack.push_async_callback(identity.close)
        if is_open and not (is_loopback(host) or settings.trusted_network):
            cause = f"nobody signs in, so all who reach {host} would act as {settings.principal_id}"
            remedy = "set oidc_issuer or, if all who can reach it may, trusted_network: true"
            raise HarnessError(cause, f"{remedy} (DD_TRUSTED_NETWORK)")
        # Notices link to the server's address, so they begin once that is known.
        harness = build_harness(settings.model_copy(update={"review_webhook": None}))
        stack.push_async_callback(harness.conductor.close, 0)
        listener = stack.enter_context(listen(host, port))
        local = url_of(host, listener.getsockname()[1])
        url = (settings.harness_url or local).rstrip("/")
        tell_of_reviews(harness, settings.review_webhook, url)
        traffic, background = Traffic(), Background()
        stack.push_async_callback(background.close)
        site = Site(harness, identity, url, settings)
        app: ASGIApp = build_app(site, traffic, workbench=workbench)
        if harness.replicas:
            reached_at = settings.replica_url or harness.replicas.address_of(listener)
            harness.replicas.roster.url = reached_at.rstrip("/")
            log.info("this is replica %s, at %s for the others", harness.replicas.name, reached_at)
            app = replicas.GrantRelay(app, site)
        else:
            note_address(settings.path("runs"), local)
        own = [url, settings.grant_url, settings.replica_url]
        if is_open:
            app = MarkRemote(app, settings)
        guarded = OwnSiteOnly(app, own, loopback=is_loopback(host), signed_in=not is_open)
        server = Server(guarded, settings, traffic)
        server.fit_file_limit()
        harness.lifetime.attach(hear=run_log.hear)
        export_traces(harness)
        if settings.retention:
            retention.enforce(harness, settings.path("runs"), settings.retention)
        _obey_signals(server, harness, settings, background)
        await harness.lifetime.start()
        _warn(settings, host)
        _look_over(harness, background)
        gc.collect()
        gc.freeze()
        # A call makes thousands of short-lived objects and few cycles. The middle generation stays
        # small, since nothing interrupts its collection.
        gc.set_threshold(20_000, 1, 40)
        sys.setswitchinterval(0.001)  # how long each system call waits for a busy thread
        log.info("serving on %s under %s", local, harness.snapshot.profile.ref)
        if workbench:
            log.info("the workbench is at %s/workbench/", url)
        await server.serve([listener])
    log.info("stopped")


@asynccontextmanager
async def serving_grants(harness: Harness, settings: Settings) -> AsyncIterator[None]:
    """For a command that calls agents with no server: take their grants, and only those."""
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        passing = settings.model_copy(update={"grant_url": None})
        app = build_app(Site(harness, _Nobody(), url, passing))
        server = Server(OwnSiteOnly(app, [url], loopback=True), passing, Traffic())
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        return problem_response(Refused("not-found", "there is no such route"))
    response = problem_response(Refused("wrong-method", "this route takes another method"))
    response.headers.update(error.headers or {})
    return response


class _Nobody:
    async def authenticate(self, token: str | None) -> Principal:
        raise Refused("unauthenticated", "this address takes only grants")

    def security_schemes(self) -> Json:
        return {}

    async def close(self) -> None:
        """Nothing is open."""


_MALLOC = {
    "MALLOC_ARENA_MAX": (-8, 1),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**24),
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**24),
}
"""glibc's variables, each with its number for `mallopt` and the value that holds if it is unset."""


def _keep_the_heap_small() -> None:
    """Else glibc gives each thread a heap, and keeps more of what is freed as bodies get larger."""
    if platform.libc_ver()[0] == "glibc":
        for variable in _MALLOC.keys() - os.environ.keys():
            ctypes.CDLL(None).mallopt(*_MALLOC[variable])


def _obey_signals(
    server: Server, harness: Harness, settings: Settings, background: Background
) -> None:
    loop = asyncio.get_running_loop()
    for signum in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(
            signum, lambda: background.spawn(_stop(server, harness, settings.shutdown_grace_s))
        )
    loop.add_signal_handler(signal.SIGHUP, lambda: background.spawn(_reload(harness, background)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


async def _stop(server: Server, harness: Harness, grace_s: float) -> None:
    """The port stays open while runs drain, since their agents still call back on it."""
    under_way = len(harness.live.runs)
    if harness.lifetime.closing:
        log.info("stopping at once: %d runs are interrupted", under_way)
    else:
        log.info("stopping: %d runs are under way, and have %g s to end", under_way, grace_s)
    await harness.lifetime.drain(0 if harness.lifetime.closing else grace_s)
    server.should_exit = True


async def _reload(harness: Harness, background: Background) -> None:
    try:
        await harness.conductor.reload()
    except HarnessError as error:
        log.error("not reloaded, and the old configuration stays: %s", error)
    else:
        log.info("reloaded under %s", harness.snapshot.profile.ref)
        _look_over(harness, background)


def _warn(settings: Settings, host: str) -> None:
    if not settings.oidc_issuer and (settings.is_public or not is_loopback(host)):
        log.warning(
            "the server is unauthenticated and %s is not loopback: anyone who reaches it acts as "
            "%s, with no role; set DD_OIDC_ISSUER",
            settings.harness_url if settings.is_public else host,
            settings.principal_id,
        )


def _look_over(harness: Harness, background: Background) -> None:
    for warning in harness.snapshot.warnings():
        log.warning("%s", warning)
    background.spawn(_greet_all(harness.snapshot))


async def _greet_all(snapshot: Snapshot) -> None:
    agents = [one for one in snapshot.permitted() if not getattr(one.options, "disabled", False)]
    found = zip(agents, await asyncio.gather(*map(_greet, agents)), strict=True)
    cards = {agent.name: card for agent, card in found if card}
    for warning in (*idle_terms(snapshot, cards), *gaps(snapshot, cards)):
        log.warning("%s", warning)


async def _greet(agent: Agent) -> Card | None:
    try:
        return await agent.card()
    except AgentFailed as failed:
        cause = (failed.failure.found or {}).get("error", failed)
        log.warning("%r is unavailable, and will be used once it is up: %s", agent.name, cause)
        return None
