"""What one save knows of the session, and the table of reducers that are given it."""

import _signal  # type: ignore[import-not-found]
import builtins
import gc
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .....wire.messages import GuestConfig
from ...modules.sources import Sources
from .constructors import Function
from .ownership import Ownership

Reduction = Any  # what `__reduce__` returns, or NotImplemented to leave the value to pickle
Reducer = Callable[[Any, "SaveScope"], Reduction]
_SIGNALS = _signal.valid_signals()
_REDUCERS: list[tuple[str, str, Reducer]] = []


class EntryKey(NamedTuple):
    """Names one pickle of a saved session."""

    kind: str  # "variable", "last" (the value `_`), "global", "attribute", "items", "setting" or "order"
    owner: str  # a module's name, or for an attribute the expression that leads to its object
    name: str

    def phrase(self) -> str:
        """Returns it as a noun phrase, for what was left out."""
        if self.kind == "setting":
            return self.name
        if self.kind == "last":
            return "the last value, _"
        if self.kind == "order":
            return f"the order of the set in {self.name}"
        if self.kind == "items":
            return f"the changes to {self.owner}.{self.name}"
        return f"the {self.kind} {self.owner}.{self.name}"


class OpenFile(NamedTuple):
    path: str  # empty if it has no name
    flags: int


class BeforeSave:
    """The settings that saving or a fork changes, as the session had them."""

    def __init__(self) -> None:
        self.recursion_limit = sys.getrecursionlimit()
        self.collects = gc.isenabled()
        self.threads = set(getattr(sys.modules.get("threading"), "_active", {}).values())
        self.builtins = dict(vars(builtins))
        self.handlers = {number: _signal.getsignal(number) for number in _SIGNALS}
        generator = getattr(sys.modules.get("random"), "_inst", None)
        self.random = generator, generator and generator.getstate()


class SaveScope:
    """What the reducers share during one save. It lives in a fork, so they may change what they are given."""

    def __init__(
        self, config: GuestConfig, sources: Sources, ownership: Ownership, before: BeforeSave
    ) -> None:
        self.config = config
        self.sources = sources
        self.ownership = ownership
        self.before = before
        self.main = sys.modules["__main__"]
        self.open_fds: list[int] = []
        self.open_files: dict[int, OpenFile] = {}  # by descriptor: those that are regular files
        self.reductions: dict[int, tuple[object, Reduction]] = {}  # by id: those that can be made only once
        # Classes whose own way of pickling is followed, because what it leaves out cannot be saved.
        self.trusted: set[type] = set()
        self.overruled: set[type] = set()  # those whose way was not followed, in the present pickle
        self.unseeded: list[object] = []  # the random generators met so far that nobody has seeded
        self.begin()

    def note_unseeded(self, generator: object) -> None:
        if (key := ("unseeded", id(generator))) not in self.seen:
            self.seen[key] = generator
            self.unseeded.append(generator)

    def begin(self) -> None:
        """Starts an attempt at all the pickles."""
        self.buffers: list[memoryview] = []  # each becomes a stream
        self.left_out: list[str] = []
        self.seen: dict[object, Any] = {}  # for a reducer to tell what it has met, under keys of its own
        self.unseeded.clear()  # an earlier attempt may have met one that cannot be saved

    def stream_for(self, buffer: memoryview) -> int:
        """Returns the number of a new stream with these bytes, which are not copied."""
        self.buffers.append(buffer)
        return len(self.buffers) + 1  # after the pickles and the plan

    def is_own(self, value: object) -> bool:
        """Says whether a snippet or a module of the user's defined the function, class or object's class."""
        if type(value) is FunctionType:
            return value.__globals__.get("__name__") in self.ownership.own_modules
        kind = value if issubclass(type(value), type) else type(value)  # a proxy could raise at isinstance
        return isinstance(home := vars(kind).get("__module__"), str) and home in self.ownership.own_modules


def reduces(module: str, *classes: str) -> Callable[[Function], Function]:
    """Registers a reducer for these classes and their subclasses. The module is never imported for it."""

    def register(reducer: Function) -> Function:
        _REDUCERS.extend((module, name, reducer) for name in classes)
        return reducer

    return register


def reducers() -> dict[type, Reducer]:
    found = ((_members(sys.modules.get(module)).get(name), reducer) for module, name, reducer in _REDUCERS)
    return {kind: reducer for kind, reducer in found if isinstance(kind, type)}


def _members(module: ModuleType | None) -> dict[str, Any]:
    return vars(module) if module else {}
