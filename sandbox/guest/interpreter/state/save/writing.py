"""The work of the fork that saves: it pickles the entries, and sends the host their bytes.

The first stream is a run of pickles that share one memo. The second is their plan: the surroundings, and
which pickle is which. Each large buffer, such as an array's data, is a further stream, and is never copied.
"""

import _signal  # type: ignore[import-not-found]
import sys
from collections.abc import Callable, Iterable
from typing import Any

from .. import entries
from ..common.blocks import SMALL, BlockWriter
from ..common.scope import EntryKey, SaveScope
from ..reducers import generators
from ..surroundings import Surroundings
from .pickling import Pickler

STALL_SECONDS = 10.0  # seconds in which an entry must give some bytes
_STALL_SECONDS_AFTER_A_HANG = 0.5
_TOO_LARGE = "it would be larger than the memory limit"


class EarlierSaves:
    """What earlier saves have found, so that the usual one takes a single pass."""

    def __init__(self) -> None:
        self.failed: set[EntryKey] = set()
        self.large: set[EntryKey] = set()
        self.hung: dict[EntryKey, int] = {}  # with the id of the value


class _Sink:
    """The pickler's file. Without `blocks`, it only counts."""

    def __init__(self, blocks: BlockWriter | None, most: int) -> None:
        self._blocks = blocks
        self._most = most
        self.size = 0  # of the present pickle
        self.stall_seconds = STALL_SECONDS

    def write(self, data: Any) -> None:
        view = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.size += view.nbytes
        if self.size > self._most:
            raise MemoryError(_TOO_LARGE)
        if self._blocks:
            _set_alarm(0)  # the host may take its time
            self._blocks.write(view)
        _set_alarm(self.stall_seconds)


def _set_alarm(seconds: float) -> None:
    """Has the kernel end this process unless it is called again within that time. 0 is for ever."""
    _signal.setitimer(_signal.ITIMER_REAL, seconds)


class EntryWriter:
    """Pickles the entries. It tells `announce` of each before its code runs, and None when none does."""

    def __init__(
        self,
        scope: SaveScope,
        earlier_saves: EarlierSaves,
        failures: dict[EntryKey, str],
        announce: Callable[[EntryKey | None], None],
    ) -> None:
        self._scope = scope
        self._earlier_saves = earlier_saves
        self._announce = announce
        self.failures = failures  # with the reasons
        self._values: dict[EntryKey, object] = {}
        self._sizes: dict[EntryKey, int] = {}  # with its buffers
        self._retried: set[EntryKey] = set()
        self.large: list[EntryKey] = []
        self.lost_last: str | None = None  # why `_` is not saved

    def write(
        self, blocks: BlockWriter, surroundings: Surroundings
    ) -> tuple[list[list[int]], list[EntryKey]]:
        """Returns each stream's block numbers, and the entries that are in them."""
        self._read_entries()
        self._try(key for key in self._values if key in self._earlier_saves.failed)
        while not (pickler := self._attempt(blocks)):
            blocks.drop_stream()
        self._announce(None)
        _set_alarm(0)
        streams = [blocks.end_stream()]
        keys = list(self._sizes)
        self.lost_last = self.failures.pop(
            EntryKey("last", "", "_"), None
        )  # it is told, and keeps nobody awake
        plan = {
            "surroundings": surroundings.describe(),
            "keys": [tuple(key) for key in keys],
            "order": [tuple(key) for key in self._values if key in self._sizes],
            "sizes": list(self._sizes.values()),
            "buffers": pickler.buffer_streams,
            "lost_last": self.lost_last,
            "folders": [folder.encode() for folder in self._scope.config.writable],  # texts are rewritten
        }
        Pickler(_Sink(blocks, self._scope.config.memory), self._scope).dump(plan)
        _set_alarm(0)
        streams.append(blocks.end_stream())
        streams += map(blocks.send_buffer, self._scope.buffers)
        return streams, keys

    def _read_entries(self) -> None:
        for key, read in entries.gather(self._scope).items():
            if key in self.failures:
                continue
            if not entries.is_named(key):
                self._announce(key)
                _set_alarm(STALL_SECONDS)
            try:
                if (value := read()) is not None or entries.is_named(key):
                    self._values[key] = value
            except Exception as error:
                self.failures[key] = _reason(error)

    def _attempt(self, blocks: BlockWriter) -> Pickler | None:
        """Pickles all entries once. Returns None if one fails: the memo then holds half-made objects."""
        scope = self._scope
        scope.begin()
        self._sizes = {}
        self.large = []
        pickler = Pickler(sink := _Sink(blocks, scope.config.memory), scope)
        # The large go first. A change in the others then leaves their blocks as the store has them.
        keys = sorted((key for key in self._values if key not in self.failures), key=self._is_small)
        for at, key in enumerate(keys):
            buffers = len(scope.buffers)
            if reason := self._dump(key, pickler, sink):
                if key in self._retried or not scope.overruled - scope.trusted:
                    self.failures[key] = reason
                self._retried.add(key)
                self._try(keys[at:])
                return None
            self._sizes[key] = sink.size + sum(buffer.nbytes for buffer in scope.buffers[buffers:])
            if sink.size >= SMALL:
                self.large.append(key)
                _set_alarm(0)
                blocks.cut(1)
        if sum(self._sizes.values()) + (1 << 20) > scope.config.memory:  # with room for the plan
            self.failures[max(self._sizes, key=self._sizes.__getitem__)] = f"MemoryError: {_TOO_LARGE}"
            return None
        return pickler

    def _is_small(self, key: EntryKey) -> bool:
        if key == generators.ENTRY:  # it must stay last
            return True
        value = self._values[key]
        is_long = type(value) in (list, tuple, dict, set, str, bytearray) and sys.getsizeof(value) >= SMALL
        return not (is_long or key in self._earlier_saves.large)

    def _try(self, keys: Iterable[EntryKey]) -> None:
        """Finds out which fail, and sends nothing."""
        scope = self._scope
        sink = _Sink(None, self._scope.config.memory)
        pickler = None
        for key in keys:
            trusted = set(scope.trusted)
            while key not in self.failures:
                if not pickler:
                    scope.begin()
                    pickler = Pickler(sink, scope)
                if not (reason := self._dump(key, pickler, sink)):
                    break
                pickler = None
                if scope.overruled - scope.trusted:  # what its classes leave out may be why
                    scope.trusted |= scope.overruled
                else:
                    scope.trusted = trusted
                    self.failures[key] = reason

    def _dump(self, key: EntryKey, pickler: Pickler, sink: _Sink) -> str | None:
        """Pickles one entry. Returns why it failed, if it did."""
        has_hung = self._earlier_saves.hung.get(key) == id(self._values[key])
        sink.size = 0
        sink.stall_seconds = _STALL_SECONDS_AFTER_A_HANG if has_hung else STALL_SECONDS
        self._scope.overruled = set()
        self._announce(key)
        _set_alarm(sink.stall_seconds)
        try:
            pickler.dump(self._values[key])
        except BaseException as error:  # an object's own code may raise anything
            return _reason(error)
        return None


def _reason(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"[:300]
    except Exception:
        return type(error).__name__
