"""The snippets' text, for tracebacks and `inspect`."""

from io import StringIO
from typing import Any


class Sources:
    """It waits here until something imports `linecache`, which is slow to load."""

    def __init__(self) -> None:
        self.count = 0
        self._cache: dict[str, Any] = {}

    def add(self, source: str) -> str:
        """Returns the snippet's file name."""
        self.count += 1
        self.put(name := f"<snippet {self.count}>", source + "\n")
        return name

    def put(self, name: str, text: str) -> None:
        self._cache[name] = (len(text), None, StringIO(text, newline=None).readlines(), name)

    def text_of(self, name: str) -> str | None:
        return "".join(self._cache[name][2]) if name.startswith("<snippet") and name in self._cache else None

    def hand_to(self, linecache: Any) -> None:
        linecache.cache.update(self._cache)
        self._cache = linecache.cache
