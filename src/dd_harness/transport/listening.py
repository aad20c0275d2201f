"""The HTTP server: uvicorn, with limits on its connections and with signals left to its owner."""

import asyncio
import logging
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from dd_harness.errors import HarnessError
from dd_harness.settings import Settings
from dd_harness.telemetry.metrics import Traffic
from dd_harness.transport.connections import Connection, Connections
from dd_harness.transport.edge import Edge

BACKLOG = 4096
LAST_EVENTS_S = 0.5
"""Once runs have ended: how long streams have to say so, before they are ended."""
LAST_REPLIES_S = 3.0
"""Likewise, how long callers have to read their replies."""

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, traffic: Traffic) -> None:
        self.connections = Connections(settings, traffic)
        self._edge = Edge(app, traffic)
        protocol: Any = partial(Connection, self.connections)
        config = uvicorn.Config(
            self._edge,
            http=protocol,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",  # its warnings are one for each malformed request
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=round(settings.client_timeout_s) + 60,  # the sweep comes first
            timeout_graceful_shutdown=round(LAST_REPLIES_S) + 2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # a tick is 0.1 s
            self.connections.sweep()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(LAST_EVENTS_S, self._edge.end_streams)
        loop.call_later(LAST_REPLIES_S, self.connections.abort)
        await super().shutdown(sockets)

    def fit_file_limit(self) -> None:
        """Raise the soft limit, and leave half of the files for agents, models and the ledger."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft == resource.RLIM_INFINITY:
            return
        wanted = 2 * self.connections.limit
        for files in (wanted, hard):  # the second is all that the system allows, if that is less
            with suppress(ValueError, OSError):
                if soft < files <= wanted:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
                    soft = files
        if soft < wanted:
            self.connections.limit = soft // 2
            said = "the limit of %d open files allows %d connections; raise it to %d (ulimit -n)"
            log.warning(said, soft, soft // 2, wanted)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise HarnessError(
            f"cannot listen on {host}:{port} ({error})", "try another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
