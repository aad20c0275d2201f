"""Posts notifications: in order for each webhook, and never holding up a run or one another."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx
import orjson

from dd_harness import outbound
from dd_harness.background import Background
from dd_harness.protocol.dialects import DIALECTS
from dd_harness.transport.push.configs import Webhook
from dd_sdk.documents import Json

TIMEOUT_S = 10.0
PAUSES_S = (0.5, 2.0, 8.0)
"""Between the attempts at one notification."""
MAX_QUEUED = 64
"""For one webhook. A longer backlog is replaced by the task as it stands."""
MAX_WEBHOOKS = 1024
"""With notifications waiting, at one time."""

log = logging.getLogger(__name__)


@dataclass
class _Outbox:
    webhook: Webhook
    events: deque[Json] = field(default_factory=deque)
    sending: asyncio.Task[None] | None = None


class Delivery:
    def __init__(self) -> None:
        self._transport = outbound.pool()
        self._outboxes: dict[tuple[str, str], _Outbox] = {}
        self._sending = Background()

    def post(self, webhook: Webhook, events: list[Json], whole: Callable[[], Json]) -> None:
        """Queue events. `whole` gives the task as it stands after them."""
        key = webhook.config["taskId"], webhook.config["id"]
        if key not in self._outboxes:
            if len(self._outboxes) >= MAX_WEBHOOKS:
                log.warning("%d webhooks are behind; task %s is not pushed", MAX_WEBHOOKS, key[0])
                return
            self._outboxes[key] = _Outbox(webhook)
            self._outboxes[key].sending = self._sending.spawn(self._empty(key))
        outbox = self._outboxes[key]
        outbox.webhook = webhook
        if webhook.dialect[1] == "0":  # 0.3 pushes whole tasks
            events = [{"task": whole()}]
        outbox.events += events
        if len(outbox.events) > MAX_QUEUED:
            outbox.events = deque([{"task": whole()}])

    def withdraw(self, task_id: str, config_id: str) -> None:
        outbox = self._outboxes.pop((task_id, config_id), None)
        if outbox and outbox.sending:
            outbox.sending.cancel()

    async def close(self, grace_s: float) -> None:
        await self._sending.close(grace_s)
        await self._transport.aclose()

    async def _empty(self, key: tuple[str, str]) -> None:
        outbox = self._outboxes[key]
        try:
            while outbox.events:
                if cause := await self._deliver(outbox, outbox.events.popleft()):
                    host = httpx.URL(outbox.webhook.config["url"]).host  # the rest may be secret
                    log.warning("a push for task %s to %s is given up: %s", key[0], host, cause)
        finally:
            if self._outboxes.get(key) is outbox:
                del self._outboxes[key]

    async def _deliver(self, outbox: _Outbox, event: Json) -> str | None:
        """Why it could not be delivered."""
        for pause in (0, *PAUSES_S):
            await asyncio.sleep(pause)
            try:
                status = await self._attempt(outbox.webhook, event)
            except outbound.NETWORK_ERRORS as error:
                cause = type(error).__name__
                continue
            if 200 <= status < 300:
                return None
            cause = f"HTTP {status}"
            if status < 500 and status not in (408, 429):
                break
        return cause

    async def _attempt(self, webhook: Webhook, event: Json) -> int:
        config, dialect = webhook.config, DIALECTS[webhook.dialect]
        headers = {"A2A-Version": dialect.version, "Content-Type": "application/a2a+json"}
        if webhook.dialect[1] == "0" and "task" in event:
            headers["Content-Type"] = "application/json"
            event = dialect.translation.write("task", event["task"])
        if token := config.get("token"):
            headers["X-A2A-Notification-Token"] = token
        if credentials := config.get("authentication", {}).get("credentials"):
            headers["Authorization"] = f"{config['authentication']['scheme']} {credentials}"
        body = orjson.dumps(event)
        async with (
            asyncio.timeout(TIMEOUT_S),
            outbound.exchange(self._transport, "POST", config["url"], headers, body) as reply,
        ):
            return reply.status_code
