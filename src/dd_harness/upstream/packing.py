"""Keeps the large values of a message out of the MCP SDK, which gets a token for each.

The SDK validates and copies every value several times, in calls that nothing can interrupt. Its
server also leaves each reply in a cycle, until the garbage collector comes by. It has no need to
look inside a tool's arguments, its structured result or a long text.
"""

import itertools
import re
import secrets
from contextvars import ContextVar
from typing import Any

import orjson

from dd_harness.base.room import Share
from dd_sdk.documents import Json

_MARK = secrets.token_hex(16)
_TOKEN = re.compile(
    rb'[\[{]\s*"%b"\s*[:,]\s*(\d+)\s*[\]}]|"%b:(\d+)"' % (_MARK.encode(), _MARK.encode())
)
_MAX_MEMBERS = 100
_LONG = 2**12
_NUMBERS = itertools.count()
"""Of all exchanges, so that a token which strays into another is an error, and no wrong value."""


def has_tokens(written: bytes) -> bool:
    return _MARK.encode() in written


class Parcels(dict[int, Any]):
    """The values that were taken out of one exchange. A token has the type of its value."""

    def packed(self, value: Any) -> Any:
        """Its tables. A text or a number stays, since a header may mirror it."""
        if isinstance(value, dict) and len(value) <= _MAX_MEMBERS:
            return {name: self.packed(member) for name, member in value.items()}
        if not isinstance(value, dict | list):
            return value
        return {_MARK: self._keep(value)} if isinstance(value, dict) else [_MARK, self._keep(value)]

    def packed_result(self, result: Json) -> Json:
        """The blocks of its content keep their shape, for the SDK to check."""
        said = {name: result[name] for name in ("content", "structuredContent") if name in result}
        if "structuredContent" in said:
            said["structuredContent"] = self.packed(said["structuredContent"])
        return result | {name: self._without_texts(value) for name, value in said.items()}

    def unpacked(self, written: bytes) -> bytes:
        """JSON with whatever was packed in it put back. Raises `KeyError` for what is not here."""
        if not has_tokens(written):
            return written
        return _TOKEN.sub(lambda found: orjson.dumps(self[int(found[1] or found[2])]), written)

    def _without_texts(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._without_texts(member) for name, member in value.items()}
        if isinstance(value, list):
            return [self._without_texts(item) for item in value]
        is_long = isinstance(value, str) and len(value) > _LONG
        return f"{_MARK}:{self._keep(value)}" if is_long else value

    def _keep(self, value: Any) -> int:
        self[number := next(_NUMBERS)] = value
        return number


IN_HAND = ContextVar[tuple[Share | None, Parcels | None]]("call", default=(None, None))
"""Those of the call in hand. The SDK sends each request in its sender's context."""
