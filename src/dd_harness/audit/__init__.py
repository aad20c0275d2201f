"""Answers questions about what is configured and about runs that have ended.

`replay` judges runs again, `export` gives them out as `signed_rows`, `report` and `figures` count
them, `conversations` groups them, and `source_changes` finds those that cited a changed record.
`report_page` lays a report out. `retention` erases old runs. `catalogue` describes the agents and
gates.
"""
