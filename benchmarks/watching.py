"""The CPU that metrics, logs, trace ids and the limits on connections add to one call.

Each part runs alone, with no network: the listeners hear a real recorded run, and requests are fed
to the HTTP protocol through a transport that discards what is written.
"""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
import uvloop
from pydantic import BaseModel
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

import dd_sdk
from dd_harness import Request, Settings
from dd_harness.ledger.record import Record
from dd_harness.testing.kit import make_harness
from dd_harness.transport.listener import Connection, Connections, Edge
from dd_harness.transport.logs import Log
from dd_harness.transport.metrics import Metrics, Traffic

CALLS, ROUNDS = 2000, 7
REQUEST = (
    b"POST /a2a HTTP/1.1\r\nHost: h\r\nAccept: */*\r\nUser-Agent: u\r\nA2A-Version: 1.0\r\n"
    b"Content-Type: application/json\r\nContent-Length: 300\r\n\r\n" + bytes(300)
)


class Question(BaseModel):
    text: str


@dd_sdk.agent("agent", grounding_mode="none")
async def agent(question: Question, run: dd_sdk.Run) -> dd_sdk.Grounded:
    return dd_sdk.Grounded(grounded_on=[run.cite_input()])


class Discarding(asyncio.Transport):
    def write(self, data: Any) -> None:
        """Nobody reads it."""

    def is_closing(self) -> bool:
        return False


async def app(scope: Any, receive: Any, send: Any) -> None:
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"{}"})


async def microseconds(call: Callable[[], Awaitable[None]]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        for _ in range(CALLS):
            await call()
        rounds.append((time.process_time() - start) / CALLS * 1e6)
    return sorted(rounds)[ROUNDS // 2]


async def serving(protocol: Any, served: Any) -> float:
    config = uvicorn.Config(served, interface="asgi3", access_log=False, proxy_headers=False)
    connection = protocol(config=config, server_state=ServerState(), app_state={})
    connection.connection_made(Discarding())

    async def call() -> None:
        connection.data_received(REQUEST)
        await asyncio.sleep(0)

    return await microseconds(call)


async def main(folder: Path) -> None:
    harness = make_harness(folder, agent)
    async with harness.conductor as conductor:
        run = await conductor.invoke(Request("agent", {"schema_class": "Question", "text": "hi"}))
        record, traffic = await Record.load(harness.store, run.id), Traffic()
    assert record and record.facts["status"] == "succeeded"
    with (folder / "log").open("wb") as file:
        log, metrics = Log(file.fileno(), as_json=True), Metrics(harness, traffic)

        async def count() -> None:
            metrics.hear(record)

        async def write() -> None:
            log.hear(record)
            log.flush()  # the worst case: no other run shares the write

        parts = {"metrics": await microseconds(count), "log line": await microseconds(write)}
    ours = await serving(partial(Connection, Connections(Settings(), traffic)), Edge(app, traffic))
    parts["limits and trace id"] = ours - await serving(HttpToolsProtocol, app)
    for name, cost in {**parts, "together": sum(parts.values())}.items():
        print(f"{name:20} {cost:5.1f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(scratch)))
