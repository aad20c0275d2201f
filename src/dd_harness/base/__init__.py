"""What every other package builds on. Nothing here knows of agents or runs.

`errors` and `problems` say what went wrong, `text` turns bytes into text, `yaml_reader` parses
YAML, and `config` reads it into models. `http` makes outgoing requests, with `urls`, `retry` and
`scrub` beside it, and `webhooks` sends notices. `jobs` runs work in the background, and `room`
keeps large calls out of the others' way. `cached`, `clock`, `files`, `html` and `trace` are
helpers.
"""
