"""Finds repositories and licences in the pinned sources."""

from collections.abc import Iterable

from dd_harness.errors import Refused
from dd_harness.identity.principal import Principal
from dd_harness.sources.library import Sources
from dd_harness.sources.table import Source
from dd_sdk.documents import Json

OFFERED = 5


def repository(sources: Sources, caller: Principal, given: str) -> Json:
    """The record with this re3data id, from the last source pinned that holds it."""
    usable = _usable(sources, caller)
    wanted = given.strip().rstrip("/").rpartition("/")[2].lower()  # its page's URL will do
    if wanted.startswith("r3d") and wanted[3:].isdigit():
        for source in usable:
            if found := source.get(wanted):
                return {
                    "re3data": wanted,
                    "name": _name(found.content) or wanted,
                    "snapshot_ref": source.pin.snapshot_refs[0],
                    "content_hash": found.content_hash,
                }
    hits = (hit for source in _named(usable, "re3data") for hit in source.search(given, OFFERED))
    near = list({h.source_id: f"{h.source_id} ({_name(h.content)})" for h in hits}.values())
    remedy = f"did you mean {' or '.join(near[:OFFERED])}?" if near else "pin a copy that does"
    raise Refused("invalid-params", f"no pinned source holds the re3data id {given!r}; {remedy}")


def licence(sources: Sources, caller: Principal, given: str) -> str:
    """The SPDX id in its own spelling. Where no SPDX list is pinned, the text as it is."""
    lists = _named(_usable(sources, caller), "spdx")
    if not lists or given.startswith("LicenseRef-") or any(each.get(given) for each in lists):
        return given
    for record in (record for each in lists for record in each.records()):
        if record.source_id.lower() == given.lower():
            return record.source_id
    near = ", ".join(hit.source_id for hit in lists[0].search(given, OFFERED))
    remedy = f"give one{f', such as {near},' if near else ''} or LicenseRef-NAME for your own terms"
    raise Refused("invalid-params", f"the licence {given[:80]!r} is not an SPDX id; {remedy}")


def _usable(sources: Sources, caller: Principal) -> list[Source]:
    own = sources.of_tenant(caller.tenant)
    return [s for s in own if s.pin.scope is None or s.pin.scope in caller.scopes][::-1]


def _named(sources: Iterable[Source], prefix: str) -> list[Source]:
    return [s for s in sources if any(ref.startswith(prefix) for ref in s.pin.snapshot_refs)]


def _name(record: Json) -> str:
    """The registry's list says `name`, and a full record `repositoryName`."""
    name = record.get("name") or record.get("repositoryName") or ""
    return str(name.get("text", "") if isinstance(name, dict) else name)[:300]
