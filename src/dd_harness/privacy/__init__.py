"""The privacy gate: personal data and secrets in what leaves, and in what is stored."""
