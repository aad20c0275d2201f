"""A grant as `dd_sdk` uses one, for an agent in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import orjson

from dd_harness.base.errors import Refused
from dd_harness.conductor.grants import Grant
from dd_harness.conductor.model_calls import complete
from dd_harness.domain.request import Request
from dd_sdk.documents import Json
from dd_sdk.grant import GrantError


class LocalGrant:
    def __init__(self, grant: Grant) -> None:
        self.whole = grant
        """For the harness's own workflows."""

    async def record(self, snapshot_ref: str, source_id: str) -> Json:
        with _as_the_sdk_says_it():
            return await self.whole.record(snapshot_ref, source_id)

    async def search(self, snapshot_ref: str, query: str, limit: int) -> list[Json]:
        with _as_the_sdk_says_it():
            return await self.whole.search(snapshot_ref, query, limit)

    async def chat(self, body: Json) -> Json:

        with _as_the_sdk_says_it():
            return await complete(self.whole, body)

    async def delegate(self, agent_id: str, document: Json) -> Json:
        with _as_the_sdk_says_it():
            child = await self.whole.delegate(Request(agent_id, _copy(document)))
        return _copy(child.document)


def _copy(document: Json | None) -> Json:
    copied: Json = orjson.loads(orjson.dumps(document))
    return copied


@contextmanager
def _as_the_sdk_says_it() -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        raise GrantError(refused.slug, refused.detail) from None
