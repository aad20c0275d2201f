"""The A2A server, for the harness itself and for each agent behind it.

`routes` reads a request into a `context` and hands it to `service`, which answers with `tasks`.
`cards` serves the cards, and `push` sends notifications.
"""
