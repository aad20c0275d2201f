"""Splits an answer, as Markdown, into sentences, and says which of them claim something."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sentencex import get_sentence_boundaries  # type: ignore[import-untyped]

MAX_SENTENCE = 1000
"""Characters. A longer stretch with no sentence end is cut at a space."""


class Sentence(NamedTuple):
    start: int
    end: int
    plain: str
    """Without markup. A table's row has the headings of its columns."""
    lead: str
    """What it stands under: the heading, and the line that introduces its list."""
    claims: bool
    """False for a greeting, a question, a refusal, a heading or a line of code."""


_OTHER_SPACE = re.compile(r"[^\S ]")
"""sentencex would end a sentence at a line break, and panics on a no-break space before a stop."""
_LINE = re.compile(r"[^\n]+")
_MARKER = re.compile(
    r"[\s>]*(?:(?P<heading>#{1,6}\s)|(?P<item>(?:[-*+•]|\(?\d{1,3}[.)]|(?i:step) \d+[.:])\s))?\s*"
)
_FENCE = re.compile(r"[\s>]*(```|~~~)[^`]*$")
_BOLD_LINE = re.compile(r"\*\*(?:[^*\s]+ ){0,3}[^*\s]+(?<![.!])\*\*")
_YES_OR_NO = re.compile(r"([\w -]{1,40}+)[:?] (?:(yes|true)|no|false)\.?", re.I)
_RULE = re.compile(r"[\s|:=*_-]+")
_CELLS = re.compile(r"(?<!\\)\|")
_MARKS = re.compile(r"[\[(*`_]")
"""Every link, reference and piece of markup has one of these."""
_LINK = re.compile(r"!?\[([^\[\]]*)\]\(((?:[^()\s]|\([^()\s]*\))*)\)")
_MARKUP = re.compile(r"\*+|`+|(?<![\w/])__?([^_]+)__?(?![\w/])")
_CODE = re.compile(r"[=;{}<>$\\]|\w\(|\s--?\w|^\s*(?:#|//|import |from \S+ import )")
_WORD = re.compile(r"\w+")
_TWO_WORDS = re.compile(r"\w\W++\w")
_MATERIAL = (
    r"(?:passages?|context|information|data|texts?|documents?|sources?|records?|evidence|results)"
)
_COURTESY = (
    r"(?:(?:sure(?: thing)?|certainly|of course|ok(?:ay)?|hello|hi(?: there)?|great|absolutely"
    r"|(?:good|great) question|thanks|thank you|sorry|unfortunately|however|therefore|please note"
    r"|note|additionally|overall|also|furthermore|moreover|finally"
    r"|in (?:addition|summary|conclusion)|i(?:'m| am) sorry|i apologi[sz]e)[,.!:]\s*(?:but )?)+"
)
_ATTRIBUTION = (
    rf"(?:based (?:solely )?on|according to|as per|from) (?:\w+ ){{0,4}}{_MATERIAL}"
    r"(?: provided| given| available| \d+(?:(?:,| and|, and) \d+){0,4})?,\s*"
    r"|(?:passage|source|document) \d+ (?:\w+ )?(?:states|says|mentions|notes|explains) that "
)
_PREAMBLE = re.compile(f"(?:{_COURTESY})?(?:{_ATTRIBUTION})?", re.I)
_REFERENCE = re.compile(
    r" ?(?:\[\^?\d{1,3}(?:, ?\d{1,3}){0,9}\](?!\()"
    r"|\((?:\w+:? ){0,3}(?:passage|source|document)s? \d[^()]{0,40}\))",
    re.I,
)
_NO_CLAIM = re.compile(
    r"(?:i|we)(?:'m|'d|'ll| am| would| will)? (?:\w+ly )?(?:hope|apologi[sz]e|can ?not|can't"
    r"|(?:un)?able|not (?:able|sure)|(?:do|did|could)(?: not|n't) (?:know|have|find|see)|can help"
    r"|(?:be )?(?:happy|glad)|found no|have no (?:information|access|record))\b"
    r"|(?:please )?(?:let me|let us know|feel free|do(?: not|n't) hesitate)\b"
    r"|(?:hope (?:this|that)|thanks? (?:you )?for|happy to|good luck|you(?:'re| are) welcome"
    r"|unable to (?:answer|find)|you (?:asked|said|mentioned)|have a (?:good|great|nice))\b"
    r"|if you (?:have|need|want|would like) .{0,80}(?:let me know|feel free|ask)"
    r"|(?:here(?:'s| is| are)|below (?:is|are)) (?:\w+ ){0,3}(?:overview|summary|answer|steps)\b"
    rf"|(?:\w++ ){{0,4}}{_MATERIAL}(?: \w++){{0,3}} do(?:es)?(?: not|n't) (?:\w+ly )?"
    r"(?:provide|mention|contain|specify|say|give|state|address)\b"
    r"|(?:there is )?no (?:\w+ )?(?:information|mention)\b",
    re.I,
)
_ADVICE = re.compile(
    r"^(?:(?:i|we)(?:'d| would)? (?:recommend|suggest)|you (?:could|might)|consider|try|use)\b"
    r"|\b(?:good|best|better|great|suitable|right) (?:choice|fit|option|match)\b",
    re.I,
)
_REASON = re.compile(r"\b(?:because|since|as|which|that|its|with|and|not)\b|[,;:\u2014]", re.I)
_GOES_ON = re.compile(r"[,;] (?:but|however|though|and)\b|;")


def split(text: str) -> Iterator[Sentence]:
    heading = introduction = ""
    columns: list[str] = []
    for kind, start, end in _blocks(text):
        block = text[start:end]
        if kind == "columns":
            columns = _cells(block)
        elif kind == "row":
            yield Sentence(start, end, _row(columns, _cells(block)), heading, True)
        elif kind == "code":
            prose = not _CODE.search(block) and (": " in block or len(block.split()) > 4)
            yield Sentence(start, end, block, heading, prose)
        else:
            lead = (f"{heading} {introduction}" if kind == "item" else heading).strip()
            last = ""
            for first, stop in spans(block):
                last = _plain(block[first:stop])
                said = _PREAMBLE.sub("", last, 1)
                if flag := _YES_OR_NO.fullmatch(said):
                    said = f"It is {'' if flag[2] else 'not '}{flag[1]}."
                yield Sentence(start + first, start + stop, said, lead, _claims(said, kind))
            if kind == "heading":
                heading, introduction = last[:200], ""
            elif kind == "text" or last.endswith(":"):
                introduction = last[:200]


def only_advises(said: str) -> bool:
    """As `I recommend Zenodo` does, which gives no reason that a record could bear out."""
    return bool(_ADVICE.search(said)) and not _REASON.search(said)


def spans(text: str) -> Iterator[tuple[int, int]]:
    """Where each sentence of a paragraph starts and ends."""
    at = 0
    while at < len(text):
        window = text[at : at + MAX_SENTENCE].encode(errors="replace").decode()
        window = _OTHER_SPACE.sub(" ", window)
        ends = [found["end_index"] for found in get_sentence_boundaries("en", window)]
        if at + len(window) < len(text):
            ends = ends[:-1] or [window.rfind(" ", MAX_SENTENCE // 2) + 1 or len(window)]
        else:
            ends[-1:] = [len(window)]
        for start, end in zip([0, *ends], ends, strict=False):
            piece = window[start:end]
            if piece.strip():
                yield at + end - len(piece.lstrip()), at + start + len(piece.rstrip())
        at += ends[-1]


def _blocks(text: str) -> list[tuple[str, int, int]]:
    """Each line without its marker. A line that was only wrapped joins the one before it."""
    blocks: list[tuple[str, int, int]] = []
    fenced = False
    for found in _LINE.finditer(text):
        line = found[0].rstrip()
        before, began, ended = blocks[-1] if blocks else ("", 0, 0)
        adjoins = (
            text.count("\n", ended, found.start()) == 1 if found.start() - ended < 8 else False
        )
        if _FENCE.match(line):
            fenced = not fenced
        elif not line or _RULE.fullmatch(line):
            if "|" in line and adjoins and not fenced:
                blocks[-1] = "columns", began, ended
        elif marker := _MARKER.match(line):
            start, end = found.start() + marker.end(), found.start() + len(line)
            kind = "code" if fenced else marker.lastgroup or "text"
            if kind == "text" and _BOLD_LINE.fullmatch(text, start, end):
                kind = "heading"
            elif kind == "text" and "|" in line and before in ("columns", "row"):
                kind = "row"
            wrapped = adjoins and kind == "text" and before in ("text", "item")
            if wrapped and (text[start].islower() or _was_cut(text, began, ended, line)):
                blocks[-1] = before, began, end
            elif start < end:
                blocks.append((kind, start, end))
    return blocks


def _was_cut(text: str, began: int, ended: int, following: str) -> bool:
    return ended - began >= 60 and text[ended - 1] not in ".!?:|*" and ": " not in following[:30]


def _cells(line: str) -> list[str]:
    return [_plain(cell) for cell in _CELLS.split(line.strip("| "))]


def _row(columns: list[str], cells: list[str]) -> str:
    """As `Zenodo: the country is Switzerland; it is not certified`."""
    named = [(columns[at][:80] if at < len(columns) else "", cell) for at, cell in enumerate(cells)]
    (_, subject), *rest = [pair for pair in named if pair[0] not in ("#", "No.")] or named
    facts = []
    for column, cell in rest:
        if cell.lower() in ("yes", "true", "✓", "✔", "✅"):
            facts.append(f"is {column}")
        elif cell.lower() in ("no", "false", "✗", "✘", "❌"):
            facts.append(f"is not {column}")
        elif _WORD.search(cell):
            facts.append(f"has the {column} {cell}")
    return f"{subject} {' and '.join(facts)}."


def _plain(text: str) -> str:
    if _MARKS.search(text):
        text = _LINK.sub(r"\1 (\2)", text).replace("\\_", "_")
        text = _MARKUP.sub(r"\1", _REFERENCE.sub("", text))
    return " ".join(text.replace("\u2019", "'").replace("<br>", " ").split())


def _claims(said: str, kind: str) -> bool:
    if kind == "heading" or said.endswith(":"):
        announces = re.search(r"\b(?:here|follow\w*|below|steps)\b", said, re.I)
        return len(_WORD.findall(said)) > 7 and not announces and not _NO_CLAIM.match(said)
    if said.rstrip("\"')").endswith(("?", "\uff1f")):
        return False
    if _NO_CLAIM.match(said):
        return bool(_GOES_ON.search(said)) and not said.lower().startswith(("i hope", "if "))
    several = _TWO_WORDS.search(said) is not None
    return several or any(map(str.isdigit, said)) or (len(said) > 5 and not said.isascii())
