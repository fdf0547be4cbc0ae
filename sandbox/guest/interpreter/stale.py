"""Finds the user's modules whose files have changed since they were imported."""

import os
import sys
import time
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from ...wire.messages import StaleModules
from .shelter import without_workspace

_CLOCK_TICK_NS = 20_000_000  # a file that is written twice within one may keep its time
_MOST_NAMED = 20


class _Imported:
    """A module's file as it was read."""

    def __init__(self, loader: SourceFileLoader) -> None:
        self.loader, self.path = loader, loader.path
        self._stamp = _stamp_of(self.path)
        self._hash = hash(self.read())

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            return file.read()

    def has_changed(self) -> bool:
        try:
            if (stamp := _stamp_of(self.path)) and stamp == self._stamp:
                return False
            if hash(self.read()) != self._hash:
                return True
        except OSError:  # it is gone, so there is nothing newer to load
            return False
        self._stamp = stamp
        return False


class UserModules:
    """Follows the imports from these folders."""

    def __init__(self, folders: Sequence[str], libraries: Sequence[str]) -> None:
        self._prefixes = tuple(f"{folder}/" for folder in folders)
        self._imports: dict[str, list[_Imported]] = {}
        self._tops: set[str] = set()  # the first part of each name
        get_data, others = SourceFileLoader.get_data, tuple(f"{folder}/" for folder in libraries)

        def note_and_get_data(loader: SourceFileLoader, path: str) -> bytes:
            if (source := str(loader.path)).startswith(self._prefixes) and not source.startswith(others):
                self._note(loader)
            return get_data(loader, path)

        SourceFileLoader.get_data = note_and_get_data  # type: ignore[method-assign,assignment]

    def stale_for(self, source: str, variables: dict[str, Any]) -> StaleModules | None:
        """Returns those that a snippet's imports lead to. Only such a snippet has any file looked at."""
        if not self._tops or not ("reload" in source or self._may_import_one(source)):
            return None
        try:
            return self._find_stale(source, variables)
        except Exception:  # a snippet may have changed anything, and a note must not cost it the session
            return None

    def _find_stale(self, source: str, variables: dict[str, Any]) -> StaleModules | None:
        loaded = {name: each for name in list(self._imports) if (each := self._current(name))}
        if not (changed := {name for name, each in loaded.items() if each.has_changed()}):
            return None
        with without_workspace():
            from .import_graph import reload_order

        order = reload_order(source, variables, {name: each.path for name, each in loaded.items()}, changed)
        paths = [loaded[name].path.removeprefix(self._prefixes[0]) for name in order if name in changed]
        return StaleModules(paths=paths[:_MOST_NAMED], to_reload=order[:_MOST_NAMED]) if paths else None

    def _may_import_one(self, source: str) -> bool:
        return "import" in source and any(top in source for top in list(self._tops))

    def _note(self, loader: SourceFileLoader) -> None:
        """Each import or reload has a new loader, whose first read is the one that counts."""
        name = loader.name
        if any(each.loader is loader for each in self._imports.get(name, ())):
            return
        try:
            imported = _Imported(loader)
        except OSError:  # the import tells of that
            return
        # `runpy` reads the file too, and leaves the module as it is.
        current = self._current(name)
        self._imports[name] = [imported, *([current] if current else [])]
        self._tops.add(name.partition(".")[0])

    def _current(self, name: str) -> _Imported | None:
        loader = getattr(sys.modules.get(name), "__dict__", {}).get("__loader__")
        return next((each for each in self._imports.get(name, ()) if each.loader is loader), None)


def _stamp_of(path: str) -> tuple[int, ...] | None:
    """Returns what changes with the file's content, or None if it is too new for that."""
    status = os.stat(path)
    is_settled = status.st_ctime_ns < time.time_ns() - _CLOCK_TICK_NS
    return (status.st_ino, status.st_size, status.st_ctime_ns) if is_settled else None
