"""A research project's way to deposit, as an append-only log of events."""
