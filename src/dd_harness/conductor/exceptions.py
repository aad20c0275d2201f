"""Exceptions to rules: one steward proposes, another approves, and each use is counted."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dd_harness.base.clock import now, stamp, uuid7
from dd_harness.base.errors import Refused
from dd_harness.base.room import Page
from dd_harness.checks.second_person import second_person
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Ceiling, Name, Profile, Rule, Sentence
from dd_harness.ledger.erasure import namesakes
from dd_harness.ledger.feature_kinds import (
    EXCEPTION,
    EXCEPTION_DECISION,
    EXCEPTION_USE,
    ExceptionBody,
    ExceptionDecisionBody,
    ExceptionFacts,
    body_of,
    exception_key,
)
from dd_harness.ledger.listing import Paging
from dd_harness.ledger.lookup import described
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Query, Store
from dd_harness.ledger.view import owner_of, tenant_of
from dd_sdk.contract import ActingFor
from dd_sdk.documents import Json

State = Literal["proposed", "approved", "rejected", "revoked", "expired", "spent", "lapsed"]

MAX_PEOPLE = 200
_RECENT_RUNS = 2000
_HARNESS = Principal("urn:dd-harness:harness", "The harness", "service")


class Proposal(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    rule: Name
    principal: Name = Field(description="The id of the one principal whom it is for.")
    agent: Name | None = Field(None, description="Unset: any agent that the rule covers.")
    days: float = Field(strict=True, gt=0, le=366, description="Counted from the proposal.")
    uses: int = Field(strict=True, ge=1, le=1_000_000)
    reason: Sentence
    evidence: list[Sentence] = Field(min_length=1, max_length=20)


class RuleException(Proposal):
    id: str
    state: State = Field(description="`lapsed`, for good: the rule or its ceiling has changed.")
    principal_name: str | None = Field(description="Null until somebody has called with that id.")
    used: int
    expires_at: str
    proposed_by: ActingFor
    decisions: list[dict[str, Any]]


class ExceptionPage(BaseModel):
    items: list[RuleException]
    next: str | None = Field(description="The `cursor` of the next page; null on the last.")


class ExceptionSearch(Paging):
    state: State | None = None


class Choices(BaseModel):
    rules: list[dict[str, Any]] = Field(description="Those that admit exceptions, with ceilings.")
    people: list[ActingFor] = Field(description="Recent callers. Those who were denied come first.")


@dataclass(frozen=True)
class _Stored:
    facts: ExceptionFacts
    proposal: Proposal
    author: Principal

    @classmethod
    def of(cls, facts: ExceptionFacts, body: ExceptionBody) -> "_Stored":
        return cls(facts, Proposal(**body["proposal"]), Principal.restored(body["by"]))

    def fits(self, profile: Profile) -> bool:
        """Whether the rule is as it was, and its ceiling still as high."""
        rule = _rule(profile, self.proposal.rule)
        if rule is None or rule.digest != self.facts["rule_digest"]:
            return False
        covered = not (rule.agents and self.proposal.agent) or self.proposal.agent in rule.agents
        return covered and _within(rule.exceptions, self.proposal)


async def record_lapses(store: Store, profile: Profile) -> None:
    """Ends the exceptions that the profile in force does not fit, so that none comes back."""
    async for _, entry in EXCEPTION.scan(store):
        if entry.body:
            await _record_lapse(store, profile, _Stored.of(entry.facts, entry.body))


async def _record_lapse(store: Store, profile: Profile, one: _Stored) -> None:
    name = one.facts["id"]
    key = exception_key(name, "lapsed")
    if one.facts["until"] <= stamp() or one.fits(profile) or await store.holder(key):
        return
    reason = f"the rule is not the same in {profile.ref}"
    body = ExceptionDecisionBody(
        decision="lapse", reason=reason, by=_HARNESS.acting_for(), at=stamp()
    )
    with suppress(Conflict):
        await store.append(
            EXCEPTION_DECISION.draft({"id": name, "decision": "lapse", "keys": [key]}, body)
        )


class Exceptions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cursor = 0
        self._unexpired: dict[str, _Stored] = {}
        self._begun = False

    async def choices(self, profile: Profile, viewer: Principal) -> Choices:
        """The rules and the people that a proposal can name."""
        every = [*profile.agents, *sorted(profile.tools)]
        rules = [
            {"id": rule.id, "reason": rule.reason, **rule.exceptions.model_dump()}
            | {"agents": [name for name in every if rule.covers(rule.on, name)]}
            for rule in profile.rules
            if rule.exceptions and rule.mode == "enforce"
        ]
        query = Query(tenant=tenant_of(self._store.keys, viewer), erased=False)
        rows = await self._store.runs(query, limit=_RECENT_RUNS)
        rows.sort(key=lambda row: row.problem != "policy-denied")
        people = []
        for run in list({row.owner: row.id for row in rows if not row.parent}.values())[
            :MAX_PEOPLE
        ]:
            record = await Record.load(self._store, run)
            if record and not record.erased and not record.principal.via:
                people.append(ActingFor(**record.principal.acting_for()))
        return Choices(rules=rules, people=people)

    async def propose(self, profile: Profile, steward: Principal, proposal: Proposal) -> Json:
        second_person(steward, "steward")
        rule = _rule(profile, proposal.rule)
        if rule is None or rule.exceptions is None:
            raise Refused(
                "invalid-params", f"{profile.ref} has no such rule that admits exceptions"
            )
        if not _within(rule.exceptions, proposal):
            ceiling = f"{rule.exceptions.max_days} days and {rule.exceptions.max_uses} uses"
            raise Refused("invalid-params", f"the profile's ceiling for this rule is {ceiling}")
        if rule.mode == "observe":
            raise Refused("invalid-params", "the rule is only observed, so it stops nobody")
        agent = proposal.agent
        if agent and not (
            rule.covers(rule.on, agent) and agent in {*profile.agents, *profile.tools}
        ):
            raise Refused("invalid-params", f"the rule does not cover the agent {agent!r}")
        await self._check_is_an_id(steward, proposal.principal)
        name = uuid7()
        facts: ExceptionFacts = {
            "id": name,
            "tenant": tenant_of(self._store.keys, steward),
            "rule_digest": rule.digest,
            "until": stamp(now() + timedelta(days=proposal.days)),
            "keys": [exception_key(name)],
        }
        draft = EXCEPTION.draft(facts, {"proposal": proposal.model_dump(), "by": steward.stored()})
        await self._store.append(draft)
        return await self._described(profile, _Stored(facts, proposal, steward))

    async def _check_is_an_id(self, steward: Principal, given: str) -> None:
        """Someone who has yet to call is unknown here, so their id is judged by its form."""
        if await self._name_of(steward.tenant, given):
            return
        near = await namesakes(self._store, given, tenant_of(self._store.keys, steward))
        if any(one.via and one.id == given for one in near):
            raise Refused("invalid-params", "an exception never covers a user whom an app names")
        mistaken = any(given.casefold() in (one.id.casefold(), one.name.casefold()) for one in near)
        if mistaken or (":" in steward.id and (":" not in given or " " in given)):
            offered = "; ".join(described(one, steward.tenant) for one in near if not one.via)
            remedy = f"did you mean {offered}?" if offered else f"yours, for one, is {steward.id!r}"
            raise Refused("invalid-params", f"{given!r} is not the id of a principal; {remedy}")

    async def _name_of(self, tenant: str, principal: str) -> str | None:
        owner = owner_of(self._store.keys, Principal(principal, "", tenant=tenant))
        record = await Record.newest(self._store, Query(owner=owner, erased=False))
        return record.principal.name if record and not record.erased else None

    async def decide(
        self, profile: Profile, steward: Principal, name: str, decision: str, reason: str
    ) -> Json:
        """`approve` or `reject` a proposal, or `revoke` it at any time, which needs no second."""
        one, revoking = await self._find(steward, name), decision == "revoke"
        served = Principal(one.proposal.principal, "", assurance="authenticated")
        authors = () if revoking else (one.author, served)
        assurance = second_person(steward, "steward", *authors)
        state = (await self._described(profile, one))["state"]
        # A spent one may yet serve a run that waits.
        if state != "proposed" and not (revoking and state in ("approved", "spent", "lapsed")):
            raise Refused("review-closed", f"the exception is already {state}")
        body = ExceptionDecisionBody(
            decision=decision, reason=reason, by=steward.acting_for(), at=stamp()
        )
        if not revoking:
            body["second_person"] = assurance
        key = exception_key(name, "revoked" if revoking else "decided")
        draft = EXCEPTION_DECISION.draft({"id": name, "decision": decision, "keys": [key]}, body)
        try:
            await self._store.append(draft)
        except Conflict:
            raise Refused("review-closed", "the exception has just been decided") from None
        return await self._described(profile, one)

    async def describe(self, profile: Profile, viewer: Principal, name: str) -> Json:
        return await self._described(profile, await self._find(viewer, name))

    async def page(self, profile: Profile, viewer: Principal, search: ExceptionSearch) -> Json:
        """The tenant's exceptions, oldest first. A cursor is the id of the last one seen."""
        tenant, reached = tenant_of(self._store.keys, viewer), not search.cursor
        items, filling = list[Json](), Page(search.limit)
        async for _, entry in EXCEPTION.scan(self._store):
            if entry.facts["tenant"] != tenant:
                continue
            if reached:
                item = await self._described(profile, _Stored.of(entry.facts, body_of(entry)))
                if search.state in (None, item["state"]):
                    if not filling.has_room_for(item):
                        return {"items": items, "next": items[-1]["id"]}
                    items.append(item)
            reached = reached or entry.facts["id"] == search.cursor
        if not reached:
            raise Refused("invalid-params", "cursor is not the `next` of a page")
        return {"items": items, "next": None}

    async def standing(self, profile: Profile, principal: Principal, agent: str) -> dict[str, str]:
        """By rule id, an approved exception with uses left that covers this call."""
        if not (self._begun or principal.evaluation):  # the files may have changed before the start
            await record_lapses(self._store, profile)
            self._begun = True
        # An app could name anyone, so an exception never covers a user whom an app names.
        if principal.via or not profile.has_exceptions:
            return {}
        await self._catch_up()
        whom, found = (tenant_of(self._store.keys, principal), principal.id), dict[str, str]()
        for name, one in list(self._unexpired.items()):
            asked = one.proposal
            covers = (one.facts["tenant"], asked.principal) == whom and asked.agent in (None, agent)
            if covers and one.fits(profile) and await self._stands(one.facts, asked.uses):
                found.setdefault(asked.rule, name)
        return found

    async def spend(self, name: str, invocation_id: str) -> bool:
        """Whether the run has one of the exception's uses. A run never takes two."""
        one = self._unexpired.get(name)
        if one is None or not await self._stands(one.facts):  # it ended while the run went on
            return False
        if await self._store.holder(key := exception_key(name, invocation_id)):
            return True
        uses = exception_key(name)
        draft = EXCEPTION_USE.draft({"id": name, "keys": [key], "counts": {uses: 1}}, {})
        try:
            await self._store.append(draft, reserve={uses: one.proposal.uses})
        except Conflict as conflict:
            return conflict.what == "key"
        return True

    async def spent_by(self, name: str, invocation_id: str, profile: Profile | None = None) -> bool:
        """Whether a run that waited took a use before, of an exception that still stands."""
        one = self._unexpired.get(name)
        if not one or (profile and not one.fits(profile)):
            return False
        if not await self._store.holder(exception_key(name, invocation_id)):
            return False
        return await self._stands(one.facts)

    async def _stands(self, facts: ExceptionFacts, uses: int | None = None) -> bool:
        return (await self._state(facts, uses))[0] == "approved"

    async def _catch_up(self) -> None:
        async for cursor, entry in EXCEPTION.scan(self._store, self._cursor):
            self._cursor = cursor
            if entry.body:
                self._unexpired[entry.facts["id"]] = _Stored.of(entry.facts, entry.body)
        moment = stamp()
        self._unexpired = {n: e for n, e in self._unexpired.items() if e.facts["until"] > moment}

    async def _find(self, viewer: Principal, name: str) -> _Stored:
        is_id = name.isascii() and ":" not in name
        entry = await EXCEPTION.holder(self._store, exception_key(name)) if is_id else None
        if entry and entry.body and entry.facts["tenant"] == tenant_of(self._store.keys, viewer):
            return _Stored.of(entry.facts, entry.body)
        raise Refused("not-found", "there is no exception with this id")

    async def _state(
        self, facts: ExceptionFacts, uses: int | None
    ) -> tuple[str, list[ExceptionDecisionBody]]:
        decided = await EXCEPTION_DECISION.holder(
            self._store, exception_key(facts["id"], "decided")
        )
        revoked = await EXCEPTION_DECISION.holder(
            self._store, exception_key(facts["id"], "revoked")
        )
        if revoked or (decided and decided.facts["decision"] == "reject"):
            state = "revoked" if revoked else "rejected"
        elif await self._store.holder(exception_key(facts["id"], "lapsed")):
            state = "lapsed"
        elif facts["until"] <= stamp():
            state = "expired"
        elif uses is not None and await self._store.counter(exception_key(facts["id"])) >= uses:
            state = "spent"
        else:
            state = "approved" if decided else "proposed"
        return state, [entry.body for entry in (decided, revoked) if entry and entry.body]

    async def _described(self, profile: Profile, one: _Stored) -> Json:
        name = one.facts["id"]
        await _record_lapse(self._store, profile, one)
        state, decisions = await self._state(one.facts, one.proposal.uses)
        return {
            "id": name,
            "state": state,
            **one.proposal.model_dump(),
            "principal_name": await self._name_of(one.author.tenant, one.proposal.principal),
            "used": await self._store.counter(exception_key(name)),
            "expires_at": one.facts["until"],
            "proposed_by": one.author.acting_for(),
            "decisions": decisions,
        }


def _rule(profile: Profile, name: str) -> Rule | None:
    return next((rule for rule in profile.rules if rule.id == name), None)


def _within(ceiling: Ceiling | None, asked: Proposal) -> bool:
    return ceiling is not None and asked.days <= ceiling.max_days and asked.uses <= ceiling.max_uses
