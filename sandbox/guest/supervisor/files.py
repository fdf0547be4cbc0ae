"""Reads and writes files for the host. No link that a snippet made is ever followed."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator, Sequence

from ...wire.messages import Piece
from ..linux.trees import remove_tree

MAX_LISTED = 100_000
_NO_LINK_NO_WAIT = os.O_NOFOLLOW | os.O_NONBLOCK  # opening a pipe would otherwise wait


class Files:
    """Opens each path a step at a time, and only within the writable folders and the mounts."""

    def __init__(self, workspace: str, writable: Sequence[str], mounts: Sequence[str]) -> None:
        self._workspace = workspace
        self._writable = writable
        self._mounts = mounts

    def read(self, path: str, offset: int, size: int) -> tuple[bytes, int]:
        """Returns a piece of a file, and the size of the whole."""
        with self._open(path, os.O_RDONLY, writing=False) as fd:
            return os.pread(fd, size, offset), os.fstat(fd).st_size

    @contextlib.contextmanager
    def opened_to_read(self, path: str) -> Iterator[int]:
        """Opens a regular file for reading, even if its mode forbids that."""
        path = os.path.join(self._workspace, path)
        fd = -1
        with contextlib.suppress(OSError):  # quicker than a step at a time: open it, then see where it lies
            fd = os.open(path, os.O_RDONLY | _NO_LINK_NO_WAIT)
        if fd >= 0 and not (
            os.readlink(f"/dev/fd/{fd}") == path
            and self._is_writable(path)
            and stat.S_ISREG(os.fstat(fd).st_mode)
        ):
            os.close(fd)
            fd = -1
        if fd < 0:
            with self._open(path, os.O_PATH, writing=False) as pinned, _with_permission(pinned, stat.S_IRUSR):
                fd = os.open(f"/dev/fd/{pinned}", os.O_RDONLY)
        try:
            yield fd
        finally:
            os.close(fd)

    def write(self, piece: Piece, data: memoryview) -> None:
        if piece.target is not None:
            with self._parent(piece.path, writing=True) as (folder, name):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                os.symlink(piece.target, name, dir_fd=folder)
                os.utime(
                    name, ns=(piece.accessed_ns, piece.modified_ns), dir_fd=folder, follow_symlinks=False
                )
            return
        if piece.same_as is not None:
            return self._link(piece.same_as, piece.path)
        if piece.is_folder or piece.offset:
            flags = os.O_DIRECTORY if piece.is_folder else os.O_WRONLY | os.O_CREAT
            with self._open(piece.path, flags) as fd:
                write_at(fd, data, piece.offset)
                _stamp(fd, piece)
            return
        try:
            self._make(piece, data)
        except FileExistsError:
            with self._open(piece.path, os.O_WRONLY) as fd:
                _overwrite(fd, data)
                _stamp(fd, piece)

    def open_draft(self, path: str) -> int | None:
        """Opens a file with no name, for `put_in_place`. None if only writing in place would do."""
        old = None
        with contextlib.suppress(FileNotFoundError), self._open(path, os.O_WRONLY) as fd:
            old = os.fstat(fd)
        if old and old.st_nlink > 1:  # its other names must get the new content too
            return None
        with self._parent(path, writing=True) as (folder, _):
            try:
                draft = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o644, dir_fd=folder)
            except OSError:  # the file system has no such files, or the folder is read-only
                return None
        if old:
            os.fchmod(draft, stat.S_IMODE(old.st_mode))
        return draft

    def put_in_place(self, draft: int, last: Piece) -> None:
        """Gives a draft its name, in place of any file that has it."""
        _stamp(draft, last)
        with self._parent(last.path, writing=True) as (folder, name):
            passing = f".sandcell-{os.urandom(8).hex()}"  # a link cannot replace a file
            os.link(f"/dev/fd/{draft}", passing, dst_dir_fd=folder)
            try:
                os.rename(passing, name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(passing, dir_fd=folder)
                raise

    def make_writable(self, path: str) -> None:
        """Lets the owner write to a regular file. Does nothing to anything else."""
        with contextlib.suppress(OSError), self._open(path, os.O_PATH) as fd:
            os.chmod(f"/dev/fd/{fd}", stat.S_IMODE(os.fstat(fd).st_mode) | stat.S_IWUSR)

    def truncate(self, path: str, size: int) -> None:
        """Cuts a file to `size`, even if it is read-only."""
        with self._open(path, os.O_PATH) as fd, _with_permission(fd, stat.S_IWUSR):
            os.truncate(f"/dev/fd/{fd}", size)

    def remove(self, path: str, whole_tree: bool) -> None:
        """Removes a file or a folder, even from a folder that is read-only."""
        with self._parent(path, writing=True) as (folder, name), _with_permission(folder, stat.S_IWUSR):
            status = os.lstat(name, dir_fd=folder)
            if stat.S_ISDIR(status.st_mode):
                return remove_tree(name, folder) if whole_tree else os.rmdir(name, dir_fd=folder)
            if status.st_nlink == 1:
                with contextlib.suppress(OSError):
                    self.truncate(path, 0)  # frees the space even if a variable holds the file open
            os.unlink(name, dir_fd=folder)

    def listing(self) -> dict[str, int]:
        return dict(itertools.islice(self._walk(), MAX_LISTED))

    def _link(self, existing: str, path: str) -> None:
        with (
            self._parent(existing, writing=True) as (its_folder, its_name),
            self._parent(path, writing=True) as (folder, name),
        ):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            os.link(its_name, name, src_dir_fd=its_folder, dst_dir_fd=folder, follow_symlinks=False)

    def _is_writable(self, path: str) -> bool:
        return any(path.startswith(f"{root}/") for root in self._writable)

    def _make(self, piece: Piece, data: memoryview) -> None:
        with self._open(piece.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            try:
                write_at(fd, data, 0)
            except OSError:
                self.remove(piece.path, whole_tree=False)
                raise
            _stamp(fd, piece)

    def _walk(self) -> Iterator[tuple[str, int]]:
        """Yields each regular file and its size. It avoids os.walk, which recurses in Python 3.11."""
        pending = [self._workspace]
        while pending:
            folder = pending.pop()
            folders = []
            names = []
            with contextlib.suppress(OSError):
                names = sorted(os.listdir(folder))
            for path in (f"{folder}/{name}" for name in names):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := os.lstat(path)).st_mode):
                        yield path[len(self._workspace) + 1 :], status.st_size
                    elif stat.S_ISDIR(status.st_mode):
                        folders.append(path)
            pending += reversed(folders)

    @contextlib.contextmanager
    def _open(self, path: str, flags: int, writing: bool = True) -> Iterator[int]:
        with self._parent(path, writing) as (folder, name):
            if flags == os.O_DIRECTORY:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            fd = os.open(name, flags | _NO_LINK_NO_WAIT, 0o644, dir_fd=folder)
        try:
            mode = os.fstat(fd).st_mode
            if flags != os.O_DIRECTORY and not stat.S_ISREG(mode):
                raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "Not a regular file")
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def _parent(self, path: str, writing: bool) -> Iterator[tuple[int, str]]:
        """Opens the folder that holds `path`, following no link. Yields it and the path's last part."""
        path = os.path.normpath(os.path.join(self._workspace, path))
        root = next((r for r in (*self._mounts, *self._writable) if f"{path}/".startswith(f"{r}/")), None)
        if root is None:
            raise OSError(errno.EACCES, "Outside the workspace")
        if writing and root in self._mounts:
            raise OSError(errno.EACCES, "A mount is read-only")
        # The root is named by its whole path, which the host chose.
        *folders, name = [root, *path[len(root) :].split("/")[1:]]
        folder = os.open(self._workspace, os.O_DIRECTORY)
        try:
            for step in folders:
                outer = folder
                folder = _open_folder(step, folder, make=writing)
                os.close(outer)
            yield folder, name
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise OSError(errno.EACCES, "A symbolic link is never followed") from None
            raise
        finally:
            os.close(folder)


def _open_folder(name: str, parent: int, make: bool) -> int:
    try:
        return os.open(name, os.O_DIRECTORY | _NO_LINK_NO_WAIT, dir_fd=parent)
    except FileNotFoundError:
        if not make or os.path.isabs(name):
            raise
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    return os.open(name, os.O_DIRECTORY | _NO_LINK_NO_WAIT, dir_fd=parent)


def write_at(fd: int, data: memoryview, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)


def _overwrite(fd: int, data: memoryview) -> None:
    """Replaces a file's content. It claims the room first, so a full disk leaves the old content whole."""
    old_size = os.fstat(fd).st_size
    try:
        if data:
            os.posix_fallocate(fd, 0, len(data))
    except OSError:
        os.ftruncate(fd, old_size)
        raise
    write_at(fd, data, 0)
    os.ftruncate(fd, len(data))


def _stamp(fd: int, piece: Piece) -> None:
    if piece.mode is not None:
        os.fchmod(fd, piece.mode)
        os.utime(fd, ns=(piece.accessed_ns, piece.modified_ns))


@contextlib.contextmanager
def _with_permission(fd: int, right: int) -> Iterator[None]:
    mode = stat.S_IMODE(os.fstat(fd).st_mode)
    pinned = f"/dev/fd/{fd}"
    if mode & right:
        yield
        return
    os.chmod(pinned, mode | right)
    try:
        yield
    finally:
        os.chmod(pinned, mode)
