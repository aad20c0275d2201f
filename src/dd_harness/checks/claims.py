"""Does each sentence of an answer follow from its evidence?

`check` needs no model. `pairs` gives what a model should score, and `judged` turns its scores into
verdicts, so a replay needs only the recorded scores.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple, get_args

from dd_harness.base.cached import cached_property
from dd_harness.checks.passages import Item, Record, Records, stems
from dd_harness.checks.sentences import MAX_SENTENCE, Sentence, only_advises, split
from dd_harness.checks.subjects import Tie, attributed, misnamed, tie, without_citation
from dd_harness.checks.terms import ADDRESSES, Known, Term, terms_in
from dd_harness.domain.evidence import Evidence
from dd_sdk.documents import Json

MAX_CLAIMS = 500
"""Of one answer. What follows them in a text is one claim, which gets the exact check alone."""
MAX_FLAGS = 4
"""Of a record's true, false and null fields, a sentence is asked about so many."""
_MAX_GLANCES = 100
"""Once so many stretches of the evidence have been read singly, all of it is read."""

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


class Claim(NamedTuple):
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
    """What is left for a model to score."""

    def to_json(self) -> Json:
        """As `checks.claims` in an envelope has it."""
        said = {
            "text": self.text,
            "place": self.place,
            "start": self.start,
            "end": self.end,
            "verdict": self.verdict,
            "by": self.by,
            "source_id": self.source_id,
            "passage": self.passage,
            "cause": self.cause,
        }
        return said if self.score is None else said | {"score": self.score}


def has_evidence(evidence: Iterable[Evidence], texts: Iterable[Text] = ()) -> bool:
    """The input is the question. It is evidence only for an answer that cites it."""
    cited = {name for text in texts for name in text.cites}
    return any(_is_evidence(item, cited) for item in evidence)


def _is_evidence(item: Evidence, cited: set[str]) -> bool:
    return item.content is not None and (item.kind != "input" or item.source_id in cited)


def check(
    texts: Sequence[Text],
    evidence: Sequence[Evidence],
    question: str = "",
    *,
    for_model: bool = True,
) -> list[Claim]:
    """Each sentence that claims something, as `unsupported` or `unchecked`, with its passage.

    A run with no evidence has no claims. `question` is whatever the caller said beside the input.
    Without `for_model`, nothing is prepared for one to score.
    """
    if not has_evidence(evidence, texts):
        return []
    run = _Run(texts, evidence, question, for_model)
    claims: list[Claim] = []
    for text in texts:
        claims += run.claims_in(text, MAX_CLAIMS - len(claims))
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
        return claim._replace(by="model", cause="the model gave no score")
    worst = min(failed or scored, key=lambda one: one.support(scores))
    score = worst.support(scores)
    claim = claim._replace(
        by="model", source_id=worst.source_id, passage=worst.passage, score=score
    )
    if failed:
        cause = "the model finds that the passage does not say this"
        return claim._replace(verdict="unsupported", cause=cause)
    if score < SUPPORTED:
        cause = "the model cannot tell whether the passage says this"
        return claim._replace(verdict="unclear", cause=cause)
    return claim._replace(verdict="supported")


class _Run:
    """The evidence of one run, read only as far as the answer makes it necessary."""

    def __init__(
        self, texts: Sequence[Text], evidence: Sequence[Evidence], question: str, for_model: bool
    ) -> None:
        self._cited = {name for text in texts for name in text.cites}
        self._evidence, self._question, self._for_model = evidence, question, for_model
        self._glanced = 0

    @cached_property
    def _items(self) -> list[Item]:
        return list(map(Item.of, self._evidence))

    @cached_property
    def records(self) -> Records:
        both = zip(self._evidence, self._items, strict=True)
        items = [(one, item) for one, item in both if _is_evidence(one, self._cited)]
        found = [record for _, item in items for record in item.records]
        return Records(found or [Record(items[0][0].source_id, "Nothing was found.")])

    @cached_property
    def _stretches(self) -> list[str]:
        return [stretch for item in self._items for stretch in item.stretches]

    @cached_property
    def known(self) -> Known:
        others = [item.known for item in self._items]
        return Known([self._question], [len(self.records.all)], others)

    def claims_in(self, text: Text, room: int) -> Iterator[Claim]:
        """After `room` claims, the rest of the text is one more."""
        topic: Record | None = None  # what a pronoun stands for
        cited = None
        # Splitting and the search for terms are quicker each in a pass of its own.
        sentences = list(split(text.text))
        causes = list(map(self._absent, sentences))
        for at, (sentence, cause) in enumerate(zip(sentences, causes, strict=True)):
            if room <= 0:
                yield _rest(text, sentence.start, causes[at:])
                return
            if not sentence.claims and not cause and not any(map(str.isupper, sentence.plain[1:])):
                continue
            cited = self.records.of(text.cites) if cited is None else cited
            namings = self.records.named_in(sentence.plain)
            if namings and (wrong := misnamed(sentence.plain, namings)):
                tied, cause = [Tie(wrong[0], sentence.plain)], cause or wrong[1]
            else:
                tied = list(tie(sentence, namings, self.records, cited, topic))
            topic = tied[0].record if namings else topic
            if sentence.claims or cause:
                room -= 1
                yield self._claim(text, sentence, tied, cause, len(cited or self.records.all) == 1)

    def _claim(
        self, text: Text, sentence: Sentence, tied: list[Tie], cause: str | None, alone: bool
    ) -> Claim:
        comparisons: tuple[Comparison, ...] = ()
        if self._for_model and not cause:
            comparisons = tuple(
                made for one in tied for made in _compared(one, self.records, alone=alone)
            )
        return Claim(
            text.text[sentence.start : sentence.end],
            text.place,
            sentence.start,
            sentence.end,
            "unsupported" if cause else "unchecked",
            "exact",
            tied[0].record.source_id,
            comparisons[0].passage if comparisons else _with_passage(tied[0])[1],
            cause,
            comparisons=comparisons,
        )

    def _absent(self, sentence: Sentence) -> str | None:
        for term in terms_in(sentence.plain):
            exempt = term.loose or not (sentence.claims or term.kind in ADDRESSES)
            if not exempt and not self._holds(term):
                return f"the {term.kind} {term.text} is in neither the evidence nor the question"
        return None

    def _holds(self, term: Term) -> bool:
        """Most true terms stand in the evidence letter for letter. Then the rest stays unread."""
        most = min(_MAX_GLANCES, len(self._stretches) // 8)
        having = (one for one in self._stretches if term.text in one and len(one) < MAX_SENTENCE)
        for stretch in islice(having, most - self._glanced):
            self._glanced += 1
            if Known([stretch]).states(term):
                return True
        self._glanced = most
        return self.known.holds(term)


def _rest(text: Text, start: int, causes: list[str | None]) -> Claim:
    claim = Claim(text.text[start:], text.place, start, len(text.text))
    if cause := next(filter(None, causes), None):
        return claim._replace(verdict="unsupported", cause=cause)
    return claim._replace(cause=f"an answer's first {MAX_CLAIMS} claims are judged, no more")


def _with_passage(tied: Tie) -> tuple[str, str]:
    """What is said of the record, and the passage that bears on it."""
    said = without_citation(tied.said, tied.record) if tied.record.is_text else tied.said
    return said, tied.record.passage(said, tied.called)


def _compared(tied: Tie, records: Records, *, alone: bool) -> Iterator[Comparison]:
    """`alone`: the text cites no other record, or the evidence has none."""
    record, _, called, is_clear = tied
    said, passage = _with_passage(tied)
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
