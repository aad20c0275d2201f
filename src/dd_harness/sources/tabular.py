"""CSV, TSV and xlsx as people save them: rows of text under the names of a header.

Nothing here knows about pins. `read_table` serves any code that takes a table from a person.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import TextIO

from dd_harness.errors import ConfigError
from dd_harness.sources.decoding import SavedFile

MAX_LINE_CHARACTERS = 2**20
HEADER_WITHIN = 100
"""The header is looked for in this many rows that are not empty."""

_DELIMITERS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|totaal|totale|合計|合计):?", re.IGNORECASE)
_AMOUNT = re.compile(r"[\W\d]+")

Row = tuple[int, list[str]]
"""A row's number, or in a text file the line on which it begins, and its cells."""
Rows = Generator[Row, None, None]


@dataclass(frozen=True)
class Layout:
    """What the person has said about the table. The rest is found."""

    columns: Sequence[str] = ()
    """Columns that the header has, in any case. They get this spelling."""
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    last_row: int | None = None
    keep_case: bool = False


def read_table(file: SavedFile, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its number. Column names are in lower case."""
    with _opened(file, layout) as (read, header, is_workbook), closing(read()) as rows:
        body = _body(file, _tidy(rows), header, layout.last_row)
        yield from _named(file, body, header, layout, ragged=is_workbook)


def read_header(file: SavedFile, layout: Layout) -> list[str]:
    """The header's cells as they are written, blank and repeated ones too."""
    with _opened(file, layout) as (_, (_, cells), _):
        return cells[: _width(cells)]


@contextmanager
def _opened(file: SavedFile, layout: Layout) -> Iterator[tuple[Callable[[], Rows], Row, bool]]:
    """A way to read the rows, the header, and whether the file is a workbook."""
    with file.binary() as start:
        is_workbook = start.read(4) == b"PK\x03\x04"
    with ExitStack() as stack:
        if is_workbook:
            from dd_harness.sources.workbook import sheets  # openpyxl is slow to import

            readings = stack.enter_context(sheets(file, layout.sheet))
        else:
            delimiters = layout.delimiter or _declared_delimiter(file) or _DELIMITERS
            readings = {each: partial(_delimited, file, each) for each in delimiters}
        chosen, header = _choose(file, readings, layout, is_workbook)
        yield readings[chosen], header, is_workbook


def loosely(name: str) -> str:
    """A name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())


def _choose(
    file: SavedFile, readings: dict[str, Callable[[], Rows]], layout: Layout, is_workbook: bool
) -> tuple[str, Row]:
    """The sheet or the delimiter that gives a header, and that header."""
    samples = {name: _sample(read(), layout, is_workbook) for name, read in readings.items()}
    headers = {name: row for name, rows in samples.items() if (row := _header(rows, layout))}
    if not headers:
        widest = max(samples, key=lambda name: _usual_width(samples[name]))
        likely = _header(samples[widest], Layout(header_row=layout.header_row))
        if likely is None:
            with closing(readings[widest]()) as rows:
                next(_tidy(rows), None)  # a mistake in the first row says more
            lacking = f"row {layout.header_row}" if layout.header_row else "rows"
            raise file.error(None, f"has no {lacking}")
        present = {loosely(cell) for cell in likely[1]}
        wanted = " or ".join(repr(c) for c in layout.columns if loosely(c) not in present)
        columns = ", ".join(repr(cell[:40]) for cell in likely[1][:30] if cell)
        raise file.error(likely[0], f"no column is named {wanted}", f"the columns are {columns}")
    if not is_workbook:
        fit = {name: _fit(header, samples[name]) for name, header in headers.items()}
        headers = {name: row for name, row in headers.items() if fit[name] == max(fit.values())}
    first = next(iter(headers))
    if len(headers) > 1 and (is_workbook or len(headers[first][1]) > 1):
        what = "sheet" if is_workbook else "delimiter"
        cause = f"the {what} could be {' or '.join(map(repr, headers))}"
        raise file.error(None if is_workbook else headers[first][0], cause, f"give --{what}")
    if is_workbook and len(readings) > 1:
        file.notes.append(f"the rows are those of the sheet {first!r}")
    if above := sum(number < headers[first][0] for number, _ in samples[first]):
        file.notes.append(f"the header is row {headers[first][0]}; {above} above it left out")
    return first, headers[first]


def _sample(rows: Rows, layout: Layout, is_workbook: bool) -> list[Row]:
    sample: list[Row] = []
    # Under a wrong delimiter quotes go wrong. Under the right one the full reading says so.
    with closing(rows), suppress(*(() if is_workbook else (_BadQuotes,))):
        below = (row for row in _tidy(rows) if row[0] >= (layout.header_row or 0))
        for row in islice(below, HEADER_WITHIN):
            sample.append(row)
    return sample


def _header(sample: list[Row], layout: Layout) -> Row | None:
    """The first row that has the columns and is as wide as the table, which a title is not."""
    wanted = {loosely(column) for column in layout.columns}
    rows = [
        (number, cells)
        for number, cells in sample
        if layout.header_row in (None, number) and wanted <= {loosely(cell) for cell in cells}
    ]
    width = _usual_width(sample)
    wide = (row for row in rows if _width(row[1]) >= width)
    return next(wide, rows[0] if rows else None)


def _fit(header: Row, sample: list[Row]) -> tuple[bool, float, int]:
    """A tie, as decimal commas make, goes to the reading that leaves out fewer rows."""
    below = [len(cells) == len(header[1]) for number, cells in sample if number >= header[0]]
    return len(header[1]) > 1, sum(below) / len(below), -header[0]


def _width(cells: list[str]) -> int:
    return max(position for position, cell in enumerate(cells, 1) if cell)


def _usual_width(sample: list[Row]) -> int:
    widths = Counter(_width(cells) for _, cells in sample)
    return max(widths, key=lambda width: (widths[width] * width, width), default=0)


def _tidy(rows: Iterable[Row]) -> Iterator[Row]:
    for number, cells in rows:
        tidied = [c.strip() if c.isascii() else _tidy_cell(c) for c in cells]
        if any(tidied):
            yield number, tidied


def _tidy_cell(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip().strip("\ufeff\u200b").strip())


def _body(file: SavedFile, rows: Iterable[Row], header: Row, last_row: int | None) -> Iterator[Row]:
    """The rows under the header, without its repeats in joined files and a closing total."""
    below = (row for row in rows if row[0] > header[0] and row[1] != header[1])
    if last_row is not None:
        yield from takewhile(lambda row: row[0] <= last_row, below)
        return
    if (last := next(below, None)) is None:
        return
    for row in below:
        yield last
        last = row
    label, *others = filter(None, last[1])
    if _TOTAL.fullmatch(label) and _width(header[1]) > 1 and all(map(_AMOUNT.fullmatch, others)):
        file.notes.append(f"row {last[0]} was left out as a total; --last-row {last[0]} keeps it")
        return
    if not others and _width(header[1]) > 2 and not label.startswith("#"):
        file.notes.append(f"row {last[0]} has one cell; if it is a footnote, give --last-row")
    yield last


def _named(
    file: SavedFile, rows: Iterable[Row], header: Row, layout: Layout, *, ragged: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    names = _names(file, header, layout)
    width, unnamed = len(names), [n for n, cell in zip(names, header[1], strict=False) if not cell]
    for number, cells in rows:
        if len(cells) != width:
            if any(cells[width:]):
                cause = f"the row has {_width(cells)} cells and the header {width}"
                raise file.error(number, cause, "name the column, or quote the cell that was split")
            if len(cells) == 1 and not ragged:
                if cells[0].startswith("#"):
                    continue
                cause = f"{cells[0][:40]!r} is one cell under a header of {width}"
                raise file.error(number, cause, "add its other cells, or give --last-row")
            cells = cells[:width] + [""] * (width - len(cells))
        row = dict(zip(names, cells, strict=True))
        for name in unnamed:
            if not row[name]:
                del row[name]
        yield number, row


def _names(file: SavedFile, header: Row, layout: Layout) -> list[str]:
    number, cells = header
    spellings = {loosely(column): column for column in layout.columns if column not in cells}
    names: dict[str, int] = {}
    for position, cell in enumerate(cells[: _width(cells)], 1):
        name = " ".join(cell.split()) or f"column {position}"
        if cell not in layout.columns:
            name = spellings.get(loosely(name), name if layout.keep_case else name.lower())
        if names.setdefault(name, position) != position:
            cause = f"columns {names[name]} and {position} are both named {name!r}"
            same = cells[names[name] - 1] == cell
            raise file.error(
                number, cause, "rename one" + ("" if same else ", or give --keep-case")
            )
    return list(names)


class _BadQuotes(ConfigError):
    pass


def _declared_delimiter(file: SavedFile) -> str | None:
    with file.text() as text:
        declared = _DECLARED.fullmatch(text.readline(16))
    return declared[1] if declared else None


def _delimited(file: SavedFile, delimiter: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    quoted = delimiter != "\t" or _quotes_are_syntax(file)
    with file.text() as text:
        reader = csv.reader(
            _lines(file, text),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=delimiter != " ",
            strict=True,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            remedy = "close the quoted cell, and double any quote within it"
            raise _BadQuotes(file.name, line, f"the quotes are wrong ({error})", remedy) from None


def _quotes_are_syntax(file: SavedFile) -> bool:
    """Spreadsheets quote the cells of a TSV file; databases leave quotes as they stand."""
    with file.text() as text:
        try:
            for _ in csv.reader(_lines(file, text), delimiter="\t", strict=True):
                pass
        except csv.Error as error:
            return "expected after" not in str(error)
    return True


def _lines(file: SavedFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            cause = f"the line is over the limit of {MAX_LINE_CHARACTERS} characters"
            raise file.error(number, cause, "split the record")
        # Excel's `sep=;` line, the end-of-file mark of DOS and spaces after a quote are no data.
        yield "\n" if number == 1 and _DECLARED.match(line) else _trimmed(line)


def _trimmed(line: str) -> str:
    return line.rstrip(" \n\x1a") + "\n"
