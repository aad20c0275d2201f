"""Opens the ledger for a command that has no server to act through."""

import asyncio
import getpass
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from dd_harness.errors import HarnessError
from dd_harness.identity.principal import Principal
from dd_harness.settings import Settings, open_reader
from dd_harness.store.jsonl import JsonlStore
from dd_harness.store.protocol import Reader, Store
from dd_harness.store.reading import LEDGER_DIR

T = TypeVar("T")
Opened = TypeVar("Opened", bound=Reader)


def reading(settings: Settings, work: Callable[[Reader], Awaitable[T]]) -> T:
    return asyncio.run(_using(open_reader(settings), work))


def writing(settings: Settings, work: Callable[[Store], Awaitable[T]]) -> T:
    """Takes the lock. A mistyped directory is an error, not a new ledger."""
    runs = settings.path("runs")
    if not (runs / LEDGER_DIR).is_dir():
        raise HarnessError(f"there is no ledger in {runs}", "check DD_RUNS_DIR")
    return asyncio.run(_using(JsonlStore(runs, settings.keys), work))


def operator(settings: Settings, tenant: str = "") -> Principal:
    """Who is recorded as having run the command: the configured principal, or the login."""
    try:
        login = getpass.getuser()
    except (KeyError, OSError):
        login = str(os.getuid())
    return replace(settings.principal or Principal(f"login:{login}", login), tenant=tenant)


async def _using(store: Opened, work: Callable[[Opened], Awaitable[T]]) -> T:
    try:
        return await work(store)
    finally:
        await store.close()
