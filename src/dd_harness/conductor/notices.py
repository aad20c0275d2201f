"""Tells a webhook of each new referral, and of each that is about to expire.

The waiting runs are the queue, and an entry with a unique key marks each notice as dealt with. So
a restart loses none, and repeats at most the one that was in flight.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import orjson

from dd_harness.base.clock import now, stamp
from dd_harness.base.errors import Refused
from dd_harness.base.jobs import Background, Jobs, LocalJobs
from dd_harness.base.webhooks import Post, Sender
from dd_harness.conductor.pauses import is_paused
from dd_harness.conductor.recorder import REFERRED
from dd_harness.domain.profile import Profile
from dd_harness.ledger import listing
from dd_harness.ledger.feature_kinds import REVIEW_NOTICE
from dd_harness.ledger.record import WAITING, Record
from dd_harness.ledger.store import Query, Row, Store

JOB = "review-notices"
GRACE_S = 3.0
"""How long closing waits for notices under way."""
MAX_WARNING_S = 86400.0
"""The reminder comes when a quarter of the time is left, but no earlier than this."""

_SAYS = {"review.referred": "waits for a steward", "review.expiring": "will expire unless decided"}

log = logging.getLogger(__name__)


class Notices:
    """One notice at a time: a new referral at once, and the rest on a round of the queue."""

    def __init__(
        self,
        store: Store,
        jobs: Jobs,
        profile: Callable[[], Profile],
        webhook: str,
        site_url: str | None,
    ) -> None:
        # A program that ends right after a referral still tells of it. Replicas queue the job.
        self._grace_s = GRACE_S if isinstance(jobs, LocalJobs) else 0
        jobs.define(JOB, self._tell, grace_s=self._grace_s)
        self._store = store
        self._jobs = jobs
        self._profile = profile
        self._webhook = webhook
        self._site_url = site_url
        self._sender = Sender()
        self._deferring = Background()

    async def keep_telling(self) -> None:
        while True:
            await self._defer(None)
            await asyncio.sleep(min(max(self._warning_s / 4, 0.1), 60))

    def hear(self, record: Record) -> None:
        if record.state == WAITING:
            self._deferring.spawn(self._defer(record.id))

    async def close(self) -> None:
        await self._deferring.close(GRACE_S)
        if self._grace_s:
            await self._jobs.close()  # it waits for the notice, which needs the sender
        await self._sender.close()

    @property
    def _warning_s(self) -> float:
        return min(self._profile().review_expires_s / 4, MAX_WARNING_S)

    async def _defer(self, only: str | None) -> None:
        with suppress(Refused):  # the next round finds it
            await self._jobs.defer(JOB, "", only=only)

    async def _tell(self, only: str | None) -> None:
        query = Query(id=only, states=[WAITING], tag=REFERRED)
        async for row in listing.rows(self._store, query, order="oldest"):
            soon = str(row.expires) <= stamp(now() + timedelta(seconds=self._warning_s))
            for event in _SAYS if soon else ("review.referred",):
                key = f"review-notice:{row.id}:{row.expires}:{event}"  # each referral has its own
                if await self._store.holder(key) or not await self._still_waits(row):
                    continue
                if not await self._store.writable():  # unmarked, it would be sent on every round
                    return
                cause = await self._sender.deliver(partial(self._notice, row, event))
                if cause:  # the URL may hold a secret, in its host too
                    log.warning("the webhook was not told of review %s: %s", row.id, cause)
                mark = REVIEW_NOTICE.draft(
                    {"id": row.id, "event": event, "delivered": not cause, "keys": [key]}, {}
                )
                await self._store.append(mark)

    async def _still_waits(self, row: Row) -> bool:
        record = await Record.load(self._store, row.id)
        if record is None or record.state != WAITING or is_paused(record):
            return False
        return record.expires == row.expires and str(row.expires) > stamp()

    async def _notice(self, row: Row, event: str) -> Post:
        url = self._site_url and f"{self._site_url.rstrip('/')}/reviews/{row.id}"
        text = f"A review {_SAYS[event]}: {url or row.id}"
        about = {"invocation_id": row.id, "agent_id": row.agent, "expires_at": row.expires}
        body = orjson.dumps({"event": event, **about, "url": url, "text": text})
        return Post(self._webhook, {"Content-Type": "application/json"}, body)
