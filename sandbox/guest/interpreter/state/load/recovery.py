"""Unpickles past whatever fails, as under another Python or with a library missing.

A failed object gets a stand-in. Whatever is built from one, or holds one, has failed too.
"""

import collections
import dataclasses
import gc
import pickle
from collections.abc import Callable, Container, Iterable
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

from ..common.constructors import SETTERS, current_load
from ..reducers.definitions import OtherPython
from .renamed import module_now
from .trials import TrialSteps

# How many items each opcode that builds an object takes from the stack.
_BUILDING = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2}
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
_FILLING_TO_MARK = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS)
_MAX_ITEMS = 10_000
_METHODS = "init repr eq lt le gt ge hash setattr delattr replace getstate setstate dataclass_params"
_GENERATED = {f"__{name}__" for name in _METHODS.split()}
_CLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "metadata", "kw_only")


def load_what_works(
    file: BinaryIO,
    buffers: Iterable[bytearray],
    count: int,
    too_large: Container[int],
    steps: TrialSteps | None,
) -> tuple[list[Any], list[str | None]]:
    """Returns the next `count` pickles' values, and for each why it is of no use, if so."""
    unpickler = _TolerantUnpickler(file, buffers, steps)
    streams = current_load().streams
    values: list[Any] = []
    try:
        while len(values) < count:
            refusal = MemoryError("it does not fit in memory_mb beside the others")
            unpickler.refusal = streams.refusal = refusal if len(values) in too_large else None
            values.append(unpickler.load())
    except Exception as error:  # the stream itself is bad
        values += [unpickler.stand_in(_reason(error))] * (count - len(values))
    if steps:
        steps.end()
    unpickler.faultless.clear()  # in a cycle, a part may have failed after the whole was looked at
    return values, [unpickler.fault_in(value) for value in values]


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


class _StandIn:
    pass


class _TolerantUnpickler(pickle._Unpickler):
    """An unpickler that puts a stand-in where an object fails, and goes on."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: BinaryIO, buffers: Iterable[bytearray], steps: TrialSteps | None) -> None:
        super().__init__(file, buffers=buffers)
        self._steps = steps
        # By id, with the object itself so that the id stays its own.
        self._failed: dict[int, tuple[object, str]] = {}
        self.faultless: dict[int, object] = {}
        self.refusal: Exception | None = None  # while there is one, nothing large is built
        plain = pickle._Unpickler.dispatch
        self.dispatch = dict(plain)  # type: ignore[misc]
        for opcode, taken in _BUILDING.items():
            self.dispatch[opcode[0]] = self._building(plain[opcode[0]], taken)
        self.dispatch[pickle.NEXT_BUFFER[0]] = self._building(plain[pickle.NEXT_BUFFER[0]], 0)
        for opcode in (*_FILLING, *_FILLING_TO_MARK):
            self.dispatch[opcode[0]] = self._filling(plain[opcode[0]], _FILLING.get(opcode))

    def persistent_load(self, made: object) -> object:
        return made

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module_now(module), name)

    def stand_in(self, reason: str) -> object:
        return self._fail(_StandIn(), reason)

    def fault_in(self, root: object) -> str | None:
        """Returns why `root`, or anything that it holds, has failed; None if nothing has."""
        seen: dict[int, object] = {}
        pending = [root] if self._failed else []
        while pending:
            if (key := id(each := pending.pop())) in self._failed:
                return self._failed[key][1]
            if key not in seen and key not in self.faultless and _is_saved_by_value(each):
                seen[key] = each
                pending += gc.get_referents(each)
        self.faultless |= seen
        return None

    def _fail(self, value: object, reason: str) -> object:
        self._failed[id(value)] = value, reason
        return value

    def _building(self, plain: Callable[[Any], None], taken: int) -> Callable[[Any], None]:
        def build(_: object) -> None:
            parts = self.stack[(depth := len(self.stack) - taken) :]
            setter = parts[0].__name__ if parts and isinstance(parts[0], FunctionType) else ""
            try:
                if self._steps:
                    self._steps.begin_next()
                if setter and self._repairs_class(setter, parts[1]):
                    self.stack[depth:] = [None]
                    return
                if not (fault := self.fault_in(parts)):
                    return plain(self)
            except Exception as error:
                fault = _reason(error)
            if setter in SETTERS:
                self._fail(parts[1][0], fault)
            self.stack[depth:] = [self.stand_in(fault)]

        return build

    def _filling(self, plain: Callable[[Any], None], taken: int | None) -> Callable[[Any], None]:
        def fill(_: object) -> None:
            stack = self.stack if taken else self.metastack[-1]
            depth = len(stack) - (taken or 0)
            marks = len(self.metastack) if taken else len(self.metastack) - 1
            target = stack[depth - 1]
            parts = self.stack[-taken:] if taken else self.stack[:]
            try:
                if self._steps:
                    self._steps.begin_next()
                # A plain container takes a stand-in, so that a class's other members can still be told apart.
                is_plain = type(target) in (list, dict)
                if self.refusal and is_plain and len(target) > _MAX_ITEMS:
                    raise self.refusal
                if not (fault := None if is_plain else self.fault_in([target, parts])):
                    self.faultless.pop(id(target), None)
                    return plain(self)
            except Exception as error:
                fault = _reason(error)
            self._fail(target, fault)
            del self.metastack[marks:], stack[depth:]
            self.stack = stack
            self.append = stack.append

        return fill

    def _repairs_class(self, function: str, arguments: Any) -> bool:
        """Repairs a class whose generated methods failed. Returns whether the call needs making no longer."""
        if function == "add_methods":  # `fill_class` is given them again
            return bool(self.fault_in(arguments))
        if function in ("fill_class", "_class_setstate"):
            made, state = arguments
            return self._regenerate(made, state[1] if function == "fill_class" else state[0])
        return False

    def _regenerate(self, made: Any, members: dict[str, Any]) -> bool:
        """Makes anew the methods of a dataclass or a named tuple, which have no text to compile again."""
        lost = {name for name, member in members.items() if self.fault_in(member)}
        if lost and issubclass(made, tuple) and "_fields" in members:
            defaults = members["_field_defaults"].values()
            fresh = vars(
                collections.namedtuple(made.__name__, members["_fields"], rename=True, defaults=defaults)
            )
            if lost - {"__replace__"} <= fresh.keys():
                members.update((name, fresh.get(name, fresh["_replace"])) for name in lost)
        elif lost and "__dataclass_params__" in members:
            # The options of another version's dataclass may not load whole, but begin with those below.
            faults = (
                self.fault_in(members[name]) or "" for name in lost - {"__dataclass_params__", "__replace__"}
            )
            if all(fault.startswith(OtherPython.__name__) for fault in faults) and lost <= _GENERATED:
                _make_dataclass(made, {name: members[name] for name in members if name not in lost}, members)
                return True
        return False


def _make_dataclass(made: Any, kept: dict[str, Any], members: dict[str, Any]) -> None:
    slots = {name: vars(made)[name] for name in vars(made).get("__slots__", ()) if name in vars(made)}
    for name, member in kept.items():
        if not name.startswith(("__dataclass_", "_abc_impl")):
            setattr(made, name, member)
    for name in kept.get("__annotations__", ()):
        old = members["__dataclass_fields__"].get(name)
        if old and old._field_type.name != "_FIELD_CLASSVAR":
            setattr(
                made, name, dataclasses.field(**{option: getattr(old, option) for option in _FIELD_OPTIONS})
            )
    options = members["__dataclass_params__"]
    dataclasses.dataclass(**{option: getattr(options, option) for option in _CLASS_OPTIONS})(made)
    for name, slot in slots.items():
        setattr(made, name, slot)


def _is_saved_by_value(value: object) -> bool:
    """Whether an object came out of the pickle. One that was saved by name holds nothing that did."""
    if isinstance(value, ModuleType) or (type(value) is dict and "__builtins__" in value):
        return False
    if isinstance(value, type):
        return value.__module__ == "__main__" or id(value) in current_load().classes
    return gc.is_tracked(value) or type(value) in (tuple, dict)
