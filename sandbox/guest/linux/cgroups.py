"""What the kernel counts for a sandbox's cgroup. Without one, every count is 0."""

import contextlib
import os

_ROOT = "/sys/fs/cgroup"
# Where a container finds each of its own files on cgroup v1.
_FIRST_VERSION = {
    "memory.events": "memory/memory.oom_control",
    "pids.events": "pids/pids.events",
    "cpu.stat": "cpuacct/cpuacct.usage",
}


class Counters:
    def __init__(self, in_container: bool) -> None:
        self._fds: dict[str, int] = {}
        # The root of all cgroups, which counts the whole machine, has no such file.
        is_second_version = in_container and os.path.exists(f"{_ROOT}/memory.events")
        for name, earlier in _FIRST_VERSION.items() if in_container else ():
            with contextlib.suppress(OSError):
                self._fds[name] = os.open(f"{_ROOT}/{name if is_second_version else earlier}", os.O_RDONLY)

    def oom_kills(self) -> int:
        return _field(self._read("memory.events"), b"oom_kill")

    def refused_forks(self) -> int:
        return _field(self._read("pids.events"), b"max")

    def cpu_seconds(self) -> float:
        text = self._read("cpu.stat")
        return int(text) / 1e9 if text.strip().isdigit() else _field(text, b"usage_usec") / 1e6

    def _read(self, name: str) -> bytes:
        try:
            return os.pread(self._fds[name], 8192, 0) if name in self._fds else b""
        except OSError:
            return b""


def _field(text: bytes, name: bytes) -> int:
    return int((b"\n" + text).partition(b"\n%b " % name)[2].partition(b"\n")[0] or 0) if text else 0
