"""The RFC 8785 form of a value, and its SHA-256."""

import hashlib
import re
from typing import Any

import orjson
import rfc8785

_EXACT = frozenset({str, int, bool, type(None)})
_SORTED = orjson.OPT_SORT_KEYS
_ROWS_AT_ONCE = 500
_BEYOND_THE_BASIC_PLANE = re.compile(rb"[\xf0-\xf4]")


def canonical(value: Any) -> bytes:
    """The value's RFC 8785 form.

    The RFC has no form for an integer beyond ±(2^53-1). Contract documents may not hold one; in a
    plain agent's message it is written as its digits.
    """
    form = orjson.dumps(value, option=_SORTED)
    # That differs from the RFC only in some floats, and in the order of keys beyond the basic
    # plane. Text that only looks like such a key takes the slow way too, which does no harm.
    if not form.isascii() and _BEYOND_THE_BASIC_PLANE.search(form):
        return orjson.dumps(_with_rfc_numbers(_in_rfc_order(value), None))
    if _has_floats(value):
        return orjson.dumps(_with_rfc_numbers(value, _SORTED), option=_SORTED)
    return form


def content_hash(value: Any) -> str:
    """The SHA-256, in hex, of the value's RFC 8785 form."""
    return hashlib.sha256(canonical(value)).hexdigest()


def _has_floats(value: Any) -> bool:
    unseen = [value]
    for item in unseen:  # it grows on the way
        if type(item) in _EXACT:
            continue
        if isinstance(item, dict):
            unseen += item.values()
        elif isinstance(item, (list, tuple)):
            unseen += item
        elif isinstance(item, float):
            return True
    return False


def _with_rfc_numbers(value: Any, option: int | None) -> Any:
    """A long list is written a stretch at a time, so that no copy of a whole table is held."""
    if isinstance(value, dict):
        return {
            k: v if type(v) in _EXACT else _with_rfc_numbers(v, option) for k, v in value.items()
        }
    if isinstance(value, (list, tuple)):
        if len(value) <= _ROWS_AT_ONCE:
            return [v if type(v) in _EXACT else _with_rfc_numbers(v, option) for v in value]
        stretches = (value[at : at + _ROWS_AT_ONCE] for at in range(0, len(value), _ROWS_AT_ONCE))
        written = (orjson.dumps(_with_rfc_numbers(one, option), option=option) for one in stretches)
        return orjson.Fragment(b"[%b]" % b",".join(one[1:-1] for one in written))
    if not isinstance(value, float):
        return value
    if 0.001 <= abs(value) < 1e15:  # both write the shortest digits, and here with no exponent
        return int(value) if value.is_integer() else value
    return orjson.Fragment(rfc8785.dumps(value))


def _in_rfc_order(value: Any) -> Any:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16be"))
        return {key: _in_rfc_order(value[key]) for key in keys}
    if isinstance(value, list | tuple):
        return [_in_rfc_order(item) for item in value]
    return value
