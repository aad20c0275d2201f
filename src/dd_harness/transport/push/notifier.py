"""The push-config operations, and the following of tasks for the webhooks that they name."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from dd_harness.background import Background
from dd_harness.conductor import Conductor
from dd_harness.errors import Refused, once_begun
from dd_harness.jobs import despite_outage
from dd_harness.protocol import shapes
from dd_harness.runs.placing import own_task
from dd_harness.runs.record import Record
from dd_harness.runs.run import Began, Update
from dd_harness.runs.view import owner_of
from dd_harness.transport.push.configs import Configs, Webhook, Webhooks, checked, is_listed
from dd_harness.transport.push.delivery import Delivery
from dd_harness.transport.tasks import Narrator
from dd_harness.transport.visit import Visit
from dd_sdk.documents import Json

_WHICH = {"taskId": str, "id": str}


@dataclass
class Inline:
    """A config that came with a task's first message, and so before the task had an id."""

    notifier: "Notifier"
    config: Json
    visit: Visit
    saving: asyncio.Task[Json] | None = None
    invocation_id: str = ""

    def watch(self, update: Update) -> None:
        if self.saving is None and isinstance(update, Began | Record):
            record = update.record if isinstance(update, Began) else update
            self.invocation_id = record.id
            self.saving = self.notifier.adopt(record.facts["task"], self.config, self.visit)

    async def saved(self) -> None:
        if self.saving:
            with once_begun(self.invocation_id):
                await asyncio.shield(self.saving)


class Notifier:
    """With no hosts it refuses every operation, and hears nothing of any run."""

    def __init__(self, conductor: Conductor, hosts: Sequence[str]) -> None:
        self._store = conductor.store
        self._hosts = hosts
        self._configs = Configs(conductor.store)
        self._followed: dict[str, asyncio.Queue[Update]] = {}
        self._saving: dict[str, asyncio.Task[Json]] = {}
        self._following = Background()
        if hosts:
            self._delivery = Delivery(self._configs, conductor.jobs, hosts)
            conductor.live.listeners.append(self._hear)
            conductor.closers.append(self._close)

    async def create(self, params: Json, visit: Visit) -> Json:
        task_id = (await self._which(params, visit))["taskId"]
        return await self._save(task_id, checked(params, "params", self._hosts), visit)

    async def get(self, params: Json, visit: Visit) -> Json:
        """Without an id, as 0.3 allows, it is the first."""
        given = await self._which(params, visit)
        for webhook in await self._webhooks(given["taskId"]):
            if given.get("id") in (None, "", webhook.config["id"]):
                return webhook.config
        raise Refused("task-not-found", "the task has no such push config")

    async def list_configs(self, params: Json, visit: Visit) -> Json:
        """A task has so few that they are one page."""
        webhooks = await self._webhooks((await self._which(params, visit))["taskId"])
        return {"configs": [webhook.config for webhook in webhooks], "nextPageToken": ""}

    async def delete(self, params: Json, visit: Visit) -> Json:
        given = await self._which(params, visit, "id")
        await self._configs.write(given["taskId"], given["id"], None)
        return {}

    async def inline(self, given: Json, task_id: str | None, visit: Visit) -> Inline | None:
        """Take the config in a message. One for a task that exists is stored at once."""
        self._check_on()
        config = checked(given, "configuration.taskPushNotificationConfig", self._hosts)
        if task_id is None:
            return Inline(self, config, visit)
        await self.create({**config, "taskId": task_id}, visit)
        return None

    def adopt(self, task_id: str, config: Json, visit: Visit) -> asyncio.Task[Json]:
        saving = self._saving[task_id] = self._following.spawn(self._save(task_id, config, visit))
        saving.add_done_callback(lambda _: self._saving.pop(task_id, None))
        return saving

    def _check_on(self) -> None:
        if not self._hosts:
            raise Refused("push-not-supported", "the deployment lists no push_hosts")

    async def _which(self, params: Json, visit: Visit, *required: str) -> Json:
        self._check_on()
        given = shapes.fields(params, "params", _WHICH, "taskId", *required)
        owner = owner_of(self._store.keys, visit.caller)
        await own_task(self._store, owner, given["taskId"], visit.agent)
        return given

    async def _save(self, task_id: str, config: Json, visit: Visit) -> Json:
        # Sending the same URL again, with no id, must not double the notifications.
        config_id = config.get("id") or self._store.keys.pseudonym("push", task_id, config["url"])
        config = {**config, "id": config_id, "taskId": task_id}
        await self._configs.write(task_id, config_id, Webhook(config, visit.dialect, visit.direct))
        return config

    async def _webhooks(self, task_id: str) -> list[Webhook]:
        return list((await self._configs.read(Webhooks(task_id))).by_id.values())

    def _hear(self, task_id: str, update: Update) -> None:
        if task_id not in self._followed:
            self._followed[task_id] = asyncio.Queue()
            self._following.spawn(self._follow(task_id))
        self._followed[task_id].put_nowait(update)

    async def _follow(self, task_id: str) -> None:
        """Tell each webhook what a subscriber would be told, until the task is at rest."""
        updates, known = self._followed[task_id], Webhooks(task_id)
        narrators: dict[tuple[str, tuple[str, str], bool], Narrator] = {}
        so_far: Began | None = None
        try:
            while True:
                update = await updates.get()
                at_rest = isinstance(update, Record)
                if saving := self._saving.get(task_id):
                    await asyncio.wait([saving])
                await despite_outage(lambda: self._configs.read(known))
                for config_id, webhook in known.by_id.items():
                    if not is_listed(webhook.config["url"], self._hosts):
                        continue  # its host was listed before a restart
                    events, which = [], (config_id, webhook.dialect, webhook.direct)
                    if which not in narrators:
                        narrators[which] = Narrator(self._store, webhook.direct, eager=True)
                        events = narrators[which].tell(so_far) if so_far else []
                    if events := events + narrators[which].tell(update):
                        self._delivery.post(webhook, events, narrators[which].task, at_rest)
                if isinstance(update, Record):
                    if updates.empty():
                        return
                    so_far, narrators = None, {}
                elif isinstance(update, Began):
                    so_far = Began(update.record, update.shown.copy())
                elif so_far:
                    so_far.shown.apply(update)
        finally:
            del self._followed[task_id]

    async def _close(self) -> None:
        await self._following.close(grace_s=1.0)
        await self._delivery.close()
