"""Prints docs/reference.md from the code: keys, commands, routes, problem types and rules."""

import ast
import asyncio
import importlib
import inspect
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from dd_harness import Principal, Settings, checks
from dd_harness.base.config import Section
from dd_harness.base.problems import PROBLEMS
from dd_harness.cli import COMMANDS
from dd_harness.cli.schemas import FILES, field_notes
from dd_harness.domain.principal import Asserted
from dd_harness.server import build_app
from dd_harness.settings import variable
from dd_harness.sources.pins import Reading
from dd_harness.testing.kit import make_harness
from dd_harness.transport.http import Site
from dd_harness.transport.rest.operations import Operation, operations

INTRODUCTION = """# Reference

`make reference` writes this page from the code. A key that ends in `_s` is in seconds. A secret is
written as `{env: NAME}` or `{file: PATH}`, never in the file itself.
"""
_RULE = re.compile(r"([A-Z]\d(?:, [A-Z]\d)*): (.+)")


def table(headings: str, rows: Iterable[Iterable[str]]) -> str:
    lines = [headings.split(", "), ["---"] * len(headings.split(", ")), *rows]
    return "".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |\n" for row in lines)


def parts_of(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in get_args(annotation):
        yield from parts_of(part)


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, bool | int | float):
        return f"`{str(value).lower().removesuffix('.0')}`"
    if not value or isinstance(value, Section | dict):
        return ""
    return f"`[{', '.join(value)}]`" if isinstance(value, tuple) else f"`{value}`"


def keys(model: type[Section], above: str, shown: set[type]) -> Iterator[list[str]]:
    """A kind of section is laid out where it first stands."""
    notes = dict(field_notes(model))
    for name, field in sorted(model.model_fields.items(), key=lambda it: not it[1].is_required()):
        parts, note = list(parts_of(field.annotation)), notes[name]
        if model is Settings and variable(name) != f"DD_{name.upper()}":
            note += f" Its variable is `{variable(name)}`."
        if choices := [f"`{c}`" for p in parts if get_origin(p) is Literal for c in get_args(p)]:
            note += (
                f" {'Keys' if get_origin(parts[0]) is dict else 'Values'}: {', '.join(choices)}."
            )
        for limit in field.metadata:
            if most := getattr(limit, "le", None) or getattr(limit, "max_length", None):
                unit = " characters" if field.annotation in (str, str | None) else ""
                note += f" At most {most:,.0f}{unit}."
        yield [f"`{above}{name}`", default_of(field), note]
        for part in parts:
            if inspect.isclass(part) and issubclass(part, Section) and part not in shown:
                shown.add(part)
                each = {dict: ".NAME", tuple: "[]", list: "[]"}.get(get_origin(parts[0]), "")
                yield from keys(part, f"{above}{name}{each}.", shown)


def commands() -> Iterator[list[str]]:
    def below(command: Any, words: str, summary: str = "") -> Iterator[list[str]]:
        group = getattr(command, "commands", {})
        given = [p.name.upper() for p in command.params if p.param_type_name == "argument"]
        options = [f"`{p.opts[0]}`" for p in command.params if p.param_type_name == "option"]
        does = " ".join((command.help or summary).partition("\n\n")[0].split())
        if options or not group:
            yield [f"`{' '.join([words, *given])}`", does, " ".join(options)]
        for name, one in group.items():
            yield from below(one, f"{words} {name}")

    for name, (module, summary) in COMMANDS.items():
        app = importlib.import_module(f"dd_harness.cli.{module}").app
        yield from below(typer.main.get_group(app).commands[name], name, summary)


async def declared_routes() -> list[Operation]:
    with tempfile.TemporaryDirectory() as folder:
        harness = make_harness(Path(folder))
        async with harness.conductor:
            site = Site(harness, Asserted(Principal("p", "p")), "http://h", Settings())
            return operations(build_app(site).routes)


def routes() -> Iterator[list[str]]:
    for route in sorted(asyncio.run(declared_routes()), key=lambda route: route.path):
        anyone = {"public": "anyone", "principal": "any principal"}
        who = anyone.get(route.who) or ", ".join(sorted(route.who))
        takes = [
            f"`{n}`" for model in (route.query, route.body) if model for n in model.model_fields
        ]
        yield [f"`{route.method} {route.path_format}`", route.summary, who, " ".join(takes)]


def problems() -> Iterator[list[str]]:
    for slug, kind in sorted(PROBLEMS.items()):
        result = f"task {kind.state}" if kind.state else f"HTTP {kind.http}, JSON-RPC {kind.rpc}"
        yield [f"`{slug}`", kind.title, result, "yes" if kind.retryable else ""]


def rules() -> Iterator[list[str]]:
    """The first line of a rule's docstring is its id and what it asks."""
    for file in Path(checks.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            described = isinstance(node, ast.FunctionDef) and ast.get_docstring(node)
            if rule := _RULE.match(described or ""):
                yield [rule[1], rule[2][0].upper() + rule[2][1:]]


def sections() -> Iterator[str]:
    yield INTRODUCTION
    shown: set[type] = {Reading}
    for name, model in FILES.items():
        yield "## The profile\n" if name == "profile" else f"## {name}.yaml\n"
        if model is Settings:
            yield "Each key is also a variable: `DD_` and the key in capitals.\n"
        yield table("Key, Default, Meaning", keys(model, "", shown))
    yield "## Commands\n\n`dd-harness COMMAND --help` describes the options.\n"
    yield table("Command, Does, Options", commands())
    yield "## REST routes\n\n`GET /openapi.json` describes their parameters and replies.\n"
    yield table("Route, Does, For, Takes", routes())
    yield "## Problem types\n\nA problem's `type` is `/problems/` and its slug.\n"
    yield table("Slug, Means, Result, Retryable", problems())
    yield "## Rules on answers\n"
    yield table("Rule, Holds when", sorted(rules()))


if __name__ == "__main__":
    print("\n".join(sections()), end="")
