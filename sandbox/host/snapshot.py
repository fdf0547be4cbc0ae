"""A state's large buffers in sealed memory, which local guests map copy-on-write."""

import contextlib
import copy
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Self

from ..wire.messages import BLOCK_SIZE, LEAST_MAPPED, MALLOC_HEADER, SNAPSHOT_NAME, MappedStream
from . import saved
from .saved import Blocks, SavedBytes, SavedState

IS_POSSIBLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "memfd_create")
# Conda's builds of Python lack these in `fcntl`.
_F_ADD_SEALS = 1033
_F_GET_SEALS = 1034
_ALL_SEALS = 0xF  # F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW and F_SEAL_WRITE


class Snapshot:
    """A store of blocks. Those that are given to `add` lie in a memfd, and the rest are in `others`.

    The added ones have random names: they never leave this process, so no hash has to vouch for them.
    """

    def __init__(self, others: Blocks) -> None:
        from ..guest.linux import kernel

        self._others = others
        self._fd = kernel.memfd_create(SNAPSHOT_NAME)
        self._places: dict[str, tuple[int, int]] = {}  # each one's offset and size
        self._end = MALLOC_HEADER

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._fd)

    def has(self, name: str) -> bool:
        return self.holds(name) or self._others.has(name)

    def put(self, name: str, data: bytes) -> None:
        self._others.put(name, data)

    def get(self, name: str) -> bytes:
        if not self.holds(name):
            return self._others.get(name)
        offset, size = self._places[name]
        return os.pread(self._fd, size, offset)

    def holds(self, name: str) -> bool:
        return name in self._places

    def add(self, data: bytes) -> str:
        """Appends a buffer's next block, and returns its name. Raises OSError."""
        offset = self._end
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._fd, rest, offset + len(data) - len(rest)) :]
        self._places[name := os.urandom(32).hex()] = offset, len(data)
        self._end = offset + len(data) + -len(data) % mmap.PAGESIZE  # only a buffer's last block leaves a gap
        return name

    def take_buffers(self, state: SavedState) -> SavedState:
        """Reads and checks the state's large buffers. Returns the state with their new names.

        Raises:
            OSError: there is no room for them.
            StateDamaged, RestoreFailed: a block is wrong, or cannot be read now.
        """
        state = copy.copy(state)
        state.streams = streams = list(state.streams)
        for number in large_buffers(state):
            left = streams[number].size
            names = []
            for name in streams[number].blocks:
                data = saved.fetch(self._others, name)
                if (left := left - len(data)) < 0:
                    break
                names.append(self.add(data))
            if left:
                raise saved.damaged("a size does not fit its blocks")
            streams[number] = SavedBytes(size=streams[number].size, blocks=names)
        return state

    def places_of(self, state: SavedState) -> dict[int, MappedStream]:
        """Returns by number the state's buffers that lie here in one piece."""
        found = {}
        for number in large_buffers(state):
            stream = state.streams[number]
            offsets = [self._places[name][0] for name in stream.blocks if self.holds(name)]
            if offsets and offsets == list(range(offsets[0], offsets[0] + stream.size, BLOCK_SIZE)):
                found[number] = MappedStream(number=number, offset=offsets[0], size=stream.size)
        return found

    def sealed(self) -> int:
        """Returns the descriptor, once the kernel has closed the memory to every change, for good."""
        import fcntl

        try:
            fcntl.fcntl(self._fd, _F_ADD_SEALS, _ALL_SEALS)
        except PermissionError:  # another twin's load came first
            if fcntl.fcntl(self._fd, _F_GET_SEALS) & _ALL_SEALS != _ALL_SEALS:
                raise
        return self._fd


@contextlib.contextmanager
def mappable(state: SavedState, blocks: Blocks) -> Iterator[tuple[SavedState, Blocks]]:
    """Yields a state and its blocks with the large buffers in a snapshot, if there is room for one."""
    with contextlib.ExitStack() as stack:
        if large_buffers(state) and not isinstance(blocks, Snapshot):
            with contextlib.suppress(OSError):  # then they go through the channel
                snapshot = stack.enter_context(Snapshot(blocks))
                state = snapshot.take_buffers(state)
                blocks = snapshot
        yield state, blocks


def large_buffers(state: SavedState) -> list[int]:
    """Returns the numbers of the streams that are worth mapping. The first two are pickles."""
    streams = state.streams if state.version > 1 and IS_POSSIBLE else ()
    return [number for number, stream in enumerate(streams) if number > 1 and stream.size >= LEAST_MAPPED]
