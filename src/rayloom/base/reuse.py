"""Doing without reading the same input again, where one command calls several others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")

_kept: ContextVar[dict[str, tuple[object, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    """Inside the block, `reused` keeps the last value of each kind. Whoever changes an input there must `forget`."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def reused(kind: str, key: object, make: Callable[[], Value]) -> Value:
    """`make()`, or what it gave last time if that had an equal `key`. Nobody may change the value."""
    if (kept := _kept.get()) is None:
        return make()
    if kind not in kept or kept[kind][0] != key:
        forget(kind)  # So that both are never in memory.
        kept[kind] = key, make()
    return kept[kind][1]


def forget(*kinds: str) -> None:
    """Without `kinds`, all of them."""
    kept = _kept.get() or {}
    for kind in kinds or list(kept):
        kept.pop(kind, None)
