"""A served harness as its operator sees it: replies' headers, the log and the metrics."""

import asyncio
import json
import os
import threading

import httpx
from prometheus_client.parser import text_string_to_metric_families

from support.wire_agent import task

SCRAPE_TOKEN = "the-scrape-token"
HTTP = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))


def call(agent, text="hi", method="SendMessage", **extra):
    """The body of a JSON-RPC call to a plain agent at /a2a."""
    document = {"schema_class": "Message", "message_text": text}
    data = {"agent_id": agent, "input": document, **extra}
    message = {"messageId": os.urandom(8).hex(), "role": "ROLE_USER", "parts": [{"data": data}]}
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}


def post(harness, body, headers=None):
    return HTTP.post(f"{harness.url}/a2a", json=body, headers=headers, timeout=60)


def envelope_in(reply):
    return reply.json()["result"]["task"]["artifacts"][0]["parts"][0]["data"]


def log_lines(harness):
    whole, _, _ = harness.log.rpartition("\n")
    return [json.loads(line) for line in whole.splitlines()]


def hold(wire):
    """Makes a `WireAgent` answer nothing until the event that this gives is set."""
    released = threading.Event()

    async def reply(seen):
        while not released.is_set():
            await asyncio.sleep(0.01)
        return task()

    wire.replies = [reply]
    return released


class Scrape:
    """`scrape("dd_runs_total", agent="a")` adds up the samples that have those labels."""

    def __init__(self, harness, headers=None):
        headers = headers or {"Authorization": f"Bearer {SCRAPE_TOKEN}"}
        reply = HTTP.get(f"{harness.url}/metrics", headers=headers, timeout=60)
        self.text = reply.raise_for_status().text
        self.samples = [s for f in text_string_to_metric_families(self.text) for s in f.samples]

    def __call__(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(sample.value for sample in found) if found else None
