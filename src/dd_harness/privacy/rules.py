"""What a profile says about personal data and secrets."""

from functools import cached_property
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, model_validator

from dd_harness.config import Section, Words

Action = Literal["allow", "redact", "refuse"]
ACTIONS: tuple[Action, ...] = get_args(Action)
"""From the most lenient to the strictest."""
KINDS = ("email", "phone", "card", "iban", "api_key")
BINARY = "binary"
MAX_REGIONS = 8


def _regions(given: tuple[str, ...]) -> tuple[str, ...]:
    from phonenumbers import SUPPORTED_REGIONS

    for region in given:
        if region.upper() not in SUPPORTED_REGIONS:
            raise ValueError(f"{region!r} is no region; give a two-letter code, such as GB")
    return tuple(region.upper() for region in given)


class Policy(Section):
    """An action for each kind. One action alone stands for all five."""

    email: Action = "allow"
    phone: Action = "allow"
    card: Action = "allow"
    iban: Action = "allow"
    api_key: Action = "allow"
    binary: Action | None = None
    """For a file that is not text, and so cannot be read. Unset: the strictest of the others."""
    phone_regions: Annotated[Words, Field(max_length=MAX_REGIONS), AfterValidator(_regions)] = ()
    """Where a number is a phone number even with no country code, label or usual grouping."""

    @model_validator(mode="before")
    @classmethod
    def _spelt_out(cls, given: Any) -> Any:
        if isinstance(given, dict | Policy):
            return given
        if given not in ACTIONS:
            kinds = ", ".join(KINDS)
            raise ValueError(f"give allow, redact or refuse, or one of them for each of {kinds}")
        return dict.fromkeys(KINDS, given)

    @cached_property
    def actions(self) -> dict[str, Action]:
        """Each kind that is not allowed, with what is done to it."""
        actions: dict[str, Action] = {kind: getattr(self, kind) for kind in KINDS}
        actions[BINARY] = self.binary or max(actions.values(), key=ACTIONS.index)
        return {kind: action for kind, action in actions.items() if action != "allow"}

    def __bool__(self) -> bool:
        return bool(self.actions)


class Privacy(Section):
    external: Policy = Policy()
    """For what goes to an agent or a model target whose boundary is `external`."""
    stored: Policy = Policy()
    """For what is written to the ledger, and so for what is released."""
