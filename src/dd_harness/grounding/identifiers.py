"""Rule T1: an identifier in a plain agent's answer exists in its source."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dd_harness.agents.output import Output
from dd_harness.agents.schemas import Path
from dd_harness.case import Case
from dd_harness.grounding.findings import Finding
from dd_harness.grounding.text import readable, strings_in, text_of
from dd_harness.sources.library import Sources
from dd_harness.sources.table import Source


@dataclass(frozen=True)
class Mention:
    path: Path
    identifier: str
    snapshot_ref: str | None
    """A source that holds it, if any does."""
    echoed: bool
    """The caller said it first."""


def watched(case: Case, sources: Sources) -> list[Source]:
    """The sources whose identifiers are looked for in this agent's answers."""
    return [] if case.terms.identifiers == "off" else [s for s in sources if s.pattern]


def find_mentions(case: Case, output: Output, sources: Sources) -> list[Mention]:
    patterned = watched(case, sources)
    if not patterned:
        return []
    said = [text for message in case.said for text in readable(message, "\n")]
    echoed = {found for found, _ in _matches([*said, *strings_in(case.input)], patterned)}
    places: dict[str, Path] = {}
    holders: dict[str, str] = {}
    for path, texts in _texts(output):
        for identifier, source in _matches(texts, patterned):
            places.setdefault(identifier, path)
            if identifier not in holders and source.get(identifier):
                holders[identifier] = source.pin.snapshot_refs[0]
    return [Mention(path, name, holders.get(name), name in echoed) for name, path in places.items()]


def identifiers_exist(case: Case, mentions: Sequence[Mention]) -> Iterator[Finding]:
    """T1."""
    cause = "the answer holds an identifier that its source lacks"
    remedy = "have the agent look identifiers up, or pin a newer copy of the source"
    observed = case.terms.identifiers == "observe"
    for mention in mentions:
        if mention.snapshot_ref is None and not mention.echoed:
            found = {"source_id": mention.identifier}
            yield Finding("T1", mention.path, cause, remedy, found, warning=observed)


def _texts(output: Output) -> Iterator[tuple[Path, list[str]]]:
    # An artifact's parts are the chunks of a stream, and an identifier may straddle two of them.
    for position, artifact in enumerate(output.artifacts):
        yield ("artifacts", position), list(readable(artifact, ""))
    for position, message in enumerate(output.messages):
        yield ("messages", position), list(readable(message, "\n"))
    # Some agents stream their tokens as status messages instead.
    yield ("messages",), ["".join(text_of(message["parts"], "") for message in output.messages)]
    yield ("metadata",), list(strings_in(output.metadata, keys=True))


def _matches(texts: Sequence[str], sources: Sequence[Source]) -> Iterator[tuple[str, Source]]:
    for source in sources:
        for text in texts:
            for match in source.pattern.finditer(text) if source.pattern else ():
                yield match[0], source
