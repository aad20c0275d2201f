"""Exact terms: the numbers, dates, times, URLs and identifiers of a text, however written.

A term has a key for each way to read it. Evidence holds the keys of its terms, and of what follows
from them, such as the year of a date. A term is absent if the evidence holds none of its keys.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from operator import itemgetter
from typing import Literal

from dd_harness.base.cached import cached_property
from dd_harness.domain.identifiers import doi_key, keys_in_value, url_key

Key = str | Decimal
Kind = Literal["URL", "DOI", "address", "identifier", "name", "date", "time", "number"]
ADDRESSES = ("URL", "DOI", "address", "identifier")
"""The kinds that are checked even in code, and in a sentence that claims nothing."""


@dataclass(frozen=True, slots=True)
class Term:
    kind: Kind
    text: str
    keys: tuple[Key, ...]
    implies: tuple[Key, ...] = ()
    within: tuple[Decimal, Decimal] | None = None
    """Of a rounded number: the values that it may stand for."""
    measure: str | None = None
    """A time or a size in its base unit, so that 24 months equal two years."""
    loose: bool = False
    """It is often no figure from a source, as in "one of", so an answer is not held to it."""


_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: value * 10 for value, word in enumerate(_TENS.split(), 2)}
_HINTS = {word: Decimal(value) for value, word in enumerate(_ORDINALS.split(), 1)}
_HINTS |= {"once": Decimal(1), "single": Decimal(1), "twice": Decimal(2), "both": Decimal(2)}
_HINTS |= {"dozen": Decimal(12), "half": Decimal(50)}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"trillion": 10**12}
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "bn": 10**9, "b": 10**9}
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MEASURES: dict[str, tuple[str, int]] = {
    "second": ("seconds", 1), "minute": ("seconds", 60), "hour": ("seconds", 3600),
    "day": ("seconds", 86400), "week": ("seconds", 604800), "month": ("months", 1),
    "year": ("months", 12), "yr": ("months", 12), "decade": ("months", 120),
    "century": ("months", 1200),
    "kb": ("kB", 1), "mb": ("kB", 10**3), "gb": ("kB", 10**6), "tb": ("kB", 10**9),
}  # fmt: skip


def _any_of(words: Iterable[str]) -> str:
    """`re` passes over a choice by its first letter only if that letter has no flag for case."""
    alike = groupby(sorted(words, reverse=True), itemgetter(0))  # `sixty` comes before `six`
    return "|".join(
        f"(?-i:[{first}{first.upper()}])(?:{'|'.join(word[1:] for word in some)})"
        for first, some in alike
    )


_MONTH = (
    r"(?=[adfjmnos][aceopu][bcglnprtvy])"
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May|MAY)|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b\.?"
)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?\b"
_SPELLED = _any_of(_WORDS)
_SCALE = "|".join(_SCALES)
_IN_URL = r"(?:[^\s<>\"`|()\[\]{}\u2013\u2014\u201c\u201d\u3000-\u303f]|\([^\s()]{0,80}\))"
_DOMAINS = (
    "org|com|net|edu|gov|info|io|eu|uk|de|fr|nl|ch|se|dk|fi|ie|ca|au|nz|jp|cn|br|za"
    "|(?:at|be|es|in|it|no|pl|pt|us)(?=/)"  # with no path these are words, or kinds of file
)
_PLAIN_WORD = (
    rf"(?!(?:{_any_of([*_WORDS, *_HINTS])})\b|an?\ (?:{_any_of([*_SCALES, *_MEASURES])}))"
    r"(?-i:[a-zA-Z]{1,15}+)[.,:]?(?:\s++(?!(?:of\ )?\d)|$)"
)
"""No term begins in it. Most words are plain, and are passed over without trying each choice."""
_TERM = re.compile(
    rf"""(?=\S)(?:(?<![a-z0-9])|(?=\d))  # where any term may begin
    (?:(?<![a-z0-9])(?:
      (?P<plain>(?:{_PLAIN_WORD}){{1,50}})
    | (?P<doi>(?:(?:https?://)?(?:dx\.|www\.)?doi\.org/)?10\.\d{{4,9}}(?:/|%2f){_IN_URL}+)
    | (?P<url>(?:(?:https?|ftp|s3)://|www\.){_IN_URL}+)
    | (?<![.+_-])(?P<mail>[\w.+-]{{1,64}}@[\w-]+(?:\.[\w-]+)+)
    | (?<![.-])(?P<host>(?:[a-z0-9-]{{2,63}}\.){{1,5}}(?-i:{_DOMAINS})\b
        (?:/{_IN_URL}*)?)
    | (?P<opaque>[0-9a-f]{{8}}(?:-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}\b
        | (?:sha\d+:)?[0-9a-f]{{16,}}\b)
    | (?P<iso>\d{{4}}[-/](?:1[0-2]|0?[1-9])[-/](?:3[01]|[12]\d|0?[1-9])(?!\d)(?:T(?=\d))?)
    | (?P<numeric>[0-3]?\d[./-][0-3]?\d[./-](?:19|20)\d\d(?!\d))
    | (?P<date>{_DAY}(?:\ of)?[ -]{_MONTH}(?:,?[ -]\d{{4}}\b)?
        | {_MONTH}\ (?:{_DAY}(?![:.]\d)(?:,?\ \d{{4}}\b)?|(?:of\ )?\d{{4}}\b))
    | (?P<code>\d{{4}}(?:[- ]\d{{4}}){{2}}[- ]\d{{3}}[\dx]\b|97[89](?:-?\d){{10}}\b
        | (?=[\dx-]{{13}}(?![\w-]))\d+-\d+-\d+-[\dx]\b)
    | (?P<dotted>v?\d+(?:\.\d+){{2,}}(?![a-z0-9]))
    )
    | (?<![\d:])(?<![a-su-z])(?P<time>[0-2]?\d(?:(?:[:.][0-5]\d)?\ ?[ap]\.?m\b
        | :[0-5]?\d(?::\d\d(?:\.\d+)?)?(?!\d)(?:\ ?[ap]\.?m\b)?))
    | (?<![a-z0-9])(?:
      (?<![_-])(?P<word>(?=[a-z0-9_-]{{0,60}}\d)
        (?:[a-z]|\d+[a-z]+\d)[a-z0-9]*(?:[_-][a-z0-9]+|(?<=\d)\.\d[a-z0-9]*)*)
    | (?P<digits>(?:\d{{1,3}}(?:(?:,\d{{3}})+|(?:[ '\u202f]\d{{3}})+)(?!\d)(?:\.\d+)?
        | \d+(?:\.\d+|,\d\d?(?![\d,]))?|(?<![\w.)])\.\d+)(?:e[+-]?\d\d?\b)?)
        (?:[ -]?(?P<scale>{_SCALE})\b|(?P<short>k|m|bn|b)\b)?
    | (?P<spelled>(?:{_SPELLED}|a(?=\ (?:{_SCALE})\b))\b
        (?:[ -](?:{_SCALE})\b|(?:(?<=ty)|(?<=ed)|(?<=nd)|(?<=on))(?:\ and(?<!ty\ and))?
        [ -](?:{_SPELLED})\b){{0,8}})
    | (?P<hint>(?:{_any_of(_HINTS)})\b|an?(?=\ (?:{"|".join(_MEASURES)})\b))
    ))""",
    re.I | re.X,
)
_UNIT = re.compile(
    rf"\)?[ -]?(?:(?:calendar|working|business|full|whole|more|further) )?"
    rf"({'|'.join(_MEASURES)}|%|per ?cent)s?(?![a-z])",
    re.I,
)
_HEDGE = re.compile(
    r"(?:about|around|approximately|roughly|nearly|almost|some|over|under|than|least|~) ?[$€£]?$",
    re.I,
)
_POINTER = re.compile(
    r"(?:\b(?:passages?|steps?|options?|sources?|results?|method|documents?) (?:\d+(?:,| and|, and"
    r"| &) ){0,4}|out of |\[\^?(?:\d+, ?){0,4}|#)$",
    re.I,
)
_SPAN = re.compile(r"\b(?:for|after|within) an? $", re.I)
"""`For a year` is a figure, and `twice a year` is none."""
_PARTS = re.compile(r"\d+(?:\.\d+)?|[a-z]+")
_VERSIONED = re.compile(r"^([a-z][a-z-]*)-\d+\.\d+$")
_STOP = re.compile(r"\n|\. (?=[A-Z][a-z]* [a-z])")
_MAX_DIGITS = 30
_BATCH = 10_000


def terms_in(text: str, *, claimed: bool = True) -> Iterator[Term]:
    """Only of what is `claimed` does it matter whether a number is hedged, or points to a step."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.replace("½", ".5")).translate(_DASHES)
    for found in _TERM.finditer(text):
        if (kind := found.lastgroup) == "plain":
            continue
        said = found[0]
        if kind in ("doi", "url", "host", "mail"):
            yield _address(kind, said.rstrip(".,;:!?'*_\u2019"))
        elif kind in ("iso", "numeric", "date"):
            yield _date(kind, said.rstrip("T."))
        elif kind == "time":
            yield _time(said)
        elif kind == "opaque":  # a UUID or a hash, whose digits are no figures
            yield Term("identifier", said, (said.lower().rpartition(":")[2].replace("-", ""),))
        elif kind in ("code", "dotted", "word"):
            yield _identifier(kind, said)
        elif kind == "hint":
            value, unit = _HINTS.get(said.lower(), Decimal(1)), _UNIT.match(text, found.end())
            span = _SPAN.search(text, max(0, found.start() - 8), found.end() + 1) and unit
            said += span[0] if span else ""
            yield Term("number", said, (value,), measure=_measure(value, unit), loose=not span)
        else:
            yield _number(found, claimed)


_DASHES = {0x2010: "-", 0x2011: "-", 0x2212: "-", 0x200B: None, 0xAD: None}


def _address(kind: str, said: str) -> Term:
    if kind == "doi":
        return Term("DOI", said, (doi_key(said),), ("doi.org",))
    if kind == "mail":
        return Term("address", said, (said.lower(),), (said.lower().partition("@")[2],))
    page = url_key(said)
    host, *steps = re.split(r"[/?&=]", page)
    inside = [key for step in steps[:20] for term in terms_in(step) for key in term.keys]
    inside += [step for step in steps[-1:] if len(step) > 6]  # a ROR id
    domain = host.partition(".")[2]
    return Term("URL", said, (page,), (host, domain, page.partition("?")[0].rstrip("/"), *inside))


def _date(kind: str, said: str) -> Term:
    numbers = [int(part) for part in re.findall(r"\d+", said)]
    if kind == "iso":
        readings = [(numbers[0], numbers[1], numbers[2])]
    elif kind == "numeric":
        readings = [(numbers[2], numbers[1], numbers[0]), (numbers[2], numbers[0], numbers[1])]
    else:
        name = next(name for name in re.findall(r"\b[a-z]{3}", said.lower()) if name in _MONTHS)
        year, day = max(numbers), min(numbers)
        readings = [(year * (year > 31), _MONTHS.index(name) // 4 + 1, day * (day <= 31))]
    implied: list[Key] = [Decimal(number) for number in numbers]
    for year, month, day in readings:
        implied += [f"{year}/{month}/0", f"0/{month}/{day}"]
        implied += [] if year else [f"?/{month}/{day}"]
    keys = [f"{year}/{month}/{day}" for year, month, day in readings]
    keys += [f"?/{month}/{day}" for _, month, day in readings if day]  # evidence gave no year
    return Term("date", said, tuple(keys), tuple(implied))


def _time(said: str) -> Term:
    hour, minute, *_ = (*map(int, re.findall(r"\d+", said)), 0)
    half = re.search(r"[ap]", said.lower())
    hours = [hour % 12 + 12 * (half[0] == "p")] if half else [hour % 24]
    hours += [hour + 12] if not half and 0 < hour < 12 and said[0] != "0" else []
    numbers = (Decimal(hour), Decimal(minute), Decimal(hour % 12 or 12))
    keys: tuple[Key, ...] = tuple(f"{one}:{minute}" for one in hours)
    return Term("time", said, keys, numbers)


def _identifier(kind: str, said: str) -> Term:
    lower = said.lower()
    parts = [Decimal(p) if p[0].isdigit() else p for p in _PARTS.findall(lower) if p != "v"]
    if kind == "dotted":
        thousands = re.fullmatch(r"\d{1,3}(?:\.\d{3}){2,6}", said)
        keys = (lower.lstrip("v"), *([Decimal(said.replace(".", ""))] if thousands else ()))
        return Term("number", said, keys, tuple(parts[:1]))
    key = re.sub(r"[-_ ]", "", lower)
    if kind == "code":
        return Term("identifier", said, (key, *keys_in_value(said, "isbn")), tuple(parts))
    digits = sum(map(str.isdigit, said))
    if digits >= 5 and not re.fullmatch(r"[a-z]+(?:-\d+(?:\.\d+)?){1,2}", lower):
        pieces = re.split(r"[-_]", lower)  # as in report-2023-r3d100010468
        whole = (Decimal(piece) if piece.isdecimal() else piece for piece in pieces)
        return Term("identifier", said, (key,), tuple(whole))
    is_word = bool(re.fullmatch(r"[a-z]+\d[a-z]{3,}", lower))  # such as re3data and B2SHARE
    return Term("name", said, (key,), tuple(parts), loose=is_word)


def _number(found: re.Match[str], claimed: bool) -> Term:
    text, said, digits = found.string, found[0], found["digits"]
    before = text[max(0, found.start() - 40) : found.start()] if claimed else ""
    unit = _UNIT.match(text, found.end())
    implied: list[Key] = []
    if digits is None:
        value = _spelled(said)
        values, step = [value], Decimal(0)
    elif len(digits) > _MAX_DIGITS:
        return Term("identifier", said, (digits,))
    elif said.isdecimal():  # as most are
        value = Decimal(said)
        values, implied, step = [value], [value], Decimal(1)
    else:
        decimal_comma = re.fullmatch(r"\d+,\d\d?", digits)
        bare = Decimal(digits.replace(",", ".") if decimal_comma else re.sub(r"[, ']", "", digits))
        scale = _SCALES.get((found["scale"] or "").lower(), 1)
        short = _SHORT_SCALES.get((found["short"] or "").lower(), 1)
        value = bare * scale * short
        values = [value, *([bare] if short > 1 else ())]
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", digits):
            values.append(bare * 1000)
        if decimal_comma or " " in digits:  # it may be a list of numbers
            implied += map(Decimal, re.findall(r"\d+", digits))
        implied.append(bare)
        step = Decimal(1).scaleb(int(bare.as_tuple().exponent)) * scale * short
    within = None
    if value >= 20 and _HEDGE.search(before):
        within = value * Decimal("0.9"), value * Decimal("1.1")
    elif step and (step != 1 or value >= 20):
        within = value - step / 2, value + step / 2
    loose = bool(_POINTER.search(before)) or (digits is None and value <= 10 and not unit)
    measure = _measure(value, unit)
    if unit and not measure:
        values.append(value / 100)
    said += unit[0].removeprefix(")") if unit else ""
    return Term("number", said, tuple(values), tuple(implied), within, measure, loose)


def _spelled(said: str) -> Decimal:
    total = group = 0
    for word in re.findall(r"[a-z]+", said.lower()):
        if word == "hundred":
            group = (group or 1) * 100
        elif word in _SCALES:
            total, group = total + (group or 1) * _SCALES[word], 0
        else:
            group += _WORDS.get(word, 0)
    return Decimal(total + group)


def _measure(value: Decimal, unit: re.Match[str] | None) -> str | None:
    if unit is None or unit[1].lower() not in _MEASURES:
        return None
    base, factor = _MEASURES[unit[1].lower()]
    return f"{(value * factor).normalize():f} {base}"


def stretches(texts: Iterable[str]) -> list[str]:
    """The texts, cut where no term can run on, so that each stretch can be read by itself."""
    return _STOP.split("\n".join(texts))


def _is_long(term: Term) -> bool:
    """A list may have an item for each day or hour. Its length is no number of years, or of GB."""
    return bool(term.measure and not term.measure.endswith("seconds"))


class Known:
    """The terms of some texts."""

    def __init__(
        self, texts: Iterable[str], counts: Iterable[int] = (), others: Iterable["Known"] = ()
    ) -> None:
        """`counts` are numbers that an answer can reach by counting, such as a list's length."""
        self._counts = set(map(Decimal, counts))
        self._keys: set[Key] = set()
        self._measures: set[str] = set()
        self._bare: set[Key] = set()
        """The keys that stand somewhere with no unit, and outside any date or address."""
        self._versioned: set[str] = set()
        for other in others:
            self._counts |= other._counts
            self._keys |= other._keys
            self._measures |= other._measures
            self._bare |= other._bare
            self._versioned |= other._versioned
        for text in texts:
            for term in terms_in(text, claimed=False):
                keys = [key for key in term.keys if not str(key).startswith("?")]
                self._keys.update(keys, term.implies)
                if term.measure:
                    self._measures.add(term.measure)
                elif term.kind not in ("date", *ADDRESSES):
                    self._bare.update(keys, term.implies)
                self._versioned.update(_VERSIONED.findall(term.text.lower()))

    @cached_property
    def _numbers(self) -> list[list[Decimal]]:
        """In sorted batches, since nothing interrupts a sort."""
        found = [key for key in self._keys if isinstance(key, Decimal)]
        return [sorted(found[at : at + _BATCH]) for at in range(0, len(found), _BATCH)]

    def states(self, term: Term) -> bool:
        """It `holds` the term, and would with any further texts."""
        if term.measure:
            return term.measure in self._measures or term.keys[0] in self._bare
        return not self._keys.isdisjoint(term.keys)

    def holds(self, term: Term) -> bool:
        if self.states(term):
            return True
        if term.measure and term.keys[0] in self._keys:
            return False  # ten months, where the evidence says ten years
        if not self._keys.isdisjoint(term.keys):
            return True
        if self._versioned.intersection(_VERSIONED.findall(term.text.lower())):
            return False  # GPL-3.0, where the evidence has GPL-2.0 and some other 3
        if term.kind == "name":  # Apache-2.0 may be written Apache License, version 2
            return all(part in self._keys for part in term.implies if isinstance(part, Decimal))
        if term.keys[0] in self._counts and "." not in term.text and not _is_long(term):
            return True
        if term.within is None:
            return False
        least, most = term.within
        return any(bisect_left(some, least) < bisect_right(some, most) for some in self._numbers)
