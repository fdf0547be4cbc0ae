"""Notices when the host has replaced a path that is covered in a mount.

A cover is a mount on one entry of a folder. When that entry is replaced or removed, Linux drops the cover in
every sandbox, and whatever then has the name can be read there.
"""

import os
import weakref
from collections.abc import Iterator, Sequence

from ..errors import BadShare
from ..text import first_few, printable
from ..wire.messages import Mount

_NAMES_TOLD = 5


class _Entry:
    """What a path leads to now. Raises OSError."""

    def __init__(self, path: str) -> None:
        self._link = ""
        if not hasattr(os, "O_PATH"):  # the usual file systems of macOS and Windows reuse no file's number
            self._status = os.lstat(path)
            return
        # While it is held open, no later file can get its inode's number.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        weakref.finalize(self, os.close, descriptor)
        self._status = os.fstat(descriptor)
        self._link = f"/proc/self/fd/{descriptor}"
        self._target = os.readlink(self._link)

    def is_at(self, path: str) -> bool:
        """Says whether it is still that entry. The same file, removed and linked there again, is not."""
        try:
            is_same_file = os.path.samestat(self._status, os.lstat(path))
        except OSError:
            return False
        return is_same_file and (not self._link or os.readlink(self._link) == self._target)


# Sandboxes with the same mounts share their descriptors, of which a pool would otherwise run out.
_held = weakref.WeakValueDictionary[str, _Entry]()


class Covers:
    """The covered paths of one guest. Make it before the guest is launched. Raises BadShare."""

    def __init__(self, mounts: Sequence[Mount] = ()) -> None:
        self._names = dict(_covered_paths(mounts))  # in the workspace, by the host's paths
        self._entries = {path: entry for path in self._names if (entry := _hold(path))}

    def lost(self) -> str:
        """Lists the paths that have something new and uncovered, or returns "" if there are none."""
        names = [
            name
            for path, name in self._names.items()
            if not ((entry := self._entries.get(path)) and entry.is_at(path)) and os.path.lexists(path)
        ]
        return printable(first_few(names, _NAMES_TOLD))

    def require_in_place(self) -> None:
        if lost := self.lost():
            raise BadShare(f"The host has replaced {lost}, which must first be hidden again. Try again.")

    def inherit(self, earlier: "Covers") -> None:
        """Goes on watching the paths of an earlier guest that are absent now, as they may come back."""
        self._names |= earlier.absent()

    def absent(self) -> dict[str, str]:
        return {path: name for path, name in self._names.items() if not os.path.lexists(path)}


def _covered_paths(mounts: Sequence[Mount]) -> Iterator[tuple[str, str]]:
    """Yields the host's path and the workspace's for all that is hidden, or lies under another mount."""
    for mount in mounts:
        start = f"{mount.name}/"
        substituted = [other.name.removeprefix(start) for other in mounts if other.name.startswith(start)]
        for inner in (*mount.hidden, *substituted):
            yield os.path.join(mount.source, inner), start + inner


def _hold(path: str) -> _Entry | None:
    if (entry := _held.get(path)) and entry.is_at(path):
        return entry
    try:
        entry = _held[path] = _Entry(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadShare(f"Cannot keep {path} hidden: {error.strerror}.") from None
    return entry
