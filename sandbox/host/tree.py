"""Looks at and changes a sandbox's files and folders as a command would, following links.

The supervisor follows no link, so this is the work of helpers, which have a command's rights and no more.
A plain path is first tried on the supervisor, which is quicker and does not wait for a running call.
"""

import base64
import contextlib
import errno
import os
import posixpath
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TypeVar

from ..limits import Limits
from ..result import FileStat
from ..wire import messages as wire
from . import helpers, mutations
from .connection import Connection
from .sharing import HostPath
from .workspace import WorkspaceFiles, checked_path

Value = TypeVar("Value")
_MAX_ENTRIES = 100_000
_PIECE = 8 << 20
_MAY_BE_A_LINK = (PermissionError, NotADirectoryError)  # how the supervisor refuses one


class FileTree:
    """The methods of `Sandbox` that use these say what each promises."""

    def __init__(self, connection: Connection, limits: Limits, files: WorkspaceFiles) -> None:
        self._connection = connection
        self._limits = limits
        self._files = files

    def stat(self, path: HostPath) -> FileStat:
        path = self._for_guest(path)
        if _is_plain(path):
            request = wire.ReadFile(path=path, offset=0, size=0)
            try:
                with self._connection.look():
                    size = self._connection.ask_retrying(request, wire.FileData).whole_size
                return FileStat(self._absolute(path), is_dir=False, size=size)
            except IsADirectoryError:
                return FileStat(self._absolute(path), is_dir=True, size=None)
            except OSError as error:
                if error.errno == errno.ENOENT:
                    raise
        said = self._ask(_describe, path, False)
        return _file_stat(self._absolute(path), said)

    def exists(self, path: HostPath) -> bool:
        try:
            self.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    def list_dir(self, path: HostPath) -> list[FileStat]:
        path = self._for_guest(path)
        found = _of_type(dict, self._ask(_describe, path, True, _MAX_ENTRIES))
        return [_file_stat(self._absolute(posixpath.join(path, name)), found[name]) for name in sorted(found)]

    def realpath(self, path: HostPath) -> str:
        return _of_type(str, self._ask(_realpath, self._for_guest(path)))

    def read(self, path: HostPath, head: int | None) -> bytes:
        path = self._for_guest(path)
        if _is_plain(path):
            try:
                return self._files.read(path, head)
            except _MAY_BE_A_LINK:
                pass
        most = self._limits.disk_mb << 20
        end = most + 1 if head is None else head
        data = bytearray()
        with self._connection.turn():
            while True:
                size = min(_PIECE, end - len(data))
                piece = base64.b64decode(_of_type(str, self._ask(_read, path, len(data), size)))[:size]
                data += piece
                if len(piece) < _PIECE:
                    break
        if head is None and len(data) > most:
            raise OSError(errno.EFBIG, f"Larger than disk_mb, {self._limits.disk_mb} MB", path)
        return bytes(data)

    def write(self, path: HostPath, data: bytes) -> None:
        path = self._for_guest(path)
        if _is_plain(path):
            try:
                return self._files.write(path, data)
            except _MAY_BE_A_LINK:
                pass
        self._files.write(self._for_guest(self.realpath(path)), data)

    def make_dir(self, path: HostPath) -> None:
        self._change(_make_dir, self._for_guest(path))

    def remove(self, path: HostPath) -> None:
        if not self._change(_remove, self._for_guest(path)):
            raise ValueError(f"{str(path)!r} is the workspace or holds it, and so cannot be removed.")

    def put(self, source: HostPath, target: HostPath, keeps_source: bool) -> None:
        """Moves or copies."""
        paths = self._for_guest(source), self._for_guest(target)
        staging = f".sandcell-copy-{os.urandom(8).hex()}"
        try:
            is_done = self._change(_put, *paths, keeps_source, staging)
        except OSError as error:
            if isinstance(error, helpers.HelperStopped):
                with contextlib.suppress(OSError):  # it had not come that far
                    self._change(_remove, posixpath.join(posixpath.dirname(paths[1]), staging))
            if error.errno:  # either may be the cause
                error.filename2 = self._absolute(paths[1])
            raise
        if not is_done:
            raise ValueError(f"{str(source)!r} is or holds the workspace or {str(target)!r}.")

    def _for_guest(self, path: HostPath) -> str:
        if not (text := checked_path(path)):
            raise ValueError("The path is empty.")
        return from_workspace(text, self._connection.workspace)

    def _absolute(self, path: str) -> str:
        return str(PurePosixPath(self._connection.workspace, path))  # which keeps each `..`

    def _change(self, function: Callable[..., object], path: str, *arguments: object) -> object:
        return self._ask(function, path, *arguments, change=mutations.edit(path))

    def _ask(
        self,
        function: Callable[..., object],
        path: str,
        *arguments: object,
        change: mutations.Mutation = mutations.HELPER,
    ) -> object:
        try:
            return helpers.run_helper(
                self._connection, self._limits, function, (path, *arguments), in_session=False, change=change
            )
        except OSError as error:
            if error.errno:
                error.filename = self._absolute(path)
            raise


def from_workspace(path: str, workspace: str) -> str:
    """Makes a path in the workspace relative to it, and any other absolute.

    A sandbox may wake or restart before a request reaches it, and on `restricted` its workspace then moves.
    """
    whole = PurePosixPath(workspace, path)  # which keeps each `..`
    return str(whole.relative_to(workspace) if whole.is_relative_to(workspace) else whole)


def _is_plain(path: str) -> bool:
    """Says whether the supervisor may be asked. It takes `link/..` for the folder that holds the link."""
    return ".." not in path.split("/")


def _of_type(kind: type[Value], said: object) -> Value:
    if not isinstance(said, kind):
        raise OSError("The sandbox gave no result.")
    return said


def _file_stat(path: str, said: object) -> FileStat:
    return FileStat(path, is_dir=said == "folder", size=said if isinstance(said, int) else None)


# These run inside the sandbox, where the current folder is the workspace.


def _describe(path: str, lists: bool, most: int = 0) -> object:
    """Gives a regular file's size, "folder" or None; or that for each name in a folder."""
    import errno
    import os
    import stat

    def describe(path: str) -> object:
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_size
        return "folder" if stat.S_ISDIR(status.st_mode) else None

    if not lists:
        return describe(path)
    if len(names := os.listdir(path)) > most:
        raise OSError(errno.E2BIG, f"The folder has more than {most:,} entries")
    return {name: describe(each) if os.path.exists(each := f"{path}/{name}") else None for name in names}


def _realpath(path: str) -> str:
    import os

    return os.path.realpath(path)


def _read(path: str, offset: int, size: int) -> str:
    import binascii
    import errno
    import os
    import stat

    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Is a directory" if code == errno.EISDIR else "Not a regular file")
    with open(path, "rb") as file:
        file.seek(offset)
        return binascii.b2a_base64(file.read(size)).decode()


def _make_dir(path: str) -> None:
    import os

    os.makedirs(path, exist_ok=True)


def _remove(path: str) -> bool:
    import os

    if not os.path.islink(path):
        path = os.path.realpath(path, strict=True)
        if os.path.commonpath([path, os.getcwd()]) == path:
            return False
    folders = []
    pending = [path]  # shutil.rmtree recurses in Python 3.11
    while pending:
        if os.path.isdir(path := pending.pop()) and not os.path.islink(path):
            folders.append(path)
            pending += [f"{path}/{name}" for name in os.listdir(path)]
        else:
            os.remove(path)
    for folder in reversed(folders):
        os.rmdir(folder)
    return True


def _put(source: str, target: str, keeps_source: bool, staging: str) -> bool:
    import errno
    import os
    import shutil
    import stat

    def place_of(path: str) -> str:  # a last link stands for itself
        folder, name = os.path.split(path)
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))

    def copy(top: str) -> list[str]:
        """Copies the source to `top`, and gives the folders in it, parents first, as endings of that path."""
        folders = []
        pending = [""]  # shutil.copytree recurses, and drops each error's number
        while pending:
            mode = os.lstat(source + (ending := pending.pop())).st_mode
            if stat.S_ISDIR(mode):
                os.mkdir(top + ending)
                folders.append(ending)
                pending += [f"{ending}/{name}" for name in os.listdir(source + ending)]
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
                shutil.copy2(source + ending, top + ending, follow_symlinks=False)
            else:
                name = os.path.basename(source) + ending
                raise OSError(errno.EINVAL, f"{name} is a special or hidden file, which cannot be copied")
        return folders

    source, target = place_of(source), place_of(target)
    status = os.lstat(source)
    if any(os.path.commonpath([source, each]) == source for each in (target, os.getcwd())):
        return False
    if os.path.isdir(target) and not os.path.islink(target):
        raise OSError(errno.EISDIR, "The target is a directory")
    if not (keeps_source or os.access(os.path.dirname(source), os.W_OK)):  # before the target is replaced
        raise OSError(errno.EACCES, "The source is in a folder that cannot be changed")
    os.makedirs(folder := os.path.dirname(target), exist_ok=True)
    if not keeps_source:
        if status.st_nlink > 1 and os.path.lexists(target) and os.path.samestat(status, os.lstat(target)):
            os.remove(source)  # a rename would leave both of the file's names
            return True
        try:
            os.rename(source, target)
            return True
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
    os.mkdir(beside := f"{folder}/{staging}", 0o700)  # so that the target changes at once
    try:
        folders = copy(f"{beside}/copy")
        os.rename(f"{beside}/copy", target)
    finally:
        shutil.rmtree(beside)
    for ending in reversed(folders):  # only now, as a read-only folder can be neither filled nor moved
        shutil.copystat(source + ending, target + ending)
    if not keeps_source:
        (shutil.rmtree if folders else os.remove)(source)
    return True
