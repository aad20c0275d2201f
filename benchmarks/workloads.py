"""Each sort of large input, at any size, for scale.py. `python workloads.py PORT` is their agent.

A caller tells the agent what to do in the first two words of its message, such as `chunks 20000`.
The same server is the agent's MCP server and its model. With no port it is an MCP server on stdio.
"""

import asyncio
import base64
import random
import sys
import uuid

import aiohttp
import orjson
import uvicorn
from peers import card, json
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from dd_sdk import content_hash

HEADERS = {"Content-Type": "application/json", "A2A-Version": "1.0"}
HEADERS |= {"Accept": "application/json, text/event-stream"}
SENTENCE = "Records of the {0} survey are kept for {0} days. Write to ada{0}@example.org for more. "


def prose(size):
    return "".join(SENTENCE.format(n) for n in range(size // 80 + 1))[:size]


def table(size):
    """Rows of about 80 bytes."""
    rows = range(size // 80)
    return {
        "rows": [
            {"id": n, "site": f"site {n}", "depth": n / 8, "ok": True, "tags": ["a", "b"]}
            for n in rows
        ]
    }


def file(size):
    raw = base64.b64encode(random.Random(size).randbytes(size * 3 // 4)).decode()
    return {"raw": raw, "mediaType": "application/octet-stream", "filename": "data.bin"}


# What callers do. Each gives back once its last reply has been read.


class Caller:
    def __init__(self, session, url):
        self.session, self.url, self.received = session, url, 0
        self.tasks, self.late_s = [], 0

    async def fetch(self, path, sent=None):
        method, data = ("POST", aiohttp.BytesPayload(orjson.dumps(sent))) if sent else ("GET", None)
        async with self.session.request(method, self.url + path, data=data, headers=HEADERS) as got:
            await asyncio.sleep(self.late_s)
            body = await got.read()
        assert got.ok, body[:500]
        self.received += len(body)
        return body

    async def rpc(self, method, params, agent="plain"):
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        body = await self.fetch(f"/agents/{agent}/a2a", call)
        last = orjson.loads(body.rstrip().rpartition(b"\ndata: ")[2].removeprefix(b"data: "))
        assert "result" in last, last
        return last["result"]

    async def use(self, tool, arguments):
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        said = await self.fetch("/mcp", call | {"params": {"name": tool, "arguments": arguments}})
        assert b'"isError":false' in said, said[:500]

    async def say(
        self, text, *parts, agent="plain", stream=False, task=None, ends="COMPLETED", id=None
    ):
        message = {"messageId": id or uuid.uuid4().hex, "role": "ROLE_USER"}
        message |= {"parts": [{"text": text}, *parts] if text else parts}
        message |= {"taskId": task} if task else {}
        method = "SendStreamingMessage" if stream else "SendMessage"
        params = {"message": message, "configuration": {"historyLength": 0}}
        (said,) = (await self.rpc(method, params, agent)).values()
        assert "parts" in said or said["status"]["state"] == f"TASK_STATE_{ends}", said["status"]
        return said.get("id")


def telling(order, **how):
    return lambda caller, size: caller.say(f"{order} {size}", **how)


async def table_in(caller, size):
    await caller.say("text 10", {"data": table(size)})


def ordering(order):
    """Of the contract agent. With `table-in`, its input holds a table."""

    def send(caller, size):
        given = {"schema_class": "Order", "order": f"{order} {size}"}
        given |= table(size) if order == "table-in" else {}
        return caller.say(None, {"data": given}, agent="contract")

    return send


async def table_in_at_mcp(caller, size):
    await caller.use("contract", {"order": f"table-in {size}", **table(size)})


async def large_runs(caller, size):
    """A table in, a table out, and a word for each 150 bytes of those as artifacts."""
    await table_in(caller, size)
    await caller.say(f"table {size * 2 // 3}")
    await caller.say(f"artifacts {size // 150}")


def reading(path):
    async def read(caller, _):
        for run in orjson.loads(await caller.fetch("/runs?limit=3"))["items"]:
            if path == "GetTask":
                await caller.rpc(path, {"id": run["task_id"]})
            else:
                await caller.fetch(path.format(run["invocation_id"]))

    return read


async def exporting(caller, _):
    for form in ("jsonl", "csv"):
        await caller.fetch("/exports", {"format": form, "content": True})


async def text_both_ways(caller, size):
    await caller.say(f"text {size} {prose(size)}")


async def turns(caller, count, size=20_000):
    task = None
    for turn in range(count):
        said = f"ask {size} {turn} {prose(size)}"
        task = await caller.say(said, task=task, ends="INPUT_REQUIRED")


async def file_then_turns(caller, size):
    task = await caller.say("ask 3", file(size), ends="INPUT_REQUIRED")
    for _ in range(19):
        await caller.say("ask 3", task=task, ends="INPUT_REQUIRED")


async def uploads(caller, count):
    part = file(3_000_000)
    await asyncio.gather(*(caller.say("wait 1", part) for _ in range(count)))


async def table_uploads(caller, count, size=3_000_000):
    part = {"data": table(size)}
    await asyncio.gather(*(caller.say("text 10", part) for _ in range(count)))


async def paused_tasks(caller, count, size=3_000_000):
    part = {"data": table(size)}
    asking = (caller.say("ask 3", part, ends="INPUT_REQUIRED") for _ in range(count))
    caller.tasks += await asyncio.gather(*asking)


async def next_turns(caller, _):
    await asyncio.gather(*(caller.say("text 10", task=task) for task in caller.tasks))


async def reads(caller, _):
    """Half over A2A, and half as runs."""
    over_a2a = (caller.rpc("GetTask", {"id": task}) for task in caller.tasks[::2])
    await asyncio.gather(*over_a2a, *(caller.fetch(f"/runs/{id}") for id in caller.tasks[1::2]))


async def cancels(caller, _):
    await asyncio.gather(*(caller.rpc("CancelTask", {"id": task}) for task in caller.tasks))


async def same_messages(caller, count):
    """Their ids are the same each time, so the second time all are repeats."""
    await asyncio.gather(*(caller.say("table 2000000", id=f"m{n}") for n in range(count)))


async def uploads_at_mcp(caller, count):
    given = {"message_text": f"wait 1 {prose(3_000_000)}"}
    await asyncio.gather(*(caller.use("plain", given) for _ in range(count)))


def at_once(order, agent="granted", **how):
    def send(caller, count):
        return asyncio.gather(*(caller.say(order, agent=agent, **how) for _ in range(count)))

    return send


async def streams(caller, count, late_s=0):
    caller.late_s = late_s
    await at_once("flood 10000000", "plain", stream=True)(caller, count)


async def stored_files(caller, count):
    for _ in range(count):
        await caller.say("text 10", file(3_000_000))


async def first_page(caller, _):
    assert (await caller.rpc("ListTasks", {"includeArtifacts": True}))["tasks"]


async def small_calls(caller, count):
    for _ in range(count):
        await caller.say("text 10")


# What the agent does


def artifact(name, *parts, append=False):
    update = {"taskId": "t", "artifact": {"artifactId": name, "parts": parts}, "append": append}
    return {"artifactUpdate": update}


def message_of(text):
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_AGENT", "parts": [{"text": text}]}


def status(state, text=None):
    now = {"state": f"TASK_STATE_{state}", **({"message": message_of(text)} if text else {})}
    return {"statusUpdate": {"taskId": "t", "contextId": "c", "status": now}}


def words(count):
    return [f"{word} " for word in prose(count * 8).split()[:count]]


async def granted(message, path, body, late_s=0):
    given = message["metadata"]
    headers = {"Authorization": f"Bearer {given['dd.grant_token']}", **HEADERS}
    async with aiohttp.ClientSession(headers=headers) as session:
        sent = aiohttp.BytesPayload(orjson.dumps(body))
        async with session.post(given["dd.grant_url"] + path, data=sent) as reply:
            await asyncio.sleep(late_s)
            said = await reply.read()
    assert reply.ok and b'"error"' not in said and b'"isError":true' not in said, said[:500]


async def use_tool(message, name, size, server="library", **more):
    params = {"name": name, "arguments": {"size": size, **more}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    await granted(message, f"/mcp/{server}", call)


def result(message):
    """A contract agent's. It cites its input, so that its sentences are checked against that."""
    given = message["parts"][0]["data"]
    order, size = given["input"]["order"].split()
    cited = {"source_id": f"input:{given['invocation_id']}"}
    cited["content_hash"] = content_hash(given["input"])
    payload = {"schema_class": "Report", "text": prose(2000), "grounded_on": [cited]}
    if order == "table-out":
        payload |= table(int(size))
    if order == "prose":
        payload["text"] = prose(int(size))
    said = {"outcome": {"status": "succeeded"}, "payload": payload, "evidence": [cited]}
    parts = [{"data": {"result": said, "spans": []}}]
    update = {"artifactId": "a", "name": "agent-result", "parts": parts}
    return [{"artifactUpdate": {"taskId": "t", "artifact": update}}, status("COMPLETED")]


async def events(message):
    if "data" in message["parts"][0]:
        return result(message)
    order, size, *_ = message["parts"][0]["text"].split(maxsplit=2)
    size, said = int(size), [artifact("a", {"text": SENTENCE.format(1)})]
    order, _, server = order.partition("@")
    server = server or "library"
    match order:
        case "text":
            said = [artifact("a", {"text": prose(size)})]
        case "table":
            said = [artifact("a", {"data": table(size)})]
        case "ask":
            return [status("INPUT_REQUIRED", f"{uuid.uuid4()} {prose(size)}")]
        case "wait":
            await asyncio.sleep(size)
        case "artifacts" | "grounded":
            said = [artifact(str(uuid.uuid4()), {"text": word}) for word in words(size)]
            if order == "grounded":
                await use_tool(message, "text", 2000)
        case "appends":
            said = [artifact("a", {"text": word}, append=True) for word in words(size)]
        case "statuses":
            said = [status("WORKING", word) for word in words(size)]
        case "messages":
            return [{"message": message_of(word)} for word in words(size)]
        case "flood":
            text = prose(size)
            pieces = (text[at : at + 10_000] for at in range(0, size, 10_000))
            said = [artifact("a", {"text": piece}, append=True) for piece in pieces]
        case "tool-text" | "tool-table":
            await use_tool(message, order.removeprefix("tool-"), size, server)
        case "tool-texts":
            for _ in range(size):
                await use_tool(message, "text", 3_000_000)
        case "table-to-tool":
            await use_tool(message, "text", 10, server, **table(size))
        case "embeddings":
            await granted(message, "/v1/embeddings", {"model": "m", "input": str(size)})
        case "tokens" | "late-tokens":
            asked = [{"role": "user", "content": str(size)}]
            body, late = {"model": "m", "messages": asked, "stream": True}, order != "tokens"
            await granted(message, "/v1/chat/completions", body | {"logprobs": late}, 5 * late)
        case "model":
            asked = [{"role": "user", "content": prose(2000)}] * (size // 2000)
            await granted(message, "/v1/chat/completions", {"model": "m", "messages": asked})
    return [status("WORKING"), *said, status("COMPLETED")]


def in_one_burst(frames):
    whole = b"".join(b"data: %b\n\n" % frame for frame in frames)
    return StreamingResponse(iter([whole]), media_type="text/event-stream")


async def agent(request):
    call = orjson.loads(await request.body())
    results = await events(call["params"]["message"])
    frames = (orjson.dumps({"jsonrpc": "2.0", "id": call["id"], "result": r}) for r in results)
    return in_one_burst(frames)


async def describe(request):
    described = card(request.path_params.get("name", "plain"), f"{request.base_url}a2a")
    for extension in described["capabilities"]["extensions"]:
        rows = {"type": "array", "items": {"type": "object", "required": ["id", "site"]}}
        schema = {"type": "object", "properties": {"rows": rows}}
        extension["params"] |= {"grounding_mode": "input_only"}
        extension["params"] |= {"accepts": {"Order": schema}, "emits": {"Report": schema}}
    described["capabilities"]["streaming"] = True
    return json(described)


async def tools(request):
    call = orjson.loads(await request.body())
    if "id" not in call:
        return Response(status_code=202)
    return json(reply_to(call))


def tools_over_stdio():
    for call in map(orjson.loads, sys.stdin.buffer):
        if "id" in call:
            sys.stdout.buffer.write(orjson.dumps(reply_to(call)) + b"\n")
            sys.stdout.buffer.flush()


def reply_to(call):
    match call["method"], call.get("params"):
        case "initialize", _:
            about = {"serverInfo": {"name": "library", "version": "1"}}
            said = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, **about}
        case "tools/list", _:
            names = "text", "table"
            said = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
        case "tools/call", {"name": "text", "arguments": {"size": size}}:
            said = {"content": [{"type": "text", "text": prose(size)}]}
        case "tools/call", {"arguments": {"size": size}}:
            said = {"content": [], "structuredContent": table(size)}
        case _:
            error = {"code": -32601, "message": "no such method"}
            return {"jsonrpc": "2.0", "id": call["id"], "error": error}
    return {"jsonrpc": "2.0", "id": call["id"], "result": said}


def token(word, logprobs):
    odds = {"token": word, "logprob": -0.25, "bytes": list(word.encode())}
    more = {"logprobs": {"content": [odds | {"top_logprobs": [odds] * 5}]}} if logprobs else {}
    return {"delta": {"content": word}, **more}


def tokens(count, logprobs):
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choices = [*(token(word, logprobs) for word in words(count)), {"finish_reason": "stop"}]
    frames = (orjson.dumps(head | {"choices": [{"index": 0, **one}]}) for one in choices)
    return in_one_burst([*frames, b"[DONE]"])


async def model(request):
    if (asked := orjson.loads(await request.body())).get("stream"):
        return tokens(int(asked["messages"][0]["content"]), asked["logprobs"])
    choice = {"index": 0, "message": {"role": "assistant", "content": prose(500_000)}}
    await asyncio.sleep(len(await request.body()) / 6e6)  # so that large calls overlap
    head = {"id": "1", "object": "chat.completion", "created": 1, "model": "m"}
    return json(head | {"choices": [choice | {"finish_reason": "stop"}]})


async def embeddings(request):
    (size,) = orjson.loads(await request.body())["input"]
    vector = [n / 7919 for n in range(int(size) // 19)]
    return json({"object": "list", "model": "m", "data": [{"index": 0, "embedding": vector}]})


if __name__ == "__main__" and not sys.argv[1:]:
    tools_over_stdio()
elif __name__ == "__main__":
    posts = {"/a2a": agent, "/mcp": tools, "/v1/chat/completions": model}
    posts["/v1/embeddings"] = embeddings
    routes = [Route(path, answer, methods=["POST"]) for path, answer in posts.items()]
    cards = (Route(f"{at}/.well-known/agent-card.json", describe) for at in ("", "/{name}"))
    app = Starlette(routes=[*routes, *cards])
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
