"""Grants: an agent reads, calls models and delegates through the harness, which so knows."""
