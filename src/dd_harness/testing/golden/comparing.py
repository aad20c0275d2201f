"""Holds a replay against its scenario's expectations, and against its golden file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from dd_harness.config import explain
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.evaluation.report import Miss
from dd_harness.evaluation.scoring import ABSENT, at, differing
from dd_harness.files import replacing
from dd_harness.sources.decoding import SavedFile
from dd_harness.testing.golden.replay import FORMAT, replay
from dd_harness.testing.golden.scenario import Scenario
from dd_sdk.documents import Json
from dd_sdk.grant import GrantError

MAX_DIFFERENCES = 20
MAX_GOLDEN_BYTES = 2**26


@dataclass(frozen=True)
class Replayed:
    path: Path
    scenario: Scenario
    trace: Json

    @classmethod
    async def of(cls, path: Path, scenario: Scenario) -> "Replayed":
        try:
            return cls(path, scenario, await replay(scenario))
        except ValidationError as error:  # the profile, a pin or an agent's options
            raise ConfigError(path, None, explain(error.errors()[0])[1]) from None
        except (HarnessError, GrantError, ValueError, TypeError, KeyError) as error:
            raise ConfigError(path, None, f"cannot be played: {error}") from None

    @property
    def golden_path(self) -> Path:
        return self.path.with_suffix(".golden.json")

    def unmet(self) -> list[Miss]:
        expected = self.scenario.expect.items()
        return [m for path, one in expected for m in differing(path, one, at(self.trace, path))]

    def changes(self) -> list[Miss]:
        if not self.golden_path.exists():
            return [Miss(field="the golden file", expected=self.golden_path.name, found="nothing")]
        file = SavedFile(self.golden_path, str(self.golden_path))
        try:
            golden = orjson.loads(file.whole_text(MAX_GOLDEN_BYTES))
        except orjson.JSONDecodeError as error:
            raise file.error(error.lineno, "is not JSON", "restore it, or delete it") from None
        if at(golden, "v") != FORMAT:
            raise file.error(None, f"is not in format {FORMAT}", "delete it, and accept the case")
        return list(islice(_differences("", golden, self.trace), MAX_DIFFERENCES))

    def accept(self) -> None:
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        write(self.golden_path, orjson.dumps(self.trace, option=options))


def write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(path, None, f"cannot be written ({error.strerror})") from None


def _differences(path: str, golden: Any, found: Any) -> Iterator[Miss]:
    if isinstance(golden, list) and isinstance(found, list):
        golden, found = dict(enumerate(golden)), dict(enumerate(found))
    if isinstance(golden, dict) and isinstance(found, dict):
        for key in golden | found:
            below = f"{path}.{key}" if path else str(key)
            yield from _differences(below, golden.get(key, ABSENT), found.get(key, ABSENT))
    else:
        yield from differing(path, golden, found)
