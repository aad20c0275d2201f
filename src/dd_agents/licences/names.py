"""The names that the listed licences go by."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache

from dd_agents.licences.table import records
from dd_agents.licences.words import key, words

Key = tuple[str, ...]

_ALSO_CALLED = {
    "Boost": "BSL-1.0",
    "Boost 1.0": "BSL-1.0",
    "BSD 2": "BSD-2-Clause",
    "BSD 3": "BSD-3-Clause",
    "BSD 4": "BSD-4-Clause",
    "OGL 1": "OGL-UK-1.0",
    "OGL 3": "OGL-UK-3.0",
    "Licence Ouverte 2.0": "etalab-2.0",
    "Open Font License 1.1": "OFL-1.1",
    "zlib/libpng": "Zlib",
}
_FAMILIES = {
    "BSD": r"BSD-[234]-Clause|0BSD",
    "GNU": r"[AL]?GPL-[23].*",
    "OGL": r"OGL-.*",
    "Open Government Licence": r"OGL-.*",
    "public domain": r"CC0-1\.0|CC-PDM-1\.0|PDDL-1\.0|Unlicense",
    "BSL": r"BU?SL-.*",
    "Sun Industry Standards Source License": r"SISSL.*",
}


class Names:
    """`exact` holds ids and names; `families` holds them without their versions."""

    def __init__(self) -> None:
        self.exact: dict[Key, set[str]] = defaultdict(set)
        self.families: dict[Key, set[str]] = defaultdict(set)
        for spdx_id, record in records().items():
            for name in (words(spdx_id), words(record["name"])):
                texts = tuple(word.text for word in name)
                self.exact[texts].add(spdx_id)
                versions = [at for at, word in enumerate(name) if at and word.is_version]
                if versions and re.search(r"-\d+\.\d", spdx_id):
                    self.families[texts[: versions[-1]]].add(spdx_id)
        for spdx_id in records():  # a GNU version with no "or later" is that version only
            if f"{spdx_id}-only" in records():
                self.exact[key(spdx_id)].add(f"{spdx_id}-only")
        for other, spdx_id in _ALSO_CALLED.items():
            self.exact[key(other)] = {spdx_id}
        for other, pattern in _FAMILIES.items():
            self.families[key(other)] = set(ids_like(pattern))
        self.longest = max(map(len, self.exact))
        self.firsts = {name[0] for name in (*self.exact, *self.families)}


known_names = cache(Names)


@lru_cache(512)
def ids_like(pattern: str) -> tuple[str, ...]:
    return current(spdx_id for spdx_id in records() if re.fullmatch(pattern, spdx_id))


def current(ids: Iterable[str]) -> tuple[str, ...]:
    """Newest first, and without deprecated ids unless there are no others."""
    ordered = sorted(ids, reverse=True)
    return tuple([i for i in ordered if not records()[i]["deprecated_id"]] or ordered)


def resembling(text: str) -> list[str]:
    """Ids that a short text may be a misspelling of."""
    names = {
        " ".join(name): ids for name, ids in (known_names().families | known_names().exact).items()
    }
    close = difflib.get_close_matches(" ".join(key(text))[:100], names, n=3, cutoff=0.8)
    return list(dict.fromkeys(spdx_id for name in close for spdx_id in current(names[name])))


def successors(spdx_id: str) -> list[str]:
    """The current ids that take the place of a deprecated GNU one."""
    endings = ("-or-later",) if spdx_id.endswith("+") else ("-only", "-or-later")
    return [new for ending in endings if (new := spdx_id.rstrip("+") + ending) in records()]
