"""Guards: other agents' judgements on a run's input or output. Each is a child run."""

import asyncio
import re
from dataclasses import replace
from typing import Literal

import orjson

from dd_harness.agents.events import AgentFailed
from dd_harness.case import Failure
from dd_harness.errors import Refused
from dd_harness.grants.grant import Invoke
from dd_harness.grounding.verdict import Reply, Verdict
from dd_harness.identity.principal import Principal
from dd_harness.policy.profile import Guard
from dd_harness.runs.request import Request
from dd_harness.runs.run import Run
from dd_sdk.documents import Json

Stage = Literal["input", "output"]

_GUARDING = Principal("urn:dd-harness:guard", "A guard of the profile", "service")
_ANSWER = re.compile(r"\W*(pass|object)\b(?!\s*([/?]|or\b))", re.IGNORECASE)


async def guard_input(run: Run, invoke: Invoke) -> Failure | None:
    shown: Json = {"input": run.case.input}
    if parts := run.request.other_parts:
        shown["parts"] = parts
    return await _ask_all(run, invoke, "input", shown)


async def guard_output(run: Run, invoke: Invoke, reply: Reply, verdict: Verdict) -> Verdict:
    """Guards see all that the caller would, and only what has passed the checks."""
    if verdict.withheld or not run.case.guards("output"):
        return verdict
    shown = {"input": run.case.input, **verdict.answer}
    if run.case.is_plain:
        shown["messages"] = reply.output.history
    return verdict.withholding(await _ask_all(run, invoke, "output", shown))


async def _ask_all(run: Run, invoke: Invoke, stage: Stage, shown: Json) -> Failure | None:
    guards = run.case.guards(stage)
    if not guards:
        return None
    question = {"schema_class": "GuardQuestion", "stage": stage, "agent_id": run.case.agent_id}
    with run.trace.step(f"guard {stage}"), run.slot.lent():
        judged = await asyncio.gather(*(_ask(run, invoke, g, question | shown) for g in guards))
    run.judgements += judged
    if run.stopped.done():
        return replace(run.stopped.result(), acted=stage == "output")
    for one in judged:
        if one["mode"] == "enforce" and one["status"] != "passed":
            did = "objected to" if one["status"] == "objected" else "could not judge"
            detail = f"the guard {one['guard']!r} {did} the {stage}"
            slug = "policy-denied" if one["status"] == "objected" else "agent-unavailable"
            return Failure(slug, detail, acted=stage == "output")
    return None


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
