"""A workflow's steps as a graph: the templates that join them, their order and their picture."""

import difflib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from dd_harness.base.config import Mistake, Place
from dd_harness.domain import expressions
from dd_harness.domain.expressions import Unevaluable, evaluate, variables
from dd_harness.workflows.definition import Definition, Step
from dd_sdk.documents import DocumentError, Json, check_contract

_USE_OF_STEPS = re.compile(
    r"""(?<![\w.])(steps)\b(?:\s*\.\s*(\w+)\b(?!\s*\()(?:\.(\w+)\b(?!\s*\())?|\[["']([^"']*)["']\])?"""
    r"""|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)
"""The last two branches pass over text in quotes."""


def expressions_in(template: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    if isinstance(template, str):
        yield place, template
    elif isinstance(template, dict | list):
        for key, inner in template.items() if isinstance(template, dict) else enumerate(template):
            if key != "schema_class":
                yield from expressions_in(inner, (*place, key))


@lru_cache(maxsize=4096)
def steps_named(source: str) -> list[tuple[str | None, str | None]]:
    """Each step that an expression reads, with the field. A step of `None` may be any."""
    uses = _USE_OF_STEPS.finditer(source)
    return [(use[2] or use[4], use[3]) for use in uses if use[1]]


def uses(template: Any, variable: str) -> bool:
    return any(variable in variables(source) for _, source in expressions_in(template))


def fill(template: Any, facts: Json) -> Any:
    """Raises `Unevaluable`. A `schema_class` is a name, and stands as it is."""
    value = _filled(template, facts)
    try:
        check_contract(value)
    except DocumentError as error:
        raise Unevaluable(error.cause) from None
    return value


def fill_object(template: Any, facts: Json) -> Json:
    value = fill(template, facts)
    if not isinstance(value, dict):
        raise Unevaluable("it gave no object")
    return value


def is_true(source: str, facts: Json) -> bool:
    value = fill(source, facts)
    if not isinstance(value, bool):
        raise Unevaluable("it gave neither true nor false")
    return value


def _filled(template: Any, facts: Json) -> Any:
    if isinstance(template, dict):
        return {k: v if k == "schema_class" else _filled(v, facts) for k, v in template.items()}
    if isinstance(template, list):
        return [_filled(inner, facts) for inner in template]
    if not isinstance(template, str):
        return template
    read: Json = {}  # CEL copies all that it is given, and takes only so much
    for step, field in steps_named(template):
        if step is None:
            return evaluate(template, facts)
        wanted = {k: v for k, v in facts["steps"][step].items() if field in (k, None)}
        read[step] = read.get(step, {}) | wanted
    return evaluate(template, {**facts, "steps": read})


FIELDS = ("status", "payload", "evidence", "agent", "items")
"""What an expression may read of a step."""

_FACTS = ("input", "steps")


class Graph:
    """Raises `Mistake` for a cycle, or for a reference to what a step cannot have."""

    def __init__(self, definition: Definition, *, stored: bool = False) -> None:
        """One that is `stored` opens even with an expression too deep to run, whose step fails."""
        self.definition, self._stored = definition, stored
        self.steps: dict[str, Step] = {}
        self._places: dict[str, Place] = {}
        for position, step in enumerate(definition.steps):
            if self.steps.setdefault(step.id, step) is not step:
                cause = f"two steps have the id {step.id!r}; rename one"
                raise Mistake(cause, "steps", position, "id")
            self._places[step.id] = "steps", position
        for step in definition.steps:
            self._check_dependencies(step)
        self.ancestors: dict[str, set[str]] = {}
        for name in self._order():
            above = self.steps[name].waits_for
            self.ancestors[name] = set(above).union(*(self.ancestors[a] for a in above))
        for step in definition.steps:
            for place, template, known in _templates(step):
                self._check(template, (*self._places[step.id], *place), known, step.id)
        self._check(definition.output, ("output",), _FACTS, None)

    def _check_dependencies(self, step: Step) -> None:
        for key, names in (("needs", step.needs), ("after", step.after)):
            for position, name in enumerate(names):
                place = *self._places[step.id], key, position
                if name not in self.steps:
                    cause = f"{step.id!r} waits for {name!r}, which is no step"
                    raise Mistake(cause + nearest(name, self.steps), *place)
                if self.steps[name].optional and not step.optional:
                    cause = f"{step.id!r} cannot run once the optional {name!r} has failed"
                    raise Mistake(f"{cause}; make both optional, or neither", *place)

    def _order(self) -> list[str]:
        waits = {name: step.waits_for for name, step in self.steps.items()}
        try:
            return list(TopologicalSorter(waits).static_order())
        except CycleError as error:
            cycle = error.args[1]
            cause = f"these steps wait for each other: {' -> '.join(cycle)}"
            raise Mistake(cause, *self._places[cycle[0]]) from None

    def _check(self, template: Any, place: Place, known: tuple[str, ...], step: str | None) -> None:
        owner = repr(step) if step else "the output"
        for at, source in expressions_in(template, place):
            try:
                expressions.check(source, known)
            except ValueError as error:
                cause = f"the expression {source[:60]!r} of {owner} is wrong: {error}"
                if not isinstance(error, expressions.TooDeep):
                    cause += "; text needs quotes of its own: \"'text'\""
                    raise Mistake(cause, *at) from None
                if not self._stored:
                    raise Mistake(cause, *at) from None
            for name, field in steps_named(source):
                if name and name not in self.steps:
                    cause = f"{owner} reads {name!r}, which is no step"
                    raise Mistake(cause + nearest(name, self.steps), *at)
                if name and step and name not in self.ancestors[step]:
                    cause = f"{owner} reads {name!r} and does not wait for it; add it to needs"
                    raise Mistake(cause, *at)
                if field and field not in FIELDS:
                    cause = f"{owner} reads steps.{name}.{field}; a step has {', '.join(FIELDS)}"
                    raise Mistake(cause, *at)

    def mermaid(self) -> str:
        """Ids get a prefix, since Mermaid has words of its own, such as `end`."""
        lines, needed = ["flowchart TD", "    input([input])"], set[str]()
        for name, step in self.steps.items():
            label = "<br/>".join(_escaped(line) for line in (name, *_about(step)))
            lines.append(f'    s_{name}["{label}"]')
            needed.update(step.waits_for)
        lines.append("    output([output])")
        for name, step in self.steps.items():
            arrow = "-.->" if step.optional else "-->"
            arrow += f'|"{_escaped(step.when)}"|' if step.when else ""
            for source in [f"s_{above}" for above in step.waits_for] or ["input"]:
                lines.append(f"    {source} {arrow} s_{name}")
        lines += (f"    s_{name} --> output" for name in self.steps if name not in needed)
        return "\n".join(lines)


def nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _templates(step: Step) -> Iterator[tuple[Place, Any, tuple[str, ...]]]:
    own = (*_FACTS, "item") if step.each else _FACTS
    answered = *own, "payload", "evidence"
    yield ("when",), step.when, _FACTS
    yield ("each",), step.each, _FACTS
    yield ("input",), step.input, (*own, "findings", "previous")
    yield ("confidence",), step.confidence, answered
    if step.route:
        yield ("route", "goal"), step.route.goal, own
    if step.consensus:
        yield ("consensus", "choice"), step.consensus.choice, answered
    for position, verifier in enumerate(step.verify):
        yield ("verify", position, "holds"), verifier.holds, answered


def _about(step: Step) -> Iterator[str]:
    how = step.consensus.method if step.consensus else "pool" if step.pool else "route"
    names = ", ".join(member.name for member in step.members)
    yield names if step.agent or step.model else f"{how}: {names}"
    if step.each:
        yield f"each of {step.each}"
    gates = [name for name, limit in step.gates if limit is not None]
    if gates := gates + ["verification"] * bool(step.verify):
        yield f"gates: {', '.join(gates)}"
    if step.side_effect:
        yield "side effect"


def _escaped(text: str) -> str:
    plain = " ".join(text.split())
    return "".join(c if c.isalnum() or c in " _-.,:=()'!" else f"#{ord(c)};" for c in plain)
