"""Applies the claim checks to a run: which of its text is prose, and what the verdicts lead to."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import orjson

from dd_harness.base.room import aside, in_thread, weigh
from dd_harness.base.scrub import replaced
from dd_harness.checks import claims
from dd_harness.checks.case import Case
from dd_harness.checks.claims import Claim, Text
from dd_harness.checks.decision import Answer, Verdicts
from dd_harness.checks.fields import declared_in
from dd_harness.domain.answer import is_aside, joined, strings_in, text_of
from dd_harness.domain.card import Path, pointer
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.finding import Finding
from dd_harness.ledger.kinds import Judged
from dd_sdk.documents import Json

MAX_TEXTS = 2000
MAX_PROSE = 2**18
"""Characters, in all of an answer's texts."""
MAX_EVIDENCE = 2**22
"""Bytes, with the input."""
_ON_THE_LOOP = 3000
"""Prose and evidence of up to this size take a few milliseconds. More goes to a thread."""
ON_THE_WAY = "/messages"
"""The place of what a plain agent said while it worked."""


@dataclass(frozen=True)
class Reading:
    """What the exact check made of an answer."""

    status: str
    claims: Sequence[Claim] = ()


def prose(case: Case, answer: Answer) -> Iterator[tuple[Path, str, Sequence[str]]]:
    """Each string of several words that is released, with the ids that are cited for it."""
    if answer.turn and answer.payload:
        yield ("payload", "message_text"), answer.payload["message_text"], ()
        for at, part in enumerate(answer.payload.get("parts", ())):
            if not is_aside(part):
                yield from _strings(part.get("data"), ("payload", "parts", at, "data"), (), ())
        parts = (part for message in answer.turn.history for part in message["parts"])
        working = joined(part.get("text", "") for part in parts if not is_aside(part))
        if not answer.payload["message_text"].startswith(working):
            yield ("messages",), working, ()
    elif answer.account:
        cited = list(dict.fromkeys(ref.source_id for ref in answer.account.references))
        statement = None if case.is_workflow else answer.outcome.get("statement")
        yield from _strings(statement, ("outcome", "statement"), cited, ())
        declared = {field.path for field in declared_in(case, answer)}
        yield from _strings(answer.payload, ("payload",), cited, declared)


def _strings(
    value: Any, path: Path, cites: Sequence[str], declared: Container[Path]
) -> Iterator[tuple[Path, str, Sequence[str]]]:
    if path in declared:  # rule F1 has compared it exactly
        return
    if isinstance(value, str):
        if " " in value or "://" in value or not value.isascii():
            yield path, value, cites
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _strings(item, (*path, at), cites, declared)
    elif isinstance(value, dict):
        if isinstance(refs := value.get("grounded_on"), list):
            named = (ref.get("source_id") for ref in refs if isinstance(ref, dict))
            cites = [name for name in named if isinstance(name, str)]
        for key, item in value.items():
            if key not in ("grounded_on", "schema_class"):
                yield from _strings(item, (*path, key), cites, declared)


async def read(case: Case, answer: Answer, *, for_model: bool) -> Reading:
    """The exact check, off the event loop unless it is small."""
    # The input is evidence only for an answer that cites it, which a plain agent's cannot.
    if not answer.account and not claims.has_evidence(answer.evidence):
        return Reading("no-evidence")
    enough = islice(prose(case, answer), MAX_TEXTS + 1)
    listed = (Text(pointer(path), text, cites) for path, text, cites in enough)
    texts: list[Text] = await aside(weigh(answer.payload), list, listed)
    references = answer.account.references if answer.account else ()
    cited = Text("", "", [ref.source_id for ref in references])
    if not claims.has_evidence(answer.evidence, [cited]):
        return Reading("no-evidence")
    if not texts:
        return Reading("checked")
    question = _question(case)
    said = sum(len(text.text) for text in texts)
    given = len(question) + sum(len(orjson.dumps(item.content)) for item in answer.evidence)
    if len(texts) > MAX_TEXTS or said > MAX_PROSE or given > MAX_EVIDENCE:
        return Reading("too-large")

    def work() -> Reading:
        evidence = [_without_unsupported(item) for item in answer.evidence]
        asked = "\n".join(strings_in(case.input)) if answer.account else ""
        own = [text for text in texts if not _is_echo(text.text, asked)]
        found = claims.check([*own, cited], evidence, question, for_model=for_model)
        # Notes on progress are no answer, so a model would find each of them unsupported.
        kept = (one for one in found if one.place != ON_THE_WAY or one.verdict == "unsupported")
        return Reading("checked", list(kept))

    return work() if said + given <= _ON_THE_LOOP else await in_thread(said + given, work)


def _is_echo(text: str, asked: str) -> bool:
    """A few of the caller's own words, such as the query that was searched for, claim nothing."""
    return text.count(" ") < 5 and not text.endswith((".", "!")) and text in asked


def _question(case: Case) -> str:
    """What the caller said beside the input: its earlier turns, and its data."""
    data = (orjson.dumps(part["data"]).decode() for part in case.parts if "data" in part)
    return "\n".join([*(text_of(message.get("parts", ())) for message in case.said), *data])


def _without_unsupported(item: Evidence) -> Evidence:
    """A child's unsupported sentence must not support the parent that repeats it."""
    if item.kind != "child":
        return item
    said = {name: item.content[name] for name in ("outcome", "payload") if name in item.content}
    for claim in item.content["checks"].get("claims", ()):
        if claim["verdict"] == "unsupported" and claim["text"]:
            said = {name: replaced(part, claim["text"], "") for name, part in said.items()}
    return replace(item, content=item.content | said)


def concluded(case: Case, answer: Answer, reading: Reading, judged: Judged | None) -> Verdicts:
    """`judged` is `None` where no model was asked."""
    about: Json = {"mode": case.terms.claims, "status": reading.status}
    if reading.status != "checked":
        return Verdicts([], about)
    found = reading.claims
    if judged:
        scores = {key: score for key, score in judged["scores"].items() if score is not None}
        found = claims.judged(found, scores)
        about["model"] = {"name": judged["name"], "digest": judged["digest"]}
    known = {item.source_id: item.known for item in answer.evidence if item.content is not None}
    items = [one.to_json() for one in found]
    for item in items:
        item["retrieval"] = known.get(item["source_id"])
    return Verdicts(items, about | {"counts": claims.counts(found)}, judged)


def faults(case: Case, answer: Answer) -> Iterator[Finding]:
    """C1, C2: no sentence is unsupported (C1), and none went without its check (C2).

    `refer` and `withhold` act on them. Each place is given once.
    """
    verdicts = answer.verdicts
    if verdicts is None:
        return
    if verdicts.about["status"] == "too-large":
        cause = "it and its evidence are too large for its sentences to be checked"
        yield Finding("C2", ("payload",), cause, "answer more briefly, from less evidence")
    rules = {"unsupported": "C1"} | ({"unchecked": "C2"} if "model" in verdicts.about else {})
    broken = [(rules[c["verdict"]], c["place"]) for c in verdicts.items if c["verdict"] in rules]
    paths = {pointer(path): path for path, _, _ in prose(case, answer)} if broken else {}
    for rule, place in dict.fromkeys(broken):
        yield Finding(rule, paths.get(place, ("payload",)), *_WORDS[rule])


_WORDS = {
    "C1": ("a sentence is not supported by its evidence", "say only what the evidence says"),
    "C2": ("the claims model did not judge every sentence", "ask again, or answer more briefly"),
}
