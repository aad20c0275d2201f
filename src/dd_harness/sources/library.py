"""All the sources of a deployment, each downloaded if need be and checked against its pin."""

import asyncio
import hashlib
import ssl
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from functools import cached_property
from pathlib import Path
from urllib.parse import urljoin, urlsplit

from dd_harness.base import http
from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import HarnessError
from dd_harness.base.files import PRIVATE, private_directory, replacing
from dd_harness.base.urls import secure_url, without_query
from dd_harness.sources.pins import Pin, SourcesFile
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_BYTES = 2**31
MAX_REDIRECTS = 5
SILENCE_S = 30
DEADLINE_S = 1800


def download(url: str, to: Path, sha256: str | None = None, cap: int = MAX_BYTES) -> None:
    """Write the whole file, and with `sha256` the right one, or nothing."""
    private_directory(to.parent)
    with replacing(to, mode=PRIVATE) as file:
        found = http.blocking(_fetch(url, file.write, cap))
        if sha256 not in (None, found):
            cause = f"{without_query(url)} has the sha256 {found}, not its pin {sha256}"
            raise HarnessError(cause, "if it has changed, pin it under a new snapshot ref")


async def _fetch(url: str, write: Callable[[bytes], object], cap: int) -> str:
    """Follow redirects to the file, write it, and return its sha256."""
    # A store may keep a file compressed, and send it so whatever is asked for.
    client = http.Client(ssl.create_default_context(), proxied=True, decompress=True)
    target, digest, size, clock = url, hashlib.sha256(), 0, asyncio.get_running_loop().time
    deadline = clock() + DEADLINE_S
    try:
        async with aclosing(client), asyncio.timeout(SILENCE_S) as silence:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.exchange("GET", secure_url(target)) as reply:
                    silence.reschedule(clock() + SILENCE_S)
                    if reply.is_redirect and "location" in reply.headers:
                        target = urljoin(target, reply.headers["location"].replace(" ", "%20"))
                        if urlsplit(target).scheme not in ("https", urlsplit(url).scheme):
                            raise _failed(url, "it redirects away from HTTPS")
                        continue
                    if reply.status_code != 200:
                        raise _failed(url, f"the server answered {reply.status_code}")
                    if int(reply.headers.get("content-length", 0)) > cap:
                        raise http.TooLarge(cap)
                    async for chunk in reply.chunks:
                        if (size := size + len(chunk)) > cap:
                            raise http.TooLarge(cap)
                        if clock() > deadline:
                            raise _failed(url, f"it took over {DEADLINE_S} s")
                        digest.update(chunk)
                        write(chunk)
                        silence.reschedule(clock() + SILENCE_S)
                    return digest.hexdigest()
    except http.TooLarge:
        raise _failed(url, f"it is over the limit of {cap} bytes") from None
    except (*http.NETWORK_ERRORS, ValueError) as error:
        raise _failed(url, http.describe(error)) from None
    raise _failed(url, f"it redirects more than {MAX_REDIRECTS} times")


def _failed(url: str, cause: str) -> HarnessError:
    return HarnessError(f"{without_query(url)} cannot be downloaded ({cause})", "check the URL")


class Sources:
    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self._sources = tuple(sources)
        self._by_ref = {ref: s for s in self._sources for ref in s.pin.snapshot_refs}

    @classmethod
    def load(cls, path: Path, cache: Path, refs: Sequence[str] | None = None) -> "Sources":
        """The sources of a `sources.yaml`; with `refs`, only those that have one of them."""
        file = ConfigFile(path)
        pins = [
            _checked(file, position, pin, cache)
            for position, pin in enumerate(file.read(SourcesFile).sources)
            if refs is None or not set(refs).isdisjoint(pin.snapshot_refs)
        ]
        return cls(Source(pin, cache) for pin in pins)

    def __iter__(self) -> Iterator[Source]:
        return iter(self._sources)

    def get(self, snapshot_ref: str | None) -> Source | None:
        return self._by_ref.get(snapshot_ref or "")

    def only(self, snapshot_refs: Sequence[str] | None) -> "Sources":
        """The sources that have one of these refs; with `None`, all of them."""
        if snapshot_refs is None:
            return self
        return Sources(s for s in self if not set(snapshot_refs).isdisjoint(s.pin.snapshot_refs))

    def of_tenant(self, tenant: str) -> "Sources":
        """Without other tenants' sources, so that no check or error can tell that they exist."""
        own = [s for s in self if s.pin.tenants is None or tenant in s.pin.tenants]
        return self if len(own) == len(self._sources) else Sources(own)

    @cached_property
    def document(self) -> Json:
        """The pins, without where their files are kept."""
        places = {"path", "url"}
        pins = (s.pin.model_dump(mode="json", exclude=places, exclude_defaults=True) for s in self)
        return {"sources": list(pins)}

    @cached_property
    def digest(self) -> str:
        return content_hash(self.document)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checked(file: ConfigFile, position: int, pin: Pin, cache: Path) -> Pin:
    """The pin, once its file is on this machine and has its hash."""
    path = pin.file(cache)
    if pin.url:
        if not path.is_file() or file_hash(path) != pin.sha256:
            try:
                download(pin.url, path, pin.sha256)
            except HarnessError as error:
                raise file.error(("sources", position, "url"), str(error)) from None
        return pin
    try:
        found = file_hash(path)
    except OSError as error:
        cause = f"{path} cannot be read ({error.strerror})"
        raise file.error(("sources", position, "path"), cause, "check the path") from None
    if found != pin.sha256:
        cause = f"{path} has the sha256 {found}, not its pin {pin.sha256}"
        remedy = "restore the file, or pin the new one under a new snapshot ref"
        raise file.error(("sources", position, "sha256"), cause, remedy)
    return pin
