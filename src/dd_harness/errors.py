"""The errors that people and callers are meant to read."""

from pathlib import Path

from dd_sdk.documents import Json


class HarnessError(Exception):
    """A cause and a remedy, on one line. A command prints it and exits 2."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)


class ConfigError(HarnessError):
    """A mistake in a file or a variable."""

    def __init__(self, where: Path | str, line: int | None, cause: str, remedy: str = "") -> None:
        super().__init__(f"{where}:{line}: {cause}" if line else f"{where}: {cause}", remedy)


class Refused(HarnessError):
    """A request that is answered with an error, not with a run. `slug` is a key of `PROBLEMS`."""

    def __init__(self, slug: str, detail: str, metadata: Json | None = None) -> None:
        super().__init__(detail)
        self.slug = slug
        self.detail = detail
        self.metadata = metadata or {}
