"""The deployment's model targets, and which of them an agent may call."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, Protocol
from urllib.parse import urlsplit

from dd_harness.base import http
from dd_harness.base.config import ConfigFile, Mistake
from dd_harness.base.errors import Refused
from dd_harness.domain.card import Card
from dd_harness.domain.profile import Terms
from dd_harness.domain.usage import Tokens, Usage
from dd_harness.upstream.chat import ChatRequest, ModelReply
from dd_harness.upstream.model_apis import ANTHROPIC, OPENAI, Endpoint, Function
from dd_harness.upstream.models_file import ModelsFile, TargetEntry
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

ModelCall = Literal["none", "optional", "hybrid", "required", "external_optional"]

log = logging.getLogger(__name__)


class Transport(Protocol):
    async def ask(self, request: ChatRequest, reply: ModelReply, deadline: float) -> None: ...

    async def close(self) -> None: ...


class Target:
    def __init__(self, entry: TargetEntry, transport: Transport, system: str = "") -> None:
        self.entry = entry
        self.name = entry.name
        self.model = entry.model or entry.name
        self.external = entry.boundary == "external"
        self.constraints = "\n\n".join(filter(None, (system.strip(), entry.system.strip())))
        self._transport = transport

    def request(self, body: Json) -> ChatRequest:
        """What would leave for an agent's request."""
        entry = self.entry
        return ChatRequest.read(body, self.constraints, entry.max_output_tokens, entry.allow_params)

    def estimate(self, request: ChatRequest, attempts: int = 1) -> Usage:
        """The most that the request uses, if the model works on it that many times."""
        once = request.at_most()
        return self.usage(Tokens((once.input or 0) * attempts, (once.output or 0) * attempts))

    def usage(self, tokens: Tokens) -> Usage:
        price = self.entry.price
        return Usage(tokens.input, tokens.output, price.of(tokens) if price else None)

    async def ask(self, request: ChatRequest, reply: ModelReply, deadline: float) -> None:
        """Fill `reply`, or raise `Refused`. `deadline` is the run's, on the event loop's clock."""
        now = asyncio.get_running_loop().time()
        whose = "the agent's" if deadline < now + self.entry.timeout_s else "the target's"
        deadline = min(deadline, now + self.entry.timeout_s)
        try:
            async with asyncio.timeout_at(deadline):
                await self._transport.ask(request, reply, deadline)
            return reply.end(request.include_usage)
        except TimeoutError:
            failure = Refused(
                "model-timeout",
                f"no whole answer within {deadline - now:.3g} s ({whose} timeout_s)",
            )
        except http.TooLarge:
            too_large = http.TooLarge(self.entry.max_reply_bytes)
            failure = Refused("model-error", f"{too_large} (max_reply_bytes)")
        except Refused as refused:
            failure = refused
        cause = f"the model target {self.name!r}: {failure.detail}"
        if failure.slug != "invalid-params":
            log.warning("%s", cause)
        said = failure.metadata.get("said")
        raise Refused(failure.slug, f"{cause}: {said}" if said else cause)

    def describe(self) -> Json:
        """For the catalogue and releases. Of the URL only the host: a path may hold a secret."""
        entry = self.entry
        described = {
            "name": self.name,
            "transport": entry.transport,
            "boundary": entry.boundary,
            "model": entry.callable or self.model,
            "host": urlsplit(entry.url).hostname if entry.url else None,
            "system_hash": content_hash(self.constraints) if self.constraints else None,
            "price": entry.price and entry.price.model_dump(mode="json", exclude_none=True),
        }
        limits = {"timeout_s", "max_output_tokens", "max_reply_bytes", "allow_params"}
        return described | entry.model_dump(mode="json", include=limits)

    async def close(self) -> None:
        await self._transport.close()


class Targets:
    def __init__(self, targets: Iterable[Target] = ()) -> None:
        self._targets = {target.name: target for target in targets}

    @classmethod
    def load(cls, path: Path) -> "Targets":
        file = ConfigFile(path)
        given, targets = file.read(ModelsFile), []
        for position, entry in enumerate(given.targets):
            try:
                targets.append(Target(entry, _transport(entry, path.parent), given.system))
            except Mistake as mistake:
                raise file.error(("targets", position, "callable"), str(mistake)) from None
        return cls(targets)

    def __contains__(self, name: str) -> bool:
        return name in self._targets

    def __iter__(self) -> Iterator[Target]:
        return iter(self._targets.values())

    def listed(self, terms: Terms) -> list[Target]:
        """Those that the profile names for an agent, in its order."""
        return [self._targets[name] for name in dict.fromkeys(terms.models) if name in self]

    def describe(self) -> list[Json]:
        return [target.describe() for target in self]

    async def close(self) -> None:
        for target in self:
            await target.close()


def _transport(entry: TargetEntry, folder: Path) -> Transport:
    if entry.transport == "python":
        return Function(entry, folder)
    return Endpoint(entry, ANTHROPIC if entry.transport == "anthropic" else OPENAI)


def model_call_of(terms: Terms, card: object, targets: Targets) -> ModelCall:
    """The `model_call` that holds for an agent. `card` may be the failure to get one."""
    if isinstance(card, Card) and card.spec and card.spec.grounding_mode == "none":
        return "none"
    if terms.model_call:
        return terms.model_call
    listed = targets.listed(terms)
    if any(target.external for target in listed):
        return "external_optional"
    return "optional" if listed else "none"


def reachable(terms: Terms, card: object, targets: Targets) -> list[Target]:
    """The targets that an agent's grant calls."""
    mode = model_call_of(terms, card, targets)
    listed = [] if mode == "none" else targets.listed(terms)
    return [target for target in listed if mode == "external_optional" or not target.external]
