"""CEL expressions in configuration files. They are compiled when the file is read."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from dd_sdk.documents import Json

MAX_LENGTH = 4096
MAX_NESTING = 32
MAX_VALUES = 20_000
"""In the facts that one expression reads. A text counts once more for each 256 characters."""
MAX_STEPS = 4_000_000
"""The library cannot be interrupted, and holds the GIL. So its work is bounded beforehand."""

_MATCH_STEPS = 8000
_TEXT = re.compile(
    r"""//[^\n]*|\b[bB]?[rR](\"""|'''|"|').*?\1|(\"""|'''|"|')(?:\\.|[^\\])*?\2""", re.DOTALL
)
_TOKEN = re.compile(
    r"\.\s*(?P<loop>all|exists|exists_one|existsOne|map|filter)\s*\(\s*(?P<bound>\w+)\s*,"
    r"|\.\s*\w+|(?P<name>\w+)(?=\s*\.\s*(?P<field>\w+)\b(?!\s*\()|)|[][(){}]"
)
_TYPES = {"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"}
_TIME_PARTS = (
    *("FullYear", "Month", "Date", "DayOfMonth", "DayOfWeek", "DayOfYear"),
    *("Hours", "Minutes", "Seconds", "Milliseconds"),
)
_BUILT_IN = {
    *("size", "contains", "startsWith", "endsWith", "matches", "duration", "timestamp"),
    *("string", "bytes", "double", "int", "uint", "dyn", "type"),
}


def _in_zone(part: str, moment: datetime, zone: str) -> Any:
    local = moment.astimezone(ZoneInfo(zone)).replace(tzinfo=moment.tzinfo)
    return _compiled(f"t.get{part}()").execute({"t": local})


_ADDED: dict[str, Any] = {
    "lowerAscii": lambda text: text.encode().lower().decode(),
    "upperAscii": lambda text: text.encode().upper().decode(),
    "trim": str.strip,
    # CEL gives these a time zone, which the library's own lack.
    **{f"get{part}": functools.partial(_in_zone, part) for part in _TIME_PARTS},
}


class Unevaluable(Exception):
    """An expression met a missing fact or a wrong type. The message quotes no value."""


@dataclass(frozen=True)
class _Shape:
    reads: dict[str, set[str] | None]
    """By variable, the fields that are read; `None` for the whole of it."""
    bound: set[str]
    functions: set[str]
    degree: int
    """The work is at most the values read, times the longest list to this power."""
    matching: int
    """How deep in loops a `matches` stands. The library compiles its pattern each time."""


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> Any:
    import cel  # slow to import, and a profile without rules never needs it

    return cel.compile(_composed(source))


@functools.lru_cache(maxsize=4096)
def _shape(source: str) -> _Shape:
    tokens = list(_TOKEN.finditer(_TEXT.sub("''", source)))
    bound = {token["bound"] for token in tokens if token["loop"]}
    program = _compiled(source)
    free = set(program.variables()) - bound - _TYPES
    reads: dict[str, set[str] | None] = {}
    in_loop: list[bool] = []
    degree = matching = 0
    for token in tokens:
        if token["loop"]:  # `map` and `filter` copy their result at each step
            degree = max(degree, sum(in_loop) + (token["loop"] in ("map", "filter")))
        if token[0].lstrip(". \t\n") == "matches":
            matching = max(matching, sum(in_loop))
        if token["loop"] or token[0] in "([{":
            in_loop.append(bool(token["loop"]))
        elif token[0] in ")]}":
            in_loop.pop()
        elif (name := token["name"]) in free:
            degree = max(degree, sum(in_loop))
            fields = reads.get(name, set())
            reads[name] = (
                {*fields, token["field"]} if fields is not None and token["field"] else None
            )
    functions = {name for name in program.functions() if re.fullmatch(r"[A-Za-z]\w*", name)}
    return _Shape(dict.fromkeys(free) | reads, bound, functions, degree, matching)


def check(source: str, known: Collection[str]) -> None:
    """Raise `ValueError` unless the source is CEL over the known variables."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"an expression has at most {MAX_LENGTH} characters")
    depth = 0
    for mark in _TEXT.sub("", source):
        if (depth := depth + (mark in "([{") - (mark in ")]}")) > MAX_NESTING:
            raise ValueError(f"its brackets nest deeper than the limit of {MAX_NESTING}")
    try:
        shape = _shape(source)
    except ValueError as error:
        place = re.search(r"<input>:(\d+):(\d+)", str(error))
        at = f" at its line {place[1]}, column {place[2]}" if place else ""
        raise ValueError(f"it is not CEL{at}") from None
    if unknown := shape.functions - _BUILT_IN - _ADDED.keys():
        close = difflib.get_close_matches(min(unknown), [*_BUILT_IN, *_ADDED], 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"there is no function {min(unknown)!r} that takes this{hint}")
    if unknown := shape.reads.keys() - set(known):
        raise ValueError(f"it names {min(unknown)!r}; the variables are {', '.join(known)}")
    if hidden := shape.bound & set(known):
        raise ValueError(f"a loop hides the variable {min(hidden)!r}; name its item otherwise")


def variables(source: str) -> frozenset[str]:
    return frozenset(_shape(source).reads)


def fields(source: str, variable: str) -> set[str]:
    """The fields of a variable that the source names, where it reads nothing else of it."""
    return _shape(source).reads.get(variable) or set()


def evaluate(source: str, facts: Json) -> Any:
    import cel

    shape, tally = _shape(source), _Tally()
    given = {
        name: tally.taken(_narrowed(facts[name], wanted))
        for name, wanted in shape.reads.items()
        if name in facts
    }
    steps = tally.values * tally.longest**shape.degree, _MATCH_STEPS * tally.longest**shape.matching
    if max(steps) > MAX_STEPS:
        raise Unevaluable(f"its loops could take over {MAX_STEPS:,} steps on lists this long")
    try:
        added = {name: _ADDED[name] for name in shape.functions & _ADDED.keys()}
        return _compiled(source).execute(cel.Context(given, added))
    except KeyError as error:
        key = str(error.args[0]) if error.args else ""
        named = f"the fact {key!r}" if key in re.findall(r"\w+", source) else "a fact that it needs"
        raise Unevaluable(f"{named} is missing") from None
    except TypeError:
        raise Unevaluable("a value is not of the type that it needs") from None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the Rust library is no `Exception`
        raise Unevaluable(f"it met an error ({type(error).__name__})") from None


def holds(source: str, facts: Json) -> bool:
    value = evaluate(source, facts)
    if not isinstance(value, bool):
        raise Unevaluable("it gave neither true nor false")
    return value


def _composed(text: str) -> str:
    """An accent that is typed apart from its letter must not slip past a rule."""
    return unicodedata.normalize("NFC", text)


def _narrowed(value: Any, wanted: set[str] | None) -> Any:
    if wanted is None or not isinstance(value, dict):
        return value
    return {name: value[name] for name in wanted if name in value}


class _Tally:
    values = 0
    longest = 1

    def taken(self, value: Any) -> Any:
        """JSON has one kind of number, and protobuf sends 30 as 30.0: a whole one is an `int`."""
        self.values += 1 + (len(value) // 256 if isinstance(value, str) else 0)
        if self.values > MAX_VALUES:
            raise Unevaluable(f"the facts that it reads hold over {MAX_VALUES:,} values")
        if isinstance(value, dict | list):
            self.longest = max(self.longest, len(value))
        if isinstance(value, dict):
            return {_composed(name): self.taken(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.taken(item) for item in value]
        if isinstance(value, str):
            return _composed(value)
        whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
        return int(value) if whole else value
