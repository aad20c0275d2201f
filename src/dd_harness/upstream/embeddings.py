"""The embeddings route: texts go as they are, and vectors come back as they are."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

from pydantic import model_validator

from dd_harness.base.errors import Refused
from dd_harness.base.scrub import scrub
from dd_harness.upstream.chat import MAX_MESSAGES, Kept, ModelRequest, Shape, passed
from dd_harness.upstream.model_replies import ModelReply
from dd_sdk.documents import Json

MAX_REPLY_BYTES = 2**27
"""A batch of vectors is far longer than any answer."""

_PASSED = frozenset({"dimensions", "encoding_format", "input_type", "output_dimension"})


def _is_tokens(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and all(type(one) is int for one in given)


class _Request(Shape):
    input: Any

    @model_validator(mode="after")
    def _is_a_batch(self) -> Self:
        if not isinstance(self.input, list) or _is_tokens(self.input):
            self.input = [self.input]
        whole = all(isinstance(one, str) or _is_tokens(one) for one in self.input)
        if not (whole and 1 <= len(self.input) <= MAX_MESSAGES):
            raise ValueError(
                f"input is a text or a list of tokens, or up to {MAX_MESSAGES} of them"
            )
        return self


def read(body: Json, allowed: Collection[str], kept: Kept) -> ModelRequest:
    given = _Request.checked(body)
    return ModelRequest("embeddings", given.input, passed(body, given, _PASSED, allowed))


class EmbeddingsReply(ModelReply):
    def whole(self, completion: Json) -> None:
        self.document = document = scrub(completion, self.secrets)
        self.count(document.get("usage"))
        self.tokens = replace(self.tokens, output=0)
        if sum("embedding" in one for one in document["data"]) != len(self.request.messages):
            raise Refused("model-error", "its reply does not hold one embedding for each input")
        self._begin(document, 0)
        self.finish_reason = "stop"
