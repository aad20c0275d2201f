"""An HTML page as blocks of text. Nothing that it refers to is fetched or run."""

import re
import warnings
from collections.abc import Iterable

from bs4 import BeautifulSoup, Tag
from bs4.element import NavigableString, PageElement, PreformattedString

from dd_harness.sources.blocks import Block

_NOT_TEXT = {"script", "style", "template", "title"}
_EMBEDDED = {"img", "iframe", "object", "embed", "video", "audio", "canvas", "svg"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "caption", "center", "dd", "details", "div"),
    *("dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend"),
    *("main", "option", "p", "section", "summary", "table", "td", "th", "tr"),
}
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_MARKS = {"sup": ("^", ""), "q": ('"', '"')} | dict.fromkeys(("s", "del", "strike"), ("~~", "~~"))
_STYLES = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_ROMAN = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l")),
    *((40, "xl"), (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)
_MAX_SPAN = 1000


def html_blocks(html: str, notes: list[str]) -> list[Block]:
    with warnings.catch_warnings(action="ignore"):  # such as that XHTML looks like XML
        page = BeautifulSoup(html, "lxml")
    return blocks_of(page, notes)


def blocks_of(page: BeautifulSoup, notes: list[str]) -> list[Block]:
    left_out: set[str] = set()
    blocks = _Writer(left_out).blocks_in(page)
    if left_out:
        notes.append(f"left out: {', '.join(sorted(left_out))}")
    title = " ".join(page.title.get_text().split()) if page.title else ""
    if blocks and title and all(block.text != title for block in blocks):
        blocks.insert(0, Block(title))
    return blocks


def numeral(number: int, style: str | None) -> str:
    """A list's number, in a style as Word names it."""
    if not 0 < number < 4000 or not style or not style.endswith(("Letter", "Roman")):
        return f"{number:02}" if style == "decimalZero" else str(number)
    text = ""
    if style.endswith("Letter"):
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for value, letters in _ROMAN:
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.startswith("upper") else text


class _Writer:
    def __init__(self, left_out: set[str]) -> None:
        self._left_out = left_out
        self._blocks: list[Block] = []
        self._text: list[str] = []
        self._marker = ""
        """What the next text begins with, as a list's item."""
        self._lists = 0

    def blocks_in(self, tag: Tag) -> list[Block]:
        self._write(tag.children)
        self._end_block()
        return self._blocks

    def _line(self, tag: Tag) -> str:
        return " ".join(" ".join(b.text for b in _Writer(self._left_out).blocks_in(tag)).split())

    def _end_block(self) -> None:
        lines = (" ".join(line.split()) for line in "".join(self._text).split("\n"))
        if text := "\n".join(filter(None, lines)):
            self._blocks.append(Block(self._marker + text, tight=self._lists > 0))
            self._marker = ""
        self._text = []

    def _write(self, nodes: Iterable[PageElement]) -> None:
        for node in nodes:
            if isinstance(node, Tag):
                if self._is_read(node):
                    self._tag(node)
            elif isinstance(node, NavigableString) and not isinstance(node, PreformattedString):
                self._text.append(node.replace("\n", " ").replace("\xad", ""))

    def _is_read(self, tag: Tag) -> bool:
        unseen = re.search(r"display\s*:\s*none", str(tag.get("style", "")), re.I)
        if unseen or tag.get("hidden") not in (None, "until-found"):
            self._left_out.add("hidden text")
        elif tag.name == "nav" or tag.get("role") == "navigation":
            self._left_out.add("navigation")
        else:
            return tag.name not in _NOT_TEXT
        return False

    def _tag(self, tag: Tag) -> None:
        name = tag.name
        if name in _EMBEDDED:
            self._left_out.add("pictures and embedded content")
        if name == "br":
            self._text.append("\n")
        elif name == "img":
            self._text.append(f" [image: {tag['alt']}] " if tag.get("alt") else "")
        elif name == "input" and tag.get("type") in ("checkbox", "radio"):
            self._text.append("[x] " if tag.has_attr("checked") else "[ ] ")
        elif name in _HEADINGS or name == "pre":
            self._end_block()
            text = tag.get_text().strip("\n") if name == "pre" else self._line(tag).rstrip(" ¶")
            self._blocks += [Block(text, _HEADINGS.get(name, 0))] if text.strip() else []
        elif name in ("ul", "ol", "menu"):
            self._list(tag)
        elif name == "table" and not tag.find(["h1", "h2", "h3", "table"]):  # else it is a layout
            self._table(tag)
        elif name in _BLOCKS or name == "li":
            self._end_block()
            self._write(tag.children)
            self._end_block()
        else:
            before, after = _around(tag)
            self._text.append(before)
            self._write(tag.children)
            self._text.append(after)

    def _list(self, tag: Tag) -> None:
        self._end_block()
        step = -1 if tag.has_attr("reversed") else 1
        first = len(tag.find_all("li", recursive=False)) if step < 0 else 1
        number = _number(tag, "start", first) - step
        self._lists += 1
        for item in tag.children:
            if isinstance(item, Tag) and item.name == "li" and self._is_read(item):
                self._end_block()
                number = _number(item, "value", number + step)
                label = f"{numeral(number, _STYLES.get(str(tag.get('type'))))}."
                self._marker = f"{'  ' * (self._lists - 1)}{label if tag.name == 'ol' else '-'} "
            self._write([item])
        self._end_block()
        self._lists, self._marker = self._lists - 1, ""

    def _table(self, table: Tag) -> None:
        """A cell that spans rows is repeated in each, so that a row can be read alone."""
        self._end_block()
        above: dict[int, tuple[str, int]] = {}
        header = ""
        for row in self._within(table, ("tr",)):
            cells = {column: text for column, (text, _) in above.items()}
            above = {column: (text, n - 1) for column, (text, n) in above.items() if n > 1}
            column = 0
            for cell in self._within(row, ("td", "th")):
                text = self._line(cell).replace("|", "\\|")
                for _ in range(min(max(_number(cell, "colspan", 1), 1), _MAX_SPAN)):
                    while column in cells:
                        column += 1
                    if (more := _number(cell, "rowspan", 1) - 1) > 0:
                        above[column] = text, more
                    cells[column], text = text, ""
            if any(cells.values()):
                line = f"| {' | '.join(cells.get(n, '') for n in range(max(cells) + 1))} |"
                self._blocks.append(Block(line, tight=bool(header), header=header))
                header = header or line

    def _within(self, tag: Tag, names: tuple[str, ...]) -> Iterable[Tag]:
        """The rows or cells. A caption, or other text between them, is written as it comes."""
        for node in tag.children:
            if isinstance(node, Tag) and (node.name in names or node.find(names)):
                if self._is_read(node):
                    yield from [node] if node.name in names else self._within(node, names)
            else:
                self._write([node])
                self._end_block()


def _around(tag: Tag) -> tuple[str, str]:
    """What keeps the meaning of inline markup: 10^3 is not 103, nor is struck text in force."""
    if tag.name == "a":
        link = str(tag.get("href", "")).strip().removeprefix("mailto:")
        is_elsewhere = link.startswith(("http://", "https://")) or "@" in link
        return "", f" ({link})" if is_elsewhere and link.rstrip("/") not in tag.get_text() else ""
    if tag.name not in _MARKS or re.fullmatch(r"\[.*|st|nd|rd|th|", tag.get_text().strip()):
        return "", ""
    return _MARKS[tag.name]


def _number(tag: Tag, attribute: str, default: int) -> int:
    given = str(tag.get(attribute, "")).strip()
    return int(given) if re.fullmatch(r"-?\d{1,9}", given) else default
