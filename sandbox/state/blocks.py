"""A store's blocks: reading them, counting their size, and collecting those that no state needs."""

import contextlib
import errno
import os
from collections import Counter
from pathlib import Path

from .. import atomic
from ..errors import SandboxError, SaveFailed, StateDamaged, StoreFull, StoreUnusable
from ..host import saved
from ..host.sharing import disk_cost
from . import layout
from .locks import ConversationLock, StoreLock
from .shares import StoreShares

_FOLDERS = ("blocks", "conversations", "locks")
_WORTH_COLLECTING = 128 << 20  # bytes


class BlockStore:
    """The part of a Store that its conversations share."""

    def __init__(self, folder: Path, max_mb: float) -> None:
        self.folder = folder
        self.max_mb = max_mb
        self.place = f"in {folder}"  # for errors. A server changes it, as its paths are not for its clients
        self.lasting = True  # other processes may use it, now or later
        self.keeps_latest = True  # of every conversation, even when it is full
        self.is_claimed = False  # this process alone uses the conversations that it opens from now on
        self.shares: StoreShares | None = None  # for a claimed store with several owners
        self.lock = StoreLock(folder)
        self._uncollected = 0  # conversations deleted since blocks were last collected

    def prepare(self) -> None:
        """Makes the store's folders, if they are not there. Raises SandboxError or OSError."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        marker = self.folder / "sandcell-store"
        ours = b"%d" % layout.FORMAT
        if not os.listdir(self.folder):
            self.folder.chmod(0o700)
        if any((self.folder / name).exists() for name in (*_FOLDERS, "size")) and not marker.exists():
            raise StoreUnusable(f"{self.folder} holds other things under a store's names. Choose another.")
        if not marker.exists():
            atomic.write(marker, ours)
        found = marker.read_bytes().strip()
        if found == b"1":  # an older Sandcell must now keep out: it would collect what it cannot read
            layout.overwrite(marker, ours)
        elif found != ours:
            raise StoreUnusable(f"The store {self.place} is damaged or from a newer Sandcell. Upgrade.")
        for name in _FOLDERS:
            (self.folder / name).mkdir(0o700, exist_ok=True)

    @property
    def is_gone(self) -> bool:
        """Whether its folder has been removed from under it, as by a cleaner of temporary files."""
        return not (self.folder / "sandcell-store").exists()

    def read_block(self, name: str) -> bytes:
        """Returns a block.

        Raises KeyError if it is absent or damaged, and OSError if it cannot be read now.
        """
        path = self.folder / "blocks" / name
        if not layout.NAME.fullmatch(name) or (data := layout.read(path)) is None:
            raise KeyError(name)
        if saved.name_of(data) != name:
            path.unlink(missing_ok=True)  # or every later state that has these bytes would share the damage
            raise KeyError(name)
        return data

    def names_in(self, index_name: str) -> set[str]:
        """Gives the blocks that a state needs: none if its index is damaged, as it cannot be had again."""
        try:
            return {index_name, *saved.block_names(saved.from_bytes(self.read_block(index_name)))}
        except (KeyError, SandboxError):
            return set()

    def reserve(self, size: int, owner: str | None = None) -> None:
        """Counts that many more bytes as used. Call it with the lock. Raises StoreFull."""
        counts = (layout.read(self.folder / "size") or b"").split()
        if (
            counts
            and all(count.isdigit() for count in counts)
            and (not self.shares or self.shares.is_counted)
        ):
            used = int(counts[0])
            collected = int(counts[-1])
        else:
            used = collected = self._collect()
        if used + size > (max_bytes := self._max_bytes_for(owner, size)):
            # With some to spare, as collecting is slow.
            used = collected = self._collect(max_bytes * 0.9 - size)
        elif used > max(2 * collected, _WORTH_COLLECTING):  # a session that is saved often leaves much behind
            used = collected = self._collect()
        if used + size > self.max_mb * 2**20:
            raise StoreFull(
                f"The store {self.place} is full at {self.max_mb:g} MB. "
                "Delete sessions, or raise max_mb (--store-mb)."
            )
        if used + size > self._max_bytes_for(owner, size):
            raise StoreFull(
                f"The store {self.place} is full at {self.max_mb:g} MB for {owner}, as the rest is kept "
                "for others. Delete sessions, or raise --store-mb."
            )
        self._write_size(used + size, collected)
        if self.shares and owner:
            self.shares.add(owner, size)

    def note_deletion(self, collect_now: bool) -> None:
        """Collects a deleted conversation's blocks, now or once that is worth reading the whole store."""
        self._uncollected += 1
        if collect_now or self._uncollected * 4 >= len(layout.named(self.folder / "conversations")):
            self._collect()

    def refusal(self, error: OSError) -> SandboxError:
        """Gives the error for a write that failed. On a full disk, it first makes what room it can."""
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            return SaveFailed(f"The store {self.place} cannot be written: {error.strerror or error}.")
        with contextlib.suppress(OSError), self.lock.held():
            self._collect()
        return StoreFull(f"The disk of the store {self.place} is full. Make room, and try again.")

    def _max_bytes_for(self, owner: str | None, size: int) -> float:
        max_bytes = self.max_mb * 2**20
        if self.shares and owner:
            return max_bytes - self.shares.kept_from(owner, size, int(max_bytes))
        return max_bytes

    def _collect(self, down_to: float = float("inf")) -> int:
        """Removes the blocks that nothing needs, then old states until `down_to`. Gives the size left."""
        sizes = {path.name: disk_cost(layout.size_of(path)) for path in layout.named(self.folder / "blocks")}
        needs: Counter[str] = Counter()
        expendable: list[tuple[bool, float, Path, set[str]]] = []
        records: dict[Path, int] = {}
        kept: dict[Path, set[str]] = {}  # the blocks that each conversation cannot be made to give up
        for folder in layout.named(self.folder / "conversations"):
            records[folder] = layout.size_of(folder / "record")
            kept[folder] = set((layout.read(folder / "pins") or b"").decode(errors="replace").split())
            needs.update(kept[folder])
            for path, index_name, is_latest in _states_of(folder):
                needs.update(names := self.names_in(index_name))
                if is_latest and (self.keeps_latest or ConversationLock(folder, self.lock).is_taken()):
                    kept[folder] |= names
                    continue
                with contextlib.suppress(FileNotFoundError):
                    expendable.append((is_latest, path.stat().st_mtime, path, names))
        used = sum(records.values()) + sum(size for name, size in sizes.items() if needs[name])
        for _, _, path, names in sorted(expendable):
            if used <= down_to:
                break
            path.unlink(missing_ok=True)
            needs.subtract(names)
            used -= sum(sizes.get(name, 0) for name in names if not needs[name])
        for name in sizes:
            if not needs[name]:
                (self.folder / "blocks" / name).unlink(missing_ok=True)
        self._write_size(used, used)
        if self.shares:
            self.shares.recount(records, kept, sizes)
        self._uncollected = 0
        return used

    def _write_size(self, used: int, collected: int) -> None:
        # In place, as ext4 goes to the disk for a rename over a file, and this follows every block.
        layout.overwrite(self.folder / "size", b"%020d %020d" % (used, collected))


def _states_of(folder: Path) -> list[tuple[Path, str, bool]]:
    """Gives each file of a conversation that names a state, its index, and whether it is the latest."""
    paths = layout.named(folder / "states")
    indexes = {path: (layout.read(path) or b"").decode(errors="replace") for path in paths}
    try:
        head = layout.read_head(folder)
    except StateDamaged:  # any of them may be the latest
        return [(path, index_name, True) for path, index_name in indexes.items()]
    if not head:
        return [(path, index_name, False) for path, index_name in indexes.items()]
    indexes[folder / "head"] = head.index_name
    latest = ("head", layout.digest(head.state))
    return [(path, index_name, path.name in latest) for path, index_name in indexes.items()]
