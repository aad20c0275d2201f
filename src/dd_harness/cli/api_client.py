"""Takes a command to its REST route, on a server or in this process, and prints the reply."""

import asyncio
import json
import os
import ssl
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import orjson
import typer

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.urls import http_url, is_loopback
from dd_harness.cli import local
from dd_harness.cli.shared import plain, print_json, print_table, settings_from
from dd_harness.ledger.runs_directory import server_address
from dd_harness.settings import Settings
from dd_harness.transport.identity import build_identity
from dd_harness.transport.saved_tokens import kept_token
from dd_sdk.documents import Json

if TYPE_CHECKING:
    import httpx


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
    from dd_harness.conductor.replicas import living, server_among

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


Run = Annotated[str, typer.Argument(metavar="RUN", help="The run's invocation id.")]
Reason = Annotated[str, typer.Option(help="Why. It is recorded.")]
Limit = Annotated[int, typer.Option(help="How many to show, up to 200.")]
Cursor = Annotated[str | None, typer.Option(help="Go on where a list ended.")]

_POLL_S = 0.05
_MAX_IDLE_S = 10


def ask(url: str | None, settings: Settings, method: str, path: str, given: Json) -> Any:
    """`given` is the query of a GET or the body of a POST. What is `None` is left out."""
    given = sendable(given)
    server = Remote.writing(url, settings)
    if server is None:
        return asyncio.run(_here(settings, method, path, given))
    try:
        return server.get(path, given) if method == "GET" else server.post(path, given)
    except RemoteRefusal as refusal:
        if refusal.status != 403 or url or settings.principal is None:
            raise
        why = "a server without sign-in acts for its own principal, so stop it to act as another"
        raise HarnessError(str(refusal), why) from None


def ask_with(url: str | None, config: Path | None, method: str, path: str, given: Json) -> Any:
    return ask(url, settings_from(config), method, path, given)


def path_of(collection: str, name: str) -> str:
    if not name.strip(". "):
        raise HarnessError(f"{name!r} is no id", "copy one from the list")
    return f"/{collection}/{quote(name.strip(), safe='', errors='replace')}"


def print_lines(whole: Json, as_json: bool, lines: Iterable[tuple[str, object]]) -> None:
    if as_json:
        print_json(whole)
        return
    shown = [(label, value) for label, value in lines if value]
    width = max([10, *(len(label) for label, _ in shown)]) + 1  # a project's fields are labels too
    for label, value in shown:
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        print(label.ljust(width) + plain(text).replace("\n", "\n" + " " * width))


def print_page(
    page: Json,
    as_json: bool,
    empty: str,
    headings: Sequence[str],
    row: Callable[[Json], Sequence[object]],
) -> None:
    if as_json:
        print_json(page)
    elif page["items"]:
        print_table(headings, map(row, page["items"]))
        if page.get("next"):
            print(f"there are more: add --cursor {plain(page['next'])}", file=sys.stderr)
    else:
        print(empty, file=sys.stderr)


def party(named: Json | None) -> str:
    if named is None:
        return "(erased)"
    via = f" through {party(named['via'])}" if named.get("via") else ""
    return f"{named['name']} ({named['principal_id']}, {named['assurance']}){via}"


async def _here(settings: Settings, method: str, path: str, given: Json) -> Any:
    """Holds the ledger's lock. A decided review is followed until its run ends or waits again."""
    import httpx  # a command that reaches a server starts faster without these
    from starlette.applications import Starlette

    from dd_harness.build import build_harness
    from dd_harness.server import serving_grants
    from dd_harness.transport import http
    from dd_harness.transport.rest import feedback, releases, reviews

    if not path.startswith("/releases"):  # one can be proposed before any call
        local.require(settings)
    token = os.environ.get("DD_TOKEN", "").strip()
    identity, harness = build_identity(settings), build_harness(settings)
    site = http.Site(harness, identity, "", settings)
    app = Starlette(routes=[r for m in (reviews, releases, feedback) for r in m.routes(site)])
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url="http://localhost",
        headers={b"Authorization": b"Bearer " + os.fsencode(token)},
    )
    try:
        if method == "GET":
            return _answer(await client.get(path, params=given))
        if path.endswith("/evaluate"):
            async with serving_grants(harness, settings):
                return _answer(await client.post(path, json=given))
        if not (path.startswith("/reviews/") and "decision" in given):
            return _answer(await client.post(path, json=given))
        # The conductor closes first, since runs that it took up still need their grants.
        async with serving_grants(harness, settings), harness.conductor:
            review, idle_s = _answer(await client.post(path, json=given)), 0.0
            # An approved step stays "working" for as long as its workflow cannot go on.
            while (review["state"] == "working" or harness.live.runs) and idle_s < _MAX_IDLE_S:
                await asyncio.sleep(_POLL_S)
                idle_s = 0 if harness.live.runs else idle_s + _POLL_S
                review = _answer(await client.get(path))
            return review
    finally:
        await harness.conductor.close()
        await identity.close()


def _answer(reply: "httpx.Response") -> Any:
    if reply.is_success:
        return reply.json()
    is_problem = "json" in reply.headers.get("content-type", "")
    cause = plain(reply.json()["detail"]) if is_problem else "there is nothing with this id"
    raise HarnessError(cause, "set DD_TOKEN to a valid token" if reply.status_code == 401 else "")
