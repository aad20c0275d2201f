"""Removes a secret that an agent echoes in pieces, as a model does that streams its tokens."""

from dataclasses import replace

from dd_harness.agents.events import Chunk, Event, Result
from dd_harness.scrub import REMOVED
from dd_sdk.documents import Json

TELLING = 12
"""The characters of its beginning by which a secret is known. No text is held back to wait for
more, so fewer than these may pass."""


class Pieces:
    """For one call."""

    def __init__(self) -> None:
        self._tails: dict[str, str] = {}

    def scrubbed(self, event: Event, secrets: tuple[str, ...]) -> Event:
        if isinstance(event, Chunk):
            return replace(event, artifact=self._artifact(event.artifact, event.append, secrets))
        if isinstance(event, Result):
            artifacts = tuple(self._artifact(a, False, secrets) for a in event.artifacts)
            return replace(event, artifacts=artifacts)
        return event

    def _artifact(self, artifact: Json, append: bool, secrets: tuple[str, ...]) -> Json:
        tail = self._tails.get(artifact["artifactId"], "") if append else ""
        longest, parts = max(map(len, secrets)), []
        for part in artifact["parts"]:
            if text := part.get("text"):
                for secret in secrets:
                    part = {**part, "text": _cut(tail, part["text"], secret)}
                tail = (tail + text)[-longest:]
            parts.append(part)
        self._tails[artifact["artifactId"]] = tail
        return {**artifact, "parts": parts}


def _cut(before: str, text: str, secret: str) -> str:
    """`text` without the end of a secret that began before it, or the start of one that goes on."""
    whole, kept, done = before + text, [], len(before)
    start = whole.find(secret[:TELLING])
    while start >= 0:
        end = min(start + len(secret), len(whole))
        if end > done and secret.startswith(whole[start:end]):
            kept += [whole[done:start], REMOVED]
            done = end
        start = whole.find(secret[:TELLING], start + 1)
    return "".join([*kept, whole[done:]])
