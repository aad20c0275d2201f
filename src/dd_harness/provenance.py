from pathlib import Path

from dd_harness.runs.run import Update
from dd_harness.store.protocol import Reader


class CrateWriter:
    def __init__(self, store: Reader, runs_dir: Path) -> None: ...

    def hear(self, task_id: str, update: Update) -> None: ...

    async def close(self) -> None: ...
