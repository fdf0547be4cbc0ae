"""RestrictedPython in a worker process, which the guest locks with Landlock and seccomp."""

import functools
import importlib.util
import os
import sys
import tempfile

from ...errors import CannotStart
from ...guest.linux.syscalls import ARCHITECTURES
from ...wire.messages import GuestConfig
from ..jail import INTERNET_FAMILIES, Jail, Spec

_MACHINE_FACTS = ["/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu"]
_NETWORK_MODULES = """
    ftplib http imaplib poplib smtplib socket socketserver ssl urllib xmlrpc
    aiohttp asyncpg boto3 botocore certifi httpx psycopg psycopg2 pymongo pymysql redis requests sqlalchemy
    urllib3 websockets
"""


def missing_lock() -> str | None:
    """What the kernel lock needs and does not find here, if anything."""
    if sys.platform != "linux":
        return "Linux"
    from ...guest.linux import landlock

    if os.uname().machine not in ARCHITECTURES or sys.maxsize < 1 << 32:
        return f"64-bit Python on {' or '.join(ARCHITECTURES)}"
    if landlock.version() < 2 or not os.path.exists("/proc/self/stat"):
        return "Linux 5.19 or later, with Landlock and /proc"
    return None


def launch(spec: Spec) -> tuple[Jail, GuestConfig]:
    if needed := missing_lock():
        raise CannotStart(
            f"The restricted backend's kernel lock needs {needed}. "
            "Install Docker, or on Linux bubblewrap (apt install bubblewrap), and use that backend."
        )
    from ...guest.linux.trees import remove_tree
    from . import host_python, templates

    config = spec.config()
    config.readable = [*host_python.add_packages(config, spec, "restricted"), *_MACHINE_FACTS]
    added = (name for folder in config.added_packages for name in os.listdir(folder) if name[0] != ".")
    config.imports = [*spec.imports, *(name.partition(".")[0] for name in added)]
    config.guards_folder = _guards_folder()
    config.socket_families = []
    if spec.network:  # the guest then enters a network of its own, which has only a loopback
        config.socket_families = INTERNET_FAMILIES
        config.imports = [*config.imports, *_NETWORK_MODULES.split()]
    config.brokered = True
    _place(config, _own_folder(tempfile.gettempdir()))
    environment = host_python.environment(spec, config.writable[-1])
    jail, host_folder = templates.fork(host_python.COMMAND, environment, config, spec)
    if host_folder:  # the guest makes the folder and removes it, so that a killed host leaves none
        _place(config, folder := f"{host_folder}/{os.urandom(8).hex()}")
        jail.after_close.append(lambda: remove_tree(folder) if os.path.exists(folder) else None)
    jail.confine(config)
    return jail, config


@functools.cache
def _guards_folder() -> str:
    if not (guards := importlib.util.find_spec("RestrictedPython")) or not guards.origin:
        raise CannotStart("RestrictedPython is not installed. Install Sandcell again, with its dependencies.")
    return os.path.dirname(guards.origin)


@functools.cache
def _own_folder(temporary: str) -> str:
    return os.path.join(os.path.realpath(temporary), f"sandcell-{os.urandom(8).hex()}")


def _place(config: GuestConfig, folder: str) -> None:
    config.own_folder = folder
    config.workspace = f"{folder}/workspace"
    config.writable = [config.workspace, f"{folder}/tmp"]
