"""Finds an identifier that is given the name of something else, with no model."""

import re

from dd_harness.checks.passages import Naming, Record, stems

_PROPER = r"[A-Z][\w'&+-]*(?:\.\w+)*(?: (?:(?:of|for|the) ){0,2}(?:[A-Z]|v?\d)[\w'&+.-]*){0,11}"
_ID = r"(?i:id|identifier|doi)"
_NAME_AFTER = re.compile(
    r"\)?(?:,? (?:(?:which|that) )?(?:is|refers to|identifies|belongs to|stands for|corresponds to)"
    rf"(?: (?:called|named|(?:also )?known as|the {_ID} (?:of|for)|the repository))? "
    r"|,? (?:called|named|(?:also )?known as|i\.e\.,?) |(?:,? has the|'s) [Nn]ame(?: is)? "
    r"| \(|: | ?[\u2013\u2014] ?| - )"
    rf"(?:the )?[\"\u201c]?({_PROPER})[\"\u201d]?(?: repository| archive)?(?:[,.;)]| \(| and |$)"
)
_NAME_BEFORE = re.compile(
    rf"({_PROPER})(?: repository)?(?: [(\[](?:\w+ )?(?:{_ID}:? )?| is "
    rf"|(?:,? (?:has|with)(?: the)?|'s) (?:\w+ )?{_ID}(?: is)? )(?:https?://)?$"
)
_LEADING = re.compile(rf"^(?:(?:The|Use|Try|See|Choose|Consider|In|For|At|{_ID} (?:of|for)) )+")
_ORDINARY = re.compile(
    r"(?:my|our|your) .*|(?:.* )?(?:pick|choice|match|fit|answer|option|source|record)s?"
    r"|yes|no|true|false|see|use|try|repository|licen[cs]e|it|this|that|here|one|free|open|public"
    r"|ok|default|best|none|id|doi|recommendation|\w+(?:ed|ive|ble|ing|al|ly)",
    re.I,
)
"""Words that have a capital only for their place in the sentence."""


def misnamed(sentence: str, namings: list[Naming]) -> tuple[Record, str] | None:
    """The record, and the cause, as in `r3d100010468, which is Dryad`."""
    by_name = [one for one in namings if not one.by_id]
    named = {record for one in by_name for record in one.records}
    known = {sentence[one.start : one.end].lower() for one in by_name}
    starts = {one.start for one in by_name}  # a known name, such as figshare, needs no capital
    said = "".join(c.upper()[0] if at in starts else c for at, c in enumerate(sentence))
    for one in namings:
        record = one.records[0]
        if not one.by_id or len(one.records) > 1 or not record.names:
            continue
        before = _NAME_BEFORE.search(said, max(0, one.start - 120), one.start)
        beside = [found for found in (before, _NAME_AFTER.match(said, one.end)) if found]
        names = [_LEADING.sub("", sentence[slice(*at.span(1))]).rstrip(".") for at in beside]
        names = [name for name in names if name.lower() in known or not _ORDINARY.fullmatch(name)]
        if names and not any(_may_name(name, record, name.lower() in known) for name in names):
            wrong = names[0]
            if record not in named or wrong.lower() in known:
                return record, f"{sentence[one.start : one.end]} is {record.names[0]}, not {wrong}"
    return None


def _may_name(name: str, record: Record, is_known: bool) -> bool:
    """A name that some record has must be this one's exactly. Any other may be a variant."""
    own = [*record.names, *record.ids]
    words = stems(name)
    shared = len(words & record.holders.keys())
    if is_known:
        return shared == len(words)
    if 2 * shared >= len(words) and all(w in record.holders for w in words if w[0].isdigit()):
        return True
    return _initials(name) in own or any(_initials(one) in name.split() for one in own)


def _initials(name: str) -> str:
    return "".join(word[0] for word in name.split() if word[0].isupper())
