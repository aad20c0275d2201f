"""A DOCX file as blocks of text, by way of mammoth's HTML.

Mammoth knows neither Word's automatic numbers, by which people cite a clause, nor headings in a
style of their own. So the numbers are first written into the text, and such headings restyled.
"""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import mammoth  # type: ignore[import-untyped]
from bs4 import BeautifulSoup
from defusedxml import ElementTree

from dd_harness.sources.blocks import Block, Unreadable
from dd_harness.sources.html import blocks_of, numeral

MAX_XML_BYTES = 2**26


def word_blocks(path: Path, notes: list[str]) -> list[Block]:
    copy = io.BytesIO(path.read_bytes())
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(copy, "a") as archive:
        parts = _parts(archive)
        main = next(name for name in parts if re.fullmatch(r"word/document\d*\.xml", name))
        _Paragraphs(parts, main).spell_out(notes)
        archive.writestr(main, tostring(parts[main]))  # of two of a name, the last is read
    converted = mammoth.convert_to_html(
        copy,
        convert_image=mammoth.images.img_element(lambda _: {}),
        include_embedded_style_map=False,
    )
    ignored = (
        re.search(r"element was ignored: (?:{.*})?(.*)", m.message) for m in converted.messages
    )
    if names := sorted({found[1] for found in ignored if found and "Pr" not in found[1]}):
        notes.append(f"left out, as equations or other elements: {', '.join(names)}")
    if len(parts.get("word/comments.xml", ())):
        notes.append("left out: comments")
    if any(name.startswith(("word/charts/", "word/diagrams/")) for name in parts):
        notes.append("left out: charts and diagrams")
    page = BeautifulSoup(converted.value, "lxml")
    _move_footnotes(page)
    blocks = blocks_of(page, notes)
    margins = (part for name, part in parts.items() if re.match(r"word/(header|footer)", name))
    lines = (_text(paragraph) for part in margins for paragraph in part.iterfind(".//{*}p"))
    return [
        Block(line) for line in dict.fromkeys(lines) if blocks and line.strip("0123456789")
    ] + blocks


def _parts(archive: zipfile.ZipFile) -> dict[str, Element]:
    members = [
        member for member in archive.infolist() if member.filename.endswith((".xml", ".rels"))
    ]
    if sum(member.file_size for member in members) > MAX_XML_BYTES:
        raise Unreadable(f"its text unpacks to over the limit of {MAX_XML_BYTES} bytes", "split it")
    names = sorted(member.filename for member in members if member.filename.startswith("word/"))
    return {name: ElementTree.fromstring(archive.read(name)) for name in names}


def _text(paragraph: Element) -> str:
    pieces = (e.text or " " for e in paragraph.iter() if e.tag.endswith(("}t", "}tab")))
    return " ".join("".join(pieces).split())


def _move_footnotes(page: BeautifulSoup) -> None:
    """Each goes below the paragraph or table that refers to it, and so into its section."""
    texts = {str(item["id"]): item for item in page.find_all("li", id=re.compile("note-"))}
    for mark in reversed(page.find_all("a", id=re.compile("note-ref-"))):
        holder = mark.find_parent("table") or mark.find_parent(re.compile(r"^(p|h\d)$"))
        if holder and (note := texts.pop(str(mark["href"])[1:], None)):
            for back in note.find_all("a", href=f"#{mark['id']}"):
                back.decompose()
            (note.p or note).insert(0, f"{mark.get_text()} ")
            holder.insert_after(note)


class _Paragraphs:
    def __init__(self, parts: dict[str, Element], main: str) -> None:
        self._document = parts[main]
        self._w = self._document.tag.removesuffix("document")
        numbering = parts.get("word/numbering.xml", Element(""))
        self._styles = self._by(parts.get("word/styles.xml", Element("")), "style", "styleId")
        self._lists = self._by(numbering, "num", "numId")
        self._kinds = self._by(numbering, "abstractNum", "abstractNumId")
        self._counts: dict[str, dict[int, int]] = {}
        self._begun: set[tuple[str, int]] = set()

    def spell_out(self, notes: list[str]) -> None:
        w = self._w
        for choice in self._document.findall(".//{*}AlternateContent/{*}Choice"):
            choice.clear()  # mammoth reads the fallback, and a number must count once
        for run in self._document.findall(f".//{w}r/{w}rPr/{w}vanish/../.."):
            if self._value([run], "rPr/vanish", "1") not in ("0", "false") and _text(run):
                run.clear()
                notes.append("left out: hidden text")
        if any(self._document.find(f".//{w}{name}") is not None for name in ("ins", "del")):
            notes.append("tracked changes were read as accepted")
        for paragraph in self._document.findall(f".//{w}p"):
            if paragraph.find(f"{w}pPr/{w}rPr/{w}del") is None:
                self._rewrite(paragraph)

    def _rewrite(self, paragraph: Element) -> None:
        w, chain = self._w, [paragraph, *self._inherited(self._value([paragraph], "pPr/pStyle"))]
        named = re.fullmatch(r"(?i)heading (\d)|title", self._value(chain[1:], "name"))
        level = int(self._value(chain, "pPr/outlineLvl", "9")) + 1
        level = int(named[1] or 1) if named else level
        label = self._label(chain)
        for old in paragraph.findall(f"{w}pPr"):
            paragraph.remove(old)
        if label and _text(paragraph):
            paragraph.insert(0, run := Element(f"{w}r"))
            SubElement(run, f"{w}t").text = f"{label} "
        if level < 10:
            paragraph.insert(0, looks := Element(f"{w}pPr"))
            SubElement(looks, f"{w}pStyle", {f"{w}val": f"Heading{min(level, 6)}"})
            SubElement(SubElement(looks, f"{w}numPr"), f"{w}numId", {f"{w}val": "0"})

    def _label(self, chain: list[Element]) -> str:
        """The paragraph's number or bullet. Lists of one kind count on, unless they restart."""
        list_id = self._value(chain, "pPr/numPr/numId")
        if (own := self._lists.get(list_id)) is None:
            return ""
        kind = self._value([own], "abstractNumId")
        if link := self._value([self._kinds.get(kind)], "numStyleLink"):
            linked = self._lists.get(self._value([self._styles.get(link)], "pPr/numPr/numId"))
            kind = self._value([linked], "abstractNumId")

        def setting(level: int, name: str, default: str = "") -> str:
            at = f"[@{self._w}ilvl='{level}']"
            changed = own.find(f"{{*}}lvlOverride{at}")
            usual = self._kinds.get(kind, own).find(f"{{*}}lvl{at}")
            holders = [changed, own.find(f"{{*}}lvlOverride{at}/{{*}}lvl"), usual]
            return self._value(holders, name, default)

        def start(level: int) -> int:
            return int(setting(level, "startOverride") or setting(level, "start", "0"))

        depth = int(self._value(chain, "pPr/numPr/ilvl", "0"))
        counts = {n: c for n, c in self._counts.get(kind, {}).items() if n <= depth}
        if (list_id, depth) not in self._begun and setting(depth, "startOverride"):
            counts.pop(depth, None)
        self._begun.add((list_id, depth))
        counts[depth] = counts[depth] + 1 if depth in counts else start(depth)
        self._counts[kind] = {n: start(n) for n in range(min(depth, 9))} | counts
        if setting(depth, "numFmt") == "bullet":
            return "-"

        def number(place: re.Match[str]) -> str:
            style = setting(level := int(place[1]) - 1, "numFmt")
            return "" if style == "none" else numeral(counts.get(level, start(level)), style)

        return re.sub(r"%(\d)", number, setting(depth, "lvlText"))

    def _inherited(self, style_id: str) -> Iterator[Element]:
        for _ in range(20):  # styles may be based on each other
            if (style := self._styles.get(style_id)) is None:
                return
            yield style
            style_id = self._value([style], "basedOn")

    def _by(self, part: Element, name: str, key: str) -> dict[str, Element]:
        return {each.get(self._w + key, "?"): each for each in part.iterfind(self._w + name)}

    def _value(self, holders: Sequence[Element | None], path: str, default: str = "") -> str:
        """The setting of the first holder that has it."""
        path = "/".join(self._w + step for step in path.split("/"))
        found = (holder.find(path) for holder in holders if holder is not None)
        return next((e.get(f"{self._w}val", default) for e in found if e is not None), default)
