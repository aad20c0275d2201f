"""Why a run ends without an answer, or waits for a steward."""

from dataclasses import dataclass
from datetime import datetime

from dd_sdk.documents import Json


@dataclass(frozen=True)
class Failure:
    """Why a run ends without an answer. `detail` is the harness's own text, for the caller."""

    slug: str
    detail: str
    acted: bool = False
    """The agent may have acted."""
    found: Json | None = None
    """What the agent said, or where it is, for stewards only."""
    instead: str | None = None
    """The way forward, where a denial leaves one."""


@dataclass(frozen=True)
class Referral:
    """Why a run waits for a steward, and until when."""

    reason: str
    expires: datetime
    stage: str
    grounds: tuple[str, ...]
