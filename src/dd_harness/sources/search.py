"""BM25 search over a source's table, with SQLite FTS5.

Records and queries are folded alike before FTS5 sees them. In scripts that put no spaces between
words each character is a token and a query asks for neighbouring pairs, so that words of one and
two characters are found, which a trigram index cannot do.
"""

import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

SCHEMA = """CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='ascii')"""

MAX_QUERY_CHARACTERS = 2000
MAX_TERMS = 32
COMMON = 20_000
"""A term in more records than this adds to scores, but does not choose the records to score."""

_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff\uac00-\ud7a3"  # kana, Hangul
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Han
)
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_TERM = re.compile(f"([{_UNSPACED}]+)|([^{_UNSPACED}\\x00-/:-@\\[-`{{-\\x7f]+)")
_ACCENT = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u064b-\u065f\ufe00-\ufe0f\u00ad]")
_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


def words_of(record: Any) -> str:
    """A record's values as the index takes them."""
    text = " ".join(_values(record))
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", _fold(text))


def best_rows(db: sqlite3.Connection, query: str, limit: int) -> list[int]:
    """The rows that hold any of the query's words, best first."""
    terms = list(dict.fromkeys(_terms(query[:MAX_QUERY_CHARACTERS])))[:MAX_TERMS]
    count = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
    found = {term: db.execute(count, (term, COMMON + 1)).fetchone()[0] for term in terms}
    rare = " OR ".join(term for term in terms if 0 < found[term] <= COMMON)
    common = [term for term in terms if found[term] > COMMON]

    def scored(expression: str, among: int = -1) -> list[tuple[float, int]]:
        matches = "SELECT bm25(words), rowid FROM words WHERE words MATCH ? LIMIT ?"
        select = f"SELECT * FROM ({matches}) ORDER BY 1, 2 LIMIT ?"
        return db.execute(select, (expression, among, limit)).fetchall()

    either = " OR ".join(common)
    if rare and common:
        hits = scored(f"({rare}) AND ({either})") + scored(f"({rare}) NOT ({either})")
    elif common:
        hits = scored(" AND ".join(common), COMMON) or scored(either, COMMON)
    else:
        hits = scored(rare) if rare else []
    return [row for _, row in sorted(hits)[:limit]]


def _terms(query: str) -> Iterator[str]:
    """Quoted phrases of letters and digits alone, so that nothing in a query is FTS5 syntax."""
    for unspaced, word in _TERM.findall(_fold(query)):
        if len(unspaced) > 1:
            yield from (f'"{first} {second}"' for first, second in pairwise(unspaced))
        else:
            yield f'"{unspaced or word}"'


def _fold(text: str) -> str:
    bare = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return _BEYOND_ASCII.sub(_letter, unicodedata.normalize("NFC", bare))


def _letter(match: re.Match[str]) -> str:
    character = match[0]
    if unicodedata.category(character)[0] not in "LMN":
        return " "
    return _LETTERS.get(character, character)


def _values(value: Any) -> Iterator[str]:
    for item in value.values() if type(value) is dict else value:
        if type(item) is str:
            yield item
        elif type(item) in (dict, list):
            yield from _values(item)
        elif type(item) in (int, float):
            yield str(item)
