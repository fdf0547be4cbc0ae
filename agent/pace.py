"""Spaces out work that has to read all of a growing text, or each new token would cost more than the last."""

import contextlib
import time
from collections.abc import Iterator

_UNNOTICED = 0.0005  # seconds


class Pace:
    """Says when work is due: quick work always, and slow work for a tenth of the time."""

    def __init__(self) -> None:
        self._not_before = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._not_before

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        cost = time.thread_time() - started
        self._not_before = time.monotonic() + 9 * cost if cost > _UNNOTICED else 0
