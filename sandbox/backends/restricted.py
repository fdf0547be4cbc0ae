"""RestrictedPython in a worker process, which the guest locks with Landlock and seccomp."""

import importlib.util
import os
import sys
import tempfile

from ..errors import SandboxError
from ..guest.frames import Message
from ..guest.syscalls import ARCHITECTURES
from .jail import Jail, Spec

_MACHINE_FACTS = ["/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"]


def missing_lock() -> str | None:
    """Why the kernel cannot lock a worker here, if it cannot."""
    remedy = "Install Docker, or on Linux bubblewrap."
    if sys.platform != "linux":
        return f"Its kernel lock needs Linux. {remedy}"
    from ..guest import landlock

    if os.uname().machine not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return f"Its kernel lock needs 64-bit Python on {' or '.join(ARCHITECTURES)}. {remedy}"
    if landlock.version() < 2 or not os.path.exists("/proc/thread-self/children"):
        return f"Its kernel lock needs Linux 5.19 or later, with Landlock and /proc. {remedy}"
    return None


def launch(spec: Spec) -> tuple[Jail, Message]:
    if sys.platform == "win32":
        raise SandboxError("The restricted backend does not run on Windows. Use Docker or WSL.")
    from ..guest.files import remove_tree
    from . import local

    guards = importlib.util.find_spec("RestrictedPython")
    if not guards or not guards.origin:
        raise SandboxError(
            "RestrictedPython is not installed. Install Sandcell again, with its dependencies."
        )
    locked = missing_lock() is None
    if spec.mounts and not locked:
        raise SandboxError("With no kernel lock, the restricted backend has no mounts. Use files= (--file).")
    # The guest makes this folder and removes it, so that a host killed at any moment leaves none.
    own_folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"sandcell-{os.urandom(8).hex()}")
    folder = "/dev/shm" if spec.mounts else own_folder  # with mounts, the guest puts its own tmpfs there
    workspace, temporary = f"{folder}/workspace", f"{folder}/tmp"
    config = spec.config(
        workspace=workspace,
        writable=[workspace, temporary],
        readable=[*local.visible_paths(), *_MACHINE_FACTS] if locked else None,
        mounts=[f"{workspace}/{mount.name}" for mount in spec.mounts],
        binds=[vars(mount) for mount in spec.mounts],
        own_folder=None if spec.mounts else own_folder,
        site_packages=local.site_packages(),
        socket_families=[] if locked else None,
        brokered=locked,
        language="locked" if locked else "strict",
        guards_folder=os.path.dirname(guards.origin),
    )

    def clean_up() -> None:
        if os.path.exists(own_folder):
            remove_tree(own_folder)

    environment = {**spec.environment(temporary), "PATH": local.PATH}
    return local.LocalJail(local.COMMAND, environment, clean_up), config
