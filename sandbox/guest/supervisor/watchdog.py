"""Holds memory, processes and disk for the sandbox as a whole."""

import os
import time
from collections.abc import Callable

from ...wire.messages import Cause, GuestConfig
from ..linux import processes
from ..linux.cgroups import CgroupCounters
from .disk import TOO_DEEP, DiskTracker

_SECONDS_AT_PROCESS_LIMIT = 0.5  # in which a snippet can meet its own error and end


class Watchdog:
    """Measures all of the sandbox's processes and files, and says which limit they exceed."""

    def __init__(
        self,
        config: GuestConfig,
        disk: DiskTracker,
        counters: CgroupCounters,
        standbys: Callable[[], tuple[int, ...]],
    ) -> None:
        self._config = config
        self._disk = disk
        self._standbys = standbys
        self._counters = counters
        self.found: list[processes.Process] = []  # at the last count
        self.pids: set[int] = set()
        self.threads: dict[int, int] = {}  # of each process
        self._tree = processes.ProcessTree()
        self._room = self._pages = 0
        self._most_pages = config.memory // os.sysconf("SC_PAGE_SIZE")
        self._full_since: float | None = None
        self._oom_kills = self._refusals = self._refusals_told = 0

    @property
    def full(self) -> bool:
        return self._full_since is not None

    def may_fork(self) -> bool:
        if self._room <= 0:  # some of those that were let through may have ended
            self.count()
        self._room -= 1
        if self._room < 0:
            self._refusals += 1
        return self._room >= 0

    def refused_a_fork(self) -> bool:
        """Whether a fork was refused since this was last asked."""
        told = self._refusals_told
        self._refusals_told = self._refusals + self._counters.refused_forks()
        return self._refusals_told > told

    def breach(self, call_ended: bool = False, nameless_files: bool = True, copies: int = 1) -> Cause | None:
        """Returns the limit that is exceeded, if any. Memory may be `copies` times its limit."""
        memory = copies * self._config.memory
        # At a call's end, one standby is about to go and the other shares every page.
        found = self.count(skip=self._standbys() if call_ended else ())
        # The quick sum counts a shared page once for each process. The exact figure is slower to get.
        if self._pages > self._most_pages and processes.memory(found, self._standbys()) > memory:
            return "memory"
        self._disk.refresh()
        if self._disk.used >= TOO_DEEP:
            return "path"
        if (
            self._disk.used + (processes.deleted_file_bytes(found) if nameless_files else 0)
            > self._config.disk
        ):
            return "disk"
        # Not at a call's end, where the standby that is about to go would count.
        if not call_ended and self._counters.holds_more_than(memory, self._config.disk_backstop):
            return "memory"
        if self._full_since is not None and time.monotonic() - self._full_since > _SECONDS_AT_PROCESS_LIMIT:
            return "processes"
        return None

    def kernel_killed_for_memory(self) -> bool:
        before = self._oom_kills
        self._oom_kills = self._counters.oom_kills()
        return self._oom_kills > before

    def count(self, skip: tuple[int, ...] = ()) -> list[processes.Process]:
        """Finds the sandbox's processes anew, without those in `skip`."""
        found = self.found = self._tree.descendants(skip)
        standbys = skip or self._standbys()
        self.pids = set()
        self.threads = {}
        self._room = self._config.processes
        self._pages = 0
        for pid, _, _, _, threads, pages, _ in found:
            self.threads[pid] = threads
            self._room -= threads
            self._pages += pages
            if pid in standbys:  # only one thread is free of charge, so naming a process as one hides nothing
                self._room += 1
            else:
                self.pids.add(pid)
        self._full_since = (self._full_since or time.monotonic()) if self._room <= 0 else None
        return found
