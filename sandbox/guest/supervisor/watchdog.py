"""Holds memory, processes and disk for the sandbox as a whole."""

import os
import time
from collections.abc import Callable, Collection, Container

from ...wire.messages import Cause, GuestConfig
from ..linux import processes
from ..linux.cgroups import CgroupCounters
from .disk import TOO_DEEP, DiskTracker
from .snapshots import Snapshots

_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_SECONDS_AT_PROCESS_LIMIT = 0.5  # in which a snippet can meet its own error and end


def keepers_of(found: list[processes.Process], keepers: Container[int]) -> dict[int, int]:
    """Returns the keeper of each process that belongs to a job."""
    owners: dict[int, int] = {}
    for each in found:  # parents come first
        if each.pid in keepers:
            owners[each.pid] = each.pid
        elif each.parent in owners:
            owners[each.pid] = owners[each.parent]
    return owners


class Watchdog:
    """Measures all of the sandbox's processes and files, and says which limit they exceed."""

    def __init__(
        self,
        config: GuestConfig,
        disk: DiskTracker,
        counters: CgroupCounters,
        snapshots: Snapshots,
        standbys: Callable[[], tuple[int, ...]],
    ) -> None:
        self._config = config
        self._disk = disk
        self._standbys = standbys
        self._counters = counters
        self._snapshots = snapshots
        self.found: list[processes.Process] = []  # at the last count
        self.pids: set[int] = set()
        self.threads: dict[int, int] = {}  # of each process
        self.keepers: Collection[int] = ()  # of the jobs, whose processes `pids` leaves out
        # Set while jobs run. It is given each finding, and whether nothing but a job is left to be at fault.
        # It returns True if it has ended one.
        self.blame_a_job: Callable[[Cause | None, list[processes.Process], bool], bool] | None = None
        self._tree = processes.ProcessTree()
        self._room = self._pages = 0
        self._most_pages = config.memory // _PAGE_SIZE
        self._full_since: float | None = None
        self._oom_kills = self._refusals = self._refusals_told = 0

    @property
    def full(self) -> bool:
        return self._full_since is not None

    def may_fork(self) -> bool:
        if self._room <= 0:  # some of those that were let through may have ended
            self.count()
            if self._room <= 0:
                self._ends_a_job("processes")
        self._room -= 1
        if self._room < 0:
            self._refusals += 1
        return self._room >= 0

    def refused_a_fork(self) -> bool:
        """Whether a fork was refused since this was last asked. If a job is at fault, it is ended instead."""
        if self.blame_a_job:
            self.count()
            if self.full:
                self._ends_a_job("processes")
        return self._take_refusals()

    def _take_refusals(self) -> bool:
        told = self._refusals_told
        self._refusals_told = self._refusals + self._counters.refused_forks()
        return self._refusals_told > told

    def end_jobs_over_the_limits(self) -> None:
        """Ends the largest jobs until the limits hold, when all else has been undone."""
        while self.blame_a_job and (cause := self.breach()) and self._ends_a_job(cause, must=True):
            pass

    def _ends_a_job(self, cause: Cause | None, must: bool = False) -> bool:
        if not (self.blame_a_job and self.blame_a_job(cause, self.found, must)):
            return False
        self.count()
        if cause == "processes":  # so that no call is blamed for the forks that the job was refused
            self._take_refusals()
        elif cause == "memory":
            self.kernel_killed_for_memory()
        return True

    def breach(self, call_ended: bool = False, nameless_files: bool = True, copies: int = 1) -> Cause | None:
        """Returns the limit that is exceeded, if any. Memory may be `copies` times its limit.

        A job that has broken it is ended instead.
        """
        cause = self._measure(call_ended, nameless_files, copies)
        while self.blame_a_job and self._ends_a_job(cause or ("processes" if self.full else None)):
            cause = self._measure(call_ended, nameless_files, copies)
        return cause

    def _measure(self, call_ended: bool, nameless_files: bool, copies: int) -> Cause | None:
        memory = copies * self._config.memory
        # At a call's end, one standby is about to go and the other shares every page.
        found = self.count(skip=self._standbys() if call_ended else ())
        # The quick sum counts a shared page once for each process. The exact figure is slower to get.
        pages = self._pages + self._snapshots.most_bytes // _PAGE_SIZE
        if pages > self._most_pages and self._snapshots.memory(found, self._standbys()) > memory:
            return "memory"
        self._disk.refresh()
        if self._disk.used >= TOO_DEEP:
            return "path"
        if (
            self._disk.used
            + (processes.deleted_file_bytes(found, self._snapshots.file) if nameless_files else 0)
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
        if self.keepers:
            self.pids.difference_update(keepers_of(found, self.keepers))
        self._full_since = (self._full_since or time.monotonic()) if self._room <= 0 else None
        return found
