"""Every namespace, an empty root with only Python and the system's programs in it, and seccomp."""

import functools
import os
import shutil
import subprocess
import sys

from ..errors import SandboxError
from ..guest.linux import devices
from ..wire.messages import GuestConfig, Mount
from . import local
from .jail import WORKSPACE, Jail, Spec


class _Bubblewrap(local.LocalJail):
    def error_output(self) -> str:
        words = super().error_output()
        if words.startswith("bwrap:") and ("permi" in words.lower() or "namespace" in words):
            words += ". This system may not allow user namespaces; see docs/backends.md."
        return words


def launch(spec: Spec) -> tuple[Jail, GuestConfig]:
    if sys.platform != "linux":
        raise SandboxError("bubblewrap needs Linux. Use Docker, or WSL on Windows.")
    if not (program := shutil.which("bwrap")):
        raise SandboxError("bwrap is not installed. Install it, for example with: apt install bubblewrap")
    visible = local.visible_paths(fetched := local.fetched(spec))
    config = spec.config()
    config.site_packages, config.foreign = [*fetched, *local.site_packages()], visible
    config.socket_families, config.brokered = spec.private_socket_families, True
    config.size_folders = not _can_size(program)

    # As process 1, the supervisor cannot be signalled from inside, and all else ends when it does.
    command = [program, "--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
    if config.size_folders:  # within its own namespaces, and dropped before it starts any process
        command += ["--cap-add", "CAP_SYS_ADMIN"]
    command += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox"]
    command += ["--proc", "/proc", "--remount-ro", "/proc"]
    # Not --dev: it moves on to a second user namespace, from which the folders could not be capped.
    for node in devices.NODES:
        command += ["--dev-bind", node, node]
    for link, target in devices.LINKS.items():
        command += ["--symlink", target, link]
    for folder in config.writable:
        command += [*([] if config.size_folders else ["--size", str(spec.disk_backstop)]), "--tmpfs", folder]
    for path in visible:
        is_link = os.path.islink(path) and os.path.basename(path).startswith("python")
        command += ["--symlink", os.readlink(path), path] if is_link else ["--ro-bind", path, path]
    for mount in spec.mounts:
        command += _shown(mount)
    command += ["--remount-ro", "/", "--chdir", WORKSPACE, "--", *local.COMMAND]
    return _Bubblewrap(command, local.environment(spec, fetched), lambda: None), config


@functools.cache
def _can_size(program: str) -> bool:
    """--size came with 0.7. Options are read in order, so this fails on an older one and starts nothing."""
    trial = [program, "--size", "4096", "--tmpfs", "/tmp", "--version"]
    try:
        return subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, env={}).returncode == 0
    except OSError as error:
        raise SandboxError(f"Cannot start {program}: {error.strerror}.") from None


def _shown(mount: Mount) -> list[str]:
    options = ["--ro-bind", mount.source, f"{WORKSPACE}/{mount.name}"]
    for hidden in mount.hidden:
        target = f"{WORKSPACE}/{mount.name}/{hidden}"
        if os.path.isdir(os.path.join(mount.source, hidden)):
            options += ["--tmpfs", target, "--remount-ro", target]
        else:
            options += ["--ro-bind", os.devnull, target]
    return options
