"""Nobody approves, publishes or verifies their own work. This is the one place that says so."""

from collections.abc import Iterator
from typing import Literal
from urllib.parse import unquote

from dd_harness.base.errors import Refused
from dd_harness.domain.principal import Principal

Assurance = Literal["proven", "asserted"]

OWN_WORK = "nobody decides on their own work; another person must"


def second_person(actor: Principal, role: str, *authors: Principal) -> Assurance:
    """Raise `Refused` unless the actor may judge the authors' work; else say how sure that is.

    Where anyone's identity is only asserted, one person could have been both: `asserted`.
    """
    own = set(_names(actor))
    if any(name in own for author in authors for name in _names(author)):
        raise Refused("own-work", OWN_WORK)
    if role not in actor.roles:
        raise Refused("forbidden", f"this needs the role {role}")
    if actor.kind == "service":
        raise Refused("forbidden", "a program signed in as itself is not a second person")
    everyone = (actor, *authors)
    return "proven" if all(one.assurance == "authenticated" for one in everyone) else "asserted"


def _names(principal: Principal) -> Iterator[str]:
    """An app may name its user by the whole id or by the subject alone, so both are compared."""
    whole = principal.id.strip().rstrip("/")
    yield from (whole.casefold(), unquote(whole.rpartition("/")[2]).casefold())
    if principal.via:
        yield from _names(principal.via)
