"""Writes the host's files so that each is the old one or the new one, wherever a transfer stops."""

import errno
import mmap
import os

from ...wire.messages import LONGEST_PATH, GuestConfig, Piece
from ..linux import processes
from .disk import DiskTracker
from .files import Files, write_at


class _Draft:
    """A file of many pieces, out of sight until its last: on disk with no name, or else in our memory."""

    def __init__(self, first: Piece, place: int | mmap.mmap) -> None:
        self.path = first.path
        self.whole_size = first.whole_size
        self.place = place
        self.size = 0

    def add(self, data: memoryview) -> None:
        if isinstance(self.place, int):
            write_at(self.place, data, self.size)
        else:
            self.place.write(data)
        self.size += len(data)


class Uploads:
    """Takes the pieces of the host's files, and holds back a file of many pieces until it is whole."""

    def __init__(self, files: Files, disk: DiskTracker, config: GuestConfig) -> None:
        self._files = files
        self._disk = disk
        self._config = config
        self._draft: _Draft | None = None

    def whole_path(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._config.workspace, path))

    def write(self, piece: Piece, data: memoryview) -> None:
        """Writes one piece. Raises OSError."""
        if len(os.fsencode(self.whole_path(piece.path))) > LONGEST_PATH:
            raise OSError(errno.ENAMETOOLONG, f"The path is too long: over {LONGEST_PATH:,} bytes")
        if not piece.offset:
            self.drop_draft()
        try:
            self._write(piece, data)
        except PermissionError:
            if piece.mode is None or piece.offset:
                raise
            self._files.make_writable(piece.path)  # an earlier copy may be read-only, as git's objects are
            self._write(piece, data)

    def drop_draft(self) -> None:
        """Frees the room of a transfer that was given up."""
        if draft := self._draft:
            self._draft = None
            if isinstance(draft.place, int):  # memory goes with its last view
                os.close(draft.place)

    def _write(self, piece: Piece, data: memoryview) -> None:
        if not piece.whole_size:
            return self._files.write(piece, data)
        try:
            self._add_to_draft(piece, data)
        except OSError:
            self.drop_draft()
            raise

    def _add_to_draft(self, piece: Piece, data: memoryview) -> None:
        if not piece.offset:
            self._draft = _Draft(piece, self._place_for(piece))
        draft = self._draft
        follows = draft and (draft.path, draft.size) == (piece.path, piece.offset)
        if not (draft and follows and draft.size + len(data) <= draft.whole_size):
            raise OSError(errno.ECANCELED, "The transfer was cut short, and the file is as it was")
        draft.add(data)
        if draft.size < draft.whole_size:
            return
        if isinstance(draft.place, int):
            self._files.put_in_place(draft.place, piece)
        else:
            piece.offset = 0
            self._files.write(piece, memoryview(draft.place))
        self.drop_draft()

    def _place_for(self, first: Piece) -> int | mmap.mmap:
        size = first.whole_size
        room = self._config.disk - self._disk.used
        if not 0 < size <= room + self._disk.cost(self.whole_path(first.path)):
            raise OSError(errno.ENOSPC, "No room")
        if (fd := self._files.open_draft(first.path)) is not None:
            if size <= room:
                return fd
            os.close(fd)
        if size > self._config.memory - processes.memory(processes.descendants(os.getpid()), ()):
            raise OSError(
                errno.ENOMEM,
                "No room for the new file beside the old one, on disk or in memory. "
                "Remove the old one first, or raise disk_mb (--disk-mb)",
            )
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)
        return memory
