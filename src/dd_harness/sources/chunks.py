"""Prose as records: one for each section, with an id that outlives edits."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from markdown_it import MarkdownIt

from dd_harness.sources.blocks import Block
from dd_harness.sources.decoding import SavedFile
from dd_harness.sources.structured import Found

MAX_BYTES = 2**23
CHUNK_CHARACTERS = 2000

_FRONT_MATTER = re.compile(r"\A\n*---\n(?=[\w-]+:).*?\n(---|\.\.\.)\n", re.DOTALL)
_BREAKS = ("\n\n", "\n", ". ", "\u3002", " ")


class Section(NamedTuple):
    line: int
    """Where it starts in a file of text, and otherwise 0."""
    heading: Block
    """What comes before the first heading has one of level 0."""
    body: list[Block]


def text_sections(file: SavedFile, markdown: bool) -> list[Section]:
    text = unicodedata.normalize("NFC", file.whole_text(MAX_BYTES))
    lines = [line.rstrip() for line in text.rstrip("\x1a").split("\n")]
    starts = [(0, 0, 0, ""), *(_headings("\n".join(lines) + "\n") if markdown else ())]
    ends = [*(start for start, *_ in starts[1:]), len(lines)]
    return [
        Section(start + 1, Block(heading, level), [Block("\n".join(lines[body:end]).strip("\n"))])
        for (start, body, level, heading), end in zip(starts, ends, strict=True)
    ]


def document_sections(blocks: list[Block]) -> list[Section]:
    sections = [Section(0, Block(""), [])]
    for given in blocks:
        block = given._replace(text=unicodedata.normalize("NFC", given.text))
        if block.level:
            sections.append(Section(0, block, []))
        else:
            sections[-1].body.append(block)
    return sections


def chunks(file: SavedFile, name: str, id_field: str, sections: list[Section]) -> Iterator[Found]:
    """`name` is the file's path within its folder, with which each id begins."""
    above: dict[int, str] = {}
    taken: dict[str, int] = {}
    next_levels = [*(section.heading.level for section in sections[1:]), 0]
    for (line, heading, body), next_level in zip(sections, next_levels, strict=True):
        level = heading.level
        above = {outer: title for outer, title in above.items() if 0 < outer < level}
        anchor = _anchor(heading.text, list(above.values()), taken) if level else ""
        above[level] = heading.text
        section = {"file": name, "heading": " > ".join(above.values())}
        pieces = list(_fields(body))
        if heading.text and not pieces and next_level <= level:  # no other record would hold it
            pieces = [{"text": "", **_pages(heading, heading)}]
        for part, piece in enumerate(pieces, 1):
            if id_field in section | piece:
                cause = f"the id would take the place of each section's {id_field!r}"
                raise file.error(None, cause, "give another --id-field")
            suffix = anchor if part == 1 else f"{anchor}~{part}"
            source_id = f"{name}#{suffix}" if suffix else name
            yield Found(line, {**section, **piece, id_field: source_id})


def _fields(body: list[Block]) -> Iterator[dict[str, object]]:
    """Each piece's text and pages. A table that goes on in the next piece has its header again."""
    texts = [("\n" if block.tight else "\n\n") + block.text for block in body]
    ends = list(accumulate(map(len, texts)))
    for start, piece in _pieces("".join(texts)):
        first, last = (body[bisect_right(ends, at)] for at in (start, start + len(piece) - 1))
        header = f"{first.header}\n" if 0 < len(first.header) < CHUNK_CHARACTERS else ""
        yield {"text": header + piece, **_pages(first, last)}


def _pages(first: Block, last: Block) -> dict[str, int | None]:
    if first.page == last.page:
        return {"page": first.page} if first.page else {}
    return {"page": first.page, "last_page": last.page}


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


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Each with where it starts. Cut at the strongest break in the second half of each chunk."""
    start = len(text) - len(text.lstrip("\n"))
    while start < len(text):
        end = start + CHUNK_CHARACTERS
        if end < len(text):
            cuts = ((text.rfind(b, start + CHUNK_CHARACTERS // 2, end), b) for b in _BREAKS)
            end = next((at + len(mark) for at, mark in cuts if at >= 0), end)
        if piece := text[start:end].strip("\n").rstrip():
            yield text.index(piece, start), piece
        start = end
