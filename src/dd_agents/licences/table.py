"""The agents' own copy of the SPDX licence list."""

import json
from functools import cache
from pathlib import Path

from dd_sdk.documents import Json

SNAPSHOT_REF = "spdx:3.29"


@cache
def records() -> dict[str, Json]:
    """By id. A wheel has the file beside this module; a checkout has it under data/."""
    path = Path(__file__).with_name("spdx.jsonl")
    if not path.exists():
        path = Path(__file__).parents[3] / "data" / "spdx.jsonl"
    return {record["id"]: record for record in map(json.loads, path.read_bytes().splitlines())}
