"""A Pydantic AI agent served by FastA2A, whose model is a function. It prints its URL."""

import socket

import uvicorn
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel


async def model(messages, _info):
    prompts = [p.content for m in messages for p in m.parts if p.part_kind == "user-prompt"]
    if prompts[-1] == "fail":
        raise RuntimeError("the model is down")
    if prompts[-1] == "invent":
        yield "Deposit it in r3d1"
        yield "99999999."
        return
    yield "You said: "
    yield ", ".join(prompts)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    agent = Agent(FunctionModel(stream_function=model), name="Pydantic agent")
    app = agent_to_a2a(agent, url=f"http://localhost:{port}")
    print(f"http://127.0.0.1:{port}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
