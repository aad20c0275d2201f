"""Keeps one zip for each ended run, written off the reply path."""

import logging
import re
import time
from pathlib import Path
from urllib.parse import quote

from dd_harness.runs.run import Update
from dd_harness.store.protocol import Reader

MAX_QUEUED = 10_000

_UUID7 = re.compile(r"([0-9a-f]{8})-([0-9a-f]{4})-7")

log = logging.getLogger(__name__)


def crate_path(runs_dir: Path, invocation_id: str) -> Path:
    """Filed under the day and minute (UTC) in the run's id, so that no folder grows large."""
    timed = _UUID7.match(invocation_id)
    began = time.gmtime(int(timed[1] + timed[2], 16) // 1000 if timed else 0)
    folder = time.strftime("crates/%Y-%m-%d/%H%M", began)
    return runs_dir / f"{folder}/{quote(invocation_id, safe='')}.zip"


class CrateWriter:
    def __init__(self, store: Reader, runs_dir: Path) -> None: ...

    def hear(self, task_id: str, update: Update) -> None: ...

    async def close(self) -> None: ...
