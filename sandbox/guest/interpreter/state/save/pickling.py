"""The pickler. It keeps what pickle would lose: the links between objects, and between them and libraries."""

import functools
import io
import os
import struct
import sys
from _pickle import PickleBuffer
from _pickle import Pickler as PlainPickler
from collections.abc import Callable
from sys import getrefcount
from types import FunctionType
from typing import Any

from ..common.blocks import SMALL
from ..common.constructors import PickledCall, attribute, constructor, current_load
from ..common.folders import path_in, place_of
from ..common.scope import Reducer, Reduction, SaveScope, reducers
from ..reducers import (  # noqa: F401 - importing them registers their reducers
    arrays,
    definitions,
    documents,
    duck,
    files,
    finished,
    generators,
    instances,
    sqlite,
    standard,
    tables,
)

_OFTEN = 20  # references to one number. pickle would make a new object for each
_LARGE_BYTES = 1 << 20
_MAX_PATHS_TRIED = 1000
_SUPPRESS = "==SUPPRESS=="  # a text that argparse compares with `is`


class Pickler(PlainPickler):
    """One attempt's pickles, which share a memo."""

    def __init__(self, file: Any, scope: SaveScope) -> None:
        self._scope = scope
        self._registered = reducers()
        self._reducers: dict[type, Reducer] = {}
        self.buffer_streams: list[int] = []  # of the buffers that libraries hand to pickle
        self._stand_ins: dict[object, PickledCall] = dict(
            _containers_of_libraries(scope)
        )  # by id, or a path's text
        self._kept: list[object] = []  # so that their ids stay their own
        self._paths_tried = 0
        super().__init__(file, 5, buffer_callback=self._keeps_in_stream)
        self.persistent_id = self._stand_in_finder()  # type: ignore[method-assign]

    def reducer_override(self, value: Any) -> Reduction:
        kind = type(value)
        if kind is not FunctionType and (place := self._scope.ownership.place_of_singleton(value)):
            return library_object, (*place, kind.__name__)
        if not (reducer := self._reducers.get(kind)):
            registered = (self._registered[base] for base in kind.__mro__ if base in self._registered)
            reducer = self._reducers[kind] = next(registered, None) or instances.reducer_for(
                value, self._scope
            )
        return reducer(value, self._scope)

    def _keeps_in_stream(self, buffer: PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= SMALL:
            self.buffer_streams.append(self._scope.stream_for(raw))
        return raw.nbytes < SMALL

    def _stand_in_finder(self) -> Callable[[Any], PickledCall | None]:
        """Returns the `persistent_id` hook, which pickle asks even about its own types. It must be quick."""
        starts = (*self._scope.config.writable, _SUPPRESS)
        stand_ins = self._stand_ins

        def find(value: Any) -> PickledCall | None:
            kind = type(value)
            if kind is str:
                return self._path(value) if value.startswith(starts) else None
            if kind is int:
                return self._number(value) if not -6 < value < 257 and getrefcount(value) > _OFTEN else None
            if kind is float:
                return self._number(value) if value != value or getrefcount(value) > _OFTEN else None
            if kind is dict or kind is list or kind is set:
                return stand_ins.get(id(value))
            if kind is bytes and len(value) >= _LARGE_BYTES:
                return self._bytes(value)
            return None

        return find

    def _number(self, value: float) -> PickledCall | None:
        if id(value) not in self._stand_ins:
            self._kept.append(value)
            places = self._scope.ownership.places(value) if value != value else ()
            if place := next((each for each in places if each[0] in ("math", "numpy")), None):
                self._stand_ins[id(value)] = PickledCall(attribute, *place)  # `x is np.nan` is a common test
            elif isinstance(value, int):
                self._stand_ins[id(value)] = PickledCall(int, hex(value), 16)
            elif getrefcount(value) > _OFTEN:
                self._stand_ins[id(value)] = PickledCall(shared_float, struct.pack("<d", value))
            else:
                self._kept.pop()
                return None
        return self._stand_ins[id(value)]

    def _bytes(self, value: bytes) -> PickledCall | None:
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = PickledCall(large_bytes, self._scope.stream_for(memoryview(value)))
        return self._stand_ins[id(value)]

    def _path(self, text: str) -> PickledCall | None:
        """Returns a stand-in for a path in a writable folder, which may lie elsewhere in another sandbox."""
        config = self._scope.config
        if text is getattr(sys.modules.get("argparse"), "SUPPRESS", None):
            return PickledCall(attribute, "argparse", "SUPPRESS")
        if text in self._stand_ins:
            return self._stand_ins[text]
        if (place := place_of(text, config)) and (config.own_folder or self._is_a_file(text)):
            self._stand_ins[text] = PickledCall(path_in, *place, config.writable[place[0]].encode())
        return self._stand_ins.get(text)

    def _is_a_file(self, text: str) -> bool:
        self._paths_tried += 1
        return self._paths_tried <= _MAX_PATHS_TRIED and os.path.lexists(text)


@functools.cache
def _containers_of_libraries(scope: SaveScope) -> dict[object, PickledCall]:
    """Returns by id what stands for each module's globals, and each library's container that is in use."""
    ownership = scope.ownership
    found: dict[object, PickledCall] = {**definitions.namespaces(scope)}  # type: ignore[dict-item]
    spaces = [
        vars(module) for module in (*ownership.own_modules.values(), *ownership.mounted_modules.values())
    ]
    in_use = [value for space in spaces for value in space.values()] + list(
        ownership.mutated_containers().values()
    )
    for value in in_use:
        is_container = type(value) in (dict, list, set) and id(value) not in found
        if is_container and (place := next(ownership.places(value), None)):
            found[id(value)] = standard.library_container(place, value)
    return found


@constructor
def library_object(module: str, name: str, kind: str) -> object:
    if type(found := attribute(module, name)).__name__ != kind:
        raise TypeError(f"it holds {module}.{name}, which is not a {kind} here")
    return found


@constructor
def shared_float(packed: bytes) -> object:
    return struct.unpack("<d", packed)[0]


@constructor
def large_bytes(stream: int) -> bytes:
    whole = io.BytesIO()  # it grows in place, where a join would take twice the memory
    whole.writelines(current_load().streams.blocks(stream))
    return whole.getvalue()
