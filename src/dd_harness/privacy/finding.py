"""Finds personal data and secrets in one text.

Every pattern is bounded, or cannot start again inside what it has read, so time is linear.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

from stdnum import iban, luhn

from dd_harness.privacy.keys import find_keys
from dd_harness.privacy.passwords import Span
from dd_harness.privacy.phones import Phones
from dd_harness.privacy.rules import Policy

Hit = tuple[int, int, str]
"""Start, end and kind."""

# Not \w: in scripts without spaces that would take the whole sentence for the address.
_LETTER = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f\u1e00-\u1eff"
_AT = re.compile(
    rf"(?:@|%40| ?[\[(]at[\])] ?)((?:[{_LETTER}0-9-]{{1,63}}+(?:\.| ?[\[(]dot[\])] ?)){{1,8}}"
    rf"(xn--[a-z0-9]{{2,59}}|[{_LETTER}]{{2,24}}+))"
)
_MAILBOX_BACKWARDS = re.compile(rf"[{_LETTER}0-9._+'-]*[{_LETTER}0-9_]")
_FILE_ENDINGS = frozenset({"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "json", "tgz"})

_IDENTIFIERS = re.compile(
    r"10\.\d{4,9}/[^\s\"',|]+"  # DOI
    r"|(?<![\d-])000[09]([ -])\d{4}\1\d{4}\1\d{3}[\dX]"  # ORCID iD, ISNI
    r"|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"  # UUID
    r"|(?i:is[bs]n)(?:-1[03])?[: ]{0,3}[\d -]{7,16}[\dX]"
    r"|(?<![\d+-])(?<![\d)] )(?:97[89]-)?(?=[\d-]{11}-[\dX](?![\d-]))\d+-\d+-\d+-[\dX]",  # ISBN
    re.ASCII,
)
_FIGURES = re.compile(r"\d(?:[ ()./-]{0,3}\d){6}", re.ASCII)
_IBAN = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]{2}\d\d(?=(?:[ -]?[A-Za-z0-9]){11})", re.ASCII)
_ACCOUNT = re.compile(r"(?:[ -]?[A-Za-z0-9]){11,30}")
_CARD = re.compile(
    r"(?=[2-6])(?<![A-Za-z\d])(?<!\d[.-])"
    r"(?:\d{13,19}|\d{4}([ .-])(?:\d{6}\1\d{4,5}|\d{4}\1\d{4}\1\d{1,4}(?:\1\d{3}(?!\d))?))"
    r"(?![A-Za-z\d]|[.-]\d)",
    re.ASCII,
)
_NETWORKS = re.compile(
    r"4\d{12}(?:\d{3}){0,2}"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?"  # Diners Club
    r"|(?:35\d\d|220[0-4]|6\d{3}|5[06-8]\d\d)\d{12,15}"  # JCB, Mir, Discover, UnionPay, Maestro
)
_COLUMN = re.compile(r"(?<!\d)\d{4} $")
_UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
_ESCAPES = {r"\n": "\n\n", r"\r": "\n\n", r"\t": "\t\t", "%20": "\t\t\t", "%2B": "+++"}
_ESCAPES |= {"%3D": "===", "%3A": ":::"}


class Finder:
    """For one document."""

    def __init__(self, policy: Policy) -> None:
        self._kinds = policy.actions
        self._phones = Phones(policy.phone_regions)

    def find(self, text: str, field: str = "") -> list[Hit]:
        """What the policy does not allow, in order. `field` is the text's name in its object."""
        text, hits = _plain(text), list[Hit]()

        def take(kind: str, spans: Iterator[Span]) -> str:
            taken = _apart(spans)
            if kind in self._kinds:
                hits.extend((start, end, kind) for start, end in taken)
            return _blanked(text, taken)

        if "api_key" in self._kinds:
            text = take("api_key", find_keys(text, field))
        if "email" in self._kinds:
            text = take("email", _emails(text))
        # An identifier or an allowed number is blanked too, so that no part of it is taken for
        # a number of a later kind.
        if _FIGURES.search(text):
            text = take("identifier", (found.span() for found in _IDENTIFIERS.finditer(text)))
        text = take("iban", _ibans(text))
        if _FIGURES.search(text):
            text = take("card", _cards(text))
            if "phone" in self._kinds:
                take("phone", self._phones.find(text, field))
        return sorted(hits)


def is_card(digits: str) -> bool:
    return bool(_NETWORKS.fullmatch(digits) and luhn.is_valid(digits))


def _emails(text: str) -> Iterator[Span]:
    done = 0
    for found in _AT.finditer(text):
        at = found.start()
        mailbox = _MAILBOX_BACKWARDS.match(text[max(done, at - 64) : at][::-1])
        if mailbox and found[2].lower() not in _FILE_ENDINGS and mailbox[0] != "tig":  # git@host
            done = found.end()
            yield at - mailbox.end(), done


def _ibans(text: str) -> Iterator[Span]:
    for found in _IBAN.finditer(text):
        length = _iban_length(found[0][:2].upper())
        if not (length and (rest := _ACCOUNT.match(text, found.end()))):
            continue
        places = [i for i in range(*rest.span()) if text[i] not in " -"][: length - 4]
        end = places[-1] + 1
        if len(places) < length - 4 or (end < rest.end() and text[end] not in " -"):
            continue
        if iban.is_valid(text[found.start() : end], check_country=False):
            yield found.start(), end


@cache
def _iban_length(country: str) -> int:
    """From the registry's layout, such as `4!a6!n8!n`. 0 for a country that has no IBAN."""
    from stdnum import numdb

    layout = numdb.get("iban").info(country)[0][1].get("bban", "")
    return 4 + sum(map(int, re.findall(r"\d+", layout))) if layout else 0


def _cards(text: str) -> Iterator[Span]:
    done = position = 0
    while found := _CARD.search(text, position):
        start, position = found.span()
        separator = found[1] or " "
        # The middle of a row of four-digit measurements passes Luhn one time in ten.
        if (
            found[1] == " "
            and _COLUMN.search(text, max(done, start - 6), start)
            and start > done + 1
        ):
            continue
        groups = found[0].split(separator)
        # A fifth group is more often the security code than the end of the number.
        for taken in (groups[:4], groups):
            if is_card("".join(taken)):
                done = position = start + len(separator.join(taken))
                yield start, done
                break


def _apart(spans: Iterator[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def _blanked(text: str, spans: list[Span]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], "\0" * (end - start)]
        done = end
    return "".join([*pieces, text[done:]]) if spans else text


def _plain(text: str) -> str:
    """The text with ASCII for its wide forms, digits, spaces, dashes and escapes. Nothing moves."""
    if "\\u" in text:
        text = _UNICODE_ESCAPE.sub(_spelt_out, text)
    if not text.isascii():
        text = text.translate(_ascii_forms())
    if "\\" in text or "%" in text:
        for escape, stand_in in _ESCAPES.items():
            text = text.replace(escape, stand_in)
    return text


def _spelt_out(escape: re.Match[str]) -> str:
    """JSON in a string, such as a tool's arguments, often has these for all that is not ASCII."""
    character = chr(int(escape[1], 16))
    return (character if character.isalpha() else "\n") * len(escape[0])


@cache
def _ascii_forms() -> dict[int, str]:
    forms = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
    forms |= dict.fromkeys((*range(0x2010, 0x2016), 0x2212), "-")
    forms |= dict.fromkeys((0xA0, *range(0x2000, 0x200B), 0x202F, 0x3000), " ")
    forms[0x2019] = "'"
    for code in range(0x80, 0xFF00):
        if chr(code).isdecimal():
            forms[code] = str(unicodedata.decimal(chr(code)))
    return forms
