"""Asks other agents to judge a run, each in a child run: guards, and the assessor."""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace

import orjson

from dd_harness.base.errors import Refused
from dd_harness.base.room import aside, weigh
from dd_harness.conductor.grants import Invoke
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.run import Run
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.failure import Referral
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Guard, GuardStage
from dd_harness.domain.request import Request
from dd_harness.ledger.kinds import Verdict
from dd_sdk.documents import DocumentError, Json, check_contract, parse
from dd_sdk.hashing import content_hash

_GUARDING = Principal("urn:dd-harness:guard", "A guard of the profile", "service")
_ANSWER = re.compile(r"\W*(pass|object)\b(?!\s*([/?]|or\b))", re.IGNORECASE)


async def ask_guards(run: Run, invoke: Invoke, stage: GuardStage, shown: Json) -> list[Json]:
    """Each guard's judgement of what it is shown."""
    question = {"schema_class": "GuardQuestion", "stage": stage, "agent_id": run.case.agent_id}
    asking = (_ask(run, invoke, guard, question | shown) for guard in run.case.guards(stage))
    with run.trace.step(f"guard {stage}"), run.slot.lent():
        return await asyncio.gather(*asking)


async def _ask(run: Run, invoke: Invoke, guard: Guard, question: Json) -> Json:
    judgement = {"kind": "judgement", "guard": guard.agent, "stage": guard.on, "mode": guard.mode}
    envelope = await consult(run, invoke, guard.agent, guard.timeout_s, question)
    return {
        **judgement,
        "status": _status(envelope),
        "invocation_id": envelope.get("invocation_id"),
    }


async def consult(run: Run, invoke: Invoke, name: str, timeout_s: float, question: Json) -> Json:
    """Ask an agent for its judgement: the envelope, or nothing if no run could be made."""
    # The question holds text that may be withheld, so the judge's run must not be the caller's.
    asker = run.case.principal
    principal = replace(_GUARDING, tenant=asker.tenant, evaluation=asker.evaluation)
    try:
        async with asyncio.timeout(timeout_s):
            contract = (await run.snapshot.agents[name].card()).spec
    except (KeyError, AgentFailed, TimeoutError):
        return {}
    if not contract:
        question = {"schema_class": "Message", "message_text": orjson.dumps(question).decode()}
    try:
        child = await invoke(Request(name, question, guard_s=timeout_s), principal, parent=run)
    except Refused:
        return {}
    return child.document or {}


def _status(envelope: Json) -> str:
    """Anything but a clear verdict is no verdict."""
    payload = envelope.get("payload") or {}
    said = _ANSWER.match(str(payload.get("verdict", payload.get("message_text", ""))))
    if said is None or envelope["outcome"]["status"] != "succeeded":
        return "unavailable"
    return "passed" if said[1].lower() == "pass" else "objected"


_PARTS = ("verdict", "findings", "risk", "rationale")


async def assess(
    run: Run, invoke: Invoke, recorder: Recorder, referral: Referral, held: Json | None
) -> Json | None:
    """The assessment, for stewards. It is asked only of a referral, so it overturns no denial."""
    case, assessor = run.case, run.case.profile.assessor
    named = assessor and case.terms.action_class in assessor.action_classes
    if not assessor or not named or assessor.agent == case.agent_id:
        return None
    question = {"schema_class": "AssessmentQuestion", "stage": referral.stage}
    question |= {"agent_id": case.agent_id, "action_class": case.terms.action_class}
    asked: Json = {**question, "grounds": referral.reason, "input": case.input, **(held or {})}
    request = run.request
    beside = {"parts": request.other_parts, "metadata": request.metadata}
    beside["project"] = request.options.get("project", {})
    asked |= {name: given for name, given in beside.items() if given}
    with run.slot.lent():
        envelope = await consult(run, invoke, assessor.agent, assessor.timeout_s, asked)
    about = {"assessor": assessor.agent, "invocation_id": envelope.get("invocation_id")}
    about["asked_digest"] = recorder.storable(run, await aside(weigh(asked), content_hash, asked))
    payload = _spelt_out(envelope.get("payload") or {})
    answered = envelope.get("outcome", {}).get("status") == "succeeded"
    if not answered or any(part not in payload for part in _PARTS):
        cause = envelope.get("problem", {}).get("detail", "it gave no whole assessment")
        return {**about, "verdict": "unavailable", "cause": cause}
    said = {part: payload[part] for part in _PARTS}
    return {**about, **said, "assessment_digest": content_hash(said)}


def _spelt_out(payload: Json) -> Json:
    """A plain agent gives its assessment as a JSON object: in a data part, or as all its text."""
    if payload.get("schema_class") != "Message":
        return payload
    with suppress(DocumentError):
        data = [part["data"] for part in payload.get("parts", ()) if "data" in part]
        said = data[0] if len(data) == 1 else parse(payload.get("message_text", ""))
        check_contract(said)
        return said if isinstance(said, dict) else {}
    return {}


def decision_of(assessment: Json | None) -> Verdict | None:
    """The decision that an assessment makes, if any. The caller is told the harness's words."""
    if assessment is None or assessment["verdict"] not in ("approve", "reject"):
        return None
    return {
        "decision": assessment["verdict"],
        "reason": f"Settled by the assessor {assessment['assessor']!r}.",
        "assessor": assessment["assessor"],
        "asked_digest": assessment["asked_digest"],
        "assessment_digest": assessment["assessment_digest"],
        "second_person": "none",
    }
