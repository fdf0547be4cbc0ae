"""One conversation's part of a store: its states, its record and its lock."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from .. import atomic
from ..errors import StateDamaged
from ..host import saved
from ..host.saved import SavedState
from ..host.saver import verify
from ..host.sharing import disk_cost
from . import layout
from .blocks import BlockStore
from .layout import Head
from .locks import ConversationLock

_RECENT = 3  # states with no id of their own are kept in turn under so many ids
_SHORT_NAME = 12


class OlderState(NamedTuple):
    """A whole state that can stand in for a damaged one."""

    head: Head
    saved_at: datetime

    @property
    def name(self) -> str:
        return self.head.index_name[:_SHORT_NAME]

    def __str__(self) -> str:
        return f"{self.name}, saved at {self.saved_at:%Y-%m-%d %H:%M:%S %Z}"

    def note(self) -> str:
        return f"The session went back to its state {self}. What came after that is gone."


class StoredConversation:
    """The states of one session in a store.

    Whoever changes it holds its lock. It is also the `Blocks` that its states are saved to.
    """

    def __init__(self, store: BlockStore, folder: Path) -> None:
        self.store = store
        self.folder = folder
        self._lock = None if store.is_claimed else ConversationLock(folder, store.lock)
        self._blocks = str(store.folder / "blocks")
        self._safe: set[str] = set()  # blocks that cannot be collected during this save or restore
        self._pinners = 0
        self._owner: str | None = None
        self._last_saved: tuple[str, set[str]] = "", set()  # an index's name, and the names in it

    def charge_to(self, owner: str) -> None:
        """Counts what it holds towards this owner's share, if the store has shares."""
        self._owner = owner
        if self.store.shares and self.folder.exists():
            self.store.shares.assign(self.folder, owner)

    def lock(self, seconds: float = 0) -> None:
        """Takes the conversation's lock.

        Each call needs its `unlock`. Raises SandboxBusy if another worker has the lock for that long.
        """
        try:
            if self.store.is_gone:
                self.store.prepare()
            if self._lock:
                self._lock.acquire(seconds)
        except OSError as error:
            raise self.store.refusal(error) from None

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    @contextlib.contextmanager
    def locked(self, seconds: float = 0) -> Iterator[None]:
        self.lock(seconds)
        try:
            yield
        finally:
            self.unlock()

    def is_in_use(self) -> bool:
        return self._lock is not None and self._lock.is_taken()

    def head(self) -> Head | None:
        """Gives the latest state, or None if there is none. Raises StateDamaged."""
        head = layout.read_head(self.folder)
        if not head and self.store.keeps_latest and layout.named(self.folder / "states"):
            raise saved.damaged("the store's note of its latest state is missing")
        return head

    def head_if_readable(self) -> Head | None:
        with contextlib.suppress(StateDamaged):
            return self.head()
        return None

    def damage_to_head(self) -> StateDamaged | None:
        try:
            self.head()
        except StateDamaged as damage:
            return damage
        return None

    def find(self, state: str) -> Head | None:
        """Gives the state just as it was when it got this id."""
        index_name = layout.read(self.folder / "states" / layout.digest(state))
        return None if index_name is None else Head(state, index_name.decode(errors="replace"))

    def is_whole(self, state: Head) -> bool:
        """Says whether all of its blocks are there. It does not read them."""
        names = self.store.names_in(state.index_name)
        return bool(names) and all(os.path.exists(os.path.join(self._blocks, name)) for name in names)

    def reads_whole(self, state: Head) -> bool:
        """Reads all of its blocks. Each that is damaged is removed, so that the next save writes it anew."""
        is_whole = bool(names := self.store.names_in(state.index_name))
        for name in names:
            try:
                self.get(name)
            except KeyError:
                is_whole = False
        return is_whole

    def keep(self, state: Head) -> OlderState:
        """Gives a state an id that no later save takes over."""
        self._make_folders()
        with self.store.lock.held():
            name = layout.digest(f"kept {state.index_name}")
            atomic.write(self.folder / "states" / name, state.index_name.encode())
        return OlderState(state, datetime.now().astimezone())

    def forget(self, states: Iterable[str]) -> None:
        """Removes the states with these ids. Only a lasting store is rid of their blocks at once."""
        with self.store.lock.held():
            for state in states:
                (self.folder / "states" / layout.digest(state)).unlink(missing_ok=True)
            self.store.note_deletion(self.store.lasting)

    def whole_states(self) -> Iterator[OlderState]:
        """Yields the states whose every block reads right, newest first."""
        paths = sorted(layout.named(self.folder / "states"), key=os.path.getmtime, reverse=True)
        for path in paths:
            with contextlib.suppress(StateDamaged, FileNotFoundError):
                saved_at = datetime.fromtimestamp(path.stat().st_mtime).astimezone()
                index_name = path.read_bytes().decode(errors="replace")
                verify(self._index(index_name), self)
                yield OlderState(Head(f"back at {index_name}", index_name), saved_at)

    @contextlib.contextmanager
    def reading(self, state: Head) -> Iterator[SavedState]:
        """Gives a state's index, and keeps its blocks from being collected. Raises StateDamaged."""
        with self.writing():
            self.has(state.index_name)
            index = self._index(state.index_name)
            with self.store.lock.held():
                self._pin(saved.block_names(index))
            yield index

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps each block that `has` is asked about, or `put` is given, from being collected."""
        if self.store.is_gone:
            self.store.prepare()
        self._safe |= self._names_in_head()
        self._pinners += 1  # a guest that dies during a save is restored within it
        try:
            yield
        finally:
            self._pinners -= 1
            if not self._pinners:
                self._safe = set()
                with self.store.lock.held():
                    (self.folder / "pins").unlink(missing_ok=True)

    def commit(self, index: SavedState, state: str, ids: Sequence[str]) -> Head:
        """Makes what was just written the latest state, and keeps it under each of `ids` that is new."""
        data = saved.to_bytes(index)
        if not self.has(index_name := saved.name_of(data)):
            self.put(index_name, data)
        new_ids = [each for each in ids if not self.find(each)]
        if not new_ids and index_name != self._last_saved[0]:
            new_ids = [min((f"recent {number}" for number in range(_RECENT)), key=self._saved_at)]
        self._make_folders()
        with self.store.lock.held():
            layout.write_head(self.folder, head := Head(state, index_name))
            for each in new_ids:
                atomic.write(self.folder / "states" / layout.digest(each), index_name.encode())
        self._last_saved = index_name, {index_name, *saved.block_names(index)}
        return head

    def move_head(self, head: Head) -> None:
        with self.store.lock.held():
            layout.write_head(self.folder, head)

    def read_record(self) -> bytes | None:
        return layout.read(self.folder / "record")

    def write_record(self, data: bytes, max_unreserved: float = float("inf")) -> None:
        """Stores the owner's record.

        Raises StoreFull if the disk is full, or the store is and the record grows by more than that.
        """
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            if (growth := len(data) - layout.size_of(self.folder / "record")) <= max_unreserved:
                return atomic.write(self.folder / "record", data)
            with self.store.lock.held():
                self._reserve(growth)
                atomic.write(self.folder / "record", data)
        except OSError as error:
            raise self.store.refusal(error) from None

    def delete(self, collect_now: bool | None = None) -> None:
        """Removes it. By default, only a lasting store is rid of its blocks at once."""
        with self.store.lock.held():
            if self.folder.exists():
                shutil.rmtree(self.folder)
                self.store.note_deletion(self.store.lasting if collect_now is None else collect_now)
            self.is_in_use()  # the last to let go of the lock, this or another, removes its file

    def has(self, name: str) -> bool:
        path = os.path.join(self._blocks, name)
        if name not in self._safe and os.path.exists(path):
            with self.store.lock.held():
                self._pin({name})
        return name in self._safe and os.path.exists(path)

    def put(self, name: str, data: bytes) -> None:
        incoming = self.folder / "incoming"  # where a kill's leftover is overwritten or deleted
        try:
            try:
                self.folder.mkdir(0o700, exist_ok=True)
                with open(incoming, "wb", opener=layout.private) as file:
                    file.write(data)
                with self.store.lock.held():
                    self._pin({name})
                    self._reserve(disk_cost(len(data)))
                    os.replace(incoming, os.path.join(self._blocks, name))
            except BaseException:
                incoming.unlink(missing_ok=True)
                raise
        except OSError as error:
            raise self.store.refusal(error) from None

    def get(self, name: str) -> bytes:
        return self.store.read_block(name)

    def _reserve(self, size: int) -> None:
        if self._owner:
            self.charge_to(self._owner)  # its folder may be new
        self.store.reserve(size, self._owner)

    def _index(self, index_name: str) -> SavedState:
        try:
            return saved.from_bytes(self.get(index_name))
        except KeyError:
            raise saved.damaged("its index is missing, or is not what was saved") from None

    def _saved_at(self, state: str) -> int:
        try:
            return (self.folder / "states" / layout.digest(state)).stat().st_mtime_ns
        except FileNotFoundError:
            return 0

    def _make_folders(self) -> None:
        for folder in self.folder, self.folder / "states":
            folder.mkdir(0o700, exist_ok=True)

    def _names_in_head(self) -> set[str]:
        if not (head := self.head_if_readable()):
            return set()
        if head.index_name == self._last_saved[0]:
            with contextlib.suppress(KeyError):
                self.get(head.index_name)  # without it, the blocks are not safe
                return self._last_saved[1]
        return self.store.names_in(head.index_name)

    def _pin(self, names: set[str]) -> None:
        """Keeps blocks from being collected.

        Call it with the store's lock. The latest state needs no pin, so waking at it writes nothing.
        """
        if not (new := names - self._safe):
            return
        try:
            self.folder.mkdir(0o700, exist_ok=True)
            with open(self.folder / "pins", "ab", opener=layout.private) as pins:
                pins.write("".join(f"\n{name}" for name in new).encode())
        except OSError as error:
            raise self.store.refusal(error) from None
        self._safe |= new
