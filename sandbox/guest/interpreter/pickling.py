"""cloudpickle's pickler, changed where it would part things that the session has joined."""

import contextlib
import copyreg
import functools
import marshal
import sys
from collections import Counter
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from io import TextIOWrapper
from logging import Logger
from types import CellType, CodeType, FunctionType
from typing import Any

from . import makers, threads
from .sources import Sources

# A copy of one of these would not do.
_SINGLETONS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("dataclasses", "MISSING"))
_EXCEPTIONS_OWN: object = BaseException.__reduce__  # it would call __init__ with the wrong arguments
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


def pickler_class(cloudpickle: Any, sources: Sources, variables: dict[str, Any]) -> Callable[..., Any]:
    space = vars(sys.modules["__main__"])
    loaded = [(home, name) for home, name in _SINGLETONS if home in sys.modules]
    singletons = {id(getattr(sys.modules[home], name)): (home, name) for home, name in loaded}
    polars = sys.modules.get("polars") if threads.are_lost() else None
    views = _views(variables)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def __init__(self, file: Any, on_buffer: Any) -> None:
            super().__init__(file, 5, on_buffer)

        def reducer_override(self, value: Any) -> Any:
            kind, key = type(value), id(value)
            if kind is FunctionType and value.__globals__ is space:
                parts = value.__code__, value.__closure__
                return makers.function, parts, _fields(value), None, None, makers.fill_function
            if kind is FunctionType and vars(space["__builtins__"]).get(name := value.__name__) is value:
                return makers.builtin, (name,)  # a host function, which is the new sandbox's to offer
            if kind is CellType:
                return makers.cell, (), _contents(value), None, None, makers.fill_cell
            if kind is CodeType:
                text = value.co_filename, sources.text_of(value.co_filename), makers.place_of(value)
                return makers.code, (MAGIC_NUMBER, marshal.dumps(value), *text)
            if kind is functools._lru_cache_wrapper and value.__module__ == "__main__":
                return makers.cached, (value.__wrapped__, value.cache_parameters())
            if kind is functools.cached_property:
                return makers.cached, (value.func, None), {"attrname": value.attrname}
            if kind is TextIOWrapper and value not in (sys.stdout, sys.stderr):
                raise TypeError("a file object cannot be saved")  # cloudpickle would copy its text
            if isinstance(value, Logger) and value.handlers:
                raise TypeError("a logger's handlers cannot be saved")  # cloudpickle would keep only its name
            if kind.__module__ == "__main__" and getattr(kind, "__reduce__", None) is _EXCEPTIONS_OWN:
                return copyreg.__newobj__, (kind, *value.args), vars(value)  # type: ignore[attr-defined]
            if key in singletons:
                return makers.attribute, singletons[key]
            if key in views:
                offset = value.ctypes.data - value.base.ctypes.data
                return makers.view, (value.base, offset, value.shape, value.strides, value.dtype)
            if polars and (reduced := threads.reduce_without_pool(polars, value)):
                return reduced
            return super().reducer_override(value)

    return Pickler


def _fields(value: FunctionType) -> dict[str, Any]:
    fields = {name: getattr(value, name) for name in _FUNCTION_FIELDS} | vars(value)
    with contextlib.suppress(NameError):  # from 3.14, they are only worked out now
        fields["__annotations__"] = value.__annotations__
    return fields


def _contents(cell: CellType) -> tuple[object, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _views(variables: dict[str, Any]) -> set[int]:
    """The arrays that share memory with another variable. A pickle would part them without a word."""
    if not (numpy := sys.modules.get("numpy")):
        return set()
    arrays = {id(v): v for v in variables.values() if type(v) is numpy.ndarray and v.flags.writeable}.values()
    owners = Counter(id(each.base if type(each.base) is numpy.ndarray else each) for each in arrays)
    return {
        id(each)
        for each in arrays
        if owners[id(each.base)] > 1
        and each.base.flags.c_contiguous
        and each.size
        and not each.dtype.hasobject
    }
