"""`dd-harness workflow`."""

import asyncio
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.errors import HarnessError
from dd_harness.build import read_snapshot
from dd_harness.cli import call
from dd_harness.cli.access import Access
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Config,
    counted,
    plain,
    print_json,
    print_marked,
    print_table,
    settings_from,
)
from dd_harness.ledger import listing
from dd_harness.ledger.store import Reader
from dd_harness.settings import Settings
from dd_harness.workflows import agent, routing
from dd_harness.workflows.replay import Replayed, replay
from dd_sdk.documents import Json

app = Commands()
commands = app.group("workflow")

File = Annotated[Path, typer.Argument(metavar="FILE", help="A workflow's YAML file.")]


@commands.command()
def check(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow, or a folder of them.")],
    config: Config = None,
) -> None:
    """Check a workflow, and its names against the deployment. Exits 1 if the profile refuses it."""
    settings, given = settings_from(config), agent.read_workflows(file)
    if not given:
        raise HarnessError(f"{file} holds no YAML file")
    found: dict[str, list[str]] = {name: [] for name in given}
    if settings.profile:
        files = (agent.read_workflows(settings.workflows) if settings.workflows else {}) | given
        snapshot = read_snapshot(settings.model_copy(update={"workflows": None}))
        try:
            agents = {**snapshot.agents, **agent.joined(files, snapshot.agents, snapshot.models)}
        finally:
            asyncio.run(snapshot.close())
        for name, (workflow, _) in given.items():
            found[name] += agent.obstacles(workflow, snapshot.profile, agents)
    for name, (workflow, _) in given.items():
        fine = counted(len(workflow.definition.steps), "step")
        fine += "" if settings.profile else "; without --config its agents' names are not checked"
        for text in found[name] or [fine]:
            print_marked("✗" if found[name] else "✓", f"{name}: {text}")
    raise typer.Exit(int(any(found.values())))


@commands.command()
def graph(file: File) -> None:
    """Print a workflow as a Mermaid flowchart."""
    print(agent.read_workflow(file)[0].graph.mermaid())


@commands.command()
def run(
    at: Access,
    file: File,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A JSON object, @FILE, or - for stdin.")
    ],
    key: call.Key = None,
    as_json: AsJson = False,
) -> None:
    """Make one governed run of a workflow, and list its steps. Exits 1 if it fails."""
    workflow, given = agent.read_workflow(file)[0], call.json_object("the input", source)
    if len(accepts := workflow.definition.accepts) == 1:
        given = {"schema_class": next(iter(accepts)), **given}
    if server := at.server:
        if call.card_at(server, workflow.name).get("version") != workflow.version:
            cause = (
                f"the server at {server.url} does not offer {workflow.name!r} as this file has it"
            )
            raise HarnessError(cause, "put the file among its workflows, permit it, and reload")
        document = call.through(server, workflow.name, given, key, None)
    else:
        settings = _with(at.settings, file)
        document, _ = asyncio.run(call.here(at, settings, workflow.name, given, key, None))
    if as_json:
        print_json(document)
    else:
        if report := document.get("workflow"):
            _print_steps(report)
        print(plain("\n".join(call.in_full(document))))
        if document.get("agent_version") not in (None, workflow.version):
            print(f"{'note':10} this run is of {plain(document['agent_version'])}, not of the file")
    raise typer.Exit(int(document["outcome"]["status"] == "failed"))


@commands.command("replay")
def replay_run(
    invocation_id: Annotated[str, typer.Argument(help="A run of a workflow.")],
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Make a run's decisions again from its recorded outputs. Exits 1 if any differs."""

    async def again(store: Reader) -> Replayed:
        record = await listing.load(store, None, invocation_id)
        if record is None:
            raise HarnessError(f"there is no run {plain(invocation_id)}", "see `runs list`")
        return await replay(store, record)

    done = Access(config=config).read(again)
    if as_json:
        print_json(vars(done))
    else:
        _print_steps(done.report)
        for difference in done.differences:
            print_marked("✗", f"{difference} differs from the record")
        if not done.differences:
            result = done.report["result_hash"] or "none"
            print_marked("✓", f"every decision is as recorded, and so is the result: {result}")
    raise typer.Exit(int(bool(done.differences)))


@commands.command()
def route(
    goal: Annotated[str, typer.Argument(help="What is wanted, in free text.")],
    threshold: Annotated[float, typer.Option(min=0, max=1)] = routing.THRESHOLD,
    config: Config = None,
) -> None:
    """Show which of the deployment's workflows a goal would pick. Exits 1 if none."""
    folder = settings_from(config).workflows
    workflows = agent.read_workflows(folder) if folder else {}
    examples = {
        n: w.definition.examples for n, (w, _) in workflows.items() if w.definition.examples
    }
    if not examples:
        raise HarnessError("no workflow has examples", "set DD_WORKFLOWS, or pass --config")
    shares = routing.Router(examples).shares(goal)
    print_table(("workflow", "share"), ((n, f"{s:.2f}") for n, s in routing.ranked(shares)))
    chosen = routing.chosen(shares, threshold)
    print_marked("✓" if chosen else "✗", chosen or f"none reaches {threshold:g}")
    raise typer.Exit(int(chosen is None))


def _with(settings: Settings, file: Path) -> Settings:
    """A file of the deployment runs beside the others, and any other file alone."""
    own = settings.workflows and settings.workflows.resolve() == file.resolve().parent
    return settings if own else settings.model_copy(update={"workflows": file})


def _print_steps(report: Json) -> None:
    print_table(("step", "status", "calls", "asked", "ms", "charged", "why"), _rows(report))
    print()


def _rows(report: Json) -> Iterator[tuple[object, ...]]:
    for step in report["steps"]:
        made = [receipt for receipt in step.get("receipts", ()) if "charged" in receipt]
        asked = ", ".join(dict.fromkeys(str(r["agent"] or r["model"]) for r in made))
        took, paid = sum(r["latency_ms"] for r in made), sum(Decimal(r["charged"]) for r in made)
        yield step["id"], step["status"], len(made), asked, took, paid, step.get("why")
