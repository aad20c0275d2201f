"""Peers that the SDK cannot play: an agent that keeps numbers exact, and a webhook."""

import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support.processes import eventually


class ExactEcho:
    """Speaks one dialect alone, and answers with the very parts that it was sent."""

    def __init__(self, dialect):
        self.binding, self.version = dialect

    def app(self, url):
        card = {"name": "Exact", "description": "Echoes.", "version": "1", "capabilities": {}}
        if self.version == "1.0":
            offered = {"url": url, "protocolBinding": self.binding, "protocolVersion": "1.0"}
            card["supportedInterfaces"] = [offered]
        else:
            card |= {"url": url, "preferredTransport": self.binding, "protocolVersion": "0.3.0"}
        prefix = "/v1" if self.version == "0.3" else ""
        path = "/" if self.binding == "JSONRPC" else f"{prefix}/message:send"
        return Starlette(
            routes=[
                Route("/.well-known/agent-card.json", JSONResponse(card)),
                Route(path, self.answer, methods=["POST"]),
            ]
        )

    async def answer(self, request):
        if request.headers.get("a2a-version") != self.version:
            return JSONResponse({"error": {"code": -32009, "message": "wrong version"}}, 400)
        body = await request.json()
        said = body.get("params", body)["message"]
        said |= {"messageId": "echo", "role": "agent" if "kind" in said else "ROLE_AGENT"}
        result = said if "kind" in said else {"message": said}
        rpc = self.binding == "JSONRPC"
        return JSONResponse({"jsonrpc": "2.0", "id": 1, "result": result} if rpc else result)


class Webhook:
    """Keeps what is posted to `/NAME`. `statuses[NAME]` are its next answers; after them, 204."""

    def __init__(self):
        self.url, self.posts, self.statuses = None, {}, {}

    def app(self, url):
        self.url = url
        return Starlette(routes=[Route("/{name}", self.answer, methods=["GET", "POST"])])

    async def answer(self, request):
        name = request.path_params["name"]
        body = json.loads(await request.body() or "null")
        self.posts.setdefault(name, []).append((body, request.headers))
        status = self.statuses[name].pop(0) if self.statuses.get(name) else 204
        return Response(status_code=status, headers={"Location": f"{self.url}/redirected"})

    def bodies(self, name):
        return [body for body, _ in self.posts.get(name, ())]

    def until(self, name, state):
        """Every body up to the one that tells of a state."""
        eventually(lambda: state.lower() in json.dumps(self.bodies(name)).lower())
        return self.bodies(name)
