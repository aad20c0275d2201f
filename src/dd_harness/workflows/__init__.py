"""Agents composed in YAML. docs/workflows.md describes them.

`definition` and `graph` read a workflow, and `agent` offers it to the conductor. `engine` runs it,
with `calls`, `critique`, `pools` and `routing`. All that comes from outside passes through the
`journal`: from `effects` in a live run, and from the ledger in `replay`.
"""
