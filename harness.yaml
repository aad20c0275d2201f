# Paths are relative to this file. An environment variable wins over its key here.
profile: profiles/default.yaml
agents: agents.yaml
sources: sources.yaml
workflows: workflows
runs: runs
projects_dir: projects
repositories_dir: repositories
evals_dir: evals
release_dataset: evals/licence-advisor.jsonl

# Nobody signs in, so every call acts for this party. Before the server leaves loopback, replace
# these two lines with oidc_issuer and oidc_client_id, or add trusted_network: true.
principal_id: urn:example:researcher
principal_name: Example researcher
