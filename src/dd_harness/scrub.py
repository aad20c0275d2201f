"""Keeps a secret that a peer echoes out of replies, records and logs."""

from collections.abc import Iterable
from typing import Any

import orjson

REMOVED = "[secret removed]"


def scrub(value: Any, secrets: Iterable[str]) -> Any:
    """A JSON value with every secret in its strings and keys replaced; itself if it holds none."""
    serialised = None
    for secret in filter(None, secrets):
        serialised = serialised or orjson.dumps(value)
        if orjson.dumps(secret)[1:-1] in serialised:
            value = _without(value, secret)
    return value


def _without(value: Any, secret: str) -> Any:
    if isinstance(value, str):
        return value.replace(secret, REMOVED)
    if isinstance(value, dict):
        return {_without(key, secret): _without(item, secret) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_without(item, secret) for item in value)
    return value
