"""Measures the processor time and the peak memory of one call, from the kernel's counts."""

import contextlib
import os
import time
from collections.abc import Container, Iterator

from ..linux import processes
from ..linux.processes import Process
from .children import Children

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICK = 1 / os.sysconf("SC_CLK_TCK")
_CORES = os.cpu_count() or 1
# In less processor time than this, a process cannot fill enough memory to be worth a slow reading.
_BRIEF_SECONDS = 0.003
_STALE_SECONDS = 0.02  # of brief calls and background work, after which it is read all the same
_WORTH_A_RECOUNT = 1.05  # the growth of several processes after which their shared pages are counted again


class UsageMeter:
    """Follows the processes of the running call through readings that the supervisor takes anyway."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self.seconds = 0.0
        self.peak_bytes = 0
        self.members: list[Process] = []  # the call's processes at the last reading
        self._strangers: Container[int] = ()
        self._began = 0.0
        self._before: dict[int, tuple[float, int]] = {}  # each process's clock and its children's ticks
        self._used: dict[int, float] = {}
        self._orphans_before = 0.0
        self._reaped_by_starter = 0.0
        self._counted_pages = 0
        # The interpreter's highest memory ever, with its pid and its clock when that was read.
        self._high_water = 0
        self._high_water_pid = 0
        self._high_water_clock = 0.0

    def begin(self, found: list[Process], strangers: Container[int], standbys: Container[int]) -> None:
        """Starts from zero. `found` are running already; all at or below `strangers` are not the call's."""
        self.seconds = self._reaped_by_starter = 0.0
        self.peak_bytes = self._counted_pages = 0
        self._strangers = strangers
        self._began = time.monotonic()
        self._before = {
            each.pid: (processes.cpu_seconds(each.pid), each.reaped_ticks)
            for each in self._own(found)
            if each.pid not in standbys
        }
        self._used = {}
        self._orphans_before = self._children.reaped_seconds

    def read(self, found: list[Process], standbys: Container[int]) -> None:
        """Takes a reading of the sandbox's processes. `standbys` are ours, and should be asleep."""
        self.members = members = []
        before = self._before
        family = self._reaped_by_starter + self._children.reaped_seconds - self._orphans_before
        ticks = 0
        absent = dict(before)
        for each in self._own(found):
            clock = processes.cpu_seconds(each.pid)
            if each.pid in standbys:  # from now on it counts, so naming a worker as one hides nothing
                before.setdefault(each.pid, (clock, 0))
            else:
                members.append(each)
                first_clock, first_ticks = absent.pop(each.pid, (0, 0))
                family += clock - first_clock
                ticks += each.reaped_ticks - first_ticks
            if clock:
                self._used[each.pid] = clock - before.get(each.pid, (0, 0))[0]
        for pid, (first_clock, first_ticks) in absent.items():
            if pid not in standbys:  # its whole life is now in its parent's count
                family -= first_clock + first_ticks * _TICK
        if ticks:  # they are coarse, and the interpreter's also have its retired standbys in them
            family += min(ticks * _TICK, (time.monotonic() - self._began) * _CORES)
        # The first sum misses what lived between two readings, and the second what nobody waited for.
        self.seconds = max(self.seconds, sum(self._used.values()), family)
        self._read_memory()

    def add_reaped(self, seconds: float, peak_bytes: int) -> None:
        """Adds the kernel's exact figures for a process of the call that a starter has waited for."""
        self._reaped_by_starter += seconds
        self.peak_bytes = max(self.peak_bytes, peak_bytes)

    @contextlib.contextmanager
    def leaving_out_reaped(self) -> Iterator[None]:
        """Keeps the processes that the supervisor waits for in this block out of the running call's time."""
        before = self._children.reaped_seconds
        yield
        self._orphans_before += self._children.reaped_seconds - before

    def note_high_water(self, pid: int) -> None:
        """Notes the interpreter's highest memory ever as a call begins, if that may have risen much."""
        if (
            pid != self._high_water_pid
            or self._before.get(pid, (0, 0))[0] > self._high_water_clock + _STALE_SECONDS
        ):
            self._renew_high_water(pid)

    def read_high_water(self, pid: int) -> None:
        """Takes the interpreter's highest memory ever for the call's peak, if the call has raised it."""
        if self.seconds > _BRIEF_SECONDS and pid == self._high_water_pid:
            earlier = self._high_water
            self._renew_high_water(pid)
            if self._high_water > earlier:
                self.peak_bytes = max(self.peak_bytes, self._high_water)

    def _renew_high_water(self, pid: int) -> None:
        self._high_water = processes.high_water_bytes(pid)
        self._high_water_pid = pid
        self._high_water_clock = processes.cpu_seconds(pid)

    def _own(self, found: list[Process]) -> list[Process]:
        if not self._strangers:
            return found
        left_out = set()
        for each in found:  # parents come first
            if each.pid in self._strangers or each.parent in left_out:
                left_out.add(each.pid)
        return [each for each in found if each.pid not in left_out]

    def _read_memory(self) -> None:
        total = 0
        for each in self.members:
            total += each.resident_pages
            self.peak_bytes = max(self.peak_bytes, each.resident_pages * _PAGE)
        if total * _PAGE > self.peak_bytes and total > self._counted_pages * _WORTH_A_RECOUNT:
            self._counted_pages = total
            self.peak_bytes = max(self.peak_bytes, processes.memory_together(self.members))
