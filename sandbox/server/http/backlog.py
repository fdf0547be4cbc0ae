"""Bounds the memory that one token's requests hold while they wait or run."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from ..manager import Manager
from ..refusals import TooMany

FACTOR = 16  # a token's backlog holds so many times --request-mb


class Backlog:
    """The bodies of each token's unfinished requests. Use it only on the event loop."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self._sizes = Counter[str]()

    @contextlib.contextmanager
    def holding(self, owner: str, size: int) -> Iterator[None]:
        """Counts a request of so many bytes during the block. Raises TooMany."""
        if self._sizes[owner] + size > FACTOR * self._manager.quotas.request_bytes:
            refusal = TooMany(
                f"This token's unfinished requests fill {FACTOR} times --request-mb. Let some end first."
            )
            self._manager.metrics.count_refusal(owner, refusal)
            raise refusal
        self._sizes[owner] += size
        try:
            yield
        finally:
            self._sizes[owner] -= size
