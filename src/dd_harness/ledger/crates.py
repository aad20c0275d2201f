"""A run as a Process Run Crate 0.5, over RO-Crate 1.1: describing, packing, storing, unpacking.

`zipfile` makes no such promise between versions and platforms, and takes several times as long.

A crate is a function of the ledger entry that holds the run's envelope and of those before it.
Nothing in it may depend on the clock, the signing key, the settings or a later entry.
"""

import asyncio
import hashlib
import io
import logging
import os
import re
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from weakref import WeakKeyDictionary

import orjson

from dd_harness.base.cached import until_erasure
from dd_harness.base.errors import HarnessError, Refused
from dd_harness.base.files import PRIVATE, private_directory, replacing
from dd_harness.base.jobs import Background
from dd_harness.base.room import aside
from dd_harness.ledger.activity import Activity, activities
from dd_harness.ledger.kinds import ERASURE
from dd_harness.ledger.record import Record
from dd_harness.ledger.runs_directory import crate_path
from dd_harness.ledger.store import Query, Reader
from dd_harness.ledger.view import View
from dd_sdk.documents import Json

_COMMON = struct.Struct("<5H3I2H")  # the fields that a local header and the directory share
_DIRECTORY_TAIL = struct.Struct("<3H2I")
_END = struct.Struct("<4H2IH")
_VERSION, _STORED, _FIRST_OF_1980 = 20, 0, (0, 0x21)
_MADE_ON_UNIX, _PLAIN_FILE = b"\x14\x03", 0o100644 << 16


def pack(files: Mapping[str, bytes]) -> bytes:
    """Uncompressed, since zlib's output differs between its builds. Names are ASCII."""
    members: list[bytes] = []
    directory, offset = b"", 0
    for name, content in files.items():
        encoded, sizes = name.encode("ascii"), (len(content), len(content))
        common = _COMMON.pack(
            _VERSION, 0, _STORED, *_FIRST_OF_1980, zlib.crc32(content), *sizes, len(encoded), 0
        )
        where = _DIRECTORY_TAIL.pack(0, 0, 0, _PLAIN_FILE, offset)
        directory += b"PK\x01\x02" + _MADE_ON_UNIX + common + where + encoded
        header = b"PK\x03\x04" + common + encoded
        members += header, content
        offset += len(header) + len(content)
    end = _END.pack(0, 0, len(files), len(files), len(directory), offset, 0)
    return b"".join((*members, directory, b"PK\x05\x06", end))


METADATA = "ro-crate-metadata.json"
PROFILE = "https://w3id.org/ro/wfrun/process/0.5"

_CONTEXT = [
    "https://w3id.org/ro/crate/1.1/context",
    "https://w3id.org/ro/terms/workflow-run/context",
]
_FILES = {
    "request.json": "The request",
    "envelope.json": "The envelope: outcome, payload, evidence and checks",
    "reply.json": "The agent's messages and artifacts, as released",
    "trace.json": "The trace",
}
_AGENTS = {"person": "Person", "accountable_role": "Organization", "service": "SoftwareApplication"}
# Only what no JSON-LD reader would rewrite, or take for a term of the context or another entity.
_WEB_ID = re.compile(r"https?://[a-z0-9.-]+(:\d+)?(/(?!\.)([\w.~@+=-]|%[0-9A-F]{2})+)+", re.ASCII)


def zipped(seen: View) -> bytes:
    """The crate as one zip. Raises `Refused` for a run that has none."""
    return pack(_files(seen))


def _files(seen: View) -> dict[str, bytes]:
    """The crate's files by name. It is the caller's view, whoever asks."""
    seen = seen.as_caller()
    if seen.erased:
        raise Refused("not-found", "the run was erased, and its crate with it")
    if seen.document is None:
        raise Refused("not-found", "the run is under way, and has no crate until it answers")
    # In its canonical form, the file's SHA-256 is the `envelope_hash` of the receipt.
    envelope, envelope_hash = seen.canonical_envelope()
    data = {"request.json": _json(seen.request), "envelope.json": envelope}
    if seen.output:
        data["reply.json"] = _json(seen.output.stored())
    data["trace.json"] = _json({"trace_id": seen.trace_id, "spans": seen.spans})
    parts = {
        name: _file(name, content, envelope_hash if content is envelope else None)
        for name, content in data.items()
    }
    described = {"@context": _CONTEXT, "@graph": _graph(seen, seen.document, parts)}
    return {METADATA: orjson.dumps(described, option=orjson.OPT_INDENT_2), **data}


def _graph(seen: View, envelope: Json, parts: dict[str, Json]) -> list[Json]:
    who, agent, profile = _who(envelope["acting_for"]), _agent(envelope), _profile(envelope)
    cited = _cited(envelope)
    if cited:
        parts["envelope.json"]["citation"] = _links(*cited)
    results = _tool_results(envelope)
    action = _action(seen, envelope) | {
        "agent": _link(who),
        "instrument": _link(agent),
        "object": _links(parts["request.json"], profile, *cited, *results.values()),
        "result": [{"@id": name} for name in ("envelope.json", "reply.json") if name in parts],
        "subjectOf": _link(parts["trace.json"]),
    }
    calls, within = list[Json](), dict[str, Json]()
    for number, one in enumerate(activities(seen.spans), 1):
        call, *others = _call(f"#call/{number}", one, results.get(f"invocation:{one.run}"))
        calls.append(call | {"agent": _link(agent), "isPartOf": _link(action)})
        within |= {entity["@id"]: entity for entity in others}
    if usage := envelope.get("usage"):
        used = list(_used("#usage", usage["input_tokens"], usage["output_tokens"], usage["cost"]))
        action["resourceUsage"] = _links(*used)
        within |= {entity["@id"]: entity for entity in used}
    terms = {
        "@id": "#terms",
        "@type": "CreativeWork",
        "name": "No licence is granted",
        "description": "The request, the answer and the cited records keep their owners' terms.",
    }
    followed = {"@id": PROFILE, "@type": "CreativeWork", "name": "Process Run Crate"}
    root = {
        "@id": "./",
        "@type": "Dataset",
        "conformsTo": _link(followed),
        "identifier": seen.id,
        "name": f"Run {seen.id} of {seen.agent_id}",
        "description": f"A call to {seen.agent_id}, governed under {profile['name']}.",
        "datePublished": _time(str(seen.answered)),
        "license": _link(terms),
        "hasPart": _links(*parts.values()),
        "mentions": _links(action, *calls) if calls else _link(action),
    }
    descriptor = {
        "@id": METADATA,
        "@type": "CreativeWork",
        "conformsTo": {"@id": "https://w3id.org/ro/crate/1.1"},
        "about": _link(root),
    }
    context = [who, agent, profile, *cited, terms, followed | {"version": "0.5"}]
    return [
        descriptor,
        root,
        action,
        *parts.values(),
        *context,
        *calls,
        *within.values(),
        *results.values(),
    ]


def _action(seen: View, envelope: Json) -> Json:
    outcome, problem = envelope["outcome"], envelope.get("problem")
    status = "Failed" if problem else "Completed" if outcome["final"] else "Potential"
    action: Json = {
        "@id": f"urn:uuid:{seen.id}",
        "@type": "CreateAction",
        "name": f"Call to {seen.agent_id}",
        "description": f"Outcome: {outcome['status']}.",
        "actionStatus": f"http://schema.org/{status}ActionStatus",
        "startTime": _time(seen.started),
    }
    if outcome["final"]:
        action["endTime"] = _time(str(seen.answered))
    if problem:
        action["error"] = f"{problem['type'].rpartition('/')[2]}: {problem['detail']}"
    if seen.parent:
        action["isPartOf"] = {"@id": f"urn:uuid:{seen.parent}"}
    return action


def _call(name: str, one: Activity, result: Json | None) -> list[Json]:
    """A tool call or a model call, followed by the entities that it names."""
    callee = {
        "@id": _local(one.kind, one.name or "", one.version or ""),
        "@type": "SoftwareApplication",
        "name": one.name or f"An unnamed {one.kind}",
        "softwareVersion": one.version,
    }
    status = "Failed" if one.error else "Potential" if one.waits else "Completed"
    counted, used = one.counted, []
    if one.kind == "model" and one.name:
        cost = [counted.cost.document()] if counted.cost else None
        used = list(_used(name, counted.input_tokens, counted.output_tokens, cost))
    call = {
        "@id": name,
        "@type": "ActivateAction",
        "identifier": one.run,
        "name": f"Call to the {one.kind} {one.name}" if one.name else f"A refused {one.kind} call",
        "description": f"Witnessed by the harness, and tied to the run by {one.tied_by}."
        + " It was left waiting for a steward." * one.waits,
        "instrument": _link(callee),
        "actionStatus": f"http://schema.org/{status}ActionStatus",
        "startTime": _time(one.start),
        "endTime": None if one.waits else _time(one.end),
        "error": one.error,
        "result": result and _link(result),
        "resourceUsage": _links(*used),
    }
    return [*({key: told for key, told in e.items() if told} for e in (call, callee)), *used]


def _used(of: str, taken: int | None, given: int | None, cost: list[Json] | None) -> Iterator[Json]:
    """What was not counted or has no price has the value `unknown`."""
    measures: list[Json] = [
        {"name": "input_tokens", "value": "unknown" if taken is None else taken},
        {"name": "output_tokens", "value": "unknown" if given is None else given},
        *({"name": "cost", "value": c["amount"], "unitText": c["currency"]} for c in cost or ()),
        *([] if cost else [{"name": "cost", "value": "unknown"}]),
    ]
    for number, measure in enumerate(measures, 1):
        yield {"@id": f"{of}/{number}", "@type": "PropertyValue", **measure}


def _tool_results(envelope: Json) -> dict[str, Json]:
    return {
        item["source_id"]: {
            "@id": _local("result", item["source_id"]),
            "@type": "CreativeWork",
            "identifier": item["source_id"],
            "name": f"A result of {item['tool']}",
            "description": f"It is {item['retrieval']}, and listed as evidence in envelope.json.",
            "sha256": item["content_hash"],
        }
        for item in envelope.get("evidence", ())
        if "tool" in item
    }


def _who(acting_for: Json) -> Json:
    named = acting_for["principal_id"]
    own_address = _WEB_ID.fullmatch(named) and not named.startswith("https://w3id.org/ro/")
    return {
        "@id": named if own_address else _local("principal", named),
        "@type": _AGENTS[acting_for["principal_kind"]],
        "identifier": named,
        "name": acting_for["name"],
        "description": f"The identity was {acting_for['assurance']}.",
    }


def _agent(envelope: Json) -> Json:
    named = envelope["agent_id"]
    agent = {"@id": _local("agent", named), "@type": "SoftwareApplication", "name": named}
    version = envelope["agent_version"]  # unknown where the agent's card was never read
    return agent | {"softwareVersion": version} if version else agent


def _profile(envelope: Json) -> Json:
    return {
        "@id": "#profile",
        "@type": "CreativeWork",
        "name": envelope["policy_bundle_ref"],
        "description": "The profile that governed the run.",
        "sha256": envelope["policy_digest"],
    }


def _cited(envelope: Json) -> list[Json]:
    """The records that a released answer cites. The checks of a withheld one name none."""
    hashes = {
        (item.get("snapshot_ref"), item["source_id"]): item["content_hash"]
        for item in envelope.get("evidence", ())
    }
    records: dict[str, Json] = {}
    for check in envelope["checks"]["sources"]:
        snapshot, source_id = check.get("snapshot_ref"), check.get("source_id")
        if source_id is None:
            continue
        record = {
            "@id": _local("source", snapshot or "", source_id),
            "@type": "CreativeWork",
            "identifier": source_id,
            "name": source_id,
            "description": f"A cited record. Check against the pinned copy: {check['status']}.",
            "version": snapshot,
            "sha256": hashes.get((snapshot, source_id)),
        }
        records[record["@id"]] = {name: value for name, value in record.items() if value}
    return list(records.values())


def _file(name: str, content: bytes, sha256: str | None) -> Json:
    return {
        "@id": name,
        "@type": "File",
        "name": _FILES[name],
        "encodingFormat": "application/json",
        "contentSize": str(len(content)),
        "sha256": sha256 or hashlib.sha256(content).hexdigest(),
    }


@until_erasure(1024)
def _local(kind: str, *names: str) -> str:
    """An id within the crate, valid and distinct whatever the names hold."""
    return "/".join((f"#{kind}", *(quote(name, safe="") for name in names)))


def _link(entity: Json) -> Json:
    return {"@id": entity["@id"]}


def _links(*entities: Json) -> list[Json]:
    return [{"@id": entity["@id"]} for entity in entities]


def _time(stamp: str) -> str:
    """The form that the profile's shapes ask for: milliseconds, and a numeric offset."""
    return f"{stamp[:23]}+00:00"


def _json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


_PLAIN_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


def unpack(crate: bytes, folder: Path) -> list[str]:
    """Write the crate's files, or none of them, and give their names."""
    files = _members(crate)
    written: list[Path] = []
    try:
        missing = [name for name in files if not _is_there(folder / name, files[name])]
        folder.mkdir(parents=True, exist_ok=True)
        for name in missing:
            with replacing(folder / name) as file:
                file.write(files[name])
            written.append(folder / name)
    except OSError as error:
        for path in written:
            path.unlink()
        cause = f"{folder} cannot be written as a folder ({error.strerror})"
        raise HarnessError(cause, "choose another --out") from None
    return list(files)


def _members(crate: bytes) -> dict[str, bytes]:
    """The zip may come from a server, so it is held to the form that the harness writes."""
    try:
        with zipfile.ZipFile(io.BytesIO(crate)) as archive:
            members = archive.infolist()
            flat = all(_PLAIN_NAME.fullmatch(member.filename) for member in members)
            small = sum(member.file_size for member in members) <= len(crate)
            if flat and small and METADATA in archive.namelist():
                return {member.filename: archive.read(member) for member in members}
    except (zipfile.BadZipFile, RuntimeError):
        pass
    raise HarnessError("the answer is not a crate", "check that --url names a dd-harness server")


def _is_there(path: Path, content: bytes) -> bool:
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return True
    if path.is_symlink() or path.exists():
        raise HarnessError(f"{path} exists and is not this crate's", "choose an empty --out")
    return False


MAX_QUEUED = 10_000
BUILD_AFTER_S = 0.001
"""Lets the reply leave first."""
GATHER_S = 0.1
"""Lets crates share one trip to a thread."""
CLOSING_GRACE_S = 10.0

_HELD_WHOLE = 128
"""Beyond these a run is queued by its id, and read from the ledger when its turn comes."""
_MAX_BUILT_BYTES = 2**22
_BUILT_PER_TURN = 16
"""As many as a busy turn of the event loop may end, so that the queue keeps up."""
_NOT_STORED = "a crate was not stored, and is built when asked for: %s"
_locks = WeakKeyDictionary[Reader, asyncio.Lock]()

log = logging.getLogger(__name__)


def hold_crates(store: Reader) -> asyncio.Lock:
    """No crate is written while this is held, so none can come between an erasure's steps."""
    return _locks.setdefault(store, asyncio.Lock())


class _Built(NamedTuple):
    run: str
    first_seq: int
    path: Path
    content: bytes


class CrateWriter:
    """The ledger can give any crate again, so one that cannot be stored is logged and let go."""

    def __init__(self, store: Reader, runs_dir: Path, max_queued: int = MAX_QUEUED) -> None:
        self._store = store
        self._runs_dir = runs_dir
        self._max_queued = max_queued
        self._queue: deque[Record | str] = deque()
        self._built: list[_Built] = []
        self._skipped = self._built_bytes = 0
        self._building: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._background = Background()

    def hear(self, record: Record) -> None:
        if record.entries[-1].kind != "result":
            return
        if len(self._queue) >= self._max_queued:
            self._skipped += 1
            return
        self._queue.append(record if len(self._queue) < _HELD_WHOLE else record.id)
        if self._building is None or self._building.done():
            self._building = self._background.spawn(self._build_all())

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_GRACE_S):
                await self._background.finish()
        await self._background.close()

    async def _build_all(self) -> None:
        """At once, while a run's values are still in the processor's cache."""
        await asyncio.sleep(BUILD_AFTER_S)
        while self._queue:
            try:
                await self._build(self._queue.popleft())
            except (OSError, HarnessError) as error:
                log.warning(_NOT_STORED, error)
            if self._writing is None or self._writing.done():
                self._writing = self._background.spawn(self._write_all())
            while self._built_bytes >= _MAX_BUILT_BYTES and not self._writing.done():
                await asyncio.wait([self._writing], timeout=GATHER_S)
            if self._queue and len(self._queue) % _BUILT_PER_TURN == 0:
                await asyncio.sleep(0)
        if self._skipped:
            log.warning("%d crates were not stored, as the queue was full", self._skipped)
            self._skipped = 0

    async def _build(self, queued: Record | str) -> None:
        record = await Record.load(self._store, queued) if isinstance(queued, str) else queued
        if record and not record.erased:
            seen = View(self._store, record)
            content = await aside(seen.weight(), zipped, seen)
            path = crate_path(self._runs_dir, record.id)
            self._built.append(_Built(record.id, record.entries[0].seq, path, content))
            self._built_bytes += len(content)

    async def _write_all(self) -> None:
        while self._built:
            if self._built_bytes < _MAX_BUILT_BYTES:
                await asyncio.sleep(GATHER_S)
            built, self._built, self._built_bytes = self._built, [], 0
            try:
                await self._write(built)
            except (OSError, HarnessError) as error:
                log.warning(_NOT_STORED, error)

    async def _write(self, built: list[_Built]) -> None:
        async with hold_crates(self._store):
            erased = await self._erased_among(built)
            await asyncio.to_thread(_store_all, (crate for crate in built if crate not in erased))

    async def _erased_among(self, built: list[_Built]) -> list[_Built]:
        """Erasures are rare, so runs are looked up only if one has come since they began."""
        since = min(crate.first_seq for crate in built)
        if not await self._store.scan(ERASURE, after=since, limit=1):
            return []
        return [c for c in built if await self._store.count(Query(id=c.run, erased=True))]


def _store_all(crates: Iterable[_Built]) -> None:
    """In place: an erasure would not find a temporary file that a crash had left."""
    for crate in crates:
        try:
            _store(crate.path, crate.content)
        except FileNotFoundError:
            private_directory(crate.path.parent)
            _store(crate.path, crate.content)


def _store(path: Path, content: bytes) -> None:
    """With half the system calls of `open`: each makes this thread and the loop trade the GIL."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
    except OSError:
        path.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
