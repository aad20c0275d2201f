"""Fetches the file that a pin or an import names by URL."""

import hashlib
import ssl
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from dd_harness.errors import HarnessError
from dd_harness.files import PRIVATE, private_directory, replacing
from dd_harness.urls import is_loopback, secure_url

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
