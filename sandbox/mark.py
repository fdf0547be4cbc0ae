from collections.abc import Callable
from typing import Self


class Mark:
    """A checkpoint of one sandbox, for `Sandbox.rewind`. It lasts until released, or as the sandbox does."""

    def __init__(self, owner: object, number: int, was_busy: bool, release: Callable[[], None]) -> None:
        self.owner = owner  # the channel to the guest that holds it
        self.number = number  # that guest's number for it
        self.was_busy = was_busy  # a thread, a process, a timer or an asyncio task ran, which a rewind ends
        self._release = release
        self.released = False

    def release(self) -> None:
        """Frees its process and its copies of files. Safe to call again."""
        if not self.released:
            self._release()
            self.released = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
