"""`dd-harness eval`: measure the deployment's files on frozen cases."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import orjson
import typer

from dd_harness.base import http
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import replacing
from dd_harness.base.html import readable
from dd_harness.build import build_harness, live_snapshot
from dd_harness.cli.access import MAX_REPLY_BYTES, Access, Remote, path_of
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    plain,
    print_json,
    print_table,
    progress_bar,
    warn,
)
from dd_harness.domain.principal import Principal
from dd_harness.domain.profile import Profile
from dd_harness.ledger.runs_directory import is_locked
from dd_harness.ledger.store import Reader, Store
from dd_harness.releases import evaluations, report_formats
from dd_harness.releases.report import CaseResult, Report
from dd_harness.releases.runner import CONCURRENCY, MAX_CONCURRENCY, Order, Progress, carry_out

T = TypeVar("T")

app = Commands()
group = app.group("eval")


MAX_PRINTED = 10


def _writable(path: Path | None) -> Path | None:
    """Asked before the cases run, which may take long and cost money."""
    if path and (path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK))):
        raise ConfigError(path, None, "cannot be written", "name a file in a folder that exists")
    return path


Junit = Annotated[Path | None, typer.Option(help="Also write JUnit XML.", callback=_writable)]
Html = Annotated[Path | None, typer.Option(help="Also write an HTML page.", callback=_writable)]


@dataclass(frozen=True)
class Outputs:
    junit: Junit = None
    html: Html = None
    as_json: AsJson = False

    def give(self, report: Report) -> None:
        """Writes the files and prints the report. Exits 1 unless it passed."""
        for path, render in ((self.junit, report_formats.junit), (self.html, report_formats.page)):
            if path is None:
                continue
            try:
                with replacing(path) as file:
                    file.write(render(report))
            except OSError as error:
                raise ConfigError(path, None, f"cannot be written ({error.strerror})") from None
        # After the files, since a reader of the output may close its pipe early.
        if self.as_json:
            print_json(report.model_dump(mode="json"))
        else:
            print_report(report)
        if not report.passed:
            raise typer.Exit(1)


def print_report(report: Report) -> None:
    for name, said in report_formats.facts_of(report):
        print(f"{name:<12}{readable(said)}")
    if report.scenarios:
        print()
        print_table(*report_formats.table(report))
    _print_cases(report_formats.failures(report), "failed")
    _print_cases(report_formats.ended_at_admission(report), "ended at admission")
    if report.dataset.blind and report.cases is None:
        print("\nThe dataset is blind, so its cases are not shown.")
    print(f"\n{report_formats.verdict_line(report)}")
    for reason in report.reasons:
        print(f"  {readable(reason)}")


def _print_cases(cases: list[CaseResult], which: str) -> None:
    for case in cases[:MAX_PRINTED]:
        print(f"\n{report_formats.mark(case)} {readable(case.id)}")
        for line in filter(None, (case.input, *report_formats.remarks(case))):
            print(f"  {readable(line)}")
    if len(cases) > MAX_PRINTED:
        print(f"\n{len(cases) - MAX_PRINTED} more {which}; --json, --junit and --html list them.")


@group.command("run")
def run(
    at: Access,
    dataset: Annotated[str, typer.Argument(help="A YAML or JSONL file, or a name in evals_dir.")],
    baseline_agent: Annotated[
        str | None, typer.Option(help="The baseline, in place of the published release.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Cases at once.")
    ] = CONCURRENCY,
    *,
    outputs: Outputs,
) -> None:
    """Run a dataset on the files as they now are. Exit 1 unless it passes."""
    from dd_harness.releases.cases import SUFFIXES, load_dataset
    from dd_harness.transport.rest.operations import validated

    path = Path(dataset)
    is_file = path.suffix.lower() in SUFFIXES or path.name != dataset or path.is_file()
    given = {"baseline_agent": baseline_agent, "concurrency": concurrency}
    order = validated(Order, {"dataset": load_dataset(path) if is_file else dataset, **given})
    try:
        with progress_bar() as show:
            progress = partial(show, "Evaluating")
            if at.server:
                report = _run_there(at.server, order, progress)
            else:
                report = asyncio.run(_run_here(at, order, progress))
    except KeyboardInterrupt:
        warn("Interrupted. `dd-harness eval show` has what was measured.")
        raise typer.Exit(130) from None
    outputs.give(report)


@group.command("show")
def show(
    at: Access,
    evaluation: Annotated[str | None, typer.Argument(help="Default: the newest.")] = None,
    *,
    outputs: Outputs,
) -> None:
    """Show a stored evaluation. Exit 1 unless it passed."""
    if evaluation is None:
        if not (newest := _listed(at, 1)):
            raise HarnessError("there is no evaluation yet", "run one with `eval run`")
        evaluation = newest[0].id
    outputs.give(_read(at, evaluation))


@group.command("compare")
def compare(
    at: Access,
    before: Annotated[str, typer.Argument(help="The evaluation that is the baseline.")],
    after: Annotated[str, typer.Argument(help="The evaluation that is the candidate.")],
    *,
    outputs: Outputs,
) -> None:
    """Set two evaluations of one dataset side by side. Exit 1 unless the second passes."""
    outputs.give(_read(at, after, before))


@group.command("cancel")
def cancel(
    at: Access,
    evaluation: Annotated[str, typer.Argument(help="Its id, from `eval list`.")],
    as_json: AsJson = False,
) -> None:
    """Stop an evaluation that is running, and show what it measured."""
    name = plain(evaluation)

    async def here(store: Store) -> Report:
        snapshot = await asyncio.to_thread(live_snapshot, at.settings)
        return await evaluations.cancel(store, await _acting(at, snapshot.profile), name, at.lives)

    report = Report.model_validate(at.post(path_of("evaluations", name, "cancel"), here=here))
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print_report(report)


@group.command("list")
def list_(
    at: Access,
    limit: Annotated[int, typer.Option(min=1, max=100, help="How many.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List evaluations, newest first."""
    reports = _listed(at, limit)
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


def _run_there(server: Remote, order: Order, progress: Progress) -> Report:
    async def followed(reply: http.Response) -> Report:
        async with aclosing(http.sse_data(reply, MAX_REPLY_BYTES)) as events:
            async for data in events:
                if "report" in (event := orjson.loads(data)):
                    return Report.model_validate(event["report"])
                if "problem" in event:
                    raise HarnessError(plain(event["problem"]["detail"]))
                progress(event["progress"]["done"], event["progress"]["of"])
        raise HarnessError(f"{server.url} stopped before the evaluation ended", "see `eval show`")

    body = order.model_dump(mode="json", exclude_defaults=True) | {"stream": True}
    return server.send("POST", "/evaluations", body, followed)


async def _run_here(at: Access, order: Order, progress: Progress) -> Report:
    from dd_harness.server import serving_grants

    settings = at.settings
    harness = build_harness(settings)
    try:
        caller = await _acting(at, harness.snapshot.profile)
        async with serving_grants(harness, settings):
            try:
                return await carry_out(harness, settings, caller, order, progress)
            finally:
                await harness.lifetime.drain(0)
    finally:
        await harness.conductor.close(0)


async def _acting(at: Access, profile: Profile) -> Principal:
    return profile.with_roles(await at.signed_in())


def _read(at: Access, name: str, beside: str | None = None) -> Report:
    name, beside = plain(name), beside and plain(beside)
    if server := at.server:
        path = path_of("evaluations", name)
        return Report.model_validate(server.get(path, {"beside": beside}))
    lives = at.lives
    if beside:
        return _reading(at, lambda store, who: evaluations.compare(store, who, beside, name, lives))
    report = _reading(at, lambda store, who: evaluations.find(store, who, name, lives))
    if report.ended is None and lives is None and is_locked(at.settings.path("runs")):
        report.reasons.append("another command holds the ledger, and may still be running it")
    return report


def _listed(at: Access, limit: int) -> list[Report]:
    if server := at.server:
        page = server.get("/evaluations", {"limit": limit})
        items: list[Any] = page["items"]
        while page["next"] and len(items) < limit:
            page = server.get("/evaluations", {"limit": limit - len(items), "cursor": page["next"]})
            items += page["items"]
        return [Report.model_validate(item) for item in items]

    async def newest(store: Reader, viewer: Principal) -> list[Report]:
        found: list[Report] = []
        async with aclosing(evaluations.reports(store, viewer, lives=at.lives)) as reports:
            while len(found) < limit and (report := await anext(reports, None)):
                found.append(report)
        return found

    return _reading(at, newest)


def _reading(at: Access, work: Callable[[Reader, Principal], Awaitable[T]]) -> T:
    profile = live_snapshot(at.settings).profile

    async def as_viewer(store: Reader) -> T:
        return await work(store, await _acting(at, profile))

    return at.read(as_viewer)
