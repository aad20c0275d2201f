"""How many runs may be under way at once, and how many may wait."""

from pydantic import Field

from dd_harness.base.config import Section


class Limits(Section):
    max_concurrency: int = Field(1024, ge=1)
    """Runs at once in this server. Further calls are queued."""
    max_per_principal: int = Field(512, ge=1)
    """Runs of one principal, under way or queued. Beyond it a call gets 429."""
    max_queue: int = Field(128, ge=0)
    """Calls that may wait for the server, and for any one agent. Beyond it a call gets 503."""
    queue_timeout_s: float = Field(10, gt=0)
    """How long a call may wait in a queue before it gets 503."""
    max_bytes_in_flight: int = Field(32 * 2**20, ge=2**20)
    """What the large bodies of one kind may hold together, and again their parsed values. Further
    ones wait: a request for 120 s before a 503, and a reply until its deadline."""
    repeat_window_s: float = Field(3600, gt=0, le=10**9)
    """How long after a run has ended the same message is answered by that run."""
