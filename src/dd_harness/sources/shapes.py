"""Where the records stand in a JSON or YAML document."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.table import id_of

WHOLE = "."
"""The `--key` that says that the document is one record."""

Keys = tuple[str, ...]

_DEPTH = 4


class Found(NamedTuple):
    """What a reader yields."""

    line: int
    record: Any
    key: str | None = None
    """The record's key, in an object keyed by id."""


def locate(file: SavedFile, document: Any, id_field: str, key: str | None) -> Keys | None:
    """The keys that lead to an array of records, or to an object keyed by id.

    `None` if the document is itself one record.
    """
    if key is not None:
        return None if key == WHOLE else _follow(file, document, key)
    if not isinstance(document, dict):
        return () if isinstance(document, list) else None
    keys = _infer(file, document, id_field)
    if keys:
        beside = []
        for name in keys:
            beside += [repr(other) for other in document if other != name]
            document = document[name]
        left = f"; left out: {', '.join(beside[:20])}" if beside else ""
        file.notes.append(f"the records are those under the key {'.'.join(keys)!r}{left}")
    return keys


def _infer(file: SavedFile, document: dict[str, Any], id_field: str) -> Keys | None:
    arrays = dict(_arrays(document, ()))
    with_ids = [keys for keys, items in arrays.items() if any(id_of(i, id_field) for i in items)]
    if _is_keyed(document):
        first, *others = document.values()
        alike = any(first.keys() & other.keys() for other in others)
        if alike or not (with_ids or (not others and _is_keyed(first))):
            return ()
    whole = [None] if id_of(document, id_field) else []
    keyed = [(name,) for name, value in document.items() if _is_keyed(value)]
    choices: list[Keys | None] = [*with_ids, *whole] or [*arrays, *keyed]
    if len(choices) > 1:
        named = " or ".join(f"--key {'.'.join(k) if k else WHOLE}" for k in choices[:8])
        cause = "the records could be in more than one place"
        raise file.error(None, cause, f"give {named}" + " (the whole as one)" * len(whole))
    if choices:
        return choices[0]
    return () if not document or any(type(v) is dict for v in document.values()) else None


def _is_keyed(value: Any) -> bool:
    return type(value) is dict and {type(item) for item in value.values()} == {dict}


def _arrays(document: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, list[Any]]]:
    for name, value in document.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield (*above, name), value
        elif isinstance(value, dict) and len(above) < _DEPTH:
            yield from _arrays(value, (*above, name))


def _follow(file: SavedFile, document: Any, key: str) -> Keys:
    """Dots part keys, but a key may hold dots too."""
    keys: Keys = ()
    rest = key
    while rest:
        names = list(document) if isinstance(document, dict) else []
        fitting = [name for name in names if f"{rest}.".startswith(f"{name}.")]
        if not fitting:
            there = f"the keys there are {', '.join(map(repr, names[:20]))}" if names else ""
            raise file.error(None, f"has no key {key!r}", there or "leave out --key")
        name = max(fitting, key=len)
        keys, document, rest = (*keys, name), document[name], rest[len(name) + 1 :]
    if not isinstance(document, dict | list):
        raise file.error(None, f"the key {key!r} holds neither an array nor an object")
    return keys
