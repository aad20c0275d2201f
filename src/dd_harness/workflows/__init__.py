"""Agents composed in YAML. docs/workflows.md describes them."""
