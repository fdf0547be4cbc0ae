"""A root for a guest whose launcher gave it none, and new folders for each fork of a template."""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence

from ...wire.messages import FilesystemConfig, Mount
from . import devices, kernel, namespaces, procfs

_MS_READ_ONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT = 1, 2, 4, 8, 0x20
_MS_BIND = 0x1000
_MS_MOVE = 0x2000
_MS_REC = 0x4000
_MS_PRIVATE = 1 << 18
_READ_ONLY, _NO_SUID, _NO_DEVICES = 1, 2, 4  # mount_setattr's own flags
_MNT_DETACH = 2


def enter_own_root(layout: FilesystemConfig) -> None:
    """Moves this process into a new root that holds only what the sandbox may see.

    Raises:
        OSError: user namespaces are not allowed. The process then still sees the host's root.
    """
    assert layout.own_folder
    namespaces.enter_own_files()
    shown = [path for path in (*(layout.readable or ()), *devices.NODES) if os.path.exists(path)]
    shared = {f"{layout.workspace}/{mount.name}": mount.source for mount in layout.mounts}
    root = os.path.dirname(layout.own_folder)
    with _pinned(shown, shared.values()) as (pins, links):
        links |= {link: target.replace("/proc", procfs.ASIDE) for link, target in devices.LINKS.items()}
        _tmpfs(root, 1 << 20)
        try:
            _show(root, {path: pins[path] for path in shown if path not in links}, links)
            for folder in (procfs.ASIDE, layout.own_folder):
                os.makedirs(root + folder, exist_ok=True)
            _restrict(root, _READ_ONLY | _NO_SUID)
            _bind("/proc", root + procfs.ASIDE)
            _tmpfs(root + layout.own_folder, layout.disk_backstop)
            for folder in layout.writable:
                os.mkdir(root + folder)
            for target, source in shared.items():
                _bind(pins[source], root + target)
                _restrict(root + target, _READ_ONLY | _NO_SUID | _NO_DEVICES)
            os.chdir(root)
            # Moved first, as a process that is merely chrooted may make no further user namespace.
            kernel.call("mount", b".", b"/", None, _MS_MOVE, None)
        except OSError:
            os.chdir("/")
            kernel.call("umount2", os.fsencode(root), _MNT_DETACH)
            raise
    os.chroot(".")  # with no capability and no descriptor outside, there is no way back
    os.chdir("/")
    procfs.root = procfs.ASIDE


def renew_folders(layout: FilesystemConfig) -> None:
    """Covers a template's writable folders with empty ones, and shows again what was shown in them."""
    folders = [layout.own_folder] if layout.own_folder else layout.writable
    covered = [path for path in layout.foreign if path.startswith(tuple(f"{each}/" for each in folders))]
    shared = {f"{layout.workspace}/{mount.name}": mount for mount in layout.mounts}
    with _pinned(covered, shared) as (pins, links):
        for folder in folders:
            _tmpfs(folder, layout.disk_backstop)
        for folder in layout.writable if layout.own_folder else ():
            os.mkdir(folder)
        _show("", {path: pins[path] for path in covered if path not in links}, links)
        for target, mount in shared.items():
            _share(mount, pins[target], target)


def renew_proc() -> None:
    """Mounts a new /proc, for the first process of a namespace. The old one stays beneath, out of reach."""
    flags = _MS_READ_ONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC
    kernel.call("mount", b"proc", b"/proc", b"proc", flags, None)


def is_python_link(path: str) -> bool:
    return os.path.basename(path).startswith("python") and os.path.islink(path)


def resize(folder: str, size: int) -> None:
    """Caps a tmpfs. Raises OSError."""
    flags = _MS_REMOUNT | _MS_NOSUID | _MS_NODEV
    kernel.call("mount", None, os.fsencode(folder), None, flags, b"size=%d" % size)


@contextlib.contextmanager
def _pinned(shown: Sequence[str], shared: Iterable[str]) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Yields a way to each path that outlasts its being covered, and the targets of Python's links."""
    # Python finds its environment by the links that lead to it.
    links = {path: os.readlink(path) for path in shown if is_python_link(path)}
    fds: dict[str, int] = {}
    try:
        for path in {*shown, *shared}:
            fds[path] = os.open(path, os.O_PATH)
        yield {path: f"{procfs.root}/self/fd/{fd}" for path, fd in fds.items()}, links
    finally:
        for fd in fds.values():
            os.close(fd)


def _show(root: str, sources: dict[str, str], links: dict[str, str]) -> None:
    for path, source in sources.items():
        _bind(source, root + path)
    for path, target in links.items():
        os.makedirs(os.path.dirname(root + path), exist_ok=True)
        os.symlink(target, root + path)


def _share(mount: Mount, source: str, target: str) -> None:
    """Shows a mount read-only, with a cover on each of its hidden paths."""
    # A link would need no namespace, but `find`, `grep -r` and `os.walk` would silently pass it by.
    _bind(source, target)
    for hidden in (f"{target}/{name}" for name in mount.hidden):
        if os.path.isdir(hidden):
            _tmpfs(hidden, 4096)
        else:
            _bind(os.devnull, hidden)
    _restrict(target, _READ_ONLY | _NO_SUID | _NO_DEVICES)


def _bind(source: str, target: str) -> None:
    make = os.mkdir if os.path.isdir(source) else os.mknod
    try:
        make(target)
    except FileExistsError:
        pass
    except FileNotFoundError:
        os.makedirs(os.path.dirname(target))
        make(target)
    kernel.call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)


def _tmpfs(target: str, size: int) -> None:
    kernel.call(
        "mount", b"tmpfs", os.fsencode(target), b"tmpfs", _MS_NOSUID | _MS_NODEV, b"mode=700,size=%d" % size
    )


def _restrict(target: str, flags: int) -> None:
    """Sets flags on a tree of mounts, and makes it private.

    Otherwise what the host mounts below it later would appear here, and be writable.
    """
    change = struct.pack("4Q", flags, 0, _MS_PRIVATE, 0)
    path = os.fsencode(target)
    kernel.syscall("mount_setattr", kernel.AT_FDCWD, path, kernel.AT_RECURSIVE, change, len(change))
