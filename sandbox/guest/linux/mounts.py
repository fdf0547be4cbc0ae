"""A root of its own for a guest whose launcher gave it none. What is not in it cannot even be named."""

import contextlib
import os
import struct

from ...wire.messages import GuestConfig, Mount
from . import devices, kernel, procfs

_CLONE_NEWUSER, _CLONE_NEWNS = 0x10000000, 0x20000
_MS_NOSUID, _MS_NODEV, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 2, 4, 0x20, 0x1000, 0x4000, 1 << 18
_READ_ONLY, _NO_SUID, _NO_DEVICES = 1, 2, 4  # mount_setattr's own flags
_MNT_DETACH = 2


def enter_own_root(config: GuestConfig) -> None:
    """Raises OSError where user namespaces are not allowed, and then still sees the host's root."""
    assert config.own_folder
    _enter_namespaces()
    shown = [path for path in config.readable or () if os.path.exists(path)]
    # Python finds its environment by the links that lead to it.
    links = {path: os.readlink(path) for path in shown if is_python_link(path)}
    links |= {link: target.replace("/proc", procfs.ASIDE) for link, target in devices.LINKS.items()}
    root = os.path.dirname(config.own_folder)
    with contextlib.ExitStack() as stack:

        def pinned(path: str) -> str:
            stack.callback(os.close, fd := os.open(path, os.O_PATH))
            return f"/proc/self/fd/{fd}"

        # Opened first, as the new root may come to cover them.
        sources = {path: pinned(path) for path in (*shown, *devices.NODES) if path not in links}
        shared = [(mount, pinned(mount.source)) for mount in config.mounts]
        _tmpfs(root, 1 << 20)
        try:
            for path, source in sources.items():
                _bind(source, root + path)
            for path, target in links.items():
                os.makedirs(os.path.dirname(root + path), exist_ok=True)
                os.symlink(target, root + path)
            for folder in (procfs.ASIDE, config.own_folder):
                os.makedirs(root + folder, exist_ok=True)
            _restrict(root, _READ_ONLY | _NO_SUID)
            _bind("/proc", root + procfs.ASIDE)
            _tmpfs(root + config.own_folder, config.disk_backstop)
            for folder in config.writable:
                os.mkdir(root + folder)
            for mount, source in shared:
                _share(mount, source, f"{root}{config.workspace}/{mount.name}")
            os.chroot(root)  # with no capability and no descriptor outside, there is no way back
        except OSError:
            kernel.call("umount2", os.fsencode(root), _MNT_DETACH)
            raise
    os.chdir("/")
    procfs.root = procfs.ASIDE


def is_python_link(path: str) -> bool:
    return os.path.basename(path).startswith("python") and os.path.islink(path)


def resize(folder: str, size: int) -> None:
    """Caps a tmpfs. Raises OSError."""
    flags = _MS_REMOUNT | _MS_NOSUID | _MS_NODEV
    kernel.call("mount", None, os.fsencode(folder), None, flags, b"size=%d" % size)


def _enter_namespaces() -> None:
    user, group = os.getuid(), os.getgid()
    kernel.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())


def _share(mount: Mount, source: str, target: str) -> None:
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
    kernel.call("mount", b"tmpfs", os.fsencode(target), b"tmpfs", 0, b"mode=700,size=%d" % size)


def _restrict(target: str, flags: int) -> None:
    """Private too, or what the host mounts below it later would appear here, and be writable."""
    change = struct.pack("4Q", flags, 0, _MS_PRIVATE, 0)
    path = os.fsencode(target)
    kernel.syscall("mount_setattr", kernel.AT_FDCWD, path, kernel.AT_RECURSIVE, change, len(change))
