"""Counts the calls that were refused before they made a run, so that a report has them too."""

import asyncio
from collections import Counter

from dd_harness.base.clock import stamp
from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal
from dd_harness.ledger.feature_kinds import REFUSALS
from dd_harness.ledger.store import Store
from dd_harness.ledger.view import owner_of, tenant_of

EVERY_S = 5
"""How often they are written. So callers who are not signed in cannot fill the ledger."""

_NOBODY = Principal("", "")


class Refusals:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts = Counter[tuple[str, str, str, str, str]]()

    def count(self, refused: Refused, caller: Principal | None, agent: str = "") -> None:
        """`agent` is one that exists. What a caller makes up is not for the ledger's facts."""
        keys = self._store.keys
        owner = owner_of(keys, caller) if caller else ""
        second = f"{stamp()[:19]}.000000Z"
        self._counts[second, tenant_of(keys, caller or _NOBODY), agent, owner, refused.slug] += 1

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(EVERY_S)
            await asyncio.shield(self.write())

    async def write(self) -> None:
        """While the ledger cannot be written, the counts wait."""
        if not self._counts:
            return
        counts, self._counts = self._counts, Counter()
        names = "started", "tenant", "agent", "owner", "problem"
        tallies = [dict(zip(names, key, strict=True), refused=n) for key, n in counts.items()]
        try:
            await self._store.append(REFUSALS.draft({"tallies": tallies}, {}))
        except Refused:
            self._counts += counts
