"""The settings for signing callers in."""

from dd_harness.config import Section
from dd_harness.urls import SecureUrl


class OidcOptions(Section):
    oidc_issuer: SecureUrl | None = None
    oidc_client_id: str | None = None
    oidc_audience: str | None = None
    oidc_subject_claim: str = "sub"
    oidc_roles_claim: str | None = None
    oidc_tenant_claim: str | None = None
