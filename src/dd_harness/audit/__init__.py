"""Answers questions about what is configured and about runs that have ended.

`replay` judges runs again, `export` gives them out, `figures` counts them, `conversations` groups
them, and `source_changes` finds those that cited a changed record. `catalogue` describes the agents
and gates.
"""
