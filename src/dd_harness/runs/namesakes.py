"""Finds whom an id that matches nobody could have meant."""

import re
from difflib import SequenceMatcher

from dd_harness.identity.principal import Principal
from dd_harness.runs import listing
from dd_harness.runs.record import Record
from dd_harness.store.protocol import Query, Reader

MAX_OFFERED = 10
_LIKE_ENOUGH = 0.75
_COMPARED = 200
"""Characters. Comparing is quadratic."""


async def namesakes(store: Reader, given: str, tenant: str | None) -> list[Principal]:
    """Principals with an id or name like `given`, the likest first. `tenant` is a pseudonym."""
    met: set[str] = set()
    found: list[tuple[float, Principal]] = []
    async for row in listing.rows(store, Query(tenant=tenant, erased=False)):
        if row.owner not in met:
            met.add(row.owner)
            record = await Record.load(store, row.id)
            if record and (stored := record.opening.get("principal")):
                one = Principal.restored(stored)
                if not one.evaluation and (likeness := _likeness(given, one)) >= _LIKE_ENOUGH:
                    found.append((likeness, one))
    found.sort(key=lambda pair: -pair[0])
    return [one for _, one in found[:MAX_OFFERED]]


def described(one: Principal, tenant: str) -> str:
    """With all that must be given to choose them, by someone who acts in `tenant`."""
    notes = [one.name] if one.name != one.id else []
    notes += [f"with the app {one.via.id!r}"] if one.via else []
    notes += [f"in the tenant {one.tenant!r}"] if one.tenant != tenant else []
    return repr(one.id) + (f" ({', '.join(notes)})" if notes else "")


def _likeness(given: str, one: Principal) -> float:
    """The issuer's part of an id is left out, or everyone would be like everyone."""
    given, whole, name = given.strip().casefold(), one.id.casefold(), one.name.casefold()
    ours, theirs = (re.split("[/:#|]", text.rstrip("/"))[-1] for text in (given, whole))
    ratios = (
        SequenceMatcher(None, ours[:_COMPARED], t[:_COMPARED]).ratio() for t in (theirs, name)
    )
    return max(*ratios, _LIKE_ENOUGH if given in whole or given in name else 0)
