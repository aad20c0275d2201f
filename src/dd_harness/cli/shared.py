"""What the commands have in common: their options, and how they print."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import orjson
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dd_harness.errors import ConfigError
from dd_harness.files import replacing
from dd_harness.settings import Settings

Config = Annotated[
    Path | None, typer.Option("--config", help="A harness.yaml. Default: $DD_CONFIG.")
]
Url = Annotated[
    str | None, typer.Option("--url", help="Act through a running server, with $DD_TOKEN.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]

_leading_config: Path | None = None


def leading_options(config: Config = None) -> None:
    """Lets `--config` stand before the command as well as after it."""
    global _leading_config
    _leading_config = config


def settings_from(config: Path | None) -> Settings:
    return Settings.from_env(config=config or _leading_config)


@contextmanager
def output_file(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        with replacing(path, mode=0o600) as file:
            yield file
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it names no file")
        raise ConfigError(path, None, f"cannot be written ({cause})") from None


def plain(value: object) -> str:
    """Others' text with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_INDENT_2) + b"\n")
    sys.stdout.flush()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are text, never markup. In a pipe no cell is wrapped or cut."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
