"""Decides whether a change may loosen a safeguard. A key that is not listed here may."""

from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

from dd_harness.domain.profile import ACTIONS, KINDS, Budget, Rule

Test = Callable[[Any, Any], bool]
"""Takes the old value and the new. Either is `None` where it is unset."""

_LENIENCY = ("deny", "refer", "allow")


def _along(*strictest_first: object) -> Test:
    return lambda was, now: strictest_first.index(now) > strictest_first.index(was)


def _rises(was: Any, now: Any) -> bool:
    """Of a limit, which is lifted when it is unset."""
    return was is not None and (now is None or Decimal(now) > Decimal(was))


def _gains(was: Any, now: Any) -> bool:
    return not set(_listed(now)) <= set(_listed(was))


def _loses(was: Any, now: Any) -> bool:
    return _gains(now, was)


def _widens(was: Any, now: Any) -> bool:
    """Of a list that stands for everything when it is unset."""
    return was is not None and (now is None or _gains(was, now))


def _listed(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [value] if value else []


def _switched_on(was: Any, now: Any) -> bool:
    """Agents' entries hold every value as text."""
    return now is not None and str(now).lower() not in ("false", "no", "off", "n", "f", "0")


def _later(was: Any, now: Any) -> bool:
    return datetime.fromisoformat(now) > datetime.fromisoformat(was)


def _drops_a_guard(was: Any, now: Any) -> bool:
    def enforced(guards: Any) -> list[Any]:
        return [(one["agent"], one["on"]) for one in guards if one["mode"] == "enforce"]

    return _loses(enforced(was), enforced(now))


_BY_TEST: dict[Test, str] = {
    lambda was, now: False: (
        "timeout_s attempt_timeout_s list_timeout_s silence_s max_concurrency max_reply_bytes "
        "card_refresh_s card_grace_s refresh_s retry retries breaker streaming disabled model "
        "system context_tokens max_tokens_field model_call review_expires_s paused_expires_s "
        "origin licence date description"
    ),
    lambda was, now: was is not None: "scope id_pattern",
    lambda was, now: bool(was) and not now: "witnessed review_results review_referrals",
    _switched_on: "grant pseudonym traced idempotent",
    _rises: (
        "max_reads max_model_calls max_tool_calls max_children max_turns max_delegation_depth "
        "approval_expires_s max_age_days max_output_tokens in_a_row denials"
    ),
    lambda was, now: None in (was, now) or now < was: "risk cool_down_s of_last",
    _gains: "models allow_origins forward_headers allow_params",
    _loses: "phone_regions",
    _widens: "sources delegates tenants",
    _drops_a_guard: "guards",
    _along(*reversed(ACTIONS)): " ".join(KINDS),
    lambda was, now: was != "allow" and now != "refuse": "binary",
    _along("withhold", "refer", "mark", "off"): "claims",
    _along("fail", "warn"): "unresolved",
    _along(True, None, False): "enabled",
    lambda was, now: was == "external": "boundary",
    lambda was, now: now is not None: "tools assessor key",
    lambda was, now: was is not None and (now is None or _later(now, was)): "since",
    lambda was, now: was is not None and (now is None or _later(was, now)): "until",
    lambda was, now: (
        _along("enforce", "observe", "off")(was, now) if isinstance(was, str) else _loses(was, now)
    ): "identifiers",  # a mode in an agent's terms, and a list in a pin
}
_TESTS = {key: test for test, keys in _BY_TEST.items() for key in keys.split()}
_GROUPS = ("privacy", "denial_circuit", "effective")
"""Judged by their innermost keys. Anything else is judged by its outermost."""


def loosens(path: tuple[str, ...], was: Any, now: Any) -> bool:
    test = _TESTS.get(path[-1] if path[0] in _GROUPS else path[0])
    return test is None or test(was, now)


def budget_holds(old: Budget, new: Budget) -> bool:
    """Whether `new` stops all that `old` does."""
    limits = [(old.calls, new.calls), (old.tokens, new.tokens)]
    money = [(amount, new.money.get(currency)) for currency, amount in old.money.items()]
    covers = new.agents is None or (old.agents is not None and {*old.agents} <= {*new.agents})
    same = (old.per, old.window) == (new.per, new.window)
    return same and covers and not any(_rises(*pair) for pair in (*limits, *money))


def stops(rule: Rule) -> bool:
    return rule.mode == "enforce" and rule.then != "allow"


def overrides(first: Rule, later: Rule) -> bool:
    """Whether `first`, by deciding before it, can let through what `later` would stop."""
    meet = not (first.agents and later.agents) or not {*first.agents}.isdisjoint(later.agents)
    milder = _LENIENCY.index(first.then) > _LENIENCY.index(later.then)
    return meet and milder and first.on == later.on and first.mode == later.mode == "enforce"


def rule_loosens(key: str, old: Rule, new: Rule) -> bool:
    """Conditions cannot be compared, so any change to that of a rule which stops calls counts."""
    if not stops(old) or key in ("reason", "instead"):
        return False
    if key == "agents":
        return new.agents is not None and (old.agents is None or not {*old.agents} <= {*new.agents})
    if key == "exceptions":
        was, now = old.exceptions, new.exceptions
        return bool(now and (not was or now.max_days > was.max_days or now.max_uses > was.max_uses))
    return key != "then" or _along(*_LENIENCY)(old.then, new.then)
