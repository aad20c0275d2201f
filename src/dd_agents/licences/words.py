"""Reduces the ways of writing a licence to one. Ids, names and questions all pass through here."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

BREAK = "."
"""Stands between words that cannot belong to one name."""
LATER = "+"

_WORD = re.compile(r"\d[-_]\d(?![\w.-])|\d+(?:\.\d+|,\d(?!\d))*|[^\W\d_]+|\+")
_LICENCE = re.compile(r"licen[cs](e|es|ed|ing)|lizenz|licen[cz]i?a")
_VERSION_MARKS = frozenset({"v", "ver", "version"})

_SPELLINGS = {
    "cc": "cc cc, creative commons, creative common, creativecommons, creativecommons org",
    "cc by": "ccby",
    "cc by sa": "ccbysa",
    "cc by nc": "ccbync",
    "cc by nd": "ccbynd",
    "cc by nc sa": "ccbyncsa",
    "cc by nc nd": "ccbyncnd",
    "cc 0": "cc zero, cczero, cc publicdomain zero, cc 0 public domain dedication, cc 0 universal",
    "cc pdm": "cc publicdomain mark, cc public domain mark, public domain mark",
    "by": "attribution, namensnennung",
    "nc": "non commercial, noncommercial, no commercial, not commercial, not for commercial, "
    "commercial use prohibited, commercial use not allowed, nicht kommerziell",
    "nd": "no derivatives, noderivatives, no derivs, noderivs, no derivative, no derivative works, "
    "non derivative, noderivative, noderivativeworks, keine bearbeitung, keine bearbeitungen, "
    "no modifications, no adaptations",
    "sa": "share alike, sharealike, weitergabe unter gleichen bedingungen",
    "gpl": "general public, gnu public, gnu gpl, gnu gpl gpl, gpl either",
    "lgpl": "lesser gpl, library gpl, l gpl, gnu lgpl, gnu lesser public",
    "agpl": "affero gpl, gpl affero, affero, gnu agpl, agpl gpl",
    "gfdl": "gnu free documentation, gnu fdl, fdl, gnu gfdl",
    LATER: "or later, or any later, or at your option any later, or newer, or higher, or above, "
    "or greater, or subsequent, or any subsequent, or any newer, and later, "
    "and above, and up, onwards, of +",
    "": "as published by free software foundation, as published by free software foundation either",
    "apache": "apache org, apache software, asl",
    "odbl": "open database, open data commons odbl, odc odbl",
    "odc by": "open data commons by, opendatacommons org by",
    "pddl": "odc pddl",
    "ogl uk": "uk ogl, uk open government",
    "eupl": "eu public",
    "mit": "expat",
    "2 clause": "two clause",
    "3 clause": "three clause",
    "4 clause": "four clause",
    "0 bsd": "zero clause bsd, bsd zero clause, bsd 0 clause, 0 clause bsd",
    "bsd 2 clause": "2 clause bsd, simplified bsd, bsd simplified",
    "bsd 3 clause": "3 clause bsd, new bsd, revised bsd, modified bsd, bsd new",
    "bsd 4 clause": "4 clause bsd, original bsd",
}
_REWRITES = {
    tuple(spelling.split()): tuple(meant.split())
    for meant, spellings in _SPELLINGS.items()
    for spelling in spellings.split(", ")
}
_LONGEST = max(map(len, _REWRITES))


@dataclass(frozen=True)
class Word:
    text: str
    start: int
    end: int
    cued: bool = False
    """The word "licence" stands next to it."""

    @property
    def is_version(self) -> bool:
        """A number, but not a year."""
        return bool(re.fullmatch(r"\d\d?(\.\d+)*", self.text))


def key(text: str) -> tuple[str, ...]:
    return tuple(word.text for word in words(text))


def words(text: str) -> list[Word]:
    found = list(_without_filler(text))
    while (shorter := _rewritten(found)) != found:
        found = shorter
    return found


def _without_filler(text: str) -> Iterator[Word]:
    held: Word | None = None
    cued, end, previous = False, 0, ""
    for match in _WORD.finditer(text):
        word, gap = unicodedata.normalize("NFKC", match[0]).casefold(), text[end : match.start()]
        counted = word.isdigit() and "," in gap  # "GPL, 3 files"
        if held and (counted or (re.search(r"[.!?]\s", gap) and previous not in _VERSION_MARKS)):
            yield held
            held, cued = Word(BREAK, end, end), False
        end, previous = match.end(), word
        if _LICENCE.fullmatch(word):
            held, cued = held and replace(held, cued=True), True
        elif word not in _VERSION_MARKS and word != "the":
            if held:
                yield held
            if word[0].isdigit():
                word = re.sub(r"(\.0)+$", "", re.sub("[,_-]", ".", word))
            elif text[end : end + 1].isdigit():
                word = word.removesuffix("v")  # GPLv3
            held, cued = Word(word, match.start(), end, cued), False
            if ">=" in gap or "≥" in gap:  # R packages write "GPL (>= 2)"
                yield held
                held = replace(held, text=LATER)
    if held:
        yield held


def _rewritten(found: list[Word]) -> list[Word]:
    texts = [word.text for word in found]
    result: list[Word] = []
    at = 0
    while at < len(found):
        for size in range(min(_LONGEST, len(found) - at), 0, -1):
            if (meant := _REWRITES.get(tuple(texts[at : at + size]))) is not None:
                span = found[at : at + size]
                cued = any(word.cued for word in span)
                result += (Word(text, span[0].start, span[-1].end, cued) for text in meant)
                break
        else:
            result.append(found[at])
        at += size
    return result
