"""How long to wait before sending a request again. Whether that is safe is the sender's to say."""

import asyncio
import random
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic import Field

from dd_harness.base.clock import now
from dd_harness.base.config import Section

REFUSED = frozenset({429, 503})
"""HTTP statuses by which a server says that it did nothing, and may be asked again."""
LOST = frozenset({502, 504})
"""Those by which a proxy says that it does not know what became of the request."""


class Retry(Section):
    attempts: int = Field(3, ge=1, le=10)
    """How often one request is sent at most."""
    first_wait_s: float = Field(0.1, ge=0, le=60)
    """The first wait. It doubles each time, less up to half at random."""
    max_wait_s: float = Field(5, ge=0, le=600)
    """Where the doubling stops."""

    async def wait(
        self,
        attempt: int,
        deadline: float,
        asked_s: float | None = None,
        stopped: asyncio.Future[Any] | None = None,
    ) -> bool:
        """Wait after failed attempt number `attempt`, and say whether another is to follow.

        None follows once `stopped` is done. A wait that would reach `deadline`, which is on the
        event loop's clock, is not begun.
        """
        # Jitter, so that callers who failed together do not come back together.
        own = min(self.first_wait_s * 2 ** (attempt - 1), self.max_wait_s) * random.uniform(0.5, 1)
        pause, loop = max(own, asked_s or 0), asyncio.get_running_loop()
        if attempt >= self.attempts or loop.time() + pause >= deadline:
            return False
        stopped = stopped or loop.create_future()
        await asyncio.wait([stopped], timeout=pause)
        return not stopped.done() and loop.time() < deadline


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply's `Retry-After` asks for, given as a number or as a date."""
    given = headers.get("retry-after", "").strip()
    if given.isascii() and given.replace(".", "", 1).isdigit():
        return float(given)
    if until := _date(given):
        # By the server's own clock where it shows it, since ours may differ.
        return max((until - (_date(headers.get("date", "")) or now())).total_seconds(), 0)
    return None


def _date(text: str) -> datetime | None:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
