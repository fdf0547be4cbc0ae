"""Finds the user's modules whose files have changed since they were imported."""

import _imp
import contextlib
import os
import sys
import time
from _weakref import ref
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from ....wire.messages import StaleModules
from ..unpatched import without_workspace

_CLOCK_TICK_NS = 20_000_000  # a file that is written twice within one may keep its time
_MAX_NAMED = 20


class _Imported:
    """A module's file as it was read."""

    def __init__(self, loader: SourceFileLoader, digest: str) -> None:
        self.loader = ref(loader)  # it lives as long as its module
        self.path = str(loader.path)
        self.digest = digest
        self._stamp: tuple[int, ...] | None = None  # of the file when it was last seen to be the same

    def has_changed(self) -> bool:
        try:
            if (stamp := _stamp_of(self.path)) and stamp == self._stamp:
                return False
            if _digest_of(self.path) != self.digest:
                return True
        except OSError:  # it is gone, so there is nothing newer to load
            return False
        self._stamp = stamp
        return False


_imports: dict[str, list[_Imported]] = {}  # by each module's name
_tops: set[str] = set()  # the first part of each name


def follow_imports(folders: Sequence[str], libraries: Sequence[str]) -> None:
    """Notes what is imported from `folders`, but for the `libraries` that lie in them."""
    get_data = SourceFileLoader.get_data
    users, others = (tuple(f"{folder}/" for folder in each) for each in (folders, libraries))

    def note_and_get_data(loader: SourceFileLoader, path: str) -> bytes:
        # Each import or reload has a new loader, whose first read is the one that counts.
        if (source := str(loader.path)).startswith(users) and not source.startswith(others):
            with contextlib.suppress(OSError):  # the import tells of that
                if all(each.loader() is not loader for each in _imports.get(loader.name, ())):
                    _note(loader, _digest_of(source))
        return get_data(loader, path)

    SourceFileLoader.get_data = note_and_get_data  # type: ignore[method-assign,assignment]


def digests() -> dict[str, str]:
    """Returns what each module was read from, for a saved session."""
    return {name: each.digest for name, each in _loaded().items()}


def adopt(saved: Mapping[str, str]) -> None:
    """Takes `digests` for the modules of a saved session, which are made with no file being read."""
    for name, digest in saved.items():
        if isinstance(loader := _loader_of(name), SourceFileLoader):
            _note(loader, digest)


def find(source: str, variables: dict[str, Any], workspace: str) -> StaleModules | None:
    """Returns the changed modules that a snippet's imports lead to. With no import, no file is looked at."""
    if not _tops or not ("reload" in source or ("import" in source and any(map(source.count, list(_tops))))):
        return None
    with contextlib.suppress(Exception):  # a snippet may have changed anything, and this is only a note
        loaded = _loaded()
        if changed := {name for name, each in loaded.items() if each.has_changed()}:
            with without_workspace():
                from .import_graph import reload_order

            order = reload_order(source, variables, {name: loaded[name].path for name in loaded}, changed)
            if paths := [
                loaded[name].path.removeprefix(f"{workspace}/") for name in order if name in changed
            ]:
                return StaleModules(paths=paths[:_MAX_NAMED], to_reload=order[:_MAX_NAMED])
    return None


def _note(loader: SourceFileLoader, digest: str) -> None:
    # An earlier module of this name may stay, as with `runpy`, or come back into `sys.modules`.
    earlier = [each for each in _imports.get(loader.name, ()) if each.loader()]
    _imports[loader.name] = [_Imported(loader, digest), *earlier]
    _tops.add(loader.name.partition(".")[0])


def _loaded() -> dict[str, _Imported]:
    return {name: each for name in list(_imports) if (each := _current(name))}


def _current(name: str) -> _Imported | None:
    loader = _loader_of(name)
    return next((each for each in _imports.get(name, ()) if loader and each.loader() is loader), None)


def _loader_of(name: str) -> object:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__loader__")


def _digest_of(path: str) -> str:
    with open(path, "rb") as file:
        return _imp.source_hash(0, file.read()).hex()  # hashlib is slow to load


def _stamp_of(path: str) -> tuple[int, ...] | None:
    """Returns what changes with the file's content, or None if it is too new for that."""
    status = os.stat(path)
    is_settled = status.st_ctime_ns < time.time_ns() - _CLOCK_TICK_NS
    return (status.st_ino, status.st_size, status.st_ctime_ns) if is_settled else None
