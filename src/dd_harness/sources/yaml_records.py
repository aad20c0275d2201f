"""The records of a YAML file.

A bare scalar is a number, a boolean or null only if JSON writes it back the same, so `007`, `1.10`,
`no` and `2024-05-21` stay text.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from dd_harness.errors import ConfigError
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.shapes import Found, locate
from dd_sdk.documents import MAX_DEPTH
from dd_sdk.hashing import canonical

MAX_BYTES = 2**24
MAX_ALIASED = 2**24
"""The characters that all aliases together may stand for."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]{1,17})?")


def yaml_records(file: SavedFile, id_field: str, key: str | None) -> Iterator[Found]:
    text = file.whole_text(MAX_BYTES)
    try:
        documents = (composer := _Composer(file, text)).documents()
    except ConfigError:  # YAML allows no tab on an empty line, which editors leave
        if (trimmed := re.sub(r"(?m)^[ \t]+$", "", text)) == text:
            raise
        documents = (composer := _Composer(file, trimmed)).documents()
    for line, document in documents:
        one_each = len(documents) > 1 and isinstance(document, dict) and id_field in document
        keys = None if one_each and not key else locate(file, document, id_field, key)
        if keys is None:
            yield Found(line, document)
            continue
        for name in keys:
            document = document[name]
        for item_key, item in _items(document):
            yield Found(composer.lines.get(id(item), line), item, item_key)


def _items(holder: Any) -> Iterator[tuple[str | None, Any]]:
    return iter(holder.items()) if isinstance(holder, dict) else ((None, item) for item in holder)


class _Composer:
    def __init__(self, file: SavedFile, text: str) -> None:
        self._file = file
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._aliased = 0
        self.lines: dict[int, int] = {}
        """Where each mapping begins, by its `id`."""

    def documents(self) -> list[tuple[int, Any]]:
        try:
            starts: Iterator[Any] = (
                event for event in self._events if isinstance(event, yaml.NodeEvent)
            )
            documents = [(start.start_mark.line + 1, self._node(start, 0)) for start in starts]
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            cause = f"not YAML ({problem or 'it holds a control character'})"
            remedy = "check quotes, and indent with spaces"
            raise self._file.error(mark.line + 1 if mark else None, cause, remedy) from None
        return [(line, document) for line, document in documents if document is not None]

    def _node(self, event: Any, depth: int) -> Any:
        line, aliased = event.start_mark.line + 1, self._aliased
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor, line)
        if depth > MAX_DEPTH + 4:
            raise self._file.error(line, f"the nesting is deeper than the limit of {MAX_DEPTH}")
        if (event.tag or "!") != "!" and not event.tag.startswith("tag:yaml.org,"):
            self._file.notes.append(f"the tag {event.tag[:40]} was left out, and its value kept")
        node: Any
        last = event
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.style or event.tag == "tag:yaml.org,2002:str"
            node = event.value if quoted else _bare(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = []
            while not isinstance(last := next(self._events), yaml.CollectionEndEvent):
                node.append(self._node(last, depth + 1))
        else:
            node, merges = {}, False
            self.lines[id(node)] = line
            while not isinstance(last := next(self._events), yaml.CollectionEndEvent):
                self._add(node, last, depth + 1)
                merges = merges or (last.value == "<<" and not last.style)
            if merges:
                self._merge(node, line)
        if event.anchor:
            size = last.end_mark.index - event.start_mark.index + self._aliased - aliased
            self._anchors[event.anchor] = node, size
        return node

    def _add(self, mapping: dict[str, Any], key: Any, depth: int) -> None:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarEvent):
            raise self._file.error(line, "a key is not plain text")
        if key.value in mapping:
            raise self._file.error(line, f"the key {key.value!r} stands twice", "keys must differ")
        mapping[key.value] = self._node(next(self._events), depth)

    def _merge(self, mapping: dict[str, Any], line: int) -> None:
        bases = mapping.pop("<<")
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise self._file.error(line, "<< merges only mappings")
            mapping.update(base | mapping)

    def _alias(self, anchor: str | None, line: int) -> Any:
        if anchor not in self._anchors:
            raise self._file.error(line, f"the alias *{anchor} has no finished anchor")
        node, size = self._anchors[anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            cause = f"the aliases stand for over the limit of {MAX_ALIASED} characters"
            raise self._file.error(line, cause, "use fewer aliases")
        return node


def _bare(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        number = float(text) if "." in text else int(text)
        return number if canonical(number) == text.encode() else text
    return _WORDS.get(text, text)
