"""Stands a size in for the bytes of a file, wherever people read a request or an answer."""

import re
from typing import Any

_BASE64 = re.compile(r"[A-Za-z0-9+/_-]*={0,2}")
_DATA_URL = re.compile(r"data:[\w.+/=;-]{0,200};base64,")
_OF_A_FILE = frozenset({"mediaType", "filename"})
_LONGER_THAN_A_WORD = 64


def without_bytes(value: Any) -> Any:
    """A JSON value with the size of each A2A file part and `data:` URL, in place of its base64."""
    if isinstance(value, list):
        return [without_bytes(item) for item in value]
    if isinstance(value, str) and (url := _DATA_URL.match(value)):
        return url[0] + _size(value[url.end() :])
    if not isinstance(value, dict):
        return value
    shown = {name: without_bytes(item) for name, item in value.items()}
    raw = value.get("raw")
    if isinstance(raw, str) and (_OF_A_FILE & value.keys() or len(raw) > _LONGER_THAN_A_WORD):
        shown["raw"] = _size(raw)
    return shown


def _size(text: str) -> str:
    return f"({len(text.rstrip('=')) * 3 // 4:,} bytes)" if _BASE64.fullmatch(text) else text
