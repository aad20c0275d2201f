"""Applies the privacy gate to a run's request and to its reply."""

import base64
import codecs
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import orjson

from dd_harness.base.room import in_thread
from dd_harness.base.scrub import replaced
from dd_harness.checks import claims
from dd_harness.checks.citations import listing_of
from dd_harness.checks.decision import Decision, Redactions
from dd_harness.checks.privacy import Screened, screen, screen_parts
from dd_harness.checks.verdicts import prose
from dd_harness.domain.answer import (
    Output,
    answer_text,
    beside_text,
    bytes_of,
    rewritten,
    text_of,
    weight_of,
)
from dd_harness.domain.card import pointer
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.failure import Failure
from dd_harness.domain.profile import Policy, Privacy
from dd_harness.domain.request import Request
from dd_sdk.contract import RESULT_ARTIFACT
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash


@dataclass(frozen=True)
class ScreenedRequest:
    sent: Request
    kept: Request
    redactions: Redactions
    refusal: Failure | None = None


class _Pass:
    """Screens several values under one policy, and adds up what it finds."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.counts = Counter[str]()
        self.refused: set[str] = set()

    def value(self, value: Any) -> Any:
        return self._take(screen(self.policy, value))

    def holder(self, holder: Json) -> Json:
        """A message or an artifact."""
        rest = self.value({name: item for name, item in holder.items() if name != "parts"})
        if "parts" not in holder:
            return dict(rest)
        parts = self._take(screen_parts(self.policy, self._files(holder["parts"])))
        return {**rest, "parts": parts}

    def _pieces(self, texts: list[str]) -> list[str]:
        """Of one text, so a value may straddle them."""
        parts = self._take(screen_parts(self.policy, [{"text": text} for text in texts], True))
        return [part["text"] for part in parts]

    def _files(self, parts: list[Json]) -> list[Json]:
        """A text file may come in pieces too."""
        places = [place for place, part in enumerate(parts) if "raw" in part]
        if len(places) < 2:
            return parts
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            texts = [decoder.decode(bytes_of(parts[n]), n == places[-1]) for n in places]
        except ValueError:
            return parts
        if (screened := self._pieces(texts)) == texts:
            return parts
        parts = list(parts)
        for place, text in zip(places, screened, strict=True):
            parts[place] = {**parts[place], "raw": base64.b64encode(text.encode()).decode()}
        return parts

    def request(self, request: Request) -> Request:
        message = request.message
        if "parts" in message:
            message = rewritten(Output(message=message), self._pieces).message or message
        message = self.holder(message)
        if "parts" in message:  # the input only repeats their text
            document = {**request.input, "message_text": text_of(message["parts"])}
        elif request.guard_s is not None and request.input["schema_class"] == "Message":
            question = self.value(orjson.loads(request.input["message_text"]))
            document = {**request.input, "message_text": orjson.dumps(question).decode()}
        else:
            document = self.value(request.input)
        options = self.value(request.options)
        return replace(request, input=document, message=message, options=options)

    def output(self, output: Output) -> Output:
        output = rewritten(output, self._pieces)
        return replace(
            output,
            message=self.holder(output.message) if output.message else None,
            history=[self.holder(message) for message in output.history],
            artifacts=[self.holder(artifact) for artifact in output.artifacts],
            metadata=self.value(output.metadata),
        )

    def refusal(self, what: str, where: str, acted: bool = False) -> Failure | None:
        if not self.refused:
            return None
        detail = f"{what} holds what may not {where}: {', '.join(sorted(self.refused))}"
        return Failure("privacy-refused", detail, acted, instead=None if acted else "leave it out")

    def _take(self, screened: Screened) -> Any:
        self.counts.update(screened.counts)
        self.refused.update(screened.refused)
        return screened.value


async def screen_request(privacy: Privacy, request: Request, external: bool) -> ScreenedRequest:
    """What the agent may be sent, and what the ledger may keep."""
    if not privacy.stored and not (external and privacy.external):
        return ScreenedRequest(request, request, {})

    def work() -> ScreenedRequest:
        out, kept = _Pass(privacy.external), _Pass(privacy.stored)
        sent = out.request(request) if external and privacy.external else request
        stored = kept.request(request) if privacy.stored else request
        if not kept.counts:
            stored = request  # nothing was removed, so the run can be replayed
        refusal = out.refusal("the request", "go to an external agent")
        counts = {"external": out.counts, "stored": kept.counts}
        return ScreenedRequest(
            sent, stored, counts, refusal or kept.refusal("the request", "be stored")
        )

    return await in_thread(request.size, work)


async def screen_reply(decision: Decision, policy: Policy, where: str) -> None:
    """Screen all that the agent said, wherever the decision holds it. This may withhold it."""

    def work() -> None:
        _screen_reply(decision, policy, where)
        _screen_verdicts(decision, policy)

    await in_thread(weight_of(decision.reply.output if decision.reply else None), work)


def _screen_reply(decision: Decision, policy: Policy, where: str) -> None:
    _rehash(decision, policy)
    reply, answer, plain = decision.reply, decision.answer, decision.case.is_plain
    assert reply, "only an agent that was called has said anything"
    # Each value is counted once: in a plain agent's output, or in a contract agent's result.
    counted, repeated = _Pass(policy), _Pass(policy)
    whole, result = (counted, repeated) if plain else (repeated, counted)
    pinned = {record.key for record in answer.records if record.status == "verified"}
    payload = answer.payload and dict(answer.payload)
    output = whole.output(reply.output)
    if payload and answer.turn:  # its text is put together again, from pieces that are now clean
        own = {artifact["artifactId"] for artifact in answer.turn.artifacts}
        artifacts = [artifact for artifact in output.artifacts if artifact["artifactId"] in own]
        before, answer.turn = answer.turn.parts, replace(output, artifacts=artifacts)
        if "parts" in payload:  # a thought comes in pieces too
            pairs = zip(before, answer.turn.parts, strict=True)
            payload["parts"] = [part for was, part in pairs if beside_text([was])]
        payload["message_text"] = answer_text(answer.turn)
    parts = payload.pop("parts", None) if payload and plain else None
    payload = result.value(payload)
    answer.outcome = result.value(answer.outcome)
    answer.payload = {**payload, **result.holder({"parts": parts})} if parts else payload
    # A tool's result has passed the gate in its own run, so here it is redacted and never refused.
    given = _Pass(policy)
    tool_results = [replace(one, content=given.value(one.content)) for one in reply.tool_results]
    if plain and answer.listed:
        answer.listed = listing_of([*answer.records, *tool_results])
    else:
        answer.listed = [_evidence(item, pinned, result) for item in answer.listed]
    answer.claimed = repeated.value(answer.claimed)
    decision.findings = [
        replace(f, found=repeated.value(f.found), path=repeated.value(f.path))
        for f in decision.findings
    ]
    decision.failure = _failure(decision.failure, repeated.value)
    if not plain and not decision.withheld and pinned:
        output = _with_evidence(output, answer.listed)
    decision.reply = replace(
        reply,
        output=output,
        tool_results=tool_results,
        failure=_failure(reply.failure, repeated.value),
    )
    decision.redactions.setdefault(where, Counter()).update(counted.counts + given.counts)
    if not decision.withheld:
        barred = "be stored" if where == "stored" else "go to an external agent"
        decision.stop(counted.refusal("the answer", barred, acted=True))


def _screen_verdicts(decision: Decision, policy: Policy) -> None:
    """Each sentence is cut anew from the screened answer, and each passage from screened evidence.

    A piece of either may hold a value without the key or the words by which the gate knows it.
    """
    answer, verdicts = decision.answer, decision.answer.verdicts
    if verdicts is None or not verdicts.items:
        return
    texts = {pointer(path): text for path, text, _ in prose(decision.case, answer)}
    items: list[Json] = []
    for place, group in groupby(verdicts.items, lambda claim: claim["place"]):
        if place not in texts:  # a key on the way to it was redacted
            place = "/".join(screen(policy, place.split("/")).value)
        items += _found_again(list(group), place, texts.get(place, ""), policy)
    named, compared = {claim["source_id"] for claim in items}, []
    for item in verdicts.compared or answer.evidence:
        if item.source_id in named:
            compared.append(clean := replace(item, content=screen(policy, item.content).value))
            if clean.content is not item.content:
                _compare_again([c for c in items if c["source_id"] == item.source_id], clean)
    for claim in items:
        claim |= screen(policy, {name: claim[name] for name in ("passage", "cause")}).value
    # A score's key is a hash of the text, which would confirm a guess at what was redacted.
    judged = None if decision.redactions.get("stored") else verdicts.judged
    answer.verdicts = replace(verdicts, items=items, judged=judged, compared=compared)


def _found_again(before: list[Json], place: str, text: str, policy: Policy) -> Iterator[Json]:
    """The claims of one text. One that cannot be found lies between its neighbours."""
    spans: list[tuple[int, int] | None] = []
    done = shift = 0
    for claim in before:
        said, start = claim["text"], claim["start"] + shift
        if start < done or not text.startswith(said, start):
            said = screen(policy, said).value
            start = text.find(said, done)
        if start >= 0:
            done = start + len(said)
            shift = done - claim["end"]
        spans.append((start, done) if start >= 0 else None)
    end = 0
    for at, (claim, span) in enumerate(zip(before, spans, strict=True)):
        if span is None:
            gap = text[end : next((one[0] for one in spans[at:] if one), len(text))]
            span = end + len(gap) - len(gap.lstrip()), end + len(gap)
        start, end = span
        now = {"text": text[start:end], "place": place, "start": start, "end": end}
        yield _unquoted(claim) | now if now["text"] != claim["text"] else claim | now


def _compare_again(compared: list[Json], item: Evidence) -> None:
    """Only the passages change. The verdicts are those of the agent's own words."""
    texts = [claims.Text(str(at), c["text"], [item.source_id]) for at, c in enumerate(compared)]
    passages = {one.place: one.passage for one in claims.check(texts, [item], for_model=False)}
    for at, claim in enumerate(compared):
        if (passage := passages.get(str(at))) != claim["passage"]:
            claim |= _unquoted(claim) | {"passage": passage}


def _unquoted(claim: Json) -> Json:
    """The exact check's cause quotes a term, which may be part of what was redacted."""
    quotes = (claim["verdict"], claim["by"]) == ("unsupported", "exact")
    return claim | (
        {"cause": "a term or a name does not agree with the evidence"} if quotes else {}
    )


def _rehash(decision: Decision, policy: Policy) -> None:
    """The hash of an agent's own record would confirm a guess at what is redacted from it.

    So wherever it stands, it gives way to the hash of the redacted record.
    """
    reply, answer = decision.reply, decision.answer
    own = {record.key for record in answer.records if record.status != "verified"}
    for item in answer.listed:
        if reply and (item["source_id"], item["content_hash"]) in own and "content" in item:
            clean = screen(policy, item["content"]).value
            if clean is not item["content"]:
                swap = partial(replaced, old=item["content_hash"], new=content_hash(clean))
                decision.reply = reply = replace(
                    reply, output=Output(**swap(reply.output.stored()))
                )
                decision.findings = [replace(f, found=swap(f.found)) for f in decision.findings]
                said = swap([answer.payload, answer.listed, answer.claimed])
                answer.payload, answer.listed, answer.claimed = said


async def screen_output(policy: Policy, output: Output) -> Output:
    return await in_thread(weight_of(output), _Pass(policy).output, output) if policy else output


def screen_failure(policy: Policy, failure: Failure) -> Failure:
    """A refusal of the input may quote it."""
    return replace(failure, detail=screen(policy, failure.detail).value)


def _evidence(item: Json, pinned: set[tuple[str, str | None]], screening: _Pass) -> Json:
    """A verified record is the institution's own copy. Other content goes if it holds anything,
    since a changed record would no longer match its hash."""
    if (item["source_id"], item["content_hash"]) in pinned or "content" not in item:
        return item
    clean = screening.value(item["content"]) is item["content"]
    return item if clean else {name: value for name, value in item.items() if name != "content"}


def _with_evidence(output: Output, evidence: list[Json]) -> Output:
    """The stored reply keeps verified records whole, so that it can be checked again."""
    output = output.copy()
    for place, artifact in enumerate(output.artifacts):
        if artifact.get("name") == RESULT_ARTIFACT:
            [part] = artifact["parts"]
            result = {**part["data"]["result"], "evidence": evidence}
            parts = [{**part, "data": {**part["data"], "result": result}}]
            output.artifacts[place] = {**artifact, "parts": parts}
    return output


def _failure(failure: Failure | None, screened: Callable[[Any], Any]) -> Failure | None:
    return replace(failure, found=screened(failure.found)) if failure else None
