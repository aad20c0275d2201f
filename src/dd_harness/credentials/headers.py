"""The headers that carry the harness's credentials, and the secrets to keep out of replies."""

import logging
import time
from collections.abc import Mapping

from dd_harness import outbound
from dd_harness.config import Mistake
from dd_harness.credentials.options import Auth, Secret, Tls

REREAD_S = 10.0
"""How long a secret is used before its file is read again."""
RENEWAL_PAUSE_S = 5.0
"""A server that refuses every credential must not cause a new one to be fetched for each call."""
MAX_REMEMBERED = 16

log = logging.getLogger(__name__)


class Credentials:
    def __init__(self, auth: Auth, tls: Tls | None = None) -> None:
        self.secrets: tuple[str, ...] = ()
        """Those in use, and the latest before them, which a slow reply may still echo."""
        self._auth = auth
        self._values: dict[Secret, str] = {}
        self._reread_at = self._renewable_at = 0.0
        self._tokens = None
        if oauth := auth.oauth:
            from dd_harness.credentials.oauth import Tokens  # Authlib is slow to import

            # The issuer may be a public one, whatever authority the server itself has.
            transport = outbound.pool(tls.context(system_too=True) if tls else None)
            self._tokens = Tokens(oauth, lambda: self._values[oauth.client_secret], transport)
        for secret in (auth.bearer, auth.api_key, oauth.client_secret if oauth else None):
            if secret:
                self._values[secret] = secret.read()

    async def headers(self) -> dict[str, str]:
        """Raises `outbound.NoCredentials`."""
        if self._values and time.monotonic() >= self._reread_at:
            self._reread()
        auth, headers = self._auth, {}
        if auth.api_key:
            headers[auth.api_key.header] = self._values[auth.api_key]
        if auth.bearer:
            headers["Authorization"] = f"Bearer {_bare(self._values[auth.bearer])}"
        if self._tokens:
            token = await self._tokens.current()
            self._remember(token)
            headers["Authorization"] = f"Bearer {token}"
        return headers

    async def renewed(self, refused: Mapping[str, str]) -> bool:
        """After HTTP 401 to these headers: whether there are now others to try."""
        if await self.headers() == refused and time.monotonic() >= self._renewable_at:
            self._reread_at, self._renewable_at = 0.0, time.monotonic() + RENEWAL_PAUSE_S
            if self._tokens:
                self._tokens.forget()
        return await self.headers() != refused

    async def close(self) -> None:
        if self._tokens:
            await self._tokens.close()

    def _reread(self) -> None:
        self._reread_at = time.monotonic() + REREAD_S
        for secret in self._values:
            try:
                self._values[secret] = secret.read()
            except Mistake as mistake:  # such as a file that is just being rewritten
                log.warning("a secret keeps its last value: %s", mistake)
            self._remember(_bare(self._values[secret]))

    def _remember(self, secret: str) -> None:
        if secret not in self.secrets:
            kept = {_bare(value) for value in self._values.values()}
            older = [known for known in self.secrets if known not in kept][:MAX_REMEMBERED]
            self.secrets = tuple(dict.fromkeys((secret, *kept, *older)))


def _bare(secret: str) -> str:
    """A token is often saved with its scheme, and echoed without it."""
    scheme, _, rest = secret.partition(" ")
    return rest.strip() if rest and scheme.lower() in ("bearer", "basic", "token") else secret
