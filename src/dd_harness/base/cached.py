"""Values that are kept in memory: as long as their object, up to a size, or until an erasure."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
K = TypeVar("K")
V = TypeVar("V")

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


@dataclass
class Latest(Generic[K, V]):
    """The values that were put last, up to `limit` bytes. A thread may `get` at any time."""

    limit: int
    size: int = 0
    _held: OrderedDict[K, tuple[V, int]] = field(default_factory=OrderedDict)

    def get(self, key: K) -> V | None:
        return self._held.get(key, (None, 0))[0]

    def put(self, key: K, value: V, size: int) -> None:
        """One that is over the limit by itself is not kept, and takes no other's place."""
        if size > self.limit:
            self.drop(key)
            return
        self.size += size - self._held.get(key, (None, 0))[1]
        self._held[key] = value, size
        self._held.move_to_end(key)
        while self.size > self.limit:
            self.drop(next(iter(self._held)))

    def drop(self, key: K) -> None:
        self.size -= self._held.pop(key, (None, 0))[1]

    def clear(self) -> None:
        self._held.clear()
        self.size = 0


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
