"""Saves the standard library's objects that pickle refuses, or would part from what they belong to."""

import _thread
import collections
import contextlib
import copyreg
import functools
import gc
import itertools
import operator
import re
import struct
import sys
from collections.abc import Callable
from types import MappingProxyType, SimpleNamespace
from typing import Any

from ..common.constructors import (
    PickledCall,
    attribute,
    constructor,
    current_load,
    filled,
    imported,
    noted,
    setter,
)
from ..common.scope import Reduction, SaveScope, reduces
from .definitions import is_found_by_name
from .instances import blank, fill_attributes, with_attributes

_VIEWS = {
    type(getattr(mapping(), name)()): (mapping, name)
    for mapping in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
_ITERATORS = {type(iter(getattr({}, name)())): name for name in ("keys", "values", "items")}
# The registry finds classes by name, and these have none in any module.
vars(sys.modules[__name__]).update({kind.__name__: kind for kind in (*_VIEWS, *_ITERATORS)})
KeyWrapper = type(functools.cmp_to_key(operator.sub))
_MAX_REPLAYED_CALLS = 2_000_000


# Views and iterators


@reduces(__name__, *(kind.__name__ for kind in _VIEWS))
def _view(value: object, scope: SaveScope) -> Reduction:
    mapping, name = _VIEWS[type(value)]
    return getattr(mapping, name), (gc.get_referents(value)[0],)


@reduces(__name__, *(kind.__name__ for kind in _ITERATORS))
def _dict_iterator(value: Any, scope: SaveScope) -> Reduction:
    """Reduces an iterator over a dict.

    pickle would keep a list of the remaining items, and not the dict that they come from.
    """
    mapping = next((each for each in gc.get_referents(value) if isinstance(each, dict)), None)
    if mapping is None or not (left := operator.length_hint(value)):
        return NotImplemented
    return dict_iterator, (mapping, _ITERATORS[type(value)], len(mapping), left)


@constructor
def dict_iterator(mapping: dict[Any, Any], name: str, size: int, left: int) -> object:
    if len(mapping) != size:
        raise ValueError("it is an iterator over a dict that holds it")
    made = iter(getattr(dict, name)(mapping))
    collections.deque(itertools.islice(made, size - left), 0)
    return made


@reduces("types", "MappingProxyType")
def _proxy(value: object, scope: SaveScope) -> Reduction:
    return mapping_proxy, (gc.get_referents(value)[0],)


@constructor
def mapping_proxy(mapping: Any) -> object:
    return MappingProxyType(mapping)


def library_container(place: tuple[str, str], value: Any) -> PickledCall:
    """Returns what stands for a library's own list, dict or set, with its present contents."""
    stand_in = PickledCall(attribute, *place)
    stand_in.reduced = filled(attribute, place, refill, value.copy())
    return stand_in


@setter
def refill(made: Any, contents: Any) -> None:
    made.clear()
    (made.extend if isinstance(made, list) else made.update)(contents)


# Locks, and what belongs to a thread or a process


@reduces("_thread", "LockType")
def _lock(value: Any, scope: SaveScope) -> Reduction:
    return new_lock, (False, int(value.locked()))


@reduces("_thread", "RLock")
def _reentrant_lock(value: Any, scope: SaveScope) -> Reduction:
    count = re.search(r"count=(\d+)", repr(value))
    return new_lock, (True, int(count[1]) if count and value._is_owned() else 0)


@constructor
def new_lock(is_reentrant: bool, times_held: int) -> object:
    made = _thread.RLock() if is_reentrant else _thread.allocate_lock()
    for _ in range(times_held):
        made.acquire()
    return made


@reduces("_thread", "_local")
def _thread_local(value: Any, scope: SaveScope) -> Reduction:
    return filled(new_local, (type(value),), fill_local, dict(value.__dict__))


@constructor
def new_local(kind: Any) -> object:
    return _thread._local.__new__(kind)


@setter
def fill_local(made: Any, members: dict[str, Any]) -> None:
    made.__dict__.update(members)


@reduces("_queue", "SimpleQueue")
def _simple_queue(value: Any, scope: SaveScope) -> Reduction:
    items = [value.get() for _ in range(value.qsize())]
    fill_queue(value, items)
    return filled(type(value), (), fill_queue, items)


@setter
def fill_queue(made: Any, items: list[object]) -> None:
    for item in items:
        made.put(item)


@reduces("multiprocessing.process", "BaseProcess")
@reduces("multiprocessing.heap", "BufferWrapper")
@reduces("multiprocessing.connection", "Connection")
@reduces("multiprocessing.shared_memory", "SharedMemory")
def _refuse(value: object, scope: SaveScope) -> Reduction:
    raise TypeError(f"a {type(value).__name__} belongs to its process, and cannot be saved")


@reduces("subprocess", "Popen")
def _program(value: Any, scope: SaveScope) -> Reduction:
    if value.returncode is None:
        raise TypeError("a Popen whose program has not been waited for cannot be saved")
    vars(value).pop("_launch", None)
    return with_attributes(value, scope)


@reduces("_contextvars", "ContextVar")
def _context_variable(value: Any, scope: SaveScope) -> Reduction:
    contextvars = sys.modules["_contextvars"]
    default = {}
    with contextlib.suppress(LookupError):
        default["default"] = contextvars.Context().run(value.get)
    setting = (value.get(),) if value in contextvars.copy_context() else ()
    return filled(context_variable, (value.name, default), set_context_variable, setting)


@constructor
def context_variable(name: str, default: dict[str, object]) -> object:
    return imported("contextvars").ContextVar(name, **default)


@setter
def set_context_variable(made: Any, setting: tuple[object, ...]) -> None:
    if setting:
        made.set(setting[0])


# Weak references


@reduces("_weakref", "ref")
def _weak_reference(value: Any, scope: SaveScope) -> Reduction:
    if (target := value()) is None:
        return dead_reference, ()
    if type(value).__name__ == "WeakMethod":
        return type(value), (target,)
    if type(value) is not sys.modules["_weakref"].ref:
        raise TypeError(f"a weak reference of the class {type(value).__name__} cannot be saved")
    return type(value), (target, value.__callback__)


@constructor
def dead_reference() -> object:
    return imported("weakref").ref(set())


@reduces("_weakref", "ProxyType", "CallableProxyType")
def _weak_proxy(value: object, scope: SaveScope) -> Reduction:
    raise TypeError("a weak proxy cannot be saved")  # pickle would put a copy of its object in its place


@reduces("weakref", "WeakValueDictionary", "WeakKeyDictionary")
@reduces("_weakrefset", "WeakSet")
def _weak_container(value: Any, scope: SaveScope) -> Reduction:
    return filled(type(value), (), refill, list(value.items() if hasattr(value, "items") else value))


@reduces("weakref", "finalize")
def _finalizer(value: Any, scope: SaveScope) -> Reduction:
    return filled(blank, (type(value), object), arm_finalizer, (value.peek(), value.atexit))


@setter
def arm_finalizer(made: Any, state: tuple[Any, bool]) -> None:
    """Arms a finalizer once the load has succeeded, or a dropped TemporaryDirectory would lose its files."""

    def arm() -> None:
        target, function, arguments, options = state[0]
        made.__init__(target, function, *arguments, **options)
        made.atexit = state[1]

    if state[0]:
        current_load().afterwards.append(arm)


# Caches


@reduces("functools", "_lru_cache_wrapper")
def _cached_function(value: Any, scope: SaveScope) -> Reduction:
    if is_found_by_name(value, scope):
        return NotImplemented
    members = {name: member for name, member in vars(value).items() if name != "cache_parameters"}
    state = members, _cached_calls(value), tuple(value.cache_info())[:2]
    return filled(empty_cache, (value.cache_parameters(),), fill_cache, state)


def _cached_calls(cached: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], object]]:
    """Returns each call's arguments, options and result, the oldest first. Only the collector shows them."""
    options = cached.cache_parameters()
    parts = gc.get_referents(cached)
    size = cached.cache_info().currsize
    if options["maxsize"] is None:
        pairs = list(next(part for part in parts if type(part) is dict).items())
    else:  # after its class, each entry's key, result and class
        pairs = list(zip(parts[1 : 3 * size + 1 : 3], parts[2 : 3 * size + 1 : 3], strict=True))
    mark = next(part for part in reversed(parts) if type(part) is object)  # it comes before the options
    calls: list[tuple[tuple[Any, ...], dict[str, Any], object]] = []
    for key, result in pairs:
        key = key if type(key) is tuple else (key,)
        count = next((at for at, each in enumerate(key) if each is mark), None)
        if count is None:
            calls.append((key[: len(key) // 2] if options["typed"] else key, {}, result))
        else:
            named = key[count + 1 :]
            named = named[: (len(named) - count) // 3 * 2] if options["typed"] else named
            calls.append((key[:count], dict(zip(named[::2], named[1::2], strict=True)), result))
    return calls


@constructor
def empty_cache(options: dict[str, Any]) -> object:
    """Makes an `lru_cache` of a `partial`, which is pointed at the saved results, then at the function."""
    return functools.lru_cache(**options)(functools.partial(print))


@setter
def fill_cache(made: Any, state: tuple[dict[str, Any], list[Any], tuple[int, int]]) -> None:
    members, calls, (hits, misses) = state
    switch = made.__wrapped__
    vars(made).update(members)

    def point_at(function: Callable[..., object]) -> None:
        switch.__setstate__((function, (), None, None))

    def miss(*arguments: object) -> None:
        raise LookupError

    def replay() -> None:
        results = (result for _, _, result in calls)
        point_at(lambda *arguments, **options: next(results))
        for arguments, options, _ in calls:
            made(*arguments, **options)
        for _ in range(min(hits, _MAX_REPLAYED_CALLS) if calls else 0):
            made(*calls[-1][0], **calls[-1][1])
        point_at(miss)
        for _ in range(min(misses - len(calls), _MAX_REPLAYED_CALLS)):
            with contextlib.suppress(LookupError):
                made(made)
        point_at(members["__wrapped__"])
        if tuple(made.cache_info())[:2] != (hits, misses):
            notes.append(f"the counts in {members.get('__name__')}.cache_info()")

    notes = current_load().notes
    point_at(members["__wrapped__"])
    current_load().afterwards.append(replay)  # the arguments may not be whole yet


@reduces("functools", "cached_property")
def _cached_property(value: Any, scope: SaveScope) -> Reduction:
    return cached, (value.func, None), {"attrname": value.attrname}


@constructor
def cached(wrapped: Callable[..., Any], options: dict[str, Any] | None) -> object:
    return functools.cached_property(wrapped) if options is None else functools.lru_cache(**options)(wrapped)


# Others


@reduces("builtins", "BaseException")
def _exception(value: BaseException, scope: SaveScope) -> Reduction:
    """Reduces an exception.

    pickle would call the class with `args`, which need not be its arguments, and would drop the cause.
    """
    kind: Any = type(value)
    builtin = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    if kind.__reduce__ is not builtin.__reduce__ and not scope.is_own(value):
        return NotImplemented
    names = ["args", "__cause__", "__context__", "__suppress_context__"]
    names += ["name"] if isinstance(value, NameError | AttributeError) else []
    _, arguments, *members = builtin.__reduce__(value)
    fields = {name: getattr(value, name) for name in names} | (members[0] if members else {})
    if value.__traceback__:
        fields["args"] = PickledCall(noted, value.args, f"the traceback of a {kind.__name__} that was kept")
    return filled(new_exception, (kind, builtin, arguments), fill_exception, fields)


@constructor
def new_exception(kind: type, builtin: Any, arguments: tuple[Any, ...]) -> object:
    builtin.__init__(made := builtin.__new__(kind, *arguments), *arguments)
    return made


@setter
def fill_exception(made: BaseException, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        try:
            BaseException.__setattr__(made, name, value)
        except AttributeError:  # a property of its class has the name
            vars(made)[name] = value


@reduces("dataclasses", "_DataclassParams")
def _dataclass_options(value: Any, scope: SaveScope) -> Reduction:
    return dataclass_options, ({name: getattr(value, name) for name in value.__slots__},)


@constructor
def dataclass_options(options: dict[str, bool]) -> object:
    """Makes a dataclass's options, of which each version of Python has its own set."""
    kind = imported("dataclasses")._DataclassParams
    return kind(*(options.get(name, name == "match_args") for name in kind.__slots__))


@reduces("re", "Match")
def _match(value: re.Match[Any], scope: SaveScope) -> Reduction:
    parts = value.re, value.string, value.pos, value.endpos, value.regs
    found_match(*parts)
    return found_match, parts


@constructor
def found_match(pattern: re.Pattern[Any], text: Any, start: int, end: int, spans: object) -> object:
    matches = itertools.chain([pattern.fullmatch(text, start, end)], pattern.finditer(text, start, end))
    for each in filter(None, matches):
        if each.regs == spans:
            return each
    raise ValueError("the text of a match has changed since")


@reduces(__name__, "KeyWrapper")
def _sorting_key(value: Any, scope: SaveScope) -> Reduction:
    compare, *compared = (each for each in gc.get_referents(value) if each is not KeyWrapper)
    return sorting_key, (compare, compared)


@constructor
def sorting_key(compare: Callable[[Any, Any], int], compared: list[object]) -> object:
    made = functools.cmp_to_key(compare)
    return made(*compared) if compared else made


@reduces("dateutil.tz.tz", "tzfile")
def _time_zone(value: Any, scope: SaveScope) -> Reduction:
    """Reduces one of dateutil's time zones.

    Two times are subtracted by the wall clock only if they have the very same zone, as `gettz` gives.
    """
    known = sys.modules["dateutil.tz.tz"].gettz._GettzFunc__instances
    name = next((name for name, zone in known.items() if zone is value), None)
    return (named_zone, (name,)) if name else NotImplemented


@constructor
def named_zone(name: str) -> object:
    if (zone := imported("dateutil.tz").gettz(name)) is None:
        raise LookupError(f"the time zone {name} is not known here")
    return zone


@reduces("_json", "make_scanner")
def _json_scanner(value: Any, scope: SaveScope) -> Reduction:
    names = "strict object_hook object_pairs_hook parse_float parse_int parse_constant"
    return json_scanner, ({name: getattr(value, name) for name in names.split()},)


@constructor
def json_scanner(options: dict[str, object]) -> object:
    return imported("_json").make_scanner(SimpleNamespace(**options))


@reduces("unittest.mock", "_Call")
def _recorded_call(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a call that a mock recorded.

    pickle would ask the new one for an attribute, which it answers only once it has its own.
    """
    return filled(blank, (type(value), tuple, tuple(value)), fill_attributes, vars(value))


@reduces("struct", "Struct")
def _struct(value: struct.Struct, scope: SaveScope) -> Reduction:
    return type(value), (value.format,)


@reduces("pathlib", "PurePath")
def _path(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a path to one text, which can follow its file, and a class's name that every Python has."""
    kind = type(value)
    return (
        (new_path, (kind.__name__, str(value))) if kind.__module__.startswith("pathlib") else NotImplemented
    )


@constructor
def new_path(kind: str, text: str) -> object:
    return getattr(imported("pathlib"), kind)(text)


@reduces("logging", "Logger")
def _logger(value: Any, scope: SaveScope) -> Reduction:
    """Reduces a logger. One that `getLogger` knows is saved by name, and its configuration as a setting."""
    if value is value.root or value.manager.loggerDict.get(value.name) is value:
        return NotImplemented
    return with_attributes(value, scope)


@reduces("logging", "Handler")
def _log_handler(value: Any, scope: SaveScope) -> Reduction:
    members = {name: member for name, member in vars(value).items() if name != "lock"}
    return filled(copyreg.__newobj__, (type(value),), fill_handler, members)  # type: ignore[attr-defined]


@setter
def fill_handler(made: Any, members: dict[str, Any]) -> None:
    imported("logging").Handler.__init__(made)  # which makes it known, so that it is flushed
    vars(made).update(members)
    made.name = members.get("_name")
