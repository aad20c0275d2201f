"""The text in A2A parts and in JSON."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

from dd_sdk.documents import Json

_BESIDE_PARTS = ("artifactId", "name", "description", "metadata", "extensions", "referenceTaskIds")


def text_of(parts: Iterable[Json], between: str = "\n") -> str:
    return between.join(part["text"] for part in parts if "text" in part)


def strings_in(value: Any, *, keys: bool = False) -> Iterator[str]:
    """Every string value; with `keys`, every key and number too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        if keys:
            yield from value
        for item in value.values():
            yield from strings_in(item, keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, keys=keys)
    elif keys and type(value) in (int, float):
        yield str(value)


def readable(holder: Json, between: str) -> Iterator[str]:
    """All that a reader could take from a message or an artifact, files that are text included."""
    yield text_of(holder["parts"], between)
    yield from strings_in([holder.get(k) for k in _BESIDE_PARTS], keys=True)
    files = bytearray()
    for part in holder["parts"]:
        rest = [value for name, value in part.items() if name not in ("text", "raw")]
        yield from strings_in(rest, keys=True)
        if "raw" in part:
            files += base64.b64decode(part["raw"] + "==", altchars=b"-_") + between.encode()
    if files:
        yield files.decode(errors="replace")
