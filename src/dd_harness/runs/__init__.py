"""The life of a run: its beginning, its call, its record, and who may see it."""
