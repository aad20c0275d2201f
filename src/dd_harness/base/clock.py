"""Times, and ids that are random or in order of time."""

import functools
import os
import re
import time
from datetime import UTC, datetime, timedelta

import orjson

_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))
_UNITS = {"s": 1, "h": 3600, "d": 86400, "w": 7 * 86400}
_MAX_AGE_S = 200 * 365 * 86400

_drawn: list[str] = []
os.register_at_fork(after_in_child=_drawn.clear)


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime | None = None) -> str:
    """RFC 3339 in UTC at a fixed width, so that stamps sort as text."""
    if moment is None:
        seconds, micro = divmod(time.time_ns() // 1000, 1_000_000)
        return f"{_second(seconds)}.{str(micro).zfill(6)}Z"
    moment = moment.astimezone(UTC)
    whole = orjson.dumps(moment, option=orjson.OPT_UTC_Z)[1:-1].decode()  # quicker than isoformat
    return whole if moment.microsecond else whole[:-1] + ".000000Z"


def age_of(text: str) -> timedelta:
    """Raises `ValueError`. There is no `m`, which could be minutes or months."""
    found = re.fullmatch(r"([0-9]{1,10}) ?([shdw])", text.strip().lower())
    if not found or (seconds := int(found[1]) * _UNITS[found[2]]) > _MAX_AGE_S:
        raise ValueError(f"{text[:40]!r} is no age; give one such as 12h, 90d or 52w")
    return timedelta(seconds=seconds)


def random_hex() -> str:
    """128 random bits. A call needs six such, so the system is asked for many at once."""
    while True:
        try:
            return _drawn.pop()
        except IndexError:
            _drawn.extend(os.urandom(4096).hex(" ", 16).split())


def uuid7() -> str:
    """A UUID version 7 (RFC 9562): 48 bits of milliseconds, then 74 random ones."""
    at, rest = (time.time_ns() // 1_000_000).to_bytes(6).hex(), random_hex()
    return f"{at[:8]}-{at[8:]}-7{rest[:3]}-{_VARIANT[rest[3]]}{rest[4:7]}-{rest[7:19]}"


@functools.lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
