"""Opens the ledger for a command that has no server to act through."""

import asyncio
import getpass
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from dd_harness.base.errors import HarnessError
from dd_harness.domain.principal import Principal
from dd_harness.ledger.erasure import Lives
from dd_harness.ledger.store import Reader, Store
from dd_harness.settings import Settings, has_ledger, open_reader, open_store
from dd_harness.transport.identity import build_identity

T = TypeVar("T")
Opened = TypeVar("Opened", bound=Reader)


def is_at_hand(settings: Settings) -> bool:
    """For a command that can do without a ledger, and so without the settings that name one."""
    return bool(settings.runs or settings.database_url) and has_ledger(settings)


def require(settings: Settings) -> None:
    """A mistyped directory or database is an error, not a new ledger."""
    if not has_ledger(settings):
        variable = "DD_DATABASE_URL" if settings.database_url else "DD_RUNS_DIR"
        raise HarnessError(f"there is no ledger in {settings.ledger}", f"check {variable}")


def reading(settings: Settings, work: Callable[[Reader], Awaitable[T]]) -> T:
    return asyncio.run(_using(open_reader(settings), work))


def writing(settings: Settings, work: Callable[[Store], Awaitable[T]]) -> T:
    require(settings)
    return asyncio.run(_using(open_store(settings), work))


def operator(settings: Settings, tenant: str = "") -> Principal:
    """Who is recorded as having run the command: the configured principal, or the login."""
    try:
        login = getpass.getuser()
    except (KeyError, OSError):
        login = str(os.getuid())
    return replace(settings.principal or Principal(f"login:{login}", login), tenant=tenant)


def lives(settings: Settings) -> Lives:
    """Asks the database whether a replica is still there."""
    if (url := settings.database_url) is None:
        return None

    async def is_there(replica: str) -> bool:
        from dd_harness.conductor.replicas import living

        return replica in await asyncio.to_thread(living, url, settings.replica_timeout_s)

    return is_there


async def signed_in(settings: Settings) -> Principal:
    """Whom DD_TOKEN names or, where nobody signs in, the configured principal."""
    identity = build_identity(settings)
    try:
        return await identity.authenticate(os.environ.get("DD_TOKEN", "").strip())
    except HarnessError as error:
        raise HarnessError(f"DD_TOKEN is refused: {error}") from None
    finally:
        await identity.close()


async def _using(store: Opened, work: Callable[[Opened], Awaitable[T]]) -> T:
    try:
        return await work(store)
    finally:
        await store.close()
