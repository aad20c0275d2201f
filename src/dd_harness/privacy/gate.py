"""Applies a privacy policy to a JSON value or to the parts of an A2A message. No I/O."""

import base64
import binascii
import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from dd_harness.privacy.rules import BINARY, Policy
from dd_sdk.documents import Json

MAX_PASSES = 4
"""A removal can uncover what was glued to it. Text that still changes after these goes whole."""
_CITATION = frozenset({"source_id", "content_hash", "snapshot_ref"})
_PROTOCOL_IDS = frozenset({"messageId", "artifactId", "taskId", "contextId", "tool_call_id"})
_PROTOCOL_IDS |= {"invocation_id", "agent_id", "task_id", "context_id"}
_ID = re.compile(r"\S{1,256}")
_DATA_URL = re.compile(r"data:[^,\s]{0,200};base64,")
_MARKS = {
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = re.compile(r"\A%PDF-|[\x00-\x08\x0e-\x19\x1c-\x1f]")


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
    def __init__(self, policy: Policy) -> None:
        # The numbering plans are slow to load, and most deployments never need them.
        from dd_harness.privacy.finding import Finder

        self._actions = policy.actions
        self._find = Finder(policy).find
        self._clean: set[tuple[str, str]] = set()
        self.counts = Counter[str]()

    def result(self, value: Any) -> Screened:
        counts = {kind: self.counts[kind] for kind in self._actions if self.counts[kind]}
        refused = tuple(kind for kind in counts if self._actions[kind] == "refuse")
        return Screened(value, counts, refused)

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, str):
            return self._string(value, name)
        if isinstance(value, dict):
            return self._object(value)
        if isinstance(value, list | tuple):
            items = [self.value(item, name) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else type(value)(items)
        if isinstance(value, int | float) and 10**6 <= value < 10**19 and value == int(value):
            digits = str(int(value))
            screened = self._string(digits, name)
            return value if screened is digits else screened
        return value

    def _object(self, given: Json) -> Json:
        citation = "source_id" in given and "content_hash" in given
        screened: Json = {}
        changed, clashes = False, 1
        for key, item in given.items():
            name = base = self._string(key, "")
            while name in screened or (name is not key and name in given):
                clashes += 1
                name = f"{base} #{clashes}"
            kept = isinstance(item, str) and (
                (citation and key in _CITATION) or (key in _PROTOCOL_IDS and _ID.fullmatch(item))
            )
            if key == "parts" and isinstance(item, list):
                screened[name] = self._parts(item)
            else:
                screened[name] = item if kept else self.value(item, name[-64:])
            changed = changed or name is not key or screened[name] is not item
        return screened if changed else given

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
        for _ in range(MAX_PASSES):
            hits = self._find("".join(chunks), name)
            if not hits:
                return chunks
            self.counts.update(kind for _, _, kind in hits)
            chunks = _replaced(chunks, hits)
        return [marker(hits[0][2]), *[""] * (len(chunks) - 1)]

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
        text, encoding = read
        [screened] = self.chunks([text])
        return encoded if screened is text else base64.b64encode(screened.encode(encoding)).decode()


def _as_text(encoded: str) -> tuple[str, str] | None:
    try:
        # ProtoJSON allows either alphabet, and no padding.
        letters = "".join(encoded.split()).rstrip("=")
        content = base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        return None
    for encoding in (_MARKS.get(content[:2], "utf-8"), "cp1252"):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        return None if _NOT_TEXT.search(text) else (text, encoding)
    return None


def _replaced(chunks: list[str], hits: list[tuple[int, int, str]]) -> list[str]:
    whole, replaced, waiting = "".join(chunks), [], hits[::-1]
    done = limit = 0
    for chunk in chunks:
        limit += len(chunk)
        pieces = []
        while waiting and waiting[-1][0] < limit:
            start, end, kind = waiting.pop()
            pieces += [whole[done:start], marker(kind)]
            done = end
        replaced.append("".join([*pieces, whole[done:limit]]))
        done = max(done, limit)
    return replaced
