"""Reads JSON strictly, so that what is checked, hashed and stored is what was sent."""

import json
import math
import re
from decimal import Decimal
from typing import Any

import orjson

Json = dict[str, Any]

MAX_DEPTH = 32
"""How deep a contract document nests."""
MAX_WIRE_DEPTH = 128
"""How deep any JSON nests, with the protocol's wrapping."""
MAX_INTEGER = 2**53 - 1
"""The largest integer in a contract document: RFC 8785 hashes numbers as doubles."""

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NO_VALUE = bytes(set(range(256)) - set(b'[{,"'))
_SURROGATE = re.compile("[\ud800-\udfff]")


class DocumentError(ValueError):
    """JSON that cannot be carried or hashed exactly.

    `cause` quotes nothing of the document, so it may be shown to anyone; `found` may quote it.
    """

    def __init__(self, cause: str, found: str = "") -> None:
        super().__init__(f"{cause}: {found[:80]}" if found else cause)
        self.cause = cause


class NotJson(DocumentError):
    """Bytes that are not JSON at all."""


def parse(raw: bytes | str) -> Any:
    """Parse JSON, refusing what two readers could read differently."""
    # Most peers write compactly. What orjson would write in the same way has no duplicate key, no
    # inexact number and no lone surrogate, and seeing that takes a quarter of the time.
    try:
        value = orjson.loads(raw)
        if (form := orjson.dumps(value)) == raw:
            _check_depth(form)
            return value
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        pass
    return _parse_strictly(raw)


def _parse_strictly(raw: bytes | str) -> Any:
    try:
        text = raw if isinstance(raw, str) else raw.decode("utf-8-sig")
        value = _DECODER.decode(text)
    except UnicodeDecodeError as error:
        raise NotJson(f"byte {error.start} is not UTF-8") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise NotJson(f"not JSON at {place} ({error.msg.lower()})") from None
    except RecursionError:
        raise _too_deep(MAX_WIRE_DEPTH) from None
    _check_depth(text.encode(errors="replace"))
    if _SURROGATE_ESCAPE.search(text):
        try:
            orjson.dumps(value)
        except orjson.JSONEncodeError:
            raise DocumentError("a string holds a lone surrogate") from None
    return value


def check_contract(value: object, depth: int = 1) -> None:
    """Raise `DocumentError` unless the value is a contract document."""
    try:  # the quick way to see that a document is one
        form = orjson.dumps(value, option=orjson.OPT_STRICT_INTEGER)
        if _nests_within(form, MAX_DEPTH - depth) and orjson.loads(form) == value:
            return
    except orjson.JSONEncodeError:
        pass
    _check_values(value, depth)


def _check_values(value: object, depth: int) -> None:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise DocumentError("a string holds a lone surrogate")
    elif isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise _too_deep(MAX_DEPTH)
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise DocumentError("a key is not a string")
            _check_values("".join(value), depth)
        for item in value.values() if isinstance(value, dict) else value:
            _check_values(item, depth + 1)
    elif isinstance(value, int):
        if abs(value) > MAX_INTEGER:
            cause = "an integer beyond ±(2^53-1) cannot be hashed exactly; send it as a string"
            raise DocumentError(cause)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise DocumentError("NaN and Infinity are not JSON numbers")
    elif value is not None:
        raise DocumentError(f"a {type(value).__name__} is not a JSON value")


def _too_deep(limit: int) -> DocumentError:
    return DocumentError(f"the nesting is deeper than the limit of {limit}")


def _check_depth(form: bytes) -> None:
    if not _nests_within(form, MAX_WIRE_DEPTH):
        raise _too_deep(MAX_WIRE_DEPTH)


def _nests_within(form: bytes, limit: int) -> bool:
    """Of well-formed JSON. Reading its brackets is far quicker than visiting its values."""
    if len(form) <= 2 * limit or form.count(b"{") + form.count(b"[") <= limit:
        return True
    brackets = _outside_strings(_marks(form, _NO_STRUCTURE)).translate(_AS_BRACKETS)
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # one level, the innermost
    return not brackets


def parsed_size(written: bytes) -> int:
    """About how much memory the values of this JSON will take, beside their text."""
    marks = _marks(written, _NO_VALUE)
    outside = _outside_strings(marks)
    commas = outside.count(b",")
    return 16 * (commas + marks.count(b'"') // 2) + 32 * (len(outside) - commas)


def _marks(form: bytes, unwanted: bytes) -> bytes:
    return form.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, unwanted)


def _outside_strings(marks: bytes) -> bytes:
    return b"".join(marks.replace(b'""', b"").split(b'"')[::2])


def _object(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise DocumentError("an object has a duplicate key", ascii(key))
            seen.add(key)
    return value


def _inexact(text: str) -> DocumentError:
    return DocumentError("a number cannot be carried exactly; send it as a string", text)


def _integer(text: str) -> int:
    if len(text) > 20 or not -(2**63) <= (value := int(text)) < 2**64:
        raise _inexact(text)
    return value


def _float(text: str) -> float:
    """Accept a number only if it is a double, written to as many digits as the sender chose."""
    value = float(text)
    if repr(value) == text:
        return value
    if not math.isfinite(value) or len(text) > 64:
        raise _inexact(text)
    try:
        sent = Decimal(text)
    except ArithmeticError:
        raise _inexact(text) from None
    digits = len(sent.as_tuple().digits)
    if sent not in (Decimal(repr(value)), Decimal(f"{value:.{digits}g}")):
        raise _inexact(text)
    return value


def _constant(text: str) -> None:
    raise NotJson("NaN and Infinity are not JSON numbers")


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_integer, parse_float=_float, parse_constant=_constant
)
