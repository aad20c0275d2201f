"""Evidence as text: its records, which of them a sentence names, and the passage to compare."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from operator import is_
from typing import Any

import orjson

from dd_harness.base.cached import cached_property, until_erasure
from dd_harness.checks.sentences import spans
from dd_harness.checks.terms import Known, stretches, terms_in
from dd_harness.domain.evidence import Evidence

PASSAGE_WORDS = 110
_LINE_WORDS = 60
_WHOLE_WORDS = 70
"""A record this short is shown whole."""
_MAX_HOLDERS = 50
"""Of the lines or records that have a word, only so many are looked at."""
_MAX_READ = 500
"""Of more records, only those that a sentence is tied to stay as they were read."""
_MAX_DEPTH = 32
_SUBJECT = "\0"
_REMEMBERED, _REMEMBERED_BYTES = 256, 4096
"""How many pinned records are kept as they were read, and the size of the largest."""

_COMMON = frozenset(
    """a about additionally all also an and any are as at be because been being both but by can
    could did do does each for from furthermore had has have he her here his how however i if in
    include includes including into is it its just may might more most much no not of on one or
    other our out overall s she should so some such t than that the their them then there these they
    this those to too up us very was we well were what when where which while who whom will with
    would you your""".split()  # noqa: SIM905
)
_WORD = re.compile(r"[^\W\d_]++|\d++(?:\.\d+)?")
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|ed|es|ly|[sey])$")
_TOKEN = re.compile(r"\w++(?:[-.#/:]\w++)*\+?")
_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]{2}|[A-Z]{2}|\d)|(?<=[A-Z])(?=[A-Z][a-z]{2})|[_\s]+")
_NAME_KEY = re.compile(r"(?:\w+ )?(?:name|title)|label|acronym")
_ID_KEY = re.compile(r"(?:[\w.]+ )?(?:id|identifier)|doi|orcid|ror|isbn|key|code")
_TEXT_KEYS = ("text", "content", "body", "snippet", "page_content")
_OF_A_TEXT = ("heading", "title", "file", "id", "source_id", "score", "page", "pages")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False, "Yes": True, "No": False}
_GROUPING = ("attributes", "properties", "fields", "data", "metadata", "details")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)(?:T|\b)")
_MONTHS = "January February March April May June July August September October November December"
_MONTH = re.compile(_MONTHS.replace(" ", "|"))
_NEGATION = re.compile(r"\b(?:no|not|nor|non|never|without|lacks?|cannot)\b|n't", re.I)
_QUALITY = re.compile(r"(?:ed|ble|ive|ous|ant|ent)\b|\b(?:free|libre|open|public|good|valid)\b")
_KIND = re.compile(
    r"\w+(?:ed|ive|ble) (?:(?:licen[cs]e )?id|identifier|licen[cs]e|name|repository)"
)
_JSON = json.JSONDecoder()
_VISIBLE = re.compile(r"\S")
_WRAPPING = ("text", "data", "content", "result", "payload", "structuredContent")
_THING = re.compile(r"(?:ing|[^su]s|ion|ment|out|access|support|api|fi|review|ance|ence|ity)$")
_AM_OR_PM = re.compile(r"\d ?[ap]\.?m\b", re.I)
_DOI_PREFIX = re.compile(r"^(?:(?:dx\.)?doi\.org/|doi:)")
_CLOCK = re.compile(r"(?<![\d:])([01]?\d|2[0-3]):([0-5]?\d)(?::00)?(?![\d:])(-(?=\d+:))?")


@until_erasure(2**14)
def _stem(word: str) -> str:
    return word.removesuffix(".0") if word[0].isdigit() else _ENDING.sub("", word)[:6]


def stems(text: str) -> set[str]:
    """The words that carry meaning, cut so that their forms are equal."""
    return {_stem(word[:40]) for word in _WORD.findall(text.lower()) if word not in _COMMON}


def _joined(label: str) -> set[str]:
    """So that `take out` is found by `takeout`."""
    pairs = map("".join, pairwise(label.lower().split()))
    return {_stem(one) for one in pairs if one.isalpha()}


def _sought(sentence: str) -> set[str]:
    return stems(f"{sentence} {sentence.replace('-', '')}" if "-" in sentence else sentence)


class _Field(str):
    """A line that was written for a field. A flag also has the lines for true and for false."""

    label = yes = no = ""
    value: bool | None = None


@dataclass(eq=False)
class Record:
    """One thing that the evidence speaks of, or one text."""

    source_id: str
    content: Any
    names: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()

    @cached_property
    def lines(self) -> list[str]:
        """A sentence for each field, and the sentences of each text."""
        if isinstance(self.content, dict) and self.is_text:
            title = self.content.get("heading") or self.content.get("title")
            texts = [title and f"{title}:", *(self.content.get(key) for key in _TEXT_KEYS)]
            rest = {k: v for k, v in self.content.items() if k not in (*_TEXT_KEYS, *_OF_A_TEXT)}
            return [*_written(texts, (), ""), *_written(rest, (), "")]
        return list(_written(self.content, (), _SUBJECT if self.subject else ""))

    @cached_property
    def is_text(self) -> bool:
        """It is prose, such as a section of a document, and not the fields of one thing."""
        return not isinstance(self.content, dict) or any(
            isinstance(self.content.get(key), str) and " " in self.content[key]
            for key in _TEXT_KEYS
        )

    @cached_property
    def holders(self) -> dict[str, list[int]]:
        """For each stem, the lines that have it."""
        holders = defaultdict(list)
        for at, line in enumerate(self.lines):
            for stem in stems(line) | _joined(line.label if isinstance(line, _Field) else ""):
                holders[stem].append(at)
        return dict(holders)

    @cached_property
    def sizes(self) -> list[int]:
        return [max(line.count(" ") + 1, len(line) // 8) for line in self.lines]

    @cached_property
    def is_short(self) -> bool:
        return sum(self.sizes) <= _WHOLE_WORDS

    @cached_property
    def subject(self) -> str:
        return next((name for name in self.names + self.ids if not name.isdigit()), "")

    @cached_property
    def called(self) -> list[tuple[str, tuple[str, ...], bool]]:
        """Each way to name it: as written, as tokens, and whether that is an id."""
        names = [(name, name not in self.names) for name in (*self.names, *self.ids)]
        names += (
            [] if self.source_id.isdigit() else [(self.source_id, self.source_id not in self.names)]
        )
        names += [(name.replace("-", " "), True) for name in self.ids if "-" in name]  # CC BY 4.0
        found = []
        for name, by_id in names:
            if by_id and "10." in name:
                name = next((str(t.keys[0]) for t in terms_in(name) if t.kind == "DOI"), name)
            tokens = tuple(_TOKEN.findall(name.lower()))
            if tokens and not (name.isdigit() and len(name) < 4) and name not in _COMMON:
                found.append((name, tokens, by_id))
        return found

    def passage(self, sentence: str, called: str = "") -> str:
        """The lines that best cover the sentence. The record is `called` as the sentence has it."""
        called, lower = called or self.subject, sentence.lower()
        if not self.is_short:
            text = self._text(self._covering(sentence, called), sentence, called)
        elif called == self.subject and not any(map(lower.__contains__, self._own)):
            text = self._whole
        else:
            text = self._text(range(len(self.lines)), sentence, called)
        if ":" in text and _AM_OR_PM.search(sentence):
            text = _CLOCK.sub(_twelve_hours, text)
        if _MONTH.search(sentence):
            text = _ISO_DATE.sub(_in_words, text)
        return text.replace(_SUBJECT, called)

    @cached_property
    def _whole(self) -> str:
        """For every sentence that has neither its name nor its id."""
        return self._text(range(len(self.lines)), "", self.subject)

    @cached_property
    def _own(self) -> set[str]:
        return {one.lower() for one in self._naming.values()}

    def _text(self, chosen: Iterable[int], sentence: str, called: str) -> str:
        lines, naming = self.lines, self._naming
        text = " ".join(
            [self._named(at, sentence, called) if at in naming else lines[at] for at in chosen]
        )
        return f"About {_SUBJECT}: {text}" if self.names and _SUBJECT not in text else text

    @cached_property
    def _naming(self) -> dict[int, str]:
        """The record's name or id, by the line that gives it."""
        own = (*self.ids[:1], *self.names[:1])
        lines = enumerate(self.lines)
        return {
            at: one for at, line in lines for one in own if line.endswith(f"{_SUBJECT} is {one}.")
        }

    def _named(self, at: int, sentence: str, called: str) -> str:
        """The line that gives a name or an id has the sentence's capitals, and is no tautology."""
        value, subject = self._naming[at], _SUBJECT
        if (lower := value.lower()) == called.lower():
            others = [one for one in self.names[:1] + self.ids[:1] if one.lower() != lower]
            other = others[0] if others else called
            subject = _SUBJECT if other.isdigit() else other
        start = sentence.lower().find(lower)
        spelt = sentence[start : start + len(value)]
        spelt = spelt if spelt.lower() == lower and not spelt.islower() else value
        return f"{self.lines[at].rpartition(_SUBJECT)[0]}{subject} is {spelt}."

    def _is_prose(self, at: int) -> bool:
        return not isinstance(self.lines[at], _Field)

    @cached_property
    def _flags(self) -> dict[str, list[_Field]]:
        """The fields that say yes, no or nothing, by the words that tell one from the others."""
        flags = defaultdict(list)
        for line in self.lines:
            if isinstance(line, _Field):
                for stem in stems(line.label) | _joined(line.label):
                    flags[stem].append(line)
        return {stem: lines for stem, lines in flags.items() if len(lines) == 1 and lines[0].yes}

    def denied(self, sentence: str, called: str) -> Iterator[tuple[str, str]]:
        """For each flag that the sentence mentions: what the record says, and does not say."""
        if not self._flags or not (mentioned := _sought(sentence) & self._flags.keys()):
            return
        mentioned -= stems(self.subject)
        negates = bool(_NEGATION.search(sentence))
        for line in dict.fromkeys(self._flags[stem][0] for stem in sorted(mentioned)):
            wrong = [line.yes] * (line.value is not True)
            wrong += [line.no] * (line.value is not False and negates)
            for one in wrong:
                says = line.replace(_SUBJECT, called or self.subject or "it")
                yield says, one.replace(_SUBJECT, called or "it")

    def _covering(self, sentence: str, called: str) -> list[int]:
        own = stems(called)
        wanted = sorted((_sought(sentence) - own) & self.holders.keys())
        weight = {stem: math.log(1 + len(self.lines) / len(self.holders[stem])) for stem in wanted}
        shared = defaultdict(list)
        for stem in wanted:
            for at in self.holders[stem][:_MAX_HOLDERS]:
                shared[at].append(stem)

        def gain(at: int) -> float:
            return sum(map(weight.__getitem__, shared[at])) / float((self.sizes[at] + 10) ** 0.3)

        chosen: set[int] = set()
        room, left, least = PASSAGE_WORDS, sorted(shared, key=gain, reverse=True)[:40], 0.0
        while left := [at for at in left if at not in chosen and self.sizes[at] <= room]:
            best = max(left, key=gain)
            least = least or gain(best) / 10
            if gain(best) < least:
                break
            chosen.add(best)
            room -= self.sizes[best]
            for stem in shared[best]:  # a word that is covered counts for little from now on
                weight[stem] /= 4
        # A sentence of prose needs those around it. A field does not.
        beside = [at + step for at in sorted(chosen) for step in (1, -1) if self._is_prose(at)]
        beside = [at for at in beside if 0 <= at < len(self.lines) and self._is_prose(at)]
        for at in beside if chosen else range(len(self.lines))[:8]:
            if at not in chosen and self.sizes[at] <= room - PASSAGE_WORDS // 3:
                chosen.add(at)
                room -= self.sizes[at]
        return sorted(chosen)


def _in_words(date: re.Match[str]) -> str:
    said = f"{_MONTHS.split()[int(date[2]) - 1]} {int(date[3])}, {date[1]}"
    return said + (" " if date[0].endswith("T") else "")


def _twelve_hours(clock: re.Match[str]) -> str:
    hour = int(clock[1])
    said = f"{hour % 12 or 12}:{int(clock[2]):02} {'AM' if hour < 12 else 'PM'}"
    return said + (" to " if clock[3] else "")


class Item:
    """An item of evidence, read only as far as an answer makes it necessary."""

    def __init__(self, source_id: str, snapshot_ref: str | None, content: Any) -> None:
        self._source_id, self._snapshot_ref, self._content = source_id, snapshot_ref, content

    @staticmethod
    def of(item: Evidence) -> "Item":
        """Many answers cite the same pinned records, which are nobody's own words."""
        if item.snapshot_ref and len(form := orjson.dumps(item.content)) <= _REMEMBERED_BYTES:
            return _pinned(item.source_id, item.snapshot_ref, form)
        return Item(item.source_id, item.snapshot_ref, _content_of(item))

    @cached_property
    def records(self) -> list[Record]:
        return list(_records_in(self._source_id, self._content))

    @cached_property
    def stretches(self) -> list[str]:
        names = (
            name for name in (self._source_id, self._snapshot_ref) if name and not name.isdigit()
        )
        return stretches(dict.fromkeys([*names, *_texts_of(self._content)]))

    @cached_property
    def known(self) -> Known:
        return Known(self.stretches, _sizes_of(self._content))


@until_erasure(_REMEMBERED)
def _pinned(source_id: str, snapshot_ref: str | None, content: bytes) -> Item:
    return Item(source_id, snapshot_ref, _unpacked(orjson.loads(content), 0))


def _content_of(item: Evidence) -> Any:
    """What an item says. Of a child's envelope that is its answer and the records that it read."""
    if item.kind == "child" and isinstance(item.content, dict) and "outcome" in item.content:
        read = [one.get("content") for one in item.content.get("evidence") or ()]
        said = [
            _without_citations(item.content.get("payload")),
            item.content["outcome"].get("statement"),
        ]
        return _unpacked([part for part in (*said, *read) if part], 0)
    return _unpacked(item.content, 0)


def _without_citations(payload: Any) -> Any:
    """Its references and its class say nothing that a sentence could rest on."""
    if isinstance(payload, list):
        return [_without_citations(item) for item in payload]
    if not isinstance(payload, dict):
        return payload
    kept = payload.keys() - {"grounded_on", "schema_class"}
    return {key: _without_citations(item) for key, item in payload.items() if key in kept}


def _unpacked(value: Any, depth: int) -> Any:
    """Tools often give JSON as text, inside an MCP content block. The rest is not copied."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            value = _documents(value.strip())
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, list):
        items = [_unpacked(item, depth + 1) for item in value]
        return value if all(map(is_, items, value)) else items
    if not isinstance(value, dict):
        return value
    if value.get("type") == "text" and "text" in value:
        return _unpacked(value["text"], depth + 1)
    members = {key: _unpacked(item, depth + 1) for key, item in value.items()}
    return value if all(map(is_, members.values(), value.values())) else members


def _documents(text: str) -> Any:
    """A tool that returns a list may give each item as a JSON document of its own."""
    found, at = [], 0
    while start := _VISIBLE.search(text, at):
        value, at = _JSON.raw_decode(text, start.start())
        found.append(value)
    return found[0] if len(found) == 1 else found


def _texts_of(value: Any) -> Iterator[str]:
    """Every key and value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield _label(key)
            yield from _texts_of(item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts_of(item)
    elif value is not None:
        yield str(value)


def _sizes_of(value: Any) -> Iterator[int]:
    """Of every collection, since an answer may have counted its items."""
    if isinstance(value, dict | list):
        yield len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sizes_of(item)


def _records_in(source_id: str, content: Any) -> Iterator[Record]:
    """An item is one record, unless it only wraps several, as the results of a search do."""
    if isinstance(content, list) and any(isinstance(item, dict | list) for item in content):
        for item in content:
            yield from _records_in(source_id, item)
    elif not isinstance(content, dict):
        yield Record(source_id, content)
    else:
        record = Record(source_id, content, _values(content, _NAME_KEY), _values(content, _ID_KEY))
        if record.is_text:  # its title is a topic, which other texts may speak of too
            record.names = ()
        wrapped = {key: value for key, value in content.items() if _wraps(key, value, record)}
        for value in wrapped.values():
            yield from _records_in(source_id, value)
        if wrapped:
            record.content = {key: value for key, value in content.items() if key not in wrapped}
        if record.content:
            yield record


def _wraps(key: str, value: Any, outer: Record) -> bool:
    if outer.names or not isinstance(value, list | dict):
        return False
    if isinstance(value, dict):
        names = _values(value, _NAME_KEY)
        if key in _WRAPPING and not (key in _GROUPING and outer.ids):
            return True
        if key in names or key in _values(value, _ID_KEY):
            return True
        nested = (one for one in outer.content.values() if isinstance(one, list | dict))
        alone = len(list(islice(nested, 2))) == 1
        return alone and bool(names or any(map(_is_table, value.values())))
    return not outer.ids and _is_table(value)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)


def _values(content: dict[str, Any], keys: re.Pattern[str]) -> tuple[str, ...]:
    found = [
        (" " in _label(key), str(value).strip())
        for key, value in content.items()
        if type(value) in (str, int) and keys.fullmatch(_label(key).lower())
    ]
    found.sort(key=lambda one: one[0])
    return tuple(value for _, value in found if 0 < len(value) <= 200)


@until_erasure(2**12)
def _label(key: str) -> str:
    words = _HUMP.sub(" ", key[:200]).split()
    return " ".join(word.lower() if word.istitle() and len(words) > 1 else word for word in words)


def _written(value: Any, path: tuple[str, ...], subject: str) -> Iterator[str]:
    label = " ".join(dict.fromkeys(" ".join(path[-2:]).split())).removesuffix(" of")
    of = f" of {subject}" if subject else ""
    if isinstance(value, dict):
        if path and 1 < len(value) <= 10 and all(map(_is_brief, value.values())):
            listed = ", ".join(f"{_label(key)} {item}" for key, item in value.items())
            yield _Field(f"The {label}{of}: {listed}.")
            return
        for key, item in value.items():
            yield from _written(item, path if key in _GROUPING else (*path, _label(key)), subject)
    elif isinstance(value, list):
        if path and all(map(_is_brief, value)):
            for at in range(0, len(value) or 1, 12):
                listed = ", ".join(map(str, value[at : at + 12])) or "none"
                verb = "includes" if len(value) > 1 else "is"
                yield _Field(f"The {label}{of} {verb} {listed}.")
        else:
            for item in value:
                yield from _written(item, path[-1:], "" if isinstance(item, dict) else subject)
    elif not path:
        yield from _prose("" if value is None else str(value))
    elif value is None or isinstance(value, bool) or value in _FLAGS:
        flag = _FLAGS.get(value, value)
        yes, no = (_flag(path, one, subject or "it", flag is None) for one in (True, False))
        line = _Field(f"The {label}{of} is unknown." if flag is None else yes if flag else no)
        line.label, line.yes, line.no, line.value = path[-1], yes, no, flag
        yield line
    elif len(text := str(value).strip() or "unknown") > 160:
        for at, line_of_text in enumerate(_prose(text)):
            yield line_of_text if at else f"The {label}{of}: {line_of_text}"
    else:
        line = _Field(f"The {label}{of} is {' '.join(text.split()).removesuffix('.')}.")
        line.label = path[-1]
        yield line


def _is_brief(value: Any) -> bool:
    return type(value) in (str, int, float) and len(str(value)) < 80


def _flag(path: tuple[str, ...], value: bool, subject: str, unknown: bool) -> str:
    verb, _, rest = path[-1].partition(" ")
    quality = rest if verb in ("is", "has") and rest else path[-1]
    lower = quality.lower()
    thing = _THING.search(lower) or (len(path) == 1 and not _QUALITY.search(lower) and unknown)
    if verb == "has" or (verb != "is" and thing):
        return f"{subject} {'has' if value else 'does not have'} {quality}."
    if len(path) > 1 and " " not in quality:
        if _THING.search(path[-2].lower()):
            return f"{subject} {'has' if value else 'does not have'} {quality} {path[-2]}."
        subject = f"The {path[-2]} of {subject}"
    if _KIND.fullmatch(lower):
        quality = f"{'an' if lower[0] in 'aeiou' else 'a'} {quality}"
    return f"{subject} is {'' if value else 'not '}{quality}."


def _prose(text: str) -> Iterator[str]:
    for paragraph in re.split(r"\n(?![ \t]*[a-z])", text.replace(_SUBJECT, "")):
        for start, end in spans(paragraph):
            words = paragraph[start:end].split()
            for at in range(0, len(words), _LINE_WORDS):
                yield " ".join(words[at : at + _LINE_WORDS])[: _LINE_WORDS * 12]


@dataclass(frozen=True, slots=True)
class Naming:
    """A place where a sentence names a record."""

    start: int
    end: int
    records: list[Record]
    """Several, where they share the name."""
    by_id: bool


class Records:
    """All the records of a run.

    A table has many, and the garbage collector stops all calls while it goes through their objects.
    It passes over tuples and dicts of plain values, so the indexes hold places in `all`.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        # A tool may give its result twice, as text and as data.
        self.all = list({(one.source_id, repr(one.content)): one for one in records}.values())
        self._named: dict[tuple[str, ...], dict[int, bool]] = defaultdict(dict)
        self._lengths: dict[str, tuple[int, ...]] = {}
        """Of the names that begin with a token."""
        self._lower: set[str] = set()
        self._of: dict[str, list[Record]] = defaultdict(list)
        for at, read in self._reading():
            self._of[read.source_id].append(self.all[at])
            for name, tokens, by_id in read.called:
                if len(self._named[tokens]) < _MAX_HOLDERS:
                    self._named[tokens].setdefault(at, by_id)
                if len(tokens) not in (lengths := self._lengths.get(tokens[0], ())):
                    self._lengths[tokens[0]] = *lengths, len(tokens)
                if name.islower():
                    self._lower.add(name)

    def _reading(self) -> Iterable[tuple[int, Record]]:
        """Among many, each is a copy, so that its lines and words soon go."""
        return enumerate(map(replace, self.all) if len(self.all) > _MAX_READ else self.all)

    def of(self, source_ids: Iterable[str]) -> list[Record]:
        """The records of these items; or none, if they are too many to narrow a search."""
        found = (record for name in source_ids for record in self._of.get(name, ()))
        some = list(islice(found, _MAX_HOLDERS + 1))
        return some if len(some) <= _MAX_HOLDERS else []

    def named_in(self, sentence: str) -> list[Naming]:
        """The longest names first, so that `MIT No Attribution` is not taken for `MIT`."""
        tokens = list(map(str.lower, _TOKEN.findall(sentence)))
        if "doi" in sentence.lower():
            tokens = [_DOI_PREFIX.sub("", word) for word in tokens]
        if self._lengths.keys().isdisjoint(tokens):
            return []
        found = list(_TOKEN.finditer(sentence))
        namings, at = [], 0
        while at < len(tokens):
            step = 1
            for length in sorted(self._lengths.get(tokens[at], ()), reverse=True):
                named = self._named.get(key := tuple(tokens[at : at + length]))
                said = found[at][0]
                ordinary = length == 1 and said.isalpha() and said.islower()
                if named and not (ordinary and said not in self._lower):
                    step = len(key)
                    span = found[at].start(), found[at + step - 1].end()
                    records = [self.all[place] for place in named]
                    namings.append(Naming(*span, records, all(named.values())))
                    break
            at += step
        return namings

    @cached_property
    def _holders(self) -> dict[str, tuple[int, ...]]:
        holders = defaultdict(list)
        for at, read in self._reading():
            for stem in read.holders:
                holders[stem].append(at)
        return {stem: tuple(places) for stem, places in holders.items()}

    def is_about(self, record: Record, sentence: str) -> bool:
        """A short record with an id has several of its words, and all others add at most one."""
        if not (record.ids and record.is_short):
            return False
        words = stems(sentence)
        own = words & record.holders.keys()
        return len(own) > 1 and len((words - own) & self._holders.keys()) <= 1

    def nearest(self, sentence: str, among: Sequence[Record] = ()) -> Record:
        """The record that shares the most, and the rarest, of the sentence's words."""
        among = among or self.all
        if len(among) == 1:
            return among[0]
        if not (shared := self._holders.keys() & stems(sentence)):
            return among[0]
        scores: dict[Record, float] = defaultdict(float)
        few = among if among is not self.all else None
        for stem in sorted(shared):
            holders = self._holders[stem]
            if few:
                having = [one for one in few if stem in one.holders]
            else:
                having = [self.all[at] for at in holders[:_MAX_HOLDERS]]
            for record in having:
                scores[record] += math.log(1 + len(self.all) / len(holders))
        return max(scores, key=scores.__getitem__, default=among[0])
