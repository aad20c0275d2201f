"""A double of both model providers, and a served harness whose grants a test can hold."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import httpx
import openai
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from support.doubles import serving
from support.processes import Deployment, eventually
from support.sdk_agent import SdkAgent

USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
HANG, BREAK = object(), object()
"""As a reply or an event: say no more until the harness hangs up; drop the connection."""


def completion(text="hello", usage=USAGE, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}}
    about = {"id": "c-1", "object": "chat.completion", "created": 1, "model": "served-1"}
    return about | {"choices": [choice | {"finish_reason": "stop"}], "usage": usage}


def chunk(content=None, finish=None, **delta):
    delta |= {} if content is None else {"content": content}
    return {"id": "c-1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chunks(*texts):
    return [*map(chunk, texts), chunk(finish="stop"), {"choices": [], "usage": USAGE}, "[DONE]"]


def status(code, message="no", **headers):
    return JSONResponse({"error": {"message": message}}, code, headers)


class Provider:
    """Gives the replies of its script in turn, and the last from then on.

    A reply is a response, a dict (JSON), a list (a stream's events), or a function of the body.
    """

    def __init__(self):
        self.script(completion())

    def script(self, *replies):
        self.replies, self.bodies, self.headers, self.hung_up = replies, [], [], []

    def app(self, url):
        self.url = url
        paths = ("/v1/chat/completions", "/v1/messages", "/v1/embeddings")
        paths += ("/native/chat/completions", "/native/responses")  # /v1 has no Responses route
        return Starlette(routes=[Route(path, self._answer, methods=["POST"]) for path in paths])

    async def _answer(self, request):
        body, hung_up = await request.json(), self.hung_up
        reply = self.replies[min(len(self.bodies), len(self.replies) - 1)]
        self.headers.append(request.headers)
        self.bodies.append(body)
        if reply is HANG:
            hung_up.append(await request.receive())
            return Response()
        if callable(reply) and not isinstance(reply, Response):
            reply = reply(body)
        if isinstance(reply, list):
            return StreamingResponse(_frames(reply, hung_up), media_type="text/event-stream")
        return JSONResponse(reply) if isinstance(reply, dict) else reply


async def _frames(events, hung_up):
    for event in events:
        if event is BREAK:
            raise ConnectionError
        if event is HANG:
            try:
                await asyncio.Event().wait()
            finally:
                hung_up.append(True)
        if isinstance(event, float):
            await asyncio.sleep(event)
        else:
            if isinstance(event, dict) and "type" in event:
                yield f"event: {event['type']}\n"
            yield f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"


@dataclass
class Held:
    """A run that stays open while a test uses its grant. Afterwards it has the run's record."""

    client: openai.OpenAI
    envelope: dict = field(default_factory=dict)
    spans: list = field(default_factory=list)

    def ask(self, model, text="hi", **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def named(self, name):
        return [span["attributes"] for span in self.spans if span["name"] == name]

    @property
    def chat(self):
        (attributes,) = self.named("chat")
        return attributes


class Holding(Deployment):
    """Each agent of `terms` is a plain one that only waits, so that a test can act for it."""

    @classmethod
    @contextmanager
    def serving(cls, folder, models, terms, agents=None, *, sources=None, policy=None, **variables):
        with ExitStack() as stack:
            waiter = stack.enter_context(SdkAgent().serving())
            entries = {name: {"url": waiter.url, "grant": True} for name in terms} | (agents or {})
            profile = {"agents": {n: {"action_class": "advise", **t} for n, t in terms.items()}}
            profile |= policy or {}
            self = cls(folder, entries, profile=profile, sources=sources, models="models.yaml")
            self.waiter, self.http = waiter, stack.enter_context(httpx.Client(timeout=60))
            self.openai = stack.enter_context(openai.OpenAI(api_key="none", base_url=waiter.url))
            self.write("models.yaml", models)
            self.start(**variables)
            stack.callback(self.stop)
            yield self

    @contextmanager
    def grant(self, agent="agent", context=None):
        name, before = uuid.uuid4().hex, len(self.waiter.received)
        document = {"schema_class": "Message", "message_text": f"wait {name}"}
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(self.envelope, agent, document, context=context)
            try:
                metadata = eventually(lambda: self.waiter.received[before:])[0][0]["metadata"]
                url, token = metadata["dd.grant_url"], metadata["dd.grant_token"]
                held = Held(self.openai.with_options(base_url=f"{url}/v1", api_key=token))
                yield held
            finally:
                self.waiter.released.add(name)
            held.envelope = call.result()
        held.spans = self.spans(held.envelope)

    def spans(self, envelope):
        return self.http.get(f"{self.url}/runs/{envelope['invocation_id']}").json()["spans"]


@contextmanager
def provider_double():
    provider = Provider()
    with serving(provider.app):
        yield provider
