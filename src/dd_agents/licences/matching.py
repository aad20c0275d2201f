"""Which licences a text names. A doubt is reported with its candidates, and never settled."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from dd_agents.licences.names import current, ids_like, known_names
from dd_agents.licences.table import records
from dd_agents.licences.words import BREAK, LATER, Word, key, words

_CC_TERMS = ("by", "nc", "nd", "sa")
_CC_PORTS = {
    "austria": "AT", "australia": "AU", "germany": "DE", "deutschland": "DE", "france": "FR",
    "netherlands": "NL", "united states": "US", "usa": "US", "england": "UK", "japan": "JP",
    "united kingdom": "UK", "igo": "IGO", "spain": "ES", "italy": "IT", "canada": "CA",
    "brazil": "BR", "new zealand": "NZ", "switzerland": "CH", "poland": "PL", "sweden": "SE",
}  # fmt: skip
_UNMISTAKABLE = re.compile(
    r"CC|[AL]?GPL|GFDL|0?BSD|MPL|EPL|EUPL|ODbL|ODC|PDDL|OGL|CDDL|CDLA|CECILL|OFL|WTFPL|Unlicense"
    r"|Apache-|MIT-"
)
"""Other ids are also words or products (Fair, JSON, Python 2), and need "licence" beside them."""
_VAGUE = "does not say which version or variant"
_UNLISTED = "is not a version or variant on the SPDX list"
_DENIALS = (
    *(f"{no}{verb}" for no in ("not", "cannot", "t") for verb in (" under", " use", " want")),
    *("not", "isn t", "non", "no longer", "instead of", "rather than"),
)


@dataclass(frozen=True)
class Mention:
    """`ids` is the one licence that is meant or, with a `doubt`, those that may be."""

    text: str
    ids: tuple[str, ...]
    doubt: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class _Match:
    end: int
    ids: tuple[str, ...]
    doubt: str | None = None


def mentions(text: str) -> list[Mention]:
    """Each licence that the text names, in order, and each place where it may name one."""
    found = list(_Reading(text).mentions())
    sure = {mention.ids[0] for mention in found if not mention.doubt}
    # In "a Creative Commons licence (CC BY 4.0)", the second name settles the first.
    unsettled = (m for m in found if m.doubt != _VAGUE or sure.isdisjoint(m.ids))
    distinct: dict[tuple[str, ...], Mention] = {}
    for mention in unsettled:
        if mention.doubt or mention.ids not in distinct:
            distinct[mention.ids] = mention
    return list(distinct.values())


class _Reading:
    def __init__(self, text: str) -> None:
        self.text = text
        self.words = _version_last(words(text))
        self.texts = tuple(word.text for word in self.words)

    def mentions(self) -> Iterator[Mention]:
        matches = dict(self._matches())
        inside = {at for start, match in matches.items() for at in range(start, match.end)}
        stray = {text for at, text in enumerate(self.texts) if at not in inside} & {*_CC_TERMS[1:]}
        meant = {start for start, match in matches.items() if self._is_licence(start, match)}
        for first, second in pairwise(matches):
            if self._joined(matches[first].end, second) and meant & {first, second}:
                meant |= {first, second}
        for start in sorted(meant):
            if not self._follows(start, _DENIALS):
                yield self._mention(start, matches[start], stray)

    def _matches(self) -> Iterator[tuple[int, _Match]]:
        at = 0
        while at < len(self.words):
            match = self._creative_commons(at) or self._listed(at)
            if match:
                yield at, match
            at = match.end if match else at + 1

    def _listed(self, at: int) -> _Match | None:
        """The longest id, name or family that begins here."""
        index = known_names()
        if self.texts[at] not in index.firsts:
            return None
        for end in range(min(at + index.longest, len(self.words)), at, -1):
            name = self.texts[at:end]
            exact, family = index.exact.get(name), index.families.get(name)
            if ids := current(exact or family or ()):
                if self._version_at(end):
                    return _Match(end + 1, ids, _UNLISTED)
                written = self._written(at, end).casefold()
                if not self._follows(at, ("gnu org", "gnu org old")):  # a page's name, not an id
                    ids = tuple(i for i in exact or () if i.casefold() == written) or ids
                return _Match(end, ids, _VAGUE if len(ids) > 1 else None)
        return None

    def _creative_commons(self, at: int) -> _Match | None:
        """Its terms come in any order, so no list of names could hold them all."""
        named = self.texts[at] == "cc"
        end = at + named
        version = None
        if named and self._version_at(end) and self._text(end) != "0":
            version, end = self.texts[end], end + 1
        terms: set[str] = set()
        while self._text(end) in _CC_TERMS or (terms and self._text(end) == "international"):
            terms.add(self.texts[end])
            end += 1
        if not version and terms and self._version_at(end):
            version, end = self.texts[end], end + 1
        if not named and not (self.texts[at] == "by" and self._is_by(at, terms, version)):
            return None
        if not terms:
            every = ids_like(r"CC0-1\.0|CC-BY(-[A-Z]+)*-4\.0")
            if self._text(end) in ("0", "pdm", "pddc", "public"):
                return None
            return _Match(end, every, _VAGUE)
        stem = "-".join(["CC", *(term.upper() for term in _CC_TERMS if term in terms)])
        family = ids_like(rf"{stem}-[\d.]+")
        if "by" not in terms:
            family = ids_like(rf"CC-BY{stem[2:]}-[\d.]+") + family
        if version is None:
            return _Match(end, family, _VAGUE if family else _UNLISTED)
        port, end = self._port(end) if version != "4" else ("", end)
        spdx_id = f"{stem}-{version if '.' in version else f'{version}.0'}{port}"
        return _Match(end, (spdx_id,)) if spdx_id in records() else _Match(end, family, _UNLISTED)

    def _is_by(self, at: int, terms: set[str], version: str | None) -> bool:
        """Without "CC", tell "Attribution 4.0" and "BY-NC" from "by 4 authors"."""
        written = self._written(at, at + 1)
        return len(terms) > 1 or bool(version and written not in ("by", "By"))

    def _port(self, at: int) -> tuple[str, int]:
        for end in (at + 2, at + 1):
            if end <= len(self.texts) and (code := _CC_PORTS.get(" ".join(self.texts[at:end]))):
                return f"-{code}", end
        code = self._text(at)
        if len(code) == 2 and code.isalpha() and code not in ("or", *_CC_TERMS, "cc"):
            word = code in ("at", "in", "is", "it", "to", "on", "as", "if", "so", "of", "we", "no")
            if not word or self._written(at, at + 1).isupper() or self._gap(at) in ("-", "/"):
                return f"-{code.upper()}", at + 1
        return "", at

    def _is_licence(self, start: int, match: _Match) -> bool:
        written, rest = (
            self._written(start, match.end),
            self.texts[:start] + self.texts[match.end :],
        )
        if self.texts[start : match.end] in (("cc",), ("gnu",)) and match.ids:
            return not rest or self.words[start].cued or len(written) > 3
        if match.ids == ("Fair",) and written != "Fair" and rest:
            return self._follows(start, ("under",)) and written != "FAIR"  # the data principles
        if written == "MIT" and not self.words[start].cued:  # also a university
            titled = (
                self._gap(match.end) == " " and self._written(match.end, match.end + 1).istitle()
            )
            return not titled and not self._follows(start, ("at", "from", "by", "of"))
        return (
            not rest
            or any(word.cued for word in self.words[start : match.end])
            or self._follows(start, ("under", "identifier", "under terms of"))
            or (written in records() and "-" in written)
            or all(_UNMISTAKABLE.match(spdx_id) for spdx_id in match.ids)
        )

    def _mention(self, start: int, match: _Match, stray: set[str]) -> Mention:
        end, first = match.end, match.ids[0] if match.ids else ""
        mention = Mention(self._written(start, end), match.ids, match.doubt)
        if match.doubt:
            return mention
        after = self._text(end)
        if after in ("like", "style", "ish", "compatible") or self._is_suffix(end):
            return Mention(self._written(start, end + 1), match.ids, _UNLISTED)
        if self._follows(start, ("modified", "custom", "based on", "similar to")):
            return replace(mention, doubt="is said to differ from the listed licence")
        versioned = self.words[end - 1].is_version
        if versioned and (
            self._version_at(end) or (after in ("or", "and") and self._lone(end + 1))
        ):
            stem = re.split(r"-\d", first)[0]
            text = self._written(start, end + (1 if self._version_at(end) else 2))
            return Mention(text, ids_like(rf"{stem}-\d.*"), "names more than one version")
        if first.startswith("CC") and (added := stray - {*key(first)}):
            terms = "-".join(term.upper() for term in _CC_TERMS if term in added | {*key(first)})
            others = ids_like(f"CC-{terms}-{re.sub('^[A-Z-]+', '', first)}")
            return Mention(mention.text, (first, *others), "comes with terms that it does not have")
        if after in stray and not first.startswith("CC"):
            return replace(mention, doubt="comes with terms that it does not have")
        if after == LATER:
            return replace(mention, note="SPDX writes the later versions as a + after the id.")
        if after == "with" and {"exception", "clause"} & {*self.texts[end : end + 6]}:
            return replace(mention, note="The exception or clause added to it was not looked up.")
        if first.endswith("-only") and "only" not in self.texts[start:end]:
            later = first.replace("-only", "-or-later")
            if {"later", LATER} & {*self.texts[end : end + 8]} and after not in ("or", "and"):
                return Mention(mention.text, (first, later), "may or may not take later versions")
            return replace(mention, note=f'If the notice adds "or later", the id is {later}.')
        return mention

    def _is_suffix(self, at: int) -> bool:
        """A word hyphenated to an id makes another id."""
        return self._gap(at) == "-" and self._text(at) not in (
            "international", "unported", "generic", "universal", "standalone", "or", "only",
        )  # fmt: skip

    def _lone(self, at: int) -> bool:
        return self._version_at(at) and self._text(at + 1) != "bsd"

    def _joined(self, end: int, start: int) -> bool:
        between, separators = self.texts[end:start], (",",) if "://" in self.text else (",", "/")
        listed = not between and self._gap(start).strip() in separators
        return listed or between in (("or",), ("and",), ("and", "or"))

    def _follows(self, at: int, phrases: Iterable[str]) -> bool:
        before = " ".join(("", *self.texts[max(at - 3, 0) : at]))
        return any(before.endswith(f" {phrase}") for phrase in phrases)

    def _version_at(self, at: int) -> bool:
        return at < len(self.words) and self.words[at].is_version

    def _text(self, at: int) -> str:
        return self.texts[at] if at < len(self.texts) else BREAK

    def _gap(self, at: int) -> str:
        return (
            self.text[self.words[at - 1].end : self.words[at].start] if at < len(self.words) else ""
        )

    def _written(self, start: int, end: int) -> str:
        span = self.words[start:end]
        return self.text[min(word.start for word in span) : max(word.end for word in span)]


def _version_last(found: list[Word]) -> list[Word]:
    """Reads "version 3 or later of the GPL" as "GPL 3 or later"."""
    result: list[Word] = []
    for word in found:
        back = 3 if len(result) > 2 and result[-2].text in (LATER, "only") else 2
        named = word.text.endswith(("gpl", "gfdl", "apache")) and len(result) >= back
        if named and result[-1].text == "of" and result[-back].is_version:
            result[-back:] = [word, *result[-back:-1]]
        else:
            result.append(word)
    return result
