"""HTTP in and out of the conductor: translation, and no decisions.

`listener` accepts connections, and `http` is what all routes share. The routes are in `a2a`,
`rest`, `grants` and `replicas`. `identity`, `oidc`, `login` and `saved_tokens` sign people in, and
`local_access` applies where nobody does. `logs`, `metrics`, `tracing` and `otlp` are what operators
watch.
"""
