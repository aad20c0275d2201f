"""Push notifications: keeps a task's webhooks in the ledger, and posts its updates in order."""

import asyncio
import base64
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import orjson
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dd_harness.base.errors import Refused, once_begun
from dd_harness.base.jobs import Background, Jobs, despite_outage
from dd_harness.base.urls import as_sent, http_url
from dd_harness.base.webhooks import Post, Sender
from dd_harness.conductor.harness import Harness
from dd_harness.conductor.run import Began, Update
from dd_harness.conductor.tasks import own_task
from dd_harness.domain import a2a
from dd_harness.domain.a2a import DIALECTS
from dd_harness.ledger.feature_kinds import PUSH
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Store
from dd_harness.ledger.view import owner_of
from dd_harness.transport.a2a.context import Visit
from dd_harness.transport.a2a.tasks import Narrator
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_CONFIGS = 8
MAX_CHANGES = 128
"""To one task's configs. Deleting is always possible."""
MAX_FIELD_LENGTH = 4096
MAX_QUEUED = 64
"""For one webhook. A longer backlog is replaced by the task as it stands."""
MAX_WEBHOOKS = 1024
"""With notifications waiting, at one time."""
BEHIND_S = 0.05
"""Between two looks at whether a webhook has taken its earlier events."""
CLOSING_GRACE_S = 5.0
JOB = "push"

_FIELDS = {"id": str, "url": str, "token": str, "authentication": dict}
_WHICH = {"taskId": str, "id": str}
_NONCE_BYTES = 12

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Webhook:
    config: Json
    """A `TaskPushNotificationConfig`."""
    dialect: tuple[str, str]
    direct: bool
    """The dialect and the endpoint at which it was made, and in which its notifications speak."""


@dataclass
class Webhooks:
    """One task's, as far as the ledger has been read."""

    task_id: str
    changes: int = 0
    by_id: dict[str, Webhook] = field(default_factory=dict)

    @property
    def next_key(self) -> str:
        return f"push:{self.task_id}:{self.changes + 1}"


def checked(given: Json, place: str, hosts: Sequence[str]) -> Json:
    """.NET's SDK, and Go's before 2.2, nest it as 0.3 did. .NET's reads it back only so."""
    outer = a2a.fields(given, place, {"config": dict, "configId": str})
    if "config" in outer:
        config = _checked(outer["config"], f"{place}.config", hosts)
        return {"id": outer.get("configId"), **config, "pushNotificationConfig": config}
    return _checked(given, place, hosts)


def _checked(given: Json, place: str, hosts: Sequence[str]) -> Json:
    config = {k: v for k, v in a2a.fields(given, place, _FIELDS, "url").items() if v}
    if "authentication" in config:
        types = {"scheme": str, "credentials": str}
        config["authentication"] = a2a.fields(
            config["authentication"], f"{place}.authentication", types, "scheme"
        )
    texts = {"url": config["url"], "token": config.get("token", "")}
    for name, text in (texts | config.get("authentication", {})).items():
        if len(text) > MAX_FIELD_LENGTH or not (text.isascii() and text.isprintable()):
            wanted = f"at most {MAX_FIELD_LENGTH} printable ASCII characters"
            raise a2a.Malformed(f"the {name} of {place} must be {wanted}")
    if not is_listed(config["url"], hosts):
        wanted = "an HTTP(S) URL, without credentials, on a host in the deployment's push_hosts"
        raise a2a.Malformed(f"{place}.url must be {wanted}")
    return config


def is_listed(url: str, hosts: Sequence[str]) -> bool:
    try:
        parsed = as_sent(http_url(url))
    except ValueError:
        return False
    host, port = (parsed.host_subcomponent or "").lower(), parsed.port
    return any(listed.lower() in (host, f"{host}:{port}") for listed in hosts)


class Configs:
    """Change n of a task holds the key `push:<task id>:<n>`, so no two writers can share it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def read(self, known: Webhooks) -> Webhooks:
        """Bring what is known up to date."""
        while entry := await PUSH.holder(self._store, key := known.next_key):
            known.changes += 1
            if entry.body is None:  # erased, and it may have been a deletion
                known.by_id.clear()
                continue
            change = self.opened(entry.body["sealed"], key)
            if made := change["webhook"]:
                made["dialect"] = tuple(made["dialect"])
                known.by_id[change["id"]] = Webhook(**made)
            else:
                del known.by_id[change["id"]]
        return known

    async def write(self, task_id: str, config_id: str, webhook: Webhook | None) -> None:
        """Set a config or, with `None`, delete it."""
        known = Webhooks(task_id)
        while (await self.read(known)).by_id.get(config_id) != webhook:
            if webhook and len(known.by_id.keys() | {config_id}) > MAX_CONFIGS:
                raise Refused("invalid-params", f"a task has {MAX_CONFIGS} push configs at most")
            if webhook and known.changes >= MAX_CHANGES:
                detail = f"a task's push configs can be changed {MAX_CHANGES} times at most"
                raise Refused("invalid-params", detail)
            key = known.next_key
            sealed = self.sealed({"id": config_id, "webhook": webhook}, key)
            try:
                await self._store.append(PUSH.draft({"keys": [key]}, {"sealed": sealed}))
            except Conflict:
                continue
            return

    def sealed(self, document: Json, label: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        secret = self._cipher.encrypt(nonce, orjson.dumps(document), label.encode())
        return base64.b64encode(nonce + secret).decode()

    def opened(self, sealed: str, label: str) -> Json:
        raw = base64.b64decode(sealed)
        plain = self._cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], label.encode())
        document: Json = orjson.loads(plain)
        return document

    @cached_property
    def _cipher(self) -> AESGCM:
        halves = (self._store.keys.pseudonym("push encryption", half) for half in "12")
        return AESGCM(bytes.fromhex("".join(halves)))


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
        self._sender = Sender()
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
        await self._jobs.close()  # they use the sender
        await self._sender.close()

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
        host = None

        async def wanted() -> Post | None:
            nonlocal host
            # The config may have been deleted or erased meanwhile, on any replica.
            known = await despite_outage(partial(self._configs.read, Webhooks(task_id)))
            webhook = known.by_id.get(config_id)
            if webhook is None or not is_listed(webhook.config["url"], self._hosts):
                return None
            host = as_sent(webhook.config["url"]).host  # the rest may be secret
            return _notification(webhook, event)

        if cause := await self._sender.deliver(wanted):
            log.warning("a push for task %s to %s is given up: %s", task_id, host, cause)


def _notification(webhook: Webhook, event: Json) -> Post:
    config, dialect = webhook.config, DIALECTS[webhook.dialect]
    headers = {"A2A-Version": dialect.version, "Content-Type": "application/a2a+json"}
    if webhook.dialect[1] == "0" and "task" in event:
        headers["Content-Type"] = "application/json"
        event = dialect.translation.write("task", event["task"])
    if token := config.get("token"):
        headers["X-A2A-Notification-Token"] = token
    if credentials := config.get("authentication", {}).get("credentials"):
        headers["Authorization"] = f"{config['authentication']['scheme']} {credentials}"
    return Post(config["url"], headers, orjson.dumps(event))


@dataclass
class Inline:
    """A config that came with a task's first message, and so before the task had an id."""

    notifier: "Notifier"
    config: Json
    visit: Visit
    saving: asyncio.Task[Json] | None = None
    invocation_id: str = ""

    def watch(self, update: Update) -> None:
        if isinstance(update, Began | Record):
            record = update.record if isinstance(update, Began) else update
            self.belongs_to(record.id, record.task_id)

    def belongs_to(self, invocation_id: str, task_id: str) -> None:
        if self.saving is None:
            self.invocation_id = invocation_id
            self.saving = self.notifier.adopt(task_id, self.config, self.visit)

    async def saved(self) -> None:
        if self.saving:
            with once_begun(self.invocation_id):
                await asyncio.shield(self.saving)


class Notifier:
    """With no hosts it refuses every operation, and hears nothing of any run."""

    def __init__(self, harness: Harness, hosts: Sequence[str]) -> None:
        self._store = harness.store
        self._hosts = hosts
        self._configs = Configs(harness.store)
        self._followed: dict[str, asyncio.Queue[Update]] = {}
        self._saving: dict[str, asyncio.Task[Json]] = {}
        self._following = Background()
        if hosts:
            self._delivery = Delivery(self._configs, harness.jobs, hosts)
            harness.lifetime.attach(follow=self._hear, close=self._close)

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
        await self._which({"taskId": task_id}, visit)
        await self._save(task_id, config, visit)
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
        given = a2a.fields(params, "params", _WHICH, "taskId", *required)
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
                    if events := events + await narrators[which].tell_aside(update):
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
        await self._following.wind_down(patience_s=3.0)  # a large run's receipt takes its time
        await self._delivery.close()
