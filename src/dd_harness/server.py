"""Wires the routes to a conductor, and serves them until the process is told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.background import Background
from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError, Refused
from dd_harness.identity.principal import Principal
from dd_harness.settings import Settings, build_conductor, build_identity
from dd_harness.store.lock import note_address
from dd_harness.transport import (
    a2a,
    admin,
    catalogue,
    chat,
    grants,
    projects,
    public,
    reading,
    reviews,
    whoami,
)
from dd_harness.transport.http import GRANT_PATH, Site, problem_response
from dd_harness.urls import is_loopback
from dd_sdk.documents import Json

log = logging.getLogger(__name__)


def build_app(site: Site) -> Starlette:
    site.conductor.grants.url = (site.settings.grant_url or site.url).rstrip("/") + GRANT_PATH
    groups = (a2a, catalogue, grants, chat, public, reading, admin, projects, reviews, whoami)
    app = Starlette(routes=[route for group in groups for route in group.routes(site)])
    for status in (404, 405):
        app.add_exception_handler(status, _no_such_route)
    app.router.redirect_slashes = False  # a redirect would be built from the request's Host
    return app


async def serve(settings: Settings, host: str, port: int) -> None:
    for required in ("profile", "agents", "sources", "runs"):
        settings.path(required)
    async with AsyncExitStack() as stack:
        identity = build_identity(settings)
        stack.push_async_callback(identity.close)
        conductor = build_conductor(settings)
        stack.push_async_callback(conductor.close, 0)
        listener = stack.enter_context(listen(host, port))
        local = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        url = (settings.harness_url or local).rstrip("/")
        app = build_app(Site(conductor, identity, url, settings))
        note_address(settings.path("runs"), local)
        await conductor.__aenter__()
        background = Background()
        stack.push_async_callback(background.close)
        _warn(settings, host)
        _look_over(conductor, background)
        server = Server(app)
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(
                signum, lambda: background.spawn(_stop(server, conductor, settings))
            )
        asyncio.get_running_loop().add_signal_handler(
            signal.SIGHUP, lambda: background.spawn(_reload(conductor, background))
        )
        log.info("serving on %s under %s", local, conductor.snapshot.profile.ref)
        await server.serve([listener])
    log.info("stopped")


@asynccontextmanager
async def serving_grants(conductor: Conductor, settings: Settings) -> AsyncIterator[None]:
    """For a command that calls agents with no server: take their grants, and only those."""
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = build_app(
            Site(conductor, _Nobody(), url, settings.model_copy(update={"grant_url": None}))
        )
        server = Server(app)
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


class Server(uvicorn.Server):
    """Uvicorn, with signals left to its owner."""

    def __init__(self, app: Starlette) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise HarnessError(
            f"cannot listen on {host}:{port} ({error})", "try another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _stop(server: Server, conductor: Conductor, settings: Settings) -> None:
    """The port stays open while runs drain, since their agents still call back on it."""
    log.info("stopping: %d runs are under way", len(conductor.live.runs))
    await conductor.drain(settings.shutdown_grace_s)
    server.should_exit = True


async def _reload(conductor: Conductor, background: Background) -> None:
    try:
        await conductor.reload()
    except HarnessError as error:
        log.error("not reloaded, and the old configuration stays: %s", error)
    else:
        log.info("reloaded under %s", conductor.snapshot.profile.ref)
        _look_over(conductor, background)


def _warn(settings: Settings, host: str) -> None:
    if not settings.oidc_issuer and not is_loopback(host):
        log.warning(
            "the server is unauthenticated and %s is not loopback: anyone who reaches it acts as "
            "%s; set DD_OIDC_ISSUER",
            host,
            settings.principal_id,
        )


def _look_over(conductor: Conductor, background: Background) -> None:
    for warning in conductor.snapshot.warnings():
        log.warning("%s", warning)
    for agent in conductor.snapshot.permitted():
        if not getattr(agent.options, "disabled", False):
            background.spawn(_greet(agent))


async def _greet(agent: Agent) -> None:
    try:
        await agent.card()
    except AgentFailed as failed:
        cause = (failed.failure.found or {}).get("error", failed)
        log.warning("%r is unavailable, and will be used once it is up: %s", agent.name, cause)
