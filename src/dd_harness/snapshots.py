"""Loads the configuration that runs see: from the files, or from a release."""

import asyncio
import logging
import tempfile
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dd_harness.agents.events import Agent
from dd_harness.agents.registry import load_agents
from dd_harness.agents.remote import RemoteAgent
from dd_harness.config import ConfigFile
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.models.targets import Targets
from dd_harness.policy.profile import Profile
from dd_harness.runs import frozen
from dd_harness.runs.kept import Kept
from dd_harness.runs.snapshot import Snapshot
from dd_harness.settings import Settings, has_ledger, load_sources, open_reader
from dd_harness.sources.library import Sources, file_hash
from dd_harness.workflows.agent import Workflow
from dd_harness.workflows.loading import joined, load_workflows

T = TypeVar("T")

log = logging.getLogger(__name__)


def live_snapshot(settings: Settings, own: Iterable[Agent] = ()) -> Snapshot:
    """What is in force: the published release or, where there is none, the files."""
    in_force = wait_for(_published(settings)) if has_ledger(settings) else frozen.InForce()
    in_force.shared = settings.database_url is not None
    return snapshot_under(settings, tuple(own), in_force)


def snapshot_under(
    settings: Settings, own: tuple[Agent, ...], in_force: frozen.InForce
) -> Snapshot:
    if manifest := in_force.manifest:
        log.info("the release %s is published, so it is loaded and the files are not", manifest.id)
        try:
            snapshot = release_snapshot(settings, manifest, own)
        except HarnessError as error:
            raise HarnessError(f"the release {manifest.id} cannot be loaded: {error}") from None
    else:
        snapshot = load_snapshot(settings, own)
    return replace(snapshot, own=own, require_release=settings.require_release, in_force=in_force)


def release_snapshot(
    settings: Settings, manifest: frozen.Manifest, own: tuple[Agent, ...] = ()
) -> Snapshot:
    files_kept = Kept(settings.path("runs"), settings.database_url)
    files_kept.require(manifest.kept)
    kept = files_kept.directory
    for digest in manifest.code.values():
        if not (path := kept / f"{digest}.py").is_file() or file_hash(path) != digest:
            raise ConfigError(path, None, "is not the file that was released", "restore it")
    with tempfile.TemporaryDirectory() as folder:
        real = {"agents": settings.agents, "models": settings.models}
        files = manifest.write(Path(folder), kept, real)
        try:
            snapshot = load_snapshot(settings.model_copy(update={**files, "workflows": None}), own)
            listed = ConfigFile(frozen.write_document(Path(folder), "workflows", {}))
            restored = {
                n: (Workflow.restored(one), listed) for n, one in manifest.workflows.items()
            }
            agents = {**snapshot.agents, **joined(restored, snapshot.agents, snapshot.models)}
        except ConfigError as error:
            raise frozen.unplaced(error, Path(folder)) from None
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
    profile = Profile.load(settings.path("profile"))
    listed = load_agents(settings.agents) if settings.agents else ()
    sources = load_sources(settings) if settings.sources else Sources()
    agents: dict[str, Agent] = {entry.name: RemoteAgent(entry) for entry in listed}
    for agent in own:
        if agents.setdefault(agent.name, agent) is not agent:
            raise HarnessError(f"two agents are named {agent.name!r}", "rename one")
    models = Targets.load(settings.models) if settings.models else Targets()
    if settings.workflows:
        agents |= load_workflows(settings.workflows, agents, models)
    return Snapshot(profile, agents, sources, models)


async def _published(settings: Settings) -> frozen.InForce:
    reader = open_reader(settings)
    try:
        return await frozen.in_force(reader)
    finally:
        await reader.close()


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a loop of its own, since the caller's thread may be running one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
