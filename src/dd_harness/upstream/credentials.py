"""How the harness proves itself to a server that it calls. No error here quotes a secret."""

import logging
import os
import re
import ssl
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from pydantic import Field, model_validator

from dd_harness.base import http
from dd_harness.base.config import FilePath, Mistake, Section, Words
from dd_harness.base.text import decode
from dd_harness.base.urls import SecureUrl
from dd_harness.upstream.oauth import Tokens

MAX_SECRET_BYTES = 16384

HEADER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")


class _Unquoted(Section):
    """A section in whose place people paste the secret itself."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, given: Any) -> Any:
        if not isinstance(given, dict | cls):
            keys = ", ".join(cls.model_fields)
            raise Mistake(f"a secret is named here, never written out; the keys are {keys}")
        return given


class Secret(_Unquoted):
    """Where a secret is kept."""

    env: str | None = None
    """The variable that holds the secret."""
    file: FilePath | None = None
    """The file that holds the secret. It is read again every 10 s."""

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise Mistake("a secret needs one place; give either env or file")
        if self.env is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", self.env):
            raise Mistake("env takes the name of a variable, without $ and not its value", "env")
        return self

    def read(self, *place: str) -> str:
        """The secret, or a `Mistake` at `place`."""
        named = f"the variable {self.env}" if self.env else f"the file {self.file}"
        try:
            if self.file and not stat.S_ISREG(self.file.stat().st_mode):  # a pipe reads only once
                raise Mistake(f"{named} is not a regular file", *place)
            text = os.environ[self.env] if self.env else _text(self.file or Path())
        except KeyError:
            raise Mistake(f"{named} is not set; set it to the secret", *place) from None
        except OSError as error:
            raise Mistake(f"{named} cannot be read ({error.strerror})", *place) from None
        if not (secret := text.strip()):
            raise Mistake(f"{named} is empty; put the secret in it", *place)
        if len(text) > MAX_SECRET_BYTES or not (secret.isascii() and secret.isprintable()):
            wanted = f"one line of ASCII, up to {MAX_SECRET_BYTES} characters"
            raise Mistake(f"{named} does not hold a secret, which is {wanted}", *place)
        return secret


def _text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(4 * MAX_SECRET_BYTES)
    return decoded.text if (decoded := decode(raw)) else "\ufffd"  # which no secret holds


class ApiKey(Secret):
    header: str = "X-API-Key"
    """The header in which it is sent."""

    @model_validator(mode="after")
    def _header_is_a_name(self) -> Self:
        if not HEADER_NAME.fullmatch(self.header):
            raise Mistake("header takes a header's name alone, such as X-API-Key", "header")
        return self


class OAuth(_Unquoted):
    """The client credentials grant (RFC 6749, section 4.4)."""

    token_url: SecureUrl
    """The token endpoint: HTTPS, or HTTP on loopback."""
    client_id: str = Field(min_length=1)
    """The harness's client id."""
    client_secret: Secret
    """Its secret."""
    method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    """How the secret is sent."""
    scopes: Words = ()
    """Sent to the token endpoint."""
    audience: str | None = None
    """Sent to the token endpoint."""
    resource: str | None = None
    """Sent to the token endpoint."""


class Auth(_Unquoted):
    bearer: Secret | None = None
    """A secret that is sent as `Authorization: Bearer`."""
    api_key: ApiKey | None = None
    """A secret that is sent in a header of its own. It can stand beside either of the others."""
    oauth: OAuth | None = None
    """The client credentials grant."""

    @model_validator(mode="before")
    @classmethod
    def _none_is_blank(cls, given: Any) -> Any:
        """Elsewhere an empty key is left out; here that would send no credentials, silently."""
        for key in cls.model_fields:
            if isinstance(given, dict) and given.get(key, True) is None:
                raise Mistake(f"{key} is empty; say where its secret is, or take it out", key)
        return given

    @model_validator(mode="after")
    def _one_authorization(self) -> Self:
        keyed = self.api_key and self.api_key.header.lower() == "authorization"
        if sum(map(bool, (self.bearer, self.oauth, keyed))) > 1:
            raise Mistake("two credentials both set the Authorization header; keep one")
        return self

    def check(self, *place: str) -> None:
        """Raise a `Mistake` below `place` unless every secret can be read now."""
        for key, secret in (("bearer", self.bearer), ("api_key", self.api_key)):
            if secret:
                secret.read(*place, key)
        if self.oauth:
            self.oauth.client_secret.read(*place, "oauth", "client_secret")


class Tls(Section):
    ca: FilePath | None = None
    """PEM authorities to trust in place of the system's."""
    cert: FilePath | None = None
    """A PEM client certificate."""
    key: FilePath | None = None
    """Its key, unless `cert` holds it."""
    key_password: Secret | None = None
    """The secret of an encrypted key."""

    @model_validator(mode="after")
    def _key_has_cert(self) -> Self:
        if (self.key or self.key_password) and not self.cert:
            raise Mistake("a key is given without its certificate; add cert")
        return self

    def context(self, *place: str, system_too: bool = False) -> ssl.SSLContext:
        """Raises a `Mistake` below `place` for a file that cannot be used."""
        for key, path in (("ca", self.ca), ("cert", self.cert), ("key", self.key)):
            if path and not (path.is_file() and os.access(path, os.R_OK)):
                raise Mistake(f"the file {path} cannot be read; check the path", *place, key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if system_too or not self.ca:
            context.load_default_certs()
        if self.ca:
            try:
                context.load_verify_locations(self.ca)
            except OSError:
                raise Mistake(f"{self.ca} holds no PEM certificate", *place, "ca") from None
        if self.cert:

            def ask() -> NoReturn:  # OpenSSL would ask at the terminal, and wait
                raise Mistake("the key is encrypted; add key_password", *place, "key")

            password = self.key_password and self.key_password.read(*place, "key_password")
            try:
                context.load_cert_chain(self.cert, self.key, password or ask)
            except OSError:
                files = f"{self.cert} and {self.key}" if self.key else self.cert
                cause = f"no PEM certificate with its own key can be read from {files}"
                remedy = "check key and key_password"
                raise Mistake(f"{cause}; {remedy}", *place, "cert") from None
        return context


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
            # The issuer may be a public one, whatever authority the server itself has.
            client = http.Client(tls.context(system_too=True) if tls else None, proxied=True)
            self._tokens = Tokens(oauth, lambda: self._values[oauth.client_secret], client)
        for secret in (auth.bearer, auth.api_key, oauth.client_secret if oauth else None):
            if secret:
                self._values[secret] = secret.read()

    async def headers(self) -> dict[str, str]:
        """Raises `http.NoCredentials`."""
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
