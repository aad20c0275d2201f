"""The critique loop: ask, verify, and hand the findings back while tries and retries last."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib.metadata import entry_points
from itertools import islice

from dd_harness.domain.expressions import Unevaluable
from dd_harness.ledger.feature_kinds import Findings, StepKey, receipt_key
from dd_harness.workflows import calls, pools
from dd_harness.workflows.calls import Called, Callee, Calls, Ending, closed
from dd_harness.workflows.definition import Definition, Member, Step, Verifier
from dd_harness.workflows.graph import fill, fill_object, is_true, uses
from dd_harness.workflows.journal import Journal
from dd_sdk.documents import Json

GROUP = "dd_harness.verifiers"
MAX_FINDINGS = 10
"""Of one verifier."""
MAX_FINDING_LENGTH = 1000

_VERDICT = re.compile(r"\W*(pass|object)\b(?!\s*[/?])\W*(.*)", re.IGNORECASE | re.DOTALL)
_FAULTS = frozenset(
    {"agent-unavailable", "agent-timeout", "agent-error", "grounding-violation", "run-interrupted"}
)
"""What may go better next time. A denial is an answer, and is never asked again."""

log = logging.getLogger(__name__)


def by_schema(verifier: Verifier, payload: Json) -> list[str]:
    """Whatever the payload's size, since a replay must find as many as the run did."""
    faults = verifier.compiled.first_of_all_faults(payload)
    return [f"{fault.pointer('/payload')}: {fault.message}" for fault in faults]


def by_predicate(source: str, finding: str | None, facts: Json) -> list[str]:
    try:
        return [] if is_true(source, facts) else [finding or f"this must hold: {source}"]
    except Unevaluable as error:
        return [finding or f"this could not be evaluated ({error}): {source}"]


def by_judge(payload: Json) -> list[str]:
    """A judge answers as a guard does. Anything but a clear pass is an objection."""
    said = _VERDICT.match(str(payload.get("verdict", payload.get("message_text", ""))))
    if said is None:
        return ["the judge gave no verdict"]
    if said[1].lower() == "pass":
        return []
    reasons = payload.get("findings") or payload.get("reason") or said[2] or "the judge objected"
    return _bounded(reasons if isinstance(reasons, list) else [reasons])


def by_function(name: str, payload: Json, sent: Json) -> list[str]:
    try:
        found = installed(name)(deepcopy(payload), deepcopy(sent))
        return _bounded([found] if isinstance(found, str) else () if found is None else found)
    except Exception:
        log.exception("the verifier %r failed", name)
        return [f"the verifier {name!r} could not run"]


@cache
def installed(name: str) -> Callable[[Json, Json], Iterable[str] | None]:
    """Raises `LookupError`."""
    for point in entry_points(group=GROUP, name=name):
        try:
            function: Callable[[Json, Json], Iterable[str] | None] = point.load()
        except Exception as error:
            raise LookupError(f"the verifier {name!r} cannot be loaded ({error!r})") from None
        return function
    raise LookupError(f"no installed package has the entry point {name!r} in {GROUP}")


def _bounded(findings: Iterable[object]) -> list[str]:
    return [str(finding)[:MAX_FINDING_LENGTH] for finding in islice(findings, MAX_FINDINGS)]


class Tries:
    def __init__(self, definition: Definition, journal: Journal) -> None:
        self.receipts: dict[str, list[Json]] = {}
        """By step."""
        self._journal = journal
        self._calls = Calls(definition, journal)

    async def answer(self, key: str, step: Step, members: Sequence[Member], facts: Json) -> Ending:
        """Raises `Unevaluable` if the input cannot be made, and `Waiting`."""
        findings: list[str] = []
        ending, previous, tried = Ending("blocked"), None, set[str]()
        for number in range(1, step.tries + 1):
            sent = _input(step, {**facts, "findings": findings, "previous": previous})
            called = await self._calls.make(f"{key}#{number}", step, members, sent, tried)
            if called.member is None:
                await self._record(step, called, called.ending)
                spent = number > 1 and called.ending.status == "blocked"
                return ending if spent else called.ending
            ending, found = await self._judged(step, called, called.member, sent, facts)
            if not _may_try_again(step, called, called.member, ending):
                break
            tried.add(called.member.name)
            if called.ending.succeeded:
                findings, previous = found, called.ending.payload
        return ending

    async def _judged(
        self, step: Step, called: Called, member: Callee, sent: Json, facts: Json
    ) -> tuple[Ending, list[str]]:
        ending, findings, confidence = called.ending, list[str](), None
        if ending.succeeded:
            facts = {**facts, "payload": ending.payload, "evidence": ending.evidence}
            checked: list[Json] = []
            for position, verifier in enumerate(step.verify):
                if verifier.judge and findings:
                    continue  # a judge is paid, and the answer has failed already
                key = f"{called.receipt['call']}:verify{position}"
                found = await self._findings(key, step, verifier, sent, called, facts)
                checked.append(
                    {"verifier": position, "kind": verifier.kind, "findings": len(found)}
                )
                findings += found
            confidence = _confidence(step, facts)
            failed = sum(bool(one["findings"]) for one in checked) if checked else None
            called.receipt["gates"] += calls.after(step.gates.confidence, confidence, failed)
            called.receipt |= {"verifiers": checked, "confidence": confidence}
            if gate := calls.first_closed(called.receipt["gates"]):
                ending, findings = closed(gate), findings or [calls.explain(gate)]
            if called.unjudged:
                ending.why = f"{ending.why}; as for its judge, {called.unjudged.why}"
        if step.pool and _tells_of_member(called, member):
            await self._learn(step, called, member, pools.quality(ending.succeeded, confidence))
        await self._record(step, called, ending)
        return ending, findings

    async def _findings(
        self, key: str, step: Step, verifier: Verifier, sent: Json, called: Called, facts: Json
    ) -> list[str]:
        payload, world = facts["payload"], self._journal.world
        if verifier.holds:
            return by_predicate(verifier.holds, verifier.finding, facts)
        if name := verifier.python:
            kept = await self._journal.once(
                StepKey[Findings](key), lambda: world.verify(name, payload, sent)
            )
            return list(kept["findings"])
        if verifier.judge is None:
            return by_schema(verifier, payload)
        question: Json = {
            "schema_class": "GuardQuestion",
            "stage": "output",
            "agent_id": called.ending.agent,
        }
        question |= {"input": sent, "payload": payload, "evidence": facts["evidence"]}
        judge = await self._calls.make(key, step, [Member(agent=verifier.judge)], question)
        await self._record(step, judge, judge.ending)
        if not judge.ending.succeeded:
            called.unjudged = judge.ending
        return by_judge(judge.ending.payload or {})

    async def _learn(self, step: Step, called: Called, member: Callee, quality: float) -> None:
        receipt, risk = called.receipt, member.survey["risk"]
        if receipt_key(receipt["call"]) in self._journal:
            return
        pull = pools.Pull(member.name, 0, risk=risk)  # failing fast saves nothing
        if not called.problem:
            cost = None if receipt["cost"] is None else float(receipt["cost"])
            measured = receipt["latency_ms"] / 1000, receipt["tokens"], cost
            pull = pools.Pull(member.name, quality, *measured, risk)
        await self._journal.world.learn(receipt["call"], step, pull, receipt["invocation_id"])

    async def _record(self, step: Step, called: Called, ending: Ending) -> None:
        verdict = "passed" if ending.succeeded else ending.slug or ending.status
        receipt = called.receipt | {"verdict": verdict, "why": ending.why}
        self.receipts.setdefault(step.id, []).append(receipt)
        await self._journal.decide(receipt_key(called.receipt["call"]), receipt)


def _input(step: Step, facts: Json) -> Json:
    """A text gets the findings appended, unless the step's own mapping places them."""
    sent, findings = fill_object(step.input, facts), facts["findings"]
    if step.input == "input":  # the workflow's class is seldom that of the agent
        sent.pop("schema_class", None)
    if findings and isinstance(sent.get("message_text"), str) and not uses(step.input, "findings"):
        listed = "".join(f"\n- {finding}" for finding in findings)
        sent["message_text"] += f"\n\nAn earlier answer was refused, because:{listed}"
    return sent


def _confidence(step: Step, facts: Json) -> float | None:
    payload, said = facts["payload"], None
    if step.confidence:
        with suppress(Unevaluable):
            said = fill(step.confidence, facts)
    else:
        data = payload.get("data")
        said = payload.get("confidence", data.get("confidence") if isinstance(data, dict) else None)
    is_number = isinstance(said, int | float) and not isinstance(said, bool)
    return said if is_number and 0 <= said <= 1 else None  # type: ignore[operator]


def _tells_of_member(called: Called, member: Callee) -> bool:
    """A refusal counts only for an untried member, which would otherwise stay first for ever."""
    slug = called.ending.slug
    refused_at_first = member.untried and slug != "run-cancelled"
    return not called.unjudged and (slug is None or slug in _FAULTS or refused_at_first)


def _may_try_again(step: Step, called: Called, member: Callee, ending: Ending) -> bool:
    if ending.succeeded or member.survey["acts"] or called.unjudged:
        return False
    if called.ending.succeeded or ending.slug == "grounding-violation":  # it answered, and badly
        return True
    if ending.status == "abstained":
        return step.pool is not None
    return ending.slug in _FAULTS and (
        member.survey["idempotent"] or "effect" not in called.problem
    )
