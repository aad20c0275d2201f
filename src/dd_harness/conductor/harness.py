"""The parts of one running harness."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dd_harness.base.jobs import Jobs
from dd_harness.conductor.conductor import Conductor
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.grants import Grants
from dd_harness.conductor.lifetime import Lifetime
from dd_harness.conductor.recovery import Recovery
from dd_harness.conductor.refusals import Refusals
from dd_harness.conductor.reload import Snapshots
from dd_harness.conductor.reviews import Reviews
from dd_harness.conductor.run import Live
from dd_harness.conductor.slots import Slots
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.ledger.store import Store

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas


@dataclass(frozen=True)
class Harness:
    """`build.py` makes them. Routes, commands and evaluations take from here what they need."""

    conductor: Conductor
    store: Store
    snapshots: Snapshots
    live: Live
    slots: Slots
    grants: Grants
    reviews: Reviews
    exceptions: Exceptions
    recovery: Recovery
    refusals: Refusals
    jobs: Jobs
    lifetime: Lifetime
    replicas: "Replicas | None"

    @property
    def snapshot(self) -> Snapshot:
        """The configuration in force."""
        return self.snapshots.current
