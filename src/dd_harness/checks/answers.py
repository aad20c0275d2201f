"""Reads an agent's reply into an answer, and checks that it keeps to the agent's terms."""

from collections.abc import Iterator

from dd_harness.checks import citations
from dd_harness.checks.case import Case
from dd_harness.checks.decision import Answer, check
from dd_harness.checks.grounding import Account, lint, read_account
from dd_harness.domain.answer import Reply, answer_text, beside_text, this_turn
from dd_harness.domain.card import Spec
from dd_harness.domain.events import PAUSED
from dd_harness.domain.evidence import Evidence
from dd_harness.domain.failure import Failure
from dd_harness.domain.finding import Finding
from dd_sdk.documents import Json

_ON_EXACT_TEXT = frozenset({"E1", "R2", "D2"})
"""Rules that a redaction breaks, and that no later change of profile or pin can."""


def read_answer(case: Case, reply: Reply) -> Answer:
    """What the agent said, with the run's evidence."""
    if reply.failure:
        return Answer(failure=reply.failure, unusable=True)
    answer = _of_contract(case, case.spec, reply) if case.spec else _of_plain(case, reply)
    answer.witnessed = reply.witnessed
    answer.evidence += citations.records_named(case, answer)
    answer.evidence.append(Evidence("input", case.input_ref, case.input, "witnessed"))
    for name, envelope in reply.children.items():
        if envelope["agent_id"] not in case.terms.tools:
            answer.evidence.append(Evidence("child", f"invocation:{name}", envelope, "witnessed"))
    answer.evidence += reply.tool_results
    if case.terms.model_call == "hybrid" and _succeeded(answer) and not _model_answered(answer):
        answer.outcome["degraded"] = True
    return answer


@check(applies=lambda case: case.spec)
def account_is_sound(case: Case, answer: Answer) -> Iterator[Finding]:
    """G0, E1, and the rules of the agent's grounding mode."""
    for finding in lint(answer.account) if answer.account else ():
        if not (answer.passed_before and finding.rule in _ON_EXACT_TEXT):
            yield finding


@check(
    applies=lambda case: case.terms.model_call in ("required", "none"),
    holds_stream=lambda case: case.terms.model_call == "required",
)
def model_use_is_allowed(case: Case, answer: Answer) -> Iterator[Finding]:
    """M1: an answer keeps to the profile's `model_call`."""
    if not _succeeded(answer):
        return
    if case.terms.model_call == "required" and not _model_answered(answer):
        cause = "no model answered through the grant, and the profile requires one"
        yield Finding("M1", ("spans",), cause, "call a model through the grant, or abstain")
    if case.terms.model_call == "none" and any(span["name"] == "chat" for span in answer.claimed):
        yield Finding("M1", ("spans",), "a model was called", "the profile allows this agent none")


def evidence_for_guards(answer: Answer) -> list[Json]:
    """What the envelope lists, with what the harness holds beside it and how it knows of each."""
    if answer.account is None:
        known = {record.key: record.known for record in answer.records}
        return [
            {"retrieval": known.get((item["source_id"], item["content_hash"]))} | item
            for item in answer.listed
        ]
    records, listed = {record.key: record for record in answer.records}, []
    for item in answer.listed:
        if record := records.get((item["source_id"], item["content_hash"])):
            own = {"content": record.content} if record.status == "verified" else {}
            item = item | own | {"retrieval": record.known}
        listed.append(item)
    return listed + citations.listing_of([one for one in answer.evidence if one.kind == "tool"])


def _of_contract(case: Case, spec: Spec, reply: Reply) -> Answer:
    account = _gave_up(reply.output.state) or read_account(
        case, spec, reply.output, reply.witnessed, reply.children
    )
    if isinstance(account, Failure):
        return Answer(failure=account, unusable=True)
    misfit = None if reply.checked else _misfit(account)
    listed = [item.evidence_item() for item in account.evidence]
    records = citations.records_cited(account)
    return Answer(
        outcome=account.outcome,
        payload=account.payload,
        evidence=records,
        listed=reply.checked["evidence"] if reply.checked else listed,
        mentions=citations.mentions_in_account(account, records),
        claimed=[span.stored() for span in account.spans if not span.witnessed],
        failure=misfit or _gave_up(account.outcome["status"]),
        unusable=misfit is not None,
        account=account,
        passed_before=reply.checked is not None,
    )


def _of_plain(case: Case, reply: Reply) -> Answer:
    output, records = reply.output, citations.records_read(case, reply.witnessed)
    turn = this_turn(output, case.earlier_artifacts)
    payload: Json = {"schema_class": "Message", "message_text": answer_text(turn)}
    if others := beside_text(turn.parts):
        payload["parts"] = others
    return Answer(
        outcome={"status": "suspended" if output.state in PAUSED else "succeeded"},
        payload=payload,
        evidence=records,
        listed=citations.listing_of([*records, *reply.tool_results]),
        mentions=citations.mentions_in_output(case, output, records),
        failure=_gave_up(output.state),
        turn=turn,
    )


def _succeeded(answer: Answer) -> bool:
    return answer.outcome.get("status") == "succeeded" and not answer.failure


def _model_answered(answer: Answer) -> bool:
    chats = (span["attributes"] for span in answer.witnessed if span["name"] == "chat")
    return any(not chat.keys() & {"error.type", "dd.model.refused"} for chat in chats)


def _gave_up(state: str) -> Failure | None:
    if state == "canceled":
        return Failure("run-cancelled", "the agent cancelled its task", acted=True)
    if state in ("failed", "rejected"):
        return Failure("agent-error", f"the agent ended its task as {state}", acted=True)
    return None


def _misfit(account: Account) -> Failure | None:
    """The payload against the schema that the agent declared for it."""
    emits, payload = account.spec.emits, account.payload or {}
    schema = emits.of(payload)
    if not schema or not (faults := schema.faults(payload)):
        return None
    places = "; ".join(f"{f.pointer('/payload', emits.keys)} ({f.keyword})" for f in faults)
    found = {fault.pointer("/payload"): fault.message for fault in faults}
    detail = f"the payload breaks the agent's own schema at {places}"
    return Failure("agent-error", detail, acted=True, found=found)
