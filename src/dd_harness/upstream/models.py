"""The deployment's model targets, and which of them an agent may call."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from decimal import Decimal
from pathlib import Path
from typing import Literal, Protocol
from urllib.parse import urlsplit

from dd_harness.base import http
from dd_harness.base.config import ConfigFile, Mistake
from dd_harness.base.errors import Refused
from dd_harness.domain.card import Card
from dd_harness.domain.profile import Terms
from dd_harness.domain.usage import Tokens, Usage
from dd_harness.upstream import chat, embeddings, responses
from dd_harness.upstream.chat import Kept, ModelRequest, Route
from dd_harness.upstream.model_apis import Endpoint, Function
from dd_harness.upstream.model_replies import Emit, ModelReply, as_nonsense
from dd_harness.upstream.models_file import OLLAMA_CONTEXT, ModelsFile, TargetEntry
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

ModelCall = Literal["none", "optional", "hybrid", "required", "external_optional"]

_READERS = {"chat": chat.read, "responses": responses.read, "embeddings": embeddings.read}
_ANTHROPICS_WRITES = {"cache_write_per_million": "1.25", "cache_write_1h_per_million": "2"}
"""What it charges for a write to its cache, as a multiple of the price of input."""
_LARGER_CONTEXT = "send less, or give the server a larger context and say so in context_tokens"

log = logging.getLogger(__name__)


class Transport(Protocol):
    async def ask(self, request: ModelRequest, reply: ModelReply, deadline: float) -> None: ...

    async def close(self) -> None: ...


class Target:
    def __init__(self, entry: TargetEntry, transport: Transport, system: str = "") -> None:
        self.entry = entry
        self.name = entry.name
        self.model = entry.model or entry.name
        self.external = entry.boundary == "external"
        self.constraints = "\n\n".join(filter(None, (system.strip(), entry.system.strip())))
        self._transport = transport
        self._price = price = entry.price
        if price and entry.transport == "anthropic":
            unset = {
                k: Decimal(v) for k, v in _ANTHROPICS_WRITES.items() if getattr(price, k) is None
            }
            rates = {name: times * price.input_per_million for name, times in unset.items()}
            self._price = price.model_copy(update=rates)

    def request(self, body: Json, route: Route = "chat", kept: Kept | None = None) -> ModelRequest:
        """What would leave for an agent's request."""
        entry = self.entry
        if route == "embeddings" and entry.transport != "openai":
            cause = f"the transport of {self.name!r} is {entry.transport}, which has no embeddings"
            raise Refused("invalid-params", f"{cause}; name another target as model")
        request = _READERS[route](body, entry.allow_params, kept or Kept())
        if route != "embeddings":
            most = min(request.max_tokens or entry.max_output_tokens, entry.max_output_tokens)
            request = replace(request, constraints=self.constraints, max_tokens=most)
        if not entry.context:
            return request
        # Some servers cut what does not fit, the deployment's constraints with it, and say nothing.
        if (size := request.likely_tokens()) >= entry.context:
            cause = f"the prompt is about {size} tokens, and {self.name!r} takes {entry.context}"
            raise Refused("invalid-params", f"{cause}; {_LARGER_CONTEXT}")
        return replace(request, max_tokens=min(request.max_tokens, entry.context - size))

    def reply(self, request: ModelRequest, emit: Emit | None) -> ModelReply:
        cap = self.entry.max_reply_bytes
        if request.route == "embeddings":
            cap = (
                cap
                if "max_reply_bytes" in self.entry.model_fields_set
                else embeddings.MAX_REPLY_BYTES
            )
            return embeddings.EmbeddingsReply(request, self.model, cap, None)
        kind = responses.ResponsesReply if request.route == "responses" else ModelReply
        return kind(request, self.model, cap, emit)

    def estimate(self, request: ModelRequest, attempts: int = 1) -> Usage:
        """The most that the request uses, if the model works on it that many times."""
        once = request.at_most(bool(self.entry.price and self.entry.price.cache_write_per_million))
        most = self.usage(Tokens(*(count * attempts for count in astuple(once))))
        plain = self.usage(Tokens((once.input or 0) * attempts, request.max_tokens * attempts))
        return max(most, plain, key=lambda usage: usage.cost.amount if usage.cost else 0)

    def usage(self, tokens: Tokens) -> Usage:
        price = self._price
        return Usage(tokens.input, tokens.output, price.of(tokens) if price else None)

    async def ask(self, request: ModelRequest, reply: ModelReply, deadline: float) -> None:
        """Fill `reply`, or raise `Refused`. `deadline` is the run's, on the event loop's clock."""
        now = asyncio.get_running_loop().time()
        whose = "the agent's" if deadline < now + self.entry.timeout_s else "the target's"
        deadline = min(deadline, now + self.entry.timeout_s)
        try:
            async with asyncio.timeout_at(deadline):
                await self._transport.ask(request, reply, deadline)
            self._check_nothing_was_cut(request, reply)
            with as_nonsense("whole"):
                return reply.end()
        except TimeoutError:
            failure = Refused(
                "model-timeout",
                f"no whole answer within {deadline - now:.3g} s ({whose} timeout_s)",
            )
        except http.TooLarge:
            too_large = http.TooLarge(reply.cap)
            failure = Refused("model-error", f"{too_large} (max_reply_bytes)")
        except Refused as refused:
            failure = refused
        cause = f"the model target {self.name!r}: {failure.detail}"
        if reply.attempts:
            log.warning("%s", cause)
        said = failure.metadata.get("said")
        raise Refused(failure.slug, f"{cause}: {said}" if said else cause)

    def _check_nothing_was_cut(self, request: ModelRequest, reply: ModelReply) -> None:
        """The estimate may have been short, or the server an Ollama that only its reply names."""
        limit = self.entry.context or (reply.fingerprint == "fp_ollama" and OLLAMA_CONTEXT)
        if limit and (read := reply.tokens.input) and request.route != "embeddings":
            filled = limit - 8 <= read <= limit
            if filled or read < limit < request.likely_tokens() * 3 // 4:
                cause = f"it seems to have cut the prompt to its context of {limit} tokens"
                raise Refused("model-error", f"{cause}; {_LARGER_CONTEXT}")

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
        limits |= {"context_tokens"} if entry.context_tokens else set()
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
    return Endpoint(entry)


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
