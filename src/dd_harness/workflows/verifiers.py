"""What verifiers find in an answer. A verifier that cannot run objects."""

import logging
import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cache
from importlib.metadata import entry_points
from itertools import islice

from dd_harness.policy.expressions import Unevaluable
from dd_harness.workflows.definition import Verifier
from dd_harness.workflows.mapping import is_true
from dd_sdk.documents import Json

GROUP = "dd_harness.verifiers"
MAX_FINDINGS = 10
"""Of one verifier."""
MAX_FINDING_LENGTH = 1000

_VERDICT = re.compile(r"\W*(pass|object)\b(?!\s*[/?])\W*(.*)", re.IGNORECASE | re.DOTALL)

log = logging.getLogger(__name__)


def by_schema(verifier: Verifier, payload: Json) -> list[str]:
    return [f"{f.pointer('/payload')}: {f.message}" for f in verifier.compiled.faults(payload)]


def by_predicate(source: str, finding: str | None, facts: Json) -> list[str]:
    try:
        return [] if is_true(source, facts) else [finding or f"this must hold: {source}"]
    except Unevaluable as error:
        return [finding or f"this could not be evaluated ({error}): {source}"]


def by_judge(payload: Json) -> list[str]:
    """A judge answers as a guard does. Anything but a clear pass is an objection."""
    said = _VERDICT.match(str(payload.get("verdict", payload.get("message_text", ""))))
    if said is None:
        return ["the judge gave no verdict"]
    if said[1].lower() == "pass":
        return []
    reasons = payload.get("findings") or payload.get("reason") or said[2] or "the judge objected"
    return _bounded(reasons if isinstance(reasons, list) else [reasons])


def by_function(name: str, payload: Json, sent: Json) -> list[str]:
    try:
        found = installed(name)(deepcopy(payload), deepcopy(sent))
        return _bounded([found] if isinstance(found, str) else () if found is None else found)
    except Exception:
        log.exception("the verifier %r failed", name)
        return [f"the verifier {name!r} could not run"]


@cache
def installed(name: str) -> Callable[[Json, Json], Iterable[str] | None]:
    """Raises `LookupError`."""
    for point in entry_points(group=GROUP, name=name):
        try:
            function: Callable[[Json, Json], Iterable[str] | None] = point.load()
        except Exception as error:
            raise LookupError(f"the verifier {name!r} cannot be loaded ({error!r})") from None
        return function
    raise LookupError(f"no installed package has the entry point {name!r} in {GROUP}")


def _bounded(findings: Iterable[object]) -> list[str]:
    return [str(finding)[:MAX_FINDING_LENGTH] for finding in islice(findings, MAX_FINDINGS)]
