"""The runs directory around the ledger: who may read it, and the copies of runs that it holds."""

import re
from pathlib import Path

from dd_harness.files import make_private

_OURS = re.compile(
    r"ledger|keys|torn|crates|cache|released|projects|lock|retired"
    r"|\.?checkpoint\.jws.*|index\.sqlite.*"
)


def close_to_others(runs_dir: Path) -> None:
    """Make private what an earlier release, or a restored backup, left open.

    The setting may name a folder that has other uses. Their files, and that folder, are left alone.
    """
    held = [path for path in runs_dir.glob("*") if path.name != "lost+found"]
    ours = [path for path in held if _OURS.fullmatch(path.name)]
    for path in ours:
        make_private(path)
    if ours == held:
        make_private(runs_dir.resolve(), contents=False)
