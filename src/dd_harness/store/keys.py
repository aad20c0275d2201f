"""The ledger's secrets: an Ed25519 key that signs, and a key that makes pseudonyms."""

import base64
import hashlib
import hmac
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import orjson
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dd_harness.errors import ConfigError
from dd_harness.files import replacing, sync_directory
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

SIGNING_FILE = "signing.pem"
SUCCESSOR_FILE = "signing.next.pem"
PSEUDONYM_FILE = "pseudonym.key"

_REMEDY = "restore it, or set DD_KEYS_DIR to where this ledger's keys are"


class _Pair(NamedTuple):
    private: Ed25519PrivateKey
    jwk: Json


class Keys:
    """Reads each secret when it is first needed, so an auditor's copy needs neither."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def create_missing(self, *, new_ledger: bool) -> None:
        """A new pseudonym key would part people from their runs, so only a new ledger gets one."""
        if new_ledger:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync_directory(self.directory.parent)
            if not (self.directory / PSEUDONYM_FILE).exists():
                self._write(PSEUDONYM_FILE, new_pseudonym_key())
        self.pseudonym("readable")
        if not (self.directory / SIGNING_FILE).exists():
            self._write(SIGNING_FILE, new_signing_key())

    def make_successor(self) -> Json:
        """Store the next signing key, and give its public half. It signs nothing yet."""
        self._write(SUCCESSOR_FILE, new_signing_key())
        return self._load(SUCCESSOR_FILE).jwk

    def settle_succession(self, published: Sequence[Json]) -> None:
        """A successor that the ledger has published replaces the key. Any other is dropped."""
        path = self.directory / SUCCESSOR_FILE
        if not path.exists():
            return
        successor = self._load(SUCCESSOR_FILE)
        if successor.jwk in published:
            path.replace(self.directory / SIGNING_FILE)
            self._pair = successor
        else:
            path.unlink()
        sync_directory(self.directory)

    def stage(self, secret: bytes) -> None:
        """Keep a signing key that one of several replicas is about to publish."""
        self._write(_staged(public_half(secret)["kid"]), secret)

    def can_sign(self, kid: str) -> bool:
        """Whether the directory has any signing key, or this one staged."""
        return any((self.directory / name).exists() for name in (_staged(kid), SIGNING_FILE))

    def adopt(self, kid: str) -> bool:
        """Sign with the key that the ledger has published last, if it is here."""
        if (staged := self.directory / _staged(kid)).exists():
            with suppress(FileNotFoundError):  # another replica was first
                staged.replace(self.directory / SIGNING_FILE)
            sync_directory(self.directory)
        return self._take_up(kid)

    def _take_up(self, kid: str) -> bool:
        pair = self._load(SIGNING_FILE)
        if pair.jwk["kid"] != kid:
            return False
        self._pair = pair
        return True

    def pseudonym(self, *parts: str) -> str:
        """A stable name for the parts that says nothing about them without the key."""
        return self._pseudonym_of(orjson.dumps(parts))

    def mac(self, run: str, prev: str, body_digest: str) -> str:
        """Shows that the holder of these keys wrote an entry, which its hashes alone cannot."""
        return self.pseudonym("entry", run, prev, body_digest)

    @cached_property
    def _pseudonym_of(self) -> Callable[[bytes], str]:
        """Every call asks for its caller's and its sources' several times over."""
        keyed = hmac.new(self._pseudonym_key, digestmod="sha256")

        @lru_cache(maxsize=1024)
        def pseudonym(named: bytes) -> str:
            mac = keyed.copy()
            mac.update(named)
            return mac.hexdigest()[:32]

        return pseudonym

    def sign(self, claims: Json, typ: str) -> str:
        """A compact JWS. Ed25519 is deterministic: the same claims give the same token."""
        private, jwk = self._pair
        header = {"alg": "EdDSA", "kid": jwk["kid"], "typ": typ}
        signed = f"{_base64(orjson.dumps(header))}.{_base64(orjson.dumps(claims))}"
        return f"{signed}.{_base64(private.sign(signed.encode()))}"

    @property
    def public_jwk(self) -> Json:
        """The public key, with its RFC 7638 thumbprint as `kid`."""
        return self._pair.jwk

    @property
    def private_key(self) -> Ed25519PrivateKey:
        return self._pair.private

    @cached_property
    def _pair(self) -> _Pair:
        return self._load(SIGNING_FILE)

    @cached_property
    def _pseudonym_key(self) -> bytes:
        key = self._read(PSEUDONYM_FILE).strip()
        if len(key) < 32:
            raise self._unusable(PSEUDONYM_FILE, "is too short to be the key")
        return key

    def _load(self, name: str) -> _Pair:
        try:
            return _pair_of(self._read(name))
        except (ValueError, TypeError):
            raise self._unusable(name, "is not an unencrypted Ed25519 key in PEM") from None

    def _read(self, name: str) -> bytes:
        try:
            return (self.directory / name).read_bytes()
        except OSError as error:
            raise self._unusable(name, f"cannot be read ({error.strerror})") from None

    def _write(self, name: str, secret: bytes) -> None:
        with replacing(self.directory / name, mode=0o600) as file:
            file.write(secret)

    def _unusable(self, name: str, cause: str) -> ConfigError:
        return ConfigError(self.directory / name, None, cause, _REMEDY)


class HeldKeys(Keys):
    """Secrets that a database keeps, under the names that their files would have."""

    def __init__(self, secrets: dict[str, bytes]) -> None:
        self.secrets = secrets

    def adopt(self, kid: str) -> bool:
        return self._take_up(kid)

    def _read(self, name: str) -> bytes:
        if name not in self.secrets:
            raise self._unusable(name, "is not there, or may not be read")
        return self.secrets[name]

    def _unusable(self, name: str, cause: str) -> ConfigError:
        return ConfigError(f"{name} in the database", None, cause, _REMEDY)


def new_pseudonym_key() -> bytes:
    return os.urandom(32).hex().encode()


def new_signing_key() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def public_half(secret: bytes) -> Json:
    return _pair_of(secret).jwk


def _pair_of(secret: bytes) -> _Pair:
    private = serialization.load_pem_private_key(secret, password=None)
    if not isinstance(private, Ed25519PrivateKey):
        raise TypeError("not an Ed25519 key")
    key = {"kty": "OKP", "crv": "Ed25519", "x": _base64(private.public_key().public_bytes_raw())}
    kid = _base64(hashlib.sha256(canonical(key)).digest())
    return _Pair(private, {**key, "kid": kid, "alg": "EdDSA", "use": "sig"})


def _staged(kid: str) -> str:
    return f"signing.{kid}.pem"


def _base64(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).rstrip(b"=").decode()
