"""The text of the snippets and of the user's modules, for tracebacks, `inspect` and saved sessions."""

from collections.abc import Container, Sequence
from importlib.machinery import SourceFileLoader
from io import StringIO
from typing import Any


class Sources:
    """Keeps each snippet's text, and hands it to `linecache` only once something else has imported that."""

    def __init__(self) -> None:
        self.count = 0
        self._texts: dict[str, str] = {}
        self._cache: dict[str, Any] = {}

    def add(self, source: str) -> str:
        """Keeps a snippet's text, and returns its file name."""
        self.count += 1
        self.put(name := f"<snippet {self.count}>", source + "\n")
        return name

    def put(self, name: str, text: str) -> None:
        if self._texts.get(name) != text:
            self._texts[name] = text
            if name.startswith("<"):
                self._cache[name] = (len(text), None, StringIO(text, newline=None).readlines(), name)

    def text_of(self, name: str) -> str | None:
        return self._texts.get(name)

    def texts(self, but: Container[str] = ()) -> list[tuple[str, str]]:
        return [(name, text) for name, text in list(self._texts.items()) if name not in but]

    def follow_imports(self, folders: Sequence[str]) -> None:
        """Keeps the text of each module that is imported from these folders, as its file may change."""
        read = SourceFileLoader.get_data
        starts = tuple(f"{folder}/" for folder in folders)

        def read_and_keep(loader: SourceFileLoader, path: str) -> bytes:
            data = read(loader, path)
            if isinstance(path, str) and path.endswith(".py") and path.startswith(starts):
                self.put(path, data.decode(errors="replace"))
            return data

        SourceFileLoader.get_data = read_and_keep  # type: ignore[method-assign,assignment]

    def hand_to(self, linecache: Any) -> None:
        linecache.cache.update(self._cache)
        self._cache = linecache.cache
