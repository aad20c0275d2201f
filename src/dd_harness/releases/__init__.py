"""Releases: frozen configurations that are measured, and published by a second person."""
