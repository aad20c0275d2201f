"""A run's tool calls and model calls, read from the spans that the harness witnessed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from dd_harness.domain.usage import AT_MOST, COUNTED, Usage
from dd_sdk.documents import Json

TIES = {"tracestate": "tracestate", "only-run": "the agent's only run"}
"""How a call made with an agent's key was tied to its run, by the span's `dd.tied_by`."""


@dataclass(frozen=True)
class Activity:
    kind: Literal["tool", "model"]
    name: str | None
    """The tool, or the model's target. A call that was refused at once names neither."""
    start: str
    end: str
    tied_by: str
    error: str | None = None
    version: str | None = None
    """The digest of the tool's definition, or the provider's name for the model."""
    run: str | None = None
    """The tool call's own run."""
    waits: bool = False
    """It was left waiting for a steward. Its own run says what came of it."""
    operation: str | None = None
    declined: bool = False
    """The model answered with a refusal."""
    counted: Usage = field(default_factory=Usage)
    at_most: Usage = field(default_factory=Usage)


def activities(spans: Iterable[Json]) -> Iterator[Activity]:
    for span in spans:
        if span["origin"] != "witnessed":
            continue
        told = span["attributes"]
        tied_by = TIES.get(told.get("dd.tied_by"), "the run's grant")
        common = span["start"], span["end"], tied_by, told.get("error.type")
        if span["name"] in ("execute_tool", "tool_refused"):
            yield Activity(
                "tool",
                told.get("gen_ai.tool.name"),
                *common,
                version=told.get("dd.tool.digest"),
                run=told.get("dd.invocation_id"),
                waits=told.get("dd.outcome") == "referred",
            )
        elif "dd.model.target" in told or span["name"].endswith("_refused"):
            yield Activity(
                "model",
                told.get("dd.model.target"),
                *common,
                version=told.get("gen_ai.request.model"),
                operation=told.get("gen_ai.operation.name"),
                declined=bool(told.get("dd.model.refused")),
                counted=Usage.of_span(told, *COUNTED),
                at_most=Usage.of_span(told, *AT_MOST),
            )
