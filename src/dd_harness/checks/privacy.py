"""Applies a privacy policy to a JSON value or to the parts of an A2A message. No I/O."""

import base64
import binascii
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from dd_harness.base.text import Decoded, decode
from dd_harness.domain.profile import BINARY, Policy
from dd_sdk.documents import DocumentError, Json, parse

MAX_PASSES = 4
"""A removal can uncover what was glued to it. Text that still changes after these goes whole."""
MAX_JSON_IN_JSON = 2
"""How many strings deep JSON is read as JSON. Below that it is screened as text."""
_CITATION = frozenset({"source_id", "content_hash", "snapshot_ref"})
_HASH = re.compile(r"(?:sha256:)?[0-9a-f]{64}")
_A2A_IDS = frozenset({"messageId", "artifactId", "taskId", "contextId", "referenceTaskIds"})
_ID_KEY = re.compile(
    r"(?:message|artifact|task|context|invocation|agent|(?:tool_?|function_?)?call|tool_?use)_?id",
    re.IGNORECASE,
)
_OF_A_CALL = frozenset({"function", "args", "arguments", "input", "response"})
_ID = re.compile(r"\S{1,256}")
_GENERATED = re.compile(r"[A-Za-z][\w.:-]{0,255}", re.ASCII)
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"})
_UNNAMED = frozenset({"value", "number", "home", "work", "default", "example", "examples"})
"""Keys that say nothing of their value, which goes by its object's name."""
_NAMING = ("name", "key", "type", "system", "label")
_HOLDS_NAMES = {
    "tool_calls",
    "function",
    "custom",
    "tools",
    "allowed_tools",
    "json_schema",
    "format",
}
_CALL_IDS = ("id", "call_id", "tool_call_id")
_SEALED = frozenset({"encrypted_content", "signature", "thought_signature", "data"})
"""Where a provider's own ciphertext comes back to it. One changed letter would spoil that."""
_CIPHERTEXT = re.compile(r"[A-Za-z0-9+/_-]{64,}={0,2}")
_JSON_BEGINS = re.compile(r"\s*[\[{]")
_SCALAR = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[^\s"\[\]{},:]+')
_DATA_URL = re.compile(r"data:[^,\s]{0,200};base64,")
_NOT_TEXT = re.compile(r"\A%PDF-|[\x00-\x08\x0e-\x19\x1c-\x1f]")

Edit = tuple[int, int, str]
"""Start, end and what stands there instead."""


@dataclass(frozen=True)
class Screened:
    value: Any
    """Without what was found, refused kinds included, so that a refusal can be recorded."""
    counts: dict[str, int] = field(default_factory=dict)
    refused: tuple[str, ...] = ()


def marker(kind: str) -> str:
    return f"[{kind} removed]"


def screen(policy: Policy, value: Any) -> Screened:
    """The value is given back itself, not copied, when nothing is found."""
    if not policy:
        return Screened(value)
    screening = _Screening(policy)
    return screening.result(screening.value(value))


def screen_chat(policy: Policy, system: Any, messages: list[Any], params: Json) -> Screened:
    """A request to any of OpenAI's routes, as a tuple of the same three. It stays a valid one."""
    screening = _Screening(policy, sealed=_SEALED)
    aliases: dict[str, str] = {}
    unnameable = Counter[str]()

    def aliased(text: str, is_id: bool = True) -> str:
        """A marker is no valid id or name, and would make two of them one."""
        if (is_id and screening.is_generated(text)) or screening.value(text) is text:
            return text
        return aliases.setdefault(text, f"removed{len(aliases) + 1:02}")

    def named(name: str) -> str:
        """The model must answer with this name, so nothing can stand in for it."""
        if not screening.is_generated(name):
            before = screening.counts.copy()
            screening.value(name)
            unnameable.update(screening.counts - before)
        return name

    def tool(given: Any) -> Any:
        """A message, a tool, a call of one or a choice among them, with its ids and names."""
        if isinstance(given, list):
            return [tool(each) for each in given]
        if not isinstance(given, dict):
            return screening.value(given)
        own = {key: tool(given[key]) for key in given if key in _HOLDS_NAMES}
        own |= {key: aliased(given[key]) for key in _CALL_IDS if isinstance(given.get(key), str)}
        if isinstance(name := given.get("name"), str):
            own["name"] = (
                aliased(name, given["role"] == "tool") if given.get("role") else named(name)
            )
        return {**screening.value({**given, **dict.fromkeys(own)}), **own}

    def parameter(name: str, given: Any) -> Any:
        if name in ("tools", "tool_choice", "response_format", "text"):
            return tool(given)
        return given if isinstance(given, int | float) else screening.value(given, name)

    result = screening.result(
        (
            screening.value(system),
            tool(messages),
            {name: parameter(name, given) for name, given in params.items()},
        )
    )
    return Screened(result.value, result.counts, tuple(sorted({*result.refused, *unnameable})))


def screen_parts(policy: Policy, parts: Sequence[Json], joined: bool = False) -> Screened:
    """`joined`: consecutive text parts are chunks of one text, so a value may straddle them."""
    if not policy:
        return Screened(parts)
    screening, screened = _Screening(policy), list[Json]()
    for chunks, group in groupby(parts, lambda part: joined and isinstance(part.get("text"), str)):
        run = list(group)
        if chunks:
            texts = screening.chunks([part["text"] for part in run])
            screened += (
                {**screening.part({**part, "text": ""}), "text": text}
                for part, text in zip(run, texts, strict=True)
            )
        else:
            screened += map(screening.part, run)
    return screening.result(screened if screening.counts else parts)


class _Screening:
    def __init__(self, policy: Policy, sealed: frozenset[str] = frozenset()) -> None:
        # The numbering plans are slow to load, and most deployments never need them.
        from dd_harness.checks.detectors import Finder

        self._actions = policy.actions
        self._sealed = sealed
        self._find = Finder(policy).find
        self._clean: set[tuple[str, str]] = set()
        self._in_content = False
        self._json_depth = 0
        self.counts = Counter[str]()

    def result(self, value: Any) -> Screened:
        counts = {kind: self.counts[kind] for kind in self._actions if self.counts[kind]}
        refused = tuple(kind for kind in counts if self._actions[kind] == "refuse")
        return Screened(value, counts, refused)

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str):
            return self._string(value, name)
        if isinstance(value, dict):
            return self._object(value, name)
        if isinstance(value, list | tuple):
            items = [self.value(item, name) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else type(value)(items)
        if isinstance(value, int | float) and 10**6 <= value < 10**19 and value == int(value):
            digits = str(int(value))
            screened = self._string(digits, name)
            return value if screened is digits else screened
        return value

    def _object(self, given: Json, outer: str = "") -> Json:
        screened: Json = {}
        changed, clashes, in_content = False, 1, self._in_content
        for key, item in given.items():
            name = base = self._string(key, "")
            while name in screened or (name is not key and name in given):
                clashes += 1
                name = f"{base} #{clashes}"
            if self._is_structure(given, key, item):
                screened[name] = item
            elif key == "parts" and isinstance(item, list):
                screened[name] = self._parts(item)
            else:
                self._in_content = in_content or key in ("data", "metadata")
                screened[name] = self.value(item, _label(given, name, outer)[-64:])
                self._in_content = in_content
            changed = changed or name is not key or screened[name] is not item
        return screened if changed else given

    def _is_structure(self, holder: Json, key: str, item: Any) -> bool:
        """Whether the item is an id or a bound that the document needs as it stands."""
        if key in _A2A_IDS and not self._in_content:
            is_a2a = "messageId" in holder or "artifactId" in holder
            ids = item if isinstance(item, list) else [item]
            if all(type(i) is str and _ID.fullmatch(i) and (is_a2a or "@" not in i) for i in ids):
                return True
        if not isinstance(item, str):
            return key in _BOUNDS and "type" in holder and isinstance(item, int | float)
        if key in self._sealed and not self._json_depth and _CIPHERTEXT.fullmatch(item):
            kind = holder.get("type")
            if key != "data" or kind in ("redacted_thinking", "reasoning.encrypted"):
                return all(found in ("phone", "card") for _, _, found in self._find(item))
        if key in _CITATION:
            return "source_id" in holder and bool(_HASH.fullmatch(str(holder.get("content_hash"))))
        of_a_call = key in ("id", "name") and not _OF_A_CALL.isdisjoint(holder)
        if of_a_call and "function" not in holder:
            of_a_call = "name" in holder
        return bool(of_a_call or _ID_KEY.fullmatch(key)) and self.is_generated(item)

    def is_generated(self, text: str) -> bool:
        """One word, such as `call_5820193`, whose digits look like a number only by chance."""
        if not _GENERATED.fullmatch(text):
            return False
        return all(kind in ("phone", "card") for _, _, kind in self._find(text))

    def _parts(self, given: list[Any]) -> list[Any]:
        """Parts inside a document, as in a guard's question, may hold files too."""
        parts = [self.part(item) if isinstance(item, dict) else self.value(item) for item in given]
        return given if parts == given else parts

    def _string(self, text: str, name: str) -> str:
        if not text or (text, name) in self._clean:
            return text
        if head := _DATA_URL.match(text):
            encoded = text[head.end() :]
            content = self._file(encoded)
            if content is None:
                return marker(BINARY)
            return text if content is encoded else head[0] + content
        [screened] = self.chunks([text], name)
        if screened is text:
            self._clean.add((text, name))
        return screened

    def chunks(self, chunks: list[str], name: str = "") -> list[str]:
        """Each marker stands in the chunk where its value began."""
        if (edits := self._in_json("".join(chunks), name)) is not None:
            return _replaced(chunks, edits) if edits else chunks
        for _ in range(MAX_PASSES):
            hits = self._find("".join(chunks), name)
            if not hits:
                return chunks
            self.counts.update(kind for _, _, kind in hits)
            chunks = _replaced(chunks, [(start, end, marker(kind)) for start, end, kind in hits])
        return [marker(hits[0][2]), *[""] * (len(chunks) - 1)]

    def _in_json(self, text: str, name: str) -> list[Edit] | None:
        """Text that is JSON, such as a tool's arguments, stays JSON. None for any other text."""
        if not _JSON_BEGINS.match(text) or self._json_depth == MAX_JSON_IN_JSON:
            return None
        if self._find("{}", name):  # under this name, any text is a secret
            return None
        try:
            document = parse(text)
        except DocumentError:
            return None
        self._json_depth += 1
        screened = self.value(document, name)
        self._json_depth -= 1
        return [] if screened is document else _json_edits(text, document, screened)

    def part(self, part: Json) -> Json:
        raw = part.get("raw")
        if not isinstance(raw, str):
            return self._object(part)
        rest = self._object({key: item for key, item in part.items() if key != "raw"})
        content = self._file(raw)
        if content is None:
            return {**rest, "text": marker(BINARY), "mediaType": "text/plain"}
        return {**rest, "raw": content}

    def _file(self, encoded: str) -> str | None:
        """A file in base64, screened in its own encoding. None if it has to go."""
        read = _as_text(encoded)
        if read is None:
            if BINARY not in self._actions:
                return encoded
            self.counts[BINARY] += 1
            return None
        [screened] = self.chunks([read.text])
        if screened is read.text:
            return encoded
        return base64.b64encode(read.encode(screened)).decode()


def _label(holder: Json, key: str, outer: str) -> str:
    """What says the kind of a value, as in `{"name": "DB_PASSWORD", "value": ...}`."""
    if outer in ("dependentRequired", "dependencies"):  # a schema's lists of property names
        return ""
    if key not in _UNNAMED:
        return key
    names = (holder.get(naming) for naming in _NAMING) if key in ("value", "number") else ()
    named = [name[-64:] for name in names if isinstance(name, str)]
    return " ".join([outer, *reversed(named)])


def _json_edits(text: str, before: Any, after: Any) -> list[Edit]:
    """Only the keys and values that changed are written anew, so the layout stays."""
    places = zip(_SCALAR.finditer(text), _scalars(before), _scalars(after), strict=False)
    edits = [
        (*place.span(), json.dumps(new, ensure_ascii=place[0].isascii()))
        for place, old, new in places
        if new != old
    ]
    if json.loads(_replaced([text], edits)[0]) == after:
        return edits
    return [(0, len(text), json.dumps(after))]  # a file was removed, and the shape changed


def _scalars(value: Any) -> Iterator[Any]:
    """Keys and values, in the order in which they are written."""
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            item = [each for pair in item.items() for each in pair]
        if isinstance(item, list):
            waiting += reversed(item)
        else:
            yield item


def _as_text(encoded: str) -> Decoded | None:
    try:
        # ProtoJSON allows either alphabet, and no padding.
        letters = "".join(encoded.split()).rstrip("=")
        content = base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        return None
    decoded = decode(content)
    if decoded is None or (b"\0" in content and not decoded.mark):
        return None  # a binary file can pass for UTF-16 without a mark
    return None if _NOT_TEXT.search(decoded.text) else decoded


def _replaced(chunks: list[str], edits: list[Edit]) -> list[str]:
    whole, replaced, waiting = "".join(chunks), [], edits[::-1]
    done = limit = 0
    for chunk in chunks:
        limit += len(chunk)
        pieces = []
        while waiting and waiting[-1][0] < limit:
            start, end, instead = waiting.pop()
            pieces += [whole[done:start], instead]
            done = end
        replaced.append("".join([*pieces, whole[done:limit]]))
        done = max(done, limit)
    return replaced
