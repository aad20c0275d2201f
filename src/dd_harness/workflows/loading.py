"""Reads workflows' files, and checks the names in them against a deployment."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from dd_harness.agents.events import Agent
from dd_harness.config import ConfigFile, Mistake
from dd_harness.errors import ConfigError
from dd_harness.models.targets import Targets
from dd_harness.policy.profile import Profile
from dd_harness.workflows import verifiers
from dd_harness.workflows.agent import Workflow
from dd_harness.workflows.definition import Definition
from dd_harness.workflows.graph import nearest
from dd_sdk.documents import Json

MAX_WORKFLOWS = 1000

Files = dict[str, tuple[Workflow, ConfigFile]]


def read_workflow(path: Path) -> tuple[Workflow, ConfigFile]:
    file = ConfigFile(path)
    try:
        return Workflow(file.read(Definition)), file
    except Mistake as mistake:
        raise file.error(mistake.below, str(mistake)) from None


def read_workflows(path: Path) -> Files:
    """One file, or the YAML files of a folder. Editors' hidden and lock files are passed over."""
    paths = sorted(filter(_is_yaml, path.iterdir())) if path.is_dir() else [path]
    if len(paths) > MAX_WORKFLOWS:
        raise ConfigError(path, None, f"holds over {MAX_WORKFLOWS} workflows")
    found: Files = {}
    for workflow, file in map(read_workflow, paths):
        if workflow.name in found:
            other = found[workflow.name][1].path.name
            raise file.error(("name",), f"{other} is named {workflow.name!r} too", "rename one")
        found[workflow.name] = workflow, file
    return found


def workflow_documents(path: Path) -> dict[str, Json]:
    return {name: workflow.document for name, (workflow, _) in read_workflows(path).items()}


def load_workflows(path: Path, agents: Mapping[str, Agent], models: Targets) -> dict[str, Agent]:
    return joined(read_workflows(path), agents, models)


def joined(files: Files, agents: Mapping[str, Agent], models: Targets) -> dict[str, Agent]:
    """The workflows, once all that they name is known to be there."""
    workflows: dict[str, Agent] = {name: workflow for name, (workflow, _) in files.items()}
    for name, (workflow, file) in files.items():
        if name in agents:
            raise file.error(("name",), f"an agent is named {name!r} too", "rename one")
        for mistake in _unknown(workflow.definition, {**agents, **workflows}, models):
            raise file.error(mistake.below, str(mistake))
    calls = {name: workflow.callees for name, (workflow, _) in files.items()}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        cycle = error.args[1]
        cause = f"these workflows call each other: {' -> '.join(cycle)}"
        raise files[cycle[0]][1].error(("steps",), cause) from None
    return workflows


def obstacles(workflow: Workflow, profile: Profile, agents: Mapping[str, Agent]) -> Iterator[str]:
    """What the profile would refuse. None of it stops a workflow from loading."""
    name, terms = workflow.name, profile.agents.get(workflow.name)
    if terms is None or terms.action_class != workflow.action_class:
        yield f"the profile does not permit it; add `{name}: {workflow.action_class}` to its agents"
    if (depth := _depth(workflow, agents)) > profile.max_delegation_depth:
        yield f"it needs `max_delegation_depth: {depth}` in the profile"
    for member in {m.name: m for s in workflow.definition.steps for _, m in s.called()}.values():
        if member.agent and member.agent not in profile.agents:
            yield f"the profile does not permit {member.agent!r}"
        elif member.agent and terms and member.agent not in (terms.delegates or [member.agent]):
            yield f"{member.agent!r} is not among its delegates in the profile"
        elif member.model and terms and member.model not in terms.models:
            yield f"{member.model!r} is not among its models in the profile"


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith((".", "~", "#"))


def _depth(workflow: Workflow, agents: Mapping[str, Agent]) -> int:
    below = [agents.get(name) for name in workflow.callees]
    return max((1 + _depth(a, agents) if isinstance(a, Workflow) else 1 for a in below), default=0)


def _unknown(
    definition: Definition, agents: Mapping[str, Agent], models: Targets
) -> Iterator[Mistake]:
    for number, step in enumerate(definition.steps):
        for place, member in step.called():
            at, agent = ("steps", number, *place), agents.get(member.name)
            if member.model and member.model not in models:
                hint = nearest(member.model, (target.name for target in models))
                yield Mistake(f"{step.id!r} names {member.model!r}, no model target{hint}", *at)
            elif member.agent and agent is None:
                hint = nearest(member.agent, agents)
                yield Mistake(f"{step.id!r} names {member.agent!r}, which is no agent{hint}", *at)
            elif place[0] == "route" and not (
                isinstance(agent, Workflow) and agent.definition.examples
            ):
                yield Mistake(f"{member.name!r} is no workflow with examples to route by", *at)
        for position, verifier in enumerate(step.verify):
            try:
                if verifier.python:
                    verifiers.installed(verifier.python)
            except LookupError as error:
                yield Mistake(str(error), "steps", number, "verify", position, "python")
    for name in definition.prices:
        if name not in agents:
            yield Mistake(
                f"{name!r} has a price, and is no agent{nearest(name, agents)}", "prices", name
            )
