"""The memory that a process shares with files, or with its own forks."""

import contextlib
import os
from collections.abc import Iterable

from ...wire.messages import Region
from . import kernel, procfs
from .processes import read

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20


def shared_regions(pid: int) -> list[Region]:
    regions = []
    for line in read(f"{procfs.root}/{pid}/maps").splitlines():
        if b"s " in line and (fields := line.split(maxsplit=5))[1].endswith(b"s"):
            start, end = (int(address, 16) for address in fields[0].split(b"-"))
            path = os.fsdecode(fields[5]) if fields[5:] else ""
            regions.append(
                Region(
                    address=start,
                    size=end - start,
                    writable=fields[1].startswith(b"rw"),
                    offset=int(fields[2], 16),
                    inode=int(fields[4]),
                    path=path if path.startswith("/") and not path.endswith(" (deleted)") else "",
                )
            )
    return regions


def gather_into_huge_pages() -> None:
    """Moves the heap into huge pages, so that a fork takes 512 pages at a time. It needs Linux 6.1."""
    for line in read(f"{procfs.root}/self/maps").splitlines():
        span, rights, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        if rights == b"rw-p" and name in ([], [b"[heap]"]) and end - start >= _HUGE_PAGE:
            with contextlib.suppress(OSError):
                kernel.call("madvise", start, end - start, _MADV_COLLAPSE)


def mapped_files(pids: Iterable[int]) -> set[str]:
    """Returns the files that these processes can change through a mapping, with no write call."""
    return {region.path for pid in pids for region in shared_regions(pid) if region.writable and region.path}
