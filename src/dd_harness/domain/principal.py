"""The party that a call acts for."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from dd_sdk.documents import Json

Kind = Literal["person", "accountable_role", "service"]


@dataclass(frozen=True)
class Principal:
    id: str
    name: str
    kind: Kind = "person"
    assurance: Literal["asserted", "authenticated"] = "asserted"
    tenant: str = ""
    roles: frozenset[str] = frozenset()
    scopes: frozenset[str] = frozenset()
    via: "Principal | None" = None
    """The app that named this principal as its end user."""
    conferred: frozenset[str] = field(default=frozenset(), compare=False, kw_only=True)
    """Those of its roles that only a profile gives it, and that the next one may not."""
    evaluation: str | None = None
    """The evaluation in which this principal is only played."""
    remote: bool = field(default=False, compare=False, kw_only=True)
    """Nobody signed in, and the call may have come from another machine. It holds no role."""

    @property
    def realm(self) -> tuple[str, ...]:
        return (self.tenant, "", self.evaluation) if self.evaluation else (self.tenant,)

    @property
    def key(self) -> tuple[str, ...]:
        """What owns runs and spends budgets. A user whom an app names is that app's own."""
        return (*self.realm, self.via.id, self.id) if self.via else (*self.realm, self.id)

    def acting_for(self) -> Json:
        """How an envelope names this principal."""
        named = {"principal_id": self.id, "name": self.name}
        app = {"via": self.via.acting_for()} if self.via else {}
        return {**named, "principal_kind": self.kind, "assurance": self.assurance, **app}

    def stored(self) -> Json:
        sets = {"roles": sorted(self.roles), "scopes": sorted(self.scopes)}
        stored = {**vars(self), **sets, "via": self.via.stored() if self.via else None}
        if conferred := stored.pop("conferred"):
            stored["conferred"] = sorted(conferred)
        if not self.remote:
            del stored["remote"]
        return stored

    @classmethod
    def restored(cls, stored: Json) -> "Principal":
        sets: Json = {
            name: frozenset(stored.get(name, ())) for name in ("roles", "scopes", "conferred")
        }
        sets["via"] = cls.restored(stored["via"]) if stored.get("via") else None
        return cls(**stored | sets)


class Identity(Protocol):
    """Names the caller of an HTTP request."""

    async def authenticate(self, token: str | None) -> Principal:
        """The holder of a bearer token, or `Refused` with the cause."""

    def security_schemes(self) -> Json:
        """What a card declares, by name, in A2A 1.0's form."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Asserted:
    """Nobody signs in: every call acts for the configured principal."""

    principal: Principal

    async def authenticate(self, token: str | None) -> Principal:
        return self.principal

    def security_schemes(self) -> Json:
        return {}

    async def close(self) -> None:
        """Nothing is open."""
