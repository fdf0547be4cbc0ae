"""Gets back under the disk limit at the least loss, and says what it took."""

import contextlib
import stat

from ...wire.messages import Cleaned
from .disk import TOO_DEEP, DiskTracker, FileInfo, cost_of
from .files import Files


def undo_overrun(disk: DiskTracker, files: Files, limit: int) -> list[Cleaned]:
    """Removes what is new, and only if that is not enough cuts older files back to the size they had."""
    disk.rescan()  # a write through one name of a file gives no event for its others
    before = dict(disk.entries)
    earlier = dict(disk.earlier)
    # A file that was only renamed looks new, but is the user's.
    old_sizes = {was.inode: was.size for was in earlier.values() if was and was.kind == stat.S_IFREG}
    new: dict[str, int] = {}
    grown: dict[str, int] = {}  # each with the size to go back to
    for path, was in earlier.items():
        if not (entry := before.get(path)):
            continue
        old_size = (
            old_sizes.get(entry.inode, was.size if was else None) if entry.kind == stat.S_IFREG else None
        )
        if disk.cost(path) >= TOO_DEEP:
            with contextlib.suppress(OSError):
                files.remove(path, whole_tree=True)
        elif old_size is None and not was:
            new[path] = disk.cost(path)
        elif old_size is not None and entry.size > old_size:
            grown[path] = old_size
    disk.rescan()

    excess = disk.used - limit
    removable = sum(new.values())
    for path in sorted(grown, key=lambda path: grown[path] - before[path].size):
        if excess > removable:
            with contextlib.suppress(OSError):
                files.truncate(path, grown[path])
                excess -= disk.cost(path) - cost_of(path, before[path]._replace(size=grown[path]))
    _remove_largest(disk, files, list(new), limit)
    # Whatever defeated the above, the limit must hold, or every later call would be stopped for it.
    _remove_largest(disk, files, [path for path in disk.entries if path not in disk.roots], limit)
    return _losses(disk, before, earlier, new)


def _remove_largest(disk: DiskTracker, files: Files, paths: list[str], limit: int) -> None:
    disk.refresh()
    excess = disk.used - limit
    for path in sorted(paths, key=lambda path: (disk.cost(path), len(path)), reverse=True):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            files.remove(path, whole_tree=False)
            excess -= disk.cost(path)
    disk.refresh()


def _losses(
    disk: DiskTracker, before: dict[str, FileInfo], earlier: dict[str, FileInfo | None], new: dict[str, int]
) -> list[Cleaned]:
    if any(cost_of(path, entry) >= TOO_DEEP for path, entry in before.items()):
        # An older file that has vanished may have been moved down there, out of sight.
        before = {path: was for path, was in earlier.items() if was} | before
    losses = []
    for path in sorted(before, key=lambda path: (path in new, -before[path].size, path)):
        now = disk.entries.get(path)
        if before[path].kind != stat.S_IFDIR and (not now or now.size < before[path].size):
            losses.append(Cleaned(path=disk.relative(path)[:300], size=now.size if now else None))
    return losses
