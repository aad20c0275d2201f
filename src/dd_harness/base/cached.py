"""Values that are kept in memory: for as long as their object, or until an erasure."""

import functools
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """In Python 3.11 a class's instances share a lock, so a large call would hold up all."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


ON_ERASURE: list[Callable[[Collection[str]], None]] = []
"""Each drops what it may hold of those runs. Whatever keeps ids or words between runs has one."""


def forget(runs: Collection[str]) -> None:
    for drop in ON_ERASURE:
        drop(runs)


def until_erasure(size: int) -> Callable[[F], F]:
    """An `lru_cache` that any erasure empties."""

    def caching(function: F) -> F:
        cache = functools.lru_cache(size)(function)
        ON_ERASURE.append(lambda _: cache.cache_clear())
        return cast(F, cache)

    return caching
