"""Which record a sentence is about, and whether it gives an identifier the wrong name."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from dd_harness.checks.passages import Naming, Record, Records, stems
from dd_harness.checks.sentences import Sentence


class Tie(NamedTuple):
    """What a sentence says of one record."""

    record: Record
    said: str
    called: str = ""
    is_clear: bool = True
    """False where the words also speak of other records, so this one cannot support them all."""


Subject = tuple[Record, Naming]

_PRONOUN = re.compile(r"(?:(It|This one)(?:'s)?|(Its)|They|Their|Th(?:is|at|e) \w+)\b(?!')")
_LISTED = re.compile(r"(?:,? (and|or|nor|as well as)|,) (?:the )?", re.I)
_CLAUSE = re.compile(r"[;,]? (?:and|but|so|while|whereas|although|though) |[;,] ", re.I)
_COMPARING = re.compile(r"(?:un)?like (?:the )?", re.I)
_OPENING = re.compile(r"(?:(?:while|whereas|although|both|the|(neither)) )*", re.I)
_ELLIPSIS = re.compile(r" (?:is|are)( not|n't)?(?: too)?\.?")
_NAMING = re.compile(r"\b(?:name|named|called|id|identifier|doi|registered|listed|known)\b")
_SOURCE = r"([^\s,]+(?: [^\s,]+){0,4}?)"
_CITATION = re.compile(
    rf"^(?:according to|under|(?:as )?per|as stated in|in) {_SOURCE}, "
    rf"|^{_SOURCE} (?:says|states|specifies|notes)(?: that)? "
    r"|,? according to (\S+?)(?=\.?$)| [(\[]([^()\[\]]{1,120})[)\]]",
    re.I,
)
_DOCUMENT = re.compile(r"\b(?:policy|document|guidelines|guidance|handbook|record)$")
_IS = re.compile(r" (?:is|are)(?: both| all)?( not|n't)?\b")


def tie(
    sentence: Sentence,
    namings: list[Naming],
    records: Records,
    cited: Sequence[Record],
    topic: Record | None,
) -> Iterator[Tie]:
    """To the records that it names; or else to the one that its pronoun or heading stands for;
    or else to the nearest of those that it cites."""
    said = sentence.plain
    nearest = records.nearest(said, cited)
    if subjects := namings and _subjects(said, namings, records):
        if all(_says_more(nearest, said, *subject) for subject in subjects):
            yield Tie(nearest, said)
        else:
            yield from _clauses(said, subjects)
        return
    pronoun = _PRONOUN.match(said)
    lead = sentence.lead
    above = _subjects(lead, records.named_in(lead), records) if lead else []
    if topic and pronoun and not topic.is_text and not _says_more(nearest, said, topic):
        record = topic
    elif len(above) == 1 and not _says_more(nearest, said, above[0][0]):
        record = above[0][0]
    else:
        record = nearest
    if pronoun and pronoun.lastindex and record.names:
        after = "'s" if pronoun[2] else " is" if pronoun[0].endswith("'s") else ""
        said = record.subject + after + said[pronoun.end() :]
    yield Tie(record, said)


def without_citation(said: str, record: Record) -> str:
    """A text does not say its own name, so it would not entail `Under pol-7, data is kept`."""
    file = record.content.get("file") if isinstance(record.content, dict) else None
    own = [name.lower() for name in (record.source_id, *record.ids, str(file or "")) if name]

    def dropped(found: re.Match[str]) -> str:
        source = found[found.lastindex or 0].lower()
        is_own = any(name in source for name in own if not name.isdigit())
        return "" if is_own or (found.start() == 0 and _DOCUMENT.search(source)) else found[0]

    return _CITATION.sub(dropped, said).strip() or said


def attributed(passage: str, said: str, record: Record) -> str:
    """The same for a sentence that needs the name, as `pol-7 requires you to keep data` does."""
    named = (name for name in record.ids if not name.isdigit() and name.lower() in said.lower())
    return next((f"{name} says: {passage}" for name in named), passage)


def _subjects(said: str, namings: list[Naming], records: Records) -> list[Subject]:
    """Each record where it is first named. A name that several share goes to one of them."""
    certain = {one.records[0] for one in namings if len(one.records) == 1}
    subjects: dict[Record, Naming] = {}
    for one in namings:
        among = [record for record in one.records if record in certain] or one.records
        subjects.setdefault(records.nearest(said, among), one)
    return list(subjects.items())


def _says_more(text: Record, said: str, named: Record, naming: Naming | None = None) -> bool:
    """A policy that speaks of Zenodo may be what a sentence rests on, and not Zenodo's record."""
    if not text.is_text or named.is_text:
        return False
    name = stems(said[naming.start : naming.end]) if naming else set()
    rest = stems(said) - name
    more = len(rest & text.holders.keys()) > len(rest & named.holders.keys())
    return more and name <= text.holders.keys()


def _clauses(said: str, subjects: list[Subject]) -> Iterator[Tie]:
    """What a sentence says of each record that it names, so that no two are pooled."""
    record, first = subjects[0]
    if len(subjects) == 1:
        called = said[first.start : first.end]
        yield Tie(record, said, "" if record.is_text else called)
        return
    starts, ends = [0], list[int]()
    if _COMPARING.fullmatch(said, 0, first.start) and said.startswith(", ", first.end):
        starts, subjects = [first.end + 2], subjects[1:]
    groups = [subjects[:1]]
    for (_, one), subject in pairwise(subjects):
        gap = one.end, subject[1].start
        if _LISTED.fullmatch(said, *gap):
            groups[-1].append(subject)
        elif cuts := [*_CLAUSE.finditer(said, *gap)]:
            groups.append([subject])
            ends.append(cuts[-1].start())
            starts.append(cuts[-1].end())
        else:  # one is the object, as in "MIT is shorter than Apache-2.0"
            naming = bool(_NAMING.search(said, 0, gap[1]))
            yield Tie(record, said, said[first.start : first.end], is_clear=naming)
            return
    quality = ""
    for group, start, end in zip(groups, starts, [*ends, len(said)], strict=True):
        head, tail = said[start : group[0][1].start], said[group[-1][1].end : end]
        opening = _OPENING.fullmatch(head)
        if verb := _IS.match(tail):
            quality = quality if _ELLIPSIS.fullmatch(tail) else tail[verb.end() :]
            tail = f" is{' not' if verb[1] or (opening and opening[1]) else ''}{quality}"
        is_clear = bool(opening and tail.strip(" .") and (verb or not opening[1]))
        for record, one in group:
            called = said[one.start : one.end]
            yield Tie(record, ("" if is_clear else head) + called + tail, called, is_clear)


_PROPER = r"[A-Z][\w'&+-]*(?:\.\w+)*(?: (?:(?:of|for|the) ){0,2}(?:[A-Z]|v?\d)[\w'&+.-]*){0,11}"
_ID = r"(?i:id|identifier|doi)"
_NAME_AFTER = re.compile(
    r"\)?(?:,? (?:(?:which|that) )?(?:is|refers to|identifies|belongs to|stands for|corresponds to)"
    rf"(?: (?:called|named|(?:also )?known as|the {_ID} (?:of|for)|the repository))? "
    r"|,? (?:called|named|(?:also )?known as|i\.e\.,?) |(?:,? has the|'s) [Nn]ame(?: is)? "
    r"| \(|: | ?[\u2013\u2014] ?| - )"
    rf"(?:the )?[\"\u201c]?({_PROPER})[\"\u201d]?(?: repository| archive)?(?:[,.;)]| \(| and |$)"
)
_NAME_BEFORE = re.compile(
    rf"({_PROPER})(?: repository)?(?: [(\[](?:\w+ )?(?:{_ID}:? )?| is "
    rf"|(?:,? (?:has|with)(?: the)?|'s) (?:\w+ )?{_ID}(?: is)? )(?:https?://)?$"
)
_LEADING = re.compile(rf"^(?:(?:The|Use|Try|See|Choose|Consider|In|For|At|{_ID} (?:of|for)) )+")
_ORDINARY = re.compile(
    r"(?:my|our|your) .*|(?:.* )?(?:pick|choice|match|fit|answer|option|source|record)s?"
    r"|yes|no|true|false|see|use|try|repository|licen[cs]e|it|this|that|here|one|free|open|public"
    r"|ok|default|best|none|id|doi|recommendation|\w+(?:ed|ive|ble|ing|al|ly)",
    re.I,
)
"""Words that have a capital only for their place in the sentence."""


def misnamed(sentence: str, namings: list[Naming]) -> tuple[Record, str] | None:
    """The record, and the cause, as in `r3d100010468, which is Dryad`."""
    by_name = [one for one in namings if not one.by_id]
    if len(by_name) == len(namings):
        return None
    named = {record for one in by_name for record in one.records}
    known = {sentence[one.start : one.end].lower() for one in by_name}
    starts = {one.start for one in by_name}  # a known name, such as figshare, needs no capital
    said = "".join(c.upper()[0] if at in starts else c for at, c in enumerate(sentence))
    for one in namings:
        with_name = [record for record in one.records if record.names]
        if not one.by_id or len({record.names[0] for record in with_name}) != 1:
            continue
        record = with_name[0]
        before = _NAME_BEFORE.search(said, max(0, one.start - 120), one.start)
        beside = [found for found in (before, _NAME_AFTER.match(said, one.end)) if found]
        names = [_LEADING.sub("", sentence[slice(*at.span(1))]).rstrip(".") for at in beside]
        names = [name for name in names if name.lower() in known or not _ORDINARY.fullmatch(name)]
        if names and not any(_may_name(name, record, name.lower() in known) for name in names):
            wrong = names[0]
            if record not in named or wrong.lower() in known:
                return record, f"{sentence[one.start : one.end]} is {record.names[0]}, not {wrong}"
    return None


def _may_name(name: str, record: Record, is_known: bool) -> bool:
    """A name that some record has must be this one's exactly. Any other may be a variant."""
    own = [*record.names, *record.ids]
    words = stems(name)
    shared = len(words & record.holders.keys())
    if is_known:
        return shared == len(words)
    if 2 * shared >= len(words) and all(w in record.holders for w in words if w[0].isdigit()):
        return True
    return _initials(name) in own or any(_initials(one) in name.split() for one in own)


def _initials(name: str) -> str:
    return "".join(word[0] for word in name.split() if word[0].isupper())
