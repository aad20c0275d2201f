"""An agent's events, assembled into the task that they describe."""

from dataclasses import dataclass, field

from dd_harness.agents.events import Chunk, Event, Result, Status
from dd_sdk.documents import Json


@dataclass
class Output:
    __slots__ = ("__dict__", "_places")  # the index stays out of `vars`, and so out of the record

    state: str = "submitted"
    message: Json | None = None
    """The message of the current status."""
    history: list[Json] = field(default_factory=list)
    """The agent's other messages in this turn."""
    artifacts: list[Json] = field(default_factory=list)
    metadata: Json = field(default_factory=dict)
    bare: bool = False
    task_id: str | None = None
    context_id: str | None = None

    def __post_init__(self) -> None:
        self._places = {a["artifactId"]: place for place, a in enumerate(self.artifacts)}

    def holds(self, artifact: Json) -> bool:
        """Whether it has this very artifact, found without a search."""
        place = self._places.get(artifact["artifactId"])
        return place is not None and self.artifacts[place] == artifact

    def stored(self) -> Json:
        return {name: value for name, value in (vars(self) | self._lists()).items() if value}

    def copy(self) -> "Output":
        return Output(**vars(self) | self._lists())

    def _lists(self) -> Json:
        """Copies of what `apply` changes in place."""
        artifacts, metadata = [_copied(a) for a in self.artifacts], dict(self.metadata)
        return {"history": list(self.history), "artifacts": artifacts, "metadata": metadata}

    @property
    def messages(self) -> list[Json]:
        return [*self.history, self.message] if self.message else self.history

    @property
    def parts(self) -> list[Json]:
        """The answer itself: each artifact's parts, then those of the status message."""
        holders = [*self.artifacts, self.message] if self.message else self.artifacts
        return [part for holder in holders for part in holder["parts"]]

    def changes(self, event: Event) -> list[Status | Chunk]:
        """An event as the steps that bring this output up to it."""
        if not isinstance(event, Result):
            return [event]
        changes: list[Status | Chunk] = []
        if event.history:
            known = {m["messageId"] for m in (*self.messages, event.status.message) if m}
            changes += [Status("working", m) for m in event.history if m["messageId"] not in known]
        changes += [Chunk(a, last=True) for a in event.artifacts if not self.holds(a)]
        return [*changes, event.status]

    def apply(self, change: Status | Chunk) -> None:
        if isinstance(change, Chunk):
            self._add(change)
            return
        if self.message and self.message != change.message:
            self.history.append(self.message)
        self.state, self.message = change.state, change.message
        self.task_id = change.task_id or self.task_id
        self.context_id = change.context_id or self.context_id
        if change.metadata:
            self.metadata.update(change.metadata)

    def _add(self, chunk: Chunk) -> None:
        new = _copied(chunk.artifact)
        place = self._places.setdefault(new["artifactId"], len(self.artifacts))
        if place == len(self.artifacts):
            self.artifacts.append(new)
        elif chunk.append:
            old = self.artifacts[place]
            old["parts"] += new["parts"]
            if "metadata" in new:
                old.setdefault("metadata", {}).update(new["metadata"])
        else:
            self.artifacts[place] = new


def _copied(artifact: Json) -> Json:
    return artifact | {
        key: artifact[key].copy() for key in ("parts", "metadata") if key in artifact
    }
