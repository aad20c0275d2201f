"""Adds a pin to `sources.yaml`, and leaves every character that was there as it stood."""

import codecs
import fcntl
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from dd_harness.config import ConfigFile
from dd_harness.errors import ConfigError
from dd_harness.files import replacing
from dd_harness.sources.pins import Pin, SourcesFile
from dd_sdk.documents import Json

_CONTENT = (yaml.ScalarToken, yaml.AliasToken, yaml.FlowSequenceEndToken, yaml.FlowMappingEndToken)


def pins_in(path: Path) -> tuple[Pin, ...]:
    """None where the file does not exist yet."""
    return ConfigFile(path).read(SourcesFile).sources if path.exists() else ()


@contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keep other commands from the file. The lock is on its folder, as the file is replaced."""
    folder = path.resolve().parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def append_pin(path: Path, entry: Json, scratch: Path) -> None:
    """Call it while `editing`."""
    path = path.resolve()
    raw = path.read_bytes() if path.exists() else b""
    encoding = _encoding(raw)
    text = raw.decode(encoding)
    mark = "\ufeff" if text.startswith("\ufeff") else ""
    trial = scratch / "sources.yaml"
    try:
        trial.write_bytes((mark + _with_entry(text.removeprefix(mark), entry)).encode(encoding))
        pins = _read_beside(trial, path)
    except (ConfigError, yaml.YAMLError):
        pins = ()
    new = Pin.model_validate(entry, context={"folder": path.parent})
    if pins != (*pins_in(path), new):
        remedy = "write the pins as a plain list under `sources:`, and try again"
        raise ConfigError(path, None, "a pin cannot be added to this layout", remedy)
    with replacing(path) as file:
        if path.exists():
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.write(trial.read_bytes())


def _read_beside(trial: Path, path: Path) -> tuple[Pin, ...]:
    file = ConfigFile(trial)
    file.path = path  # paths are relative to the real file
    return file.read(SourcesFile).sources


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16-le" if raw.startswith(codecs.BOM_UTF16_LE) else "utf-16-be"
    try:
        raw.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _with_entry(text: str, entry: Json) -> str:
    newline = found[0] if (found := re.search(r"\r\n|\r|\n", text)) else "\n"
    if text and not text.endswith(("\r", "\n")):
        text += newline
    tokens: list[Any] = list(yaml.scan(text.replace("\t", " "), Loader=yaml.BaseLoader))
    content = [token for token in tokens if isinstance(token, _CONTENT)]
    starts = (yaml.BlockEntryToken, yaml.FlowSequenceStartToken, yaml.FlowMappingStartToken)
    opening = next((token for token in tokens if isinstance(token, starts)), None)

    def block(after: int, indent: int, key: str = "") -> str:
        """The entry on lines of its own, after that of `after` and the comments indented below."""
        rest = rf"[^\r\n]*(\r\n|\r|\n)( {{{indent + 1},}}#[^\r\n]*(\r\n|\r|\n))*"
        end = re.compile(rest).match(text, after)
        at = end.end() if end else len(text)
        lines = [f"{name}: {_flow(value)}" for name, value in entry.items()]
        new = key + " " * indent + "- " + f"\n{' ' * indent}  ".join(lines) + "\n"
        return text[:at] + new.replace("\n", newline) + text[at:]

    if isinstance(opening, yaml.BlockEntryToken):
        return block(content[-1].end_mark.index - 1, opening.start_mark.column)
    if not content:
        return block(len(text), 2, "sources:\n")
    first, last = content[0], content[-1]
    if isinstance(first, yaml.FlowMappingEndToken) and opening:  # {}
        text = text[: opening.start_mark.index] + "sources:" + text[first.end_mark.index :]
        return block(opening.start_mark.index, 2)
    if opening is None or (len(content) == 2 and isinstance(last, yaml.FlowSequenceEndToken)):
        if last is not first:  # [] or null gives way, and a comment within it stays
            start, end = (opening or last).start_mark.index, last.end_mark.index
            within = text[start + 1 : end - 1] if opening else ""
            text = text[:start].rstrip(" ") + within + text[end:]
        return block(first.end_mark.index, first.start_mark.column + 2)
    closing = [i for i, t in enumerate(tokens) if isinstance(t, yaml.FlowSequenceEndToken)]
    before = tokens[closing[-1] - 1] if closing else last
    comma = "" if isinstance(before, yaml.FlowSequenceStartToken | yaml.FlowEntryToken) else ", "
    at = before.end_mark.index
    return text[:at] + comma + json.dumps(entry, ensure_ascii=False) + text[at:]


def _flow(value: object) -> str:
    """On one line, quoted where any YAML reader needs it."""
    if isinstance(value, str) and not value.isprintable():
        return json.dumps(value)
    dumped = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**20)
    return dumped.strip()[1:-1]
