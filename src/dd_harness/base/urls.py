"""What the harness asks of a URL before it uses one."""

import functools
import ipaddress
from typing import Annotated
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator
from yarl import URL

from dd_harness.base.config import Mistake

_UNESCAPED = "%/?:@!$&'()*+,;=[]|^"


@functools.lru_cache(512)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@functools.lru_cache(512)
def as_sent(url: str) -> URL:
    """The URL as the client sends it. Raises `ValueError`.

    Its escapes are kept as they are, since a signed URL depends on them.
    """
    parsed, given = URL(url), urlsplit(url)
    path, query = quote(given.path, _UNESCAPED), quote(given.query, _UNESCAPED)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=path,
        query_string=query,
        encoded=True,
    )


def without_query(url: str) -> str:
    """For messages, since a URL's query may hold a key or a signature."""
    return urlsplit(url)._replace(query="", fragment="").geturl()


def origin(url: str) -> str:
    """Scheme, host and port, in one spelling."""
    parts = urlsplit(url)
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    return f"{parts.scheme}://{parts.hostname}:{port}"


def http_url(url: str) -> str:
    """Raises `Mistake`, which is not quoted, since a URL may hold a secret."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise Mistake("give a URL such as http://127.0.0.1:8101")
    if not url.isprintable() or " " in url:
        raise Mistake("a URL holds no white space")
    if parts.username is not None:
        raise Mistake("the URL holds credentials; take them out")
    try:
        as_sent(url)
    except ValueError:
        raise Mistake("give a URL such as http://127.0.0.1:8101") from None
    return url


def secure_url(url: str) -> str:
    parts = urlsplit(http_url(url))
    if parts.scheme != "https" and not is_loopback(parts.hostname or ""):
        raise Mistake("use HTTPS; HTTP is for loopback only")
    return url


HttpUrl = Annotated[str, AfterValidator(http_url)]
SecureUrl = Annotated[str, AfterValidator(secure_url)]
