"""What the commands have in common: their options, and how they print."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import orjson
import typer

from dd_harness.base.errors import ConfigError
from dd_harness.base.files import replacing

if TYPE_CHECKING:
    from dd_harness.settings import Settings


Config = Annotated[
    Path | None, typer.Option("--config", help="A harness.yaml. Default: $DD_CONFIG.")
]
Url = Annotated[
    str | None, typer.Option("--url", help="Act through a running server, with $DD_TOKEN.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]

_COLOURS = {"✓": "green", "!": "yellow", "✗": "red"}

_leading_config: Path | None = None


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # the other commands start faster without it

        print(f"dd-harness {version('dd-harness')}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True),
]


def leading_options(config: Config = None, version: Version = False) -> None:
    """Lets `--config` stand before the command as well as after it."""
    global _leading_config
    _leading_config = config


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Lets commands share options: a parameter whose type is a dataclass stands for its fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(one.annotation).parameters
        for name, one in own.items()
        if isinstance(one.annotation, type) and is_dataclass(one.annotation)
    }

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        for name, fields in groups.items():
            given[name] = own[name].annotation(**{field: given.pop(field) for field in fields})
        command(**given)

    flat = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, one in own.items()
        for option in groups.get(name, {name: one}).values()
    ]
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {option.name: option.annotation for option in flat}
    return gathered


def settings_from(config: Path | None) -> "Settings":
    from dd_harness.settings import Settings  # `--help` does without it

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


def print_marked(mark: str, text: str) -> None:
    """A tick, a cross or a warning, in whatever the terminal can show."""
    encoding = sys.stdout.encoding
    shown = mark if encoding.lower().startswith("utf") else {"✓": "+", "✗": "x"}.get(mark, mark)
    text = plain(text).encode(encoding, "backslashreplace").decode(encoding)
    typer.echo(f"{typer.style(shown, fg=_COLOURS[mark], bold=True)} {text}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are text, never markup. In a pipe no cell is wrapped or cut."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
