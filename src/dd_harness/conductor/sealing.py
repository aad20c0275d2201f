"""Keeps, encrypted, what a run needs in order to go on later and the ledger may not show.

That is the request before redaction, with the headers that its agent is sent. The sealed copy is an
entry of its own, which is erased as the run ends.
"""

import base64
import os
from contextlib import suppress

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from dd_harness.conductor.idempotency import forwarded
from dd_harness.domain.events import Agent
from dd_harness.domain.failure import Failure
from dd_harness.domain.request import Request
from dd_harness.ledger.kinds import SEALED, SealedBody
from dd_harness.ledger.record import Record
from dd_harness.ledger.store import Conflict, Reader, Store

_NONCE_BYTES = 12


async def seal(store: Store, invocation_id: str, request: Request) -> None:
    nonce = os.urandom(_NONCE_BYTES)
    whole = orjson.dumps(request.stored() | {"headers": request.headers})
    sealed = nonce + _cipher(store, invocation_id).encrypt(nonce, whole, None)
    body: SealedBody = {"request": base64.b64encode(sealed).decode()}
    with suppress(Conflict):  # an earlier attempt has sealed it
        await store.append(SEALED.draft({"keys": [_key(invocation_id)]}, body))


async def request_of(store: Reader, record: Record, agent: Agent | None) -> Request | None:
    """The request as it was asked, or `None` where that was not kept."""
    stored = record.request
    headers_known = record.forwarded is not None or forwarded(stored, agent) is None
    if not record.request_is_partial:
        return stored if headers_known else None
    entry = await SEALED.holder(store, _key(record.id))
    if entry is None or entry.body is None:
        return None
    sealed = base64.b64decode(entry.body["request"])
    try:
        whole = _cipher(store, record.id).decrypt(
            sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None
        )
    except InvalidTag:
        return None
    return Request(**orjson.loads(whole))


def not_kept(record: Record) -> Failure:
    detail = "the request was not kept as it was asked, so it was not sent; ask again"
    if acted := record.called:
        detail = "the harness stopped during the call, and does not have the request to send again"
    return Failure("run-interrupted", detail, acted)


async def discard(store: Store, invocation_id: str) -> None:
    entry = await store.holder(_key(invocation_id))
    if entry and entry.body is not None:
        await store.erase([], [_key(invocation_id)], {}, {"reason": "a sealed request has served"})


def _key(invocation_id: str) -> str:
    return f"sealed:{invocation_id}"


def _cipher(store: Reader, invocation_id: str) -> AESGCM:
    halves = (store.keys.pseudonym("sealing key", invocation_id, half) for half in "12")
    return AESGCM(bytes.fromhex("".join(halves)))
