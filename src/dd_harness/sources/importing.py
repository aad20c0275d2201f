"""Imports a file, an archive or a folder as a new version: canonical JSONL, its table, its pin."""

import gzip
import hashlib
import lzma
import mmap
import os
import re
import shlex
import shutil
import sqlite3
import stat
import tempfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from pydantic import ValidationError

from dd_harness.base.config import explain
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import replacing, sync_directory
from dd_harness.base.urls import without_query
from dd_harness.sources.chunks import chunks, document_sections, text_sections
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.documents import Documents
from dd_harness.sources.library import download, file_hash
from dd_harness.sources.pins import (
    POSITION,
    Format,
    Pin,
    Reading,
    append_pin,
    editing,
    is_url,
    pins_in,
)
from dd_harness.sources.structured import Found, json_records, xml_records, yaml_records
from dd_harness.sources.table import MAX_RECORD_BYTES, build_table, id_of, scratch_database
from dd_harness.sources.tabular import Layout, loosely, read_table
from dd_sdk.documents import DocumentError, Json, check_contract
from dd_sdk.hashing import canonical

MAX_UNPACKED_BYTES = 2**32
MAX_FILES = 50_000
MAX_ID_CHARACTERS = 512
DATA_DIR = "data"

_REPORT_EVERY = 2000
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".json", ".jsonld"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    **dict.fromkeys((".docx", ".docm", ".dotx"), "docx"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".pdf": "pdf",
    ".xml": "xml",
    ".txt": "text",
}
_TEXT = ("markdown", "text")
_DATA = ("jsonl", "json", "csv", "tsv", "xlsx", "yaml", "xml")
_SYSTEM_FILE = re.compile(r"(?i)(^|/)(\._|__MACOSX|~\$|(thumbs\.db|desktop\.ini)$)")
_HTML = re.compile(
    r"(?is)(<\?xml[^>]*>\s*)?(<!--((?!-->).)*-->\s*)*<(!doctype html|html|head|body)[\s>]"
)
_HIDDEN = (".", "__MACOSX", "~$")


class Part(NamedTuple):
    file: SavedFile
    format: Format
    name: str
    """Its path within the folder or archive."""


class Unpacker:
    """Unpacks into `scratch`, under names of its own, so an archive's names reach no disk."""

    def __init__(self, scratch: Path, reading: Reading, id_field: str, notes: list[str]) -> None:
        self._scratch = scratch
        self._reading = reading
        self._id_field = id_field
        self._notes = notes
        self._bytes = self._files = 0

    def parts(self, path: Path, shown: str) -> list[Part]:
        if path.is_dir():
            names = self._choose(shown, *_walk(path))
            return [self._part(path / name, str(Path(shown, name)), name) for name in names]
        if not path.is_file():  # a pipe can be read only once
            with SavedFile(path, shown).binary() as pipe:
                path = self._copy(pipe, shown)
        with SavedFile(path, shown).binary() as file:
            if file.read(2) != b"PK" or file.read(2) not in (b"\3\4", b"\5\6"):
                return [self._part(path, shown, Path(shown).name)]
        with _intact(shown), zipfile.ZipFile(path) as archive:
            members, links = _members(archive, shown)
            if _is_office(archive):
                return [self._part(path, shown, Path(shown).name)]
            names = self._choose(shown, sorted(members), links)
            # A zipped folder gives the ids that the folder gives.
            tops = {name.partition("/")[0] for name in members if not _is_hidden(name)}
            top = f"{tops.pop()}/" if len(tops) == 1 else ""
            parts = []
            for name in names:
                with archive.open(members[name]) as member:
                    copy = self._copy(member, shown)
                parts.append(self._part(copy, f"{shown}/{name}", name.removeprefix(top)))
            return parts

    def _part(self, path: Path, shown: str, name: str) -> Part:
        with SavedFile(path, shown).binary() as file:
            zipped = file.read(2) == b"\x1f\x8b"
        if zipped:
            with _intact(shown), gzip.GzipFile(path) as stream:
                path = self._copy(stream, shown)
        name = re.sub(r"(?i)\.gz$", "", unicodedata.normalize("NFC", name))
        saved = SavedFile(path, shown, self._reading.encoding, self._notes)
        given, found = self._reading.format, _binary_format(saved)
        if found and given and given != found:
            raise saved.error(None, f"its format is {found}, not {given}", "leave out --format")
        return Part(saved, found or given or self._format(saved, _named_as(name)), name)

    def _format(self, file: SavedFile, named: Format | None) -> Format:
        """The format that the name gives, or else the one that the file's beginning shows."""
        if named not in (None, "text"):
            return named
        with file.text() as text:
            head = text.read(4096).lstrip()
        if re.match(r'\{\s*"|\[\s*\{', head):
            return "json"
        if _HTML.match(head):
            return "html"
        if head.startswith("<?xml" if named else "<"):
            return "xml"
        for line in head.split("\n")[:10]:
            cells = [loosely(cell.strip('" ')) for cell in re.split("[,;\t|]", line)]
            if len(cells) > 1 and loosely(self._id_field) in cells:
                return "csv"
        if named is None:
            formats = ", ".join(sorted(set(_FORMATS.values())))
            raise file.error(None, "its format is not known", f"give --format, one of {formats}")
        return named

    def _choose(self, shown: str, names: list[str], links: list[str]) -> list[str]:
        """Every file that was not excluded. One that cannot be imported stops the import."""
        if len(names) > MAX_FILES:
            raise ConfigError(shown, None, f"holds over the limit of {MAX_FILES} files")
        member, wanted = self._reading.member, self._reading.format
        asked = [
            name
            for name in sorted(names + links)
            if not _SYSTEM_FILE.search(name)
            and (not member or _is_like(name, member))
            and not any(
                _is_like(name, p) or _is_like(name, f"{p.rstrip('/')}/*")
                for p in self._reading.exclude
            )
        ]
        if hidden := [n for n in asked if _is_hidden(n) and (_named_as(n) or n.endswith("/"))]:
            self._notes.append(f"left out, being hidden: {_some(hidden)}")
        chosen = [name for name in asked if not _is_hidden(name)]
        if linked := sorted(set(chosen) & set(links)):
            cause = f"holds links, which are not followed: {_some(linked)}"
            raise ConfigError(shown, None, cause, "copy the files in, or give --exclude")
        kinds = _TEXT if wanted in _TEXT else ["csv" if wanted == "tsv" else wanted]
        readable = set(kinds if wanted else _FORMATS.values())
        if not member and (left := [name for name in chosen if _named_as(name) not in readable]):
            like = sorted(
                {f"*{p.suffix}" if p.suffix else p.name for p in map(PurePosixPath, left)}
            )
            options = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in like[:10])
            cause = f"{_some(left)} cannot be imported{f' as {wanted}' if wanted else ''}"
            raise ConfigError(shown, None, cause, f"convert such files, or give {options}")
        if not chosen:
            cause = f"holds no file {f'like {member!r}' if member else 'that can be imported'}"
            raise ConfigError(shown, None, cause, f"it has {_some(names)}" if names else "")
        return chosen

    def _copy(self, stream: IO[bytes] | gzip.GzipFile, shown: str) -> Path:
        self._files += 1
        path = self._scratch / f"unpacked-{self._files}"
        with path.open("wb") as copy:
            while block := stream.read(2**20):
                self._bytes += len(block)
                if self._bytes > MAX_UNPACKED_BYTES:
                    cause = f"unpacks to over the limit of {MAX_UNPACKED_BYTES} bytes"
                    raise ConfigError(shown, None, cause, "unpack it yourself")
                copy.write(block)
        return path


def _members(archive: zipfile.ZipFile, shown: str) -> tuple[dict[str, zipfile.ZipInfo], list[str]]:
    """The archive's files, and its links."""
    members: dict[str, zipfile.ZipInfo] = {}
    links = []
    for member in archive.infolist():
        name = _member_name(member)
        if stat.S_ISLNK(member.external_attr >> 16):
            links.append(name)
        elif not member.is_dir() and members.setdefault(name, member).CRC != member.CRC:
            cause = f"holds two different files named {name!r}"
            raise ConfigError(shown, None, cause, "unpack it, and keep the right one")
    return members, links


def _is_office(archive: zipfile.ZipFile) -> bool:
    return not {"[Content_Types].xml", "META-INF/manifest.xml"}.isdisjoint(archive.namelist())


def _binary_format(file: SavedFile) -> Format | None:
    """What a file that is not text is, whatever it is called or said to be."""
    remedy = "save it as docx, xlsx or PDF"
    with file.binary() as binary:
        head = binary.read(1024)
        if head.startswith(b"\xd0\xcf\x11\xe0"):
            with mmap.mmap(binary.fileno(), 0, access=mmap.ACCESS_READ) as whole:
                if whole.find("EncryptedPackage".encode("utf-16-le")) >= 0:
                    raise file.error(None, "is encrypted", "save a copy without its password")
            raise file.error(None, "is an old or encrypted Office file", remedy)
    if head.startswith(b"{\\rtf"):
        raise file.error(None, "is an RTF file", remedy)
    if re.match(rb"[\s\0\xef\xbb\xbf]*%PDF-\d", head):
        return "pdf"
    if not head.startswith(b"PK\3\4"):
        return None
    with _intact(file.name), zipfile.ZipFile(file.path) as archive:
        folders = {name.partition("/")[0] for name in archive.namelist()}
    if "ppt" in folders or "content.xml" in folders:
        raise file.error(None, "is a presentation or an OpenDocument file", remedy)
    return "docx" if "word" in folders else "xlsx"


def _is_like(name: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    return name == pattern or fnmatch(f"/{name}".lower(), f"*/{pattern}".lower())


def _named_as(name: str) -> Format | None:
    return _FORMATS.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def _is_hidden(name: str) -> bool:
    return any(part.startswith(_HIDDEN) for part in name.split("/"))


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/").removeprefix("./")
    try:  # macOS writes UTF-8 names without saying so
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _walk(folder: Path) -> tuple[list[str], list[str]]:
    """The folder's own files, and what was passed over: links, and hidden folders with a slash.

    Links are not followed, so that nothing from outside the folder is published.
    """

    def unreadable(error: OSError) -> None:
        raise ConfigError(error.filename, None, f"cannot be read ({error.strerror})")

    names: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        within = Path(parent).relative_to(folder)
        others += ((within / n).as_posix() for n in folders + files if Path(parent, n).is_symlink())
        others += (f"{(within / n).as_posix()}/" for n in folders if n[0] == "." and n != ".git")
        folders[:] = [name for name in folders if not _is_hidden(name)]
        paths = (Path(parent, name) for name in files)
        own = (path for path in paths if path.is_file() and not path.is_symlink())
        names += (path.relative_to(folder).as_posix() for path in own)
        if len(names) > MAX_FILES:
            break
    return sorted(names), others


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


@contextmanager
def _intact(shown: str) -> Iterator[None]:
    damage = zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError
    try:
        yield
    except (*damage, RuntimeError, UnicodeError) as error:  # a password is a RuntimeError
        reason = "it has a password" if "encrypted" in str(error) else str(error)
        cause = f"the archive cannot be unpacked ({reason})"
        raise ConfigError(shown, None, cause, "fetch it again, or unpack it yourself") from None


Progress = Callable[[str, int, int], None]
"""Told the step, how much of it is done, and how much there is."""


class _BadRecord(Exception):
    """A record's cause and remedy, still without its place."""


class Staging:
    """Collects the records on disk, to find duplicate ids and to give them back in id order."""

    def __init__(self, scratch: Path, id_field: str, reading: Reading, progress: Progress) -> None:
        self._id_field = id_field
        self._reading = reading
        self._progress = progress
        self._db = scratch_database(scratch / "staging.sqlite")
        self._db.execute("CREATE TABLE records (id TEXT UNIQUE, part, line, content)")
        self._documents = Documents()
        self.size = 0

    def read(self, parts: list[Part]) -> None:
        sizes = [part.file.path.stat().st_size for part in parts]
        done, total = 0, sum(sizes)
        for index, part in enumerate(parts):
            self._progress("Reading", done, total)
            for position, found in enumerate(self._found(part), 1):
                if position == 1 and found.key is not None and self._reading.id_from:
                    part.file.notes.append(
                        f"the records' keys, such as {found.key!r:.60}, were left out"
                    )
                try:
                    self._keep(parts, index, found)
                except _BadRecord as bad:
                    cause, remedy = bad.args
                    raise part.file.error(
                        found.line, f"record {position} {cause}", remedy
                    ) from None
                if self.size % _REPORT_EVERY == 0:
                    self._progress("Reading", done + part.file.position, total)
            done += sizes[index]
        self._progress("Reading", total, total)

    def in_order(self, step: str) -> Iterator[tuple[int, str, bytes]]:
        """Each record's line in the canonical file, its id and its canonical form."""
        rows = self._db.execute("SELECT id, content FROM records ORDER BY id")
        for line, (source_id, form) in enumerate(rows, 1):
            if line % _REPORT_EVERY == 0 or line == self.size:
                self._progress(step, line, self.size)
            yield line, source_id, form

    def close(self) -> None:
        self._documents.close()
        self._db.close()

    def _found(self, part: Part) -> Iterator[Found]:
        file, id_field, how = part.file, self._id_field, self._reading
        match part.format:
            case "json" | "jsonl":
                return json_records(file, id_field, how.key, lines=part.format == "jsonl")
            case "yaml":
                return yaml_records(file, id_field, how.key)
            case "xml":
                return xml_records(file, id_field, how.key)
            case "markdown" | "text":
                sections = text_sections(file, markdown=part.format == "markdown")
                return chunks(file, part.name, id_field, sections)
            case "pdf" | "docx" | "html":
                sections = document_sections(self._documents.read(file, part.format))
                return chunks(file, part.name, id_field, sections)
        columns = [name for name in how.id_from or [id_field] if name != POSITION]
        layout = Layout(
            columns,
            how.delimiter,
            how.sheet,
            how.header_row,
            how.last_row,
            how.keep_case,
            how.quotes,
        )
        return (Found(*row) for row in read_table(file, layout))

    def _keep(self, parts: list[Part], index: int, found: Found) -> None:
        record = self._with_id(found) if parts[index].format in _DATA else found.record
        source_id = _id(record, self._id_field)
        try:
            check_contract(record)
        except DocumentError as error:
            raise _BadRecord(f"cannot be hashed ({error})", "") from None
        if len(form := canonical(record)) > MAX_RECORD_BYTES:
            raise _BadRecord(f"is over the limit of {MAX_RECORD_BYTES} bytes", "split it")
        try:
            row = source_id, index, found.line, form
            self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row)
        except sqlite3.IntegrityError:
            select = "SELECT part, line FROM records WHERE id = ?"
            other, line = self._db.execute(select, (source_id,)).fetchone()
            first = "row" if parts[other].format in ("csv", "xlsx") else "line"
            first += f" {line}" + ("" if other == index else f" of {parts[other].file.name}")
            remedy = "remove one, or make ids of several fields with --id-from"
            raise _BadRecord(
                f"has the duplicate id {source_id!r}, first on {first}", remedy
            ) from None
        self.size += 1

    def _with_id(self, found: Found) -> Json:
        record, key, id_field = found.record, found.key, self._id_field
        if not isinstance(record, dict):
            if key is None:
                raise _BadRecord(
                    f"is {record!r:.40}, not an object", "check the file, or give --key"
                )
            record = {"value": record}
        if made_of := self._reading.id_from:
            if id_field in record and made_of != (id_field,):
                raise _BadRecord(f"already has the field {id_field!r}", "give a new --id-field")
            pieces = (str(self.size + 1) if f == POSITION else _id(record, f) for f in made_of)
            return record | {id_field: "/".join(pieces)}
        if key is None:
            return record
        if id_field in record and id_of(record, id_field) != key:
            cause = f"has the key {key!r:.60} but the {id_field} {record[id_field]!r:.60}"
            remedy = f"give a new --id-field for the keys, or --id-from {id_field} to drop them"
            raise _BadRecord(cause, remedy)
        return {id_field: key} | record


def _id(record: dict[str, Any], field: str) -> str:
    found = id_of(record, field)
    if found is not None and len(found) > MAX_ID_CHARACTERS:
        raise _BadRecord(
            f"has an id over the limit of {MAX_ID_CHARACTERS} characters", "shorten it"
        )
    if found is not None:
        return found
    if field not in record:
        names = [name for name in record if loosely(name) == loosely(field)] or list(record)
        fields = ", ".join(f"{name!r:.40}" for name in names[:20])
        raise _BadRecord(
            f"is missing its id: it has no {field!r}", f"it has {fields or 'no fields'}"
        )
    if record[field] is None or isinstance(record[field], str):
        raise _BadRecord(
            f"is missing its id: {field!r} is empty", "fill it in, or remove the record"
        )
    raise _BadRecord(f"has the {field} {record[field]!r:.40}", "an id is text or a whole number")


_ONLY_FOR = {
    **dict.fromkeys(("header_row", "last_row", "keep_case"), ("csv", "xlsx")),
    **dict.fromkeys(("delimiter", "quotes"), ("csv",)),
    "sheet": ("xlsx",),
    "id_from": _DATA,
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
    name = without_query(given) if is_url(given) else given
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
        idle += "member", "exclude"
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
    for key in ("scope", "id_pattern", "max_age_days", "licence", "identifiers"):
        if getattr(new, key) not in (None, (), getattr(pin, key)):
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
