"""Every namespace, an empty root with only Python and the system's programs in it, and seccomp."""

import os
import shutil
import sys

from ..errors import SandboxError
from ..guest.frames import Message
from . import local
from .jail import WORKSPACE, Jail, Spec


class _Bubblewrap(local.LocalJail):
    def last_words(self) -> str:
        words = super().last_words()
        if words.startswith("bwrap:") and ("permi" in words.lower() or "namespace" in words):
            words += ". This system may not allow user namespaces; see docs/backends.md."
        return words


def launch(spec: Spec) -> tuple[Jail, Message]:
    if sys.platform != "linux":
        raise SandboxError("bubblewrap needs Linux. Use Docker, or WSL on Windows.")
    if not (program := shutil.which("bwrap")):
        raise SandboxError("bwrap is not installed. Install it, for example with: apt install bubblewrap")
    # As process 1, the supervisor cannot be signalled from inside, and all else ends when it does.
    command = [program, "--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
    command += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox"]
    command += ["--proc", "/proc", "--remount-ro", "/proc", "--dev", "/dev"]
    temporary = "/tmp"
    visible = local.visible_paths()
    for folder in (WORKSPACE, temporary, "/dev/shm"):
        command += ["--size", str(spec.disk_backstop), "--tmpfs", folder]
    for path in visible:
        is_link = os.path.islink(path) and os.path.basename(path).startswith("python")
        command += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind", path, path]
    for mount in spec.mounts:
        command += ["--ro-bind", mount.source, f"{WORKSPACE}/{mount.name}"]
        for hidden in mount.hidden:
            target = f"{WORKSPACE}/{mount.name}/{hidden}"
            is_folder = os.path.isdir(os.path.join(mount.source, hidden))
            command += (
                ["--tmpfs", target, "--remount-ro", target]
                if is_folder
                else ["--ro-bind", os.devnull, target]
            )
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORKSPACE, "--", *local.COMMAND]
    config = spec.config(
        site_packages=local.site_packages(),
        socket_families=spec.private_socket_families,
        brokered=True,
        foreign=visible,
    )
    return _Bubblewrap(command, {**spec.environment(), "PATH": local.PATH}, lambda: None), config
