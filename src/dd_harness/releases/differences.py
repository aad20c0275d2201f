"""Says in sentences what one release changes from another."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dd_harness.domain.profile import Profile
from dd_harness.ledger.manifests import LISTS, Manifest
from dd_sdk.documents import Json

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
        *_tools(before, new),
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
        if (
            (was := old.cards.get(name))
            and was != card
            and not (card.tool or name in new.workflows)
        ):
            same = was.version == card.version
            versions = f"still {card.version}" if same else f"{card.version}, not {was.version}"
            yield f"{name} has a new card: its version is {versions}"


def _tools(old: Manifest, new: Manifest) -> Iterator[str]:
    def reached(entry: Json) -> str:
        return f"at {entry['url']}" if entry.get("url") else f"it runs {_shown(entry['command'])}"

    yield from _named("the tool server", *_entries("tools", old, new), reached)
    was, now = (
        {name: json.loads(card.tool) for name, card in side.cards.items() if card.tool}
        for side in (old, new)
    )
    yield from _named("the tool", was, now, lambda tool: _shown(tool.get("description", "")))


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
