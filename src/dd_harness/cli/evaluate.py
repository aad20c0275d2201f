"""`dd-harness eval`: measure the deployment's files on frozen cases."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import orjson
import typer
from rich.console import Console

from dd_harness.base.errors import HarnessError
from dd_harness.build import build_harness, live_snapshot
from dd_harness.cli import local
from dd_harness.cli.api_client import Remote, path_of
from dd_harness.cli.evaluation_output import Outputs, print_report
from dd_harness.cli.shared import (
    AsJson,
    Config,
    Url,
    plain,
    print_json,
    print_table,
    settings_from,
    spread,
)
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger.runs_directory import is_locked
from dd_harness.ledger.store import Reader, Store
from dd_harness.releases import evaluations, report_formats
from dd_harness.releases.report import Report
from dd_harness.releases.runner import CONCURRENCY, MAX_CONCURRENCY, Progress
from dd_harness.settings import Settings

if TYPE_CHECKING:
    from dd_harness.releases.runner import Order


T = TypeVar("T")

app = typer.Typer()
group = typer.Typer(help="Measure a configuration on frozen cases.", no_args_is_help=True)
app.add_typer(group, name="eval")


@group.command("run")
@spread
def run(
    dataset: Annotated[str, typer.Argument(help="A YAML or JSONL file, or a name in evals_dir.")],
    baseline_agent: Annotated[
        str | None, typer.Option(help="The baseline, in place of the published release.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Cases at once.")
    ] = CONCURRENCY,
    *,
    outputs: Outputs,
    config: Config = None,
    url: Url = None,
) -> None:
    """Run a dataset on the files as they now are. Exit 1 unless it passes."""
    from dd_harness.releases.cases import SUFFIXES, load_dataset
    from dd_harness.releases.runner import Order
    from dd_harness.transport.rest.operations import validated

    settings, path = settings_from(config), Path(dataset)
    is_file = path.suffix.lower() in SUFFIXES or path.name != dataset or path.is_file()
    given = {"baseline_agent": baseline_agent, "concurrency": concurrency}
    order = validated(Order, {"dataset": load_dataset(path) if is_file else dataset, **given})
    server = Remote.writing(url, settings)
    try:
        with _bar() as progress:
            if server:
                report = _run_there(server, order, progress)
            else:
                report = asyncio.run(_run_here(settings, order, progress))
    except KeyboardInterrupt:
        print("Interrupted. `dd-harness eval show` has what was measured.", file=sys.stderr)
        raise typer.Exit(130) from None
    outputs.give(report)


@group.command("show")
@spread
def show(
    evaluation: Annotated[str | None, typer.Argument(help="Default: the newest.")] = None,
    *,
    outputs: Outputs,
    config: Config = None,
    url: Url = None,
) -> None:
    """Show a stored evaluation. Exit 1 unless it passed."""
    settings = settings_from(config)
    if evaluation is None:
        if not (newest := _listed(url, settings, 1)):
            raise HarnessError("there is no evaluation yet", "run one with `eval run`")
        evaluation = newest[0].id
    outputs.give(_read(url, settings, evaluation))


@group.command("compare")
@spread
def compare(
    before: Annotated[str, typer.Argument(help="The evaluation that is the baseline.")],
    after: Annotated[str, typer.Argument(help="The evaluation that is the candidate.")],
    *,
    outputs: Outputs,
    config: Config = None,
    url: Url = None,
) -> None:
    """Set two evaluations of one dataset side by side. Exit 1 unless the second passes."""
    outputs.give(_read(url, settings_from(config), after, before))


@group.command("cancel")
def cancel(
    evaluation: Annotated[str, typer.Argument(help="Its id, from `eval list`.")],
    as_json: AsJson = False,
    config: Config = None,
    url: Url = None,
) -> None:
    """Stop an evaluation that is running, and show what it measured."""
    settings, name = settings_from(config), plain(evaluation)

    async def here(store: Store) -> Report:
        caller = await _acting(settings, profile)
        return await evaluations.cancel(store, caller, name, local.lives(settings))

    if server := Remote.writing(url, settings):
        report = Report.model_validate(server.post(path_of("evaluations", name) + "/cancel", {}))
    else:
        profile = live_snapshot(settings).profile
        report = local.writing(settings, here)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print_report(report)


@group.command("list")
def list_(
    limit: Annotated[int, typer.Option(min=1, max=100, help="How many.")] = 20,
    as_json: AsJson = False,
    config: Config = None,
    url: Url = None,
) -> None:
    """List evaluations, newest first."""
    reports = _listed(url, settings_from(config), limit)
    if as_json:
        return print_json([report.model_dump(mode="json") for report in reports])
    return print_table(
        ("evaluation", "started", "dataset", "configuration", "passed", "result"),
        (
            (
                report.id,
                f"{report.started[:19]}Z",
                report.dataset.name,
                report.candidate.configuration[:12],
                report.total and f"{(s := report.total.candidate).passed}/{s.measured}",
                report_formats.verdict_line(report),
            )
            for report in reports
        ),
    )


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress

    console = Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("Evaluating", total=None)
        yield lambda done, of: bar.update(task, completed=done, total=of)


def _run_there(server: Remote, order: "Order", progress: Progress) -> Report:
    body = order.model_dump(mode="json", exclude_defaults=True)
    with server.stream("POST", "/evaluations", json=body | {"stream": True}) as reply:
        # Not `iter_lines`, which also breaks at the line separators that a case may hold.
        rest = b""
        for chunk in reply.iter_bytes():
            *lines, rest = (rest + chunk).split(b"\n")
            for event in (orjson.loads(line[6:]) for line in lines if line.startswith(b"data: ")):
                if "report" in event:
                    return Report.model_validate(event["report"])
                if "problem" in event:
                    raise HarnessError(plain(event["problem"]["detail"]))
                progress(event["progress"]["done"], event["progress"]["of"])
    raise HarnessError(f"{server.url} stopped before the evaluation ended", "see `eval show`")


async def _run_here(settings: Settings, order: "Order", progress: Progress) -> Report:
    from dd_harness.releases.runner import carry_out
    from dd_harness.server import serving_grants

    harness = build_harness(settings)
    try:
        caller = await _acting(settings, harness.snapshot.profile)
        async with serving_grants(harness, settings):
            try:
                return await carry_out(harness, settings, caller, order, progress)
            finally:
                await harness.lifetime.drain(0)
    finally:
        await harness.conductor.close(0)


async def _acting(settings: Settings, profile: Profile) -> Principal:
    return profile.with_roles(await local.signed_in(settings))


def _read(url: str | None, settings: Settings, name: str, beside: str | None = None) -> Report:
    name, beside = plain(name), beside and plain(beside)
    if server := Remote.writing(url, settings):
        path = path_of("evaluations", name)
        return Report.model_validate(server.get(path, {"beside": beside}))
    lives = local.lives(settings)
    if beside:
        return _reading(
            settings, lambda store, who: evaluations.compare(store, who, beside, name, lives)
        )
    report = _reading(settings, lambda store, who: evaluations.find(store, who, name, lives))
    if report.ended is None and lives is None and is_locked(settings.path("runs")):
        report.reasons.append("another command holds the ledger, and may still be running it")
    return report


def _listed(url: str | None, settings: Settings, limit: int) -> list[Report]:
    if server := Remote.writing(url, settings):
        items: list[Any] = server.get("/evaluations", {"limit": limit})["items"]
        return [Report.model_validate(item) for item in items]

    async def newest(store: Reader, viewer: Principal) -> list[Report]:
        found: list[Report] = []
        async with aclosing(
            evaluations.reports(store, viewer, lives=local.lives(settings))
        ) as reports:
            while len(found) < limit and (report := await anext(reports, None)):
                found.append(report)
        return found

    return _reading(settings, newest)


def _reading(settings: Settings, work: Callable[[Reader, Principal], Awaitable[T]]) -> T:
    profile = live_snapshot(settings).profile

    async def as_viewer(store: Reader) -> T:
        return await work(store, await _acting(settings, profile))

    return local.reading(settings, as_viewer)
