from pathlib import Path


class Targets:
    @classmethod
    def load(cls, path: Path) -> "Targets":
        return cls()

    def __contains__(self, name: str) -> bool:
        return False

    async def close(self) -> None: ...
