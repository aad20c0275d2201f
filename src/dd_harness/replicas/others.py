"""What one replica knows of the runs that the others hold."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING

import orjson
from pydantic import SecretStr

from dd_harness import outbound
from dd_harness.agents.output import Output
from dd_harness.replicas import updates
from dd_harness.replicas.peers import RUNS_PATH, Peers, Unreachable
from dd_harness.replicas.queue import DatabaseJobs
from dd_harness.replicas.roster import BEATS, Roster
from dd_harness.runs.record import WORKING, Record
from dd_harness.store.postgres.database import Database
from dd_harness.urls import url_of

if TYPE_CHECKING:
    from dd_harness.store.postgres.writing import PostgresStore

GLANCE_S = 1.0
"""How long `GetTask` waits for a working run's output, before it answers without."""
CANCEL_S = 3.0
"""How long the holder has to end a run, before it is ended over its head."""
MAX_RELAYED_BYTES = 2**30

log = logging.getLogger(__name__)


class Replicas:
    """A working run is held by the replica that last marked it so, for as long as that lives."""

    def __init__(self, store: "PostgresStore", url: SecretStr, timeout_s: float) -> None:
        self.name = store.replica
        self._store = store
        self._database = Database(url)  # its own, so that no heartbeat queues behind callers
        self.jobs = DatabaseJobs(self._database, self.name, timeout_s / BEATS)
        self.roster = Roster(self._database, self.jobs, store.keys, self.name, timeout_s)
        self.peers = Peers(self.roster, store.keys)
        self.present = self.roster.join
        self.holds = self.roster.lives

    async def close(self) -> None:
        await self.roster.leave()
        await self.peers.close()
        await self._database.close()

    def address_of(self, listener: socket.socket) -> str:
        """A server on every interface is reached by the one on which it reaches the database."""
        host, port = listener.getsockname()[:2]
        if ip_address(host).is_unspecified:
            with (
                self._database.connect() as connection,
                socket.socket(fileno=os.dup(connection.fileno())) as end,
            ):
                loopback = "::1" if ":" in host else "127.0.0.1"
                host = end.getsockname()[0] if end.family == listener.family else loopback
            if ip_address(host).is_loopback:
                log.warning("replicas on other machines cannot reach %s; set DD_REPLICA_URL", host)
        return url_of(host, port)

    async def held_elsewhere(self, record: Record) -> bool:
        name = record.facts.get("replica")
        if record.state != WORKING or name is None or not await self.holds(name):
            return False
        # A step goes with its workflow, which may have left a replica that lives on.
        flow = "step" in record.facts and await Record.load(self._store, record.facts["parent"])
        return not (flow and flow.state == WORKING and flow.facts.get("replica") == self.name)

    async def for_another(self, record: Record) -> bool:
        """Whether it is another replica's business to recover the run, or to let it expire."""
        ours = record.facts.get("replica") == self.name
        return (self.roster.stands_back and not ours) or await self.held_elsewhere(record)

    async def not_held_elsewhere(self) -> list[tuple[str, int]]:
        """The id and version of each working run that is this replica's, or nobody's."""
        return await self._store.working(except_of=list(self.roster.others))

    async def listen(self, record: Record, hear: Callable[[updates.Released], bool]) -> None:
        """Pass on a run's output from the replica that holds it, while `hear` wants more."""
        if not await self.held_elsewhere(record):
            return
        with suppress(Unreachable, outbound.TooLarge):
            async with (
                self._ask(record, "GET") as reply,
                aclosing(outbound.sse_data(reply, MAX_RELAYED_BYTES)) as events,
            ):
                async for event in events:
                    if not hear(updates.read(orjson.loads(event))):
                        return

    async def shown(self, record: Record) -> Output | None:
        """What a run that another replica holds has released so far."""
        heard: list[updates.Released] = []

        def only_the_first(released: updates.Released) -> bool:
            heard.append(released)
            return False

        with suppress(TimeoutError):
            async with asyncio.timeout(GLANCE_S):
                await self.listen(record, only_the_first)
        return next((first for first in heard if isinstance(first, Output)), None)

    async def cancel(self, record: Record) -> None:
        """The holder can tell the agent, and has what it witnessed. The ledger shows if it did."""
        with suppress(TimeoutError, Unreachable):
            async with asyncio.timeout(CANCEL_S), self._ask(record, "DELETE"):
                pass

    def _ask(self, record: Record, method: str) -> AbstractAsyncContextManager[outbound.Response]:
        name = record.facts["replica"]
        headers = {"Authorization": f"Bearer {self.peers.pass_for(name, method, record.id)}"}
        return self.peers.ask(name, method, f"{RUNS_PATH}/{record.id}", headers)
