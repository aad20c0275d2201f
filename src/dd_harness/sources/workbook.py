"""The sheets of an xlsx workbook, with each cell as the text that a person sees in it."""

import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from itertools import repeat
from typing import IO, Any
from xml.etree.ElementTree import tostring

import openpyxl
from defusedxml import ElementTree

from dd_harness.base.errors import HarnessError
from dd_harness.sources.decoding import SavedFile

MAX_UNPACKED_BYTES = 2**28

Rows = Generator[tuple[int, list[str]], None, None]

_STYLES = "xl/styles.xml"
_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|(.)', re.DOTALL)
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)


@contextmanager
def sheets(file: SavedFile, named: str | None) -> Iterator[dict[str, Callable[[], Rows]]]:
    """By title, a way to read the sheet that is named, or else each visible one."""
    with ExitStack() as stack:

        def load(*, values: bool) -> Any:
            stream = stack.enter_context(_without_looks(file))
            book = openpyxl.load_workbook(stream, read_only=True, data_only=values)
            return stack.enter_context(closing(book))

        stack.enter_context(warnings.catch_warnings(action="ignore"))
        warnings.filterwarnings("error", "Cell .* is marked as a date")  # it would become #VALUE!
        with _readable(file):
            formulas = load(values=False) if _has_formulas(file) else None
            every = load(values=True).worksheets
        if named is None:
            chosen = [sheet for sheet in every if sheet.sheet_state == "visible"]
        else:
            chosen = [sheet for sheet in every if sheet.title.casefold() == named.casefold()]
        if not chosen:
            titles = ", ".join(repr(sheet.title) for sheet in every)
            cause = f"has no sheet {named!r}" if named else "has no visible sheet"
            raise file.error(None, cause, f"give --sheet with one of {titles}")
        if named is None and (hidden := [s.title for s in every if s not in chosen]):
            file.notes.append(f"hidden sheets were left out: {', '.join(map(repr, hidden))}")
        yield {s.title: partial(_rows, file, s, formulas and formulas[s.title]) for s in chosen}


@contextmanager
def _without_looks(file: SavedFile) -> Iterator[IO[bytes]]:
    """A copy whose styles are only number formats: openpyxl refuses looks that Excel accepts."""
    with file.binary() as original, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(original, copy)
        with zipfile.ZipFile(copy, "a") as archive:
            if _STYLES in archive.namelist():
                styles = ElementTree.fromstring(archive.read(_STYLES))
                styles[:] = [*styles.findall("{*}numFmts"), *styles.findall("{*}cellXfs")]
                styles.attrib.clear()
                for style in styles.iterfind("{*}cellXfs/*"):
                    number_format = style.get("numFmtId", "0")
                    style.clear()
                    style.set("numFmtId", number_format)
                archive.writestr(_STYLES, tostring(styles))  # of two of a name, the last is read
        yield copy


def shown(value: object, number_format: str | None) -> str:
    """Dates and times are ISO 8601, because what a person sees of them depends on their country."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.15g}" if type(value) is float else value), number_format)
    if isinstance(value, datetime):
        whole_day = value.time() == time() and "h" not in (number_format or "").lower()
        return value.date().isoformat() if whole_day else value.isoformat(" ")
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        minutes, rest = divmod(abs(value), timedelta(minutes=1))
        seconds = f"{rest.seconds:02}.{rest.microseconds:06}".rstrip("0").rstrip(".")
        return f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds}"
    text = _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), str(value))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _number(value: Decimal, number_format: str | None) -> str:
    """The number in a format of digits and literal text; in any other, all its digits."""
    sections = (number_format or "").split(";")
    own_sign = value < 0 and len(sections) > 1
    parts = _FORMAT_PART.findall(sections[own_sign])
    codes = "".join(part[3] for part in parts)
    digits = re.fullmatch(r"[^0#]*?([0#][0#, ()-]*?)(?:\.([0#]*))?[^0#,.]*", codes)
    # A condition chooses among the sections, and a closing comma counts in thousands.
    is_conditional = re.search(r"\[[<>=]", number_format or "")
    if digits is None or is_conditional or re.search(r"[A-Za-z?/@]|,(?![0#])", codes):
        return f"{value:f}"
    decimals = digits[2] or ""
    size = abs(value) * (100 if "%" in codes else 1)
    rounded = size.quantize(Decimal(1).scaleb(-len(decimals)), context=_ROUNDING)
    whole, _, fraction = f"{rounded:{',' if ',' in digits[1] else ''}f}".partition(".")
    whole = whole.lstrip("0").zfill(digits[1].count("0"))
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    # The whole part fills its places from the right, and the first place takes what is left.
    places = len(re.findall("[0#]", digits[1]))
    padded = whole.rjust(places, "\0")
    fill = iter([padded[: len(padded) - places + 1], *padded[len(padded) - places + 1 :]])
    text = "-" if value < 0 and not own_sign else ""
    for *literals, code in parts:
        if code in ("0", "#"):
            text += next(fill, "").strip("\0")
        elif code == ".":
            text += f".{fraction}" if fraction else ""
        elif code != ",":
            text += code or "".join(literals)
    if own_sign and not re.search(r"[-(\u2212\u25b2\u25b3]|[CD]R", text):
        return f"-{text}"  # only a colour showed the sign
    return text or f"{value:f}"  # `#` shows nothing for 0


def _is_rounded(value: object, text: str) -> bool:
    if type(value) is not float:
        return False
    digits = f"{Decimal(f'{abs(value):.15g}'):f}".replace(".", "").strip("0")
    return digits not in re.sub(r"\D", "", text)


def _rows(file: SavedFile, sheet: Any, formulas: Any) -> Rows:
    with _readable(file):
        for each in filter(None, (sheet, formulas)):
            each.reset_dimensions()  # some programs state a wrong size
        rounded = False
        written = formulas.iter_rows() if formulas else repeat(())
        for number, (cells, sources) in enumerate(zip(sheet.iter_rows(), written, strict=False), 1):
            for cell, source in zip(cells, sources, strict=False):
                if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                    cause = f"the formula in {source.coordinate} has no saved value"
                    raise file.error(number, cause, "open the workbook and save it again")
            texts = [shown(cell.value, cell.number_format) for cell in cells]
            for cell, text in zip(cells, texts, strict=True):
                if not rounded and (rounded := _is_rounded(cell.value, text)):
                    where = f"{cell.coordinate} of {sheet.title!r} holds {cell.value:.15g}"
                    file.notes.append(f"numbers are rounded as they are shown: {where}, not {text}")
            yield number, texts


def _has_formulas(file: SavedFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            cause = f"unpacks to over the limit of {MAX_UNPACKED_BYTES} bytes for a workbook"
            raise file.error(None, cause, "save it as CSV")
        if any(re.match(r"xl/(comments|worksheets/_rels/)", name) for name in archive.namelist()):
            file.notes.append("only cells are read: no comment, drawing or link's address")
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        for name in sheets:
            with archive.open(name) as sheet:
                tail = b""
                while block := sheet.read(2**20):
                    if _FORMULA.search(tail + block):
                        return True
                    tail = block[-16:]
    return False


@contextmanager
def _readable(file: SavedFile) -> Iterator[None]:
    try:
        yield
    except HarnessError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged workbook
        cause = f"is not a readable xlsx workbook ({str(error)[:100]})"
        raise file.error(None, cause, "save it again as xlsx or CSV") from None
