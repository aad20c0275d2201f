"""Times and time-ordered ids."""

import os
import time
from datetime import UTC, datetime

import orjson


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime | None = None) -> str:
    """RFC 3339 in UTC at a fixed width, so that stamps sort as text."""
    moment = moment.astimezone(UTC) if moment else datetime.now(UTC)
    whole = orjson.dumps(moment, option=orjson.OPT_UTC_Z)[1:-1].decode()  # quicker than isoformat
    return whole if moment.microsecond else whole[:-1] + ".000000Z"


def uuid7() -> str:
    """A UUID version 7 (RFC 9562): 48 bits of milliseconds, then 74 random ones."""
    raw = bytearray((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(10))
    raw[6] = raw[6] & 0x0F | 0x70
    raw[8] = raw[8] & 0x3F | 0x80
    text = raw.hex()
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"
