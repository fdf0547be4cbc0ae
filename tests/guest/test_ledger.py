"""The ledger, kept up by events, against a walk of the same folder."""

import contextlib
import os
import random
import shutil

from sandbox.guest.supervisor.ledger import Ledger


def test_after_any_changes_it_holds_what_a_new_walk_finds(tmp_path):
    root, dice = str(tmp_path), random.Random(1)
    ledger = Ledger([root], [], root)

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
        ledger.refresh()
        found = {root, *map(str, tmp_path.rglob("*"))}
        assert (set(ledger.entries), ledger.used) == (found, 4096 * len(found))
    for name in os.listdir(root):
        (shutil.rmtree if os.path.isdir(f"{root}/{name}") else os.unlink)(f"{root}/{name}")
    ledger.refresh()
    assert len(ledger._folders) == len(ledger._inside) == 1  # nothing is kept of folders that are gone
    os.close(ledger._events)
