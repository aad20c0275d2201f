"""Feedback on runs: ratings, and corrections that become cases once they are verified."""
