"""Pinned copies of outside records.

`pins` lists them, `library` loads them, and `table` looks records up and searches them. `importing`
makes a new version with the readers `structured`, `tabular`, `workbook` and `chunks`, which get
their text from `decoding`. `documents` runs `pdf`, `word` and `html`, which give `chunks` their
`blocks`.
"""
