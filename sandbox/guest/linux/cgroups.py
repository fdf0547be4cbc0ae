"""The sandbox's cgroup, if it has one: a container's own, or one whose files the host has handed over."""

import _socket
import contextlib
import os

HANDED = "cgroup.procs", "memory.current", "memory.stat", "memory.events", "pids.events", "cpu.stat"
BEARER = b"c"  # no frame is long enough to start with it
OWN_MEMORY = 64 << 20  # what the kernel may need for the processes, beyond their pages
_ROOT = "/sys/fs/cgroup"
# Where a container finds each of its own files on cgroup v1.
_FIRST_VERSION = {
    "memory.events": "memory/memory.oom_control",
    "pids.events": "pids/pids.events",
    "cpu.stat": "cpuacct/cpuacct.usage",
}
_handed: dict[str, int] = {}


def accept(channel: int) -> None:
    """Waits for the channel's next byte, and takes the cgroup's files if it is the one that brings them."""
    with contextlib.suppress(OSError):  # a container's channel is a pipe; a lost host is for the next read
        line = _socket.socket(fileno=channel)
        try:
            if line.recv(1, _socket.MSG_PEEK) == BEARER:
                ((_, _, fds),) = line.recvmsg(1, _socket.CMSG_SPACE(4 * len(HANDED)))[1]
                _handed.update(zip(HANDED, memoryview(fds).cast("i"), strict=True))
        finally:
            line.detach()


def join() -> None:
    """Moves this new child of the supervisor into the cgroup. Raises OSError."""
    if _handed:
        os.write(_handed["cgroup.procs"], b"0")


class CgroupCounters:
    """Reads the cgroup's counts of memory, forks and processor time. Without a cgroup, each is 0."""

    def __init__(self, in_container: bool) -> None:
        self._fds = dict(_handed)
        # The root of all cgroups, which counts the whole machine, has no such file.
        is_second_version = in_container and os.path.exists(f"{_ROOT}/memory.events")
        for name, earlier in _FIRST_VERSION.items() if in_container else ():
            with contextlib.suppress(OSError):
                self._fds[name] = os.open(f"{_ROOT}/{name if is_second_version else earlier}", os.O_RDONLY)

    def holds_more_than(self, memory: int, disk: int) -> bool:
        """Whether memory is over the limit, counting kernel buffers and pages that no process has mapped."""
        if int(self._read("memory.current") or 0) <= memory + OWN_MEMORY:
            return False
        text = self._read("memory.stat")  # slower, and tells what is only a cache
        kernel = _field(text, b"kernel") or _field(text, b"slab")  # the first came with Linux 5.18
        held = _field(text, b"anon") + _field(text, b"sock") + kernel - _field(text, b"slab_reclaimable")
        return held + max(_field(text, b"shmem") - disk, 0) > memory + OWN_MEMORY

    def oom_kills(self) -> int:
        return _field(self._read("memory.events"), b"oom_kill")

    def refused_forks(self) -> int:
        return _field(self._read("pids.events"), b"max")

    def cpu_seconds(self) -> float:
        text = self._read("cpu.stat")
        return int(text) / 1e9 if text.strip().isdigit() else _field(text, b"usage_usec") / 1e6

    def _read(self, name: str) -> bytes:
        if name not in self._fds:
            return b""
        try:
            return os.pread(self._fds[name], 8192, 0)
        except OSError:
            return b""


def _field(text: bytes, name: bytes) -> int:
    return int((b"\n" + text).partition(b"\n%b " % name)[2].partition(b"\n")[0] or 0) if text else 0
