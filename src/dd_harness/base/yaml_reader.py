"""The one YAML reader: plain values, the line of each, and limits on depth and aliases.

It builds values from PyYAML's events, because PyYAML's own loaders type `no` and `1.10`, accept a
duplicate key, and expand aliases without limit.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from dd_harness.base.errors import ConfigError

MAX_ALIASED = 2**24
"""The characters that all aliases together may stand for."""
NULLS = ("", "~", "null", "Null", "NULL")

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_REMEDIES = {
    r"(^|\n) *\t.*\Z": "indent with spaces, not tabs",
    r"(?m)(^ *-?|:)\xa0": "type a plain space for the no-break space on this line or the one above",
    r"(?m)^```": "remove the ``` lines of Markdown",
}
"""For slips that are hard to see, by their sign on the line of a mistake or the one above."""


def _text_or_null(bare: str) -> str | None:
    return None if bare in NULLS else bare


class YamlReader:
    """Parses `text`, or raises a `ConfigError` at the line of its first mistake.

    `scalar` gives an unquoted scalar its type. `max_values` counts with the aliases expanded.
    """

    def __init__(
        self,
        name: Path | str,
        text: str,
        *,
        max_depth: int,
        max_values: float = math.inf,
        scalar: Callable[[str], Any] = _text_or_null,
    ) -> None:
        self._name, self._scalar = name, scalar
        self._max_depth, self._max_values = max_depth, max_values
        self._lines: dict[int, dict[Any, int]] = {}
        """By the `id` of a list or mapping, the line of each of its items."""
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = self._aliased = 0
        self.tags: dict[str, None] = {}
        """The tags that are not YAML's own. Their values are kept."""
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        try:
            starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
            documents = [(_line(start), self._value(start, 0)) for start in starts]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            near = "\n".join(text.split("\n")[max(0, line - 2) : line])
            remedies = (remedy for sign, remedy in _REMEDIES.items() if re.search(sign, near))
            remedy = next(remedies, "check indentation and quotes")
            raise ConfigError(name, line, f"not YAML ({error.problem})", remedy) from None
        except yaml.YAMLError:
            cause = "holds a control character"
            raise ConfigError(name, None, cause, "save it as UTF-8 text") from None
        self.documents = [(line, value) for line, value in documents if value is not None]
        """Each document that is not empty, after its first line."""

    def line_of(self, value: Any, place: Iterable[str | int]) -> int | None:
        """The line of `place` within `value`, or of the nearest value around it."""
        line = None
        for step in place:
            if not isinstance(value, dict | list) or step not in self._lines.get(id(value), ()):
                break
            holder: Any = value
            line, value = self._lines[id(holder)][step], holder[step]
        return line

    def _value(self, event: Any, depth: int) -> Any:
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor")
            value, values, characters = self._anchors[event.anchor]
            self._count(event, values, characters)
            return value
        values, aliased, last = self._values, self._aliased, event
        self._count(event, 1, 0)
        if depth > self._max_depth:
            raise self._error(event, f"the nesting is deeper than the limit of {self._max_depth}")
        if (event.tag or "!") != "!" and not event.tag.startswith("tag:yaml.org,"):
            self.tags[event.tag] = None
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.style or event.tag == "tag:yaml.org,2002:str"
            value = event.value if quoted else self._scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value, last = self._list(depth + 1)
        else:
            value, last = self._mapping(depth + 1)
        if event.anchor:
            characters = last.end_mark.index - event.start_mark.index + self._aliased - aliased
            self._anchors[event.anchor] = value, self._values - values, characters
        return value

    def _list(self, depth: int) -> tuple[list[Any], Any]:
        """The list, and the event that ends it."""
        items: list[Any] = []
        lines = self._lines[id(items)] = {}
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            lines[len(items)] = _line(event)
            items.append(self._value(event, depth))
        return items, event

    def _mapping(self, depth: int) -> tuple[dict[str, Any], Any]:
        """The mapping, and the event that ends it."""
        mapping: dict[str, Any] = {}
        lines: dict[str, int] = {}
        merge = None
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "a key is not plain text")
            if key.value in mapping:
                first = f"it first stands on line {lines[key.value]}"
                raise self._error(key, f"duplicate key {key.value!r}", first)
            lines[key.value] = _line(key)
            mapping[key.value] = self._value(next(self._events), depth)
            if key.value == "<<" and not key.style:
                merge = key
        if merge:
            del lines["<<"]
            bases = mapping.pop("<<")
            for base in bases if isinstance(bases, list) else [bases]:
                if not isinstance(base, dict):
                    raise self._error(merge, "<< merges only mappings")
                mapping = base | mapping
        self._lines[id(mapping)] = lines
        return mapping, key

    def _count(self, event: Any, values: int, aliased: int) -> None:
        self._values += values
        self._aliased += aliased
        if self._values > self._max_values:
            cause = f"with its aliases expanded the file has over {self._max_values} values"
            raise self._error(event, cause, "use fewer aliases")
        if self._aliased > MAX_ALIASED:
            cause = f"the aliases stand for over the limit of {MAX_ALIASED} characters"
            raise self._error(event, cause, "use fewer aliases")

    def _error(self, event: Any, cause: str, remedy: str = "") -> ConfigError:
        return ConfigError(self._name, _line(event), cause, remedy)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
