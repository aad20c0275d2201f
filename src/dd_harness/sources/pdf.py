"""A PDF's text as blocks, from PDFium's characters with their sizes and places.

A PDF has no paragraphs, cells or headings. They are told by gaps, by bookmarks and by type.
"""

import ctypes
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from dd_harness.sources.blocks import MAX_CHARACTERS, Block, Unreadable, too_long

MAX_PAGES = 5000

_OCR = "run OCR on it first, such as with ocrmypdf"
_STAMP = 100
"""A page that a picture fills is a scan if it has fewer characters, such as a scanner's stamp."""
_CELL_GAP = 1.2
"""A gap between cells, in heights of the type."""
_BROKEN = "\x02"
"""PDFium's mark for a hyphen at the end of a line."""
_BROKEN_WORD = re.compile(rf"\b(\w+){_BROKEN} ?(\w+)")
_ITEM = re.compile(r"[-\u2013\u2022\u25aa\u25cf\u25e6*] |\(?(\d{1,3}(\.\d+)*|[a-z]|[ivx]+)[.)] |\^")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_UNKNOWN = re.compile("[\0\1\3-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")


@dataclass
class Line:
    """A line, or the lines of a paragraph with the place of the last."""

    text: str
    page: int
    size: float
    bold: bool
    y: float
    width: float
    in_margin: bool


def pdf_blocks(path: Path, notes: list[str]) -> list[Block]:
    try:
        document = pdfium.PdfDocument(path)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("is encrypted", "save a copy without its password") from None
        raise
    with closing(document):
        lines = _without_running_heads(_read(document, notes), notes)
        bookmarks = list(_bookmarks(document))
    pages = groupby(_paragraphs(lines), lambda one: one.page)
    paragraphs = [one for _, page in pages for one in _with_footnotes_moved(list(page))]
    levels = _by_bookmarks(paragraphs, bookmarks) or _by_type(paragraphs)
    mended = _mender("\n".join(one.text for one in paragraphs))
    blocks = []
    for position, one in enumerate(paragraphs):
        text = _BROKEN_WORD.sub(mended, one.text).replace(_BROKEN, "-")
        level = levels.get(position, 0)
        text = text.replace(" | ", " ") if level else text
        blocks.append(Block(text, level, one.page, tight=" | " in text))
    return blocks


def _mender(text: str) -> Callable[[re.Match[str]], str]:
    """Whether a hyphen at a line's end belongs to its word is told by the rest of the text."""
    words = set(re.findall(r"[^\W\d]+", _BROKEN_WORD.sub(" ", text).lower()))
    known = [(start + end).lower() in words for start, end in _BROKEN_WORD.findall(text)]
    hyphenates = sum(known) > len(known) / 4

    def mended(broken: re.Match[str]) -> str:
        start, end = broken.groups()
        is_compound = (
            not (start + end).isalpha() or not end.islower() or {start.lower(), end} <= words
        )
        is_one_word = (start + end).lower() in words or (hyphenates and not is_compound)
        return start + end if is_one_word else f"{start}-{end}"

    return mended


def _read(document: Any, notes: list[str]) -> list[Line]:
    if len(document) > MAX_PAGES:
        raise Unreadable(f"has over the limit of {MAX_PAGES} pages", "split it")
    lines: list[Line] = []
    pages: dict[str, list[int]] = defaultdict(list)
    total, has_text = 0, False
    for number in range(1, len(document) + 1):
        with closing(document[number - 1]) as page, closing(page.get_textpage()) as characters:
            if (total := total + characters.count_chars()) > MAX_CHARACTERS:
                raise too_long()
            own = list(_lines(characters, number, page.get_bbox()))
            text = "".join(line.text for line in own)
            pictures = [p.get_bounds() for p in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
            covered = sum((right - left) * (top - low) for left, low, right, top in pictures)
            if len(_UNKNOWN.findall(text)) > len(text) / 3:
                pages["text in a font that does not name its letters"].append(number)
                continue
            if not text or (len(text) < _STAMP and covered > math.prod(page.get_size()) / 2):
                if raw.FPDFPage_CountObjects(page):
                    pages["a scan or picture with no text"].append(number)
            else:
                has_text = True
                pages["pictures"] += [number] if pictures else []
            pages["comments or form fields"] += [number] if _is_annotated(page) else []
            lines += own
    if not has_text:
        raise Unreadable("has no text that can be read: it is a scan, or only pictures", _OCR)
    for what, numbers in pages.items():
        if numbers:
            more = f" and {len(numbers) - 20} more" if len(numbers) > 20 else ""
            notes.append(f"left out: {what}, on page {', '.join(map(str, numbers[:20]))}{more}")
    if document.count_attachments():
        notes.append("left out: attached files")
    for line in lines:
        line.text = _UNKNOWN.sub("\ufffd", line.text)
    return lines


def _is_annotated(page: Any) -> bool:
    kinds = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kinds.add(raw.FPDFAnnot_GetSubtype(annotation))
        raw.FPDFPage_CloseAnnot(annotation)
    return bool(kinds - {raw.FPDF_ANNOT_LINK})


def _lines(characters: Any, page: int, box: tuple[float, ...]) -> Iterator[Line]:
    handle, matrix, edges = characters.raw, raw.FS_MATRIX(), raw.FS_RECTF()
    x, y = ctypes.c_double(), ctypes.c_double()
    line: Line | None = None
    text: list[str] = []
    left = right = 0.0
    last, spaced, raised = 0, False, False

    def ended(line: Line) -> Line:
        whole = "".join(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        whole = whole.translate(_LIGATURES)
        whole = re.sub("^[\ue000-\uf8ff] ?", "\u2022 ", whole)  # Word's bullets, in the font Symbol
        if (marker := _ITEM.match(whole)) and whole.startswith("| ", marker.end()):
            whole = whole.replace("| ", "", 1)
        bold = line.bold and _is_bold(handle, last)
        return replace(line, text=whole, bold=bold, width=right - left)

    for index in range(characters.count_chars()):
        letter = chr(raw.FPDFText_GetUnicode(handle, index))
        if letter.isspace():
            spaced = True
            continue
        raw.FPDFText_GetMatrix(handle, index, matrix)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        raw.FPDFText_GetLooseCharBox(handle, index, edges)
        size = abs(raw.FPDFText_GetFontSize(handle, index)) * math.hypot(matrix.c, matrix.d)
        base, start, end = y.value, edges.left, edges.right
        if turned := abs(matrix.b) > abs(matrix.a):  # as on a page in landscape
            way = math.copysign(1, matrix.b)
            base, (start, end) = -way * x.value, sorted((way * edges.bottom, way * edges.top))
        if line and abs(base - line.y) > 0.7 * max(size, line.size):
            yield ended(line)
            line = None
        if line is None:
            in_margin = not turned and not 0.1 < (base - box[1]) / (box[3] - box[1]) < 0.9
            line = Line("", page, round(size, 1), _is_bold(handle, index), base, 0, in_margin)
            text, left, raised = [], start, False
        else:
            was_raised, raised = raised, size < 0.9 * line.size and base - line.y > 0.15 * line.size
            if start - right > _CELL_GAP * line.size:
                text.append(" | ")
            elif raised and not was_raised:  # a footnote's mark is no digit of the number before
                text.append("^")
            elif spaced or (size > 1.1 * line.size and line.y - base > 0.15 * size):
                text.append(" ")
            if size > 1.1 * line.size:
                line.size, line.y = round(size, 1), base
        text.append(_BROKEN if letter in "\ufffe\xad" else letter)
        right, last, spaced = end, index, False
    if line:
        yield ended(line)


def _is_bold(handle: Any, index: int) -> bool:
    name = ctypes.create_string_buffer(256)
    raw.FPDFText_GetFontInfo(handle, index, name, len(name), None)
    return bool(re.search(rb"(?i)bold|black|cmbx|-medi$", name.value))


def _without_running_heads(lines: list[Line], notes: list[str]) -> list[Line]:
    """A line in the margin that most pages repeat, but for the page's number, is kept once."""

    def forms(line: Line) -> Iterator[tuple[object, ...]]:
        if line.in_margin:
            yield round(line.y), line.text
            for n in re.finditer(r"\b\d{1,5}\b", line.text[:200]):
                yield (
                    round(line.y),
                    line.text[: n.start()],
                    int(n[0]) - line.page,
                    line.text[n.end() :],
                )

    counts = Counter(form for form, _ in {(f, line.page) for line in lines for f in forms(line)})
    enough = max(2, len({line.page for line in lines}) / 2)
    heads: dict[object, Line] = {}
    body = []
    for line in lines:
        if form := next((form for form in forms(line) if counts[form] >= enough), None):
            heads.setdefault(form, line)
        else:
            body.append(line)
    if heads:
        notes.append("lines that head or foot most pages were kept once, at the start")
    first = lines[0].page
    return [replace(line, size=0, page=first) for line in heads.values()] + body


def _paragraphs(lines: list[Line]) -> list[Line]:
    widest: dict[int, float] = defaultdict(float)
    for line in lines:
        widest[line.page] = max(widest[line.page], line.width)
    paragraphs: list[list[Line]] = []
    for before, line in zip([None, *lines], lines, strict=False):
        if (
            before
            and (before.page, before.size, before.bold) == (line.page, line.size, line.bold)
            and 0 < before.y - line.y < 1.7 * line.size
            and (before.width > 0.75 * widest[line.page] or line.text[0].islower())
            and " | " not in before.text + line.text
            and not _ITEM.match(line.text)
        ):
            paragraphs[-1].append(line)
        else:
            paragraphs.append([line])
    return [replace(each[-1], text=" ".join(line.text for line in each)) for each in paragraphs]


def _with_footnotes_moved(page: list[Line]) -> list[Line]:
    """Each goes from the foot of the page to below its mark, and so into the right section."""
    marks = {n: at for at, one in enumerate(page) for n in re.findall(r"\^(\d+)", one.text)}
    places: list[float] = list(range(len(page)))
    for at in reversed(range(len(page))):
        number = re.match(r"(\d+) ?[^\d.,|)\s]", page[at].text)
        if number and (mark := marks.get(number[1], at)) < at and page[at].size <= page[mark].size:
            places[at] = mark + 0.5
        elif not page[at].in_margin:
            break
    return [page[at] for at in sorted(range(len(page)), key=places.__getitem__)]


def _bookmarks(document: Any) -> Iterator[tuple[int, str, int]]:
    """Of each: its page, its title's letters and its level."""
    for bookmark in document.get_toc():
        place = bookmark.get_dest()
        if place and place.get_index() is not None and (title := _letters(bookmark.get_title())):
            yield place.get_index() + 1, title, bookmark.level + 1


def _letters(text: str) -> str:
    """Without a leading number, which a bookmark may lack."""
    return re.sub(r"[\W_]", "", text.casefold()).lstrip("0123456789")


def _by_bookmarks(paragraphs: list[Line], bookmarks: list[tuple[int, str, int]]) -> dict[int, int]:
    """The level of each heading by its position, if most bookmarks name a paragraph."""
    places: dict[tuple[int, str], list[int]] = defaultdict(list)
    for position, one in enumerate(paragraphs):
        places[one.page, _letters(one.text)] += [position] if one.size else []
    levels = {}
    for page, title, level in bookmarks:
        if same := places[page, title]:
            same.remove(position := max(same, key=lambda at: paragraphs[at].size))
            levels[position] = level
    return levels if len(levels) > max(1, len(bookmarks) / 2) else {}


def _by_type(paragraphs: list[Line]) -> dict[int, int]:
    """A heading is short, and larger or bolder than most of the text."""
    amounts: Counter[tuple[float, bool]] = Counter()
    for one in paragraphs:
        amounts[one.size, one.bold] += len(one.text)
    size, bold = amounts.most_common(1)[0][0]
    headings = {
        position: (one.size, one.bold)
        for position, one in enumerate(paragraphs)
        if (one.size > 1.12 * size > 0 or (one.size >= size and one.bold > bold))
        and len(one.text) <= 150
        and " | " not in re.sub(r"^[\d.]+ \| ", "", one.text)
        and re.search(r"[^\W\d]", one.text)
        and not one.text.endswith((".", ",", ";"))
    }
    types = sorted(set(headings.values()), reverse=True)
    return {position: types.index(kind) + 1 for position, kind in headings.items()}
