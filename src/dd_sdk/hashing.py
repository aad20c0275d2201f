"""The RFC 8785 form of a value, and its SHA-256."""

import hashlib
from typing import Any

import orjson
import rfc8785


def canonical(value: Any) -> bytes:
    """The value's RFC 8785 form.

    The RFC has no form for an integer beyond ±(2^53-1). Contract documents may not hold one; in a
    plain agent's message it is written as its digits.
    """
    if _sorted_orjson_agrees(value):
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return orjson.dumps(_in_rfc_order(value))


def content_hash(value: Any) -> str:
    """The SHA-256, in hex, of the value's RFC 8785 form."""
    return hashlib.sha256(canonical(value)).hexdigest()


def _sorted_orjson_agrees(value: Any) -> bool:
    """orjson differs from the RFC only in floats, and in the order of keys outside ASCII."""
    if isinstance(value, dict):
        if not "".join(value).isascii():
            return False
        value = value.values()
    elif not isinstance(value, list | tuple):
        return not isinstance(value, float)
    return all(_sorted_orjson_agrees(item) for item in value if type(item) is not str)


def _in_rfc_order(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16be"))
        return {key: _in_rfc_order(value[key]) for key in keys}
    if isinstance(value, list | tuple):
        return [_in_rfc_order(item) for item in value]
    if isinstance(value, float):
        return orjson.Fragment(rfc8785.dumps(value))
    return value
