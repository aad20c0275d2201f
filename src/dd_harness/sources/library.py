"""All the sources of a deployment, each downloaded if need be and checked against its pin."""

import hashlib
import ssl
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from dd_harness.base.config import ConfigFile
from dd_harness.base.errors import HarnessError
from dd_harness.base.files import PRIVATE, private_directory, replacing
from dd_harness.base.urls import is_loopback, secure_url
from dd_harness.sources.pins import Pin, SourcesFile
from dd_harness.sources.table import Source
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_BYTES = 2**31
MAX_REDIRECTS = 5
SILENCE_S = 30
DEADLINE_S = 1800


def shown(url: str) -> str:
    """A URL without its query, where a signed one has its secret."""
    return urlsplit(url)._replace(query="", fragment="").geturl()


def download(url: str, to: Path, sha256: str | None = None, cap: int = MAX_BYTES) -> None:
    """Write the whole file, and with `sha256` the right one, or nothing."""
    digest, size, deadline = hashlib.sha256(), 0, time.monotonic() + DEADLINE_S
    private_directory(to.parent)
    with replacing(to, mode=PRIVATE) as file, closing(_chunks(url, cap)) as chunks:
        for chunk in chunks:
            if (size := size + len(chunk)) > cap:
                raise _failed(url, f"it is over the limit of {cap} bytes")
            if time.monotonic() > deadline:
                raise _failed(url, f"it took over {DEADLINE_S} s")
            digest.update(chunk)
            file.write(chunk)
        if sha256 not in (None, digest.hexdigest()):
            cause = f"{shown(url)} has the sha256 {digest.hexdigest()}, not its pin {sha256}"
            raise HarnessError(cause, "if it has changed, pin it under a new snapshot ref")


def _chunks(url: str, cap: int) -> Generator[bytes, None, None]:
    start = urlsplit(url)
    client = httpx.Client(
        verify=ssl.create_default_context(),
        timeout=SILENCE_S,
        headers={"Accept-Encoding": "identity"},
        trust_env=not is_loopback(start.hostname or ""),
    )
    try:
        with client:
            target = url
            for _ in range(MAX_REDIRECTS + 1):
                with client.stream("GET", secure_url(target)) as response:
                    if response.next_request is None:
                        yield from _body(url, response, cap)
                        return
                    if response.next_request.url.scheme not in ("https", start.scheme):
                        raise _failed(url, "it redirects away from HTTPS")
                    target = str(response.next_request.url)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _failed(url, str(error) or type(error).__name__) from None
    raise _failed(url, f"it redirects more than {MAX_REDIRECTS} times")


def _body(url: str, response: httpx.Response, cap: int) -> Iterator[bytes]:
    if response.status_code != httpx.codes.OK:
        raise _failed(url, f"the server answered {response.status_code}")
    if int(response.headers.get("Content-Length", 0)) > cap:
        raise _failed(url, f"it is over the limit of {cap} bytes")
    return response.iter_bytes()


def _failed(url: str, cause: str) -> HarnessError:
    return HarnessError(f"{shown(url)} cannot be downloaded ({cause})", "check the URL")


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
