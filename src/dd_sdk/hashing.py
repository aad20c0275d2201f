"""The RFC 8785 form of a value, and its SHA-256."""

import hashlib
import re
from typing import Any

import orjson
import rfc8785

_DELIMITERS = bytes.maketrans(b":[]}e", b",,,,.")
_FLOAT = re.compile(rb",\.\.?,")
"""What is left of one between delimiters, without its digits and signs."""
_BEYOND_THE_BASIC_PLANE = re.compile(rb"[\xf0-\xf4]")


def canonical(value: Any) -> bytes:
    """The value's RFC 8785 form.

    The RFC has no form for an integer beyond ±(2^53-1). Contract documents may not hold one; in a
    plain agent's message it is written as its digits.
    """
    form = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return form if _is_the_rfc_form(form, value) else orjson.dumps(_in_rfc_order(value))


def content_hash(value: Any) -> str:
    """The SHA-256, in hex, of the value's RFC 8785 form."""
    return hashlib.sha256(canonical(value)).hexdigest()


def _is_the_rfc_form(form: bytes, value: Any) -> bool:
    """Sorted orjson differs from the RFC only in floats, and in keys beyond the basic plane.

    Looking at the bytes is ten times quicker than walking the value. Text that only looks like
    such a thing takes the slow way too, which does no harm.
    """
    if _FLOAT.search(b",%b," % form.translate(_DELIMITERS, b"0123456789+-")):
        return False
    if not form.isascii() and _BEYOND_THE_BASIC_PLANE.search(form):
        return False
    return b"null" not in form or bool(orjson.loads(form) == value)  # orjson writes NaN as null


def _in_rfc_order(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16be"))
        return {key: _in_rfc_order(value[key]) for key in keys}
    if isinstance(value, list | tuple):
        return [_in_rfc_order(item) for item in value]
    if isinstance(value, float):
        return orjson.Fragment(rfc8785.dumps(value))
    return value
