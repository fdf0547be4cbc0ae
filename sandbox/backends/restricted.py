"""RestrictedPython in a worker process, which the guest locks with Landlock and seccomp."""

import importlib.util
import os
import sys
import tempfile

from ..errors import SandboxError
from ..guest.linux.syscalls import ARCHITECTURES
from ..wire.messages import GuestConfig
from .jail import Jail, Spec

_MACHINE_FACTS = ["/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"]


def missing_lock() -> str | None:
    """What the kernel lock needs and does not find here, if anything."""
    if sys.platform != "linux":
        return "Linux"
    from ..guest.linux import landlock

    if os.uname().machine not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return f"64-bit Python on {' or '.join(ARCHITECTURES)}"
    if landlock.version() < 2 or not os.path.exists("/proc/self/stat"):
        return "Linux 5.19 or later, with Landlock and /proc"
    return None


def launch(spec: Spec) -> tuple[Jail, GuestConfig]:
    if needed := missing_lock():
        raise SandboxError(
            f"The restricted backend's kernel lock needs {needed}. "
            "Install Docker, or on Linux bubblewrap (apt install bubblewrap), and use that backend."
        )
    from ..guest.linux.trees import remove_tree
    from . import local

    guards = importlib.util.find_spec("RestrictedPython")
    if not guards or not guards.origin:
        raise SandboxError(
            "RestrictedPython is not installed. Install Sandcell again, with its dependencies."
        )
    # On the host only if the guest gets no root of its own. It then makes the folder and removes it, so
    # that a host killed at any moment leaves none.
    folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"sandcell-{os.urandom(8).hex()}")
    temporary = f"{folder}/tmp"
    config, fetched = spec.config(), local.fetched(spec)
    config.imports = [
        *spec.imports,
        *(name.partition(".")[0] for each in fetched for name in os.listdir(each) if name[0] != "."),
    ]
    config.own_folder, config.workspace = folder, f"{folder}/workspace"
    config.writable = [config.workspace, temporary]
    config.readable = [*local.visible_paths(fetched), *_MACHINE_FACTS]
    config.site_packages = [*fetched, *local.site_packages()]
    config.guards_folder = os.path.dirname(guards.origin)
    config.socket_families, config.brokered = [], True

    def clean_up() -> None:
        if os.path.exists(folder):
            remove_tree(folder)

    return local.LocalJail(local.COMMAND, local.environment(spec, fetched, temporary), clean_up), config
