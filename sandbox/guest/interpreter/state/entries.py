"""What a session consists of: an entry for each thing that is pickled, and how each is put back.

One entry that fails costs only itself.
"""

import builtins
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from ..unpatched import BUILTINS
from . import settings
from .common.constructors import imported
from .common.ownership import GUEST
from .common.scope import EntryKey, SaveScope
from .reducers.definitions import sessions_builtins

_MODULES_OWN = "name package loader spec builtins file cached path warningregistry"
_PYTHONS_OWN = frozenset(f"__{name}__" for name in _MODULES_OWN.split())
_PLAIN = (int, float, complex, str, bytes, bool, type(None), tuple, frozenset, list, dict, set)
_STREAMS = ("stdin", "stdout", "stderr", "path", "modules")  # of `sys`, which are kept in other ways
_WITHOUT_SETS = (int, float, str, FunctionType, ModuleType)
_MAX_SEARCHED = 2000
_ITEMS_COMPARED = 50


def is_variable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not (name[:2] == name[-2:] == "__")


def gather(scope: SaveScope) -> dict[EntryKey, Callable[[], object]]:
    """Returns a function that gives each entry's value. Only those functions may run an object's own code.

    One that is not `is_named` gives None if there is nothing to keep.
    """
    values = dict(_globals(scope))
    if "_" in (theirs := vars(scope.main.__builtins__)):
        values[EntryKey("last", "", "_")] = theirs["_"]
    readers: dict[EntryKey, Callable[[], object]] = {
        key: functools.partial(values.get, key) for key in values
    }
    readers |= _changes_to_libraries(scope)
    seen: set[int] = set()
    for key, value in values.items():
        if key.kind == "variable" and type(value) not in _WITHOUT_SETS:
            readers[EntryKey("order", "", key.name)] = functools.partial(_orders, value, seen, scope)
    return readers | settings.readers(scope)


def is_named(key: EntryKey) -> bool:
    return key.kind in ("variable", "global", "last")


def _globals(scope: SaveScope) -> Iterator[tuple[EntryKey, object]]:
    modules = scope.ownership.own_modules
    for module in sorted(modules, key=lambda name: name == "__main__"):  # variables may need the others
        for name, value in vars(modules[module]).items():
            if module == "__main__" and is_variable(name):
                yield EntryKey("variable", "", name), value
            elif type(name) is str and name not in _PYTHONS_OWN and (name != "__doc__" or value):
                yield EntryKey("global", module, name), value
    for module, mounted in scope.ownership.mounted_modules.items():  # these are imported again, and put right
        for name, value in vars(mounted).items():
            if type(value) in _PLAIN and is_variable(name):
                yield EntryKey("global", module, name), value
            elif type(
                value
            ).__module__ in scope.ownership.mounted_modules and scope.ownership.place_of_singleton(value):
                for field in getattr(value, "__dict__", ()):
                    yield EntryKey("attribute", f"{module}.{name}", field), (value, vars(value)[field])


def _changes_to_libraries(scope: SaveScope) -> dict[EntryKey, Callable[[], object]]:
    ownership = scope.ownership
    targets = set(ownership.patches.assigned)
    for name, value in vars(scope.main).items():  # such as in a loop, which the text does not show
        if type(value) is ModuleType and is_variable(name) and ownership.library_object(name):
            functions = {key: each for key, each in vars(value).items() if type(each) is FunctionType}
            targets.update((name, key) for key, each in functions.items() if scope.is_own(each))
    found: dict[EntryKey, Callable[[], object]] = {}
    for expression, name in sorted(targets):
        owner = ownership.library_object(expression)
        if not (owner is None or owner is builtins or (owner is sys and name in _STREAMS)):
            found[EntryKey("attribute", expression, name)] = functools.partial(_attribute, owner, name)
    for name, value in scope.before.builtins.items():
        is_ours = type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith(GUEST)
        is_usual = value is BUILTINS.get(name, builtins) or name in ("_", "exit", "quit", "help")
        if not is_usual and not is_ours:
            found[EntryKey("attribute", "builtins", name)] = functools.partial(tuple, (builtins, value))
    for (expression, name), container in sorted(ownership.mutated_containers().items()):
        pair = ownership.library_object(expression), container.copy()
        found[EntryKey("items", expression, name)] = functools.partial(tuple, pair)
    return found


def _attribute(owner: object, name: str) -> tuple[object, ...] | None:
    """Returns the object and what its attribute holds, or only the object if that was deleted."""
    if name in getattr(owner, "__dict__", ()):
        return owner, vars(owner)[name]
    if not hasattr(owner, name):
        return (owner,)
    return None if isinstance(owner, type | ModuleType) else (owner, getattr(owner, name))


def _orders(value: object, seen: set[int], scope: SaveScope) -> object:
    """Returns the sets near the top of a variable, each with its first items, for a load to compare.

    A set's order follows its items' hashes, which differ in another process.
    """
    sets: list[tuple[object, list[object]]] = []
    pending: list[Any] = [value]
    for each in itertools.islice(pending, _MAX_SEARCHED):
        kind = type(each)
        if kind in _WITHOUT_SETS or id(each) in seen:
            continue
        seen.add(id(each))
        if issubclass(kind, set | frozenset):
            sets.append((each, _first_items(each)))
        elif kind in (list, tuple):
            pending += each[:_ITEMS_COMPARED]
        elif issubclass(kind, dict):
            pending += itertools.islice(dict.values(each), _ITEMS_COMPARED)
        elif not issubclass(kind, type) and scope.is_own(each):
            pending += gc.get_referents(each)[:_ITEMS_COMPARED]
    return [pair for pair in sets if len(pair[1]) > 1] or None


def _first_items(items: Any) -> list[object]:
    base: Any = set if isinstance(items, set) else frozenset
    return list(itertools.islice(base.__iter__(items), _ITEMS_COMPARED))


def namespace_of(key: EntryKey) -> dict[str, Any] | None:
    """Returns where an entry is bound to its name, or None if it is put back by `apply`."""
    if key.kind == "last":
        return vars(sessions_builtins())
    return vars(imported(key.owner or "__main__")) if key.kind in ("variable", "global") else None


def apply(key: EntryKey, value: Any) -> bool:
    """Puts back an entry that no name holds. Returns whether it is as it was."""
    if key.kind == "setting":
        settings.write(key, value)
    elif key.kind == "order":
        return all(_first_items(each) == first for each, first in value)
    elif key.kind == "items":
        (container := getattr(value[0], key.name)).clear()
        (container.extend if type(container) is list else container.update)(value[1])
    elif len(value) == 2:
        setattr(value[0], key.name, value[1])
    elif key.name in getattr(value[0], "__dict__", ()):
        delattr(value[0], key.name)
    return True
