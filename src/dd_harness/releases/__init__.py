"""Evaluation, feedback and releases: a configuration is measured before it goes live.

`runner` takes `cases` through the conductor, `scoring` marks them, and `evaluations` keeps the
`report`, which `report_formats` prints. `feedback` adds cases. A release begins in `proposals`,
passes the `gate`, goes live in `publishing`, and is read back in `history`.
"""
