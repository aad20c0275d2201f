"""The settings of a deployment, and the ledger, sources and projects that they name.

Every command reads the settings, so what only some need is imported where it is used.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, ValidationError, ValidationInfo

from dd_harness.base.clock import age_of
from dd_harness.base.config import ConfigFile, FilePath, Section, Words, beside_the_file, explain
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.base.urls import HttpUrl, SecureUrl, is_loopback
from dd_harness.domain.limits import Limits
from dd_harness.domain.principal import Principal
from dd_harness.ledger.backends import DatabaseUrl, InDatabase, InFiles
from dd_harness.ledger.keys import Keys, required
from dd_harness.ledger.store import Reader, Store

if TYPE_CHECKING:
    from dd_harness.projects.service import Projects
    from dd_harness.sources.library import Sources


class OidcOptions(Section):
    oidc_issuer: SecureUrl | None = None
    """The OpenID Connect issuer, exactly as it spells itself. Callers must then sign in."""
    oidc_client_id: str | None = None
    """Accept ID tokens that were issued to this client."""
    oidc_audience: str | None = None
    """Accept JWT access tokens for this audience, whichever client asked for them."""
    oidc_subject_claim: str = "sub"
    """The claim that names the caller, as a dotted path. Choose one that users cannot edit."""
    oidc_roles_claim: str | None = None
    """The claim whose roles are added to those that the profile gives."""
    oidc_tenant_claim: str | None = None
    """The claim that names the tenant. A token without it is refused."""


_IRREGULAR = {
    "models": "DD_MODELS_CONFIG",
    "agents": "DD_AGENTS_CONFIG",
    "tools": "DD_TOOLS_CONFIG",
    "sources": "DD_SOURCES_CONFIG",
    "runs": "DD_RUNS_DIR",
}
_NEEDS = {
    "oidc_subject_claim": "oidc_issuer",
    "oidc_roles_claim": "oidc_issuer",
    "oidc_tenant_claim": "oidc_issuer",
    "principal_name": "principal_id",
    "principal_kind": "principal_id",
    "replica_url": "database_url",
    "replica_timeout_s": "database_url",
}
"""Each key does nothing without the other."""


def variable(key: str) -> str:
    """The environment variable for a key of `harness.yaml`."""
    return _IRREGULAR.get(key, f"DD_{key.upper()}")


def _id_or_folder(name: str, info: ValidationInfo) -> str:
    """`models/nli` could be either, so it is a folder only if there is one."""
    folder = beside_the_file(Path(name), info)
    return str(folder) if folder.is_dir() or name.startswith((".", "~")) else name


def _some_age(text: str) -> str:
    if not age_of(text):
        raise ValueError("it would erase every run at once; leave it out to keep runs for ever")
    return text


class Settings(Limits, OidcOptions):
    """Each field is a key of `harness.yaml`. The notes become docs/reference.md."""

    profile: FilePath | None = None
    """The profile's file."""
    agents: FilePath | None = None
    """The file that lists the agents."""
    sources: FilePath | None = None
    """The file that lists the pinned sources. The list may be empty."""
    runs: FilePath | None = None
    """The folder of the ledger. With a database it is only a cache."""
    models: FilePath | None = None
    """The file that lists the model targets."""
    tools: FilePath | None = None
    """The file that lists the MCP servers."""
    workflows: FilePath | None = None
    """The folder of workflows."""
    claims_model: Annotated[str, AfterValidator(_id_or_folder)] | None = Field(None, min_length=1)
    """The classifier that judges claims: `default`, a Hugging Face id, or a folder."""
    keys_dir: FilePath | None = None
    """The folder of the signing and pseudonym keys; `keys` in `runs` by default. A database needs
    one that all replicas share."""
    database_url: DatabaseUrl | None = None
    """Keeps the ledger in PostgreSQL, as a libpq URL. Percent-encode the password, or set
    `PGPASSWORD`."""
    replica_url: HttpUrl | None = None
    """Where the other replicas reach this one. By default, the address on which it listens."""
    replica_timeout_s: float = Field(10, ge=1, le=3600)
    """How long a replica may be silent before the others take over its runs. Give all the same."""
    principal_id: str | None = Field(None, min_length=1, max_length=256)
    """Whom calls act for where nobody signs in."""
    principal_name: str | None = Field(None, max_length=256)
    """That principal's name."""
    principal_kind: Literal["person", "accountable_role"] = "person"
    """What that principal is."""
    harness_url: HttpUrl | None = None
    """The address that callers use, with any path prefix. Cards and links are built from it
    alone."""
    grant_url: HttpUrl | None = None
    """The address on which agents call back, if it is not `harness_url`."""
    retention: Annotated[str, AfterValidator(_some_age)] | None = None
    """An age, such as `90d`. A server erases older runs by itself."""
    write_crate: bool = False
    """Also stores each run's crate in `runs`. Not with a database."""
    trusted_network: bool = False
    """Lets a server with no issuer listen beyond loopback."""
    evaluable_actions: Words = ("advise", "read")
    """The action classes that an evaluation may really perform."""
    push_hosts: Words = ()
    """The hosts, each with or without a port, to which push notifications may go."""
    legacy_cards: bool = True
    """A card asked for with no A2A-Version also has the fields that 0.3 clients need."""
    review_webhook: SecureUrl | None = None
    """Is told of each new referral, and of each that is about to expire."""
    metrics_token: SecretStr | None = None
    """A secret of your choice that opens `/metrics`, and no other route."""
    projects_dir: FilePath | None = None
    """The folder of projects."""
    repositories_dir: FilePath | None = None
    """The folder of repositories' requirement sets."""
    evals_dir: FilePath | None = None
    """The folder of datasets that can be run by name."""
    require_release: bool = False
    """Every call fails without a published release, or if its agent's card has changed."""
    release_dataset: FilePath | None = None
    """The cases that a release must pass."""
    release_min_cases: int = Field(20, ge=1, le=100_000)
    """The measured cases that each scenario of that dataset needs."""
    release_tenant: str = ""
    """The one tenant whose people see, propose and publish releases."""
    max_body_bytes: int = Field(4 * 2**20, ge=1024, le=2**28)
    """The size of a request. Unless this is set, a model request may have 32 MiB."""
    max_connections: int = Field(8192, ge=1)
    """Open connections. Beyond it, the one that has kept the server waiting longest is closed."""
    max_reading_bytes: int = Field(256 * 2**20, ge=1024)
    """What all requests that are still arriving may hold. Beyond it the oldest gets 503."""
    client_timeout_s: float = Field(10, gt=0)
    """How long a client may take for a request's headers, or for 16 KiB of a body or a reply."""
    shutdown_grace_s: float = Field(25, ge=0)
    """How long runs have to end after SIGTERM."""

    _file: Any = None

    @classmethod
    def from_env(
        cls, defaults: Mapping[str, Any] | Settings | None = None, *, config: Path | None = None
    ) -> Settings:
        """A variable wins over the file (`config`, or `DD_CONFIG`), and the file over `defaults`.

        `defaults` may be keyed like `harness.yaml` or by the variables' names.
        """
        keys = {variable(key): key for key in cls.model_fields}
        if isinstance(defaults, Settings):
            defaults = defaults.model_dump(exclude_unset=True)
        given = {keys.get(key, key): value for key, value in (defaults or {}).items()}
        default_config = given.pop("DD_CONFIG", None)
        named = config or os.environ.get("DD_CONFIG") or default_config
        if file := ConfigFile(Path(named)) if named else None:
            given |= file.read(cls).model_dump(exclude_unset=True)
        from_env = {key: os.environ[name] for name, key in keys.items() if os.environ.get(name)}
        for key, name in _IRREGULAR.items():
            if os.environ.get(guess := f"DD_{key.upper()}") and key not in from_env:
                raise HarnessError(f"{guess} is not a setting", f"did you mean {name}?")
        if "oidc_issuer" in from_env:  # signing in replaces the principal of a starter file
            given = {key: value for key, value in given.items() if not key.startswith("principal_")}
        if (filed := given.get("principal_id")) and from_env.get("principal_id", filed) != filed:
            given.pop("principal_name", None)  # the ledger would give one person another's name
        try:
            settings = cls.model_validate(given | from_env)
        except ValidationError as error:
            place, cause = explain(error.errors()[0])
            where = variable(str(place[0])) if place[0] in from_env else "the default settings"
            raise ConfigError(where, None, cause) from None
        settings._check_identity()
        settings._file = file.document if file else None
        return settings

    def fingerprint(self) -> str | None:
        """A keyed hash of the file that was read, if any. Variables and comments do not count."""
        if self._file is None:
            return None
        return self.keys.pseudonym("loaded", json.dumps(self._file, sort_keys=True))

    def path(
        self,
        key: Literal["profile", "agents", "sources", "runs", "projects_dir", "repositories_dir"],
    ) -> Path:
        """One of the paths, for work that cannot do without it."""
        found: Path | None = getattr(self, key)
        if found is None:
            remedy = f"set it, or pass --config with a harness.yaml that has the key {key}"
            raise HarnessError(f"{variable(key)} is not set", remedy)
        return found

    @property
    def principal(self) -> Principal | None:
        """Whom calls act for where nobody signs in."""
        if self.principal_id is None:
            return None
        name = self.principal_name or self.principal_id
        return Principal(self.principal_id, name, self.principal_kind)

    @property
    def keys(self) -> Keys:
        if self.database_url:
            return required(self.keys_dir)
        return Keys(self.keys_dir or self.path("runs") / "keys")

    @property
    def ledger(self) -> InFiles | InDatabase:
        if self.database_url:
            return InDatabase(self.database_url, self.keys_dir, self.runs)
        return InFiles(self.path("runs"), self.keys)

    @property
    def is_public(self) -> bool:
        """Whether the address that callers use is beyond loopback."""
        return bool(self.harness_url) and not is_loopback(
            urlsplit(self.harness_url or "").hostname or ""
        )

    def operator_token(self) -> str:
        """Shows a server with no issuer that a command can read the deployment's keys."""
        return self.keys.pseudonym("operator")

    def check_in_effect(self) -> None:
        """Raise for a setting that the others would leave with no effect."""
        self._check_identity()
        for key, needed in _NEEDS.items():
            if getattr(self, key) != Settings.model_fields[key].default and not getattr(
                self, needed
            ):
                cause = f"{key} ({variable(key)}) does nothing without {needed}"
                raise HarnessError(cause, "set both, or neither")
        if self.write_crate and self.database_url:
            cause = "write_crate (DD_WRITE_CRATE) does nothing with a database"
            raise HarnessError(cause, "unset it: every run's crate is built when it is asked for")
        least = 2 * self.max_body_bytes
        if "max_reading_bytes" in self.model_fields_set and self.max_reading_bytes < least:
            cause = "max_reading_bytes is less than twice max_body_bytes"
            raise HarnessError(cause, f"raise it to {least}, or lower max_body_bytes")

    def _check_identity(self) -> None:
        audience = self.oidc_client_id or self.oidc_audience
        if self.oidc_issuer and self.principal_id:
            cause = "DD_OIDC_ISSUER and DD_PRINCIPAL_ID are both set"
            raise HarnessError(cause, "callers either sign in or do not, so unset one")
        if self.oidc_issuer and not audience:
            cause = "DD_OIDC_ISSUER is set without an audience"
            raise HarnessError(cause, "set DD_OIDC_CLIENT_ID or DD_OIDC_AUDIENCE")
        if audience and not self.oidc_issuer:
            named = "DD_OIDC_CLIENT_ID" if self.oidc_client_id else "DD_OIDC_AUDIENCE"
            raise HarnessError(f"{named} is set without DD_OIDC_ISSUER", "set both, or neither")


def load_sources(settings: Settings) -> Sources:
    from dd_harness.sources.library import Sources

    cache = settings.path("runs") / "cache"
    try:
        return Sources.load(settings.path("sources"), cache)
    except OSError as error:
        cause = f"cannot be written ({error.strerror})"
        raise ConfigError(cache, None, cause, "check DD_RUNS_DIR") from None


def open_projects(settings: Settings, serving: Reader | None = None) -> Projects:
    """With `serving`, for the running loop, whose connections to the database it shares."""
    from dd_harness.projects.service import Projects
    from dd_harness.projects.storage import DirectoryShelf

    if settings.database_url is None:
        if serving and settings.projects_dir is None:
            raise Refused("not-found", "this harness keeps no projects; set DD_PROJECTS_DIR")
        return Projects(DirectoryShelf(settings.path("projects_dir")))
    shared = getattr(serving, "database", None)
    database = shared or InDatabase(settings.database_url).with_tables()
    from dd_harness.projects.postgres import DatabaseShelf

    return Projects((DatabaseShelf.serving if shared else DatabaseShelf.commanding)(database))


def open_reader(settings: Settings) -> Reader:
    """The ledger, to read, whether or not a server is writing it."""
    return settings.ledger.reader()


def open_store(settings: Settings) -> Store:
    """The ledger, to write. It is begun if there is none, and files are locked until it closes."""
    return settings.ledger.store()


def has_ledger(settings: Settings) -> bool:
    return settings.ledger.exists()
