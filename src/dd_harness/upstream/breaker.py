"""A circuit breaker: stops calling a server that keeps failing, and probes until it is back."""

import logging
import time
from collections.abc import Callable, Hashable
from typing import Literal

from pydantic import Field

from dd_harness.base.config import Section

log = logging.getLogger(__name__)


class BreakerOptions(Section):
    failures: int = Field(5, ge=0, le=1_000_000)
    """Failed calls in a row that open the circuit. 0 turns it off."""
    open_s: float = Field(1, gt=0, le=86400)
    """While it is open, one call in this many seconds passes as a probe."""


class Breaker:
    def __init__(
        self, name: str, options: BreakerOptions, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._name = name
        self._options = options
        self._clock = clock
        self._failures = 0
        self._callers: set[Hashable] = set()
        """Those whose inputs may have caused the failures in a row. Each counts once."""
        self._probe_at: float | None = None
        """When the next call may pass. `None` while the circuit is closed."""
        self._period = 0
        """Grows as the circuit opens or closes, which outdates the calls then under way."""

    @property
    def state(self) -> Literal["closed", "open", "half-open"]:
        """Half-open: the next call will pass, as a probe."""
        if self._probe_at is None:
            return "closed"
        return "open" if self.wait_s else "half-open"

    @property
    def wait_s(self) -> float:
        return 0 if self._probe_at is None else max(self._probe_at - self._clock(), 0)

    def admit(self) -> int | None:
        """A ticket for one call, to be reported once, or `None` while the circuit is open."""
        if self._probe_at is not None:
            if self.wait_s:
                return None
            # One probe in each interval, so that one that hangs does not hold the circuit open.
            self._probe_at = self._clock() + self._options.open_s
        return self._period

    def outdated(self, ticket: int) -> bool:
        """Whether the circuit has opened since this call passed, and is still open."""
        return ticket != self._period and self._probe_at is not None

    def report(self, ticket: int, healthy: bool | None, caller: Hashable = None) -> None:
        """`None`: the call showed nothing either way. `caller`: whose input may be at fault."""
        if ticket != self._period:
            return
        if healthy is False and caller in self._callers:
            healthy = None
        if healthy:
            self.close()
        elif self._probe_at is not None:
            self._probe_at = self._clock() + (0 if healthy is None else self._options.open_s)
        elif healthy is False:
            self._count(caller)

    def close(self) -> None:
        """The server has shown that it is there."""
        self._failures, self._callers = 0, set()
        if self._probe_at is not None:
            log.info("%r answers again; its circuit is closed", self._name)
            self._probe_at, self._period = None, self._period + 1

    def _count(self, caller: Hashable) -> None:
        self._failures += 1
        if caller is not None and self._options.failures:
            self._callers.add(caller)
        if 0 < self._options.failures <= self._failures:
            log.warning(
                "%r failed %d calls in a row; its circuit is open", self._name, self._failures
            )
            self._probe_at, self._period = self._clock() + self._options.open_s, self._period + 1
