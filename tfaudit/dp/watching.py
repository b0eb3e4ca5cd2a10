"""Lets an audit see the steps of a `fit` that a trainer calls. It also loads under Keras 2."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

_watched: list[tuple[set[int], Callable[[], None]]] = []


@contextlib.contextmanager
def watching(variables: Sequence[object], after_step: Callable[[], None]) -> Iterator[None]:
    """For a while, `fit` calls `after_step` whenever it has updated any of these variables."""
    _watched.append((set(map(id, variables)), after_step))
    try:
        yield
    finally:
        _watched.pop()


def watcher_of(variables: Sequence[object]) -> Callable[[], None] | None:
    return next((call for ids, call in _watched if ids.intersection(map(id, variables))), None)
