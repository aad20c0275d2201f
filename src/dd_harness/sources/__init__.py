"""Pinned copies of outside records."""
