"""Pickles the session's variables, and hands the host the bytes in blocks.

The first stream is a run of pickles that share one memo: each variable, then the surroundings. Each large
buffer, such as an array's data, is a stream of its own and is never copied here.
"""

import contextlib
import os
import sys
from pickle import PickleBuffer
from typing import Any

from ...wire.messages import BLOCK_SIZE, PutBlock
from . import errors
from .link import exchange
from .pickling import pickler_class
from .questions import own_line
from .sources import Sources

_SMALL = 1 << 16  # less than this is not worth a block of its own
_sizes: dict[tuple[str, int], tuple[int, int]] = {}  # by name and id: in the stream, and in all


def save(cloudpickle: Any, sources: Sources, surroundings: dict[str, Any], most: int) -> dict[str, object]:
    """Returns each stream's block numbers, the variables' names, and why any is missing."""
    space = vars(sys.modules["__main__"])
    variables = {name: value for name, value in list(space.items()) if _is_variable(name)}
    new_pickler = pickler_class(cloudpickle, sources, variables)
    with open(own_line(), "rb", buffering=0) as line:
        blocks = _Blocks(line.fileno())
        while True:
            relied_on_memory = bool(_sizes)
            names, missing = _choose(variables, new_pickler, most)
            try:
                streams = _write(blocks, new_pickler, surroundings, {name: variables[name] for name in names})
                break
            except Exception:
                _sizes.clear()  # something has changed since it was tried
                if not relied_on_memory:
                    raise
    earlier = {name: reason for name, reason in errors.MISSING.items() if name not in space}
    return {
        "streams": streams,
        "names": names,
        "missing": earlier | missing,
        "already_missing": list(earlier),
    }


def _is_variable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not (name[:2] == name[-2:] == "__")


class _Count:
    def __init__(self) -> None:
        self.in_stream = self.apart = 0

    def write(self, data: Any) -> None:
        self.in_stream += memoryview(data).nbytes

    def buffer(self, data: PickleBuffer) -> None:
        self.apart += data.raw().nbytes


def _choose(variables: dict[str, Any], new_pickler: Any, most: int) -> tuple[list[str], dict[str, str]]:
    """Tries each alone, so that one cannot spoil the rest. The largest go first: what follows may change."""
    sizes, missing = {}, {}
    for name, value in variables.items():
        try:
            if (key := (name, id(value))) not in _sizes:
                count = _Count()
                new_pickler(count, count.buffer).dump(value)
                _sizes[key] = count.in_stream, count.in_stream + count.apart
            if _sizes[key][1] > most:
                raise MemoryError("it would be larger than the memory limit")
            sizes[key] = _sizes[key]
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}"[:300]
    _sizes.clear()
    _sizes.update(sizes)
    return [name for name, _ in sorted(sizes, key=lambda key: -(sizes[key][0] // _SMALL))], missing


class _Blocks:
    """A file that sends what is written to it."""

    def __init__(self, line: int) -> None:
        self._line, self._sent = line, 0
        self._numbers: list[int] = []
        self._pending = bytearray()

    def write(self, data: Any) -> None:
        rest = data.raw() if isinstance(data, PickleBuffer) else memoryview(data)
        while len(self._pending) + len(rest) >= BLOCK_SIZE:
            room = BLOCK_SIZE - len(self._pending)
            self._send(b"".join([self._pending, rest[:room]]) if self._pending else rest[:room])
            rest = rest[room:]
        self._pending += rest

    def cut(self, least: int) -> None:
        if len(self._pending) >= least:
            self._send(bytes(self._pending))

    def end_stream(self) -> list[int]:
        self.cut(1)
        numbers, self._numbers = self._numbers, []
        return numbers

    def _send(self, block: Any) -> None:
        exchange(self._line, PutBlock(payload=block))
        self._numbers.append(self._sent)
        self._sent += 1
        self._pending.clear()


def _write(
    blocks: _Blocks, new_pickler: Any, surroundings: dict[str, Any], variables: dict[str, Any]
) -> list[list[int]]:
    buffers: list[PickleBuffer] = []

    def keep_in_stream(buffer: PickleBuffer) -> bool:
        if buffer.raw().nbytes >= _SMALL:
            buffers.append(buffer)
        return buffer.raw().nbytes < _SMALL

    blocks.end_stream()  # of an attempt that failed
    pickler = new_pickler(blocks, keep_in_stream)
    for value in variables.values():
        pickler.dump(value)
        blocks.cut(_SMALL)
    pickler.dump(surroundings | _beyond_variables(variables))
    streams = [blocks.end_stream()]
    for buffer in buffers:
        blocks.write(buffer)
        streams.append(blocks.end_stream())
    return streams


def _beyond_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Submodules, since `import a.b` binds only `a`, and the generators' states."""
    tops = tuple(f"{value.__name__}." for value in variables.values() if type(value) is type(os))
    facts: dict[str, Any] = {"submodules": [name for name in list(sys.modules) if name.startswith(tops)]}
    with contextlib.suppress(Exception):
        facts["random"] = sys.modules["random"].getstate()
    with contextlib.suppress(Exception):
        kind, keys, *rest = sys.modules["numpy.random"].get_state()
        facts["numpy.random"] = kind, keys.tolist(), *rest
    return facts
