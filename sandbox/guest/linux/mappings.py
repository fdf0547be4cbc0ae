"""The memory that a process shares with files, or with its own forks."""

import os
from collections.abc import Iterable

from ...wire.messages import Region
from . import procfs
from .processes import read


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


def mapped_files(pids: Iterable[int]) -> set[str]:
    """Those that may change with no write call."""
    return {region.path for pid in pids for region in shared_regions(pid) if region.writable and region.path}
