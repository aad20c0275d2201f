"""The one exception to a human reviewer: an agent that the profile names may settle a referral."""

from contextlib import suppress

from dd_harness.case import Referral
from dd_harness.grants.grant import Invoke
from dd_harness.runs.guarding import consult
from dd_harness.runs.run import Run
from dd_sdk.documents import DocumentError, Json, check_contract, parse
from dd_sdk.hashing import content_hash

_PARTS = ("verdict", "findings", "risk", "rationale")


async def assess(run: Run, invoke: Invoke, referral: Referral, held: Json | None) -> Json | None:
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
    about["asked_digest"] = content_hash(asked)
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


def decision_of(assessment: Json | None) -> Json | None:
    """The caller is told the harness's words, never the assessor's."""
    if assessment is None or assessment["verdict"] not in ("approve", "reject"):
        return None
    kept = {key: assessment[key] for key in ("assessor", "asked_digest", "assessment_digest")}
    reason = f"Settled by the assessor {assessment['assessor']!r}."
    return {"decision": assessment["verdict"], "reason": reason, **kept, "second_person": "none"}
