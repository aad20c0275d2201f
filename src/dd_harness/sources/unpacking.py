"""From a file, an archive or a folder to the files to read, each with its format."""

import gzip
import lzma
import os
import re
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from dd_harness.errors import ConfigError
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.pins import Format, Reading
from dd_harness.sources.tabular import loosely

MAX_UNPACKED_BYTES = 2**32
MAX_FILES = 50_000

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".json", ".jsonld"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
    ".xml": "xml",
    ".txt": "text",
}
_PROSE = ("markdown", "text")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|changelog|citation)\b", re.IGNORECASE)
_BY_A_SYSTEM = re.compile(r"(^|/)(\._|__MACOSX|~\$)")
_LITTER = (".", "__MACOSX", "~$")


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
            own, others = _walk(path)
            self._passed_over(others)
            names = self._choose(shown, own, in_folder=True)
            return [self._part(path / name, str(Path(shown, name)), name) for name in names]
        if not path.is_file():  # a pipe can be read only once
            with SavedFile(path, shown).binary() as pipe:
                path = self._copy(pipe, shown)
        with SavedFile(path, shown).binary() as file:
            if file.read(2) != b"PK" or file.read(2) not in (b"\3\4", b"\5\6"):
                return [self._part(path, shown, Path(shown).name)]
        with _intact(shown), zipfile.ZipFile(path) as archive:
            members = self._members(archive, shown)
            if "[Content_Types].xml" in members:
                return [Part(SavedFile(path, shown, notes=self._notes), "xlsx", shown)]
            names = self._choose(shown, sorted(members), in_folder=False)
            # A zipped folder gives the ids that the folder gives.
            tops = {name.partition("/")[0] for name in members if not _is_litter(name)}
            top = f"{tops.pop()}/" if len(tops) == 1 else ""
            parts = []
            for name in names:
                with archive.open(members[name]) as member:
                    copy = self._copy(member, shown)
                parts.append(self._part(copy, f"{shown}/{name}", name.removeprefix(top)))
            return parts

    def _members(self, archive: zipfile.ZipFile, shown: str) -> dict[str, zipfile.ZipInfo]:
        members: dict[str, zipfile.ZipInfo] = {}
        links = []
        for member in archive.infolist():
            name = _member_name(member)
            if stat.S_ISLNK(member.external_attr >> 16):
                links.append(name)
            elif not member.is_dir() and members.setdefault(name, member).CRC != member.CRC:
                cause = f"holds two different files named {name!r}"
                raise ConfigError(shown, None, cause, "unpack it, and keep the right one")
        self._passed_over(links)
        return members

    def _passed_over(self, names: list[str]) -> None:
        if names:
            self._notes.append(f"left out, being hidden or links: {_some(sorted(names))}")

    def _part(self, path: Path, shown: str, name: str) -> Part:
        with SavedFile(path, shown).binary() as file:
            zipped = file.read(2) == b"\x1f\x8b"
        if zipped:
            with _intact(shown), gzip.GzipFile(path) as stream:
                path = self._copy(stream, shown)
        name = re.sub(r"(?i)\.gz$", "", unicodedata.normalize("NFC", name))
        saved = SavedFile(path, shown, self._reading.encoding, self._notes)
        return Part(saved, self._reading.format or self._format(saved, _named_as(name)), name)

    def _format(self, file: SavedFile, named: Format | None) -> Format:
        """A name that says too little is helped out by how the file begins."""
        if named not in (None, "text"):
            return named
        with file.binary() as binary:
            magic = binary.read(4)
        if magic == b"PK\3\4":
            return "xlsx"
        if magic == b"\xd0\xcf\x11\xe0":
            raise file.error(None, "is an old or encrypted Office file", "save it as xlsx or CSV")
        with file.text() as text:
            head = text.read(4096).lstrip()
        if re.match(r'\{\s*"|\[\s*\{', head):
            return "json"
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

    def _choose(self, shown: str, names: list[str], *, in_folder: bool) -> list[str]:
        """The files of one kind: prose, or data in one format."""
        if len(names) > MAX_FILES:
            raise ConfigError(shown, None, f"holds over the limit of {MAX_FILES} files")
        self._passed_over(
            [n for n in names if _is_litter(n) and _named_as(n) and not _BY_A_SYSTEM.search(n)]
        )
        names = [name for name in names if not _is_litter(name)]
        member, wanted = self._reading.member, self._reading.format
        if member:
            chosen = [n for n in names if member == n or fnmatch(f"/{n}", f"*/{member}")]
        else:
            prose = [name for name in names if _named_as(name) in _PROSE]
            data = [name for name in names if _named_as(name) not in (None, *_PROSE)]
            own = [name for name in prose if not _ABOUT_THE_DATA.match(PurePosixPath(name).name)]
            if wanted:
                chosen = prose if wanted in _PROSE else [n for n in data if _named_as(n) == wanted]
            elif not data or len(own) > len(data) or (in_folder and len(own) == len(data)):
                chosen = prose
            elif len({_named_as(name) for name in data}) == 1:
                chosen = data
            else:
                cause = f"holds files in several formats ({_some(data)})"
                raise ConfigError(shown, None, cause, "choose with --member")
        if not chosen:
            cause = f"holds no file {f'like {member!r}' if member else 'that can be imported'}"
            raise ConfigError(shown, None, cause, f"it has {_some(names)}" if names else "")
        if left := sorted(set(names) - set(chosen)):
            self._notes.append(f"left out: {_some(left)}")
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


def _named_as(name: str) -> Format | None:
    return _FORMATS.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def _is_litter(name: str) -> bool:
    return any(part.startswith(_LITTER) for part in name.split("/"))


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/").removeprefix("./")
    try:  # macOS writes UTF-8 names without saying so
        return name if member.flag_bits & 0x800 else name.encode("cp437").decode()
    except UnicodeError:
        return name


def _walk(folder: Path) -> tuple[list[str], list[str]]:
    """The folder's own files, and the links and hidden folders that were passed over.

    Links are not followed, so that nothing from outside the folder is published.
    """

    def unreadable(error: OSError) -> None:
        raise ConfigError(error.filename, None, f"cannot be read ({error.strerror})")

    names: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable):
        passed = [n for n in folders + files if Path(parent, n).is_symlink()]
        passed += (name for name in folders if name.startswith(".") and name != ".git")
        others += (Path(parent, name).relative_to(folder).as_posix() for name in passed)
        folders[:] = [name for name in folders if not _is_litter(name)]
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
