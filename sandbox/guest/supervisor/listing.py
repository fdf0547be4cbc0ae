"""Lists, reads and empties the writable folders for a saved session, many small files to a message."""

import contextlib
import os
import stat
import time
from collections.abc import Sequence

from ...wire import messages as wire
from ..linux import processes
from ..linux.mappings import mapped_files
from ..linux.trees import remove_tree
from .disk import DiskTracker
from .files import Files

_PAGE = 3000  # of paths up to 3,000 bytes, which JSON may make six times as long
_CLOCK_TICK_NS = 20_000_000


def list_tree(
    disk: DiskTracker, config: wire.GuestConfig, request: wire.ListTree
) -> tuple[list[wire.TreeEntry], bool]:
    """Returns the folder's entries whose paths sort after the request's, and whether there are more."""
    disk.refresh()
    if not 0 <= request.root < len(config.writable):
        return [], False
    top = f"{config.writable[request.root]}/"
    start = top + request.after
    settled = time.time_ns() - _CLOCK_TICK_NS
    paths = sorted(path for path in disk.entries if path > start and path.startswith(top))
    if request.root:
        passed_over = _not_saved(top, config)
        paths = [path for path in paths if not f"{path}/".startswith(passed_over)]
    has_files = any(disk.entries[path].kind == stat.S_IFREG for path in paths)
    mapped = mapped_files(each.pid for each in processes.descendants(os.getpid())) if has_files else set()
    entries = []
    for path in paths[:_PAGE]:
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(path)
            entry = wire.TreeEntry(
                path=path.removeprefix(top),
                mode=status.st_mode,
                size=status.st_size,
                modified_ns=status.st_mtime_ns,
            )
            if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                entry.inode = status.st_ino
            if stat.S_ISLNK(status.st_mode):
                entry.target = os.readlink(path)
            elif status.st_ctime_ns < settled and path not in mapped:  # or it could change and look the same
                entry.stamp = (
                    f"{status.st_ino}:{status.st_ctime_ns}:{status.st_size}:{disk.write_closes.get(path)}"
                )
            entries.append(entry)
    return entries, len(paths) > _PAGE


def _not_saved(top: str, config: wire.GuestConfig) -> tuple[str, ...]:
    """Returns what a temporary folder holds that is not the session's: the host's paths, and font lists."""
    shown = (path.removeprefix(top).partition("/")[0] for path in config.foreign if path.startswith(top))
    return tuple(f"{top}{name}/" for name in (*shown, ".cache/matplotlib", ".cache/fontconfig"))


def place_pieces(pieces: Sequence[wire.Piece], config: wire.GuestConfig) -> None:
    """Gives the pieces of a temporary folder their whole path.

    If this sandbox has fewer such folders than the saved one, its last takes the rest.
    """
    for piece in pieces:
        if piece.root > 0:
            top = config.writable[min(piece.root, len(config.writable) - 1)]
            piece.path = f"{top}/{piece.path}"
            piece.same_as = piece.same_as and f"{top}/{piece.same_as}"


def read_pieces(files: Files, request: wire.ReadPieces) -> wire.FileData:
    data = []
    for piece in request.pieces:
        with files.opened_to_read(piece.path) as fd:
            data.append(os.pread(fd, piece.size, piece.offset))
    return wire.FileData(whole_size=0, payload=b"".join(data))


def clear(config: wire.GuestConfig) -> None:
    """Empties the writable folders, but for what the host shows in them. No other process may be running."""
    kept = [
        *(f"{config.workspace}/{mount.name}/" for mount in config.mounts),
        *(f"{p}/" for p in config.foreign),
    ]
    for folder in config.writable:
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | 0o700)
        for entry in list(os.scandir(folder)):
            if not any(path.startswith(f"{entry.path}/") for path in kept):
                (remove_tree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
