"""What the commands have in common: how they are declared, their options, and how they print."""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, TypeVar

import orjson
import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import replacing
from dd_harness.domain.attachments import without_bytes

if TYPE_CHECKING:
    from pydantic import BaseModel

    from dd_harness.settings import Settings
    from dd_sdk.documents import Json

Model = TypeVar("Model", bound="BaseModel")
Command = TypeVar("Command", bound=Callable[..., Any])
Lines = Iterable[tuple[str, object]]
"""Labels with their values."""

Config = Annotated[
    Path | None, typer.Option("--config", help="A harness.yaml. Default: $DD_CONFIG.")
]
Url = Annotated[
    str | None, typer.Option("--url", help="Act through a running server, with $DD_TOKEN.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's id, whole or short.")]
Reason = Annotated[str, typer.Option(help="Why. It is recorded.")]
Limit = Annotated[int, typer.Option(help="How many to show, up to 200.")]
Cursor = Annotated[str | None, typer.Option(help="Go on where a list ended.")]
Since = Annotated[str | None, typer.Option(help="At or after this date or time (UTC).")]
Until = Annotated[str | None, typer.Option(help="Before this date or time (UTC).")]
Agent = Annotated[str | None, typer.Option(help="Only for this agent.")]
Out = Annotated[Path | None, typer.Option(help="A file. Default: standard output.")]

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


class Commands(typer.Typer):
    """Commands that share options: a parameter whose type is a dataclass stands for its fields."""

    def command(self, name: str | None = None, **settings: Any) -> Callable[[Command], Command]:
        declare = super().command(name, **settings)

        def declared(command: Command) -> Command:
            declare(_with_fields_as_options(command))
            return command

        return declared

    def group(self, name: str, help: str | None = None) -> "Commands":
        """Subcommands. A group at the top level takes its help from `COMMANDS`."""
        group = Commands(help=help, no_args_is_help=True)
        self.add_typer(group, name=name)
        return group


def _with_fields_as_options(command: Callable[..., None]) -> Callable[..., None]:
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
    flat.sort(key=lambda option: option.name in ("url", "as_json", "config"))  # last in the help
    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {option.name: option.annotation for option in flat}
    return gathered


def settings_from(config: Path | None) -> "Settings":
    from dd_harness.settings import Settings  # `--help` does without it

    return Settings.from_env(config=config or _leading_config)


def from_options(model: "type[Model]", options: "Json") -> "Model":
    """The model of those of a command's options that are named like its fields."""
    from pydantic import ValidationError  # `--help` does without it

    try:
        return model.model_validate({n: options[n] for n in model.model_fields if n in options})
    except ValidationError as error:
        first = error.errors()[0]
        option = "".join(f"--{name}: " for name in first["loc"][:1]).replace("--run:", "RUN:")
        raise HarnessError(option + first["msg"].removeprefix("Value error, ")) from None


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


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with replacing(folder / name, durable=False) as file:
                file.write(content)
    except OSError as error:
        cause = f"{error.filename or folder} cannot be written ({error.strerror})"
        raise HarnessError(cause, "choose another folder") from None


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """Gives `show(step, done, total)`, which draws on a terminal and nowhere else."""
    if not sys.stderr.isatty():
        yield lambda step, done, total: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console, on_terminal = Console(stderr=True), sys.stdout.isatty()
    with Progress(*columns, console=console, transient=True, redirect_stdout=on_terminal) as bar:
        task = functools.cache(lambda step: bar.add_task(step, total=None))
        yield lambda step, done, total: bar.update(task(step), completed=done, total=total)


def plain(value: object) -> str:
    """The text with its control characters escaped, so that a terminal obeys nothing in it."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(value))


def one_line(text: str) -> str:
    """Escapes line feeds too, so that a name cannot pass for a line of the command's own."""
    return plain(text).replace("\n", "\\n")


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def when(stamp: str) -> str:
    return stamp[:19].replace("T", " ")


def party(named: "Json | None") -> str:
    if named is None:
        return "(erased)"
    via = f" through {party(named['via'])}" if named.get("via") else ""
    return f"{named['name']} ({named['principal_id']}, {named['assurance']}){via}"


def as_text(value: object, indent: int | None = 2) -> str:
    """JSON for people, so with the sizes of files and not their bytes."""
    return json.dumps(without_bytes(value), indent=indent, ensure_ascii=False)


def labelled(lines: Lines, width: int = 11) -> Iterator[str]:
    """The labels in a column of at least this width. A label with no value is left out."""
    shown = [(label, value) for label, value in lines if value]
    width = max([width, *(len(label) + 1 for label, _ in shown)])
    for label, value in shown:
        text = value if isinstance(value, str) else as_text(value)
        yield label.ljust(width) + text.replace("\n", "\n" + " " * width)


def warn(text: object) -> None:
    """Prints to standard error, for people, beside output that a program may be reading."""
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(orjson.dumps(value, option=orjson.OPT_INDENT_2) + b"\n")
    sys.stdout.flush()


def print_result(document: Any, as_json: bool, lines: Iterable[str]) -> None:
    """The document for programs, or the lines for people."""
    if as_json:
        print_json(document)
    else:
        for line in lines:
            print(plain(line))


def print_lines(document: Any, as_json: bool, lines: Lines) -> None:
    print_result(document, as_json, labelled(lines))


def print_page(
    page: "Json",
    as_json: bool,
    empty: str,
    headings: Sequence[str],
    row: Callable[["Json"], Sequence[object]],
) -> None:
    if as_json:
        print_json(page)
    elif page["items"]:
        print_table(headings, map(row, page["items"]))
        if page.get("next"):
            warn(f"there are more: add --cursor {page['next']}")
    else:
        warn(empty)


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
