"""A2A as JSON: its shapes, and its dialects. No I/O and no decisions."""
