"""Does each sentence of an answer follow from its evidence?

`check` needs no model. `pairs` gives what a model should score, and `judged` turns its scores into
verdicts, so a replay needs only the recorded scores.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple, get_args

from dd_harness.checks.passages import (
    Record,
    Records,
    content_of,
    records_in,
    sizes_of,
    stems,
    texts_of,
)
from dd_harness.checks.sentences import Sentence, only_advises, split
from dd_harness.checks.subjects import Tie, attributed, misnamed, tie, without_citation
from dd_harness.checks.terms import ADDRESSES, Known, terms_in
from dd_harness.domain.evidence import Evidence
from dd_sdk.documents import Json

MAX_CLAIMS = 500
"""Of one answer. What follows them in a text is one claim, which gets the exact check alone."""
MAX_FLAGS = 4
"""Of a record's true, false and null fields, a sentence is asked about so many."""

# A model gives low scores to honest prose that sums up or infers. So how low a score must be for
# `unsupported` depends on how easy the comparison is. docs/accuracy.md has the measurements.
SUPPORTED = 0.5
LEAST_IF_PLAIN = 0.2
"""The model saw all that could support the sentence, or it is a few words about a field."""
LEAST_IF_CLOSE = 0.015
"""The sentence is short, and in the record's own words or about one short section alone."""
LEAST = 0.0003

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


@dataclass(frozen=True, slots=True)
class Comparison:
    """A sentence, or its clause about one record, beside a passage of that record."""

    source_id: str
    passage: str
    pair: Pair
    least: float
    """The least support that is not `unsupported`."""
    reverse: bool = False
    """The pair asks whether the sentence entails what the record denies, or leaves unknown."""

    def support(self, scores: Scores) -> float:
        score = scores[self.pair.key]
        return round(1 - score, 4) if self.reverse else score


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
    scored = [one for one in claim.comparisons if one.pair.key in scores]
    failed = [one for one in scored if one.support(scores) < one.least]
    if not failed and len(scored) < len(claim.comparisons):
        return replace(claim, by="model", cause="the model gave no score")
    worst = min(failed or scored, key=lambda one: one.support(scores))
    score = worst.support(scores)
    claim = replace(
        claim, by="model", source_id=worst.source_id, passage=worst.passage, score=score
    )
    if failed:
        cause = "the model finds that the passage does not say this"
        return replace(claim, verdict="unsupported", cause=cause)
    if score < SUPPORTED:
        cause = "the model cannot tell whether the passage says this"
        return replace(claim, verdict="unclear", cause=cause)
    return replace(claim, verdict="supported")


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
        cause = self._absent(sentence.plain, addresses_only=not sentence.claims)
        if not sentence.claims and not cause and not any(map(str.isupper, sentence.plain[1:])):
            return None, topic
        namings = self.records.named_in(sentence.plain)
        cited = self.records.of(text.cites)
        if wrong := misnamed(sentence.plain, namings):
            tied, cause = [Tie(wrong[0], sentence.plain)], cause or wrong[1]
        else:
            tied = list(tie(sentence, namings, self.records, cited, topic))
        topic = tied[0].record if namings else topic
        if not sentence.claims and not cause:
            return None, topic
        alone = len(cited or self.records.all) == 1
        comparisons = tuple(
            made for one in tied for made in _compared(one, self.records, alone=alone)
        )
        said = text.text[sentence.start : sentence.end]
        claim = Claim(
            said,
            text.place,
            sentence.start,
            sentence.end,
            verdict="unsupported" if cause else "unchecked",
            source_id=tied[0].record.source_id,
            passage=comparisons[0].passage,
            cause=cause,
            comparisons=() if cause else comparisons,
        )
        return claim, topic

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


def _compared(tied: Tie, records: Records, *, alone: bool) -> Iterator[Comparison]:
    """`alone`: the text cites no other record, or the evidence has none."""
    record, said, called, is_clear = tied
    said = without_citation(said, record) if record.is_text else said
    passage = record.passage(said, called)
    is_plain = record.is_short and (alone or not record.is_text)
    words = set() if is_plain else stems(said) - stems(called or record.subject)
    if not record.is_text and only_advises(said):
        least = 0.0
    elif not is_clear:
        least = LEAST
    elif is_plain or (not record.is_text and len(words) <= 4):
        least = LEAST_IF_PLAIN
    elif _is_close(words, record) or (len(words) <= 10 and records.is_about(record, said)):
        least = LEAST_IF_CLOSE
    else:
        least = LEAST
    shown = attributed(passage, said, record) if record.is_text else passage
    yield Comparison(record.source_id, passage, Pair(shown, said), least)
    # A model overlooks one false item in a list of true ones, unless it is asked about that item.
    for says, wrong in islice(record.denied(said, called), MAX_FLAGS if is_clear else 0):
        yield Comparison(record.source_id, says, Pair(said, wrong), LEAST_IF_PLAIN, reverse=True)


def _is_close(words: set[str], record: Record) -> bool:
    return len(words) <= 7 and sum(word not in record.holders for word in words) <= 1
