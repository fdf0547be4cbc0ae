"""Mounts for the restricted backend, in a mount namespace that the supervisor makes for itself.

A link to the folder would need no namespace, but `find`, `grep -r` and `os.walk` would silently pass it by.
"""

import os
import struct

from . import kernel
from .frames import Message

_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x20000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 1 << 18
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_READ_ONLY_NO_SUID_NO_DEVICES = 0b111


def enter(config: Message) -> None:
    """Makes the writable folders on a tmpfs that only this sandbox sees, with the mounts in them."""
    user, group = os.getuid(), os.getgid()
    kernel.call("unshare", _NEW_USER_AND_MOUNT_NAMESPACES)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    kernel.call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    # Opened first, as the tmpfs may come to cover them.
    sources = [os.open(bind["source"], os.O_PATH) for bind in config["binds"]]
    _tmpfs(os.path.dirname(config["workspace"]), config["disk_backstop"])
    for folder in config["writable"]:
        os.mkdir(folder)
    for bind, source, target in zip(config["binds"], sources, config["mounts"], strict=True):
        if os.path.isdir(pinned := f"/proc/self/fd/{source}"):
            os.mkdir(target)
        else:
            os.mknod(target)
        _bind(pinned, target)
        os.close(source)
        for hidden in (f"{target}/{name}" for name in bind["hidden"]):
            if os.path.isdir(hidden):
                _tmpfs(hidden, 4096)
            else:
                _bind(os.devnull, hidden)
        change = struct.pack("4Q", _READ_ONLY_NO_SUID_NO_DEVICES, 0, 0, 0)
        kernel.call(
            "syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), _AT_RECURSIVE, change, len(change)
        )


def _bind(source: str, target: str) -> None:
    kernel.call("mount", os.fsencode(source), os.fsencode(target), None, _BIND | _RECURSIVE, None)


def _tmpfs(target: str, size: int) -> None:
    kernel.call("mount", b"tmpfs", os.fsencode(target), b"tmpfs", 0, b"mode=700,size=%d" % size)
