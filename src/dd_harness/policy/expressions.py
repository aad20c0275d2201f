"""CEL expressions in configuration files. They are compiled when the file is read."""

import functools
import re
from collections.abc import Collection
from typing import Any

from dd_sdk.documents import Json

MAX_LENGTH = 4096

_BOUND = re.compile(r"\.(?:all|exists|exists_one|map|filter)\(\s*(\w+)\s*,")
_TYPES = {"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"}


class Unevaluable(Exception):
    """An expression met a missing fact or a wrong type. The message quotes no value."""


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Any:
    import cel  # slow to import, and a profile without rules never needs it

    return cel.compile(source)


def check(source: str, known: Collection[str]) -> None:
    """Raise `ValueError` unless the source is CEL over the known variables."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"an expression has at most {MAX_LENGTH} characters")
    try:
        unknown = variables(source) - set(known)
    except ValueError as error:
        place = re.search(r"<input>:(\d+):(\d+)", str(error))
        at = f" at its line {place[1]}, column {place[2]}" if place else ""
        raise ValueError(f"it is not CEL{at}") from None
    if unknown:
        raise ValueError(f"it names {min(unknown)!r}; the variables are {', '.join(known)}")


@functools.lru_cache(maxsize=4096)
def variables(source: str) -> frozenset[str]:
    return frozenset(_compiled(source).variables()) - set(_BOUND.findall(source)) - _TYPES


def evaluate(source: str, facts: Json) -> Any:
    given = {name: facts[name] for name in variables(source) if name in facts}
    try:
        return _compiled(source).execute(given)
    except KeyError:
        raise Unevaluable("a fact that it needs is missing") from None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the Rust library is no `Exception`
        raise Unevaluable(f"it met a {type(error).__name__}") from None


def holds(source: str, facts: Json) -> bool:
    value = evaluate(source, facts)
    if not isinstance(value, bool):
        raise Unevaluable("it gave neither true nor false")
    return value
