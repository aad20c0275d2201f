"""Evaluation, feedback and releases: a configuration is measured before it goes live.

`runner` takes `cases` through the conductor within `safeguards`, and `scoring` marks them.
`evaluations` keeps the `report`, which `report_formats` prints. `feedback` adds cases.
A release begins in `proposals`, passes the `gate`, goes live in `publishing`, and is read back in
`history` and `differences`, where `loosening` marks what may let more through.
"""
