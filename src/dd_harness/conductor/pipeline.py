"""The life of a call: every check, in its order, for a live run and for a replay alike.

`Conductor.invoke` opens a run, has `decide` take it through these steps, records the decision, and
only then answers. All that touches the outside goes through `Effects`. Live effects (`effects.py`)
call agents and write the ledger. A replay's effects (`audit/replay.py`) read what those recorded.

To add a check, write a function with `@check`, and list it in `RULES` or in `GATES`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from dd_harness.base.room import aside, weigh
from dd_harness.checks import citations, claims, fields, verdicts
from dd_harness.checks.answers import (
    account_is_sound,
    evidence_for_guards,
    model_use_is_allowed,
    read_answer,
)
from dd_harness.checks.case import Case
from dd_harness.checks.decision import Answer, Check, Decision, Redactions, Rule, Verdicts, check
from dd_harness.checks.policy import Admission, admit_request, admit_result, tool_calls_of
from dd_harness.checks.redaction import screen_failure, screen_reply
from dd_harness.domain.answer import Reply, weight_of
from dd_harness.domain.failure import Failure
from dd_harness.domain.finding import Finding
from dd_harness.domain.profile import GuardStage
from dd_harness.ledger.kinds import Judged
from dd_sdk.documents import Json

MAX_FINDINGS = 100


class Effects(Protocol):
    @property
    def held(self) -> Reply | None:
        """A reply that has waited for a steward. Its agent is not asked again."""

    @property
    def has_model(self) -> bool:
        """Whether there is a claims model to `judge`."""

    def timing(self, step: str) -> AbstractContextManager[None]:
        """Times a step, as a span of the run's trace."""

    async def spend_exceptions(self, names: Sequence[str]) -> Case | None:
        """Use up exceptions to rules. If another run took a last use: the case without it."""

    async def reserve(self) -> Failure | None:
        """Take the call from the budgets, and put the intent to make it on disk."""

    async def ask_guards(self, stage: GuardStage, shown: Json) -> tuple[list[Json], Failure | None]:
        """Each guard's judgement, and whatever stopped the run meanwhile."""

    async def call(self, holds_stream: Callable[[], bool]) -> Reply | Failure:
        """Ask the agent. A `Failure` means that it was not asked."""

    async def judge(self, pairs: Mapping[str, claims.Pair]) -> tuple[Judged, Failure | None]:
        """The claims model's scores, and whatever stopped the run meanwhile."""


async def decide(case: Case, effects: Effects, redactions: Redactions) -> Decision:
    decision = Decision(case, redactions)
    with effects.timing("admit"):  # 1. the profile, the input's schema and privacy, the rules
        stopped = await _apply_profile(decision, effects, admit_request)
    if not stopped:  # 2. budgets, the intent, guards on the input, and the agent
        decision.reply = effects.held or await _call(decision, effects)
    if decision.reply and decision.reply.paused:  # a workflow, whose step waits for a steward
        return decision
    if decision.reply:
        with effects.timing("check"):  # 3. does the answer rest on its evidence?
            cited = decision.reply.children, case.input if case.spec else None
            size = weight_of(decision.reply.output, cited)
            await aside(size, _apply_rules, decision, decision.reply)
        for gate in GATES:  # 4. may it be released?
            if gate.applies(decision.case):
                await gate.run(decision, effects)
    return _concluded(decision, was_held=effects.held is not None)


def holds_stream(case: Case) -> bool:
    """Whether the agent's text must wait until it has been checked."""
    checks: tuple[Check[object], ...] = (*RULES, *GATES)
    return any(one.applies(case) and one.holds_stream(case) for one in checks)


async def _apply_profile(
    decision: Decision, effects: Effects, admit: Callable[[Case], Admission]
) -> bool:
    """Says whether the profile stopped the call."""
    admission = admit(decision.case)
    relied_on = [] if isinstance(admission.stop, Failure) else admission.ruling.exceptions
    if relied_on and (without := await effects.spend_exceptions(relied_on)):
        decision.case = without
        return await _apply_profile(decision, effects, admit)
    decision.rulings += admission.ruling.noted
    return decision.stop(admission.stop)


async def _call(decision: Decision, effects: Effects) -> Reply | None:
    case = decision.case
    if decision.stop(await effects.reserve()):
        return None
    if case.spec:  # its agent is sent the hash, which the case keeps
        await aside(weigh(case.input), lambda: case.input_hash)
    if case.guards("input"):
        shown = {"input": case.input, **({"parts": list(case.parts)} if case.parts else {})}
        if decision.stop(await _guard(decision, effects, "input", shown)):
            return None
    decision.holds_stream = lambda: holds_stream(case)
    reply = await effects.call(decision.holds_stream)
    if isinstance(reply, Failure):
        decision.stop(reply)
        return None
    return reply


async def _guard(
    decision: Decision, effects: Effects, stage: GuardStage, shown: Json
) -> Failure | None:
    judgements, stopped = await effects.ask_guards(stage, shown)
    decision.judgements += judgements
    if stopped:
        return replace(stopped, acted=stage == "output")
    for one in judgements:
        if one["mode"] == "enforce" and one["status"] != "passed":
            did = "objected to" if one["status"] == "objected" else "could not judge"
            detail = f"the guard {one['guard']!r} {did} the {stage}"
            slug = "policy-denied" if one["status"] == "objected" else "agent-unavailable"
            return Failure(slug, detail, acted=stage == "output")
    return None


RULES: tuple[Check[Rule], ...] = (
    account_is_sound,
    citations.quotes_occur,
    citations.records_are_pinned,
    fields.fields_equal_their_records,
    citations.identifiers_exist,
    model_use_is_allowed,
)
"""Pure functions from an answer to findings. Any finding but a warning withholds the answer."""


def _apply_rules(decision: Decision, reply: Reply) -> None:
    case = decision.case
    answer = decision.answer = read_answer(case, reply)
    findings = [found for rule in RULES if rule.applies(case) for found in rule.run(case, answer)]
    decision.failure, decision.withheld = answer.failure, answer.unusable
    if findings:
        answer.evidence = citations.without_false_verification(answer, findings)
        answer.evidence = fields.without_false_verification(answer.evidence, findings)
        _act_on(decision, findings)


def _act_on(decision: Decision, findings: list[Finding]) -> None:
    decision.findings = sorted(findings, key=lambda finding: finding.warning)[:MAX_FINDINGS]
    if broken := [finding for finding in decision.findings if not finding.warning]:
        decision.stop(Failure("grounding-violation", _why_withheld(broken), acted=True))


def _why_withheld(broken: list[Finding]) -> str:
    causes = {finding.rule: finding.cause for finding in reversed(broken)}
    listed = "; ".join(f"{causes[rule]} (rule {rule})" for rule in sorted(causes))
    return f"the answer was withheld: {listed}"


@check(
    applies=lambda case: case.kind != "guard" and case.terms.claims != "off",
    holds_stream=lambda case: case.terms.claims != "mark",
)
async def claims_follow(decision: Decision, effects: Effects) -> None:
    """Each sentence against the evidence. Under `refer`, `profile_on_result` acts on that."""
    case, answer = decision.case, decision.answer
    if decision.failure or not decision.reply:
        return
    if (held := decision.reply.checked) and "claims" in held:  # as the steward saw them
        about = held["claims_check"] | {"mode": case.terms.claims}
        answer.verdicts = Verdicts(held["claims"], about)
    else:
        reading, judged = await verdicts.read(case, answer, for_model=effects.has_model), None
        if reading.claims and effects.has_model:
            judged, stopped = await effects.judge(claims.pairs(reading.claims))
            decision.stop(stopped and replace(stopped, acted=True))
        answer.verdicts = verdicts.concluded(case, answer, reading, judged)
    if case.terms.claims == "withhold" and not decision.failure:
        _act_on(decision, [*decision.findings, *verdicts.faults(case, answer)])


@check(
    applies=lambda case: case.guards("output"),
    holds_stream=lambda case: any(guard.mode == "enforce" for guard in case.guards("output")),
)
async def guards_on_output(decision: Decision, effects: Effects) -> None:
    """Guards see all that the caller would, and only what has passed the rules."""
    if decision.reply and not decision.withheld:
        shown = {"input": decision.case.input, **decision.answer.released}
        shown["evidence"] = evidence_for_guards(decision.answer)
        if decision.case.is_plain:
            shown["messages"] = decision.reply.output.history
        decision.stop(await _guard(decision, effects, "output", shown))


@check(
    applies=lambda case: case.rules_on_results,
    holds_stream=lambda case: (
        case.terms.review_results or any(rule.mode == "enforce" for rule in case.result_rules())
    ),
)
async def profile_on_result(decision: Decision, effects: Effects) -> None:
    """The profile's rules on results, and its reviews of them."""
    if decision.reply and not decision.withheld:
        called = {**decision.case.standing.tool_calls, **decision.reply.tool_calls}
        said = decision.answer.all_said | {"tool_calls": tool_calls_of(called)}
        refers = decision.case.terms.claims == "refer"
        fault = next(verdicts.faults(decision.case, decision.answer), None) if refers else None
        doubt = fault.cause if fault else None
        await _apply_profile(decision, effects, lambda case: admit_result(case, said, doubt))


@check(applies=lambda case: case.answers_outward and case.profile.privacy.external)
async def privacy_for_parent(decision: Decision, effects: Effects) -> None:
    """What goes back to an external agent that delegated."""
    await screen_reply(decision, decision.case.profile.privacy.external, "external")


@check(applies=lambda case: case.profile.privacy.stored)
async def privacy_for_ledger(decision: Decision, effects: Effects) -> None:
    """Last, since the other checks need the agent's own words. What is stored is released."""
    decision.unredacted = decision.reply.output if decision.reply else None
    await screen_reply(decision, decision.case.profile.privacy.stored, "stored")


GATES: tuple[Check[Callable[[Decision, Effects], Awaitable[None]]], ...] = (
    claims_follow,
    guards_on_output,
    profile_on_result,
    privacy_for_parent,
    privacy_for_ledger,
)
"""Each may withhold the answer, refer it to a steward, or change it."""


def _concluded(decision: Decision, *, was_held: bool) -> Decision:
    case = decision.case
    if failure := decision.failure:
        failure = replace(failure, acted=True) if was_held else failure
        decision.failure = screen_failure(case.profile.privacy.stored, failure)
    if decision.referral and case.principal.evaluation:  # nobody can be asked, so this is its end
        referred = Answer({"status": "referred", "statement": decision.referral.reason})
        return replace(
            decision, reply=None, answer=referred, findings=[], failure=None, referral=None
        )
    return decision
