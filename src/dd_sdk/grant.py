"""The client of a run's grant."""

import uuid
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from dd_sdk.documents import Json

if TYPE_CHECKING:
    import aiohttp


class GrantError(Exception):
    """The harness refused, or could not be reached. `slug` names the problem."""

    def __init__(self, slug: str, detail: str) -> None:
        super().__init__(f"{slug}: {detail}")
        self.slug = slug


class Grant(Protocol):
    async def record(self, snapshot_ref: str, source_id: str) -> Json: ...

    async def search(self, snapshot_ref: str, query: str, limit: int) -> list[Json]: ...

    async def chat(self, body: Json) -> Json: ...

    async def delegate(self, agent_id: str, document: Json) -> Json: ...


class HttpGrant:
    """It sets no deadline of its own: the harness ends every request when the run ends."""

    def __init__(self, session: "aiohttp.ClientSession", url: str, token: str) -> None:
        self._session = session
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}", "A2A-Version": "1.0"}

    async def record(self, snapshot_ref: str, source_id: str) -> Json:
        query = {"snapshot_ref": snapshot_ref, "source_id": source_id}
        return await self._ask("GET", "/record", params=query)

    async def search(self, snapshot_ref: str, query: str, limit: int) -> list[Json]:
        params = {"snapshot_ref": snapshot_ref, "q": query, "limit": limit}
        return list((await self._ask("GET", "/search", params=params))["results"])

    async def chat(self, body: Json) -> Json:
        return await self._ask("POST", "/v1/chat/completions", json=body)

    async def delegate(self, agent_id: str, document: Json) -> Json:
        parts = [{"data": {"agent_id": agent_id, "input": document}}]
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        task = (await self._ask("POST", "/a2a", json=call))["result"]["task"]
        return dict(task["artifacts"][0]["parts"][0]["data"])

    async def _ask(self, method: str, path: str, **request: Any) -> Json:
        import aiohttp  # slow to import, and whoever made the session has paid for it

        try:
            async with self._session.request(
                method, self._url + path, headers=self._headers, allow_redirects=False, **request
            ) as response:
                body: Json = orjson.loads(await response.read())
        except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError) as error:
            raise GrantError("grant-unreachable", f"{self._url}: {error}") from None
        if error_object := body.get("error"):  # JSON-RPC's, or OpenAI's
            info = (error_object.get("data") or [{}])[0].get("metadata", {})
            raise GrantError(info.get("slug") or error_object["code"], error_object["message"])
        if response.status != 200:
            raise GrantError(body["type"].rpartition("/")[2], body["detail"])
        return body
