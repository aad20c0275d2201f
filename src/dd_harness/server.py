"""Wires the routes to a conductor, and serves them until the process is told to stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

import uvicorn
from starlette.applications import Starlette

from dd_harness.agents.events import Agent, AgentFailed
from dd_harness.background import Background
from dd_harness.conductor import Conductor
from dd_harness.errors import HarnessError
from dd_harness.settings import Settings, build_conductor, build_identity
from dd_harness.store.lock import note_address
from dd_harness.transport import a2a, admin, public, reading
from dd_harness.transport.http import Site
from dd_harness.urls import is_loopback

log = logging.getLogger(__name__)


def build_app(site: Site) -> Starlette:
    app = Starlette(
        routes=[*a2a.routes(site), *public.routes(site), *reading.routes(site), *admin.routes(site)]
    )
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
        background.spawn(_greet(agent))


async def _greet(agent: Agent) -> None:
    try:
        await agent.card()
    except AgentFailed as failed:
        cause = (failed.failure.found or {}).get("error", failed)
        log.warning("%r is unavailable, and will be used once it is up: %s", agent.name, cause)
