"""The functions that a saved session's pickles call, under the module name that they have there.

Their names and arguments are part of the saved format. cloudpickle's own stand beside them in that module.
"""

import functools
import marshal
import sys
from collections.abc import Callable, Iterator
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .sources import Sources

MODULE = "sandcell_saved"
Place = tuple[str, int, tuple[str, ...], tuple[str, ...], object]
_sources = Sources()


class OtherPython(Exception):
    """Bytecode is of no use to another version, and there is no text to compile in its place."""


def install(cloudpickle_source: bytes, sources: Sources) -> Any:
    """The host sends cloudpickle, so that any image has it, and in the version that we know."""
    global _sources
    _sources = sources
    if MODULE not in sys.modules:
        module = ModuleType(MODULE)
        exec(compile(cloudpickle_source, f"<{MODULE}>", "exec"), vars(module))
        for maker in (code, function, fill_function, cell, fill_cell, cached, builtin, attribute, view):
            maker.__module__ = MODULE
            setattr(module, maker.__name__, maker)
        sys.modules[MODULE] = module
    return sys.modules[MODULE]


def place_of(compiled: CodeType) -> Place:
    """What tells a function from the others of its snippet, under any Python."""
    ends = [(line, column) for _, line, _, column in compiled.co_positions() if line and column]
    end = max(ends, default=None) if compiled.co_name == "<lambda>" else None
    arguments = compiled.co_varnames[: compiled.co_argcount]
    return compiled.co_name, compiled.co_firstlineno, arguments, compiled.co_freevars, end


def code(magic: bytes, marshalled: bytes, filename: str, source: str | None, place: Place) -> CodeType:
    if source is not None:
        _sources.put(filename, source)
    if magic == MAGIC_NUMBER:
        loaded: CodeType = marshal.loads(marshalled)
        return loaded
    matches = [each for each in _compiled(filename, source or "") if place_of(each) == place]
    if len(matches) != 1:
        raise OtherPython(f"{place[0]} was compiled by another version of Python, from no snippet's text")
    return matches[0]


def function(compiled: CodeType, cells: tuple[CellType, ...] | None) -> FunctionType:
    """With the session's own globals, so that it sees later changes to them."""
    return FunctionType(compiled, vars(sys.modules["__main__"]), closure=cells)


def fill_function(made: FunctionType, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(made, name, value)


def cell() -> CellType:
    return CellType()


def fill_cell(made: CellType, contents: tuple[object, ...]) -> None:
    if contents:
        made.cell_contents = contents[0]


def cached(wrapped: Callable[..., Any], options: dict[str, Any] | None) -> object:
    return functools.cached_property(wrapped) if options is None else functools.lru_cache(**options)(wrapped)


def builtin(name: str) -> object:
    return getattr(sys.modules["__main__"].__builtins__, name)


def attribute(module: str, name: str) -> object:
    __import__(module)
    return getattr(sys.modules[module], name)


def view(base: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> object:
    return type(base)(shape, dtype, base, offset, strides)


@functools.lru_cache(8)
def _compiled(filename: str, source: str) -> list[CodeType]:
    from _ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

    def within(outer: CodeType) -> Iterator[CodeType]:
        for constant in outer.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from within(constant)

    return list(within(compile(source.removeprefix("\ufeff"), filename, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)))
