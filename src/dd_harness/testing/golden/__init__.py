"""Golden traces: scenarios replayed on the real conductor. docs/golden-traces.md describes them."""
