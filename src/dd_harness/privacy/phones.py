"""Finds phone numbers. A pattern proposes, and libphonenumber's numbering plans decide."""

import re
from collections.abc import Iterator

import phonenumbers
from phonenumbers import NumberParseException, PhoneNumber, PhoneNumberFormat

from dd_harness.privacy.passwords import Span

MAX_LOOK_UPS = 5000
"""For one document, as each is slow. After them, whatever has the shape counts as a number."""
TRUNK_REGIONS = ("GB", "DE", "FR", "NL", "IT", "CH", "BE", "SE", "IE", "AU", "JP", "IN", "ZA")
"""Whose national numbers, which begin with 0, are known by their grouping alone."""

_CANDIDATE = re.compile(
    r"(?=[(+\d])(?<![A-Za-z\d+])(?<!\d[.-])"
    r"(?:\(?\+{1,3} ?|\()?\d(?:(?:\) ?\(?|\)-| ?\(| [/-] |[ ./-])?\d){6,24}",
    re.ASCII,
)
_AFTER_A_FIGURE = re.compile(r" (?=\(\d|\d{3}[.-]\d{3}[.-]|0[1-9]\d)")
_GROUP = re.compile(r"\d+", re.ASCII)
_GOES_ON = re.compile(r"[A-Za-wyzX\d]|x(?!\d)|:\d\d", re.ASCII)
_LABEL = (
    r"(?:(?<![a-z])(?:t[eé]l[eé]?(?:ph|f)[oó]+n\w{0,7}|t[eé]l|tlf|fax|(?:cell)?phones?|mobile?"
    r"|m[oó]vil|handy|cell(?=:|$)|whatsapp|sms|hotline|landline"
    r"|(?:dial|call|ring)(?:ed)?(?![_-][\w-]*$|[_ -]ids?\b)"  # `call_5820193` is an id
    r"|(?:reach|text|contact) (?:me|us|her|him|them))(?![a-z]| removed\])"
    r"|電話|电话|手机|전화|тел\b)"
)
_LABELLED = re.compile(rf"{_LABEL}[^\d\n]{{0,24}}$", re.IGNORECASE)
_FIELD = re.compile(rf"{_LABEL}|(?-i:Phone|Fax|Mobile)|(?:phone|mobile|fax)n", re.IGNORECASE)
_NORTH_AMERICAN = re.compile(r"(?:1[ .-]?)?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}([.-])\d{3}\1)\d{4}")
_OTHER_NUMBER = re.compile(
    r"\d{4}([./-])\d\d?\1\d\d?(?: \d\d?)?"  # dates, perhaps with the hour
    r"|\d\d?([./-])\d\d?\2(?:\d\d|\d{4})(?: \d\d?)?"
    r"|(?:19|20)\d\d(?: ?[/-] ?(?:19|20)\d\d|[01]\d[0-3]\d)"
    r"|\+?\d{1,3}\.\d+(?: .*)?|\d+\.\d{1,2}"  # coordinates and amounts
    r"|\d{1,3}(?:\.\d{1,3}){3}"  # IP addresses and versions
)
_WITH_A_DOT = re.compile(r"\+\d{1,3}\.\d{9,11}")
"""As registrars write numbers, and as a coordinate may look."""


class Phones:
    """For one document."""

    def __init__(self, regions: tuple[str, ...]) -> None:
        self._regions = regions
        self._known: dict[str, bool] = {}

    def find(self, text: str, field: str) -> Iterator[Span]:
        position = 0
        while found := _CANDIDATE.search(text, position):
            start = found.start()
            labelled = bool(_LABELLED.search(text, max(0, start - 40), start))
            end = self._end(text, found, labelled or (start < 12 and bool(_FIELD.search(field))))
            if end:
                # A bracket that does not close within the number belongs to the sentence.
                yield start + (text.count("(", start, end) > text.count(")", start, end)), end
            later = _AFTER_A_FIGURE.search(text, start, found.end())
            position = end or (later.end() if later else found.end())

    def _end(self, text: str, found: re.Match[str], labelled: bool) -> int | None:
        """Where the longest phone number ends that begins the match. Other figures may follow."""
        start = found.start()
        if not (
            labelled or self._regions or found[0][0] in "+(0" or _NORTH_AMERICAN.match(found[0])
        ):
            return None
        ends, digits = [], 0
        for group in _GROUP.finditer(text, start, found.end()):
            digits += len(group[0])
            end = group.end()
            whole = end == found.end() and not _GOES_ON.match(text, end)
            if 7 <= digits <= 17 and (whole or text[end : end + 1] == " "):
                ends.append(end)
        for end in reversed(ends):
            if self._is_phone(text[start:end], labelled):
                return end
        return None

    def _is_phone(self, written: str, labelled: bool) -> bool:
        if ")" not in written:
            written = written.lstrip("(")
        if _OTHER_NUMBER.fullmatch(written) and not (labelled and _WITH_A_DOT.fullmatch(written)):
            return False
        if labelled:
            return sum(map(str.isdigit, written)) <= 15
        if written not in self._known and len(self._known) < MAX_LOOK_UPS:
            self._known[written] = _in_a_plan(written, self._regions)
        return self._known.get(written, True)


def _in_a_plan(written: str, regions: tuple[str, ...]) -> bool:
    groups = _GROUP.findall(written)
    digits = "".join(groups)
    if "+" in written:
        # A number in groups needs only a possible length: new ranges open every month.
        return bool(_number("+" + written.rpartition("+")[2], None, valid=len(groups) < 3))
    if _NORTH_AMERICAN.fullmatch(written) and _number(digits, "US"):
        return True
    if digits.startswith("00") and groups[1:]:
        return bool(_number("+" + digits[2:], None))
    if any("".join(_national(digits, region)) == digits for region in regions):
        return True
    if not (digits[0] == "0" and groups[1:] and 9 <= len(digits) <= 12):
        return False
    return any(_national(digits, region)[:1] == groups[:1] for region in TRUNK_REGIONS)


def _number(written: str, region: str | None, valid: bool = True) -> PhoneNumber | None:
    try:
        number = phonenumbers.parse(written, region)
    except NumberParseException:
        return None
    check = phonenumbers.is_valid_number if valid else phonenumbers.is_possible_number
    return number if check(number) else None


def _national(digits: str, region: str) -> list[str]:
    """The groups in which the region writes the number; none if it has no such number."""
    number = _number(digits, region)
    written = phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL) if number else ""
    return _GROUP.findall(written)
