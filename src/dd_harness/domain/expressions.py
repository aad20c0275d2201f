"""CEL expressions in configuration files. They are compiled when the file is read.

The implementation is the CEL project's own, in C++. It is imported when first needed.
"""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo

from dd_harness.domain.chains import bracketed
from dd_sdk.documents import Json

if TYPE_CHECKING:
    from cel_expr_python import cel

MAX_LENGTH = 4096
MAX_NESTING = 32
"""Of brackets, and of operations within operations. The library's parser has this limit too."""
MAX_TURNS = 10_000
"""The library's own limit: it stops before this many turns of an expression's loops, in all."""
MAX_VALUES = 20_000
"""In the facts that one expression reads. A text counts once more for each 256 characters."""
MAX_STEPS = 4_000_000
"""The library cannot be interrupted, and one turn may walk a list. So this is bounded first."""

_MATCH_STEPS = 8000
_TEXT = re.compile(
    r"""//[^\n]*|`[^`]*`|\b[bB]?[rR](\"""|'''|"|').*?\1"""
    r"""|(?:\b[bB])?(\"""|'''|"|')(?:\\.|[^\\])*?\2""",
    re.DOTALL,
)
_LOOP = r"\.\s*(?P<loop>all|exists|exists_one|existsOne|map|filter)\s*\(\s*(?P<bound>\w+)\s*,"
_ZONED = r"\.\s*(?P<part>get\w+)\s*\((?!\s*\))"
_REWRITTEN = re.compile(f"{_TEXT.pattern}|{_LOOP}|{_ZONED}", re.DOTALL)
_LEXEME = re.compile(rf"{_TEXT.pattern}|[\w.]*\d[eE][+-]\d+|[\w.]+|&&|\|\||[<>=!]=|\S", re.DOTALL)
_TOKEN = re.compile(
    rf"{_LOOP}|(?:\.\s*)?(?!in\b)(?P<function>[^\W\d]\w*)(?=\s*\()|\.\s*\w+|\d\w*"
    r"|(?P<name>\w+)(?=\s*\.\s*(?P<field>\w+)\b(?!\s*\()|)|[][(){}]"
)
_WORDS = {
    *("true", "false", "null", "in"),
    *("int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"),
}
_FUNCTIONS = {
    *("has", "size", "contains", "startsWith", "endsWith", "matches"),
    *("lowerAscii", "upperAscii", "trim", "duration", "timestamp"),
    *("bool", "string", "bytes", "double", "int", "uint", "dyn", "type"),
    *("getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"),
    *("getHours", "getMinutes", "getSeconds", "getMilliseconds"),
}

_Reads = frozenset[tuple[str, frozenset[str] | None]]
"""Each variable with the fields that are read; `None` for the whole of it."""


class Unevaluable(Exception):
    """An expression met a missing fact or a wrong type. The message quotes no value."""


class TooDeep(ValueError):
    """CEL, but with more operations within operations than the library's parser takes."""


@dataclass(frozen=True)
class _Shape:
    reads: _Reads
    bound: set[str]
    functions: set[str]
    degree: int
    """The work is at most the values read, times the longest list to this power."""
    matching: int
    """How deep in loops a `matches` stands. The library compiles its pattern each time."""


@functools.lru_cache(maxsize=4096)
def _shape(source: str) -> _Shape:
    tokens = list(_TOKEN.finditer(_TEXT.sub("''", source)))
    bound = {token["bound"] for token in tokens if token["loop"]}
    reads: dict[str, frozenset[str] | None] = {}
    in_loop: list[bool] = []
    degree = matching = 0
    for token in tokens:
        if token["loop"]:  # `map` and `filter` copy their result at each step
            degree = max(degree, sum(in_loop) + (token["loop"] in ("map", "filter")))
        if token["function"] == "matches":
            matching = max(matching, sum(in_loop))
        if token["loop"] or token[0] in "([{":
            in_loop.append(bool(token["loop"]))
        elif token[0] in ")]}":
            del in_loop[-1:]
        elif (name := token["name"]) and name not in bound and name not in _WORDS:
            degree = max(degree, sum(in_loop))
            fields = reads.get(name, frozenset())
            reads[name] = (
                fields | {token["field"]} if fields is not None and token["field"] else None
            )
    functions = {token["function"] for token in tokens if token["function"]}
    return _Shape(frozenset(reads.items()), bound, functions, degree, matching)


@functools.lru_cache(maxsize=256)
def _environment(names: frozenset[str]) -> "cel.Env":
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_lists, ext_strings

    takes = [cel.Type.MAP, cel.Type.INT]
    keys = cel.Overload("sorted_keys", cel.Type.LIST, takes, is_member=True, impl=_keys)
    takes = [cel.Type.TIMESTAMP, cel.Type.STRING, cel.Type.STRING]
    zoned = cel.Overload("in_zone", cel.Type.DYN, takes, is_member=True, impl=_in_zone)
    ours = [cel.FunctionDecl("flatten", [keys]), cel.FunctionDecl("inZone", [zoned])]
    return cel.NewEnv(
        variables=dict.fromkeys(names, cel.Type.DYN),
        extensions=[ext_strings.ExtStrings(), ext_lists.ExtLists(), cel.CelExtension("dd", ours)],
    )


def _in_zone(moment: datetime, part: str, zone: str) -> Any:
    """A caller may name the zone, and the library would open any path as one."""
    if not re.fullmatch(r"[+-]?[0-9]{2}:[0-9]{2}", zone):
        ZoneInfo(zone)  # raises unless it is the name of one
    return _time_part(part).eval(data={"t": _scalar(moment), "zone": zone}).plain_value()


@functools.cache
def _time_part(name: str) -> "cel.Expression":
    return _environment(frozenset({"t", "zone"})).compile(f"t.{name}(zone)")


def _rewritten(found: re.Match[str]) -> str:
    """A loop, a text or the use of a time zone, as the library is given it."""
    if part := found["part"]:
        return f".inZone('{part}',"
    if loop := found["loop"]:
        # It walks a map in an order that differs between processes, and a replay must not. So a
        # loop goes over `flatten(0)`: a list as it is, and by our overload a map's sorted keys.
        return f".flatten(0).{loop.replace('One', '_one')}({found['bound']},"
    if (quote := found[1]) and found[0].endswith(f"\\{quote}"):
        # It refuses a raw text that ends in a backslash, which the specification allows.
        return re.sub("[rR]", "", found[0], count=1).replace("\\", "\\\\")
    return found[0]


def _forms(source: str) -> Iterator[str]:
    """As it was written, and then, for one that is too deep so, with its chains in brackets."""
    yield source
    yield bracketed(one[0] for one in _LEXEME.finditer(source) if not one[0].startswith("//"))


@functools.lru_cache(maxsize=4096)
def _compiled(source: str) -> "cel.Expression":
    """Raises `ValueError`. Types are left unchecked, since the checker refuses `1 < 1.5`."""
    environment = _environment(variables(source))
    for form in _forms(_REWRITTEN.sub(_rewritten, _composed(source))):
        try:
            return environment.compile(form, disable_check=True)
        except RuntimeError as error:
            if "recursion limit" not in str(error).partition("\n")[0]:
                break
    else:
        cause = f"its operations nest deeper than the limit of {MAX_NESTING}"
        raise TooDeep(f"{cause}; group a long chain in brackets")
    place = None
    try:
        environment.compile(source, disable_check=True)
    except RuntimeError as error:  # its place in what was written
        place = re.search(r"<input>:(\d+):(\d+)", str(error))
    at = f" at its line {place[1]}, column {place[2]}" if place else ""
    raise ValueError(f"it is not CEL{at}")


def check(source: str, known: Collection[str]) -> None:
    """Raise `ValueError` unless the source is CEL over the known variables."""
    if len(source) > MAX_LENGTH:
        raise ValueError(f"an expression has at most {MAX_LENGTH} characters")
    depth = 0
    for mark in _TEXT.sub("", source):
        if (depth := depth + (mark in "([{") - (mark in ")]}")) > MAX_NESTING:
            raise ValueError(f"its brackets nest deeper than the limit of {MAX_NESTING}")
    _compiled(source)
    shape = _shape(source)
    if unknown := shape.functions - _FUNCTIONS:
        close = difflib.get_close_matches(min(unknown), _FUNCTIONS, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"there is no function {min(unknown)!r} that takes this{hint}")
    if unnamed := variables(source) - set(known):
        raise ValueError(f"it names {min(unnamed)!r}; the variables are {', '.join(known)}")
    if hidden := shape.bound & set(known):
        raise ValueError(f"a loop hides the variable {min(hidden)!r}; name its item otherwise")


def variables(source: str) -> frozenset[str]:
    return frozenset(name for name, _ in _shape(source).reads)


def fields(source: str, variable: str) -> frozenset[str]:
    """The fields of a variable that the source names, where it reads nothing else of it."""
    return dict(_shape(source).reads).get(variable) or frozenset()


def evaluate(source: str, facts: Json) -> Any:
    return Facts(facts).evaluate(source)


class Facts:
    """Facts for many expressions. Those that read the same fields share one conversion."""

    def __init__(self, facts: Json) -> None:
        self._facts = facts
        self._given: dict[_Reads, _Given] = {}

    def holds(self, source: str) -> bool:
        value = self.evaluate(source)
        if not isinstance(value, bool):
            raise Unevaluable("it gave neither true nor false")
        return value

    def evaluate(self, source: str) -> Any:
        shape = _shape(source)
        if (given := self._given.get(shape.reads)) is None:
            given = self._given[shape.reads] = _Given(self._facts, shape.reads)
        steps = given.values * given.longest**shape.degree
        if max(steps, _MATCH_STEPS * given.longest**shape.matching) > MAX_STEPS:
            raise Unevaluable(f"its loops could take over {MAX_STEPS:,} steps on lists this long")
        try:
            result = _compiled(source).eval(data=given.data)
            value = result.plain_value()
        except TooDeep as error:
            raise Unevaluable(str(error)) from None
        except (RuntimeError, TypeError, ValueError, OverflowError) as error:
            raise Unevaluable(_cause(str(error), source)) from None
        if isinstance(value, bool):
            return value
        if result.type().name() == "ERROR":
            raise Unevaluable(_cause(str(result.value()), source))
        return _sorted(value)


def _keys(mapping: dict[Any, Any], _depth: int = 0) -> list[Any]:
    return sorted(mapping, key=lambda key: (isinstance(key, str), key))


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in _keys(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value


def _cause(said: str, source: str) -> str:
    """The library's own message may quote a value."""
    if said.startswith("NOT_FOUND") or "No value with name" in said:
        key = re.search(r'"(\w+)"', said)
        if key and key[1] in re.findall(r"\w+", source):
            return f"the fact {key[1]!r} is missing"
        return "a fact that it needs is missing"
    if "Iteration budget exceeded" in said:
        return f"its loops reached the limit of {MAX_TURNS:,} turns"
    if "No matching overloads" in said or "Applying SELECT" in said:
        return "a value is not of the type that it needs"
    return "it met an error, such as a value out of range or text in the wrong form"


def _composed(text: str) -> str:
    """An accent that is typed apart from its letter must not slip past a rule."""
    return unicodedata.normalize("NFC", text)


def _narrowed(value: Any, wanted: frozenset[str] | None) -> Any:
    if wanted is None or not isinstance(value, dict):
        return value
    return {name: value[name] for name in sorted(wanted) if name in value}


class _Given:
    """What an expression reads of the facts, as the library takes it, and how much that is."""

    def __init__(self, facts: Json, reads: _Reads) -> None:
        self.values, self.longest = 0, 1
        self.data = {
            name: self._taken(_narrowed(facts[name], wanted))
            for name, wanted in sorted(reads)
            if name in facts
        }

    def _taken(self, value: Any) -> Any:
        self.values += 1 + (len(value) // 256 if isinstance(value, str) else 0)
        if self.values > MAX_VALUES:
            raise Unevaluable(f"the facts that it reads hold over {MAX_VALUES:,} values")
        if isinstance(value, dict | list):
            self.longest = max(self.longest, len(value))
        if isinstance(value, dict):
            if any("\0" in name for name in value):
                raise Unevaluable("the name of a field holds the character U+0000")
            return {_composed(name): self._taken(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._taken(item) for item in value]
        return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, str):
        if "\0" not in value:
            return _composed(value)
        from google.protobuf.wrappers_pb2 import StringValue

        return StringValue(value=_composed(value))  # the library cuts a `str` off at U+0000
    if isinstance(value, datetime):
        from google.protobuf.timestamp_pb2 import Timestamp

        moment = Timestamp()
        moment.FromDatetime(value)
        return moment
    # JSON has one kind of number, and protobuf sends 30 as 30.0: a whole one is an `int`.
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
    return int(value) if whole else value
