"""Makes the manifest of a proposed release.

Whoever sends a file may tune what the operator has connected, and may connect nothing: addresses,
credentials, paths, commands and code come from the server's own files alone. All of this blocks.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dd_harness.base.config import ConfigFile, M, explain
from dd_harness.base.errors import ConfigError, HarnessError, Refused
from dd_harness.base.files import private_directory, replacing
from dd_harness.build import load_snapshot
from dd_harness.checks.privacy import screen
from dd_harness.conductor.snapshot import Snapshot
from dd_harness.domain.events import Agent
from dd_harness.domain.profile import Policy, Profile, Sentence
from dd_harness.ledger import manifests
from dd_harness.ledger.manifests import LISTS, Manifest, ReleaseFiles
from dd_harness.settings import Settings
from dd_harness.sources.library import file_hash
from dd_harness.sources.pins import SourcesFile
from dd_harness.workflows.agent import Workflow
from dd_harness.workflows.definition import Definition
from dd_sdk.documents import DocumentError, Json, check_contract
from dd_sdk.hashing import canonical

MAX_BYTES = 512 * 2**10

TUNABLE = {
    "agents": frozenset(
        {"timeout_s", "silence_s", "idempotent", "max_concurrency", "grant", "pseudonym"}
        | {"disabled", "max_reply_bytes", "card_refresh_s", "card_grace_s", "retry", "breaker"}
    ),
    "models": frozenset(
        {"model", "system", "timeout_s", "attempt_timeout_s", "retries", "max_reply_bytes"}
        | {"max_output_tokens", "context_tokens", "max_tokens_field", "allow_params", "price"}
    ),
    "tools": frozenset(
        {"timeout_s", "list_timeout_s", "refresh_s", "max_concurrency", "max_reply_bytes"}
    ),
}
"""Listed by what is allowed, so that a key added to those files is closed until it is put here."""

_PLACES = frozenset({"path", "url"})
_NO_KEYS = Policy(api_key="refuse", binary="allow")


class Proposal(BaseModel):
    """Each document that is given takes the place of the base's."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    note: Sentence | None = Field(None, description="What changes, and why.")
    base: Literal["files", "current"] = Field(
        "files", description="The server's files, or the published release if there is one."
    )
    edited_from: str | None = Field(
        None, description="A `policy_digest`. The proposal is refused unless that one is in force."
    )
    profile: Json | None = None
    agents: Json | None = None
    sources: Json | None = None
    models: Json | None = None
    tools: Json | None = None
    workflows: dict[str, Json] | None = Field(None, description="Their documents, by name.")


class Freezer:
    def __init__(
        self, settings: Settings, published: Manifest | None, own: tuple[Agent, ...]
    ) -> None:
        self._own = own
        self._settings = settings
        self._published = published
        self._kept = ReleaseFiles(settings.path("runs"), settings.database_url)
        self.opened: Snapshot | None = None
        """The server's files, if they had to be loaded. The caller closes it."""
        self._originals: dict[str, Path] = {}
        """By the name of its copy, each file of data or code that the server's files name."""

    def freeze(self, proposal: Proposal) -> Manifest:
        """The manifest, still without cards, once all that it names is kept."""
        check_size(proposal.model_dump())
        base = self._published if proposal.base == "current" and self._published else self._files
        parts = base.model_dump(exclude={"cards"})
        if proposal.profile is not None:
            parts["profile"] = _read("profile", proposal.profile, Profile).document
        if proposal.sources is not None:
            parts["sources"] = _pins(proposal.sources)
            for pin in parts["sources"]["sources"]:
                self._check_opens_nothing(pin)
        if proposal.workflows is not None:
            parts["workflows"] = {n: _workflow(n, one) for n, one in proposal.workflows.items()}
        if proposal.agents is not None:
            parts["agents"] = self._tuned("agents", proposal.agents)[0]
        if proposal.tools is not None:
            parts["tools"] = self._tuned("tools", proposal.tools)[0]
        if proposal.models is not None:
            parts["models"], parts["code"] = self._tuned("models", proposal.models)
        manifest = Manifest(**parts)
        check_size(manifest.model_dump())
        _check_no_secrets(manifest)
        self._kept.fetch(manifest.kept)
        for pin in manifest.sources["sources"]:
            self._keep(pin["sha256"], "", f"the source {pin['snapshot_refs'][0]!r}")
        for name, digest in manifest.code.items():
            self._keep(digest, ".py", f"the code of {name!r}")
        self._kept.share(manifest.kept)
        return manifest

    @cached_property
    def _files(self) -> Manifest:
        settings = self._settings
        snapshot = load_snapshot(settings, self._own)  # first, as its errors name file and line
        self.opened = snapshot
        for source in snapshot.sources:
            self._originals[source.pin.sha256] = source.pin.file(settings.path("runs") / "cache")
        files = manifest_of_files(snapshot)
        for name, path in manifests.code_files(files.models, settings.models):
            self._originals[f"{files.code[name]}.py"] = path
        return files

    def _tuned(self, file: str, sent: Json) -> tuple[Json, dict[str, str]]:
        """The sent file and its code. Checked before any model sees it, as those read secrets."""
        document, code = manifests.bare(file, _as_file(file, sent).document), {}
        for entry in document[LISTS[file]]:
            known = self._connected(file, entry)
            if file == "models" and entry["name"] in known.code:
                code[entry["name"]] = known.code[entry["name"]]
        return document, code

    def _connected(self, file: str, entry: Json) -> Manifest:
        """The server's files or the release in force, whichever has the entry's connection."""
        name, cause = entry.get("name"), "is not in the server's own file"
        for known in filter(None, (self._files, self._published)):
            for other in (other for other in known.entries(file) if other["name"] == name):
                keys = (entry.keys() | other.keys()) - TUNABLE[file]
                differing = sorted(key for key in keys if entry.get(key) != other.get(key))
                if not differing:
                    return known
                cause = f"differs from the server's own file in {differing[0][:60]!r}"
        remedy = "only the operator connects the server to something: change that file first"
        raise Refused("forbidden", f"{file}: {repr(name)[:130]} {cause}; {remedy}")

    def _check_opens_nothing(self, pin: Json) -> None:
        """Else evaluating it would show its sender data that is closed to them."""
        what, held = f"the source {pin['snapshot_refs'][0]!r}", False
        for other in (one for one in self._known_pins() if one["sha256"] == pin["sha256"]):
            if _no_wider(pin, other):
                return
            held = True
        if held:
            remedy = "only the operator opens data: change the server's own file first"
            raise Refused("forbidden", f"{what} is sent with other tenants or scope; {remedy}")
        cause = f"the server does not have {what} with the sha256 {pin['sha256']}"
        raise HarnessError(cause, "pin it there first, with `dd-harness source add`")

    def _known_pins(self) -> Iterator[Json]:
        """The files come last, so that they need not load where the release has the pin."""
        if self._published:
            yield from self._published.sources["sources"]
        yield from self._files.sources["sources"]

    def _keep(self, digest: str, suffix: str, what: str) -> None:
        copy = self._kept.directory / f"{digest}{suffix}"
        if copy.is_file() and file_hash(copy) == digest:
            return
        original = self._files and self._originals.get(copy.name)
        if not original:
            cause = f"the server does not have {what} with the sha256 {digest}"
            raise HarnessError(cause, "pin it there first, with `dd-harness source add`")
        try:
            private_directory(copy.parent)
            with original.open("rb") as read, replacing(copy, mode=0o600) as written:
                copied = hashlib.sha256()
                while block := read.read(2**20):
                    copied.update(block)
                    written.write(block)
                if copied.hexdigest() != digest:
                    raise HarnessError(f"{what} changed while it was copied", "try again")
        except OSError as error:
            cause = f"{what} cannot be copied to {copy.parent} ({error.strerror})"
            raise HarnessError(cause, "check rights and space") from None


def manifest_of_files(snapshot: Snapshot) -> Manifest:
    """The files as they were when the snapshot was loaded from them, without cards."""
    workflows = {n: a.document for n, a in snapshot.agents.items() if isinstance(a, Workflow)}
    return Manifest(
        profile=snapshot.profile.document,
        sources=snapshot.sources.document,
        workflows=workflows,
        **snapshot.written,
    )


def check_size(document: Json) -> None:
    try:
        check_contract(document, depth=-8)
    except DocumentError as error:
        raise Refused("invalid-params", f"the release cannot be hashed: {error}") from None
    if (size := len(canonical(document))) > MAX_BYTES:
        raise Refused("too-large", f"the release has {size} bytes; the limit is {MAX_BYTES}")


def _check_no_secrets(manifest: Manifest) -> None:
    for part in ("profile", "sources", "workflows", *LISTS):
        if screen(_NO_KEYS, getattr(manifest, part)).refused:
            cause = f"{part}: something in it looks like a key or a token"
            raise Refused(
                "privacy-refused", f"{cause}, and a release is kept for ever; take it out"
            )


def _pins(sent: Json) -> Json:
    """A sent pin is found by its hash. Its path or URL is the sender's, and is never followed."""
    document = _as_file("sources", sent).document
    if isinstance(listed := document.get("sources"), list):
        nowhere = {"path": "unused", "url": None}
        document["sources"] = [pin | nowhere if isinstance(pin, dict) else pin for pin in listed]
    pins = _read("sources", document, SourcesFile).sources
    bare = (pin.model_dump(mode="json", exclude={*_PLACES}, exclude_defaults=True) for pin in pins)
    return {"sources": list(bare)}


def _no_wider(pin: Json, known: Json) -> bool:
    if known.get("scope") not in (None, pin.get("scope")):
        return False
    tenants, allowed = pin.get("tenants"), known.get("tenants")
    return allowed is None or (tenants is not None and set(tenants) <= set(allowed))


def _workflow(name: str, sent: Json) -> Json:
    try:
        workflow = Workflow(Definition.model_validate(sent))
    except ValueError as error:
        cause = explain(error.errors()[0])[1] if isinstance(error, ValidationError) else error
        raise HarnessError(f"the workflow {name[:128]!r}: {cause}") from None
    if workflow.name != name:
        raise HarnessError(f"the workflow {name[:128]!r} names itself {workflow.name!r}")
    return workflow.document


def _read(name: str, sent: Json, model: type[M]) -> M:
    file = _as_file(name, sent)
    try:
        return file.read(model)
    except ConfigError as error:
        raise manifests.unplaced(error, file.path.parent) from None


def _as_file(name: str, sent: Json) -> ConfigFile:
    """Read as it will be when it is loaded, so that nothing can mean one thing here, one there."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return ConfigFile(manifests.write_document(Path(folder), name, sent))
        except ConfigError as error:
            raise manifests.unplaced(error, Path(folder)) from None
