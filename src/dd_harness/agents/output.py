"""An agent's events, assembled into the task that they describe."""

from dataclasses import dataclass, field

from dd_harness.agents.events import Chunk, Event, Result, Status
from dd_sdk.documents import Json


@dataclass
class Output:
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

    def stored(self) -> Json:
        return {name: value for name, value in (vars(self) | self._lists()).items() if value}

    def copy(self) -> "Output":
        return Output(**vars(self) | self._lists())

    def _lists(self) -> Json:
        """Copies of the lists that `apply` changes in place."""
        artifacts = [{**a, "parts": list(a["parts"])} for a in self.artifacts]
        return {"history": list(self.history), "artifacts": artifacts}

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
        changes += [Chunk(a, last=True) for a in event.artifacts if a not in self.artifacts]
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
            self.metadata = self.metadata | change.metadata

    def _add(self, chunk: Chunk) -> None:
        new = {**chunk.artifact, "parts": list(chunk.artifact["parts"])}
        for position in reversed(range(len(self.artifacts))):
            old = self.artifacts[position]
            if old["artifactId"] != new["artifactId"]:
                continue
            if chunk.append:
                old["parts"] += new["parts"]
                if "metadata" in new:
                    old["metadata"] = old.get("metadata", {}) | new["metadata"]
            else:
                self.artifacts[position] = new
            return
        self.artifacts.append(new)
