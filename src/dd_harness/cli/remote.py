"""Lets a command act through a running server."""

import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import orjson

from dd_harness.cli.shared import plain
from dd_harness.errors import ConfigError, HarnessError
from dd_harness.identity.sessions import kept_token
from dd_harness.settings import Settings
from dd_harness.store.lock import server_address
from dd_harness.urls import http_url, is_loopback

if TYPE_CHECKING:
    import httpx  # slow to import, and many commands reach no server

SILENCE_S = 3660
"""By default a run may take an hour."""
CONNECT_S = 10

SIGN_IN = "run `dd-harness login`, or set DD_TOKEN to a valid token"


def token_for(url: str) -> str | None:
    """`DD_TOKEN`, or else the token that `dd-harness login` keeps for this server."""
    token = os.environ.get("DD_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("DD_TOKEN", None, "is not a token", "give the token alone")
    return token or kept_token(url)


def running_server(settings: Settings) -> str | None:
    """Where a server of this deployment listens, if one does."""
    if settings.database_url is None:
        return server_address(settings.path("runs"))
    from dd_harness.replicas.roster import living, server_among

    where = settings.database_url, settings.replica_timeout_s
    if not any(living(*where).values()):
        return None
    # Replicas may be out of a command's reach.
    return settings.harness_url or server_among(*where, settings.keys)


def sendable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are given. One that a terminal has garbled is an error."""
    if any(str(one).encode(errors="replace").decode() != str(one) for one in options.values()):
        raise HarnessError("an option is not valid UTF-8", "check the terminal's encoding")
    return {name: value for name, value in options.items() if value is not None}


class Remote:
    """A harness at a URL, called with the user's token. A refusal is a `HarnessError`."""

    def __init__(self, url: str, *, token: str | None = None) -> None:
        import httpx

        try:
            self.url = http_url(url).rstrip("/")
            self._local = is_loopback(httpx.URL(url).host) or httpx.URL(url).host == "0.0.0.0"
        except (ValueError, httpx.InvalidURL) as error:
            raise ConfigError("--url", None, str(error)) from None
        self.token = token_for(self.url) if token is None else token
        self._headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @classmethod
    def writing(cls, url: str | None, settings: Settings) -> "Remote | None":
        """The server at `--url`, else the deployment's running one, else `None`."""
        if url:
            return cls(url)
        if running := running_server(settings):
            return cls(running, token=settings.operator_token() if settings.principal else None)
        return None

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> Any:
        """The JSON at a path. Parameters that are `None` are left out."""
        return self._json("GET", path, params=sendable(params or {}))

    def post(self, path: str, body: Any) -> Any:
        return self._json("POST", path, json=body)

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator["httpx.Response"]:
        """A successful response, with its body still unread."""
        import httpx

        timeout = httpx.Timeout(SILENCE_S, connect=CONNECT_S)
        # Plain HTTP is spared reading the authorities' certificates, by a context that trusts none.
        verify = httpx.URL(self.url).scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            with (
                httpx.Client(timeout=timeout, verify=verify, trust_env=not self._local) as client,
                client.stream(method, self.url + path, headers=self._headers, **request) as reply,
            ):
                if not reply.is_success:
                    raise self._refusal(reply)
                yield reply
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = f"{self.url} gave no whole answer ({plain(error) or type(error).__name__})"
            raise HarnessError(cause, "check --url, and that the server is up") from None

    def _json(self, method: str, path: str, **request: Any) -> Any:
        with self.stream(method, path, **request) as reply:
            try:
                return orjson.loads(reply.read())
            except orjson.JSONDecodeError:
                raise HarnessError(f"{self.url} did not answer in JSON", "check --url") from None

    def _refusal(self, reply: "httpx.Response") -> "RemoteRefusal":
        try:
            detail = plain(orjson.loads(reply.read())["detail"])
        except (orjson.JSONDecodeError, KeyError, TypeError):
            detail = "it does not look like a harness"
        remedy = SIGN_IN if reply.status_code == 401 else ""
        refusal = RemoteRefusal(f"{self.url} answered {reply.status_code}: {detail}", remedy)
        refusal.status = reply.status_code
        return refusal


class RemoteRefusal(HarnessError):
    """An answer whose HTTP `status` is not a success."""

    status: int
