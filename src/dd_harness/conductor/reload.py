"""Keeps a conductor's snapshot in step with the releases and reloads that the ledger holds."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.jobs import Background, Grouped
from dd_harness.conductor.calling import LATE_ANSWER_S
from dd_harness.conductor.exceptions import record_lapses
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.ledger import manifests
from dd_harness.ledger.feature_kinds import Publication
from dd_harness.ledger.kinds import RELOAD, ActorBody, ActorFacts
from dd_harness.ledger.store import Store

LOOK_EVERY_S = 1.0
"""How soon an idle replica begins to load a change, and one that could not tries again."""

log = logging.getLogger(__name__)


class Behind(Refused):
    """The release in force does not load here. `cause` is for the operator, not for callers."""

    def __init__(self, cause: str) -> None:
        super().__init__("release-unavailable", "this server cannot load the release in force")
        self.cause = cause


class Snapshots:
    """The snapshot in force. Runs under way keep the one that they began with."""

    def __init__(
        self, store: Store, first: Snapshot, load: Callable[[], Snapshot], runs: Background
    ) -> None:
        self.current = first
        self._store = store
        self._load = load
        self._runs = runs
        self._retiring = Background()
        self._in_force = first.in_force
        self._loading = asyncio.Lock()
        self._failed: tuple[int, float, str] | None = None
        """The switch that could not be followed, when, and why."""
        self._due = 0
        """The newest publication that this process knows of without the ledger's word."""
        self._looks = Grouped[None, str | None](self._look_for, Background())

    async def catch_up(self) -> None:
        """Return once every switch made before now is in force here, or raise `Refused`."""
        if self._in_force.shared or self._failed:
            await self.look()

    async def look(self) -> None:
        """Callers share one read of the counter, but not a read that began before they came."""
        if cause := await self._looks.ask(None):
            raise Behind(cause)

    async def follow(self, publication: Publication) -> None:
        """Switch to a publication that this process has just recorded."""
        self._due = max(self._due, manifests.number_of(publication))
        if self._in_force.shared:
            await manifests.remember(self._store, publication)
        await self.look()

    async def keep_looking(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if self._in_force.shared:
                self._due, _ = await asyncio.to_thread(self._store.keys.newest_publication)
            with suppress(HarnessError):  # it is logged where it happens
                await self.catch_up()

    async def reload(self) -> None:
        """Load what is in force again, here alone, or raise and keep the old snapshot."""
        async with self._loading:
            await self._load_again()

    async def _load_again(self) -> None:
        self.swap(await asyncio.to_thread(self._load))
        with suppress(Refused):  # in an outage; reading an exception records its lapse too
            await record_lapses(self._store, self.current.profile)

    def swap(self, snapshot: Snapshot) -> None:
        old, self.current = self.current, snapshot
        self._retiring.spawn(self._retire(old))

    async def close(self) -> None:
        await self._retiring.close()
        await self.current.close()

    async def _retire(self, old: Snapshot) -> None:
        """Close the agents of an old snapshot once nothing can be using them."""
        try:
            await self._runs.wait(None)
            await asyncio.sleep(2 * LATE_ANSWER_S)
        finally:
            await old.close(keeping=self.current)

    async def announce_reload(self, facts: ActorFacts, body: ActorBody) -> None:
        """Have the other replicas do as this one just has."""
        if self._in_force.shared:
            draft = RELOAD.draft({**facts, "counts": {manifests.SWITCHES: 1}}, body)
            before = self._in_force.switches
            await self._store.append(draft)
            if (
                await self._store.counter(manifests.SWITCHES) == before + 1
            ):  # its own, which is done
                self._in_force.switches = max(self._in_force.switches, before + 1)

    async def _look_for(self, callers: list[None]) -> list[str | None]:
        return [await self._looked()] * len(callers)

    async def _looked(self) -> str | None:
        switches = await self._store.counter(manifests.SWITCHES)
        current = switches == self._in_force.switches and self._due <= self._in_force.publication
        if current and not self._failed:
            return None
        if self._failed:
            tried, at, cause = self._failed
            if tried == switches and time.monotonic() < at + LOOK_EVERY_S:
                return cause
        async with self._loading:
            return await self._follow(switches)

    async def _follow(self, switches: int) -> str | None:
        """Why calls must be refused, if they must."""
        try:
            last = await manifests.last_publication(self._store)
            manifest = await manifests.manifest_of(self._store, last)
            if self._in_force.shared:
                await manifests.remember(self._store, last)
        except Refused:  # an outage, which says nothing of what is in force
            raise
        except HarnessError as error:
            return self._fail(switches, error)
        self._in_force.manifest = manifest
        try:
            await self._load_again()
        except HarnessError as error:
            if self.current.release != (manifest.id if manifest else None):
                return self._fail(switches, error)
            log.error("not reloaded, and the old configuration stays: %s", error)
        else:
            log.info("now under %s", self.current.profile.ref)
        self._in_force.switches, self._failed = switches, None
        self._in_force.publication = manifests.number_of(last)
        return None

    def _fail(self, switches: int, error: HarnessError) -> str:
        if not self._failed or self._failed[2] != str(error):
            log.error("calls are refused until what is in force can be loaded: %s", error)
        self._failed = switches, time.monotonic(), str(error)
        return str(error)
