"""Keeps a secret that a peer echoes out of replies, records and logs."""

from collections.abc import Iterable
from typing import Any

import orjson

REMOVED = "[secret removed]"


def scrub(value: Any, secrets: Iterable[str]) -> Any:
    """A JSON value with every secret in its strings and keys replaced; itself if it holds none."""
    serialised = None
    for secret in sorted(filter(None, secrets), key=len, reverse=True):  # one may hold another
        serialised = serialised or orjson.dumps(value)
        if orjson.dumps(secret)[1:-1] in serialised:
            value = replaced(value, secret, REMOVED)
    return value


def could_begin(secret: str, text: str) -> int:
    """Where the longest end of the text starts that is an unfinished beginning of the secret."""
    at = max(len(text) - len(secret) + 1, 0)
    while (at := text.find(secret[0], at)) >= 0:
        if secret.startswith(text[at:]):
            return at
        at += 1
    return len(text)


def replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, str):
        return value.replace(old, new)
    if isinstance(value, dict):
        return {replaced(key, old, new): replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(replaced(item, old, new) for item in value)
    return value
