"""Every namespace, an empty root with only Python and the system's programs in it, and seccomp."""

import functools
import logging
import os
import shutil
import subprocess
import sys

from ...errors import CannotStart
from ...guest.linux import devices
from ...wire.messages import GuestConfig, Mount
from ..booting import boot
from ..jail import WORKSPACE, Jail, Spec
from . import host_python

_nests: dict[str, bool] = {}  # whether what each program starts may make namespaces of its own


def launch(spec: Spec) -> tuple[Jail, GuestConfig]:
    if sys.platform != "linux":
        raise CannotStart("bubblewrap needs Linux. Use Docker, or WSL on Windows.")
    from . import templates
    from .processes import StartedJail

    if not (program := shutil.which("bwrap")):
        raise CannotStart("bwrap is not installed. Install it, for example with: apt install bubblewrap")
    config = spec.config()
    config.foreign = host_python.add_packages(config, spec, "bubblewrap")
    config.socket_families = spec.private_socket_families
    config.brokered = True
    environment = host_python.environment(spec)
    if _nests.get(program, True):
        try:
            forked, _ = templates.fork([program, *_for_a_template(config)], environment, config, spec)
        except templates.NoBoundary as error:  # as under Ubuntu's AppArmor profile
            logging.getLogger("sandcell").debug("Starting bwrap for each sandbox. %s", error)
            _nests.setdefault(program, False)
        else:
            _nests[program] = True
            forked.confine(config)
            return forked, config
    config.size_folders = not _can_size(program)
    boot(jail := StartedJail([program, *_for_one_sandbox(config)], environment))
    jail.confine(config)
    return jail, config


def _for_a_template(config: GuestConfig) -> list[str]:
    """Returns bwrap's options for a template.

    Each fork makes the rest: its processes, its /proc, its folders, and the covers on secrets.
    """
    # With a namespace for its processes, the template's death would be that of all its sandboxes.
    options = ["--unshare-ipc", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
    # The kernel mounts a new /proc only where an old one is in full view.
    options += ["--bind", "/proc", "/proc", *_root(config, [])]
    for mount in config.mounts:
        options += ["--ro-bind", mount.source, f"{WORKSPACE}/{mount.name}"]
    return [*options, "--remount-ro", "/", "--chdir", "/", "--", *host_python.COMMAND]


def _for_one_sandbox(config: GuestConfig) -> list[str]:
    # As process 1, the supervisor cannot be signalled from inside, and all else ends when it does.
    options = ["--unshare-all", "--as-pid-1", "--proc", "/proc", "--remount-ro", "/proc"]
    options += _root(config, [] if config.size_folders else ["--size", str(config.disk_backstop)])
    if config.size_folders:  # within its own namespaces, and dropped before it starts any process
        options += ["--cap-add", "CAP_SYS_ADMIN"]
    for mount in config.mounts:
        options += _shown(mount)
    return [*options, "--remount-ro", "/", "--chdir", WORKSPACE, "--", *host_python.COMMAND]


def _root(config: GuestConfig, size: list[str]) -> list[str]:
    from ...guest.linux.mounts import is_python_link

    options = ["--unshare-user", "--new-session", "--cap-drop", "ALL"]
    options += ["--uid", "65534", "--gid", "65534", "--hostname", "sandbox"]
    # Not --dev: it moves on to a second user namespace, from which the folders could not be capped.
    for node in devices.NODES:
        options += ["--dev-bind", node, node]
    for link, target in devices.LINKS.items():
        options += ["--symlink", target, link]
    for folder in config.writable:
        options += [*size, "--tmpfs", folder]
    for path in config.foreign:
        options += (
            ["--symlink", os.readlink(path), path] if is_python_link(path) else ["--ro-bind", path, path]
        )
    return options


@functools.cache
def _can_size(program: str) -> bool:
    """Returns whether bwrap has --size, which came with 0.7.

    Options are read in order, so this fails on an older one and starts nothing.
    """
    trial = [program, "--size", "4096", "--tmpfs", "/tmp", "--version"]
    try:
        return subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, env={}).returncode == 0
    except OSError as error:
        raise CannotStart(f"Cannot start {program}: {error.strerror}.") from None


def _shown(mount: Mount) -> list[str]:
    options = ["--ro-bind", mount.source, f"{WORKSPACE}/{mount.name}"]
    for hidden in mount.hidden:
        target = f"{WORKSPACE}/{mount.name}/{hidden}"
        if os.path.isdir(os.path.join(mount.source, hidden)):
            options += ["--tmpfs", target, "--remount-ro", target]
        else:
            options += ["--ro-bind", os.devnull, target]
    return options
