"""Asks another replica for what only it has: the runs that are under way there."""

import hmac
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from dd_harness import outbound
from dd_harness.store.keys import Keys

if TYPE_CHECKING:
    from dd_harness.replicas.roster import Roster

RUNS_PATH = "/replica/runs"
RELAYED = "dd-relayed"
"""The header of a request that one replica has passed to another, which passes it no further."""


log = logging.getLogger(__name__)


class Unreachable(Exception):
    """The replica is dead, has no address or gave no whole answer."""


class Peers:
    def __init__(self, roster: "Roster", keys: Keys) -> None:
        self._roster = roster
        self._keys = keys
        self._pool = outbound.pool()

    def pass_for(self, *what: str) -> str:
        """Only the holders of the ledger's keys can make it, and it is good for one thing."""
        return self._keys.pseudonym("replica", *what)

    def is_pass(self, given: str | None, *what: str) -> bool:
        return hmac.compare_digest((given or "").encode(), self.pass_for(*what).encode())

    def marked(self, token: str, issuer: str) -> str:
        """A grant's token with its replica's name, so that no stranger's request is passed on."""
        return f"{token}.{issuer}.{self.pass_for('grant', token, issuer)}"

    def issuer_of(self, marked: str) -> str | None:
        *named, mark = marked.split(".")
        return named[1] if len(named) == 2 and self.is_pass(mark, "grant", *named) else None

    @asynccontextmanager
    async def ask(
        self, name: str, method: str, target: str, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncIterator[outbound.Response]:
        """Waits for as long as the replica lives."""
        if not await self._roster.lives(name) or not (url := self._roster.others[name]):
            raise Unreachable
        sent = {**headers, RELAYED: "1"}
        try:
            async with (
                self._roster.while_alive(name),
                outbound.exchange(self._pool, method, url + target, sent, body) as reply,
            ):
                yield reply
        except outbound.NETWORK_ERRORS as error:
            log.warning("replica %s at %s: %s", name, url, outbound.describe(error))
            raise Unreachable from None

    async def close(self) -> None:
        await self._pool.aclose()
