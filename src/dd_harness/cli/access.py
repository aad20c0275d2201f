"""Where a command acts: through a server, or on the deployment's own files.

A command takes an `Access`, which gives it `--url` and `--config`, and names its REST route:

    @app.command()
    def show(at: Access, run: Run, as_json: AsJson = False) -> None:
        review = at.get(path_of("reviews", run))
"""

import asyncio
import getpass
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, TypeVar
from urllib.parse import quote, urlencode

import orjson

from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.urls import as_sent, http_url
from dd_harness.cli.shared import Config, Url, plain, settings_from
from dd_harness.domain.principal import Principal
from dd_harness.ledger.erasure import Lives
from dd_harness.ledger.runs_directory import server_address
from dd_harness.ledger.store import Reader, Store
from dd_harness.settings import Settings, has_ledger, open_reader, open_store
from dd_harness.transport.identity import build_identity
from dd_harness.transport.saved_tokens import kept_token
from dd_sdk.documents import Json

if TYPE_CHECKING:
    import httpx

    from dd_harness.base.http import Response

T = TypeVar("T")
Step = TypeVar("Step")
Opened = TypeVar("Opened", bound=Reader)

SILENCE_S = 3660
"""By default a run may take an hour."""
MAX_REPLY_BYTES = 2**30
SIGN_IN = "run `dd-harness login`, or set DD_TOKEN to a valid token"

_POLL_S = 0.05
_MAX_IDLE_S = 10


@dataclass(frozen=True)
class Access:
    """The options `--url` and `--config`, and what a command reaches by them."""

    url: Url = None
    config: Config = None

    @cached_property
    def settings(self) -> Settings:
        return settings_from(self.config)

    @cached_property
    def named(self) -> "Remote | None":
        """The server at `--url`. Work that takes no lock on the ledger needs no other."""
        return Remote(self.url) if self.url else None

    @cached_property
    def server(self) -> "Remote | None":
        """The server at `--url`, or else the deployment's running one, which holds the ledger."""
        if self.named or not (address := _running(self.settings)):
            return self.named
        if self.settings.principal is None:
            return Remote(address)
        forbidden = (
            "a server without sign-in acts for its own principal, so stop it to act as another"
        )
        return Remote(address, token=self.settings.operator_token(), if_forbidden=forbidden)

    def get(
        self,
        path: str,
        query: Json | None = None,
        here: Callable[[Reader], Awaitable[Any]] | None = None,
    ) -> Any:
        """The route's answer, from a server or else in this process, which then holds the ledger.

        Without `--url`, `here` answers in the route's place: it takes no lock and starts quickly.
        """
        if server := self.named if here else self.server:
            return server.get(path, query)
        if here:
            return self.read(here)
        return asyncio.run(_in_process(self.settings, "GET", path, _sendable(query or {})))

    def post(
        self,
        path: str,
        body: Json | None = None,
        here: Callable[[Store], Awaitable[Any]] | None = None,
        *,
        calls_agents: bool = False,
        until: Callable[[Json], bool] | None = None,
    ) -> Any:
        """The route's answer, from a server or else in this process, or from `here` in its place.

        With no server, `calls_agents` serves the agents' grants meanwhile. `until` also resumes
        runs, and reads the path again until they have ended and its answer meets the condition.
        """
        if self.server:
            return self.server.post(path, _sendable(body or {}))
        if here:
            return self.write(here)
        given = _sendable(body or {})
        return asyncio.run(_in_process(self.settings, "POST", path, given, calls_agents, until))

    def read(self, work: Callable[[Reader], Awaitable[T]]) -> T:
        """Works on the deployment's ledger with no lock, so also beside a running server."""
        return asyncio.run(_using(open_reader(self.settings), work))

    def read_if_any(self, work: Callable[[Reader | None], Coroutine[Any, Any, T]]) -> T:
        """Likewise, for a command that can do without a ledger."""
        settings = self.settings
        if (settings.runs or settings.database_url) and has_ledger(settings):
            return self.read(work)
        return asyncio.run(work(None))

    def write(self, work: Callable[[Store], Awaitable[T]]) -> T:
        """Holds the deployment's ledger while the work lasts."""
        _require_ledger(self.settings)
        return asyncio.run(_using(open_store(self.settings), work))

    def check_tenant(self, tenant: str, *, writes: bool = True) -> None:
        if tenant and (self.server if writes else self.named):
            raise HarnessError("a server acts in the tenant of DD_TOKEN", "leave out --tenant")

    def operator(self, tenant: str = "") -> Principal:
        """Who is recorded as having run the command: the configured principal, or the login."""
        try:
            login = getpass.getuser()
        except (KeyError, OSError):
            login = str(os.getuid())
        return replace(self.settings.principal or Principal(f"login:{login}", login), tenant=tenant)

    async def signed_in(self) -> Principal:
        """Whom DD_TOKEN names or, where nobody signs in, the configured principal."""
        async with closing(build_identity(self.settings)) as identity:
            try:
                return await identity.authenticate(os.environ.get("DD_TOKEN", "").strip())
            except HarnessError as error:
                raise HarnessError(f"DD_TOKEN is refused: {error}") from None

    @property
    def lives(self) -> Lives:
        """Asks the database, if there is one, whether a replica is still alive."""
        if (url := self.settings.database_url) is None:
            return None

        async def is_alive(replica: str) -> bool:
            from dd_harness.conductor.replicas import living

            return replica in await asyncio.to_thread(living, url, self.settings.replica_timeout_s)

        return is_alive


class _Closable(Protocol):
    async def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closable)


@asynccontextmanager
async def closing(thing: Closable) -> AsyncIterator[Closable]:
    try:
        yield thing
    finally:
        await thing.close()


def path_of(collection: str, name: str, *rest: str) -> str:
    if not name.strip(". "):  # an unset variable, say, which would name another route
        raise HarnessError(f"{name!r} is no id", "copy one from the list")
    return "/".join(["", collection, quote(name.strip(), safe="", errors="replace"), *rest])


class RemoteRefusal(HarnessError):
    """An answer whose HTTP `status` is not a success."""

    status: int


class Remote:
    """A harness at a URL. The token is `DD_TOKEN`, or else the one that `login` keeps for it."""

    def __init__(self, url: str, *, token: str | None = None, if_forbidden: str = "") -> None:
        try:
            self.url = http_url(url).rstrip("/")
            self._host = as_sent(self.url).host
        except ValueError as error:
            raise ConfigError("--url", None, str(error)) from None
        self._token = token
        self._remedies = {401: SIGN_IN, 403: if_forbidden}

    @cached_property
    def token(self) -> str | None:
        return (_given_token() or kept_token(self.url)) if self._token is None else self._token

    def get(self, path: str, query: Json | None = None) -> Any:
        """The JSON at a path. Parameters that are `None` are left out."""
        given = urlencode(_sendable(query or {}))
        return self.send("GET", f"{path}?{given}" if given else path, None, self._json)

    def post(self, path: str, body: Json) -> Any:
        return self.send("POST", path, body, self._json)

    def download(self, path: str, body: Json | None, file: BinaryIO) -> Mapping[str, str]:
        """Copies the answer into a file as it comes, and gives its headers. A body is POSTed."""

        async def copy(reply: "Response") -> Mapping[str, str]:
            async for chunk in reply.chunks:
                file.write(chunk)
            return reply.headers

        return self.send("GET" if body is None else "POST", path, body, copy)

    def send(
        self, method: str, path: str, body: Json | None, read: Callable[["Response"], Awaitable[T]]
    ) -> T:
        """What `read` makes of a successful response. Any other is a `RemoteRefusal`."""
        from dd_harness.base import http  # slow to import

        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        headers |= {} if body is None else {"Content-Type": "application/json"}
        content = (
            None
            if body is None
            else json.dumps(body, ensure_ascii=False).encode(errors="backslashreplace")
        )

        async def patiently(step: Awaitable[Step]) -> Step:
            try:
                async with asyncio.timeout(SILENCE_S):
                    return await step
            except http.NETWORK_ERRORS as error:
                cause = f"{self.url} gave no whole answer ({http.describe(error)})"
                raise HarnessError(plain(cause), "check --url, and that the server is up") from None

        async def chunks(arriving: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
            while chunk := await patiently(anext(arriving, b"")):
                yield chunk

        async def exchange() -> T:
            async with aclosing(http.Client(proxied=self._host != "0.0.0.0")) as client:
                reply = await patiently(client.send(method, self.url + path, headers, content))
                reply.chunks = chunks(aiter(reply.chunks))
                if reply.is_success:
                    return await read(reply)
                detail = _detail(await http.read(reply, MAX_REPLY_BYTES))
                cause = f"{self.url} answered {reply.status_code}: {detail}"
                refusal = RemoteRefusal(cause, self._remedies.get(reply.status_code, ""))
                refusal.status = reply.status_code
                raise refusal

        try:
            return asyncio.run(exchange())
        except (http.TooLarge, http.Compressed) as error:
            raise HarnessError(f"{self.url} answered, but {error}", "check --url") from None

    async def _json(self, reply: "Response") -> Any:
        from dd_harness.base import http

        try:
            return orjson.loads(await http.read(reply, MAX_REPLY_BYTES))
        except orjson.JSONDecodeError:
            raise HarnessError(f"{self.url} did not answer in JSON", "check --url") from None


def _detail(problem: bytes, otherwise: str = "it does not look like a harness") -> str:
    try:
        return plain(orjson.loads(problem)["detail"])
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return otherwise


def _given_token() -> str:
    token = os.environ.get("DD_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("DD_TOKEN", None, "is not a token", "give the token alone")
    return token


def _running(settings: Settings) -> str | None:
    """Where a server of this deployment listens, if one does."""
    if settings.database_url is None:
        return server_address(settings.path("runs"))
    from dd_harness.conductor.replicas import living, server_among

    where = settings.database_url, settings.replica_timeout_s
    if not any(living(*where).values()):
        return None
    # Replicas may be out of a command's reach.
    return settings.harness_url or server_among(*where, settings.keys)


def _sendable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what is `None`, and refuses text that a terminal has garbled."""
    if any(str(one).encode(errors="replace").decode() != str(one) for one in options.values()):
        raise HarnessError("an option is not valid UTF-8", "check the terminal's encoding")
    return {name: value for name, value in options.items() if value is not None}


def _require_ledger(settings: Settings) -> None:
    """A mistyped directory or database is an error, not a new ledger."""
    if not has_ledger(settings):
        variable = "DD_DATABASE_URL" if settings.database_url else "DD_RUNS_DIR"
        raise HarnessError(f"there is no ledger in {settings.ledger}", f"check {variable}")


async def _using(store: Opened, work: Callable[[Opened], Awaitable[T]]) -> T:
    async with closing(store):
        return await work(store)


async def _in_process(
    settings: Settings,
    method: str,
    path: str,
    given: Json,
    calls_agents: bool = False,
    until: Callable[[Json], bool] | None = None,
) -> Any:
    """Answers a request with the server's own routes, so with the same roles and checks."""
    import httpx  # a command that reaches a server starts faster without these
    from starlette.applications import Starlette

    from dd_harness.build import build_harness
    from dd_harness.server import serving_grants
    from dd_harness.transport.http import FreeingRoom, Site
    from dd_harness.transport.rest import feedback, releases, reviews

    if not path.startswith("/releases"):  # one can be proposed before any call
        _require_ledger(settings)
    async with AsyncExitStack() as stack:
        identity = await stack.enter_async_context(closing(build_identity(settings)))
        harness = build_harness(settings)
        stack.push_async_callback(harness.conductor.close)
        site = Site(harness, identity, "", settings)
        routes = [
            route for module in (reviews, releases, feedback) for route in module.routes(site)
        ]
        client = httpx.AsyncClient(
            transport=httpx.ASGITransport(FreeingRoom(Starlette(routes=routes))),
            base_url="http://localhost",
            headers={b"Authorization": b"Bearer " + os.fsencode(os.getenv("DD_TOKEN", "").strip())},
        )
        if method == "GET":
            return _answer(await client.get(path, params=given))
        if calls_agents or until:
            await stack.enter_async_context(serving_grants(harness, settings))
        if until:  # the conductor closes first, since the runs that it resumes need their grants
            await stack.enter_async_context(harness.conductor)
        answer, idle_s = _answer(await client.post(path, json=given)), 0.0
        while until and (harness.live.runs or not until(answer)) and idle_s < _MAX_IDLE_S:
            await asyncio.sleep(_POLL_S)
            idle_s = 0 if harness.live.runs else idle_s + _POLL_S
            answer = _answer(await client.get(path))
        return answer


def _answer(reply: "httpx.Response") -> Any:
    if reply.is_success:
        return reply.json()
    remedy = "set DD_TOKEN to a valid token" if reply.status_code == 401 else ""
    raise HarnessError(_detail(reply.content, "there is nothing with this id"), remedy)
