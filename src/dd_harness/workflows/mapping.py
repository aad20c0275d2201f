"""Templates: a CEL expression, or lists and mappings whose leaves are expressions."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from dd_harness.config import Place
from dd_harness.policy.expressions import Unevaluable, evaluate, variables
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
