"""Measures a configuration on frozen cases. docs/evaluation.md describes it."""
