"""A small disk of the tests' own, which can be filled, and ways to damage a store."""

import contextlib
import os
import subprocess
from pathlib import Path

from support import missing


class SmallDisk:
    def __init__(self, folder, megabytes=24):
        self.folder = Path(folder).absolute()
        self.folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", self.folder]
        if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
            missing("a disk that can be filled needs the right to mount")
        self._megabytes = megabytes

    def fill(self):
        with contextlib.suppress(OSError), open(self.folder / "filler", "ab", buffering=0) as filler:
            for _ in range(self._megabytes + 1):
                filler.write(bytes(1 << 20))

    def free(self):
        (self.folder / "filler").unlink(missing_ok=True)

    @contextlib.contextmanager
    def full(self):
        self.fill()
        try:
            yield
        finally:
            self.free()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        subprocess.run(["umount", "--lazy", self.folder], check=True)


def damage_block(store, content):
    (path,) = (path for path in Path(store, "blocks").iterdir() if path.read_bytes() == content)
    path.write_bytes(b"rot")


def damage_heads(store):
    heads = list(Path(store).glob("conversations/*/head"))
    assert heads
    for path in heads:
        path.write_bytes(b"{rot")
