"""Saves the instances of classes that have no reducer of their own, with all that they really hold.

pickle asks an object what to keep and builds it anew through its class. That loses whatever the class leaves
out, and runs code that expects a finished object. So an instance that is only attributes, or a standard
container with attributes, is copied part by part.
"""

import collections
import contextlib
import copyreg
import enum
import functools
import struct
from collections.abc import Iterator
from sys import getrefcount
from types import FunctionType, MemberDescriptorType
from typing import Any

from ..common.constructors import PickledCall, constructor, current_load, filled, setter
from ..common.scope import Reducer, Reduction, SaveScope

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_POINTER = struct.calcsize("P")
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_CONTAINERS = (*_MAPPINGS, list, set, collections.deque)
_VALUES = (tuple, frozenset, str, bytes, int, float)
_REDUCING = ("__reduce__", "__reduce_ex__")
_CUSTOMS = (*_REDUCING, "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_UNSHARED = 3  # references to an instance's attributes: its own, one variable's, and the argument


def reducer_for(value: object, scope: SaveScope) -> Reducer:
    """Chooses the reducer for all instances of this one's class."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _enum_member
    if kind is PickledCall or kind in copyreg.dispatch_table or not kind.__flags__ & _HEAP_TYPE:
        return _as_pickle_does
    base = next(each for each in kind.__mro__ if each in (*_CONTAINERS, *_VALUES, object))
    # A library's way of pickling knows nothing of the attributes that the session's subclass adds.
    has_additions = scope.is_own(value) and kind.__dictoffset__ and kind not in scope.trusted
    by_its_library = _reduced_with_attributes if has_additions else _as_pickle_does
    if kind is base or not is_pure_python(kind, base):
        return by_its_library
    # Who defines how it is pickled: the session, or a library?
    authors = [each for each in kind.__mro__[: kind.__mro__.index(base)] if _customises_pickling(each)]
    is_libraries = not all(map(scope.is_own, authors))
    if kind in scope.trusted:
        return _as_its_class_says
    if not is_libraries and any(vars(each).keys() & _REDUCING for each in authors):
        return _reduced_with_attributes
    if is_libraries and base not in _CONTAINERS:
        return by_its_library
    is_overruled = any(vars(each).keys() & {*_REDUCING, "__getstate__"} for each in authors)
    return functools.partial(_part_by_part, base, _slots_of(kind), is_overruled)


def _customises_pickling(kind: type) -> bool:
    """Whether a class has pickling methods, or a `__new__` with no arguments, which may give a singleton."""
    new = getattr(vars(kind).get("__new__"), "__func__", None)
    needs_none = type(new) is FunctionType and new.__code__.co_argcount - len(new.__defaults__ or ()) <= 1
    return needs_none or bool(vars(kind).keys() & _CUSTOMS)


def is_pure_python(kind: type, base: type) -> bool:
    """Says whether the class adds only attributes to `base`, and no state in C."""
    added = [each for each in kind.__mro__ if each not in base.__mro__]
    if any(not each.__flags__ & _HEAP_TYPE or each.__flags__ & _IMMUTABLE_TYPE for each in added):
        return False
    pointers = len(_slots_of(kind)) + (kind.__weakrefoffset__ > 0) + (kind.__dictoffset__ != 0)
    news = [vars(each)["__new__"] for each in added if "__new__" in vars(each)]
    is_made_in_c = not all(isinstance(each, staticmethod | FunctionType) for each in news)
    return kind.__basicsize__ <= base.__basicsize__ + pointers * _POINTER and not is_made_in_c


def _slots_of(kind: type) -> list[Any]:
    return [
        member
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for member in vars(each).values()
        if type(member) is MemberDescriptorType and member.__objclass__ is each
    ]


def _as_pickle_does(value: object, scope: SaveScope) -> Reduction:
    return NotImplemented


def _as_its_class_says(value: object, scope: SaveScope) -> Reduction:
    if scope.is_own(value):
        scope.left_out.append(f"what the class {type(value).__name__} leaves out of its pickles")
    return NotImplemented


def _enum_member(value: Any, scope: SaveScope) -> Reduction:
    kind = type(value)
    return (getattr, (kind, value._name_)) if value._name_ in kind.__members__ else (kind, (value._value_,))


def _part_by_part(base: Any, slots: list[Any], is_overruled: bool, value: Any, scope: SaveScope) -> Reduction:
    kind = type(value)
    if is_overruled:
        scope.overruled.add(kind)
    state = attributes_of(value, slots, scope)
    if base is object and type(kind.__hash__) is FunctionType:
        # It may be in a set that it holds itself, so what its hash is likely to need comes first.
        first = {name: each for name, each in zip(state[0], state[1:], strict=True) if _is_constant(each)}
        return filled(hashable, (kind, (_shared(tuple(first), scope), *first.values())), fill_instance, state)
    if base is object:
        return filled(blank, (kind, object), fill_instance, state)
    if base in _VALUES:
        plain = base(base.__iter__(value)) if base in (tuple, frozenset) else base.__getnewargs__(value)[0]
        return filled(blank, (kind, base, plain), fill_instance, state)
    items = list(base.items(value) if base in _MAPPINGS else base.__iter__(value))
    option = None
    if base in (collections.defaultdict, collections.deque):
        option = vars(base)["maxlen" if base is collections.deque else "default_factory"].__get__(value)
    return filled(blank, (kind, base), fill_container, (base, items, option, state))


def attributes_of(value: object, slots: list[Any], scope: SaveScope) -> tuple[Any, ...]:
    """Returns the names and then the values, for `fill_instance`. Instances share the tuple of names."""
    members = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    is_shared = getrefcount(members) > _UNSHARED  # such as by `vars(thing)` in a variable
    if is_shared or not all(type(name) is str for name in members):
        members = {"__dict__": members}
    if slots:
        members = dict(members)
        for slot in slots:
            with contextlib.suppress(AttributeError):
                members[slot.__name__] = slot.__get__(value)
    return _shared(tuple(members), scope), *members.values()


def with_attributes(value: object, scope: SaveScope) -> Reduction:
    """Reduces an instance to its attributes, whatever its class says of pickling."""
    kind = type(value)
    return filled(blank, (kind, object), fill_instance, attributes_of(value, _slots_of(kind), scope))


@setter
def fill_attributes(made: object, members: dict[str, Any]) -> None:
    vars(made).update(members)


def _shared(names: tuple[str, ...], scope: SaveScope) -> object:
    return scope.seen.setdefault(names, names)


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    return value is None or type(value) in (str, int, float, bool, bytes)


@constructor
def hashable(kind: type, state: tuple[Any, ...]) -> object:
    fill_instance(made := blank(kind, object), state)
    return made


@constructor
def blank(kind: type, base: Any, *arguments: object) -> object:
    made = base.__new__(kind, *arguments)
    if hasattr(kind, "__del__"):
        current_load().with_finalizers.append(made)
    return made


@setter
def fill_instance(made: object, state: tuple[Any, ...]) -> None:
    guarded = _guarded_names(type(made), state[0])
    for name, value in zip(state[0], state[1:], strict=True):
        if guarded and name in guarded:
            object.__getattribute__(made, "__dict__")[name] = value
        else:  # this leaves the instance as small as it was, with no dict of its own
            object.__setattr__(made, name, value)


def _guarded_names(kind: type, names: tuple[str, ...]) -> list[str]:
    """Returns those that a property or its like would take, if they were set."""
    known = current_load().guarded
    if (kind, names) not in known:
        known[kind, names] = [name for name in names if name != "__dict__" and any(_guards(kind, name))]
    return known[kind, names]


def _guards(kind: type, name: str) -> Iterator[bool]:
    for each in kind.__mro__:
        if name in vars(each):
            yield type(vars(each)[name]) is not MemberDescriptorType
            return


@setter
def fill_container(made: Any, state: tuple[Any, list[Any], Any, tuple[Any, ...]]) -> None:
    base, items, option, attributes = state
    fill_instance(made, attributes)
    if base is collections.defaultdict:
        vars(base)["default_factory"].__set__(made, option)
    if base in _MAPPINGS:
        for key, value in items:
            base.__setitem__(made, key, value)
    elif base is collections.deque:
        base.__init__(made, items, option)
    else:
        base.__init__(made, items)


def _reduced_with_attributes(value: Any, scope: SaveScope) -> Reduction:
    """Follows the way in which a class of the session's is pickled, and puts back what that leaves out."""
    kind = type(value)
    slots = _slots_of(type(value))
    if isinstance(reduced := value.__reduce_ex__(5), str):  # a name in a module that is not loaded yet
        return with_attributes(value, scope)
    scope.overruled.add(kind)
    make, arguments, state, items, pairs, fill = (*reduced, None, None, None, None)[:6]
    return (
        make,
        arguments,
        (state, fill, kind, attributes_of(value, slots, scope)),
        items,
        pairs,
        fill_reduced,
    )


@setter
def fill_reduced(made: Any, parts: tuple[Any, Any, type, tuple[Any, ...]]) -> None:
    state, fill, kind, attributes = parts
    if state is not None and fill:
        fill(made, state)
    elif state is not None and hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
    if type(made) is kind:
        fill_instance(made, attributes)
