"""A task's push configs, kept in the ledger as a series of encrypted changes."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import httpx
import orjson
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dd_harness.errors import Refused
from dd_harness.protocol import shapes
from dd_harness.store.entries import Draft
from dd_harness.store.protocol import Conflict, Store
from dd_harness.urls import http_url
from dd_sdk.documents import Json

MAX_CONFIGS = 8
MAX_CHANGES = 128
"""To one task's configs. Deleting is always possible."""
MAX_FIELD_LENGTH = 4096

_FIELDS = {"id": str, "url": str, "token": str, "authentication": dict}
_NONCE_BYTES = 12


@dataclass(frozen=True)
class Webhook:
    config: Json
    """A `TaskPushNotificationConfig`."""
    dialect: tuple[str, str]
    direct: bool
    """The dialect and the door in which it was made, and in which its notifications speak."""


@dataclass
class Webhooks:
    """One task's, as far as the ledger has been read."""

    task_id: str
    changes: int = 0
    by_id: dict[str, Webhook] = field(default_factory=dict)

    @property
    def next_key(self) -> str:
        return f"push:{self.task_id}:{self.changes + 1}"


def checked(given: object, place: str, hosts: Sequence[str]) -> Json:
    config = {k: v for k, v in shapes.fields(given, place, _FIELDS, "url").items() if v}
    if "authentication" in config:
        types = {"scheme": str, "credentials": str}
        config["authentication"] = shapes.fields(
            config["authentication"], f"{place}.authentication", types, "scheme"
        )
    texts = {"url": config["url"], "token": config.get("token", "")}
    for name, text in (texts | config.get("authentication", {})).items():
        if len(text) > MAX_FIELD_LENGTH or not (text.isascii() and text.isprintable()):
            wanted = f"at most {MAX_FIELD_LENGTH} printable ASCII characters"
            raise shapes.Malformed(f"the {name} of {place} must be {wanted}")
    if not is_listed(config["url"], hosts):
        wanted = "an HTTP(S) URL, without credentials, on a host in the deployment's push_hosts"
        raise shapes.Malformed(f"{place}.url must be {wanted}")
    return config


def is_listed(url: str, hosts: Sequence[str]) -> bool:
    try:
        parsed = httpx.URL(http_url(url))  # the parser that will send to it
    except (ValueError, httpx.InvalidURL):
        return False
    host = parsed.raw_host.decode().lower()
    host = f"[{host}]" if ":" in host else host
    port = parsed.port or {"http": 80, "https": 443}[parsed.scheme]
    return any(listed.lower() in (host, f"{host}:{port}") for listed in hosts)


class Configs:
    """Change n of a task holds the key `push:<task id>:<n>`, so no two writers can share it."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def read(self, known: Webhooks) -> Webhooks:
        """Bring what is known up to date."""
        while entry := await self._store.holder(key := known.next_key):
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
            body = {"sealed": self.sealed({"id": config_id, "webhook": webhook}, key)}
            try:
                await self._store.append(Draft("push", None, {"keys": [key]}, body))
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
