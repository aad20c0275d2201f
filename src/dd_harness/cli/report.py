"""`dd-harness report`: sums up a period for an auditor."""

from pathlib import Path
from typing import Annotated

import typer

from dd_harness.audit import report_page
from dd_harness.audit.report import Period, report
from dd_harness.cli.access import Access
from dd_harness.cli.shared import (
    AsJson,
    Commands,
    Since,
    Until,
    from_options,
    output_file,
    print_json,
    print_table,
    warn,
)

app = Commands()


@app.command("report")
def sum_up(
    at: Access,
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
    csv: Annotated[Path | None, typer.Option(help="Write it to this CSV file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write it to this page, with charts.")] = None,
) -> None:
    period = from_options(Period, {"since": since, "until": until})
    found = at.get("/report", period.model_dump(), lambda store: report(store, None, period))
    for path, render in ((csv, report_page.as_csv), (html, report_page.as_html)):
        if path:
            with output_file(path) as file:
                file.write(render(found))
            warn(f"wrote {path}")
    if as_json:
        print_json(found)
    elif not (csv or html):
        print(report_page.title(found))
        for name, headings, rows in report_page.tables(found):
            print(f"\n{name}")
            print_table([heading.upper() for heading in headings], rows)
