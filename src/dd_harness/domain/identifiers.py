"""DOIs, ORCID iDs, ROR ids, ISBNs and URLs: how to find them, and one key for all spellings.

A wrong check digit does not hide an identifier, since an invented one usually has that too.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal
from urllib.parse import unquote

Scheme = Literal["doi", "orcid", "ror", "isbn", "url"]

_IN_DOI = r"[a-z0-9\u00c0-\u024f._:/+=@~$%!*-]|\\_|[,;](?!10\.|https?:|doi)"
_IN_URL = r"[^\s<>\"`|\\()\[\]{},;\u2013-\u201f\u2026\u3000-\u303f\uff00-\uff20]|\\_|[,;](?!http)"
_ROR = r"0[a-z0-9]{6}\d\d"
_ORCID = r"(?:[- ]?\d{4}){2}[- ]?\d{3}[\dx]"
_ISBN_10 = r"(?:\d[- ]?){9}[\dx]"
_ISBN_13 = r"97[89](?:[- ]?\d){10}"
_END = r"(?![a-z0-9]|-\d)"
_IN_TEXT = {
    "doi": rf"(?<!\d)(10\.\d{{4,9}}(?:\.\d+){{0,4}}(?:/|%2f)"
    rf"(?:{_IN_DOI}|\([\w.:/-]{{1,80}}\)|<\d*:[^\s<>]{{1,80}}>)+)",
    "orcid": rf"(?<=orcid\.org/)(\d[\dx-]*[\dx])|(?<![a-z0-9.])(?<!\d-)(000\d{_ORCID}){_END}",
    "ror": rf"(?<![a-z0-9-])ror\.org/(\d[a-z0-9]+)|\bror(?:[ _]?id)?[: ]{{1,3}}({_ROR}){_END}"
    rf"|(?<![a-z0-9/.%#=-])(?!\d{{9}}|0x)({_ROR}){_END}",
    "isbn": rf"(?<![a-z0-9.])({_ISBN_13}){_END}"
    rf"|isbn(?:-?1[03](?=[: ]))?(?: is)?[:/ *]{{0,5}}({_ISBN_13}|{_ISBN_10}){_END}"
    rf"|(?<![a-z0-9./-])(?=[\dx-]{{13}}{_END})(\d{{1,5}}-\d{{1,7}}-\d{{1,7}}-[\dx]){_END}",
    "url": rf"(?<![a-z0-9])((?:(?:https?|ftp)://|www\.)(?:{_IN_URL}|\([^\s()]{{0,80}}\))+)",
}
_FINDERS = {scheme: re.compile(pattern, re.I) for scheme, pattern in _IN_TEXT.items()}
_ALONE = {"ror": re.compile(_ROR, re.I), "isbn": re.compile(_ISBN_10, re.I)}
"""Forms that could be any number in a sentence, but not as the whole value of a field."""
_RESOLVER = re.compile(r"(?:dx\.)?(doi)\.org/10\.|(orcid|ror)\.org/\d")
_PLAIN = dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2212), "-") | dict.fromkeys((0xAD, 0x200B), "")
_DASH_IN_NUMBER = re.compile(r"(?<=\d)\u2013(?=[\dXx])")


def identifiers_in(text: str, scheme: Scheme) -> Iterator[tuple[str, str]]:
    """Each identifier of the scheme, as it is written and as its key."""
    if not text.isascii():
        text = _DASH_IN_NUMBER.sub("-", unicodedata.normalize("NFKC", text).translate(_PLAIN))
    for found in _FINDERS[scheme].finditer(text):
        said = found[found.lastindex or 0].rstrip(".,;:!?'*_~").replace("\\_", "_")
        yield said, _key(scheme, said)


def keys_in_value(value: str, scheme: Scheme) -> list[str]:
    """The keys of the identifiers in one field of a record."""
    if scheme in _ALONE and _ALONE[scheme].fullmatch(value.strip()):
        return [_key(scheme, value.strip())]
    return [key for _, key in identifiers_in(value, scheme)]


def doi_key(said: str) -> str:
    key = unquote(said).lower()
    return key[key.find("10.") :].rstrip("/")


def url_key(said: str) -> str:
    """Without scheme, `www.`, default port, fragment, closing slash and capitals."""
    key = re.sub(r"^(?:\w+://)?(?:www\.)?", "", unquote(said.partition("#")[0]).lower())
    return re.sub(r"^([^/:]+):(?:80|443)(?=/|$)", r"\1", key).rstrip("/")


def _key(scheme: str, said: str) -> str:
    if scheme == "url":
        page = url_key(said)
        if not (resolver := _RESOLVER.match(page)):
            return f"url:{page}"
        scheme, said = resolver[1] or resolver[2], page.partition("/")[2].partition("?")[0]
    if scheme == "doi":
        return f"doi:{doi_key(said)}"
    bare = re.sub("[- ]", "", said).lower()
    if scheme == "isbn" and len(bare) == 10:
        from stdnum import isbn

        bare = isbn.to_isbn13(bare) if isbn.is_valid(bare) else bare
    return f"{scheme}:{bare}"
