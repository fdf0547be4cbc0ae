"""A cgroup v2 for each local sandbox, where one has been delegated to this program.

It holds the snippets' processes and not the supervisor, which the kernel therefore never slows or kills.
This process is never moved, so the cgroups are made beside its own.
"""

import contextlib
import fcntl
import functools
import os
import re
import select
import socket
from collections.abc import Iterator
from pathlib import Path

from ...errors import CannotStart
from ...guest.linux.cgroups import BEARER, HANDED, OWN_MEMORY
from ...wire.messages import GuestConfig
from ..jail import CPUS

VARIABLE = "SANDCELL_CGROUP"
_PREFIX = "sandcell-"
_NEEDED = {"memory", "pids"}
_OWN_PROCESSES = 4  # standbys, and the starter of commands
_PERIOD = 100_000  # microseconds
# The limits that a process leaves behind with its cgroup, and what each file holds when it sets none.
_OWN_LIMITS = {
    **dict.fromkeys(("memory.max", "memory.high", "memory.swap.max", "memory.swap.high", "pids.max"), "max"),
    "cpu.max": r"max \d+",
    "cpuset.cpus": "",
    "cpuset.mems": "",
    "io.max": r"(\d+:\d+( \w+=max)+\n?)*",
}
_REMEDY = "see docs/backends.md"


class NoCgroup(Exception):
    """Says why this program has none."""


def parent() -> Path:
    """Where sandboxes' cgroups are made.

    Raises:
        NoCgroup: there is no such place.
        SandboxError: the variable names one that cannot be used.
    """
    if isinstance(found := _find_parent(os.environ.get(VARIABLE, ""), os.geteuid()), str):
        raise NoCgroup(found)
    return found


def confine(channel: socket.socket, config: GuestConfig) -> "Cgroup | None":
    """Hands a guest that waits for its configuration the files of a new cgroup. Raises SandboxError."""
    try:
        home = parent()
    except NoCgroup:
        return None
    try:
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as on_failure:
            opened.enter_context(_locked(home, fcntl.LOCK_SH))  # or a sweep could take it for a dead one's
            cgroup = Cgroup(home / f"{_PREFIX}{os.urandom(8).hex()}")
            cgroup.folder.mkdir()
            on_failure.callback(cgroup.remove)
            cgroup.limit(config)
            fds = []
            for name in HANDED:
                fds.append(os.open(cgroup.folder / name, os.O_WRONLY if name == HANDED[0] else os.O_RDONLY))
                opened.callback(os.close, fds[-1])
            fcntl.flock(fds[0], fcntl.LOCK_EX)  # it goes with the descriptor, and so lasts as the guest does
            socket.send_fds(channel, [BEARER], fds)
            on_failure.pop_all()
            return cgroup
    except OSError as error:
        raise CannotStart(f"The sandbox did not start: it got no cgroup ({error}); {_REMEDY}.") from None


class Cgroup:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def limit(self, config: GuestConfig) -> None:
        """Sets the kernel's caps.

        They lie above the limits, so that the supervisor is the one to stop a call and tell.

        At the first, the kernel only slows the processes. To kill, it might pick the standby.
        """
        # A save may use twice the limit, and a tmpfs counts as memory.
        slowed = 2 * config.memory + config.disk_backstop + 2 * OWN_MEMORY
        caps: dict[str, object] = {
            "memory.high": slowed,
            "memory.max": slowed + slowed // 4,
            "pids.max": config.processes + _OWN_PROCESSES,
        }
        where_offered = {"memory.swap.max": 0, "cpu.max": f"{CPUS * _PERIOD} {_PERIOD}"}
        caps |= {name: value for name, value in where_offered.items() if (self.folder / name).exists()}
        for name, value in caps.items():
            (self.folder / name).write_text(str(value))

    def remove(self) -> None:
        """Removes the cgroup, with any process in it. One that will not go is left for the next sweep."""
        with contextlib.suppress(OSError), open(self.folder / "cgroup.events", "rb", buffering=0) as events:
            (self.folder / "cgroup.kill").write_text("1")
            changes = select.poll()
            changes.register(events, select.POLLPRI)
            while b"populated 1" in os.pread(events.fileno(), 4096, 0) and changes.poll(5000):
                pass
            self.folder.rmdir()


@functools.cache
def _find_parent(named: str, user: int) -> Path | str:
    """Returns the cgroup that sandboxes' cgroups are made in, or else why there is none."""
    if named == "off":
        return f"{VARIABLE} is off"
    try:
        own = _own_cgroup()
        home = Path(named).resolve() if named else _delegated_above(own, user)
        _prepare(home, own)
    except (NoCgroup, OSError) as error:
        if named:
            raise CannotStart(f"{VARIABLE} names a cgroup that cannot be used: {error}.") from None
        return str(error)
    return home


def _own_cgroup() -> Path:
    paths = [line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line[:3] == "0::"]
    if not paths or not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):
        raise NoCgroup("this machine's controllers are not on cgroup v2")
    return Path(f"/sys/fs/cgroup{paths[0]}")


def _delegated_above(own: Path, user: int) -> Path:
    home = own.parent
    # systemd gives a user these too, but goes on managing them.
    is_systemds = home.suffix == ".slice" or home.name.startswith("user@")
    if is_systemds or not (home / "cgroup.procs").exists() or not _is_delegated(home, user):
        raise NoCgroup(f"this program is in no subgroup of a delegated cgroup; {_REMEDY}")
    for name, unlimited in _OWN_LIMITS.items():
        if (own / name).exists() and not re.fullmatch(unlimited, (own / name).read_text().strip()):
            raise NoCgroup(f"sandboxes would escape the {name} of this program's own cgroup")
    return home


def _is_delegated(folder: Path, user: int) -> bool:
    """Returns whether the cgroup is ours to use.

    Root may write to every cgroup, so for root only systemd's mark tells.
    """
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, mark) == b"1"
    return user != 0 and folder.stat().st_uid == user


def _prepare(home: Path, own: Path) -> None:
    offered = set((home / "cgroup.controllers").read_text().split())
    if missing := _NEEDED - offered:
        raise NoCgroup(f"{home} lacks the controllers {' and '.join(sorted(missing))}")
    # A process moves only by leave of the nearest cgroup that holds both places.
    for path in (home, Path(os.path.commonpath([home, own]), "cgroup.procs")):
        if not os.access(path, os.W_OK, effective_ids=True):
            raise NoCgroup(f"this user may not write to {path}")
    control = home / "cgroup.subtree_control"
    if wanted := (_NEEDED | {"cpu"} & offered) - set(control.read_text().split()):
        try:
            control.write_text(" ".join(f"+{name}" for name in wanted))
        except OSError as error:
            raise NoCgroup(f"{home} must hold no process itself ({error.strerror})") from None
    _sweep(home)


def _sweep(home: Path) -> None:
    """Removes those that a killed program left."""
    with _locked(home, fcntl.LOCK_EX):
        for folder in home.glob(f"{_PREFIX}{'[0-9a-f]' * 16}"):
            with contextlib.suppress(OSError), _locked(folder / HANDED[0], fcntl.LOCK_EX | fcntl.LOCK_NB):
                Cgroup(folder).remove()


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(fd, how)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a fork of this process may hold a copy
        os.close(fd)
