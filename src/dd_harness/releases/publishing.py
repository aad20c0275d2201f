"""Proposes, measures, publishes and rolls back releases for a running conductor."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pydantic import Field

from dd_harness.base.errors import HarnessError, Refused
from dd_harness.build import load_snapshot, release_snapshot
from dd_harness.checks.second_person import second_person
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.reload import Behind
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.card import Card
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger import manifests
from dd_harness.ledger.feature_kinds import (
    PUBLICATION,
    RELEASE_PROPOSAL,
    RELEASE_TRIAL,
    RELEASE_VERDICT,
    Publication,
    PublicationBody,
    PublicationFacts,
    Switch,
    TrialFacts,
    body_of,
    publication_key,
    trial_key,
    trials_counter,
    verdict_key,
)
from dd_harness.ledger.manifests import FrozenCard, Manifest
from dd_harness.ledger.store import Conflict
from dd_harness.releases import evaluations, gate, history
from dd_harness.releases.differences import Account, account
from dd_harness.releases.feedback import SCENARIO
from dd_harness.releases.history import Change, Measured, Release
from dd_harness.releases.proposals import Freezer, Proposal, check_size, manifest_of_files
from dd_harness.releases.report import Report
from dd_harness.releases.runner import Subject, Ticket, as_job, evaluate
from dd_harness.settings import Settings

T = TypeVar("T")


class WholeRelease(Release, Account):
    """Its account is against what is in force or, once it is published, what was then."""

    as_published: bool = Field(description="The account is that of its last publication.")
    manifest: Manifest
    warnings: list[str] = Field(description="What its profile allows, but is more likely a slip.")
    why_not: str | None = Field(description="Why the caller cannot publish it now.")
    in_force: str | None = Field(description="The published release, which may be another.")
    rolls_back_to: str | None = Field(description="Null unless it is published, and replaced one.")


class Evaluated(Measured):
    """`passed` is the gate's verdict, which may differ from the report's own."""

    release: str
    report: Report


class Switched(Change):
    warnings: list[str] = Field(description="About what is now in force.")


class Publisher:
    def __init__(self, harness: Harness, settings: Settings) -> None:
        self._harness = harness
        self._store = harness.store
        self._settings = settings
        self._measuring = asyncio.Lock()

    def admit(self, caller: Principal) -> None:
        """A release governs every tenant, so a role in just any tenant is not enough."""
        if caller.tenant != self._settings.release_tenant:
            detail = "releases belong to the whole deployment, and so to its release_tenant alone"
            raise Refused("forbidden", detail)

    async def propose(self, author: Principal, proposal: Proposal) -> WholeRelease:
        """The same configuration again is the same release, with the new author and note."""
        own, profile = self._harness.snapshot.own, self._harness.snapshot.profile
        if proposal.edited_from not in (None, profile.digest):
            detail = f"the profile in force has changed since this was edited: it is {profile.ref}"
            raise Refused("release-not-ready", f"{detail}; make your changes to that one")
        freezer = Freezer(self._settings, await manifests.published(self._store), own)
        try:
            manifest = await _loaded("invalid-params", lambda: freezer.freeze(proposal))
        finally:
            if freezer.opened:
                await freezer.opened.close(keeping=self._harness.snapshot)
        async with self._opened(manifest, "invalid-params") as snapshot:
            cards = await _cards(snapshot, "invalid-params")
        manifest = Manifest(**manifest.model_dump() | {"cards": cards})
        document = manifest.model_dump(mode="json")
        check_size(document)
        earlier = await history.proposals(self._store, manifest.id)
        if earlier:
            known = await self.show(author, manifest.hash)
            said = history.author_of(earlier[-1]).key, body_of(earlier[-1])["note"]
            repeated = known.state == "proposed" and said == (author.key, proposal.note)
            if repeated or known.state == "published":
                return known
        key = history.proposal_key(manifest.id, len(earlier))
        draft = RELEASE_PROPOSAL.draft(
            {"id": manifest.id, "hash": manifest.hash, "keys": [key]},
            {
                "by": author.stored(),
                "note": proposal.note,
                "manifest": document,
                "policy_bundle_ref": snapshot.profile.ref,
            },
        )
        with suppress(Conflict):
            await self._store.append(draft)
        return await self.show(author, manifest.hash)

    async def show(self, viewer: Principal, name: str) -> WholeRelease:
        entry, why_not = await history.find(self._store, name), None
        manifest, last = manifests.manifest_in(entry), await manifests.last_publication(self._store)
        try:
            second_person(viewer, "publisher", history.author_of(entry))
            await self._passed(manifest, last)
        except Refused as refused:
            why_not = refused.detail
        in_force = last.facts["release"] if last else None
        earlier = await self._before(last) if last and in_force == manifest.id else None
        release, told = await history.describe(self._store, entry), None
        if release.state != "proposed" and why_not:  # who can publish it must see what it would do
            told = await history.published_account(self._store, manifest.id)
        return WholeRelease(
            **vars(release),
            **vars(told or await self.changes(manifest)),
            as_published=told is not None,
            manifest=manifest,
            warnings=Profile.model_validate(manifest.profile).warnings(),
            why_not=why_not,
            in_force=in_force,
            rolls_back_to=earlier.facts["release"] if earlier else None,
        )

    async def changes(self, manifest: Manifest) -> Account:
        """What publishing it now would change."""
        live, release = await self._in_force()
        return account(live, manifest, release)

    async def _in_force(self) -> tuple[Manifest, str | None]:
        """The published release and its id, or else the files as this server last loaded them."""
        if published := await manifests.published(self._store):
            return published, published.id
        await self._harness.snapshots.look()  # a withdrawal may have only just been recorded
        snapshot = self._harness.snapshot
        if snapshot.release:  # or a publication
            proposal = await history.find(self._store, snapshot.release)
            return manifests.manifest_in(proposal), snapshot.release
        read = (await snapshot.cards()).items()
        cards = {name: FrozenCard.of(card) for name, card in read if isinstance(card, Card)}
        return manifest_of_files(snapshot).model_copy(update={"cards": cards}), None

    async def evaluate(self, caller: Principal, name: str) -> Evaluated:
        manifest = manifests.manifest_in(await history.find(self._store, name))
        if self._measuring.locked():
            raise Refused("overloaded", "a release is being evaluated; try again when it has ended")
        async with self._measuring:
            return await as_job(self._harness, partial(self._measure, caller, manifest))

    async def _measure(self, caller: Principal, manifest: Manifest, ticket: Ticket) -> Evaluated:
        async with AsyncExitStack() as stack:
            dataset, left_out = await gate.required(self._store, self._settings, manifest)
            publications = await self._store.counter(manifests.PUBLICATIONS)
            snapshot = await stack.enter_async_context(self._opened(manifest))
            await _check_cards(snapshot, manifest)
            trial = replace(snapshot, require_release=True)  # held to its cards
            candidate, baseline = Subject(trial, manifest.hash, f"release {manifest.id}"), None
            (live, published), files = await self._in_force(), self._harness.snapshot
            if live.hash != manifest.hash:
                # A release gets a copy of its own, which no reload closes.
                before = await stack.enter_async_context(self._opened(live)) if published else files
                before = replace(before, require_release=False)  # an agent may have moved on
                label = f"release {published}" if published else "the files in force"
                baseline = Subject(before, live.hash, label)
            number = await self._begin_trial(manifest.id, dataset.digest, publications)
            report = await evaluate(
                self._harness,
                dataset,
                caller,
                candidate,
                baseline,
                ticket=ticket,
                held=True,
                evaluable=self._settings.evaluable_actions,
            )
            now, evaluable = Profile.model_validate(live.profile), self._settings.evaluable_actions
            cases = (await evaluations.whole(self._store, caller, report.id)).cases
            excused = gate.excused(cases or (), dataset)
            reasons = gate.reasons(report, excused, self._settings.release_min_cases)
            cards = (await snapshot.cards()).values()
            declared = [c.spec.action_class for c in cards if isinstance(c, Card) and c.spec]
            reasons += gate.mistyped(now, snapshot.profile, [*declared, *evaluable])
            if baseline and not published and self._harness.snapshot is not files:
                reasons.append("what is in force changed while it was measured; evaluate it again")
            notes = [*left_out, *gate.undecided(report, excused)]
            keys = [trial_key(manifest.id, number, "ended"), verdict_key(report.id)]
            corrections = [case.id for case in dataset.cases if case.scenario == SCENARIO]
            draft = RELEASE_VERDICT.draft(
                {"release": manifest.id, "evaluation": report.id, "keys": keys},
                {
                    "reasons": reasons,
                    "measured": gate.counted(report, excused),
                    "corrections": corrections,
                    "notes": notes,
                },
            )
            await self._store.append(draft)
        verdict = Measured(evaluation=report.id, passed=not reasons, reasons=reasons, notes=notes)
        return Evaluated(release=manifest.id, report=report, **verdict.model_dump())

    async def publish(self, publisher: Principal, name: str, reason: str | None) -> Switched:
        entry = await history.find(self._store, name)
        assurance = second_person(publisher, "publisher", history.author_of(entry))
        manifest, last = manifests.manifest_in(entry), await manifests.last_publication(self._store)
        trial = await self._passed(manifest, last)
        async with self._opened(manifest) as snapshot:
            await _check_cards(snapshot, manifest)
        back = manifests.number_of(last) if last and last.facts["release"] else 0
        return await self._switch(
            last,
            {"action": "publish", "release": manifest.id, "back": back},
            {
                "by": publisher.acting_for(),
                "reason": reason,
                "second_person": assurance,
                "evaluation": trial.evaluation,
                "account": (await self.changes(manifest)).model_dump(),
            },
            {trials_counter(manifest.id): trial.number},
        )

    async def roll_back(
        self, publisher: Principal, name: str, reason: str, withdraw: bool
    ) -> Switched:
        """Returns to the release before. That was published once, so it needs no evaluation."""
        second_person(publisher, "publisher")
        last = await manifests.last_publication(self._store)
        name = (await history.find(self._store, name)).facts["id"]
        if last is None or last.facts["release"] != name:
            raise Refused("release-not-ready", f"the release {name} is not the published one")
        earlier = await self._before(last)
        if withdraw:
            own = self._harness.snapshot.own
            files = await _loaded("release-not-ready", lambda: load_snapshot(self._settings, own))
            await files.close(keeping=self._harness.snapshot)
            switch = Switch(action="withdraw", release=None, back=0)
        elif earlier and (target := await manifests.manifest_of(self._store, earlier)):
            switch = Switch(action="rollback", release=target.id, back=earlier.facts["back"])
            async with self._opened(target):
                pass
        else:
            then = "every call fails" if self._settings.require_release else "the files apply"
            detail = f"no release was published before {name}; withdraw it, and then {then}"
            raise Refused("release-not-ready", detail)
        return await self._switch(
            last, switch, {"by": publisher.acting_for(), "reason": reason}, {}
        )

    async def _before(self, publication: Publication) -> Publication | None:
        """The publication to which a rollback returns."""
        return await PUBLICATION.holder(self._store, publication_key(publication.facts["back"]))

    async def _passed(self, manifest: Manifest, last: Publication | None) -> history.Trial:
        if last and last.facts["release"] == manifest.id:
            raise Refused("release-not-ready", f"the release {manifest.id} is already published")
        trial = await history.last_trial(self._store, manifest.id)
        dataset, _ = await gate.required(self._store, self._settings, manifest)
        found = gate.objections(
            trial, dataset, self._settings.release_min_cases, manifests.number_of(last)
        )
        if found or trial is None:
            detail = f"the release {manifest.id} cannot be published: {'; '.join(found)}"
            raise Refused("release-not-ready", detail)
        return trial

    async def _begin_trial(self, release: str, dataset: str, publications: int) -> int:
        """Records the start first, so that cancelling a bad evaluation does not hide it."""
        counter = trials_counter(release)
        number = await self._store.counter(counter) + 1
        facts: TrialFacts = {
            "release": release,
            "dataset": dataset,
            "publications": publications,
            "keys": [trial_key(release, number, "begun")],
            "counts": {counter: 1},
        }
        try:
            await self._store.append(RELEASE_TRIAL.draft(facts, {}))
        except Conflict:
            raise Refused("overloaded", "the release is already being evaluated") from None
        return number

    async def _switch(
        self,
        last: Publication | None,
        switch: Switch,
        body: PublicationBody,
        unmoved: dict[str, int],
    ) -> Switched:
        """Records the change, unless another followed `last` or a counter in `unmoved` moved."""
        number = manifests.number_of(last) + 1
        counts = dict.fromkeys(unmoved, 0) | {manifests.PUBLICATIONS: 1, manifests.SWITCHES: 1}
        facts: PublicationFacts = {
            "action": switch["action"],
            "release": switch["release"],
            "back": switch["back"],
            "number": number,
            "replaced": last.facts["release"] if last else None,
            "keys": [publication_key(number)],
            "counts": counts,
        }
        try:
            stored = await self._store.append(PUBLICATION.draft(facts, body), reserve=unmoved)
        except Conflict as conflict:
            what = "publication" if conflict.what == "key" else "evaluation"
            raise Refused("release-not-ready", f"another {what} came first; look again") from None
        [entry] = PUBLICATION.among([stored])
        try:
            await self._harness.snapshots.follow(entry)
        except HarnessError as error:
            cause = error.cause if isinstance(error, Behind) else str(error)
            detail = f"it is recorded, and this server takes no calls until it can switch: {cause}"
            raise Refused("internal-error", detail) from None  # not one to try again
        now = self._harness.snapshot
        changed = [
            f"{name!r} no longer has the card that the release froze"
            for name, card in (await now.cards()).items()
            if now.release and isinstance(card, Card) and card.digest != now.card_digests.get(name)
        ]
        return Switched(**vars(history.change_in(entry)), warnings=[*now.warnings(), *changed])

    @asynccontextmanager
    async def _opened(
        self, manifest: Manifest, slug: str = "release-not-ready"
    ) -> AsyncIterator[Snapshot]:
        own = self._harness.snapshot.own
        snapshot = await _loaded(slug, lambda: release_snapshot(self._settings, manifest, own))
        try:
            yield snapshot
        finally:
            await snapshot.close(keeping=self._harness.snapshot)


async def _loaded(slug: str, load: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(load)
    except Refused:
        raise
    except HarnessError as error:
        raise Refused(slug, str(error)) from None


async def _cards(snapshot: Snapshot, slug: str = "release-not-ready") -> dict[str, FrozenCard]:
    cards = {}
    for name, card in (await snapshot.cards()).items():
        if not isinstance(card, Card):
            detail = f"the card of {name!r} cannot be read ({card.detail}); start or disable it"
            raise Refused("card-unavailable", detail)
        terms = snapshot.profile.agents.get(name)
        if terms and card.spec and card.spec.action_class != terms.action_class:
            declared = f"{name!r} declares the action class {card.spec.action_class!r}"
            detail = f"{declared}, and the profile gives it {terms.action_class!r}"
            raise Refused(slug, f"{detail}, so every call to it would fail")
        cards[name] = FrozenCard.of(card)
    return cards


async def _check_cards(snapshot: Snapshot, manifest: Manifest) -> None:
    for name, card in (await _cards(snapshot)).items():
        if card != manifest.cards.get(name):
            detail = f"{name!r} no longer has the card that the release froze; propose a new one"
            raise Refused("release-not-ready", detail)
