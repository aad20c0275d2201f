"""Says in sentences all that one configuration changes from another, and what of it loosens."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from dd_harness.domain.profile import Budget, Profile, Rule, Terms
from dd_harness.ledger.manifests import LISTS, Manifest
from dd_harness.releases.loosening import budget_holds, loosens, overrides, rule_loosens, stops
from dd_sdk.documents import Json
from dd_sdk.hashing import content_hash

MAX_SHOWN = 400

Said = Iterator[tuple[str, bool]]
"""Sentences, each with whether it may loosen a safeguard."""
Judge = Callable[[tuple[str, ...], Any, Any], bool]

_VERBS = {"allow": "allows", "deny": "denies", "refer": "refers to a steward"}


class Account(BaseModel):
    against: str | None = Field(
        description="The release that it is compared with. Null: the files."
    )
    statements: list[str]
    loosens: list[str] = Field(description="Those of the statements that may loosen a safeguard.")


def account(old: Manifest, new: Manifest, against: str | None) -> Account:
    profiles = Profile.model_validate(old.profile), Profile.model_validate(new.profile)
    said = [
        *_permissions(*profiles),
        *_rules(profiles[0].rules, profiles[1].rules),
        *_controls(*profiles),
        *_listed("agents", "agent", old, new),
        *_listed("tools", "tool server", old, new),
        *_cards(old, new),
        *_sources(old, new),
        *_listed("models", "model target", old, new),
        *_code(old, new),
        *_named("workflow", old.workflows, new.workflows, added=False),
    ]
    if not said and old.hash != new.hash:
        said = [("only the way in which it is written differs", False)]
    flagged = [text for text, looser in said if looser]
    return Account(against=against, statements=[text for text, _ in said], loosens=flagged)


def action_classes(agents: Mapping[str, Terms]) -> dict[str, str]:
    """Of each agent and each of its tools, by what a sentence calls them."""
    classes = {name: terms.action_class for name, terms in agents.items()}
    for name, terms in agents.items():
        classes |= {f"{name}'s tool {tool}": action for tool, action in terms.tools.items()}
    return classes


def _permissions(old: Profile, new: Profile) -> Said:
    gated = old.actions_requiring_approval, new.actions_requiring_approval
    before = action_classes(old.agents)
    if old.ref != new.ref:
        yield f"the profile is {new.ref}, not {old.ref}", False
    for name in {**old.agents, **new.agents}:
        was, now = old.agents.get(name), new.agents.get(name)
        if now is None:
            yield f"{name} is no longer permitted", False
            continue
        if was is None:
            yield f"{name} is now permitted to {now.action_class}", True
        yield from _fields(name, _whole(was or Terms(action_class=now.action_class)), _whole(now))
        for who, action in action_classes({name: now}).items():
            if (needed := before.get(who) in gated[0]) != (action in gated[1]):
                yield f"{who} {'no longer' if needed else 'now'} needs approval", needed
    yield from _members(*gated, "the action class {} {} needs approval", lost=True)
    for role in {**old.roles, **new.roles}:
        held = old.roles.get(role, ()), new.roles.get(role, ())
        oversees = role in ("auditor", "steward")
        yield from _members(*held, "{} {} has the role " + role, gained=True, lost=oversees)
    yield from _members(old.apps, new.apps, "{} {} acts for the users whom it names", gained=True)


def _rules(old: Sequence[Rule], new: Sequence[Rule]) -> Said:
    before, after = ({rule.id: rule for rule in side} for side in (old, new))
    place = {name: position for position, name in enumerate(before)}
    for rule in old:
        if rule.id not in after:
            yield f"the rule {rule.id} is removed: {_rule(rule)}", stops(rule)
    for position, rule in enumerate(new):
        where, was = f"rule {position + 1} of {len(new)}", before.get(rule.id)
        if was is None:
            yield f"the rule {rule.id} is added, as {where}: {_rule(rule)}", False
        else:
            then, now = _whole(was), _whole(rule)
            for key in (key for key in now if now[key] != then[key]):
                text = _change(f"the rule {rule.id}", key, then[key], now[key])
                yield text, rule_loosens(key, was, rule)
        passed = [
            later.id
            for later in new[position + 1 :]
            if overrides(rule, later)
            and not (
                was
                and place.get(later.id, -1) > place[rule.id]
                and overrides(was, before[later.id])
                and (was.when, was.agents, was.then) == (rule.when, rule.agents, rule.then)
            )
        ]
        if passed:
            skipped = f"what it {_VERBS[rule.then]} never reaches {', '.join(passed)}"
            yield f"the rule {rule.id} is {where}, so {skipped}", any(n in before for n in passed)
    if [name for name in before if name in after] != [name for name in after if name in before]:
        yield f"the rules are now in the order {', '.join(after)}", False


def _rule(rule: Rule) -> str:
    whom = f" for {', '.join(rule.agents)}" if rule.agents else ""
    said = [f"it {_VERBS[rule.then]} a {rule.on}{whom} when {_shown(rule.when)}"]
    said += ["in observe mode"] if rule.mode == "observe" else []
    said += [f"with the reason {_shown(rule.reason)}"]
    said += [f"and the advice {_shown(rule.instead)}"] if rule.instead else []
    if ceiling := rule.exceptions:
        said += [f"and admits exceptions of {ceiling.max_days} days and {ceiling.max_uses} uses"]
    return ", ".join(said)


def _controls(old: Profile, new: Profile) -> Said:
    lifted = {
        f"{_budget(one)} no longer applies"
        for one in old.budgets
        if not any(budget_holds(one, other) for other in new.budgets)
    }
    budgets = ([_budget(one) for one in side.budgets] for side in (old, new))
    for text, _ in _members(next(budgets), next(budgets), "{} {} applies"):
        yield text, text in lifted
    told = {"profile_id", "version", "agents", "actions_requiring_approval", "roles", "apps"}
    rest = (
        side.model_dump(mode="json", exclude=told | {"rules", "budgets"}) for side in (old, new)
    )
    yield from _fields("the profile", next(rest), next(rest))


def _budget(budget: Budget) -> str:
    amounts = {"calls": budget.calls, "tokens": budget.tokens, **budget.money}
    limits = [f"{amount} {unit}" for unit, amount in amounts.items() if amount is not None]
    whom = f" on {', '.join(budget.agents)}" if budget.agents else ""
    return f"a budget of {' and '.join(limits)} per {budget.per} and {budget.window}{whom}"


def _listed(file: str, kind: str, old: Manifest, new: Manifest) -> Said:
    shared = (getattr(side, file) | {LISTS[file]: None} for side in (old, new))
    yield from _fields(f"every {kind}", next(shared), next(shared))
    was, now = ({entry["name"]: entry for entry in side.entries(file)} for side in (old, new))
    yield from _named(kind, was, now)
    yield from _order(list(was), list(now), f"the {kind}s are now in the order")


def _cards(old: Manifest, new: Manifest) -> Said:
    for name, card in new.cards.items():
        was = old.cards.get(name)
        if was == card or card.tool or (name in new.workflows and name not in old.cards):
            continue
        if was is None:
            yield f"{name} has the card {card.digest[:12]}, of version {card.version}", False
        elif old.workflows.get(name) == new.workflows.get(name):
            same = was.version == card.version
            version = f"still {card.version}" if same else f"{card.version}, not {was.version}"
            yield f"{name} has a new card: its version is {version} ({card.digest[:12]})", False
    tools = (
        {name: json.loads(card.tool) for name, card in side.cards.items() if card.tool}
        for side in (old, new)
    )
    yield from _named("tool", next(tools), next(tools), judge=lambda *_: True)


def _sources(old: Manifest, new: Manifest) -> Said:
    was, now = (
        {" / ".join(pin["snapshot_refs"]): pin | {"snapshot_refs": None} for pin in pins}
        for pins in (old.sources["sources"], new.sources["sources"])
    )
    for ref, pin in was.items():
        if ref not in now:
            checks = pin.get("identifiers") or pin.get("id_pattern")
            yield f"the source {ref} is removed", bool(checks)
        elif pin["sha256"] != (digest := now[ref]["sha256"]):
            yield (
                f"the source {ref} has other data ({digest[:12]}, not {pin['sha256'][:12]})",
                False,
            )
    kept = {ref: pin | {"sha256": now[ref]["sha256"]} for ref, pin in was.items() if ref in now}
    yield from _named("source", kept, now)
    yield from _order(list(was), list(now), "the sources are now in the order")


def _code(old: Manifest, new: Manifest) -> Said:
    gone = {one["name"] for one in old.entries("models")} - {
        one["name"] for one in new.entries("models")
    }
    for name in {**old.code, **new.code}:
        was, now = old.code.get(name), new.code.get(name)
        if now and now != was:
            yield (
                f"the model target {name} has {'other ' if was else ''}code ({now[:12]})",
                bool(was),
            )
        elif not now and name not in gone:
            yield f"the code of the model target {name} is no longer frozen", True


def _named(
    kind: str,
    old: Mapping[str, Json],
    new: Mapping[str, Json],
    *,
    judge: Judge = loosens,
    added: bool = True,
) -> Said:
    """`added` says whether a new one, which connects the server to something, is flagged."""
    for name in {**old, **new}:
        if name not in new:
            yield f"the {kind} {name} is removed", False
        elif name in old:
            yield from _fields(f"the {kind} {name}", old[name], new[name], judge)
        else:
            given = ((key, one) for key, one in new[name].items() if one is not None)
            about = ", ".join(f"{key} is {_shown(one)}" for key, one in given if key != "name")
            yield f"the {kind} {name} is added: {about}", added


def _members(
    old: Sequence[str], new: Sequence[str], sentence: str, gained: bool = False, lost: bool = False
) -> Said:
    yield from ((sentence.format(one, "no longer"), lost) for one in old if one not in new)
    yield from ((sentence.format(one, "now"), gained) for one in new if one not in old)
    yield from _order(old, new, f"the list for “{sentence.format('…', 'now')}” is in the order")


def _order(old: Sequence[str], new: Sequence[str], what: str) -> Said:
    """Unless it is the old order, with what is new at its end."""
    if [*(one for one in old if one in new), *(one for one in new if one not in old)] != [*new]:
        yield f"{what} {_shown(list(new))}", False


def _fields(
    owner: str, old: Json, new: Json, judge: Judge = loosens, path: tuple[str, ...] = ()
) -> Said:
    for key in {**old, **new}:
        was, now, place = old.get(key), new.get(key), (*path, key)
        if key != "guards" and _alike(was, now):
            was, now = (dict(enumerate(side or ())) for side in (was, now))
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _fields(owner, was, now, judge, place)
        elif _shown(was) != _shown(now):
            name = "the system prompt" if place == ("system",) else ".".join(map(str, place))
            yield _change(owner, name, was, now), judge(place, was, now)


def _change(owner: str, name: str, was: Any, now: Any) -> str:
    skipped = _same_start(was, now)
    return f"{owner}: {name} is now {_shown(now, skipped)}, not {_shown(was, skipped)}"


def _whole(section: BaseModel) -> Json:
    return section.model_dump(mode="json")


def _alike(old: Any, new: Any) -> bool:
    """Two lists of mappings, which can be compared item by item."""
    paired = isinstance(old, list) and isinstance(new, list) and len(old) == len(new)
    return paired and all(isinstance(item, dict) for item in (*old, *new))


def _same_start(old: object, new: object) -> int:
    """How much of two long texts to skip, so that what is shown of them holds the change."""
    if not (isinstance(old, str) and isinstance(new, str)) or max(map(len, (old, new))) < MAX_SHOWN:
        return 0
    pairs = enumerate(zip(old, new, strict=False))
    return max(0, next((n for n, (a, b) in pairs if a != b), min(len(old), len(new))) - 40)


def _shown(value: object, skipped: int = 0) -> str:
    """What is cut short carries a hash of the whole, so that no two values read alike."""
    if value is None:
        return "unset"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and skipped:
        value = "…" + value[skipped:]
    is_word = isinstance(value, str) and value.isprintable() and " " not in value
    bare = is_word and value not in ("", "unset")
    text = str(value) if bare else json.dumps(value, ensure_ascii=False, sort_keys=True)
    if len(text) <= MAX_SHOWN:
        return text
    return f"{text[:MAX_SHOWN]}… ({len(text)} characters, hash {content_hash(text)[:12]})"
