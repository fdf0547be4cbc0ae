"""The module `sandcell_saved`, which holds the functions that a saved session's pickles call.

The reducers put them there with `@constructor` and `@setter`. Their names and arguments are part of the saved
format. cloudpickle's own functions stand beside them, and are loaded when one is first needed.
"""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

from ...modules.sources import Sources
from ...unpatched import without_workspace
from .blocks import SavedStreams

MODULE = "sandcell_saved"
# Each is called as setter(object, state). These first two are cloudpickle's.
SETTERS = {"_function_setstate", "_class_setstate"}
Function = TypeVar("Function", bound=Callable[..., Any])
_module = ModuleType(MODULE)
_library_source = b""


class LoadScope:
    """What the constructors need, and leave behind, during one load."""

    def __init__(self, sources: Sources, folders: Sequence[str], streams: SavedStreams) -> None:
        self.sources = sources
        self.folders = folders
        self.streams = streams
        self.notes: list[str] = []  # what came back differently, each as a noun phrase
        self.afterwards: list[Callable[[], object]] = []  # for when every object is whole
        self.with_finalizers: list[object] = []
        self.moved: dict[str, str] = {}  # the folders of the paths that were rewritten, old and new
        self.guarded: dict[tuple[type, tuple[str, ...]], list[str]] = {}  # a cache of `fill_instance`'s
        self.classes: dict[int, type] = {}  # those that were made, and not imported


_loads: list[LoadScope] = []


def set_load(load: LoadScope | None) -> None:
    _loads[:] = [load] if load else []


def current_load() -> LoadScope:
    return _loads[0]


def install(cloudpickle_source: bytes) -> None:
    """Makes the module importable. The host sends cloudpickle, so any image has the version that we know."""
    global _library_source
    _library_source = cloudpickle_source
    sys.modules[MODULE] = _module


def has_cloudpickle() -> bool:
    return "CloudPickler" in vars(_module)


def cloudpickle() -> Any:
    """Returns the module with cloudpickle in it. The first call takes longer than a whole small save."""
    if not has_cloudpickle():
        with without_workspace():
            exec(compile(_library_source, f"<{MODULE}>", "exec"), vars(_module))
    return _module


def _from_cloudpickle(name: str) -> object:
    if name.startswith("__") or name not in vars(cloudpickle()):
        raise AttributeError(f"module {MODULE!r} has no attribute {name!r}")
    return vars(_module)[name]


vars(_module)["__getattr__"] = _from_cloudpickle


def constructor(function: Function) -> Function:
    """Registers a function that returns a new object."""
    function.__module__ = MODULE
    setattr(_module, function.__name__, function)
    return function


def setter(function: Function) -> Function:
    """Registers a function that fills an object which exists already, so that it can be part of a cycle."""
    SETTERS.add(function.__name__)
    return constructor(function)


class PickledCall:
    """A function and its arguments. It is pickled as that call, and so loads as the call's result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.reduced: tuple[Any, ...] = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


def filled(
    make: Callable[..., object], arguments: tuple[Any, ...], fill: Callable[[Any, Any], None], state: object
) -> tuple[Any, ...]:
    """Returns the reduction for `fill(make(*arguments), state)`."""
    return make, arguments, state, None, None, fill


@constructor
def same(value: object) -> object:
    return value


@constructor
def imported(name: str) -> ModuleType:
    __import__(name)
    return sys.modules[name]


@constructor
def attribute(module: str, name: str) -> object:
    return getattr(imported(module), name)


@constructor
def builtin(name: str) -> object:
    return getattr(sys.modules["__main__"].__builtins__, name)


@constructor
def noted(value: object, note: str) -> object:
    current_load().notes.append(note)
    return value
