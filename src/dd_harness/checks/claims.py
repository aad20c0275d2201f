"""Does each sentence of an answer follow from its evidence?

`check` needs no model. `pairs` gives what a model should score, and `judged` turns its scores into
verdicts, so a replay needs only the recorded scores.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from dd_harness.checks.names import misnamed
from dd_harness.checks.passages import (
    Naming,
    Record,
    Records,
    content_of,
    records_in,
    sizes_of,
    stems,
    texts_of,
)
from dd_harness.checks.sentences import Sentence, split
from dd_harness.checks.terms import ADDRESSES, Known, terms_in
from dd_harness.domain.evidence import Evidence
from dd_sdk.documents import Json

MAX_CLAIMS = 500
"""Of one answer. What follows them in a text is one claim, which gets the exact check alone."""

Verdict = Literal["supported", "unsupported", "unclear", "unchecked"]
Scores = Mapping[str, float]
"""The probability of entailment, by the `key` of a pair. It is JSON as it stands."""


class Text(NamedTuple):
    """One string of an answer."""

    place: str
    text: str
    cites: Sequence[str] = ()
    """The `source_id` of each item that the answer cites for it."""


class Pair(NamedTuple):
    passage: str
    sentence: str

    @property
    def key(self) -> str:
        both = f"{self.passage}\0{self.sentence}".encode(errors="replace")
        return hashlib.sha256(both).hexdigest()[:16]


class Words(NamedTuple):
    """How many of a sentence's words carry meaning, and where the evidence has them."""

    all: int
    new: int
    """Nowhere in the evidence."""
    elsewhere: int
    """In the evidence, but not in the passage."""


@dataclass(frozen=True, slots=True)
class Comparison:
    """A sentence, or its clause about one record, beside a passage of that record."""

    source_id: str
    pair: Pair
    whole: bool
    """The passage is all of the record, so nothing that supports the sentence was left out."""
    of_fields: bool
    words: Words


@dataclass(frozen=True, slots=True)
class Claim:
    text: str
    place: str
    start: int
    end: int
    verdict: Verdict = "unchecked"
    by: Literal["exact", "model"] = "exact"
    source_id: str | None = None
    passage: str | None = None
    cause: str | None = None
    score: float | None = None
    comparisons: tuple[Comparison, ...] = ()

    def to_json(self) -> Json:
        """As `checks.claims` in an envelope has it."""
        names = ("text", "place", "start", "end", "verdict", "by", "source_id", "passage", "cause")
        scored = {} if self.score is None else {"score": self.score}
        return {name: getattr(self, name) for name in names} | scored


def has_evidence(evidence: Iterable[Evidence], texts: Iterable[Text] = ()) -> bool:
    """The input is the question. It is evidence only for an answer that cites it."""
    cited = {name for text in texts for name in text.cites}
    return any(_is_evidence(item, cited) for item in evidence)


def _is_evidence(item: Evidence, cited: set[str]) -> bool:
    return item.content is not None and (item.kind != "input" or item.source_id in cited)


def check(texts: Sequence[Text], evidence: Sequence[Evidence], question: str = "") -> list[Claim]:
    """Each sentence that claims something, as `unsupported` or `unchecked`, with its passage.

    A run with no evidence has no claims. `question` is whatever the caller said beside the input.
    """
    if not has_evidence(evidence, texts):
        return []
    run = _Run(texts, evidence, question)
    claims: list[Claim] = []
    for text in texts:
        topic: Record | None = None
        for sentence in split(text.text):
            if len(claims) >= MAX_CLAIMS:
                claims.append(run.rest(text, sentence.start))
                break
            claim, topic = run.read(text, sentence, topic)
            claims += [claim] if claim else []
    return claims


def pairs(claims: Iterable[Claim]) -> dict[str, Pair]:
    """What is left for a model to score, by key."""
    return {one.pair.key: one.pair for claim in claims for one in claim.comparisons}


def judged(claims: Iterable[Claim], scores: Scores) -> list[Claim]:
    """The claims with a model's verdicts. One that lacks a score stays `unchecked`."""
    return [_judged(claim, scores) if claim.comparisons else claim for claim in claims]


def counts(claims: Iterable[Claim]) -> dict[str, int]:
    verdicts = [claim.verdict for claim in claims]
    return {verdict: verdicts.count(verdict) for verdict in get_args(Verdict)}


def _judged(claim: Claim, scores: Scores) -> Claim:
    scored = [(one, scores[one.pair.key]) for one in claim.comparisons if one.pair.key in scores]
    failed = [(one, score) for one, score in scored if doubt(one, score) > 0]
    if not failed and len(scored) < len(claim.comparisons):
        return replace(claim, by="model", cause="the model gave no score")
    worst, score = min(failed or scored, key=lambda one: one[1])
    verdict: Verdict = "unsupported" if failed else "supported" if score >= 0.5 else "unclear"
    causes = {
        "unsupported": "the model finds that the passage does not say this",
        "unclear": "the model cannot tell whether the passage says this",
    }
    return replace(
        claim,
        verdict=verdict,
        by="model",
        source_id=worst.source_id,
        passage=worst.pair.passage,
        cause=causes.get(verdict),
        score=score,
    )


def doubt(comparison: Comparison, score: float) -> float:
    """Above 0 is `unsupported`."""
    return math.log((0.1 if comparison.whole else 0.002) / max(score, 1e-9))


_PRONOUN = re.compile(r"(?:(It|This one)|(Its)|They|Their|Th(?:is|at|e) \w+)\b(?!')")
_JOINED = re.compile(r",? (?:and|or|nor|as well as) (?:the )?|, (?:the )?", re.I)
_CLAUSE = re.compile(r"[;,]? (?:and|but|while|whereas|although|though|unlike) |[;,] ", re.I)


class _Run:
    """The evidence of one run, read only as far as the answer makes it necessary."""

    def __init__(self, texts: Sequence[Text], evidence: Sequence[Evidence], question: str) -> None:
        self._cited = {name for text in texts for name in text.cites}
        self._evidence, self._question = evidence, question

    @cached_property
    def records(self) -> Records:
        items = [item for item in self._evidence if _is_evidence(item, self._cited)]
        found = [one for item in items for one in records_in(item.source_id, content_of(item))]
        return Records(found or [Record(items[0].source_id, "Nothing was found.")])

    @cached_property
    def known(self) -> Known:
        contents = [content_of(item) for item in self._evidence]
        names = [[item.source_id, item.snapshot_ref] for item in self._evidence]
        named = (name for name in texts_of(names) if not name.isdigit())
        sizes = [len(self.records.all), *(size for one in contents for size in sizes_of(one))]
        return Known({self._question, *named, *texts_of(contents)}, sizes)

    def read(
        self, text: Text, sentence: Sentence, topic: Record | None
    ) -> tuple[Claim | None, Record | None]:
        """The sentence's claim, and the record that a pronoun in the next would stand for."""
        absent = self._absent(sentence.plain, addresses_only=not sentence.claims)
        if not sentence.claims and not absent and not any(map(str.isupper, sentence.plain[1:])):
            return None, topic
        namings = self.records.named_in(sentence.plain)
        wrong = misnamed(sentence.plain, namings)
        cause = absent or (wrong[1] if wrong else None)
        tied = list(self._tied(text, sentence, namings, topic))
        if wrong:
            tied = [(wrong[0], sentence.plain, "")]
        if namings:
            topic = tied[0][0]
        if not sentence.claims and not cause:
            return None, topic
        comparisons = tuple(self._compared(*one) for one in tied)
        said = text.text[sentence.start : sentence.end]
        claim = Claim(said, text.place, sentence.start, sentence.end, cause=cause)
        claim = replace(claim, source_id=tied[0][0].source_id, passage=comparisons[0].pair.passage)
        if cause:
            return replace(claim, verdict="unsupported"), topic
        return replace(claim, comparisons=comparisons), topic

    def rest(self, text: Text, start: int) -> Claim:
        rest = text.text[start:]
        claim = Claim(rest, text.place, start, len(text.text))
        absent = (self._absent(one.plain, addresses_only=not one.claims) for one in split(rest))
        if cause := next(filter(None, absent), None):
            return replace(claim, verdict="unsupported", cause=cause)
        return replace(claim, cause=f"an answer's first {MAX_CLAIMS} claims are judged, no more")

    def _absent(self, said: str, *, addresses_only: bool) -> str | None:
        for term in terms_in(said):
            exempt = term.loose or (addresses_only and term.kind not in ADDRESSES)
            if not exempt and not self.known.holds(term):
                return f"the {term.kind} {term.text} is in neither the evidence nor the question"
        return None

    def _tied(
        self, text: Text, sentence: Sentence, namings: list[Naming], topic: Record | None
    ) -> Iterator[tuple[Record, str, str]]:
        """Each record that the sentence is about, what it says of it, and what it calls it."""
        said, records = sentence.plain, self.records
        if subjects := self._subjects(said, namings):
            nearest = records.nearest(said)
            if all(_says_more(nearest, said, one, naming) for one, naming in subjects):
                yield nearest, said, ""
            else:
                yield from _clauses(said, subjects)
            return
        pronoun = _PRONOUN.match(said)
        above = self._subjects(sentence.lead, records.named_in(sentence.lead))
        nearest = records.nearest(said, records.of(text.cites))
        if topic and pronoun and not topic.is_text and not _says_more(nearest, said, topic):
            record = topic
        elif len(above) == 1 and not _says_more(nearest, said, above[0][0]):
            record = above[0][0]
        else:
            record = nearest
        if pronoun and pronoun.lastindex and record.names:
            said = record.subject + ("'s" if pronoun[2] else "") + said[pronoun.end() :]
        yield record, said, ""

    def _subjects(self, said: str, namings: list[Naming]) -> list[tuple[Record, Naming]]:
        """Each record where it is first named. A name that several share goes to one of them."""
        certain = [one.records[0] for one in namings if len(one.records) == 1]
        subjects: dict[Record, Naming] = {}
        for one in namings:
            among = [record for record in one.records if record in certain] or one.records
            subjects.setdefault(self.records.nearest(said, among), one)
        return list(subjects.items())

    def _compared(self, record: Record, said: str, called: str) -> Comparison:
        pair = Pair(record.passage(said, called), said)
        wanted = stems(said) - stems(called or record.subject)
        new = self.records.lack(wanted)
        elsewhere = wanted - new - stems(pair.passage)
        words = Words(len(wanted), len(new), len(elsewhere))
        return Comparison(record.source_id, pair, record.is_short, not record.is_text, words)


def _says_more(text: Record, said: str, named: Record, naming: Naming | None = None) -> bool:
    """A policy that speaks of Zenodo may be what a sentence rests on, and not Zenodo's record."""
    if not text.is_text or named.is_text:
        return False
    name = stems(said[naming.start : naming.end]) if naming else set()
    rest = stems(said) - name
    more = len(rest & text.holders.keys()) > len(rest & named.holders.keys())
    return more and name <= text.holders.keys()


def _clauses(said: str, subjects: list[tuple[Record, Naming]]) -> Iterator[tuple[Record, str, str]]:
    """What a sentence says of each record that it names, so that no two are pooled."""
    first, last = subjects[0][1], subjects[-1][1]
    gaps = [(one.end, other.start) for (_, one), (_, other) in pairwise(subjects)]
    if not gaps:
        record = subjects[0][0]
        called = said[first.start : first.end]
        yield record, said, called if called != record.source_id or called in record.ids else ""
    elif all(_JOINED.fullmatch(said, *gap) for gap in gaps):
        head, tail = re.sub(r"(?i)\bboth $", "", said[: first.start]), said[last.end :]
        tail = re.sub(r"^ are(?: both| all)?\b", " is", tail)
        for record, one in subjects:
            yield record, head + said[one.start : one.end] + tail, said[one.start : one.end]
    elif all(cuts := [[*_CLAUSE.finditer(said, *gap)] for gap in gaps]):
        starts = [0, *(found[-1].end() for found in cuts)]
        ends = [*(found[-1].start() for found in cuts), len(said)]
        for (record, one), start, end in zip(subjects, starts, ends, strict=True):
            yield record, said[start:end], said[one.start : one.end]
    else:
        yield subjects[0][0], said, said[first.start : first.end]
