"""Times a judged case as a machine with nothing else to do would."""

import time

from ..linux import processes
from .loop import Loop
from .usage import UsageMeter
from .watchdog import Watchdog

_LONGEST_STEP = 0.25  # of sleep that two readings can vouch for
_SETTLING_SECONDS = 0.0003
_OVERTIME = 10  # seconds in which a case whose memory is growing may still reach the limit
_REVIEW_SECONDS = 0.25


class CaseClock:
    """Counts a case's processor time and its sleep, but not its waits for a processor or for us."""

    def __init__(self, loop: Loop, meter: UsageMeter, watchdog: Watchdog, limit: float, memory: int) -> None:
        self._loop = loop
        self._meter = meter
        self._watchdog = watchdog
        self._limit = limit
        self._memory = memory
        self._slept = 0.0
        self._asleep_since: float | None = None
        self._processor_seconds = 0.0
        self._reviewed_at = 0.0
        self._reviewed_bytes = 0

    @property
    def is_over(self) -> bool:
        return self._seconds > self._limit

    def tick(self, is_paused: bool) -> None:
        """Counts the time since the meter's reading before its last, if the case has slept through both."""
        now = time.monotonic()
        worked = self._meter.seconds - self._processor_seconds
        self._processor_seconds = self._meter.seconds
        self._reviewed_bytes = self._reviewed_bytes or self._meter.peak_bytes
        if is_paused or not self._is_asleep():
            self._asleep_since = None
            return
        if self._asleep_since is not None:
            self._slept += max(min(now - self._asleep_since, _LONGEST_STEP) - worked, 0)
        self._asleep_since = now

    def must_stop(self) -> bool:
        """Whether the time is up. A case that is heading for the memory limit is let go on to meet it."""
        if not self.is_over:
            return False
        seconds = self._seconds
        if self._reviewed_at and seconds < self._reviewed_at + _REVIEW_SECONDS:
            return False
        peak = self._meter.peak_bytes
        growth = (peak - self._reviewed_bytes) / (seconds - self._reviewed_at)
        self._reviewed_at = seconds
        self._reviewed_bytes = peak
        return peak + growth * (self._limit + _OVERTIME - seconds) < self._memory

    @property
    def _seconds(self) -> float:
        return self._meter.seconds + self._slept

    def _is_asleep(self) -> bool:
        time.sleep(_SETTLING_SECONDS)  # its output may have woken us, and it must have time to sleep again
        if any(map(processes.wants_a_processor, self._watchdog.found)):  # the starter is among them
            return False
        return not self._loop.run_once(0)  # a full pipe or a brokered call waits for us, and that is no sleep
