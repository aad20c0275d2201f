"""Immutable values, for those that every call makes."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(cls: type[T]) -> type[T]:
    """A dataclass that mypy keeps frozen. `frozen=True` makes one four times as slow to build."""
    return dataclass(unsafe_hash=True)(cls)
