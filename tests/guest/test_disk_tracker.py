"""The disk tracker, kept up by events, against a walk of the same folder."""

import contextlib
import os
import random
import shutil

from sandbox.guest.supervisor.disk import DiskTracker


def test_after_any_changes_it_holds_what_a_new_walk_finds(tmp_path):
    root, dice = str(tmp_path), random.Random(1)
    disk = DiskTracker([root], [], root)

    def path():
        return os.path.join(root, *dice.choices("ab", k=dice.randint(1, 4)))

    changes = [
        lambda: os.makedirs(path()),
        lambda: open(path(), "x").close(),
        lambda: os.rename(path(), path()),
        lambda: os.unlink(path()),
        lambda: shutil.rmtree(path()),
    ]
    for _ in range(300):
        for change in dice.choices(changes, [4, 3, 4, 1, 1], k=dice.randint(1, 5)):
            with contextlib.suppress(OSError):
                change()
        disk.refresh()
        found = {root, *map(str, tmp_path.rglob("*"))}
        assert (set(disk.entries), disk.used) == (found, 4096 * len(found))
    for name in os.listdir(root):
        (shutil.rmtree if os.path.isdir(f"{root}/{name}") else os.unlink)(f"{root}/{name}")
    disk.refresh()
    assert len(disk._folders) == len(disk._inside) == 1  # nothing is kept of folders that are gone
    os.close(disk._events)
