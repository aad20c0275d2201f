"""What a running workflow does outside itself, all through its grant, and what that costs."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Literal

import orjson

from dd_harness.base.errors import Refused
from dd_harness.base.problems import PROBLEMS, problem
from dd_harness.base.room import in_thread
from dd_harness.checks.privacy import screen
from dd_harness.conductor.grants import Grant
from dd_harness.conductor.model_calls import complete, targets_of
from dd_harness.conductor.run import is_durable
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.card import Card
from dd_harness.domain.events import AgentFailed
from dd_harness.domain.usage import Usage, usage_of
from dd_harness.ledger import kinds
from dd_harness.ledger.feature_kinds import (
    STEP,
    Findings,
    Shares,
    StepReply,
    Survey,
    sent_key,
)
from dd_harness.ledger.record import WAITING, Record
from dd_harness.ledger.view import tenant_of
from dd_harness.upstream.models import Target
from dd_harness.workflows import critique
from dd_harness.workflows.calls import money
from dd_harness.workflows.definition import Definition, Member, Step
from dd_harness.workflows.journal import Journal, Waiting
from dd_harness.workflows.pools import Pull, Standing, Standings
from dd_harness.workflows.routing import Router
from dd_sdk.documents import Json

APPROVAL_RISK = 0.5
"""The risk of an agent whose action class needs approval, and of an external model."""


def most_of_agent(
    definition: Definition, step: Step, name: str, snapshot: Snapshot
) -> Decimal | None:
    """Its price and, if it can spend through the harness, the step's `reserve`."""
    price, terms = definition.prices.get(name, Decimal(0)), snapshot.profile.agents.get(name)
    if step.reserve is not None:
        return price + step.reserve
    spends = is_durable(snapshot.agents.get(name)) or (terms and terms.models)
    return None if spends else price


def of_estimate(usage: Usage, currency: str) -> Decimal | None:
    return usage.cost.amount if usage.cost and usage.cost.currency == currency else None


def of_usage(usage: Json | None, currency: str) -> tuple[int | None, Decimal | None]:
    """The tokens and money of the model calls that the harness made for a run."""
    if usage is None:
        return 0, Decimal(0)
    counts, costs = (usage["input_tokens"], usage["output_tokens"]), usage["cost"]
    priced = costs and all(cost["currency"] == currency for cost in costs)
    amount = sum((Decimal(cost["amount"]) for cost in costs), Decimal(0)) if priced else None
    return None if None in counts else sum(counts), amount


def unmetered(envelope: Json, *, metered: bool, priced: bool) -> list[str]:
    """The fields of a child's receipt that the harness cannot know, though it can charge for it."""
    if report := envelope.get("workflow"):
        receipts = [receipt for step in report["steps"] for receipt in step.get("receipts", ())]
        return sorted({name for receipt in receipts for name in receipt.get("unmetered", ())})
    if metered or envelope.get("children"):
        return []
    return ["tokens"] if priced else ["cost", "tokens"]


def of_child(envelope: Json, currency: str) -> tuple[int | None, Decimal | None]:
    if report := envelope.get("workflow"):
        called = [r for step in report["steps"] for r in step.get("receipts", ()) if "cost" in r]
        tokens, charged = [receipt["tokens"] for receipt in called], report["charged"]
        settled = (r["cost"] is not None or "cost" in r.get("unmetered", ()) for r in called)
        known = charged["currency"] == currency and all(settled)
        amount = Decimal(charged["amount"]) if known else None
        return None if None in tokens else sum(tokens), amount
    if envelope.get("children"):  # what those spent is in their own envelopes
        return None, None
    return of_usage(envelope.get("usage"), currency)


class Governed:
    def __init__(
        self, definition: Definition, grant: Grant, router: Callable[[Step], Router]
    ) -> None:
        self.waiting: list[Record] = []
        self._definition = definition
        self._grant = grant
        self._router = router
        self._run = grant.run
        self._store = grant.recorder.store
        self._earlier: set[str] = set()
        self._delegating: set[str] = set()

    def recall(self, journal: Journal) -> None:
        """Counts the calls of the run's earlier attempts against this attempt's grant."""
        self._earlier = journal.keys()
        for reply in journal.replies:
            if "spans" in reply:
                self._grant.spans += reply["spans"]
                self._count("model_calls")
            elif "invocation_id" in reply:
                self._count("children")

    def _count(self, what: Literal["model_calls", "children"]) -> None:
        with suppress(Refused):  # a lower limit stops the next call
            self._grant.use(what)

    async def write(self, key: str, value: Json) -> None:
        self._grant.check_alive()
        await self._grant.recorder.write(self._run, STEP.draft({}, {"key": key, "value": value}))

    async def read_cards(self, step: Step, members: Sequence[Member]) -> None:
        """Only an agent's card says that it can spend through other agents."""
        limited = step.gates.cost is not None or self._definition.gates.cost is not None
        for member in members if limited and step.reserve is None else ():
            if member.agent and (agent := self._run.snapshot.agents.get(member.agent)):
                with suppress(AgentFailed):  # its run will record why
                    spec = (await agent.card()).spec
                    if spec and spec.grounding_mode == "delegation":
                        self._delegating.add(member.agent)

    def survey(self, step: Step, member: Member, sent: Json) -> Survey:
        snapshot, profile = self._run.snapshot, self._run.case.profile
        if member.agent is None:
            target, most = self._target(member), None
            with suppress(Refused):
                usage = target and target.estimate(target.request(_chat(step, member, sent)))
                most = of_estimate(usage, self._definition.currency) if usage else None
            return {
                "ready": target is not None,
                "idempotent": True,
                "acts": step.side_effect,
                "risk": APPROVAL_RISK if target and target.external else 0,
                "most": _money(most),
            }
        agent, terms = snapshot.agents.get(member.agent), profile.agents.get(member.agent)
        approved = terms is not None and terms.action_class in profile.actions_requiring_approval
        stated = terms.risk if terms else None
        most = most_of_agent(self._definition, step, member.agent, snapshot)
        unknown = step.reserve is None and member.agent in self._delegating
        return {
            "ready": bool(agent and terms)
            and getattr(agent, "health", "up") not in ("open", "disabled"),
            "idempotent": agent is not None and agent.options.idempotent,
            "acts": step.side_effect or approved or _has_effects(agent, snapshot.agents),
            "risk": APPROVAL_RISK * approved if stated is None else stated,
            "most": None if unknown else _money(most),
        }

    async def standings(self, step: Step) -> dict[str, Standing]:
        return await self._standings(step).read(step.pool.weights) if step.pool else {}

    async def learn(self, key: str, step: Step, pull: Pull, invocation_id: str | None) -> None:
        self._grant.check_alive()
        runs = [self._run.id, *filter(None, [invocation_id])]
        once = self._grant.recorder.scoped_key(self._run, key)
        await self._standings(step).add(once, pull, runs)

    async def route(self, step: Step, goal: str) -> Shares:
        return {"shares": self._router(step).shares(goal)}

    async def ask(self, key: str, step: Step, member: Member, sent: Json) -> StepReply:
        try:
            if member.agent is None:
                return await self._ask_model(key, step, member, sent)
            return await self._ask_agent(key, member.agent, sent)
        except Refused as refused:
            if refused.slug == "ledger-unavailable":
                raise
            return StepReply(
                schema_class=None, cost="0", tokens=0, latency_ms=0, envelope=_failed(refused)
            )

    async def _ask_agent(self, key: str, name: str, sent: Json) -> StepReply:
        sent = await self._fitted(name, sent)
        self._grant.use("children")
        child = await self._grant.step(key, name, sent)
        record = await Record.load(self._store, child.id)
        assert record, "a run that has answered is on disk"
        if record.state == WAITING:
            self.waiting.append(record)
            raise Waiting
        envelope = await self._adopted(record)
        tokens, cost = of_child(envelope, self._definition.currency)
        if cost is not None and record.called:
            cost += self._definition.prices.get(name, 0)
        terms, priced = self._run.case.profile.agents.get(name), name in self._definition.prices
        metered = bool(terms and terms.models) or not record.called
        unknown = unmetered(envelope, metered=metered, priced=priced)
        spans = record.spans
        models = {s["attributes"]["gen_ai.request.model"] for s in spans if _is_our_chat(s)}
        reply: StepReply = {
            "invocation_id": record.id,
            "schema_class": sent.get("schema_class"),
            "model": ", ".join(sorted(models)) or None,
            "tokens": tokens,
            "cost": _money(cost),
            "latency_ms": _latency_ms(record),
        }
        return {**reply, "unmetered": unknown} if unknown else reply

    async def _fitted(self, name: str, sent: Json) -> Json:
        """An agent that takes one class need not have it named. A plain judge reads JSON text."""
        agent = self._run.snapshot.agents.get(name)
        is_question = sent.get("schema_class") == "GuardQuestion"
        if agent is None or ("schema_class" in sent and not is_question):
            return sent
        try:
            card: Card = await agent.card()
        except AgentFailed:
            return sent  # its run will record why
        if card.spec is None:
            text = {"message_text": orjson.dumps(sent).decode()} if is_question else sent
            return {"schema_class": "Message", **text}
        classes = list(card.spec.accepts.declared)
        if (own := self._run.case.input.get("schema_class")) in classes:
            return {"schema_class": own, **sent}
        return {"schema_class": classes[0], **sent} if len(classes) == 1 else sent

    async def _ask_model(self, key: str, step: Step, member: Member, sent: Json) -> StepReply:
        begun = str(sent_key(key))
        if begun in self._earlier:
            # It was paid for, and its answer is lost.
            lost = _failed(Refused("run-interrupted", "the model's answer was lost"))
            return StepReply(
                schema_class="Message", cost=None, tokens=None, latency_ms=0, envelope=lost
            )
        body, spans, start = _chat(step, member, sent), list[Json](), time.monotonic()
        await self.write(begun, {})
        try:
            completion = await complete(self._grant, body, spans)
            text = await self._screened(completion["choices"][0]["message"].get("content") or "")
            payload = {"schema_class": "Message", "message_text": text}
            envelope = {"outcome": {"status": "succeeded"}, "payload": payload}
        except Refused as refused:
            envelope = _failed(refused)
        tokens, cost = of_usage(usage_of(spans), self._definition.currency)
        target = self._target(member)
        return {
            "schema_class": "Message",
            "model": target.model if target else member.model,
            "tokens": tokens,
            "cost": _money(cost),
            "latency_ms": round((time.monotonic() - start) * 1000),
            "envelope": envelope,
            "spans": spans,
        }

    async def envelope(self, invocation_id: str) -> Json:
        known = self._run.children.get(invocation_id)
        return known or await self._adopted(await Record.load(self._store, invocation_id))

    async def _adopted(self, child: Record | None) -> Json:
        """A child of an earlier attempt is the run's own too, for rule D2 and `tool_calls`."""
        if child is None or not child.envelope:
            raise AgentFailed("agent-error", "the run of one of its steps was erased", acted=True)
        self._run.keep_child(child.id, child.envelope)
        self._run.tool_calls.update(child.ending.get("tool_calls", {}))
        return child.envelope

    async def verify(self, name: str, payload: Json, sent: Json) -> Findings:
        findings = await asyncio.to_thread(critique.by_function, name, payload, sent)
        policy = self._run.case.profile.privacy.stored
        return {"findings": (await asyncio.to_thread(screen, policy, findings)).value}

    def tell(self, step: str, status: str) -> None:
        if status != "pending" and not self._run.stopped.done():
            about = {"dd.step": {"id": step, "status": status}}
            self._grant.recorder.progress(self._run, f"{step}: {status}", about)

    async def _screened(self, text: str) -> str:
        """The journal keeps a model's answer, so the privacy gate sees it first."""
        policy = self._run.case.profile.privacy.stored
        screened = await in_thread(len(text), screen, policy, text)
        if screened.refused:
            raise Refused("privacy-refused", "the model's answer may not be stored")
        return str(screened.value)

    def _standings(self, step: Step) -> Standings:
        tenant = tenant_of(self._store.keys, self._run.case.principal)
        return Standings(self._store, tenant, self._definition.name, step.id)

    def _target(self, member: Member) -> Target | None:
        return next((t for t in targets_of(self._grant) if t.name == member.model), None)


def _has_effects(agent: object, agents: Mapping[str, object]) -> bool:
    """A second try of a workflow would repeat each of its steps, and theirs."""
    below = (agents.get(name) for name in getattr(agent, "callees", ()))
    return getattr(agent, "has_effects", False) or any(_has_effects(a, agents) for a in below)


def _chat(step: Step, member: Member, sent: Json) -> Json:
    if not isinstance(sent.get("message_text"), str):
        raise Refused("input-not-accepted", "a model takes message_text")
    messages = [{"role": "user", "content": sent["message_text"]}]
    return {"model": member.model, "messages": messages, "max_tokens": step.max_tokens}


def _failed(refused: Refused) -> Json:
    """What stands for an envelope where no run was made."""
    other = {"forbidden": "policy-denied", "grant-spent": "budget-exceeded"}
    other |= {"invalid-params": "input-not-accepted", "model-timeout": "agent-timeout"}
    other |= {"model-unavailable": "agent-unavailable", "unknown-agent": "agent-not-permitted"}
    slug = refused.slug if PROBLEMS[refused.slug].state else other.get(refused.slug, "agent-error")
    return {"outcome": {"status": "failed"}, "problem": problem(slug, PROBLEMS[refused.slug].title)}


def _is_our_chat(span: Json) -> bool:
    return (span["name"], span["origin"]) == ("chat", "witnessed")


def _latency_ms(record: Record) -> int:
    """From the last intent to what followed, so that no wait for a steward counts."""
    began = ended = record.entries[-1].at
    for entry in reversed(record.entries):
        if entry.kind in (kinds.RESULT, kinds.REFERRAL):
            ended = entry.at
        elif entry.kind == kinds.INTENT:
            began = entry.at
            break
    taken = datetime.fromisoformat(ended) - datetime.fromisoformat(began)
    return max(round(taken.total_seconds() * 1000), 0)


def _money(amount: Decimal | None) -> str | None:
    return None if amount is None else money(amount)
