"""Who may use each route. Every module here has `ROWS`, which `test_every_route.py` walks."""

from collections.abc import Callable
from dataclasses import dataclass

ROLES = "auditor", "steward", "publisher", "admin"
NORTH = frozenset({"owner", "colleague", *ROLES})
"""One tenant. `owner` makes things, and like `colleague` has no role."""
SIGNED_IN = NORTH | {"outsider"}
"""`outsider` holds every role, in the tenant south."""
ANYONE = SIGNED_IN | {"nobody"}
OVERSEERS = frozenset({"auditor", "steward"})
READERS = OVERSEERS | {"owner"}
MARK = "Northern secret"
"""Put it in whatever north makes: no answer to the outsider may hold it."""


@dataclass(frozen=True)
class Row:
    """One route, as the application declares it: `Row("GET /runs/{id}", READERS, a_run)`.

    `may` get `status`. The others get 401 without a token, and else 403 or 404. `make` is an async
    function of the test's `World`, and gives the path's parameters for something new of north's;
    the outsider must get for it exactly what an unknown `id` gets. `body` is JSON, or a function
    of the world that gives it. `private` says that the outsider's answer is the same whatever north
    does, which holds of every list and count.
    """

    route: str
    may: frozenset[str] | set[str]
    make: Callable | None = None
    body: object = None
    status: int = 200
    private: bool = False
