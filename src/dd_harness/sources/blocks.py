"""What a reader of PDF, DOCX or HTML gives."""

from typing import NamedTuple

MAX_CHARACTERS = 2**24


class Block(NamedTuple):
    """A paragraph, a list's item, a table's row or, with a level, a heading."""

    text: str
    level: int = 0
    page: int | None = None
    tight: bool = False
    """It follows the block before with no empty line between them."""
    header: str = ""
    """Of a row: its table's header row."""


class Unreadable(Exception):
    """A cause and a remedy, still without the file's name."""


def too_long() -> Unreadable:
    return Unreadable(f"has over the limit of {MAX_CHARACTERS} characters", "split it")
