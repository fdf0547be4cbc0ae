"""What a backend is given, and what it gives back."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from ..errors import CannotStart
from ..limits import Limits
from ..packages.environments import Builder, BuildFailed, Environment, Wanted
from ..wire.messages import VERSION, GuestConfig, Mount, NetworkConfig
from .zones import checked_zone, host_zone

# All that a backend runs. It reads the rest from the host.
BOOT = (
    "import marshal,sys;i=sys.stdin.buffer;s,*a=marshal.loads(i.read(int(i.readline() or sys.exit())));"
    "exec(s);boot(*a)"
)
PYTHON_OPTIONS = ["-I", "-u", "-X", "utf8"]
WORKSPACE = "/workspace"
PACKAGES = "/opt/sandcell-packages"  # in a container
VENV = "/opt/sandcell-venv"  # there too
GIT_NAME = "Sandcell"
GIT_EMAIL = "sandcell@localhost"
# Maintenance would go on behind a commit, and be killed with its locks held.
_GIT_SETTINGS = {"user.name": GIT_NAME, "user.email": GIT_EMAIL, "maintenance.auto": "false"}
CPUS = 4
START_SECONDS = 60
PRELOAD_SECONDS = 300
FETCH_SECONDS = 900  # for a start elsewhere that may have to fetch packages
_AF_UNIX, _AF_INET, _AF_INET6 = 1, 2, 10  # Linux's numbers, whatever the host is
INTERNET_FAMILIES = [_AF_INET, _AF_INET6]


class ImageMissing(CannotStart):
    """The engine works, but the default image has not been built."""


class NoMounts(CannotStart):
    """This backend cannot mount here."""


class NeverSent(EOFError):
    """The guest has ended, and these requests are known not to have reached it."""

    def __init__(self, request_ids: Sequence[int]) -> None:
        super().__init__("the session has ended")
        self.request_ids = request_ids


class Jail(Protocol):
    def send(self, data: bytes, seconds: float) -> None:
        """Writes to the guest's standard input. Raises OSError."""

    def receive(self, seconds: float) -> bytes:
        """Reads some of the guest's standard output. Raises TimeoutError, EOFError or OSError."""

    def close(self) -> None:
        """Returns when nothing of the sandbox is left. Raises SandboxError if that cannot be known."""

    def error_output(self) -> str:
        """Returns the end of the guest's standard error, after `close`."""


@runtime_checkable
class TakesDescriptors(Protocol):
    """A jail whose guest is a process of this machine."""

    def send_with_descriptor(self, data: bytes, fd: int, seconds: float) -> None:
        """Sends `data`, and a copy of the descriptor with its first byte. Raises OSError."""


def _cannot_build(backend: str, spec: "Spec", archive: Path, folder: Path) -> Path:
    raise BuildFailed("This launcher builds nothing.")


@dataclass(frozen=True)
class Spec:
    limits: Limits
    mounts: list[Mount]
    image: str | None
    runtime: str | None
    imports: list[str]
    functions: dict[str, str]
    packages: Sequence[str] = ()
    preload: Sequence[str] = ()  # modules that a template may import ahead
    libraries: Sequence[str] = ()  # a saved session's; a template takes only the well-known ones
    time_zone: str | None = None  # in place of the host's
    python_environment: Environment | None = None  # a project's, or a build's
    # Given a backend's name and this, builds a package. It is handed down, as it needs a whole sandbox.
    builder: Callable[[str, "Spec", Path, Path], Path] = _cannot_build
    hosts: Sequence[str] = ()  # the list, for a server
    network: NetworkConfig | None = None  # for a guest whose connections this process makes
    build_depth: int = 0  # how many builds this sandbox lies within

    @property
    def wanted(self) -> Wanted | None:
        """All that is to be fetched, if the sandbox has more than its backend's own packages."""
        return (
            Wanted.of(self.packages, self.python_environment)
            if self.packages or self.python_environment
            else None
        )

    def builder_on(self, backend: str) -> Builder:
        return functools.partial(self.builder, backend, self)

    @property
    def disk_backstop(self) -> int:
        """The kernel's own cap lies a little above the limit, so that the supervisor is the one to tell."""
        return self.limits.disk_mb + 1 << 20

    @property
    def private_socket_families(self) -> list[int]:
        """The socket families for a sandbox with a network of its own.

        With mounts there is no Unix socket, which could reach one that lies in a mount.
        """
        return INTERNET_FAMILIES if self.mounts else [_AF_UNIX, *INTERNET_FAMILIES]

    def config(self) -> GuestConfig:
        """Returns the configuration for a launcher that builds the whole boundary.

        Each backend then sets what is left to the guest.
        """
        return GuestConfig(
            version=VERSION,
            workspace=WORKSPACE,
            writable=[WORKSPACE, "/tmp", "/dev/shm"],
            mounts=self.mounts,
            imports=self.imports,
            functions=self.functions,
            memory=self.limits.memory_mb << 20,
            processes=self.limits.processes,
            disk=self.limits.disk_mb << 20,
            disk_backstop=self.disk_backstop,
            output_chars=self.limits.output_chars,
            job_seconds=self.limits.job_seconds,
            background_seconds=self.limits.background_seconds,
            network=self.network,
            project_paths=self.python_environment.paths if self.python_environment else (),
        )

    def environment(self, temporary: str = "/tmp") -> dict[str, str]:
        """All that a guest gets: nothing of the host's but its time zone."""
        threads = str(max(1, min(CPUS, os.cpu_count() or 1, self.limits.processes // 8)))
        return {
            "HOME": temporary,
            "TMPDIR": temporary,
            "USER": "sandbox",
            "LANG": "C.UTF-8",
            "TZ": checked_zone(self.time_zone) if self.time_zone else host_zone(),
            # By default these start a thread for each of the host's cores, and threads count as processes.
            **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), threads),
            "GIT_CONFIG_COUNT": str(len(_GIT_SETTINGS)),
            **{f"GIT_CONFIG_KEY_{number}": key for number, key in enumerate(_GIT_SETTINGS)},
            **{f"GIT_CONFIG_VALUE_{number}": value for number, value in enumerate(_GIT_SETTINGS.values())},
        }


# Given a backend's name, makes a jail whose guest waits for its configuration, and that configuration.
Launcher = Callable[[str, Spec], tuple[Jail, GuestConfig]]
