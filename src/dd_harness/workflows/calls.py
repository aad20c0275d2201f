"""One call of a workflow: the four gates before it, the choice of whom to ask, and the answer."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from dd_harness.base.problems import PROBLEMS
from dd_harness.base.room import aside, weigh
from dd_harness.checks.grounding import is_own
from dd_harness.ledger.feature_kinds import (
    HALT,
    PaidReply,
    Plan,
    Seen,
    Survey,
    answer_key,
    plan_key,
)
from dd_harness.workflows import pools
from dd_harness.workflows.definition import Definition, Limits, Member, Step
from dd_harness.workflows.journal import Journal, Waiting
from dd_sdk.documents import DocumentError, Json, check_contract, parse
from dd_sdk.hashing import content_hash


def before(
    step: Limits, whole: Limits, risk: float, most: Decimal | None, committed: Decimal
) -> Iterator[Json]:
    """`most` is what the call can cost; `committed` what the run has paid or reserved."""
    if limits := [limit for limit in (step.risk, whole.risk) if limit is not None]:
        yield {"gate": "risk", "open": risk <= min(limits), "value": risk, "limit": min(limits)}
    if step.cost is not None:
        yield _cost(most, step.cost, Decimal(0))
    if whole.cost is not None:
        yield _cost(most, whole.cost, committed) | {"committed": money(committed)}


def after(floor: float | None, confidence: float | None, failed: int | None) -> Iterator[Json]:
    """`failed` counts the verifiers that objected, and is `None` where there are none."""
    if failed is not None:
        yield {"gate": "verification", "open": not failed, "value": failed, "limit": 0}
    if floor is not None:
        passes = confidence is not None and confidence >= floor
        yield {"gate": "confidence", "open": passes, "value": confidence, "limit": floor}


def first_closed(gates: Iterable[Json]) -> Json | None:
    return next((gate for gate in gates if not gate["open"]), None)


def explain(gate: Json) -> str:
    name, limit = gate["gate"], gate["limit"]
    value = "unknown" if gate["value"] is None else gate["value"]
    if name == "verification":
        return f"the verification gate closed: {value} of its verifiers objected"
    if name == "confidence":
        return f"the confidence gate closed: the confidence is {value}, and must be {limit} or more"
    beside = f", {gate['committed']} is committed" if "committed" in gate else ""
    return f"the {name} gate closed: the {name} is {value}{beside}, and the limit is {limit}"


def money(amount: Decimal) -> str:
    """As text, since JSON's numbers are not exact."""
    return f"{amount.normalize():f}"


def _cost(most: Decimal | None, limit: Decimal, committed: Decimal) -> Json:
    numbers = {"value": None if most is None else money(most), "limit": money(limit)}
    return {"gate": "cost", "open": most is not None and committed + most <= limit, **numbers}


@dataclass
class Ending:
    """How a call, a try or a step came out. `why` is in the harness's own words."""

    status: str
    """`succeeded`, `skipped`, `blocked`, `waiting`, `abstained`, `referred` or `failed`."""
    why: str | None = None
    slug: str | None = None
    payload: Json | None = None
    evidence: list[Json] = field(default_factory=list)
    cited: list[Json] = field(default_factory=list)
    """References to the child runs that it rests on."""
    agent: str | None = None
    items: list[Any] | None = None
    degraded: bool = False
    refusal: str | None = None
    """Why the harness refused the call. It may quote the input, so no receipt holds it."""

    @property
    def whole_why(self) -> str:
        return ": ".join(filter(None, (self.why, self.refusal)))

    @property
    def succeeded(self) -> bool:
        return self.status == "succeeded"

    @property
    def facts(self) -> Json:
        """As expressions see it."""
        given = {"payload": self.payload, "agent": self.agent, "items": self.items}
        known = {name: value for name, value in given.items() if value is not None}
        return {"status": self.status, "evidence": self.evidence, **known}


def closed(gate: Json) -> Ending:
    return Ending("failed", explain(gate), "gate-closed")


@dataclass(frozen=True)
class Callee:
    name: str
    survey: Survey
    untried: bool
    """Its pool has no record of it yet."""


@dataclass
class Called:
    ending: Ending
    receipt: Json
    member: Callee | None = None
    """`None` if nobody was called."""
    problem: Json = field(default_factory=dict)
    unjudged: Ending | None = None
    """Of a judge that gave no answer, which is not the fault of whoever was called."""


class Calls:
    def __init__(self, definition: Definition, journal: Journal) -> None:
        self._definition = definition
        self._journal = journal
        self._world = journal.world
        self._places = asyncio.Semaphore(definition.max_parallel)

    async def make(
        self,
        key: str,
        step: Step,
        members: Sequence[Member],
        sent: Json,
        tried: Set[str] = frozenset(),
    ) -> Called:
        journal = self._journal
        async with self._places:
            earlier = journal.get(plan_key(key))
            if earlier and earlier["chosen"] and HALT in journal and answer_key(key) not in journal:
                raise Waiting  # an earlier attempt planned it, and it ends with the run
            seen = earlier["seen"] if earlier else await self._look(step, members, sent)
            chosen, passed, refusal = self._choose(step, members, seen, tried)
            most = seen["members"][chosen.name]["most"] if chosen else None
            plan: Plan = {
                "seen": seen,
                "chosen": chosen.name if chosen else None,
                "reserved": most or "0",
                "retry": bool(tried and chosen),
            }
            await journal.decide(plan_key(key), plan)
            receipt: Json = {"call": key, "gates": passed}
            if chosen is None:
                return Called(refusal, receipt)
            answer = await journal.once(
                answer_key(key), lambda: self._ask(key, step, chosen, sent, most)
            )
        envelope = answer.get("envelope") or await self._world.envelope(answer["invocation_id"])

        def read() -> tuple[Ending, str, str | None]:
            asked = journal.digest({"schema_class": answer["schema_class"], **sent})
            said = journal.digest(envelope["payload"]) if "payload" in envelope else None
            return _ending(chosen.name, envelope), asked, said

        ending, input_hash, output_hash = await aside(weigh(sent, envelope), read)
        receipt |= {
            "agent": chosen.agent,
            "invocation_id": answer.get("invocation_id"),
            "model": answer.get("model"),
            "tokens": answer["tokens"],
            "input_hash": input_hash,
            "output_hash": output_hash,
            "cost": answer["cost"],
            "charged": answer["paid"],
            "latency_ms": answer["latency_ms"],
        }
        if unknown := answer.get("unmetered"):
            receipt |= dict.fromkeys(unknown) | {"unmetered": unknown}
        untried = "standings" in seen and chosen.name not in seen["standings"]
        member = Callee(chosen.name, seen["members"][chosen.name], untried)
        return Called(ending, receipt, member, envelope.get("problem", {}))

    async def _look(self, step: Step, members: Sequence[Member], sent: Json) -> Seen:
        """Nothing is awaited between reading the budgets here and taking from them."""
        await self._world.read_cards(step, members)
        standings = await self._world.standings(step) if len(members) > 1 else None
        seen: Seen = {
            "members": {member.name: self._world.survey(step, member, sent) for member in members},
            "committed": money(self._journal.committed),
            "retries": self._journal.retries,
            "halted": HALT in self._journal,
        }
        return seen if standings is None else {"standings": standings, **seen}

    def _choose(
        self, step: Step, members: Sequence[Member], seen: Seen, tried: Set[str]
    ) -> tuple[Member | None, list[Json], Ending]:
        if seen["halted"]:
            return None, [], Ending("blocked", "a required step had ended without an answer")
        if tried and seen["retries"] >= self._definition.retries:
            return None, [], Ending("blocked", "the workflow's retries are spent")
        committed, passed = Decimal(seen["committed"]), {}
        for member in members:
            about = seen["members"][member.name]
            if about["ready"] or len(members) == 1:  # alone, its own run says what is wrong
                most = None if about["most"] is None else Decimal(about["most"])
                limits = step.gates, self._definition.gates
                passed[member.name] = list(before(*limits, about["risk"], most, committed))
        if fit := [name for name, each in passed.items() if not first_closed(each)]:
            weights = step.pool.weights if step.pool else pools.Weights()
            fresh = [name for name in fit if name not in tried] or fit
            name = pools.choose(fresh, seen.get("standings", {}), weights)
            return next(m for m in members if m.name == name), passed[name], Ending("succeeded")
        shut = [gate | {"member": name} for name, each in passed.items() for gate in each]
        if gate := first_closed(shut):
            return None, shut, closed(gate)
        return (
            None,
            [],
            Ending("failed", "no member of the pool can be called", "agent-unavailable"),
        )

    async def _ask(
        self, key: str, step: Step, member: Member, sent: Json, most: str | None
    ) -> PaidReply:
        """Where the cost is unknown, the reservation is what is paid."""
        answer = await self._world.ask(key, step, member, sent)
        return {**answer, "paid": answer["cost"] or most or "0"}


def _ending(name: str, envelope: Json) -> Ending:
    status = envelope["outcome"]["status"]
    if problem := envelope.get("problem"):
        slug = problem["type"].rpartition("/")[2]
        refusal = problem["detail"] if PROBLEMS[slug].state == "rejected" else None
        why = f"{name!r} gave no answer ({slug})"
        return Ending("failed", why, slug, agent=name, refusal=refusal)
    if status == "suspended":
        return Ending("abstained", f"{name!r} asked for more input", agent=name)
    if status != "succeeded":
        return Ending(status, f"{name!r} {status}", agent=name)
    payload, cited = envelope["payload"], []
    if child := envelope.get("invocation_id"):
        cited = [{"source_id": f"invocation:{child}", "content_hash": content_hash(envelope)}]
        payload = _repointed(payload, cited[0])
    if payload.get("schema_class") == "Message":
        payload = payload | _data_in(payload)
    evidence = [item for item in envelope.get("evidence", ()) if not is_own(item["source_id"])]
    degraded = envelope["outcome"].get("degraded", False)
    return Ending(status, None, None, payload, evidence, cited, name, degraded=degraded)


def _repointed(value: Any, child: Json) -> Any:
    """What a child cites of its own input and children, its parent cites as that child."""
    if isinstance(value, list):
        return [_repointed(inner, child) for inner in value]
    if not isinstance(value, dict):
        return value
    result = {key: _repointed(inner, child) for key, inner in value.items()}
    if isinstance(references := value.get("grounded_on"), list):
        pinned = [r for r in references if not (isinstance(r, dict) and _is_own(r))]
        result["grounded_on"] = pinned + [child] * (len(pinned) < len(references))
    return result


def _is_own(reference: Json) -> bool:
    return is_own(str(reference.get("source_id")))


def _data_in(message: Json) -> Json:
    """A plain agent's or a model's JSON: its one data part, or all of its text."""
    parts = [part["data"] for part in message.get("parts", ()) if "data" in part]
    text = str(message.get("message_text", "")).strip().strip("`").removeprefix("json")
    with suppress(DocumentError):
        data = parts[0] if len(parts) == 1 else parse(text)
        check_contract(data)
        return {"data": data}
    return {}
