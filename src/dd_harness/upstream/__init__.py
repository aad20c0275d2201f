"""Clients for what the harness calls: agents, tools and models.

`agents_file` lists the agents, `discovery` finds them, and `a2a` calls them behind a `breaker`;
`local_agent` runs one in this process, and `redaction` removes the secrets that one echoes.
`models_file` lists the model targets, `models` offers them, and `model_apis` sends them a request
for `chat`, `responses` or `embeddings`; `anthropic` translates it, and `model_replies` reads the
reply. `tools_file` lists the MCP servers, `tools` makes agents of their tools, and `mcp` is the
connection to one. All three kinds of client use `credentials` and `oauth`. `entailment` runs the
claims model.
"""
