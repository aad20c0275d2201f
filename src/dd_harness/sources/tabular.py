"""CSV, TSV and xlsx as people save them: rows of text under the names of a header.

Nothing here knows about pins. `read_table` serves any code that takes a table from a person.
"""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from typing import Literal, TextIO

from dd_harness.base.errors import ConfigError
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
Quotes = Literal["syntax", "text"]
"""Whether quotes enclose cells, or are characters like any other."""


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
    quotes: Quotes | None = None


def read_table(file: SavedFile, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its number. Column names are in lower case."""
    with _opened(file, layout) as (read, header, is_workbook), closing(read()) as rows:
        body = _body(file, _tidy(rows), header, layout.last_row, read)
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
            readings = {each: partial(_delimited, file, each, layout.quotes) for each in delimiters}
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
    if first == "\t" and not layout.quotes and (doubt := _tsv_quotes(file)[1]):
        file.notes.append(doubt)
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


class _Noted:
    """Rows that share one note, however many they are."""

    def __init__(self, file: SavedFile, what: str) -> None:
        self._file, self._what = file, what
        self._first = self._count = 0

    def add(self, number: int) -> None:
        self._first, self._count = self._first or number, self._count + 1

    def note(self) -> None:
        if self._count:
            more = f", and {self._count - 1} more like it" * (self._count > 1)
            self._file.notes.append(f"row {self._first} {self._what}{more}")


def _below(file: SavedFile, rows: Iterable[Row], header: Row) -> Iterator[Row]:
    repeats = _Noted(file, "was left out as a repeat of the header")
    for row in rows:
        if row[0] > header[0] and row[1] == header[1]:
            repeats.add(row[0])
        elif row[0] > header[0]:
            yield row
    repeats.note()


def _body(
    file: SavedFile, rows: Iterable[Row], header: Row, end: int | None, again: Callable[[], Rows]
) -> Iterator[Row]:
    """The rows under the header, without its repeats in joined files and a closing total."""
    if end is not None:
        yield from _below(file, takewhile(lambda row: row[0] <= end, rows), header)
        return
    below = _below(file, rows, header)
    if (last := next(below, None)) is None:
        return
    for row in below:
        yield last
        last = row
    label, *others = filter(None, last[1])
    if _TOTAL.fullmatch(label) and _width(header[1]) > 1 and all(map(_AMOUNT.fullmatch, others)):
        with closing(again()) as every:
            if not _adds_up(last[1], (c for n, c in _tidy(every) if header[0] < n < last[0])):
                cause = f"{label!r} could be a record or a total, but sums no column"
                remedy = f"give --last-row {last[0]} to keep it, or {last[0] - 1} to leave it out"
                raise file.error(last[0], cause, remedy)
        file.notes.append(f"row {last[0]} was left out as a total; --last-row {last[0]} keeps it")
        return
    if not others and _width(header[1]) > 2 and not label.startswith("#"):
        file.notes.append(f"row {last[0]} has one cell; if it is a footnote, give --last-row")
    yield last


def _adds_up(total: list[str], rows: Iterable[list[str]]) -> bool:
    """Whether a figure is the sum of its column, but for rounding, or the number of rows."""
    stated = {
        (column, point): figure
        for column, cell in enumerate(total)
        for point in ".,"
        if (figure := _figure(cell, point)) is not None
    }
    sums, count = dict.fromkeys(stated, 0.0), 0
    for cells in rows:
        count += 1
        for column, point in stated:
            sums[column, point] += (column < len(cells) and _figure(cells[column], point)) or 0
    return any(
        figure == count or math.isclose(figure, sums[place], rel_tol=0.005)
        for place, figure in stated.items()
    )


def _figure(cell: str, point: str) -> float | None:
    try:
        digits = re.sub(rf"[^\d{point}-]", "", cell).replace(",", ".")
        return float(digits) if _AMOUNT.fullmatch(cell) else None
    except ValueError:
        return None


def _named(
    file: SavedFile, rows: Iterable[Row], header: Row, layout: Layout, *, ragged: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    names = _names(file, header, layout)
    comments = _Noted(file, "was left out as a comment")
    short = _Noted(file, "has too few cells, which stray quotes can cause, and was filled up")
    width, unnamed = len(names), [n for n, cell in zip(names, header[1], strict=False) if not cell]
    for number, cells in rows:
        if len(cells) != width:
            if any(cells[width:]):
                cause = f"the row has {_width(cells)} cells and the header {width}"
                raise file.error(number, cause, "name the column, or quote the cell that was split")
            if len(cells) == 1 and not ragged:
                if cells[0].startswith("#"):
                    comments.add(number)
                    continue
                cause = f"{cells[0][:40]!r} is one cell under a header of {width}"
                raise file.error(number, cause, "add its other cells, or give --last-row")
            if len(cells) < width and not ragged and re.search(f"[{_DELIMITERS}]", "".join(cells)):
                short.add(number)
            cells = cells[:width] + [""] * (width - len(cells))
        row = dict(zip(names, cells, strict=True))
        for name in unnamed:
            if not row[name]:
                del row[name]
        yield number, row
    comments.note()
    short.note()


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


def _delimited(file: SavedFile, delimiter: str, quotes: Quotes | None) -> Rows:
    found = quotes or (_tsv_quotes(file)[0] if delimiter == "\t" else "syntax")
    width = 0
    for number, cells, lines in _parsed(file, delimiter, found):
        if len(lines) > 1 and not quotes and _could_be_rows(cells, lines, delimiter, width):
            cause = f"a quote joins this and the next {len(lines) - 1} lines, which look like rows"
            remedy = "give --quotes text if they are rows, or --quotes syntax if they are one"
            raise _BadQuotes(file.name, number, cause, remedy)
        width = max(width, len(cells))
        yield number, cells


def _could_be_rows(cells: list[str], lines: list[str], delimiter: str, width: int) -> bool:
    """A stray quote, and a later one such as an inch mark, make one cell of the rows between."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    # The two quotes may stand in different columns, so the table's `width` counts too.
    as_wide = len(rows) > 2 and len(rows[0]) == len(rows[-1]) == width
    if (as_wide or len(cells) < width) and all(len(row) > 1 for row in rows):
        return True
    joined = "".join(cell for cell in cells if "\n" in cell)
    if len(rows) == 2:  # two lines fit by chance, as an address does
        is_prose = f"{delimiter} " in joined and f"{delimiter} " not in lines[0].partition('"')[0]
        return not is_prose and all(len(row) == len(cells) for row in rows)
    if delimiter == "\t" and "\t" in joined:  # rows may lack their last, empty cells
        return all(len(row) > 1 and row[0].strip() for row in rows)
    return all(len(row) == len(cells) for row in rows)


def _tsv_quotes(file: SavedFile) -> tuple[Quotes, str | None]:
    """Spreadsheets quote the cells of a TSV file; databases leave quotes as they stand.

    With the answer comes a note, if the file does not prove it.
    """
    needed, needless, spanning, bare = 0, 0, 0, False
    try:
        for number, cells, lines in _parsed(file, "\t", "syntax"):
            if '"' not in lines[0]:
                continue
            written = lines[0].split("\t")
            if len(lines) > 1 or len(written) != len(cells):
                if any("\t" in cell for cell in cells):
                    spanning = spanning or number
                needed = needed or number
                continue
            for cell, as_written in zip(cells, written, strict=True):
                if not as_written.lstrip(" ").startswith('"'):
                    bare = bare or '"' in cell
                elif '"' in cell:
                    needed = needed or number
                else:
                    needless = needless or number
    except _BadQuotes as error:
        if "expected after" not in str(error):
            return "syntax", None  # the reading itself says what is wrong
        bare, needless, needed = True, needless or needed, 0
    if bare and not needed:
        kept = f"the quotes in row {needless} were kept as text, as others in the file must be"
        return "text", kept if needless else None
    if spanning:
        return "syntax", f"a quoted cell in row {spanning} holds tabs; --quotes text splits it"
    taken = f"the quotes around a cell in row {needless or needed} were taken off"
    in_doubt = bare or (needless and not needed)
    return "syntax", f"{taken}; --quotes text keeps them" if in_doubt else None


def _parsed(
    file: SavedFile, delimiter: str, quotes: Quotes
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Of each row: the line on which it begins, its cells, and the lines that it takes."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    taken: list[str] = []

    def lines(text: TextIO) -> Iterator[str]:
        in_quotes = False
        for line in _lines(file, text):
            in_quotes = (bool(taken) and in_quotes) != (line.count('"') % 2 == 1)
            # The end-of-file mark of DOS and spaces after a quote are no data. Those in a cell are.
            kept = in_quotes and quotes == "syntax" and line.endswith("\n")
            taken.append(line if kept else line.rstrip(" \n\x1a") + "\n")
            yield taken[-1]

    with file.text() as text:
        reader = csv.reader(
            lines(text),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quotes == "syntax" else csv.QUOTE_NONE,
            skipinitialspace=delimiter != " ",
            strict=True,
        )
        number = 1
        try:
            for cells in reader:
                yield number, cells, taken
                number, taken = reader.line_num + 1, []
        except csv.Error as error:
            remedy = "close the quoted cell and double any quote within it, or give --quotes text"
            raise _BadQuotes(file.name, number, f"the quotes are wrong ({error})", remedy) from None


def _lines(file: SavedFile, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            cause = f"the line is over the limit of {MAX_LINE_CHARACTERS} characters"
            raise file.error(number, cause, "split the record")
        yield "\n" if number == 1 and _DECLARED.match(line) else line  # Excel's `sep=;` line
