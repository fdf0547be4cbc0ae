"""Holds what runs between calls to the limits, and stops it while all of it waits.

The supervisor looks four times a second for as long as anything may run. To stop looking, it stops the
processes. A timer on their processor time would not do instead: the kernel checks such a timer only on its
tick, so work that comes in step with the tick, as an interval timer's does, never sets it off.

Jobs are neither metered nor stopped. They end once the sandbox has gone unused for `job_seconds`.
"""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Callable, Sized

from ...wire.messages import GuestConfig
from ..linux import processes, waits
from ..linux.cgroups import CgroupCounters
from .calls import IDLE_CHECK, CallRunner
from .loop import Loop

_SAMPLE_CHECK = 0.02
_WORTH_A_STOP = 1.0  # seconds of quiet
_OVERDRAFT = 1.0  # processor seconds that work may use after it was paused, before it is ended


class _CpuMeter:
    """Counts the processor time of the sandbox's processes, and the supervisor's on their behalf.

    Each way to count it misses something, and none counts too much, so the largest holds.
    """

    def __init__(self, counters: CgroupCounters) -> None:
        self._counters = counters
        self._clocks: dict[int, float] = {}
        self._totals: tuple[float, float, float] | None = None
        self._sampled = self._family = self._group = 0.0

    @property
    def seconds(self) -> float:
        return max(self._sampled, self._family, self._group)

    @property
    def needs_samples(self) -> bool:
        """Whether to read often: children of a parent that ignores SIGCHLD leave no count when they end."""
        return self._sampled > self._family + 0.03 and not self._group

    def reset(self) -> None:
        self._totals = None
        self._sampled = 0.0
        self._family = 0.0
        self._group = 0.0

    def skip(self) -> None:
        """Keeps the count, and leaves out the time until the next reading."""
        self._totals = None

    def stands_still(self) -> bool:
        return all(processes.cpu_seconds(pid) == clock for pid, clock in self._clocks.items())

    def read(self, pids: list[int], has_jobs: bool) -> bool:
        """Takes a reading. Returns whether anything has run since the last one."""
        before = self._clocks
        self._clocks = {pid: processes.cpu_seconds(pid) for pid in pids}
        # Parents first: a child that is reaped meanwhile is then missed, and not counted twice.
        family = processes.reaped_seconds(os.getpid())
        family += sum(processes.reaped_seconds(pid) + processes.cpu_seconds(pid) for pid in pids)
        earlier = self._totals
        self._totals = (time.process_time(), family, self._counters.cpu_seconds())
        if not earlier:
            return True
        own, family, group = (now - then for now, then in zip(self._totals, earlier, strict=True))
        if before == self._clocks and not family:
            return False
        if has_jobs:  # these two have the jobs' time in them
            own = group = 0
        self._sampled += own + sum(max(now - before.get(pid, 0), 0) for pid, now in self._clocks.items())
        self._family += own + family
        self._group += group
        return True


class _Freezer:
    """Stops processes with SIGSTOP, and lets them continue."""

    def __init__(self) -> None:
        self.pids: list[int] = []
        self._pipes: list[int] = []

    def stop(self, pids: list[int]) -> None:
        """Stops the processes. One that a snippet has stopped itself is passed over, so that it stays so."""
        for pid in pids:
            if not processes.is_stopped(pid):
                if pid not in self.pids:
                    self.pids.append(pid)
                    self._continue_if_we_die(pid)
                processes.kill([pid], signal.SIGSTOP)

    def release(self) -> None:
        processes.kill(reversed(self.pids), signal.SIGCONT)
        for fd in self._pipes:
            os.close(fd)
        self.pids = []
        self._pipes = []

    def _continue_if_we_die(self, pid: int) -> None:
        """Has the kernel send the process SIGCONT when the supervisor dies.

        A stopped process could not see that its pipes have closed, and would never end.
        """
        with contextlib.suppress(OSError):
            self._pipes += (ends := os.pipe())
            fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, 0)  # a user's pipes share a budget of room
            for fd in ends:
                fcntl.fcntl(fd, fcntl.F_SETOWN, pid)
                fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)


class Background:
    """Meters the work between calls, and pauses it once it has used up `background_seconds`."""

    def __init__(
        self, loop: Loop, config: GuestConfig, calls: CallRunner, end_jobs: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._allowance = config.background_seconds
        self._calls = calls
        self._job_seconds = config.job_seconds
        self._end_jobs = end_jobs
        self._keepers: set[int] = set()  # at the last look
        self._unused_since: float | None = None
        self._meter = _CpuMeter(calls.counters)
        self._freezer = _Freezer()
        self._waits = waits.WaitInspector()
        self._due = 0.0
        self._stopped_until = 0.0
        self._is_wanted = False
        # Once the allowance is spent: the meter's reading then, and whether a rollback has been tried.
        self._paused_at: float | None = None
        self._rolled_back = False

    def note_use(self) -> None:
        """Notes that the host has asked for something, which renews the allowance."""
        self._is_wanted = True

    def wake(self) -> None:
        """Lets processes go on that were stopped only because all of them waited, as bytes have come."""
        if self._stopped_until and self._paused_at is None:
            self._release()
            self._due = time.monotonic() + IDLE_CHECK

    def postpone(self) -> None:
        """Delays the next check after a call, whose retired standby may still hold its pages."""
        is_spent = self._paused_at is not None  # the call was a save, and the pause goes on at once
        self._due = time.monotonic() + (0 if is_spent else IDLE_CHECK)

    def watch_until(self, requests: Sized) -> None:
        """Checks the limits from time to time until a request comes."""
        while not requests:
            if self._is_wanted:
                self.resume()
            if (now := time.monotonic()) >= self._due:
                self._due = self._look() + time.monotonic()
            elif self._loop.run_once(self._due - now):
                self._due = min(self._due, time.monotonic() + IDLE_CHECK)

    def resume(self) -> None:
        """Lets everything go on, with a fresh allowance."""
        self._is_wanted = False
        self._unused_since = None
        self._meter.reset()
        self.let_run()
        self._paused_at = None
        self._rolled_back = False

    def let_run(self) -> None:
        """Lets everything go on for a save, which the host makes by itself and so earns no allowance."""
        self._meter.skip()
        if self._stopped_until:
            interpreter = self._calls.interpreter
            is_about_to_die = waits.alarm_has_rung(interpreter.pid)
            self._release()
            self._due = time.monotonic() + IDLE_CHECK
            if is_about_to_die:  # or its end would be taken for the next call's doing
                self._loop.until(lambda: interpreter.exit_code is not None, IDLE_CHECK)

    def _release(self) -> None:
        self._freezer.release()
        self._stopped_until = 0.0

    def _look(self) -> float:
        """Checks the limits once. Returns the seconds after which to look again, unless something stirs."""
        now = time.monotonic()
        self._unused_since = self._unused_since or now
        if now > self._unused_since + self._job_seconds:
            self._end_jobs()
        if self._keepers != self._calls.children.keepers:  # a keeper's end adds its job's time to ours
            self._keepers = set(self._calls.children.keepers)
            self._meter.skip()
        seconds = self._check(has_jobs=bool(self._keepers))
        return min(seconds, IDLE_CHECK) if self._keepers else seconds

    def _pids(self) -> list[int]:
        return [process.pid for process in processes.descendants(os.getpid(), self._calls.children.keepers)]

    def _check(self, has_jobs: bool) -> float:
        meter = self._meter
        freezer = self._freezer
        pids = self._pids()
        freezer.pids = [pid for pid in freezer.pids if pid in pids]
        ran = meter.read(pids, has_jobs)
        if trouble := self._calls.idle_breach(ran or has_jobs):
            self._release()
            self._calls.recover(trouble)
            return IDLE_CHECK
        if self._paused_at is not None and meter.seconds > self._paused_at + _OVERDRAFT:
            self._release()
            self._calls.recover("cpu", keep_variables=not self._rolled_back)
            self._paused_at = None
            self._rolled_back = True
            return 0
        if (left := self._stopped_until - time.monotonic()) > 0 and self._are_held(pids):
            return left
        if meter.seconds > self._allowance:
            if self._paused_at is None:
                self._paused_at = meter.seconds
                self._calls.was_paused = True
            self._stop(pids, waits.FOR_EVER)
        elif self._stopped_until:
            self._release()
        elif not (ran or has_jobs or self._calls.is_full):  # a job may be what the others wait for
            quiet = self._waits.quiet_seconds(pid for pid in pids if not processes.is_stopped(pid))
            if quiet > _WORTH_A_STOP and meter.stands_still():
                self._stop(pids, quiet - IDLE_CHECK)  # early, as a long wait of ours may end late
        return _SAMPLE_CHECK if ran and meter.needs_samples else IDLE_CHECK

    def _stop(self, pids: list[int], seconds: float) -> None:
        self._stopped_until = time.monotonic() + seconds
        self._freezer.stop(pids)

    def _are_held(self, pids: list[int]) -> bool:
        """Whether all are stopped, and none is left that could have them go on."""
        return (
            all(processes.is_stopped(pid) and not waits.has_signal_timers(pid) for pid in pids)
            and not self._calls.is_full
            and self._pids() == pids
            and self._meter.stands_still()
        )
