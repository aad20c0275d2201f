"""What a caller asks of the conductor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from dd_harness.base.cached import cached_property
from dd_harness.base.errors import Refused
from dd_harness.base.room import Unsent, weigh
from dd_sdk.documents import MAX_DEPTH, DocumentError, Json, check_contract
from dd_sdk.hashing import content_hash

Kind = Literal["call", "child", "tool", "guard", "step", "evaluation"]
"""Who asks for a run: a caller, an agent that delegates or calls a tool, the harness (of a guard
or the assessor), a workflow, or an evaluation."""

MAX_KEY_LENGTH = 256
_OF_THE_TRACE = ("traceparent", "tracestate")
_UNSTORED = ("headers", "withdrawn", "unsent", "size")
_OF_EVERY_MESSAGE = ("messageId", "role", "parts", "metadata")


@dataclass(frozen=True)
class Request:
    agent_id: str
    input: Json
    idempotency_key: str | None = None
    context_id: str | None = None
    task_id: str | None = None
    """A paused task that this request answers."""
    project: str | None = field(default=None, kw_only=True)
    """A project of the caller's. The agent gets its summary, and the project lists the run."""
    message: Json = field(default_factory=dict, kw_only=True)
    """The caller's A2A message. It has `parts` only where it speaks to a plain agent as itself."""
    options: Json = field(default_factory=dict, kw_only=True)
    early: bool = field(default=False, kw_only=True)
    """The caller can take the agent's output before the run ends."""
    background: bool = field(default=False, kw_only=True)
    """The caller asked for the task at once, and not for its end."""
    follows: bool = field(default=False, kw_only=True)
    """Set by the harness alone: the agent went on after `auth-required`, and is sent nothing."""
    withdrawn: Callable[[], bool] | None = field(default=None, kw_only=True, repr=False)
    """Is asked once the call has left the queue. If it says so, no run is made."""
    unsent: Unsent | None = field(default=None, kw_only=True, repr=False)
    """Keeps the answer's room until the caller has it."""
    traceparent: str | None = field(default=None, kw_only=True)
    headers: Mapping[str, str] = field(default_factory=dict, kw_only=True, repr=False)
    """Those that the agent is sent are stored only sealed, while the run waits."""
    guard_s: float | None = field(default=None, kw_only=True)
    """Set by the harness alone: this asks a guard, which has so many seconds."""
    step: str | None = field(default=None, kw_only=True)
    """Set by the harness alone: which of its workflow's calls this is."""

    tool_of: str | None = field(default=None, kw_only=True)
    """Set by the harness alone: this calls a tool for that agent, and `input` is its arguments."""

    @cached_property
    def size(self) -> int:
        """Of what the caller said, for `aside`."""
        return weigh(self.input, self.message)

    @property
    def other_parts(self) -> list[Json]:
        """The data and files that a plain agent is sent beside the text of its `input`."""
        return [part for part in self.message.get("parts", ()) if "text" not in part]

    @property
    def metadata(self) -> Json:
        """What the caller passes to the agent beside the parts, by where it stands."""
        own = {k: v for k, v in self.message.get("metadata", {}).items() if not k.startswith("dd.")}
        found = {"message": own, "request": self.options.get("metadata")}
        return {where: given for where, given in found.items() if given}

    def kind(self, *, has_parent: bool, in_evaluation: bool) -> Kind:
        if self.guard_s is not None:
            return "guard"
        if self.tool_of:
            return "tool"
        if has_parent:
            return "child" if self.step is None else "step"
        return "evaluation" if in_evaluation else "call"

    def check(self) -> None:
        key = self.idempotency_key
        if key is not None and not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH):
            detail = f"idempotency_key must be text of 1 to {MAX_KEY_LENGTH} characters"
            raise Refused("invalid-params", detail)
        if not isinstance(self.project, str | None):
            raise Refused("invalid-params", "project must be the id of a project")
        if not isinstance(self.input, dict):
            raise Refused("invalid-params", "input must be an object with a schema_class")
        try:
            check_contract(self.input, depth=-MAX_DEPTH if self.guard_s else 1)
            check_contract([self.agent_id, key, self.context_id, self.task_id, self.project])
        except DocumentError as error:
            raise Refused("invalid-params", f"input: {error}") from None

    def digest(self, headers: Mapping[str, str] | None = None) -> str:
        """Of all that an agent can act on. A retry may have a new message id and trace.

        `headers` are those that the agent is sent.
        """
        metadata = self.metadata
        own = {k: v for k, v in metadata.get("message", {}).items() if k not in _OF_THE_TRACE}
        beside = {k: v for k, v in self.message.items() if k not in _OF_EVERY_MESSAGE}
        options = {k: v for k, v in self.options.items() if k != "project"}  # its summary moves on
        more = {"message": beside, "metadata": own, "options": options, "headers": headers}
        given = {name: value for name, value in more.items() if value}
        where = self.task_id or self.context_id, self.project
        asked = [self.agent_id, self.input, self.message.get("parts"), *where]
        return content_hash([*asked, given] if given else asked)

    def stored(self) -> Json:
        kept = {
            name: value for name, value in vars(self).items() if value and name not in _UNSTORED
        }
        return {**kept, "input": self.input}
