"""Unpacks a crate into a folder, and replaces nothing that is there."""

import io
import re
import zipfile
from pathlib import Path

from dd_harness.errors import HarnessError
from dd_harness.files import replacing
from dd_harness.provenance.crate import METADATA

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
