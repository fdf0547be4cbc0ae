"""Finds the job that has broken a limit. The limits are shared, so that is the one whose use was growing."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

from ...wire.messages import Cause
from ..linux import processes, procfs
from .disk import BLOCK
from .watchdog import keepers_of

_NO_JOB = 0


class _Use(NamedTuple):
    pages: float = 0
    threads: float = 0
    written: float = 0
    seconds: float = 0


class Blame:
    """Compares each process with the last readings at which the limits held."""

    def __init__(self, found: list[processes.Process]) -> None:
        self._last = _read(found)
        self._before_last = self._last

    def note_limits_hold(self, found: list[processes.Process]) -> None:
        self._before_last = self._last
        self._last = _read(found)

    def culprit(
        self, cause: Cause, found: list[processes.Process], keepers: Container[int], must_be_a_job: bool
    ) -> int | None:
        """Returns the keeper of the job to end, or None if something else is at fault."""
        owners = keepers_of(found, keepers)
        now = _read(found)

        def growth(field: str, since: dict[int, _Use]) -> Counter[int]:
            totals: Counter[int] = Counter({_NO_JOB: 0})  # first, so that it wins a tie
            for pid, use in now.items():
                more = getattr(use, field) - getattr(since.get(pid, _Use()), field)
                totals[owners.get(pid, _NO_JOB)] += max(more, 0)
            return totals

        if cause not in ("memory", "processes"):
            # A write may fall between a look at the disk and the reading after it.
            written = growth("written", self._before_last)
            is_telling = cause == "disk" and max(written.values()) >= BLOCK  # a sparse file needs no write
            return _largest(written if is_telling else growth("seconds", self._before_last)) or None
        field = "pages" if cause == "memory" else "threads"
        held = growth(field, {})
        if must_be_a_job:
            del held[_NO_JOB]
            return _largest(held) if held else None
        grown = growth(field, self._last)
        if (largest := _largest(held)) and grown[largest]:
            return largest
        return _largest(grown) or None


def _largest(totals: Counter[int]) -> int:
    return totals.most_common(1)[0][0]


def _read(found: list[processes.Process]) -> dict[int, _Use]:
    return {
        each.pid: _Use(each.resident_pages, each.threads, _written(each.pid), processes.cpu_seconds(each.pid))
        for each in found
    }


def _written(pid: int) -> int:
    """Returns the bytes that a process has written, with those of the children that it has waited for."""
    return int((processes.read(f"{procfs.root}/{pid}/io").partition(b"wchar:")[2] or b"0").split()[0])
