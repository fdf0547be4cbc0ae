"""Unpickles a saved session's variables. One that cannot come back here does not stop the others."""

import contextlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from ...wire.frames import FrameReader
from ...wire.messages import GetBlock, LoadVariables
from . import errors
from .link import receive, send
from .questions import own_line
from .salvage import salvage


def load(request: LoadVariables) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the surroundings, and why any variable is missing."""
    errors.MISSING.update(request.missing)
    if not request.streams:
        return {}, dict(request.missing)
    count = len(request.names) + 1
    with contextlib.ExitStack() as stack:

        def blocks(stream: Sequence[int]) -> Iterator[bytes]:
            return stack.enter_context(contextlib.closing(_fetched(stream)))

        of_buffers = blocks([number for stream in request.streams[1:] for number in stream])
        buffers = [_joined(itertools.islice(of_buffers, len(stream))) for stream in request.streams[1:]]
        values: list[Any] | None = None
        with contextlib.suppress(Exception):
            unpickler = pickle.Unpickler(_file_of(blocks(request.streams[0])), buffers=buffers)
            values = [unpickler.load() for _ in range(count)]
        faults: Sequence[str | None] = [None] * count
        if values is None:
            if pyplot := sys.modules.get("matplotlib.pyplot"):  # or each figure would be open twice
                pyplot.close("all")
            values, faults = salvage(_file_of(blocks(request.streams[0])), buffers, count)

    missing = dict(request.missing)
    for name, value, fault in zip(request.names, values, faults, strict=False):
        if fault:
            missing[name] = fault
        else:
            vars(sys.modules["__main__"])[name] = value
    errors.MISSING.update(missing)
    if helpers := sys.modules.get("matplotlib._pylab_helpers"):  # their pictures came with the files
        for manager in helpers.Gcf.get_all_fig_managers():
            manager.canvas.figure.stale = False
    surroundings = {} if faults[-1] else values[-1]
    for name in surroundings.get("submodules", ()):
        if name not in sys.modules and name.partition(".")[0] in sys.modules and "._" not in name:
            with contextlib.suppress(Exception):
                __import__(name)
    for name, setter in ("random", "setstate"), ("numpy.random", "set_state"):
        with contextlib.suppress(Exception):  # if it was not in use, or is not installed here
            state = surroundings[name]
            __import__(name)
            getattr(sys.modules[name], setter)(state)
    return surroundings, missing


def _fetched(numbers: Sequence[int]) -> Generator[bytes, None, None]:
    """A line takes one question at a time, so a second has the host check a block while one travels."""
    with open(own_line(), "rb", buffering=0) as even, open(own_line(), "rb", buffering=0) as odd:
        lines = even.fileno(), odd.fileno()
        for line, number in zip(lines, numbers, strict=False):
            send(line, GetBlock(number=number))
        for at in range(len(numbers)):
            block = receive(lines[at % 2], FrameReader()).payload
            if at + 2 < len(numbers):
                send(lines[at % 2], GetBlock(number=numbers[at + 2]))
            yield block


def _joined(blocks: Iterator[bytes]) -> bytearray:
    whole = bytearray()
    for block in blocks:
        whole += block
    return whole


def _file_of(blocks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Reader(lambda: next(blocks, b"")))


class _Reader(io.RawIOBase):
    def __init__(self, next_block: Callable[[], bytes]) -> None:
        self._next_block, self._rest = next_block, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_block())
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
