"""Exceptions to rules: one steward proposes, another approves, and each use is counted."""

from dataclasses import dataclass
from datetime import timedelta

from pydantic import BaseModel, ConfigDict, Field

from dd_harness.clock import now, stamp, uuid7
from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.policy.options import Ceiling, Name, Rule, Sentence
from dd_harness.policy.profile import Profile
from dd_harness.review.second_person import second_person
from dd_harness.runs.view import tenant_of
from dd_harness.store.entries import Draft, Entry
from dd_harness.store.protocol import Conflict, Store
from dd_sdk.documents import Json


class Proposal(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    rule: Name
    principal: Name = Field(description="The id of the one principal whom it is for.")
    agent: Name | None = Field(None, description="Unset: any agent that the rule covers.")
    days: float = Field(gt=0, le=366, description="Counted from the proposal.")
    uses: int = Field(ge=1, le=1_000_000)
    reason: Sentence
    evidence: list[Sentence] = Field(min_length=1, max_length=20)


@dataclass(frozen=True)
class _Excepted:
    facts: Json
    proposal: Proposal


class Exceptions:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cursor = 0
        self._unexpired: dict[str, _Excepted] = {}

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
        name = uuid7()
        facts = {"id": name, "tenant": tenant_of(self._store.keys, steward), "keys": [_key(name)]}
        facts |= {"rule_digest": rule.digest, "until": stamp(now() + timedelta(days=proposal.days))}
        body = {"proposal": proposal.model_dump(), "by": steward.stored()}
        return await self._described(
            await self._store.append(Draft("exception", None, facts, body))
        )

    async def decide(self, steward: Principal, name: str, decision: str, reason: str) -> Json:
        """`approve` or `reject` a proposal, or `revoke` it at any time, which needs no second."""
        entry = await self._find(steward, name)
        said = entry.body or {}
        served = Principal(said["proposal"]["principal"], "", assurance="authenticated")
        authors = () if decision == "revoke" else (Principal.restored(said["by"]), served)
        assurance = second_person(steward, "steward", *authors)
        key = _key(name, "revoked" if decision == "revoke" else "decided")
        body = {"decision": decision, "reason": reason, "by": steward.acting_for()}
        facts = {"id": name, "decision": decision, "keys": [key]}
        try:
            if entry.facts["until"] <= stamp():
                raise Refused("review-closed", "the exception has expired")
            body |= {"second_person": assurance} if authors else {}
            await self._store.append(Draft("exception-decision", None, facts, body))
        except Conflict:
            raise Refused("review-closed", "the exception has been decided already") from None
        return await self._described(entry)

    async def describe(self, viewer: Principal, name: str) -> Json:
        return await self._described(await self._find(viewer, name))

    async def page(self, viewer: Principal, after: str | None, limit: int) -> Json:
        """The tenant's exceptions, oldest first. `after` is the id of the last one seen."""
        tenant, items, cursor, reached = (
            tenant_of(self._store.keys, viewer),
            list[Json](),
            0,
            not after,
        )
        while batch := await self._store.scan("exception", after=cursor):
            for cursor, entry in batch:  # noqa: B007  # it is the next scan's `after`
                if reached and entry.facts["tenant"] == tenant and entry.body:
                    if len(items) == limit:
                        return {"items": items, "next": items[-1]["id"]}
                    items.append(await self._described(entry))
                reached = reached or entry.facts["id"] == after
        return {"items": items, "next": None}

    async def standing(self, profile: Profile, principal: Principal, agent: str) -> dict[str, str]:
        """By rule id, an approved exception with uses left that covers this call."""
        if not any(rule.exceptions for rule in profile.rules):
            return {}
        await self._catch_up()
        tenant, found = tenant_of(self._store.keys, principal), dict[str, str]()
        for name, one in list(self._unexpired.items()):
            asked, rule = one.proposal, _rule(profile, one.proposal.rule)
            # An app could name anyone, so an exception never covers a user whom an app names.
            covers = (one.facts["tenant"], asked.principal, None) == (
                tenant,
                principal.id,
                principal.via,
            )
            fits = (
                rule and rule.digest == one.facts["rule_digest"] and _within(rule.exceptions, asked)
            )
            if covers and fits and asked.agent in (None, agent):
                state, _ = await self._state(one.facts, asked.uses)
                if state == "approved":
                    found.setdefault(asked.rule, name)
        return found

    async def spend(self, name: str, invocation_id: str) -> bool:
        """Whether the run has one of the exception's uses. A run never takes two."""
        one = self._unexpired.get(name)
        if one is None:
            return False
        facts = {"id": name, "keys": [_key(name, invocation_id)], "counts": {_key(name): 1}}
        try:
            draft = Draft("exception-use", None, facts, {})
            await self._store.append(draft, reserve={_key(name): one.proposal.uses})
        except Conflict as conflict:
            return conflict.what == "key"
        return True

    async def spent_by(self, name: str, invocation_id: str) -> bool:
        """Whether a run that waited took a use before, of an exception that still stands."""
        entry = await self._store.holder(_key(name))
        if entry is None or not await self._store.holder(_key(name, invocation_id)):
            return False
        return (await self._state(entry.facts, None))[0] == "approved"

    async def _catch_up(self) -> None:
        while batch := await self._store.scan("exception", after=self._cursor):
            for self._cursor, entry in batch:
                if entry.body:
                    proposal = Proposal(**entry.body["proposal"])
                    self._unexpired[entry.facts["id"]] = _Excepted(entry.facts, proposal)
        moment = stamp()
        self._unexpired = {n: e for n, e in self._unexpired.items() if e.facts["until"] > moment}

    async def _find(self, viewer: Principal, name: str) -> Entry:
        entry = await self._store.holder(_key(name)) if name.isascii() and ":" not in name else None
        if (
            not entry
            or not entry.body
            or entry.facts["tenant"] != tenant_of(self._store.keys, viewer)
        ):
            raise Refused("not-found", "there is no exception with this id")
        return entry

    async def _state(self, facts: Json, uses: int | None) -> tuple[str, list[Json]]:
        decided = await self._store.holder(_key(facts["id"], "decided"))
        revoked = await self._store.holder(_key(facts["id"], "revoked"))
        if revoked or (decided and decided.facts["decision"] == "reject"):
            state = "revoked" if revoked else "rejected"
        elif facts["until"] <= stamp():
            state = "expired"
        elif uses is not None and await self._store.counter(_key(facts["id"])) >= uses:
            state = "spent"
        else:
            state = "approved" if decided else "proposed"
        return state, [entry.body for entry in (decided, revoked) if entry and entry.body]

    async def _described(self, entry: Entry) -> Json:
        said, name = entry.body or {}, entry.facts["id"]
        state, decisions = await self._state(entry.facts, said["proposal"]["uses"])
        return {
            "id": name,
            "state": state,
            **said["proposal"],
            "used": await self._store.counter(_key(name)),
            "expires_at": entry.facts["until"],
            "proposed_by": Principal.restored(said["by"]).acting_for(),
            "decisions": decisions,
        }


def _rule(profile: Profile, name: str) -> Rule | None:
    return next((rule for rule in profile.rules if rule.id == name), None)


def _within(ceiling: Ceiling | None, asked: Proposal) -> bool:
    return ceiling is not None and asked.days <= ceiling.max_days and asked.uses <= ceiling.max_uses


def _key(name: str, *more: str) -> str:
    return ":".join(("exception", name, *more))
