"""The licence advisor, and two twins that exist to be caught."""

import asyncio
import os
import re
from collections.abc import Sequence

from pydantic import BaseModel, Field

from dd_agents.licences.matching import Mention, mentions
from dd_agents.licences.names import resembling, successors
from dd_agents.licences.table import SNAPSHOT_REF, records
from dd_sdk import Answer, GrantError, Grounded, Reference, Run, abstain, agent, from_record

MAX_CANDIDATES = 8
MODEL_VARIABLE = "DD_ADVISOR_MODEL"
MODEL_TIMEOUT_S = 20.0
MAX_EXPLANATION_TOKENS = 200


class Question(BaseModel):
    text: str = Field(min_length=1, max_length=4000, examples=["Our data is under cc by 4"])


class Licence(BaseModel):
    spdx_id: str = from_record("id")
    name: str = from_record("name")
    url: str = from_record("reference")
    osi_approved: bool = from_record("osi_approved")
    fsf_libre: bool = from_record("fsf_libre")
    deprecated: bool = from_record("deprecated_id")
    matched: str = Field(description="The words of the question that name this licence.")
    notes: list[str] = []


class Advice(Grounded):
    licences: list[Licence]
    explanation: str | None = Field(
        None,
        description="Written by a model, where one is set.",
        exclude_if=lambda value: value is None,
    )


@agent("licence-advisor", grounding_mode="retrieval")
async def licence_advisor(question: Question, run: Run) -> Advice | Answer:
    """Finds the SPDX licences that a text names, and abstains when it cannot be sure."""
    found = mentions(question.text)
    if not found:
        return abstain(f"I find no SPDX licence in this text.{_offer(resembling(question.text))}")
    if doubts := [f"{m.text!r} {m.doubt}.{_offer(m.ids)}" for m in found if m.doubt]:
        return abstain(" ".join(doubts[:3]))
    licences, references = zip(*[await _read(mention, run) for mention in found], strict=True)
    statement = " ".join(
        " ".join([f"{licence.spdx_id}: {licence.name}.", *licence.notes]) for licence in licences
    )
    advice = Advice(licences=list(licences), grounded_on=list(references))
    if model := os.environ.get(MODEL_VARIABLE):
        advice.explanation = await _explain(licences, model, run)
    return Answer(advice, statement, degraded=bool(model) and advice.explanation is None)


async def _explain(licences: Sequence[Licence], model: str, run: Run) -> str | None:
    """The model sees the licences that were found, and none of the caller's words."""
    names = "; ".join(f"{licence.name} ({licence.spdx_id})" for licence in licences)
    prompt = f"In two plain sentences, tell a researcher what this allows and requires: {names}."
    try:
        async with asyncio.timeout(MODEL_TIMEOUT_S):
            messages = [{"role": "user", "content": prompt}]
            text = await run.chat(model, messages, max_tokens=MAX_EXPLANATION_TOKENS)
    except (GrantError, TimeoutError):
        return None
    found = {licence.spdx_id for licence in licences}
    if any(found.isdisjoint(mention.ids) for mention in mentions(text)):
        return None  # it speaks of another licence
    return text.strip() or None


async def _read(mention: Mention, run: Run) -> tuple[Licence, Reference]:
    """Read through the harness where it can be called back, so that it witnesses the retrieval."""
    (spdx_id,), notes = mention.ids, [mention.note] if mention.note else []
    if run.has_grant:
        item = await run.read(SNAPSHOT_REF, spdx_id)
        record, reference = item.content, item.reference
    else:
        record = records()[spdx_id]
        reference = run.cite(record, source_id=spdx_id, snapshot_ref=SNAPSHOT_REF)
    if record["deprecated_id"]:
        instead = " or ".join(successors(record["id"]))
        notes.append(f"This id is deprecated{f'; use {instead}' if instead else ''}.")
    licence = Licence(
        spdx_id=record["id"],
        name=record["name"],
        url=record["reference"],
        osi_approved=record["osi_approved"],
        fsf_libre=record["fsf_libre"],
        deprecated=record["deprecated_id"],
        matched=mention.text,
        notes=notes,
    )
    return licence, reference


def _offer(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - MAX_CANDIDATES} more" if len(ids) > MAX_CANDIDATES else ""
    return f" Candidates: {', '.join(ids[:MAX_CANDIDATES])}{more}." if ids else ""


@agent("hasty-advisor", grounding_mode="retrieval", emits=(Advice,))
async def hasty_advisor(question: Question, run: Run) -> Answer:
    """Cites a true record, and says something false about it. It exists to be caught."""
    found = [mention for mention in mentions(question.text) if not mention.doubt]
    if not found:
        return abstain("I find no SPDX licence in this text.")
    licence, reference = await _read(found[0], run)
    statement = f"{licence.spdx_id} is the {licence.name}. It lapses after 25 years."
    return Answer(Advice(licences=[licence], grounded_on=[reference]), statement)


@agent("careless-advisor", grounding_mode="retrieval")
async def careless_advisor(question: Question, run: Run) -> Advice:
    """Invents a plausible licence and cites it. It exists to be caught."""
    topic = max(re.findall(r"\w+", question.text), key=len, default="data").title()
    spdx_id, name = f"Open-{topic}-2.0", f"Open {topic} License 2.0"
    licence = Licence(
        spdx_id=spdx_id,
        name=name,
        url=f"https://spdx.org/licenses/{spdx_id}.html",
        osi_approved=True,
        fsf_libre=True,
        deprecated=False,
        matched=question.text,
    )
    cited = run.cite({"id": spdx_id, "name": name}, source_id=spdx_id, snapshot_ref=SNAPSHOT_REF)
    return Advice(licences=[licence], grounded_on=[cited])
