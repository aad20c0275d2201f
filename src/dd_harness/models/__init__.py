"""Model targets, which agents call through their grants."""
