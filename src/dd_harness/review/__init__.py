"""A second person: reviews of what was referred, and exceptions to rules."""
