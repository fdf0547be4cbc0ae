"""Keeps part of something that several owners use for each of them, so that none can take it all."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path


def share_of(capacity: int, owners: Collection[str]) -> int:
    """Returns what is kept for each owner. That is half of the capacity in all; the rest is anybody's."""
    return max(capacity // (2 * len(owners)), 1) if capacity >= len(owners) else 0


def kept_for_others(
    capacity: int, owners: Collection[str], used: Mapping[str, int], owner: str, wanted: int
) -> int:
    """Returns how much must be left free when `owner` takes `wanted` more."""
    share = share_of(capacity, owners)
    if used.get(owner, 0) + wanted <= share:  # even if others took theirs before there were so many owners
        return 0
    return sum(max(share - used.get(other, 0), 0) for other in owners if other != owner)


class StoreShares:
    """Counts each owner's bytes in a store that one process has claimed. Use it with the store's lock."""

    def __init__(self, owners: Callable[[], Collection[str]]) -> None:
        self._owners = owners
        self._owner_of: dict[Path, str] = {}  # each conversation's
        self._used: Counter[str] = Counter()
        self._in_common: Counter[str] = Counter()  # of the blocks that it needs with other owners
        self.is_counted = False

    def assign(self, folder: Path, owner: str) -> None:
        self._owner_of[folder] = owner

    def add(self, owner: str, size: int) -> None:
        self._used[owner] += size

    def kept_from(self, owner: str, size: int, max_bytes: int) -> int:
        """Returns the bytes that must be left free when `owner` stores `size` more."""
        # Or two owners who store the same things would never seem to have used their shares.
        wanted = size + self._in_common[owner]
        return kept_for_others(max_bytes, self._owners(), self._used, owner, wanted)

    def recount(
        self, records: Mapping[Path, int], needs: Mapping[Path, set[str]], sizes: Mapping[str, int]
    ) -> None:
        """Counts anew, from each conversation's record and the blocks of its latest state.

        A block that several owners need, as of a file that every session gets, takes nothing that is kept.
        """
        self._owner_of = {folder: owner for folder, owner in self._owner_of.items() if folder in records}
        self._used = Counter()
        self._in_common = Counter()
        owners_of_block: dict[str, set[str]] = {}
        for folder, owner in self._owner_of.items():
            self._used[owner] += records[folder]
            for name in needs[folder]:
                owners_of_block.setdefault(name, set()).add(owner)
        for name, owners in owners_of_block.items():
            for owner in owners:
                (self._in_common if len(owners) > 1 else self._used)[owner] += sizes.get(name, 0)
        self.is_counted = True
