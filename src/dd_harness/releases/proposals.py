"""Proposes a release: makes its manifest, and says what it changes.

Whoever sends a file may tune what the operator has connected, and may connect nothing: addresses,
credentials, paths and code come from the server's own files alone. All of this blocks.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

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
        | {"max_output_tokens", "max_tokens_field", "allow_params", "price"}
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
    profile: Json | None = None
    agents: Json | None = None
    sources: Json | None = None
    models: Json | None = None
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
        listed = {
            file: _bare(file, ConfigFile(path).document if path else {})
            for file, path in (("agents", settings.agents), ("models", settings.models))
        }
        return Manifest(
            profile=snapshot.profile.document,
            sources=snapshot.sources.document,
            code=dict(self._code(listed["models"])),
            workflows={
                n: a.document for n, a in snapshot.agents.items() if isinstance(a, Workflow)
            },
            **listed,
        )

    def _code(self, models: Json) -> Iterator[tuple[str, str]]:
        for target in models["targets"]:
            place = (target.get("callable") or "").rpartition(":")[0]
            if place.endswith(".py") and self._settings.models:
                path = self._settings.models.parent / place
                digest = file_hash(path)
                self._originals[f"{digest}.py"] = path
                yield target["name"], digest

    def _tuned(self, file: str, sent: Json) -> tuple[Json, dict[str, str]]:
        """The sent file and its code. Checked before any model sees it, as those read secrets."""
        document, code = _bare(file, _as_file(file, sent).document), {}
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


def check_size(document: Json) -> None:
    try:
        check_contract(document, depth=-8)
    except DocumentError as error:
        raise Refused("invalid-params", f"the release cannot be hashed: {error}") from None
    if (size := len(canonical(document))) > MAX_BYTES:
        raise Refused("too-large", f"the release has {size} bytes; the limit is {MAX_BYTES}")


def _check_no_secrets(manifest: Manifest) -> None:
    for part in ("profile", "agents", "sources", "models", "workflows"):
        if screen(_NO_KEYS, getattr(manifest, part)).refused:
            cause = f"{part}: something in it looks like a key or a token"
            raise Refused(
                "privacy-refused", f"{cause}, and a release is kept for ever; take it out"
            )


def _bare(file: str, document: Json) -> Json:
    entries = document.get(LISTS[file]) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise HarnessError(f"{file}: {LISTS[file]} should be a list of mappings")
    return manifests.without_queries(document | {LISTS[file]: entries})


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
        workflow = Workflow.restored(sent)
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


MAX_SHOWN = 400

_NOTHING = Manifest(
    profile={"profile_id": "-", "version": "-"},
    agents={},
    sources={"sources": []},
    models={},
    code={},
    workflows={},
)
_VERBS = {"allow": "allows", "deny": "denies", "refer": "refers to a steward"}


def differences(old: Manifest | None, new: Manifest) -> list[str]:
    """Empty only where the two are the same release."""
    before = old or _NOTHING
    profiles = Profile.model_validate(before.profile), Profile.model_validate(new.profile)
    name = f"the profile is {profiles[1].ref}" + (f", not {profiles[0].ref}" if old else "")
    said = [
        *([name] if profiles[0].ref != profiles[1].ref else []),
        *_permissions(*profiles),
        *_controls(*profiles),
        *_agents(before, new),
        *_sources(before, new),
        *_models(before, new),
        *_named("the workflow", before.workflows, new.workflows, lambda _: ""),
    ]
    return said if said or before.hash == new.hash else ["only order or spelling differs"]


def _permissions(old: Profile, new: Profile) -> Iterator[str]:
    for name in {**old.agents, **new.agents}:
        was, now = old.agents.get(name), new.agents.get(name)
        if now is None:
            yield f"{name} is no longer permitted"
            continue
        if was is None:
            yield f"{name} is now permitted to {now.action_class}"
        terms = was or type(now)(action_class=now.action_class)
        yield from _fields(name, terms.model_dump(mode="json"), now.model_dump(mode="json"))
        needed = was is not None and was.action_class in old.actions_requiring_approval
        if needed != (now.action_class in new.actions_requiring_approval):
            yield f"{name} {'no longer' if needed else 'now'} needs approval"
    used = {terms.action_class for terms in new.agents.values()}
    for action in sorted({*old.actions_requiring_approval} ^ {*new.actions_requiring_approval}):
        if action not in used:
            when = "now" if action in new.actions_requiring_approval else "no longer"
            yield f"the action class {action} {when} needs approval"
    for role in {**old.roles, **new.roles}:
        held = old.roles.get(role, ()), new.roles.get(role, ())
        yield from _members(*held, f"has the role {role}")
    yield from _members(old.apps, new.apps, "acts for the users whom it names")


def _controls(old: Profile, new: Profile) -> Iterator[str]:
    was, now = old.model_dump(mode="json"), new.model_dump(mode="json")
    rules = [{rule["id"]: rule for rule in side["rules"]} for side in (was, now)]
    yield from _named("the rule", rules[0], rules[1], _rule)
    if [name for name in rules[0] if name in rules[1]] != [n for n in rules[1] if n in rules[0]]:
        yield f"the rules are now in the order {', '.join(rules[1])}"
    budgets = ([_budget(one) for one in side["budgets"]] for side in (was, now))
    yield from _members(next(budgets), next(budgets), "applies")
    told = {"profile_id", "version", "agents", "actions_requiring_approval", "roles", "apps"}
    rest = [key for key in now if key not in {*told, "rules", "budgets"}]
    yield from _fields("the profile", {k: was[k] for k in rest}, {k: now[k] for k in rest})


def _rule(rule: Json) -> str:
    whom = f" for {', '.join(rule['agents'])}" if rule["agents"] else ""
    observed = ", in observe mode" if rule["mode"] == "observe" else ""
    return f"it {_VERBS[rule['then']]} a {rule['on']}{whom} when {_shown(rule['when'])}{observed}"


def _budget(budget: Json) -> str:
    limits = [f"{budget[unit]} {unit}" for unit in ("calls", "tokens") if budget[unit] is not None]
    limits += [f"{amount} {currency}" for currency, amount in budget["money"].items()]
    whom = f" on {', '.join(budget['agents'])}" if budget["agents"] else ""
    return f"a budget of {' and '.join(limits)} per {budget['per']} and {budget['window']}{whom}"


def _agents(old: Manifest, new: Manifest) -> Iterator[str]:
    yield from _named("the agent", *_entries("agents", old, new), lambda one: f"at {one['url']}")
    for name, card in new.cards.items():
        if (was := old.cards.get(name)) and was != card and name not in new.workflows:
            same = was.version == card.version
            versions = f"still {card.version}" if same else f"{card.version}, not {was.version}"
            yield f"{name} has a new card: its version is {versions}"


def _sources(old: Manifest, new: Manifest) -> Iterator[str]:
    was, now = (
        {ref: pin | {"snapshot_refs": None} for pin in pins for ref in pin["snapshot_refs"]}
        for pins in (old.sources["sources"], new.sources["sources"])
    )
    for ref in now.keys() & was.keys():
        if was[ref]["sha256"] != (digest := now[ref]["sha256"]):
            yield f"the source {ref} has other data ({digest[:12]}, not {was[ref]['sha256'][:12]})"
            was[ref] = was[ref] | {"sha256": digest}
    yield from _named("the source", was, now, lambda pin: f"its sha256 is {pin['sha256'][:12]}")


def _models(old: Manifest, new: Manifest) -> Iterator[str]:
    was, now = (side.models | {LISTS["models"]: None} for side in (old, new))
    yield from _fields("every model target", was, now)
    yield from _named("the model target", *_entries("models", old, new), _target)
    for name, digest in new.code.items():
        if old.code.get(name, digest) != digest:
            yield f"the model target {name} has other code"


def _target(entry: Json) -> str:
    prompt = f", with the system prompt {_shown(entry['system'])}" if entry.get("system") else ""
    return f"{entry.get('callable') or entry['model']}, {entry['boundary']}{prompt}"


def _entries(file: str, old: Manifest, new: Manifest) -> tuple[Json, Json]:
    was, now = ({entry["name"]: entry for entry in side.entries(file)} for side in (old, new))
    return was, now


def _named(
    kind: str, old: Mapping[str, Json], new: Mapping[str, Json], about: Callable[[Json], str]
) -> Iterator[str]:
    for name in {**old, **new}:
        if name not in new:
            yield f"{kind} {name} is removed"
        elif name not in old:
            yield f"{kind} {name} is added: {about(new[name])}".removesuffix(": ")
        else:
            yield from _fields(f"{kind} {name}", old[name], new[name])


def _members(old: Any, new: Any, what: str) -> Iterator[str]:
    yield from (f"{one} no longer {what}" for one in old if one not in new)
    yield from (f"{one} now {what}" for one in new if one not in old)


def _fields(owner: str, old: Json, new: Json, path: str = "") -> Iterator[str]:
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if isinstance(was, list) and isinstance(now, list) and _alike(was, now):
            was, now = ({str(n): item for n, item in enumerate(side)} for side in (was, now))
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _fields(owner, was, now, f"{path}{key}.")
        elif was != now:
            name = "the system prompt" if (path, key) == ("", "system") else f"{path}{key}"
            skipped = _same_start(was, now)
            yield f"{owner}: {name} is now {_shown(now, skipped)}, not {_shown(was, skipped)}"


def _alike(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(isinstance(item, dict) for item in (*old, *new))


def _same_start(old: object, new: object) -> int:
    """How much of two long texts to skip, so that what is shown of them holds the change."""
    if not (isinstance(old, str) and isinstance(new, str)) or max(map(len, (old, new))) < MAX_SHOWN:
        return 0
    pairs = enumerate(zip(old, new, strict=False))
    return max(0, next((n for n, (a, b) in pairs if a != b), min(len(old), len(new))) - 40)


def _shown(value: object, skipped: int = 0) -> str:
    if value is None:
        return "unset"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and skipped:
        value = "…" + value[skipped:]
    is_word = isinstance(value, str) and value.isprintable() and len(value.split(" ")) == 1
    text = str(value) if is_word and value else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_SHOWN else f"{text[:MAX_SHOWN]}… ({len(text)} characters)"
