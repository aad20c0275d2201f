"""The composition root: builds a conductor, and the snapshots that runs see, from settings."""

import asyncio
import logging
import tempfile
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import dd_sdk
from dd_harness.base.config import ConfigFile, Place
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.jobs import Jobs, LocalJobs
from dd_harness.conductor import metering
from dd_harness.conductor.calling import Caller
from dd_harness.conductor.conductor import Conductor
from dd_harness.conductor.effects import LiveEffects
from dd_harness.conductor.exceptions import Exceptions
from dd_harness.conductor.grants import Grants
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.idempotency import Repeats
from dd_harness.conductor.lifetime import Lifetime
from dd_harness.conductor.notices import Notices
from dd_harness.conductor.opening import Opener
from dd_harness.conductor.pauses import Pauses
from dd_harness.conductor.recorder import Recorder
from dd_harness.conductor.recovery import Recovery
from dd_harness.conductor.refusals import Refusals
from dd_harness.conductor.reload import Snapshots
from dd_harness.conductor.reviews import Reviews
from dd_harness.conductor.run import Live, is_durable
from dd_harness.conductor.slots import Slots
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.conductor.turns import Turns, takes_turns
from dd_harness.domain.card import Card
from dd_harness.domain.events import Agent
from dd_harness.domain.profile import Profile
from dd_harness.ledger import manifests, once
from dd_harness.ledger.crates import CrateWriter
from dd_harness.ledger.keys import Keys
from dd_harness.ledger.manifests import ReleaseFiles
from dd_harness.ledger.record import WORKING, Record
from dd_harness.ledger.store import Query, Store
from dd_harness.settings import (
    Settings,
    has_ledger,
    load_sources,
    open_projects,
    open_reader,
    open_store,
)
from dd_harness.sources.library import Sources, file_hash
from dd_harness.upstream.a2a import RemoteAgent
from dd_harness.upstream.agents_file import load_agents
from dd_harness.upstream.entailment import Entailment
from dd_harness.upstream.local_agent import LocalAgent
from dd_harness.upstream.models import Targets
from dd_harness.upstream.tools import ToolServers
from dd_harness.workflows.agent import Workflow, joined, load_workflows
from dd_sdk.hashing import content_hash

if TYPE_CHECKING:
    from dd_harness.conductor.replicas import Replicas
    from dd_harness.ledger.postgres.store import PostgresStore


T = TypeVar("T")

log = logging.getLogger(__name__)


def build_conductor(settings: Settings, agents: Iterable[dd_sdk.Agent | Agent] = ()) -> Conductor:
    """A conductor that holds the ledger's lock until it is closed.

    `agents` run in this process, beside those of `agents.yaml`, and the profile governs them alike.
    """

    return build_harness(settings, agents).conductor


def build_harness(settings: Settings, agents: Iterable[dd_sdk.Agent | Agent] = ()) -> Harness:
    """That conductor, with the parts that a server or a command needs beside it."""
    settings.check_in_effect()
    own = [LocalAgent(agent) if isinstance(agent, dd_sdk.Agent) else agent for agent in agents]
    settings.path("runs")
    _claims_model(settings.claims_model)  # before the ledger is opened, since it may fail
    # A first start with a mistake in its files leaves no ledger. A later one takes the lock
    # first, so that nothing can be published between reading the ledger and serving.
    snapshot = None if has_ledger(settings) else live_snapshot(settings, own)
    store = open_store(settings)
    try:
        first = snapshot or live_snapshot(settings, own)
    except HarnessError:
        wait_for(store.close())
        raise
    load = partial(snapshot_under, settings, first.own, first.in_force)
    return assemble(settings, load, first, store)


def assemble(
    settings: Settings, load: Callable[[], Snapshot], first: Snapshot, store: Store
) -> Harness:
    """Every part that the settings ask for, on an open ledger."""
    live, slots, principal = Live(), Slots(settings), settings.principal
    replicas = _replicas(settings, store)
    jobs: Jobs = replicas.jobs if replicas else LocalJobs()
    lifetime = Lifetime(live, jobs)
    snapshots = Snapshots(store, first, load, lifetime.runs)
    recorder, exceptions = Recorder(store, live, principal), Exceptions(store)

    # The conductor needs these parts, and they hand stored runs back to it.
    async def resume(record: Record) -> Record:
        return await conductor.resume(record)

    async def wake(record: Record) -> Record:
        return await recovery.act_on(record, lambda: resume(record))

    grants = Grants(recorder, lambda: snapshots.current, replicas)
    caller = Caller(recorder, live, grants)
    recovery = Recovery(store, live, recorder, lambda: snapshots.current, resume, jobs, replicas)
    pauses = Pauses(store, live, recorder, wake, jobs)
    reviews = Reviews(
        store,
        lambda: snapshots.current.profile,
        recovery.go_on,
        lambda name, tool_of: snapshots.current.callee(name, tool_of),
    )
    conductor: Conductor = Conductor(
        _store=store,
        _snapshots=snapshots,
        _lifetime=lifetime,
        _repeats=Repeats(store, live, settings.repeat_window_s, replicas),
        _opener=Opener(store, live, slots, exceptions, principal),
        _effects=partial(
            LiveEffects,
            recorder=recorder,
            exceptions=exceptions,
            grants=grants,
            caller=caller,
            model=_claims_model(settings.claims_model),
        ),
        _caller=caller,
        _recorder=recorder,
        _reviews=reviews,
        _recovery=recovery,
        _pauses=pauses,
        _replicas=replicas,
        _project_summary=lambda who, id: open_projects(settings, store).summary_for(who, id),
        _principal=principal,
    )

    refusals = Refusals(store)
    lifetime.attach(close=store.close)
    lifetime.attach(chore=refusals.keep_writing, close=refusals.write)
    lifetime.attach(chore=snapshots.keep_looking, close=snapshots.close)
    if replicas:
        lifetime.attach(start=replicas.present, close=replicas.close)
        lifetime.attach(chore=lambda: once.keep_forgetting(store))
    lifetime.attach(close=jobs.close)
    lifetime.attach(hear=pauses.hear, start=pauses.start, stop=pauses.close)
    lifetime.attach(
        start=partial(_suspect_busy, store, first, grants.turns, caller), close=grants.turns.close
    )
    lifetime.attach(start=recovery.start, stop=recovery.close)
    lifetime.attach(close=caller.close)
    if settings.write_crate:
        crates = CrateWriter(store, settings.path("runs"))
        lifetime.attach(hear=crates.hear, close=crates.close)
    harness = Harness(
        conductor,
        store,
        snapshots,
        live,
        slots,
        grants,
        reviews,
        exceptions,
        recovery,
        refusals,
        jobs,
        lifetime,
        replicas,
    )
    tell_of_reviews(harness, settings.review_webhook, settings.harness_url)
    return harness


@cache
def _claims_model(name: str | None) -> Entailment | None:
    """Loaded once in a process."""
    return Entailment(name) if name else None


def tell_of_reviews(harness: Harness, webhook: str | None, site_url: str | None) -> None:
    if webhook:
        store, jobs = harness.store, harness.jobs
        notices = Notices(store, jobs, lambda: harness.snapshot.profile, webhook, site_url)
        harness.lifetime.attach(hear=notices.hear, chore=notices.keep_telling, close=notices.close)


async def _suspect_busy(store: Store, snapshot: Snapshot, turns: Turns, caller: Caller) -> None:
    """An agent may still be at a run that the last process was cut off from."""
    for agent in filter(takes_turns, snapshot.agents.values()):
        if await caller.keep_turn_for_paused(agent):
            continue
        working = await store.count(Query(agent=agent.name, states=[WORKING]))
        last = await store.runs(Query(agent=agent.name), limit=1)
        cut_off = ("run-interrupted", "run-cancelled", "agent-timeout")
        if working or (last and last[0].problem in cut_off):
            await turns.suspect(agent.name)


def _replicas(settings: Settings, store: Store) -> "Replicas | None":
    if settings.database_url is None:
        return None
    from dd_harness.conductor.replicas import Replicas  # it needs the extra

    return Replicas(cast("PostgresStore", store), settings.database_url, settings.replica_timeout_s)


def live_snapshot(settings: Settings, own: Iterable[Agent] = ()) -> Snapshot:
    """What is in force: the published release or, where there is none, the files."""
    in_force = wait_for(_published(settings)) if has_ledger(settings) else manifests.InForce()
    in_force.shared = settings.database_url is not None
    return snapshot_under(settings, tuple(own), in_force)


def snapshot_under(
    settings: Settings, own: tuple[Agent, ...], in_force: manifests.InForce
) -> Snapshot:
    if manifest := in_force.manifest:
        log.info("the release %s is published, so it is loaded and the files are not", manifest.id)
        try:
            # Not `in_effect`: to publish a better release, the deployment must be able to start.
            snapshot = _restored(settings, manifest, own)
        except HarnessError as error:
            raise HarnessError(f"the release {manifest.id} cannot be loaded: {error}") from None
    else:
        snapshot = load_snapshot(settings, own)
    return replace(snapshot, own=own, require_release=settings.require_release, in_force=in_force)


def release_snapshot(
    settings: Settings, manifest: manifests.Manifest, own: tuple[Agent, ...] = ()
) -> Snapshot:
    return in_effect(_restored(settings, manifest, own))


def _restored(settings: Settings, manifest: manifests.Manifest, own: tuple[Agent, ...]) -> Snapshot:
    files_kept = ReleaseFiles(settings.path("runs"), settings.database_url)
    files_kept.require(manifest.kept)
    kept = files_kept.directory
    for digest in manifest.code.values():
        if not (path := kept / f"{digest}.py").is_file() or file_hash(path) != digest:
            raise ConfigError(path, None, "is not the file that was released", "restore it")
    with tempfile.TemporaryDirectory() as folder:
        real = {file: getattr(settings, file) for file in manifests.LISTS}
        files = manifest.write(Path(folder), kept, real)
        try:
            released = settings.model_copy(update={**files, "workflows": None})
            snapshot = read_snapshot(released, own, Profile.model_validate(manifest.profile))
            listed = ConfigFile(manifests.write_document(Path(folder), "workflows", {}))
            restored = {
                n: (Workflow.restored(one), listed) for n, one in manifest.workflows.items()
            }
            agents = {**snapshot.agents, **joined(restored, snapshot.agents, snapshot.models)}
        except ConfigError as error:
            raise manifests.unplaced(error, Path(folder)) from None
    return replace(
        snapshot,
        agents=agents,
        release=manifest.id,
        release_hash=manifest.hash,
        card_digests={name: card.digest for name, card in manifest.cards.items()},
        require_release=settings.require_release,
        own=own,
    )


def load_snapshot(settings: Settings, own: Iterable[Agent] = ()) -> Snapshot:
    """The files as they now are."""
    snapshot = in_effect(read_snapshot(settings, own), settings.profile)
    files = {file: getattr(settings, file) for file in manifests.LISTS}
    return replace(snapshot, written=manifests.written(files))


def read_snapshot(
    settings: Settings, own: Iterable[Agent] = (), stored: Profile | None = None
) -> Snapshot:
    """The files, whether or not all that the profile says can take effect."""
    profile = stored or Profile.load(settings.path("profile"))
    sources = load_sources(settings) if settings.sources else Sources()
    return snapshot_of(settings, profile, sources, own)


def snapshot_of(
    settings: Settings, profile: Profile, sources: Sources, own: Iterable[Agent]
) -> Snapshot:
    listed = load_agents(settings.agents) if settings.agents else ()
    agents: dict[str, Agent] = {entry.name: RemoteAgent(entry) for entry in listed}
    for agent in own:
        if agents.setdefault(agent.name, agent) is not agent:
            raise HarnessError(f"two agents are named {agent.name!r}", "rename one")
    models = Targets.load(settings.models) if settings.models else Targets()
    if settings.workflows:
        agents |= load_workflows(settings.workflows, agents, models)
    tools = ToolServers.load(settings.tools) if settings.tools else ToolServers()
    for agent in agents.values():
        if tools.agent(agent.name):
            raise HarnessError(f"the agent {agent.name!r} is named like a tool", "rename it")
        if settings.database_url and takes_turns(agent):
            cause = f"{agent.name!r} has a key and is not traced, so it takes one run at a time"
            remedy = "start it under opentelemetry-instrument, and set `traced: true`"
            raise HarnessError(f"{cause}, which replicas cannot ensure", remedy)
    return Snapshot(profile, agents, sources, models, tools)


def in_effect(snapshot: Snapshot, file: Path | None = None) -> Snapshot:
    """The snapshot, unless its profile holds something that could do nothing."""
    for place, cause, remedy in _without_effect(snapshot):
        raise ConfigFile(file).error(place, cause, remedy) if file else HarnessError(cause, remedy)
    return snapshot


def _without_effect(snapshot: Snapshot) -> Iterator[tuple[Place, str, str]]:
    profile = snapshot.profile
    for position, budget in enumerate(profile.budgets):
        if budget.agents and not {*profile.agents, *profile.tools} & set(budget.agents):
            cause = f"budget {position + 1} names no agent that the profile permits"
            yield ("budgets", position, "agents"), cause, "check the names"
    for name, terms in profile.agents.items():
        for tool in terms.tools:
            if snapshot.tools.agent(tool) is None:
                cause = f"the tool {tool!r} of {name!r} is on no server of tools.yaml"
                yield (
                    ("agents", name, "tools", tool),
                    cause,
                    "add the server, or set `tools` in harness.yaml",
                )
    if any(metering.coverage(snapshot, {})):
        for covered in metering.coverage(snapshot, wait_for(_cards(snapshot))):
            if not covered.seen:
                yield (
                    ("budgets", covered.position),
                    f"{covered}, so it limits nothing",
                    metering.REMEDY,
                )


async def _cards(snapshot: Snapshot) -> metering.Cards:
    """Over connections of their own, since the snapshot's belong to the loop that will serve it."""
    agents = {
        name: RemoteAgent(agent.options) if isinstance(agent, RemoteAgent) else agent
        for name, agent in snapshot.agents.items()
    }
    asking = replace(snapshot, agents=agents, tools=ToolServers())
    try:
        return await asking.cards()
    finally:
        await asking.close(keeping=snapshot)


def idle_terms(snapshot: Snapshot, cards: metering.Cards) -> Iterator[str]:
    """Terms that do nothing for an agent as its card now is. A card can change at any time."""
    for name, terms in snapshot.profile.agents.items():
        if not isinstance(card := cards.get(name), Card):
            continue
        if (terms.models or terms.tools) and not metering.has_grant(name, snapshot, cards):
            given = "models" if terms.models else "tools"
            yield f"{name!r} has {given} but no grant; give it a `key` in agents.yaml"
        if terms.witnessed and not card.spec:
            yield f"{name!r} is a plain agent, so `witnessed` does nothing; remove it"


def gaps(snapshot: Snapshot, cards: metering.Cards) -> Iterator[str]:
    """Where the profile reaches less far than its author may think."""
    yield from (
        str(one) for one in metering.coverage(snapshot, cards) if one.unseen or not one.seen
    )
    if (assessor := snapshot.profile.assessor) and assessor.agent not in snapshot.agents:
        yield f"the assessor {assessor.agent!r} is no agent, so stewards decide every referral"
    outside = any(agent.options.boundary == "external" for agent in snapshot.agents.values())
    if snapshot.profile.privacy.external and not (
        outside or snapshot.tools.any_external or any(t.external for t in snapshot.models)
    ):
        yield "privacy.external applies to nothing: no agent, model or tool server is `external`"
    if not any(source.pin.is_watched for source in snapshot.sources):
        for name, terms in snapshot.profile.agents.items():
            if "identifiers" in terms.model_fields_set and terms.identifiers != "off":
                cause = "no source has identifiers or an id_pattern"
                yield f"no identifier of {name!r} is checked: {cause}"


async def fingerprints(snapshot: Snapshot, keys: Keys) -> dict[str, str]:
    """A keyed hash of what each file configures. No agent is asked, and comments do not count."""
    agents = snapshot.agents.items()
    parts = {
        "profile": snapshot.profile.digest,
        "agents": {
            n: a.options.model_dump(mode="json", exclude_defaults=True)
            for n, a in agents
            if not is_durable(a)
        },
        "workflows": {n: (await a.card()).digest for n, a in agents if is_durable(a)},
        "sources": snapshot.sources.digest,
        "models": [snapshot.models.describe(), [target.entry.url for target in snapshot.models]],
        "tools": snapshot.tools.describe(),
    }
    return {name: keys.pseudonym("loaded", content_hash(part)) for name, part in parts.items()}


async def _published(settings: Settings) -> manifests.InForce:
    reader = open_reader(settings)
    try:
        return await manifests.in_force(reader)
    finally:
        await reader.close()


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a loop of its own, since the caller's thread may be running one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
