"""Where the guest finds the kernel's account of processes."""

import os

# Libraries take a /proc/self that exists for one that they may read. So where snippets may not, the guest
# moves it out of their way.
ASIDE = "/dev/.proc"
root = "/proc"


def write(name: str, data: bytes) -> None:
    """Writes to one of this process's own files in /proc. Raises OSError."""
    fd = os.open(f"{root}/self/{name}", os.O_WRONLY)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)
