"""The routes by which a configuration is proposed, measured, published and rolled back."""

from pydantic import Field
from starlette.routing import BaseRoute

from dd_harness.domain.principal import Principal
from dd_harness.ledger import manifests
from dd_harness.ledger.erasure import Reason
from dd_harness.ledger.listing import Name, Paging
from dd_harness.releases import history
from dd_harness.releases.differences import Account, account
from dd_harness.releases.history import ReleasePage
from dd_harness.releases.proposals import Proposal
from dd_harness.releases.publishing import Evaluated, Publisher, Switched, WholeRelease
from dd_harness.transport import http
from dd_harness.transport.rest.admin import WRITES, Nothing
from dd_harness.transport.rest.operations import Given, Operations

STEWARD = frozenset({"steward"})
PUBLISHER = frozenset({"publisher"})
READERS = STEWARD | PUBLISHER | {"auditor"}

_LOADING = (*WRITES, "release-not-ready", "card-unavailable")


class Against(Given):
    against: Name | None = Field(None, description="A release. Unset: what is in force.")


class Difference(Account):
    release: str


class Publication(Given):
    reason: Reason | None = None


class Rollback(Given):
    reason: Reason
    withdraw: bool = Field(False, strict=True, description="Leave no release published.")


def routes(site: http.Site) -> list[BaseRoute]:
    api, store, one = Operations(site), site.harness.store, "/releases/{id}"
    publisher = Publisher(site.harness, site.settings)

    @api.route("GET", "/releases", "List releases", who=READERS, reply=ReleasePage)
    async def list_releases(caller: Principal, query: Paging) -> ReleasePage:
        """Newest first. Like every release route, it is for the `release_tenant` alone."""
        publisher.admit(caller)
        return await history.page(store, query)

    @api.route(
        "POST",
        "/releases",
        "Propose a release",
        who=STEWARD,
        reply=WholeRelease,
        refuses=(*_LOADING, "privacy-refused"),
    )
    async def propose_release(caller: Principal, body: Proposal) -> WholeRelease:
        """A sent document can name no address, secret, path or code that the server lacks."""
        publisher.admit(caller)
        return await publisher.propose(caller, body)

    @api.route("GET", one, "Read a release", who=READERS, reply=WholeRelease)
    async def get_release(caller: Principal, id: str) -> WholeRelease:
        """Here and below, the id `current` stands for the published release."""
        publisher.admit(caller)
        return await publisher.show(caller, id)

    @api.route("GET", f"{one}/diff", "Say what a release changes", who=READERS, reply=Difference)
    async def diff_release(caller: Principal, id: str, query: Against) -> Difference:
        publisher.admit(caller)
        new = manifests.manifest_in(await history.find(store, id))
        if query.against:
            old = manifests.manifest_in(await history.find(store, query.against))
            return Difference(release=new.id, **vars(account(old, new, old.id)))
        return Difference(release=new.id, **vars(await publisher.changes(new)))

    @api.route(
        "POST",
        f"{one}/evaluate",
        "Evaluate a release",
        who=STEWARD | PUBLISHER,
        reply=Evaluated,
        refuses=(*_LOADING, "overloaded"),
    )
    async def evaluate_release(caller: Principal, id: str, body: Nothing) -> Evaluated:
        """On the deployment's cases, beside the published release. Answers when it has ended."""
        publisher.admit(caller)
        return await publisher.evaluate(caller, id)

    @api.route(
        "POST",
        f"{one}/publish",
        "Publish a release",
        who=PUBLISHER,
        reply=Switched,
        refuses=(*_LOADING, "own-work"),
    )
    async def publish_release(caller: Principal, id: str, body: Publication) -> Switched:
        """Answers once new runs use it."""
        publisher.admit(caller)
        return await publisher.publish(caller, id, body.reason)

    @api.route(
        "POST",
        f"{one}/rollback",
        "Roll the published release back",
        who=PUBLISHER,
        reply=Switched,
        refuses=(*WRITES, "release-not-ready"),
    )
    async def roll_back_release(caller: Principal, id: str, body: Rollback) -> Switched:
        """The id is that of the release to leave, so that asking twice goes back once."""
        publisher.admit(caller)
        return await publisher.roll_back(caller, id, body.reason, body.withdraw)

    return api.routes
