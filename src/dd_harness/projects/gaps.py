"""What a project still lacks for deposit. Pure: values in, gaps out."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import translate

from dd_harness.projects.inventory import in_units, name_of
from dd_harness.projects.requirements import Requirements, Rule
from dd_sdk.documents import Json

EXAMPLES = 3


def in_description(wanted: Requirements, fields: Mapping[str, Sequence[str]]) -> Iterator[Json]:
    for name, rule in wanted.fields.items():
        if name not in fields:
            yield _gap("field", name, rule, "is not given")
        elif len(fields[name]) < rule.least:
            yield _gap("field", name, rule, f"has {len(fields[name])} of {rule.least} values")
    if licence := wanted.licence:
        allowed = " or ".join(licence.allowed)
        if "licence" not in fields:
            cause = "is not given" + (f"; it must be {allowed}" if allowed else "")
            yield _gap("licence", "licence", licence, cause)
        accepted = {each.lower() for each in licence.allowed}
        for given in fields.get("licence", ()):
            if accepted and given.lower() not in accepted:
                yield _gap("licence", "licence", licence, f"is {given}, not {allowed}")


def in_files(wanted: Requirements, items: Iterable[Json]) -> Iterator[Json]:
    """One pass over the files, in constant memory."""
    lacking = {name: _matcher(rule.names) for name, rule in wanted.documents.items()}
    formats = {name: _matcher(rule.avoid or rule.only) for name, rule in wanted.formats.items()}
    each = wanted.sizes.get("file_bytes")
    totals: Counter[str] = Counter()
    against: dict[tuple[str, str], _Paths] = defaultdict(_Paths)
    for item in items:
        if "unread" in item:
            continue
        totals["files"] += 1
        totals["total_bytes"] += item["size"]
        file = name_of(item["path"])
        if item["size"]:
            lacking = {name: matches for name, matches in lacking.items() if not matches(file)}
        for name, matches in formats.items():
            if bool(matches(file)) == bool(wanted.formats[name].avoid):
                against["format", name].add(item["path"])
        if each and item["size"] > each.most:
            against["size", "file_bytes"].add(item["path"])
    for name in lacking:
        rule = wanted.documents[name]
        yield _gap(
            "document", name, rule, f"no file with content is named {' or '.join(rule.names)}"
        )
    for (kind, name), paths in against.items():
        if kind == "format":
            yield _gap(kind, name, wanted.formats[name], str(paths))
        elif each:
            yield _gap(kind, name, each, f"over {in_units(each.most)} each: {paths}")
    for name, limit in wanted.sizes.items():
        if totals[name] > limit.most:
            yield _gap("size", name, limit, f"{totals[name]:,} is over {limit.most:,}")


def step(name: str, cause: str, level: str = "required") -> Json:
    """A gap that no repository's rule is behind."""
    return {"kind": "step", "name": name, "level": level, "cause": cause, "note": "", "page": None}


class _Paths:
    def __init__(self) -> None:
        self._first: list[str] = []
        self._count = 0

    def add(self, path: str) -> None:
        self._count += 1
        if self._count <= EXAMPLES:
            self._first.append(path[-200:])

    def __str__(self) -> str:
        more = self._count - len(self._first)
        return ", ".join(self._first) + (f" and {more:,} more" if more else "")


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(translate(pattern.lower()) for pattern in patterns)).match


def _gap(kind: str, name: str, rule: Rule, cause: str) -> Json:
    about = {"kind": kind, "name": name, "level": rule.level}
    return about | {"cause": cause, "note": rule.note, "page": rule.page}
