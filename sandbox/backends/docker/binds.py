"""How a container gets the shared mounts, and as whom it reads them."""

import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ...text import printable
from ..jail import WORKSPACE, NoMounts, Spec

_NOBODY = 65534
_MOUNT_TABLE = "/proc/self/mounts"


class MountUser(NamedTuple):
    user: int
    group: int
    other_groups: tuple[int, ...] = ()


def mounts(spec: Spec) -> list[dict[str, Any]]:
    """The `Mounts` of a container's settings."""
    found: list[dict[str, Any]] = []
    names = {mount.name for mount in spec.mounts}
    for mount in spec.mounts:
        target = f"{WORKSPACE}/{mount.name}"
        # Older engines leave the file systems below a read-only mount writable, so each gets its own.
        for below in ["", *_file_systems_in(mount.source)]:
            if not any(f"{below}/".startswith(f"/{hidden}/") for hidden in mount.hidden):
                found.append({"Type": "bind", "Source": mount.source + below, "Target": target + below})
                found[-1]["BindOptions"] = {"NonRecursive": True}
        for hidden in mount.hidden:
            if f"{mount.name}/{hidden}" in names:  # another mount covers it, and an engine takes only one
                continue
            is_folder = os.path.isdir(os.path.join(mount.source, hidden))
            cover = {"Type": "tmpfs"} if is_folder else {"Type": "bind", "Source": "/dev/null"}
            found.append({**cover, "Target": f"{target}/{hidden}"})
    return [{**each, "ReadOnly": True} for each in found]


def reader(spec: Spec, rootless: bool) -> MountUser:
    """Returns the user that the container runs as.

    That is nobody, or with a mount whoever shared it, unless that is the host's root.
    """
    if spec.mounts and rootless:
        return MountUser(0, 0)  # which is what such an engine calls the ordinary user who runs it
    if not spec.mounts or not hasattr(os, "getuid"):
        return MountUser(_NOBODY, _NOBODY)
    if os.getuid():
        return MountUser(os.getuid(), os.getgid() or _NOBODY, tuple(filter(None, os.getgroups())))
    owner = os.stat(spec.mounts[0].source)
    chosen = MountUser(owner.st_uid, owner.st_gid or _NOBODY) if owner.st_uid else MountUser(_NOBODY, _NOBODY)
    if sys.platform == "linux":  # elsewhere the engine's virtual machine decides who may read
        for mount in spec.mounts:
            _require_open_folders(mount.source, {os.path.join(mount.source, h) for h in mount.hidden}, chosen)
    return chosen


def _require_open_folders(source: str, hidden: set[str], who: MountUser) -> None:
    """Raises if the container's user cannot open a folder.

    Root sees more than the reader, whose walks and globs would pass a closed folder by in silence.
    """
    pending = [source] if os.path.isdir(source) else []  # os.walk recurses in Python 3.11
    while pending:
        with os.scandir(folder := pending.pop()) as found:
            entries = [entry for entry in found if not (entry.path in hidden and entry.is_dir())]
        pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        status = os.stat(folder)
        shift = 6 if status.st_uid == who.user else 3 if status.st_gid == who.group else 0
        if entries and status.st_mode >> shift & 0o5 != 0o5:
            raise NoMounts(
                f"The sandbox's user may not read the mount's folder {printable(folder)}. "
                "Let other users read it, or share it with files= (--file)."
            )


def _file_systems_in(source: str) -> list[str]:
    """Each mount point below a folder, as the rest of its path."""
    table = Path(_MOUNT_TABLE).read_bytes() if sys.platform == "linux" else b""
    escaped = (line.split(b" ")[1] for line in table.split(b"\n") if line)
    points = {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), each)) for each in escaped
    }
    below = (point for point in points if point.startswith(f"{source}/") and os.path.exists(point))
    return sorted(point.removeprefix(source) for point in below)
