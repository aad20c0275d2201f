"""The ledger's secrets: an Ed25519 key that signs, and a key that makes pseudonyms.

Beside them lies the little that replicas cannot take from their database on trust.
"""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import orjson
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hmac import HMAC

from dd_harness.base.cached import until_erasure
from dd_harness.base.errors import ConfigError, HarnessError
from dd_harness.base.files import private_directory, replacing, sync_directory
from dd_sdk.documents import Json
from dd_sdk.hashing import canonical

SIGNING_FILE = "signing.pem"
SUCCESSOR_FILE = "signing.next.pem"
PSEUDONYM_FILE = "pseudonym.key"
VOUCHED_FILE = "vouched"
PUBLISHED = "published"
"""Begins the name of an empty file, `published.<number>.<hash>`, for the newest publication."""

_REMEDY = "restore it, or set DD_KEYS_DIR to where this ledger's keys are"
_UNSET = (
    "DD_KEYS_DIR is not set, and keys are not kept in the database",
    "set it to a lasting folder that all replicas share, where the next start puts the keys",
)


class _Pair(NamedTuple):
    private: Ed25519PrivateKey
    jwk: Json


class Keys:
    """Reads each secret when it is first needed, so an auditor's copy needs neither."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._vouched: frozenset[str] | None = None

    @property
    def directory(self) -> Path:
        if self._directory is None:  # a ledger in a database has no place of its own for them
            raise HarnessError(*_UNSET)
        return self._directory

    def has(self, name: str) -> bool:
        return (self.directory / name).exists()

    def take(self, secrets: Mapping[str, bytes], source: str) -> None:
        """Keep keys that were elsewhere, by their files' names. None replaces another."""
        for name, secret in secrets.items():
            if self.has(name) and self._read(name).strip() != secret.strip():
                cause, remedy = f"is not the one in {source}", "set DD_KEYS_DIR to an empty folder"
                raise ConfigError(self.directory / name, None, cause, remedy)
        self._make_directory()
        for name, secret in secrets.items():
            if not self.has(name):
                self._write(name, secret)
        sync_directory(self.directory)  # an earlier attempt may have been cut off before it did

    def vouched(self) -> frozenset[str]:
        """The hashes of the entries that are trusted without a MAC."""
        if self._vouched is None:
            self._vouched = frozenset(self._read(VOUCHED_FILE).decode(errors="replace").split())
        return self._vouched

    def list_vouched(self, digests: Iterable[str]) -> None:
        self._write(VOUCHED_FILE, "".join(f"{one}\n" for one in sorted(digests)).encode())
        self._vouched = None

    def newest_publication(self) -> tuple[int, str]:
        """The number and hash of the newest that a replica has seen, or 0 and nothing."""
        return max(self._publications().values(), default=(0, ""))

    def note_publication(self, number: int, digest: str) -> None:
        """Each has a file of its own, so that no slow replica puts an older one back."""
        earlier = self._publications()
        if all(known < number for known, _ in earlier.values()):
            try:
                self._write(f"{PUBLISHED}.{number}.{digest}", b"")
                for path in earlier:
                    path.unlink(missing_ok=True)
            except OSError as error:
                cause = f"cannot be written ({error.strerror})"
                raise ConfigError(self.directory, None, cause, "check DD_KEYS_DIR") from None

    def _publications(self) -> dict[Path, tuple[int, str]]:
        named = {path: path.name.split(".") for path in self.directory.glob(f"{PUBLISHED}.*.*")}
        return {
            path: (int(n), digest) for path, (_, n, digest, *_) in named.items() if n.isdecimal()
        }

    def _make_directory(self) -> None:
        private_directory(self.directory)
        sync_directory(self.directory.parent)

    def create_missing(self, *, new_ledger: bool) -> None:
        """A new pseudonym key would part people from their runs, so only a new ledger gets one."""
        if new_ledger:
            self._make_directory()
            if not self.has(PSEUDONYM_FILE):
                self._write(PSEUDONYM_FILE, os.urandom(32).hex().encode())
        self.pseudonym("readable")
        if not self.has(SIGNING_FILE):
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
        return self.has(_staged(kid)) or self.has(SIGNING_FILE)

    def adopt(self, kid: str) -> bool:
        """Sign with the key that the ledger has published last, if it is here."""
        if (staged := self.directory / _staged(kid)).exists():
            with suppress(FileNotFoundError):  # another replica was first
                staged.replace(self.directory / SIGNING_FILE)
            sync_directory(self.directory)
        pair = self._load(SIGNING_FILE)
        if pair.jwk["kid"] != kid:
            return False
        self._pair = pair
        return True

    def pseudonym(self, *parts: str) -> str:
        """A stable name for the parts that says nothing about them without the key."""
        return _pseudonym(self._pseudonym_key, orjson.dumps(parts))

    def mac(self, run: str, prev: str, body_digest: str) -> str:
        """Shows that the holder of these keys wrote an entry, which its hashes alone cannot."""
        return self.pseudonym("entry", run, prev, body_digest)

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
    def _pseudonym_key(self) -> HMAC:
        key = self._read(PSEUDONYM_FILE).strip()
        if len(key) < 32:
            raise self._unusable(PSEUDONYM_FILE, "is too short to be the key")
        return HMAC(key, hashes.SHA256())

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


def required(keys_dir: Path | None) -> Keys:
    """The keys of a ledger in a database, for work that cannot do without them."""
    if keys_dir is None:
        raise HarnessError(*_UNSET)
    return Keys(keys_dir)


def new_signing_key() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def public_half(secret: bytes) -> Json:
    return _pair_of(secret).jwk


@until_erasure(1024)
def _pseudonym(key: HMAC, named: bytes) -> str:
    """Every call asks for its caller's and its sources' several times over."""
    keyed = key.copy()
    keyed.update(named)
    return keyed.finalize()[:16].hex()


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
