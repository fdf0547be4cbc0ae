"""A folder that keeps each state of each conversation's sandbox, for any number of processes.

Format 1, where a name is the SHA-256 of a block's bytes, of a thread's id or of a state's id:

    sandcell-store                         the format's number
    size                                   about how many bytes the blocks and the records take
    blocks/NAME                            pieces of files and variables, and each state's index of them
    conversations/NAME/states/NAME         the name of that state's index
    conversations/NAME/head                the latest state's id and the name of its index, as JSON
    conversations/NAME/pins                the blocks of a save or a restore that is under way
    conversations/NAME/record              whatever the conversation's owner keeps with it
    locks/

Every file but the size and the pins appears by a rename, after all that it names, so a kill leaves each state
whole or absent.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from sandbox import Sandbox, SandboxError
from sandbox.host import saved
from sandbox.host.sharing import HostPath, disk_cost

_FORMAT = "1"
_FOLDERS = ("blocks", "conversations", "locks")
_NAME = re.compile("[0-9a-f]{64}")


class Head(NamedTuple):
    state: str
    index_name: str


class Store:
    """`Store(folder, max_mb=4096)`. When it is full the oldest states go, but no conversation's latest.

    Raises:
        SandboxError: the folder cannot be used, or holds a store of a newer format.
    """

    def __init__(self, folder: HostPath, max_mb: float = 4096) -> None:
        if not max_mb > 0:
            raise ValueError(f"max_mb must be above 0, and is {max_mb!r}.")
        if folder == "":  # a variable that is not set must not mean the current folder
            raise ValueError("The store's folder is an empty path.")
        self.folder, self.max_mb, self.lasting = Path(folder).expanduser().absolute(), max_mb, True
        self.keeps_latest = True  # of every conversation, even when it is full
        self._blocks = str(self.folder / "blocks")
        # By process, as a fork needs its own.
        self._locks: dict[int, tuple[threading.Lock, BaseFileLock]] = {}
        self._uncollected = 0  # conversations deleted since blocks were last collected
        try:
            self._prepare()
        except OSError as error:
            raise SandboxError(f"Cannot keep a store in {self.folder}: {error.strerror}.") from None

    @classmethod
    def temporary(cls) -> "Store":
        """One that goes with this object or the process. When it is full, the oldest conversations go too."""
        store = cls(tempfile.mkdtemp(prefix="sandcell-store-"))
        store.lasting = store.keeps_latest = False
        weakref.finalize(store, _remove_if_ours, store.folder, os.getpid())
        return store

    def conversation(self, thread_id: object) -> "StoredConversation":
        return StoredConversation(self, self.folder / "conversations" / _digest(str(thread_id)))

    def conversations(self) -> list["StoredConversation"]:
        return [StoredConversation(self, path) for path in _named(self.folder / "conversations")]

    def delete(self, thread_id: object) -> None:
        """Removes a conversation's states. Raises SandboxError while a worker is advancing it."""
        conversation = self.conversation(thread_id)
        with conversation.locked():
            conversation.delete()

    def _prepare(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        marker = self.folder / "sandcell-store"
        if not os.listdir(self.folder):
            self.folder.chmod(0o700)
        if any((self.folder / name).exists() for name in (*_FOLDERS, "size")) and not marker.exists():
            raise SandboxError(f"{self.folder} holds other things under a store's names. Choose another.")
        if not marker.exists():
            _write(marker, _FORMAT.encode())
        if marker.read_bytes().strip() != _FORMAT.encode():
            raise SandboxError(f"The store in {self.folder} is damaged or from a newer Sandcell. Upgrade.")
        for name in _FOLDERS:
            (self.folder / name).mkdir(0o700, exist_ok=True)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Held briefly, so that no block is collected between being found and being pinned."""
        if (pid := os.getpid()) not in self._locks:
            made = FileLock(self.folder / "locks" / "store", mode=0o600, thread_local=False)
            self._locks.setdefault(pid, (threading.Lock(), made))
        ours, shared = self._locks[pid]
        with ours, shared.acquire(poll_interval=0.002):  # threads wait in line, so that only one polls
            yield

    def _reserve(self, size: int) -> None:
        most, counted = self.max_mb * 2**20, _read(self.folder / "size") or b""
        used = int(counted) if counted.isdigit() else None
        if used is None or used + size > most:
            used = self._collect(down_to=most * 0.9 - size)  # with some to spare, as collecting is slow
        if used + size > most:
            raise SandboxError(
                f"The store in {self.folder} is full at {self.max_mb:g} MB. "
                "Delete conversations, or raise max_mb (--store-mb)."
            )
        # In place, as ext4 goes to the disk for a rename over a file, and this follows every block.
        with open(self.folder / "size", "r+b", buffering=0) as file:
            file.write(b"%020d" % (used + size))

    def _collect(self, down_to: float) -> int:
        """Removes the blocks that nothing needs, then old states until `down_to`. Gives the size left."""
        sizes = {path.name: disk_cost(path.stat().st_size) for path in _named(self.folder / "blocks")}
        needs: Counter[str] = Counter()
        expendable: list[tuple[bool, float, Path, set[str]]] = []
        used = 0
        for conversation in self.conversations():
            used += conversation.record_size()
            head = conversation.head()
            needs.update((_read(conversation.folder / "pins") or b"").decode().split())
            pointers = {path: _read(path) or b"" for path in _named(conversation.folder / "states")}
            if head:
                pointers[conversation.folder / "head"] = head.index_name.encode()
            for path, index_name in pointers.items():
                needs.update(names := self._names_in(index_name.decode(errors="replace")))
                is_latest = head is not None and path.name in ("head", _digest(head.state))
                if not (is_latest and (self.keeps_latest or conversation.is_in_use())):
                    with contextlib.suppress(FileNotFoundError):
                        expendable.append((is_latest, path.stat().st_mtime, path, names))
        used += sum(size for name, size in sizes.items() if needs[name])
        for _, _, path, names in sorted(expendable):
            if used <= down_to:
                break
            path.unlink(missing_ok=True)
            needs.subtract(names)
            used -= sum(sizes.get(name, 0) for name in names if not needs[name])
        for name in sizes:
            if not needs[name]:
                (self.folder / "blocks" / name).unlink(missing_ok=True)
        _write(self.folder / "size", str(used).encode())
        self._uncollected = 0
        return used

    def _names_in(self, index_name: str) -> set[str]:
        try:
            return {index_name, *saved.block_names(saved.from_bytes(self._block(index_name)))}
        except (KeyError, SandboxError):  # a state without its index cannot be had again
            return set()

    def _block(self, name: str) -> bytes:
        path = self.folder / "blocks" / name
        if not _NAME.fullmatch(name) or (data := _read(path)) is None:
            raise KeyError(name)
        if saved.name_of(data) != name:
            path.unlink(missing_ok=True)  # or every later state that has these bytes would share the damage
            raise KeyError(name)
        return data


class StoredConversation:
    """One conversation's part of a store. Whoever changes it holds its lock."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder
        # The kernel lets go of it when the process dies.
        self._lock = FileLock(store.folder / "locks" / folder.name, timeout=0, mode=0o600, thread_local=False)
        self._safe: set[str] = set()  # blocks that cannot be collected during this save
        self._last_saved: tuple[str, set[str]] = "", set()  # an index's name, and the names in it

    def lock(self) -> None:
        """Each call needs its `unlock`. Raises SandboxError if another worker has the lock."""
        try:
            self._lock.acquire()
        except Timeout:
            raise SandboxError("Another worker is advancing this conversation. Try again later.") from None

    def unlock(self) -> None:
        if self._lock.lock_counter == 1 and not self.folder.exists():
            # Safe for the holder, as filelock does not count a lock that it wins on a removed file.
            with contextlib.suppress(OSError):
                os.unlink(self._lock.lock_file)
        self._lock.release()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.lock()
        try:
            yield
        finally:
            self.unlock()

    def is_in_use(self) -> bool:
        with contextlib.suppress(SandboxError), self.locked():
            return False
        return True

    def head(self) -> Head | None:
        with contextlib.suppress(ValueError):
            match json.loads(_read(self.folder / "head") or b""):
                case {"state": str(state), "index": str(index_name)}:
                    return Head(state, index_name)
        return None

    def find(self, state: str) -> Head | None:
        index_name = _read(self.folder / "states" / _digest(state))
        return Head(state, index_name.decode(errors="replace")) if index_name else None

    def save(self, box: Sandbox, state: str, *other_ids: str) -> Head:
        """Keeps what the sandbox holds as the latest, and under each of the ids that is new.

        Raises:
            SandboxError, OSError: it was not kept.
        """
        with self._pinning():
            index = saved.to_bytes(kept := box.save_to(self))
            if not self.has(index_name := saved.name_of(index)):
                self.put(index_name, index)
            self._last_saved = index_name, {index_name, *saved.block_names(kept)}
            with self.store._exclusive():
                for each in state, *other_ids:
                    if not self.find(each):
                        _write(self.folder / "states" / _digest(each), index_name.encode())
                return self._move_head(Head(state, index_name))

    def is_whole(self, state: Head) -> bool:
        names = self.store._names_in(state.index_name)
        return bool(names) and all((self.store.folder / "blocks" / name).exists() for name in names)

    def restore(self, box: Sandbox, state: Head) -> Mapping[str, str]:
        """Gives the variables that did not come back. Raises SandboxError if the state cannot be had."""
        try:
            with self._pinning():
                self.has(state.index_name)
                kept = saved.from_bytes(self.get(state.index_name))
                with self.store._exclusive():
                    self._pin(saved.block_names(kept))
                missing = box.restore(kept, self)
                with self.store._exclusive():
                    self._move_head(state)
        except (KeyError, OSError) as error:
            raise SandboxError(f"The store has lost a part of the state: {error}") from None
        return missing

    def read_record(self) -> bytes | None:
        return _read(self.folder / "record")

    def record_size(self) -> int:
        try:
            return (self.folder / "record").stat().st_size
        except FileNotFoundError:
            return 0

    def write_record(self, data: bytes, most_unreserved: float = float("inf")) -> None:
        """Raises SandboxError if the record grows by more than that, and the store is full."""
        self.folder.mkdir(0o700, exist_ok=True)
        if (growth := len(data) - self.record_size()) <= most_unreserved:
            return _write(self.folder / "record", data)
        with self.store._exclusive():
            self.store._reserve(growth)
            _write(self.folder / "record", data)

    def delete(self) -> None:
        with self.store._exclusive():
            if self.folder.exists():
                shutil.rmtree(self.folder)
                self.store._uncollected += 1
                # Collecting reads the whole store, so a temporary one waits until that is worth it.
                left = os.listdir(self.folder.parent)
                if self.store.lasting or self.store._uncollected * 4 >= len(left):
                    self.store._collect(down_to=float("inf"))
        with contextlib.suppress(SandboxError), self.locked():
            pass  # the last `unlock`, this or another's, removes the lock's file

    @contextlib.contextmanager
    def _pinning(self) -> Iterator[None]:
        """Meanwhile, no block that `has` was asked about is collected."""
        for folder in self.folder, self.folder / "states":
            folder.mkdir(0o700, exist_ok=True)
        self._safe = self._names_in_head()
        try:
            yield
        finally:
            self._safe = set()
            with self.store._exclusive():
                (self.folder / "pins").unlink(missing_ok=True)

    def _names_in_head(self) -> set[str]:
        if not (head := self.head()):
            return set()
        if head.index_name == self._last_saved[0]:
            with contextlib.suppress(KeyError):
                self.get(head.index_name)  # without it, the blocks are not safe
                return set(self._last_saved[1])
        return self.store._names_in(head.index_name)

    def _pin(self, names: set[str]) -> None:
        """Call it with the store's lock."""
        with open(self.folder / "pins", "ab", opener=_private) as pins:
            pins.write("".join(f"\n{name}" for name in names - self._safe).encode())
        self._safe |= names

    def _move_head(self, head: Head) -> Head:
        _write(self.folder / "head", json.dumps({"state": head.state, "index": head.index_name}).encode())
        return head

    # What a sandbox saves to and restores from:

    def has(self, name: str) -> bool:
        path = os.path.join(self.store._blocks, name)
        if name not in self._safe and os.path.exists(path):
            with self.store._exclusive():
                self._pin({name})
        return name in self._safe and os.path.exists(path)

    def put(self, name: str, data: bytes) -> None:
        incoming = self.folder / "incoming"  # where a kill's leftover is overwritten or deleted
        try:
            with open(incoming, "wb", opener=_private) as file:
                file.write(data)
            with self.store._exclusive():
                self._pin({name})
                self.store._reserve(disk_cost(len(data)))
                os.replace(incoming, os.path.join(self.store._blocks, name))
        except BaseException:
            incoming.unlink(missing_ok=True)
            raise

    def get(self, name: str) -> bytes:
        return self.store._block(name)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _named(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if _NAME.fullmatch(name)]
    except FileNotFoundError:
        return []


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write(path: Path, data: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".new-")
    with open(descriptor, "wb") as file:
        file.write(data)
    os.replace(temporary, path)


def _remove_if_ours(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must not remove its parent's
        shutil.rmtree(folder, ignore_errors=True)
