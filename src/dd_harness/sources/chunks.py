"""Markdown and plain text as records: one for each section, with an id that outlives edits."""

import re
import unicodedata
from collections.abc import Iterator

from markdown_it import MarkdownIt

from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.structured import Found

MAX_BYTES = 2**23
CHUNK_CHARACTERS = 2000

_FRONT_MATTER = re.compile(r"\A\n*---\n(?=[\w-]+:).*?\n(---|\.\.\.)\n", re.DOTALL)
_BREAKS = ("\n\n", "\n", ". ", "\u3002", " ")


def chunks(file: SavedFile, name: str, id_field: str, markdown: bool) -> Iterator[Found]:
    """`name` is the file's path within its folder, with which each id begins."""
    if id_field in ("file", "heading", "text"):
        cause = f"the id would take the place of each section's {id_field!r}"
        raise file.error(None, cause, "give another --id-field")
    text = unicodedata.normalize("NFC", file.whole_text(MAX_BYTES))
    lines = [line.rstrip() for line in text.rstrip("\x1a").split("\n")]
    starts = [(0, 0, 0, ""), *(_headings("\n".join(lines) + "\n") if markdown else ())]
    nexts = [*starts[1:], (len(lines), 0, 0, "")]
    above: dict[int, str] = {}
    taken: dict[str, int] = {}
    for (start, body, level, heading), (end, _, next_level, _) in zip(starts, nexts, strict=True):
        above = {outer: title for outer, title in above.items() if 0 < outer < level}
        anchor = _anchor(heading, list(above.values()), taken) if level else ""
        above[level] = heading
        section = {"file": name, "heading": " > ".join(above.values())}
        pieces = list(_pieces("\n".join(lines[body:end])))
        if heading and not pieces and next_level <= level:  # no other record would hold it
            pieces = [""]
        for part, piece in enumerate(pieces, 1):
            suffix = anchor if part == 1 else f"{anchor}~{part}"
            source_id = f"{name}#{suffix}" if suffix else name
            yield Found(start + 1, {**section, "text": piece, id_field: source_id})


def _headings(text: str) -> Iterator[tuple[int, int, int, str]]:
    """Of each heading: its first line, the line after it, its level and its text."""
    blanked = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
    tokens = MarkdownIt().disable("inline").parse(blanked)
    for position, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            title = " ".join(tokens[position + 1].content.split())
            yield token.map[0], token.map[1], int(token.tag[1]), title


def _anchor(heading: str, above: list[str], taken: dict[str, int]) -> str:
    """A heading that repeats is told apart by the one above it, and only then by a number."""
    anchor = _slug(heading)
    if anchor in taken and above:
        anchor = f"{_slug(above[-1])}/{anchor}"
    taken[anchor] = taken.get(anchor, 0) + 1
    return anchor if taken[anchor] == 1 else f"{anchor}.{taken[anchor]}"


def _slug(heading: str) -> str:
    kept = (c if unicodedata.category(c)[0] in "LMN" else " " for c in heading.lower())
    return "-".join("".join(kept).split())[:60] or "section"


def _pieces(text: str) -> Iterator[str]:
    """Cut at the strongest break in the second half of each chunk."""
    text, start = text.strip("\n"), 0
    while start < len(text):
        end = start + CHUNK_CHARACTERS
        if end < len(text):
            cuts = ((text.rfind(b, start + CHUNK_CHARACTERS // 2, end), b) for b in _BREAKS)
            end = next((at + len(mark) for at, mark in cuts if at >= 0), end)
        if piece := text[start:end].strip("\n").rstrip():
            yield piece
        start = end
