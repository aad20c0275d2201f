"""An agent's answer: its events assembled into a task, and the text in its parts.

An agent may cut its words into the parts of a message, status messages, appended chunks or separate
artifacts. `answer_text` is what it said. Nothing in A2A tells a cut from the end of a statement, so
a check reads `readings`, and a removal goes through `rewritten`. All are linear in the output.
"""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from operator import is_
from typing import Any

import orjson

from dd_harness.base.room import ON_THE_LOOP_BYTES, weigh
from dd_harness.domain.events import Chunk, Event, Result, Status
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.failure import Failure
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

MAX_TOOL_EVIDENCE = 2**18
"""The characters of one tool's result that count as evidence."""
_LEAST_PIECE_BYTES = len('{"artifactId":"","parts":[{"text":""}]}')


def is_same(one: object, other: object) -> bool:
    """As JSON, in which 1 is 1.0 and is not `true`."""
    if one != other:
        return False
    return orjson.dumps(one) == orjson.dumps(other) or canonical(one) == canonical(other)


@dataclass
class Output:
    __slots__ = ("__dict__", "_grown", "_places")  # these stay out of `vars`, and of the record

    state: str = "submitted"
    message: Json | None = None
    """The message of the current status."""
    history: list[Json] = field(default_factory=list)
    """The agent's other messages in this turn."""
    artifacts: list[Json] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)
    bare: bool = False
    task_id: str | None = None
    context_id: str | None = None

    def __post_init__(self) -> None:
        self._places = _places(self.artifacts) if self.artifacts else {}
        self._grown: set[int] = set()
        """The places of the artifacts that it has appended to. All others are shared."""

    def holds(self, artifact: Json) -> bool:
        """Whether it has this very artifact, found without a search."""
        place = self._places.get(artifact["artifactId"])
        if place is None or (held := self.artifacts[place]) != artifact:
            return False
        if held is artifact:
            return True
        shared = {"parts": ()} if all(map(is_, held["parts"], artifact["parts"])) else {}
        return is_same(held | shared, artifact | shared)

    def stored(self) -> Json:
        return {name: value for name, value in vars(self.copy()).items() if value}

    def copy(self) -> "Output":
        """It shares nothing that `apply` changes in place."""
        artifacts = self.artifacts.copy()
        for place in self._grown:
            artifacts[place] = _copied(artifacts[place])
        lists = self.history.copy(), artifacts, self.metadata.copy()
        return Output(self.state, self.message, *lists, self.bare, self.task_id, self.context_id)

    @property
    def messages(self) -> list[Json]:
        return [*self.history, self.message] if self.message else self.history

    @property
    def parts(self) -> list[Json]:
        """The answer itself: each artifact's parts, then those of the status message."""
        holders = [*self.artifacts, self.message] if self.message else self.artifacts
        return [part for holder in holders for part in holder["parts"]]

    def changes(self, event: Event) -> list[Status | Chunk]:
        """An event as the steps that bring this output up to it."""
        if not isinstance(event, Result):
            return [event]
        changes: list[Status | Chunk] = []
        if event.history:
            history = list(event.history)
            if event.status.message in history:  # some SDKs list the current message there too
                del history[-1 - history[::-1].index(event.status.message)]
            changes += [Status("working", m, anew=True) for m in untold(history, self.messages)]
        changes += [Chunk(a, last=True) for a in event.artifacts if not self.holds(a)]
        return [*changes, event.status]

    def apply(self, change: Status | Chunk) -> None:
        if isinstance(change, Chunk):
            self._add(change)
            return
        if self.message and (change.anew or self.message != change.message):
            self.history.append(self.message)
        self.state, self.message = change.state, change.message
        self.task_id = change.task_id or self.task_id
        self.context_id = change.context_id or self.context_id
        if change.metadata:
            self.metadata.update(change.metadata)

    def _add(self, chunk: Chunk) -> None:
        new = chunk.artifact
        place = self._places.setdefault(new["artifactId"], len(self.artifacts))
        if place == len(self.artifacts):
            self.artifacts.append(new)
        elif chunk.append:
            if place not in self._grown:
                self._grown.add(place)
                self.artifacts[place] = _copied(self.artifacts[place])
            old = self.artifacts[place]
            old["parts"] += new["parts"]
            if "metadata" in new:
                old.setdefault("metadata", {}).update(new["metadata"])
        else:
            self.artifacts[place] = new
            self._grown.discard(place)


def weight_of(output: Output | None, *beside: object) -> int:
    """For `aside`. Many pieces, long texts and files show that it is large, with no copy made."""
    if output is None:
        return weigh(*beside)
    least = _LEAST_PIECE_BYTES * (len(output.artifacts) + len(output.history))
    if least <= ON_THE_LOOP_BYTES:
        least = sum([len(part.get("text") or part.get("raw", "")) for part in output.parts])
    return least if least > ON_THE_LOOP_BYTES else weigh(vars(output), *beside)


@dataclass
class Reply:
    """What came of calling an agent."""

    output: Output
    failure: Failure | None = None
    witnessed: Sequence[Json] = ()
    """The spans that the harness wrote itself while it served the run's grant."""
    children: Mapping[str, Json] = field(default_factory=dict)
    """The envelopes of the runs that the agent delegated, by id."""
    checked: Json | None = None
    """Of a held reply that the privacy gate may have changed: the answer that passed before."""
    tool_results: Sequence[Evidence] = ()
    """What the agent's tools gave it."""
    tool_calls: Mapping[str, str] = field(default_factory=dict)
    """The action class of each tool that was called."""
    paused: bool = False
    """A workflow has gone as far as it can until a steward decides."""


def tool_result(invocation_id: str, tool: str, output: Output) -> Evidence:
    """The text and data that a tool gave, as evidence. Files are not read."""
    text, data = text_of(output.parts), [part["data"] for part in output.parts if "data" in part]
    content: Json = {"text": text[:MAX_TOOL_EVIDENCE]} if text else {}
    if data and len(text) + len(orjson.dumps(data)) <= MAX_TOOL_EVIDENCE:
        content["data"] = data[0] if len(data) == 1 else data
    return Evidence("tool", f"invocation:{invocation_id}", content, "witnessed", tool=tool)


def untold(messages: Iterable[Json], told: Iterable[Json]) -> list[Json]:
    """The messages beyond those told. An agent may use one id for many, so ids are counted."""
    left, new = Counter(message["messageId"] for message in told), []
    for message in messages:
        left[message["messageId"]] -= 1
        if left[message["messageId"]] < 0:
            new.append(message)
    return new


def _places(artifacts: list[Json]) -> dict[str, int]:
    return {artifact["artifactId"]: place for place, artifact in enumerate(artifacts)}


def _copied(artifact: Json) -> Json:
    copy = artifact.copy()
    for key in ("parts", "metadata"):
        if key in copy:
            copy[key] = copy[key].copy()
    return copy


_BESIDE_PARTS = ("artifactId", "name", "description", "metadata", "extensions", "referenceTaskIds")
_OPENS_SENTENCE = re.compile(r"[A-Z][a-z]{3,}(?:[.,:!?…]*(?:\s|\Z))|[A-Z][a-z]* ")
_MAY_END = re.compile(r" |\A\d+\Z")
_WORDS = re.compile(r"[^\W\d]{2} +\S|\S +[^\W\d]{2}")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, kana and Han, which put no space between words."""
_CUT = re.compile(rf" .|. |\w[.,;:!?)]|[{_UNSPACED}][{_UNSPACED}。、\uff0c]", re.DOTALL)
"""The two characters on either side of a cut that no statement ends or begins with."""


_OF_TOOLS = (
    *("function_call", "function_response", "tool_call", "tool_response"),
    *("executable_code", "code_execution_result"),
)
_THOUGHT_MARKS = ("thought", "adk_thought", "kagent_thought")
_TYPE_MARKS = ("type", "adk_type", "kagent_type")


def is_aside(part: Json) -> bool:
    """Whether it is a thought, or a tool's call or result, as ADK, kagent and LangGraph mark it."""
    marks, data = part.get("metadata") or {}, part.get("data")
    if marks and any(marks.get(name) is True for name in _THOUGHT_MARKS):
        return True
    if "text" in part:
        return False
    return any(marks.get(name) in _OF_TOOLS for name in _TYPE_MARKS) or (
        isinstance(data, dict) and data.keys() == {"tool_results"}
    )


def beside_text(parts: Iterable[Json]) -> list[Json]:
    """The parts that an answer's text leaves out: data, files, thoughts and tool calls."""
    return [part for part in parts if "text" not in part or is_aside(part)]


def _apart(output: Output) -> tuple[Output, Output | None]:
    """The output without its asides, and with nothing else. Both share its parts."""
    if not any(is_aside(p) for one in (*output.messages, *output.artifacts) for p in one["parts"]):
        return output, None

    def only(aside: bool) -> Output:
        def kept(holder: Json) -> Json:
            return holder | {"parts": [p for p in holder["parts"] if is_aside(p) == aside]}

        return replace(
            output,
            message=output.message and kept(output.message),
            history=list(map(kept, output.history)),
            artifacts=list(map(kept, output.artifacts)),
        )

    return only(False), only(True)


def text_of(parts: Iterable[Json], between: str = "\n") -> str:
    return between.join(part["text"] for part in parts if "text" in part)


def bytes_of(part: Json) -> bytes:
    """Of a part that holds a file. ProtoJSON allows either alphabet, and no padding."""
    return base64.b64decode(part["raw"] + "==", altchars=b"-_")


def joined(texts: Iterable[str]) -> str:
    """Pieces of one text run on, and separate statements get a line each.

    They are pieces if any two of them meet as no statements do, such as at a space.
    """
    said = list(filter(None, texts))
    cut = len(said) > 1 and any(_CUT.match(left[-1] + right[0]) for left, right in pairwise(said))
    return ("" if cut else "\n").join(said)


def this_turn(output: Output, earlier: Sequence[Json]) -> Output:
    """Without the artifacts that earlier turns of the task left, unless they have changed."""
    if not earlier:
        return output
    before = Output(artifacts=list(earlier))
    artifacts = [artifact for artifact in output.artifacts if not before.holds(artifact)]
    return replace(output, artifacts=artifacts)


def answer_text(output: Output) -> str:
    """Its artifacts and its last message, or else what the agent said while it worked.

    Thoughts are no part of it.
    """
    output, _ = _apart(output)
    if not any(part.get("text", "").strip() for part in output.parts):
        said = [part.get("text", "") for message in output.history for part in message["parts"]]
        # Beside data or a file, separate statements are notes on progress, and no answer.
        only_notes = any("text" not in p for p in output.parts) and (
            len(said) < 2 or joined(said) != "".join(said)
        )
        return "" if only_notes else joined(said)
    written = joined(text_of(artifact["parts"], "") for artifact in output.artifacts)
    if written or not output.message:
        return "\n".join(
            filter(None, (written, _spoken([output.message] if output.message else [])))
        )
    last = _spoken([output.message])
    # The last piece of a stream of status messages may come with the final status.
    before = [text for message in output.history if (text := text_of(message["parts"], ""))]
    goes_on = before and last and (before[-1][-1] == " " or not _OPENS_SENTENCE.match(last))
    whole = "".join(before)
    if goes_on and not last.startswith(whole) and joined([*before, last]) == whole + last:
        return whole + last
    return last


def all_text(output: Output) -> str:
    """The answer, and then whatever else the agent said or thought while it worked."""
    output, asides = _apart(output)
    answer, working = answer_text(output), _spoken(output.history)
    thought = _spoken([*asides.messages, *asides.artifacts]) if asides else ""
    return "\n".join(filter(None, (answer, "" if answer.startswith(working) else working, thought)))


def readings(output: Output) -> Iterator[str]:
    """Each text that a reader gets who runs neighbouring pieces together."""
    for run in _runs(output):
        yield "".join(part["text"] for part in run)


def rewritten(output: Output, rewrite: Callable[[list[str]], list[str]]) -> Output:
    """A copy in which `rewrite` has had the pieces of each reading, and given as many back."""

    def own(holder: Json) -> Json:
        return {**holder, "parts": [dict(part) for part in holder["parts"]]}

    before, output = _texts(output), output.copy()
    output.artifacts[:] = map(own, output.artifacts)
    output.history[:] = map(own, output.history)
    output.message = own(output.message) if output.message else None
    for run in _runs(output):
        for part, text in zip(run, rewrite([part["text"] for part in run]), strict=True):
            part["text"] = text
    # Some agents repeat all that they have said so far, which shows a value as it grows.
    after = _texts(output)
    for (part, was), (following, goes_on) in reversed(
        list(pairwise(zip(after, before, strict=True)))
    ):
        repeated = len(was["text"]) > 3 and goes_on["text"].startswith(was["text"])
        if repeated and part == was and following != goes_on:
            part["text"] = following["text"][
                : _shared(goes_on["text"], following["text"], len(was["text"]))
            ]
    return output


def _shared(one: str, other: str, most: int) -> int:
    """The length of the beginning that two texts share, up to `most`."""
    differing = (at for at, (a, b) in enumerate(zip(one[:most], other, strict=False)) if a != b)
    return next(differing, most)


def _texts(output: Output) -> list[Json]:
    holders = (*output.messages, *output.artifacts)
    return [part for holder in holders for part in holder["parts"] if "text" in part]


def _spoken(messages: Sequence[Json]) -> str:
    return joined(part.get("text", "") for message in messages for part in message["parts"])


def _runs(output: Output) -> Iterator[list[Json]]:
    """Text parts that may be one text, the likeliest first, so that a value is found whole."""
    said, asides = _apart(output)
    if asides:  # the answer runs on past a thought, and a thought past the answer
        yield from _neighbours(said)
        yield from _neighbours(asides)
    yield from _neighbours(output)


def _neighbours(output: Output) -> Iterator[list[Json]]:
    def texts(holders: Sequence[Json]) -> list[Json]:
        return [part for holder in holders for part in holder["parts"] if part.get("text")]

    history, last = texts(output.history), texts([output.message] if output.message else [])
    written = texts(output.artifacts)
    statements = [
        *_statements([[part] for part in history + last]),
        *_statements([texts([artifact]) for artifact in output.artifacts]),
    ]
    yield from (run for run in statements if len(run) > 1 or len(statements) > 1)
    if len(statements) > 1:
        yield history + last + written
        if written and (history or last):
            yield written + history + last
        if written and history and last:
            yield history + written + last
    # A neighbour may hide where a value begins or ends, so pieces are also read without theirs.
    for pieces in (history, history + last, *(texts([artifact]) for artifact in output.artifacts)):
        if len(pieces) > 1:
            yield pieces
            among = groupby(pieces, lambda part: bool(_WORDS.search(part["text"])))
            yield from (run for words, group in among if not words and len(run := list(group)) > 1)


def _statements(pieces: list[list[Json]]) -> list[list[Json]]:
    """The pieces run together, except where words end and a new sentence plainly opens."""
    runs: list[list[Json]] = []
    said = list(filter(None, pieces))
    for place, piece in enumerate(said):
        ahead = "".join(part["text"] for later in said[place : place + 2] for part in later[:2])
        opens = _OPENS_SENTENCE.match(piece[0]["text"] if " " in piece[0]["text"] else ahead)
        if not runs or (opens and _MAY_END.search(runs[-1][-1]["text"])):
            runs.append([])
        runs[-1] += piece
    return runs


def strings_in(value: Any, *, keys: bool = False) -> Iterator[str]:
    """Every string value; with `keys`, every key and number too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        if keys:
            yield from value
        for item in value.values():
            yield from strings_in(item, keys=keys)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item, keys=keys)
    elif keys and type(value) in (int, float):
        yield str(value)


def readable(holder: Json, between: str) -> Iterator[str]:
    """All that a reader could take from a message or an artifact, files that are text included."""
    yield text_of(holder["parts"], between)
    yield from strings_in([holder.get(k) for k in _BESIDE_PARTS], keys=True)
    files = bytearray()
    for part in holder["parts"]:
        rest = [value for name, value in part.items() if name not in ("text", "raw")]
        yield from strings_in(rest, keys=True)
        if "raw" in part:
            files += bytes_of(part) + between.encode()
    if files:
        yield files.decode(errors="replace")
