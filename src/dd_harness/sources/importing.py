"""Imports a file as a new version: canonical JSONL, its table, and its pin."""

import hashlib
import re
import shutil
import sqlite3
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from dd_harness.config import explain
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.files import replacing, sync_directory
from dd_harness.sources.download import download, shown
from dd_harness.sources.library import file_hash
from dd_harness.sources.pinning import append_pin, editing, pins_in
from dd_harness.sources.pins import Pin, Reading, is_url
from dd_harness.sources.staging import Progress, Staging
from dd_harness.sources.table import build_table
from dd_harness.sources.unpacking import Part, Unpacker
from dd_sdk.documents import Json

DATA_DIR = "data"

_ONLY_FOR = {
    **dict.fromkeys(("header_row", "last_row", "keep_case"), ("csv", "xlsx")),
    **dict.fromkeys(("delimiter", "quotes"), ("csv",)),
    "sheet": ("xlsx",),
    "key": ("json", "jsonl", "yaml", "xml"),
}


@dataclass(frozen=True)
class Imported:
    pin: Pin
    records: int
    notes: list[str]
    is_new: bool
    """False where the ref already pinned these very records."""


def import_source(
    given: str,
    keys: Json,
    sources: Path,
    cache: Path,
    progress: Progress = lambda *_: None,
    inherited: Collection[str] = (),
) -> Imported:
    """Import a file, folder or URL, and pin it in `sources` with these `keys` of a pin.

    The pin is written last, so a failure at any step leaves the deployment as it was.
    `inherited` names the options that come from an earlier version, whose format may differ.
    """
    name = shown(given) if is_url(given) else given
    keys = {"origin": name if is_url(given) else Path(given).resolve().name} | keys
    draft = _draft(keys)
    pins_in(sources)  # a mistake there should not wait for the end of a long import
    notes: list[str] = []
    with (
        _scratch_beside(sources) as scratch,
        closing(Staging(scratch, draft.id_field, draft.read_as, progress)) as staging,
    ):
        path = scratch / "download" if is_url(given) else Path(given)
        if is_url(given):
            download(given, path)
        parts = Unpacker(scratch, draft.read_as, draft.id_field, notes).parts(path, name)
        _check_options(draft.read_as, inherited, parts, name)
        staging.read(parts)
        if not staging.size:
            raise ConfigError(name, None, "holds no records")
        written = scratch / "canonical.jsonl"
        pin = draft.model_copy(update={"path": written, "sha256": _write(staging, written)})
        if not _same_version(pin, sources):
            build_table(pin, cache, staging.in_order("Indexing"))
        with editing(sources):
            pinned = _same_version(pin, sources)
            pin = pinned or _publish(pin, written, sources)
        return Imported(pin, staging.size, list(dict.fromkeys(notes)), is_new=not pinned)


def _check_options(how: Reading, inherited: Collection[str], parts: list[Part], name: str) -> None:
    idle = [key for key, only in _ONLY_FOR.items() if all(p.format not in only for p in parts)]
    if parts[0].file.name == name:  # no folder or archive
        idle.append("member")
    for option in idle:
        if getattr(how, option) and option not in inherited:
            cause = f"--{option.replace('_', '-')} does nothing for a {parts[0].format} file"
            raise ConfigError(name, None, cause, "leave it out")


def _draft(keys: Json) -> Pin:
    try:
        return Pin.model_validate(keys | {"path": DATA_DIR, "sha256": "0" * 64})
    except ValidationError as error:
        raise HarnessError(explain(error.errors()[0])[1].removeprefix("read_as.")) from None


@contextmanager
def _scratch_beside(sources: Path) -> Iterator[Path]:
    """On the deployment's own disk, as the system's temporary folder may be memory."""
    folder = next(parent for parent in sources.absolute().parents if parent.is_dir())
    try:
        with tempfile.TemporaryDirectory(prefix=".import-", dir=folder) as scratch:
            yield Path(scratch)
    except (OSError, sqlite3.OperationalError) as error:
        cause = f"the import cannot be written ({getattr(error, 'strerror', None) or error})"
        raise ConfigError(folder, None, cause, "check permissions and free space") from None


def _write(staging: Staging, path: Path) -> str:
    digest = hashlib.sha256()
    with replacing(path) as file:
        for _, _, form in staging.in_order("Writing"):
            digest.update(line := form + b"\n")
            file.write(line)
    return digest.hexdigest()


def _same_version(new: Pin, sources: Path) -> Pin | None:
    ref = new.snapshot_refs[0]
    pin = next((pin for pin in pins_in(sources) if ref in pin.snapshot_refs), None)
    if pin is None:
        return None
    if (pin.sha256, pin.id_field) != (new.sha256, new.id_field):
        cause = f"{ref!r} already pins other records, and a version never changes"
        raise HarnessError(cause, "give a new --ref")
    for key in ("scope", "id_pattern", "max_age_days", "licence"):
        if getattr(new, key) not in (None, getattr(pin, key)):
            raise HarnessError(f"{ref!r} is already pinned with another {key}", f"edit {sources}")
    return pin


def _publish(pin: Pin, written: Path, sources: Path) -> Pin:
    folder = sources.absolute().parent / DATA_DIR
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^a-z0-9._]+", "-", pin.snapshot_refs[0].lower())[:80].strip(".-") or "source"
    paths = (folder / f"{stem}{end}.jsonl" for end in ("", f"-{pin.sha256[:12]}", f"-{pin.sha256}"))
    path = next(p for p in paths if not p.exists() or (p.is_file() and file_hash(p) == pin.sha256))
    entry = pin.model_dump(mode="json", exclude_defaults=True)
    entry["path"] = f"{DATA_DIR}/{path.name}"
    is_new = not path.exists()
    if is_new:
        _move(written, path)
    try:
        append_pin(sources, entry, written.parent)
    except Exception:
        if is_new:
            path.unlink()
        raise
    return pin.model_copy(update={"path": path})


def _move(written: Path, path: Path) -> None:
    if written.stat().st_dev == path.parent.stat().st_dev:
        written.replace(path)
        sync_directory(path.parent)
        return
    with written.open("rb") as original, replacing(path) as copy:
        shutil.copyfileobj(original, copy)
