"""Takes a workflow through its graph. All that comes from outside comes through the journal."""

import asyncio
import re
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from dd_harness.domain.expressions import Unevaluable
from dd_harness.ledger.feature_kinds import HALT, Halt, route_key
from dd_harness.workflows import routing
from dd_harness.workflows.calls import Ending, money
from dd_harness.workflows.critique import Tries
from dd_harness.workflows.definition import Consensus, Member, Route, Step
from dd_harness.workflows.graph import Graph, fill, fill_object, is_true
from dd_harness.workflows.journal import Journal, Waiting
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical, content_hash

MAX_ITEMS = 500
"""Of one step's `each`."""
MAX_CITED = 400
"""Child runs that the payload cites. The envelope's `children` has them all."""

_NO_ANSWER = ("failed", "referred", "abstained")
_BY_SEVERITY = (*_NO_ANSWER, "blocked", "waiting")
_UNDECIDED = {
    "quorum": "too few members voted",
    "tie": "the vote was a tie",
    "majority": "no choice had a majority",
}

Method = Literal["majority", "borda"]


@dataclass(frozen=True)
class Ballot:
    voter: str
    weight: Decimal
    ranking: Sequence[Any]
    """The best first. For a majority, the one choice."""


@dataclass(frozen=True)
class Count:
    undecided: Literal["quorum", "tie", "majority"] | None
    choice: Any = None
    tally: list[tuple[Any, Decimal]] = field(default_factory=list)
    dissent: list[Ballot] = field(default_factory=list)
    """Those whose first choice lost. Where nothing is decided, everyone."""


def ranking_of(said: Any, method: Method) -> list[Any] | None:
    """`None` for a spoilt ballot."""
    if method == "majority":
        return None if said is None else [said]
    is_ranking = isinstance(said, list) and len({canonical(c) for c in said}) == len(said) > 0
    return list(said) if is_ranking else None


def count_ballots(ballots: Sequence[Ballot], method: Method, quorum: int) -> Count:
    """A majority is over half of the weight cast.

    Of n options a Borda count gives the first n - 1 points, and one that a voter left out none.
    """
    options = {canonical(choice): choice for ballot in ballots for choice in ballot.ranking}
    scores = dict.fromkeys(options, Decimal(0))
    for ballot in ballots:
        for place, choice in enumerate(ballot.ranking):
            points = len(options) - 1 - place if method == "borda" else 1
            scores[canonical(choice)] += ballot.weight * points
    order = sorted(scores, key=lambda key: (-scores[key], key))
    tally = [(options[key], scores[key]) for key in order]
    if len(ballots) < quorum:
        return Count("quorum", None, tally, list(ballots))
    if len(order) > 1 and scores[order[0]] == scores[order[1]]:
        return Count("tie", None, tally, list(ballots))
    if method == "majority" and 2 * scores[order[0]] <= sum(scores.values()):
        return Count("majority", None, tally, list(ballots))
    dissent = [ballot for ballot in ballots if canonical(ballot.ranking[0]) != order[0]]
    return Count(None, options[order[0]], tally, dissent)


class Engine:
    def __init__(self, graph: Graph, journal: Journal, given: Json, input_reference: Json) -> None:
        self._graph = graph
        self._definition = graph.definition
        self._journal = journal
        self._input = given
        self._input_reference = input_reference
        self._tries = Tries(graph.definition, journal)
        self._endings: dict[str, Ending] = {}
        self._ended = {name: asyncio.Event() for name in graph.steps}
        self._decisions: dict[str, list[Json]] = {}
        self._result: Ending | None = None

    async def run(self) -> Ending:
        await _together(self._in_turn(step) for step in self._graph.steps.values())
        self._result = self._conclusion()
        return self._result

    def report(self) -> Json:
        """The envelope's `workflow`. It holds no agent's text, so a failure may show it too."""
        definition, result, steps = self._definition, self._result, []
        for name in self._graph.steps:
            ending = self._endings.get(name, Ending("unfinished"))
            receipts = sorted(self._tries.receipts.get(name, ()), key=lambda r: _natural(r["call"]))
            decisions = sorted(self._decisions.get(name, ()), key=lambda d: _natural(d["of"]))
            more = {"why": ending.why, "receipts": receipts, "decisions": decisions}
            steps.append(
                {"id": name, "status": ending.status} | {k: v for k, v in more.items() if v}
            )
        answered = result is not None and result.succeeded
        return {
            "digest": definition.digest,
            "finished": result is not None and result.status != "waiting",
            "steps": steps,
            "charged": {"amount": money(self._journal.committed), "currency": definition.currency},
            "retries": self._journal.retries,
            "result_hash": self._journal.digest(result.payload) if result and answered else None,
        }

    async def _in_turn(self, step: Step) -> None:
        for name in step.waits_for:
            await self._ended[name].wait()
        ending = self._held_back(step) or await self._halting(step, self._step(step))
        self._endings[step.id] = ending
        self._journal.world.tell(step.id, ending.status)
        self._ended[step.id].set()

    async def _halting(self, step: Step, work: Coroutine[Any, Any, Ending]) -> Ending:
        """One item without an answer is enough, since its step needs them all."""
        ending = await _caught(work)
        if ending.status in _NO_ANSWER and not step.optional and HALT not in self._journal:
            await self._journal.decide(HALT, Halt(step=step.id))
        return ending

    def _held_back(self, step: Step) -> Ending | None:
        before = {name: self._endings[name].status for name in step.waits_for}
        for name, status in before.items():
            if status not in ("succeeded", "skipped", "waiting", "pending"):
                return Ending("blocked", f"{name!r} gave no answer")
        if {"waiting", "pending"} & set(before.values()):
            return Ending("pending")
        skipped = [name for name in step.needs if before[name] == "skipped"]
        return Ending("skipped", f"{skipped[0]!r} was skipped") if skipped else None

    def _facts(self, visible: Iterable[str]) -> Json:
        return {"input": self._input, "steps": {n: self._endings[n].facts for n in visible}}

    async def _step(self, step: Step) -> Ending:
        facts = self._facts(self._graph.ancestors[step.id])
        if step.when and not is_true(step.when, facts):
            return Ending("skipped", "its condition is false")
        self._journal.world.tell(step.id, "started")
        if step.each is None:
            return await self._one(step.id, step, facts)
        items = fill(step.each, facts)
        if not isinstance(items, list) or len(items) > MAX_ITEMS:
            raise Unevaluable(f"`each` gave no list of up to {MAX_ITEMS} items")
        endings = await _together(
            self._halting(step, self._one(f"{step.id}[{position}]", step, {**facts, "item": item}))
            for position, item in enumerate(items)
        )
        return _worst(endings) or replace(_joined(endings), items=[e.payload for e in endings])

    async def _one(self, key: str, step: Step, facts: Json) -> Ending:
        if step.consensus:
            return await self._vote(key, step, step.consensus, facts)
        if step.route:
            return await self._route(key, step, step.route, facts)
        return await self._tries.answer(key, step, step.members, facts)

    async def _route(self, key: str, step: Step, route: Route, facts: Json) -> Ending:
        goal = fill(route.goal, facts)
        if not isinstance(goal, str):
            raise Unevaluable("the goal is not text")
        world = self._journal.world
        routed = await self._journal.once(route_key(key), lambda: world.route(step, goal))
        shares = routed["shares"]
        name = routing.chosen(shares, route.threshold)
        self._note(
            step, {"of": key, "shares": shares, "threshold": route.threshold, "chosen": name}
        )
        if name is None:
            nearest = routing.candidates(shares)
            return Ending("abstained", f"no workflow fits the goal; the nearest are {nearest}")
        return await self._tries.answer(key, step, [Member(agent=name)], facts)

    async def _vote(self, key: str, step: Step, rules: Consensus, facts: Json) -> Ending:
        endings = await _together(
            _caught(self._tries.answer(f"{key}@{member.name}", step, [member], facts))
            for member in rules.members
        )
        if any(ending.status == "waiting" for ending in endings):
            raise Waiting
        ballots, voted = [], []
        for member, ending in zip(rules.members, endings, strict=True):
            if ranking := _ranking(rules, ending, facts):
                ballots.append(Ballot(member.name, member.weight, ranking))
                voted.append(ending)
        quorum = rules.quorum or len(rules.members) // 2 + 1
        count = count_ballots(ballots, rules.method, quorum)
        dissent = [{"agent": ballot.voter, "choice": ballot.ranking[0]} for ballot in count.dissent]
        tally = [{"choice": choice, "score": float(score)} for choice, score in count.tally]
        numbers = {"ballots": len(ballots), "quorum": quorum, "undecided": count.undecided}
        self._note(
            step, {"of": key, **numbers, "tally": _hashed(tally), "dissent": _hashed(dissent)}
        )
        if count.undecided:
            status = "referred" if rules.undecided == "refer" else "abstained"
            return Ending(status, _UNDECIDED[count.undecided])
        payload = {"choice": count.choice, "tally": tally, "dissent": dissent}
        return replace(_joined(voted), payload=payload)

    def _note(self, step: Step, decision: Json) -> None:
        self._decisions.setdefault(step.id, []).append(decision)

    def _conclusion(self) -> Ending:
        steps = self._graph.steps
        endings = {name: self._endings[name] for name in steps}
        if halt := self._journal.get(HALT):
            ending = endings[halt["step"]]
            status = ending.status if ending.status in _NO_ANSWER else "failed"
            return Ending(status, f"at the step {halt['step']!r}, {ending.whole_why}", ending.slug)
        if waiting := [repr(name) for name, e in endings.items() if e.status == "waiting"]:
            return Ending("waiting", f"A steward must decide on the step {', '.join(waiting)}.")
        try:
            output = fill_object(self._definition.output, self._facts(steps))
        except Unevaluable as error:
            return Ending("failed", f"the output could not be made: {error}", "agent-error")
        whole = _joined([ending for ending in endings.values() if ending.succeeded])
        own = output.get("grounded_on")
        cited = [self._input_reference, *whole.cited[:MAX_CITED]]
        cited += (ref for ref in (own if isinstance(own, list) else ()) if ref not in cited)
        payload = {
            **output,
            "schema_class": next(iter(self._definition.emits)),
            "grounded_on": cited,
        }
        lost = [repr(n) for n, e in endings.items() if e.status not in ("succeeded", "skipped")]
        why = f"{sum(e.succeeded for e in endings.values())} of {len(steps)} steps gave an answer."
        why += f" The result lacks the optional {', '.join(lost)}." if lost else ""
        if refused := next((name for name, e in endings.items() if e.refusal), None):
            why += f" At the step {refused!r}, {endings[refused].whole_why.rstrip('.')}."
        return replace(whole, payload=payload, why=why, degraded=whole.degraded or bool(lost))


async def _together(works: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """If one raises, the others are interrupted, and its error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _caught(work: Coroutine[Any, Any, Ending]) -> Ending:
    try:
        return await work
    except Waiting:
        return Ending("waiting")
    except Unevaluable as error:
        return Ending("failed", f"an expression could not be evaluated: {error}", "agent-error")


def _worst(endings: Sequence[Ending]) -> Ending | None:
    lost = [ending for ending in endings if not ending.succeeded]
    return min(lost, key=lambda ending: _BY_SEVERITY.index(ending.status), default=None)


def _joined(endings: Sequence[Ending]) -> Ending:
    evidence = {
        (item.get("snapshot_ref"), item["source_id"], item["content_hash"]): item
        for ending in endings
        for item in ending.evidence
    }
    cited = [reference for ending in endings for reference in ending.cited]
    degraded = any(ending.degraded for ending in endings)
    return Ending("succeeded", evidence=list(evidence.values()), cited=cited, degraded=degraded)


def _ranking(rules: Consensus, ending: Ending, facts: Json) -> list[Any] | None:
    if not ending.succeeded:
        return None
    try:
        said = fill(rules.choice, {**facts, "payload": ending.payload, "evidence": ending.evidence})
    except Unevaluable:
        return None
    return ranking_of(said, rules.method)


def _hashed(votes: list[Json]) -> list[Json]:
    return [
        {k: v for k, v in vote.items() if k != "choice"}
        | {"choice_hash": content_hash(vote["choice"])}
        for vote in votes
    ]


def _natural(key: str) -> list[str]:
    """Orders item 2 before item 10."""
    return [part.zfill(4) for part in re.split(r"(\d+)", key)]
