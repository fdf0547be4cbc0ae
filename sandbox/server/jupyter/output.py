"""Brings a cell's output from its thread to the event loop, with prints that come close together joined."""

import asyncio
import threading
from collections.abc import Callable

from .messages import JsonObject

_GATHER_SECONDS = 0.02


class OutputBatcher:
    def __init__(self, publish: Callable[[str, JsonObject], None]) -> None:
        self._publish = publish
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._pending: list[tuple[str, JsonObject]] = []

    def put(self, kind: str, content: JsonObject) -> None:
        """Queues a message. Any thread may call it."""
        with self._lock:
            is_first = not self._pending
            last_kind, last = ("", {}) if is_first else self._pending[-1]
            if kind == last_kind == "stream" and content["name"] == last["name"]:
                last["text"] += content["text"]
            else:
                self._pending.append((kind, content))
        if is_first and kind != "execute_result":  # the cell ends after that, and waking the loop takes time
            self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self.flush)

    def flush(self) -> None:
        with self._lock:
            pending = self._pending
            self._pending = []
        for kind, content in pending:
            self._publish(kind, content)
