"""Posts notifications: in order for each webhook, and never holding up a run or one another."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import httpx
import orjson

from dd_harness import outbound
from dd_harness.background import Background
from dd_harness.errors import Refused
from dd_harness.jobs import Jobs, despite_outage
from dd_harness.protocol.dialects import DIALECTS
from dd_harness.transport.push.configs import Configs, Webhook, Webhooks, is_listed
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

TIMEOUT_S = 10.0
PAUSES_S = (0.5, 2.0, 8.0)
"""Between the attempts at one notification."""
MAX_QUEUED = 64
"""For one webhook. A longer backlog is replaced by the task as it stands."""
MAX_WEBHOOKS = 1024
"""With notifications waiting, at one time."""
BEHIND_S = 0.05
"""Between two looks at whether a webhook has taken its earlier events."""
CLOSING_GRACE_S = 5.0
JOB = "push"

log = logging.getLogger(__name__)


@dataclass
class _Outbox:
    """Events that no job has yet."""

    events: list[Json] = field(default_factory=list)
    at_rest: bool = False
    """They end a turn, so they do not wait in memory for the jobs before them."""


class Delivery:
    def __init__(self, configs: Configs, jobs: Jobs, hosts: Sequence[str]) -> None:
        jobs.define(JOB, self._send, grace_s=CLOSING_GRACE_S)
        self._configs = configs
        self._jobs = jobs
        self._hosts = hosts
        self._transport = outbound.pool()
        self._outboxes: dict[tuple[str, str], _Outbox] = {}
        self._handing = Background()
        self._sending = 0

    def post(
        self, webhook: Webhook, events: list[Json], whole: Callable[[], Json], at_rest: bool
    ) -> None:
        """Queue events. `whole` gives the task as it stands after them."""
        key = webhook.config["taskId"], webhook.config["id"]
        if key not in self._outboxes:
            self._outboxes[key] = _Outbox()
            self._handing.spawn(self._hand_over(*key))
        outbox = self._outboxes[key]
        if webhook.dialect[1] == "0":  # 0.3 pushes whole tasks
            events = [{"task": whole()}]
        outbox.events += events
        outbox.at_rest = at_rest
        if len(outbox.events) > MAX_QUEUED:
            outbox.events = [{"task": whole()}]

    async def close(self) -> None:
        await self._handing.close(grace_s=1.0)
        await self._jobs.close()  # they use the transport
        await self._transport.aclose()

    async def _hand_over(self, task_id: str, config_id: str) -> None:
        outbox, key = self._outboxes[task_id, config_id], content_hash([task_id, config_id])
        behind, defer = partial(self._jobs.pending, JOB, key), partial(self._jobs.defer, JOB, key)
        try:
            while outbox.events:
                while not outbox.at_rest and await despite_outage(behind):
                    await asyncio.sleep(BEHIND_S)
                events, outbox.events = outbox.events, []
                sealed = self._configs.sealed({"id": config_id, "events": events}, task_id)
                await despite_outage(partial(defer, task_id=task_id, sealed=sealed))
        except Refused as refused:
            log.warning("a push for task %s is given up: %s", task_id, refused.detail)
        finally:
            del self._outboxes[task_id, config_id]

    async def _send(self, task_id: str, sealed: str) -> None:
        if self._sending >= MAX_WEBHOOKS:
            log.warning("%d webhooks are behind; task %s is not pushed", MAX_WEBHOOKS, task_id)
            return
        job = self._configs.opened(sealed, task_id)
        self._sending += 1
        try:
            for event in job["events"]:
                await self._deliver(task_id, job["id"], event)
        finally:
            self._sending -= 1

    async def _deliver(self, task_id: str, config_id: str, event: Json) -> None:
        for pause in (0, *PAUSES_S):
            await asyncio.sleep(pause)
            # It may have been deleted or erased meanwhile, on any replica.
            known = await despite_outage(partial(self._configs.read, Webhooks(task_id)))
            webhook = known.by_id.get(config_id)
            if webhook is None or not is_listed(webhook.config["url"], self._hosts):
                return
            try:
                status = await self._attempt(webhook, event)
            except outbound.NETWORK_ERRORS as error:
                cause = type(error).__name__
                continue
            if 200 <= status < 300:
                return
            cause = f"HTTP {status}"
            if status < 500 and status not in (408, 429):
                break
        assert webhook
        host = httpx.URL(webhook.config["url"]).host  # the rest may be secret
        log.warning("a push for task %s to %s is given up: %s", task_id, host, cause)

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
