"""Takes a large table through the MCP SDK as one string.

The SDK validates and copies every value of a message several times, in calls that nothing can
interrupt. It has no need to look inside a tool's arguments or its structured result.
"""

import base64
import re
import secrets
from typing import Any

import orjson

from dd_sdk.documents import Json

_MARK = secrets.token_hex(16)
_PACKED = re.compile(rb'[\[{]\s*"%b"\s*[:,]\s*"([^"]*)"\s*[\]}]' % _MARK.encode())
_MAX_MEMBERS = 100


def packed(within: Json, key: str) -> Json:
    """A copy with that member packed. An object stays an object, and an array an array."""
    return {**within, key: _packed(within[key])} if key in within else within


def unpacked(written: bytes) -> bytes:
    """JSON with whatever was packed in it put back."""
    if _MARK.encode() not in written:
        return written
    return _PACKED.sub(lambda found: base64.b64decode(found[1]), written)


def _packed(value: Any) -> Any:
    if isinstance(value, dict) and len(value) <= _MAX_MEMBERS:  # a header may mirror a member
        return {name: _packed(member) for name, member in value.items()}
    if not isinstance(value, dict | list):
        return value
    text = base64.b64encode(orjson.dumps(value)).decode()
    return {_MARK: text} if isinstance(value, dict) else [_MARK, text]
