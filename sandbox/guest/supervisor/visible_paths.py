"""Makes the host's paths look absent, for a sandbox that could not get a root of its own.

Landlock keeps a file from being opened, but `stat` still describes it, and any call's error tells whether
it exists. So the broker walks each path first. Calls that describe a file are then made here, on the very
file that was checked; the others go on to the kernel, where Landlock meets them.
"""

import ctypes
import errno
import os
from collections.abc import Sequence

from ..linux import devices, kernel
from .notifications import Notification

_MAX_LINKS = 40
_STAT_SIZE = {"x86_64": 144, "aarch64": 128}[os.uname().machine]
_STATX_SIZE = 256
_STATFS_SIZE = 120
# For each path of a call: the argument that holds its folder, if any, and its own.
_PLAIN = "access chdir creat execve lstat mkdir mknod open readlink rmdir stat statfs unlink"
_RELATIVE = "execveat faccessat faccessat2 mkdirat mknodat newfstatat openat readlinkat statx unlinkat"
_PATHS: dict[str, list[tuple[int | None, int]]] = {
    **{name: [(None, 0)] for name in _PLAIN.split()},
    **{name: [(0, 1)] for name in _RELATIVE.split()},
    **{name: [(None, 0), (None, 1)] for name in ("link", "rename")},
    **{name: [(0, 1), (2, 3)] for name in ("linkat", "renameat", "renameat2")},
    "symlink": [(None, 1)],
    "symlinkat": [(1, 2)],
}
CALLS = list(_PATHS)
_ALWAYS_FOLLOW = ("access", "chdir", "creat", "execve", "faccessat", "stat", "statfs")
_AT_FLAGS = {"execveat": 4, "faccessat2": 3, "newfstatat": 3, "statx": 2}  # which argument holds them
_DESCRIBING = ("stat", "lstat", "newfstatat", "statx", "statfs", "readlink", "readlinkat")


class VisiblePaths:
    """The paths that a sandbox may know of, and the folders and links on the way to them."""

    def __init__(self, visible: Sequence[str]) -> None:
        self._roots: tuple[str, ...] = ()
        self._ancestors = {"/", "/proc", "/dev", *devices.LINKS}
        for path in visible:
            self._add(path)

    def decide(self, name: str, call: Notification) -> int | None:
        """Returns the call's result, or None to let the kernel go on. Raises OSError for a hidden path."""
        follow = _follows(name, call)
        for folder_at, path_at in _PATHS[name]:
            folder = kernel.AT_FDCWD if folder_at is None else call.int_at(folder_at)
            path = call.path_at(path_at)
            place, is_link = self.resolve(call, folder, path, follow)
        if name not in _DESCRIBING:
            return None
        if not path and not (name in _AT_FLAGS and call.int_at(_AT_FLAGS[name]) & kernel.AT_EMPTY_PATH):
            raise OSError(errno.ENOENT, "")
        try:
            fd = os.open(place, os.O_PATH | (0 if is_link else os.O_NOFOLLOW))
        except FileNotFoundError:
            raise OSError(errno.ENOENT if path else errno.EBADF, "") from None
        try:  # a folder on the way may have been swapped for a link meanwhile
            found = os.readlink(f"/dev/fd/{fd}")
            if found.startswith("/") and not self._shows(found.removesuffix(" (deleted)"), call.caller):
                raise OSError(errno.ENOENT, "")
            return _describe(name, call, fd, call.arguments[path_at + 1 :])
        finally:
            os.close(fd)

    def resolve(self, call: Notification, folder: int, path: str, follow: bool) -> tuple[str, bool]:
        """Returns where `path` leads, and whether that is a descriptor's link. Raises OSError if hidden."""
        if not path:
            return call.link_to(folder), True
        own = f"/proc/{call.caller}"
        place = "" if path.startswith("/") else os.readlink(call.link_to(folder)).rstrip("/")
        steps = path.split("/")[::-1]
        links = 0
        while steps:
            step = steps.pop()
            if step in ("", ".", ".."):
                if place and not os.path.isdir(place):  # the kernel gets no further either
                    return f"{place}/.", False
                place = place.rpartition("/")[0] if step == ".." else place
                continue
            here = f"{place}/{step}"
            if here == "/proc/self" and steps[-1:] == ["fd"]:  # the rest of it is closed, so it looks absent
                here = own
            elif not self._shows(here, call.caller):
                raise OSError(errno.ENOENT, "")
            if (steps or follow) and (target := _link_target(here)):
                if place == f"{own}/fd" and not steps:
                    return here, True
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, "")
                steps += target.split("/")[::-1]
                here = "" if target.startswith("/") else place
            place = here
        return place or "/", False

    def _shows(self, path: str, caller: int) -> bool:
        return path in self._ancestors or f"{path}/".startswith((*self._roots, f"/proc/{caller}/fd/"))

    def _add(self, path: str) -> None:
        """Makes a path visible, with each folder and link on the way to it."""
        self._roots += (f"{os.path.realpath(path)}/",)
        pending = [path]
        while pending:
            folder, name = os.path.split(pending.pop())
            place = os.path.normpath(os.path.join(os.path.realpath(folder), name))
            if folder != "/":
                pending.append(folder)
            if place not in self._ancestors and (target := _link_target(place)):
                pending.append(os.path.join(os.path.dirname(place), target))
            self._ancestors.add(place)


def _link_target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _follows(name: str, call: Notification) -> bool:
    if name in ("open", "openat"):
        flags = call.int_at(1 if name == "open" else 2)
        only_new = os.O_CREAT | os.O_EXCL
        return not flags & os.O_NOFOLLOW and flags & only_new != only_new
    if name == "linkat":
        return bool(call.int_at(4) & kernel.AT_SYMLINK_FOLLOW)
    if name in _AT_FLAGS:
        return not call.int_at(_AT_FLAGS[name]) & kernel.AT_SYMLINK_NOFOLLOW
    return name in _ALWAYS_FOLLOW


def _describe(name: str, call: Notification, fd: int, rest: list[int]) -> int:
    """Carries out a `stat` or `readlink` on `fd` for the caller. `rest` has its arguments after the path."""
    if name.startswith("readlink"):
        try:
            target = os.readlink(b"", dir_fd=fd)[: rest[1]]
        except FileNotFoundError:  # how the kernel says, of a descriptor, that it is no link
            raise OSError(errno.EINVAL, "") from None
        call.write(rest[0], target)
        return len(target)
    facts = ctypes.create_string_buffer(_STATX_SIZE)
    if name == "statx":
        kernel.syscall("statx", fd, b"", kernel.AT_EMPTY_PATH, rest[1], facts)
        call.write(rest[2], facts.raw)
    elif name == "statfs":
        kernel.syscall("fstatfs", fd, facts)
        call.write(rest[0], facts.raw[:_STATFS_SIZE])
    else:
        kernel.syscall("fstat", fd, facts)
        call.write(rest[0], facts.raw[:_STAT_SIZE])
    return 0
