"""Chooses how callers are identified: by an OpenID Connect issuer, or as one named principal."""

from dd_harness.base.errors import HarnessError
from dd_harness.domain.principal import Asserted, Identity
from dd_harness.settings import Settings


def build_identity(settings: Settings) -> Identity:
    if settings.oidc_issuer:
        from dd_harness.transport.oidc import Oidc  # joserfc is slow to import

        return Oidc(settings)
    if settings.principal is None:
        remedy = (
            "set DD_OIDC_ISSUER for callers to sign in, or DD_PRINCIPAL_ID to act for one party"
        )
        raise HarnessError("calls would act for nobody", remedy)
    return Asserted(settings.principal)
