"""`dd-harness claims`."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from pydantic import BaseModel, StrictBool, ValidationError

from dd_harness.base.config import explain
from dd_harness.base.errors import ConfigError
from dd_harness.base.text import read_text
from dd_harness.checks import claims
from dd_harness.checks.claims import Claim
from dd_harness.cli.shared import AsJson, Commands, Config, plain, print_table, settings_from
from dd_harness.domain.evidence import Evidence
from dd_harness.upstream.entailment import Entailment

MAX_FILE_BYTES = 256 * 2**20
_SHOWN = 10
_TIMEOUT_S = 3600

app = Commands()
commands = app.group("claims")


class Span(BaseModel):
    start: int
    end: int


class Line(BaseModel):
    """An answer and its evidence. Other keys are allowed, so that a data set reads as it is."""

    id: Any
    evidence: list[Any] | dict[str, Any] | str
    text: str
    question: str | None = None
    supported: StrictBool | None = None
    spans: list[Span] | None = None
    """The characters of the text that are unsupported."""

    def checked(self) -> list[Claim]:
        given = self.evidence if isinstance(self.evidence, list) else [self.evidence]
        items = [
            Evidence("record", _source_id(item, number), item, "claimed")
            for number, item in enumerate(given, 1)
        ]
        return claims.check([claims.Text("/text", self.text)], items, self.question or "")

    def outcomes(self, found: list[Claim]) -> Iterator[tuple[bool, bool]]:
        """Whether each labelled sentence, or else the whole text, is false, and was flagged."""
        if self.spans is None:
            if self.supported is not None:
                yield not self.supported, any(one.verdict == "unsupported" for one in found)
            return
        for one in found:
            false = any(span.start < one.end and one.start < span.end for span in self.spans)
            yield false, one.verdict == "unsupported"
        for span in self.spans:
            if not any(span.start < one.end and one.start < span.end for one in found):
                yield True, False  # it was taken to claim nothing, so it got through


def _source_id(item: Any, number: int) -> str:
    return str(item.get("id", number) if isinstance(item, dict) else number)


@commands.command()
def check(
    file: Annotated[Path, typer.Argument(help="JSON Lines of {id, evidence, text}.")],
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Check answers against their evidence, with claims_model if it is set."""
    lines = list(_lines(file))
    name = settings_from(config).claims_model
    model = Entailment(name) if name else None
    verdicts, outcomes = Counter[str](), Counter[tuple[bool, bool]]()
    for line, found in _checked(lines, model):
        if as_json:
            said = {"id": line.id, "claims": [claim.to_json() for claim in found]}
            sys.stdout.buffer.write(orjson.dumps(said) + b"\n")
            sys.stdout.buffer.flush()
            continue
        for claim in found:
            verdicts[claim.verdict] += 1
            if claim.verdict == "unsupported" and verdicts[claim.verdict] <= _SHOWN:
                print(plain(f"{line.id}: {claim.text[:300]}\n  {claim.cause}"))
        outcomes.update(line.outcomes(found))
    if not as_json:
        _sum_up(len(lines), model, verdicts, outcomes)


def _lines(file: Path) -> Iterator[Line]:
    for number, text in enumerate(read_text(file, MAX_FILE_BYTES).split("\n"), 1):
        remedy = "each line is a JSON object with id, evidence and text"
        try:
            if text.strip():
                yield Line.model_validate(orjson.loads(text))
        except orjson.JSONDecodeError as error:
            raise ConfigError(file, number, f"is not JSON ({error.msg})", remedy) from None
        except ValidationError as error:
            raise ConfigError(file, number, explain(error.errors()[0])[1], remedy) from None


def _checked(lines: list[Line], model: Entailment | None) -> Iterator[tuple[Line, list[Claim]]]:
    """Several lines at a time, so that short answers fill the model's batches."""
    waiting: list[tuple[Line, list[Claim]]] = []
    pairs: dict[str, claims.Pair] = {}
    for line in lines:
        waiting.append((line, line.checked()))
        pairs |= claims.pairs(waiting[-1][1])
        if len(pairs) >= 64 or line is lines[-1]:
            if model:
                scores = asyncio.run(model.score(pairs, _TIMEOUT_S))
                waiting = [(one, claims.judged(found, scores)) for one, found in waiting]
            yield from waiting
            waiting, pairs = [], {}


def _sum_up(
    answers: int,
    model: Entailment | None,
    verdicts: Counter[str],
    outcomes: Counter[tuple[bool, bool]],
) -> None:
    if verdicts["unsupported"] > _SHOWN:
        print(f"and {verdicts['unsupported'] - _SHOWN} more; --json lists them all")
    if verdicts["unsupported"]:
        print()
    how = f"{model.name} ({model.digest[:19]})" if model else "no model, so exact terms only"
    rows: list[tuple[str, object]] = [("answers", answers), ("claims", verdicts.total())]
    rows += [(verdict, verdicts[verdict]) for verdict in claims.counts([])]
    for false, label in ((True, "false, and caught"), (False, "true, but flagged")):
        flagged, total = outcomes[false, True], outcomes[false, True] + outcomes[false, False]
        rows += [(label, f"{flagged} of {total} ({flagged / total:.1%})")] if total else []
    print_table(("checked with", plain(how)), rows)
