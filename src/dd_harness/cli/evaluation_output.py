"""An evaluation's report, on the terminal and in files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from dd_harness.base.errors import ConfigError
from dd_harness.base.files import replacing
from dd_harness.cli.shared import AsJson, print_json, print_table
from dd_harness.releases import report_formats
from dd_harness.releases.report import CaseResult, Report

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
        """Exits 1 unless it passed."""
        from dd_harness.releases.report_formats import junit, page

        for path, render in ((self.junit, junit), (self.html, page)):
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
        print(f"{name:<12}{report_formats.readable(said)}")
    if report.scenarios:
        print()
        print_table(*report_formats.table(report))
    _print_cases(report_formats.failures(report), "failed")
    _print_cases(report_formats.ended_at_admission(report), "ended at admission")
    if report.dataset.blind and report.cases is None:
        print("\nThe dataset is blind, so its cases are not shown.")
    print(f"\n{report_formats.verdict_line(report)}")
    for reason in report.reasons:
        print(f"  {report_formats.readable(reason)}")


def _print_cases(cases: list[CaseResult], which: str) -> None:
    for case in cases[:MAX_PRINTED]:
        print(f"\n{report_formats.mark(case)} {report_formats.readable(case.id)}")
        for line in filter(None, (case.input, *report_formats.remarks(case))):
            print(f"  {report_formats.readable(line)}")
    if len(cases) > MAX_PRINTED:
        print(f"\n{len(cases) - MAX_PRINTED} more {which}; --json, --junit and --html list them.")
