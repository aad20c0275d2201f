"""How many runs may be under way at once, and how many may wait."""

from pydantic import Field

from dd_harness.base.config import Section


class Limits(Section):
    max_concurrency: int = Field(1024, ge=1)
    """Runs at once in this server."""
    max_per_principal: int = Field(512, ge=1)
    """Runs of one principal, under way or queued."""
    max_queue: int = Field(128, ge=0)
    """Runs that wait for the server, and that wait for any one agent."""
    queue_timeout_s: float = Field(10, gt=0)
    max_bytes_in_flight: int = Field(48 * 2**20, ge=2**20)
    """What the A2A requests of over 1 MiB may hold together, and likewise the agents' replies."""
    repeat_window_s: float = Field(3600, gt=0, le=10**9)
    """How long after a run has ended the same message is answered by that run."""
