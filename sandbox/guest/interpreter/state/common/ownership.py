"""Tells the session's own objects, which are saved whole, from the libraries', which are saved by name."""

import enum
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .....wire.messages import GuestConfig
from ....libraries import live_folder
from ...modules.sources import Sources
from .constructors import MODULE
from .patches import Patches, Target

GUEST = __name__.partition(".")[0]
_NO_IDENTITY = (str, bytes, int, bool, tuple, frozenset, type(None), BuiltinFunctionType, ModuleType, type)
_PASSING = ("_", "__spec__", "__loader__", "__builtins__", "stdin", "stdout", "stderr")


class Ownership:
    """Knows which modules are the user's, and where the libraries hold each of their objects.

    It is kept from one save to the next, so that each module and snippet is looked through only once.
    """

    def __init__(self, config: GuestConfig, sources: Sources) -> None:
        self._sources = sources
        self._folders = tuple(f"{folder}/" for folder in config.writable)
        self._mounts = tuple(f"{config.workspace}/{mount.name}" for mount in config.mounts)
        self._foreign = tuple(f"{path}/" for path in (*config.foreign, live_folder(config.writable)))
        self._modules: dict[str, ModuleType] = {}
        self._texts: set[str] = set()
        self._names: dict[int, list[tuple[str, str]]] = {}  # by id: where the libraries hold an object
        self.own_modules: dict[str, ModuleType] = {}  # with `__main__`
        self.mounted_modules: dict[str, ModuleType] = {}
        self.namespaces: dict[int, ModuleType] = {}  # each module, by the id of its globals
        self.patches = Patches()
        self.patched: set[tuple[int, str]] = set()  # the id of a library's object, and an attribute's name

    def refresh(self) -> None:
        modules = dict(sys.modules)
        if modules != self._modules:
            for name, module in modules.items():
                if self._modules.get(name) is not module and issubclass(type(module), ModuleType):
                    self._add(name, module)
            self._modules = modules
            for known in self.own_modules, self.mounted_modules:
                for name in [name for name in known if modules.get(name) is not known[name]]:
                    del known[name]
        for name, text in self._sources.texts(but=self._texts):
            self._texts.add(name)
            if "." in text or "attr(" in text:
                self.patches.read(text)
        self.patched = set()
        self.patched = {
            (id(owner), name)
            for expression, name in self.patches.assigned
            if (owner := self.library_object(expression)) is not None
        }

    def places(self, value: object) -> Iterator[tuple[str, str]]:
        """Yields each library module that holds the object, with its name there. Public names come first."""
        for module, name in sorted(self._names.get(id(value), ()), key=_least_public_last):
            home = sys.modules.get(module)
            if getattr(home, "__dict__", {}).get(name) is value and (id(home), name) not in self.patched:
                yield module, name

    def place_of_singleton(self, value: object) -> tuple[str, str] | None:
        """Returns where a library holds an object that a copy could not stand for."""
        if id(value) not in self._names or isinstance(type(value), enum.EnumType):
            return None
        kind: Any = type(value)
        is_a_value = kind.__eq__ is not object.__eq__ and (kind.__hash__ or hasattr(kind, "__array__"))
        for module, name in () if is_a_value else self.places(value):
            if kind is object or _family(module) == _family(kind.__module__):
                return module, name
        return None

    def library_object(self, expression: str) -> Any:
        """Returns the module, class or singleton of a library that a dotted name leads to, or None."""
        first, *steps = expression.split(".")
        found = vars(sys.modules["__main__"]).get(first, sys.modules.get(first))
        for step in steps:
            if not (issubclass(type(found), ModuleType | type) or self.place_of_singleton(found)):
                return None
            found = getattr(found, "__dict__", {}).get(step)
        if issubclass(type(found), ModuleType | type):
            home = vars(found).get("__module__" if isinstance(found, type) else "__name__")
            return (
                found if type(home) is str and home in sys.modules and home not in self.own_modules else None
            )
        return found if self.place_of_singleton(found) else None

    def mutated_containers(self) -> dict[Target, Any]:
        """Returns the libraries' lists, dicts and sets whose items the session's code may have changed."""
        found = {
            (expression, name): getattr(self.library_object(expression), "__dict__", {}).get(name)
            for expression, name in self.patches.mutated
        }
        apart = id(sys.path), id(sys.modules)
        return {
            key: each
            for key, each in found.items()
            if type(each) in (dict, list, set) and id(each) not in apart
        }

    def _add(self, name: str, module: ModuleType) -> None:
        members = object.__getattribute__(module, "__dict__")  # a lazy module would load at any other look
        self.namespaces[id(members)] = module
        path = _path_of(members)
        is_mounted = path.startswith(self._mounts)
        is_in_folders = (
            path.startswith(self._folders) and not path.startswith(self._foreign) and not is_mounted
        )
        is_users = (is_in_folders and not path.endswith(".so")) or self._is_made_by_hand(name, members)
        if is_users or name == "__main__" or self.own_modules.get(name) is module:
            self.own_modules[name] = module
        elif not name.startswith((GUEST, MODULE)) and not self._is_own_by_another_name(members):
            if is_mounted:
                self.mounted_modules[name] = module
            for attribute, value in list(members.items()):
                is_kept = attribute not in _PASSING and not attribute.startswith("last_")
                if is_kept and type(value) not in _NO_IDENTITY and not _is_plain_function(value):
                    self._names.setdefault(id(value), []).append((name, attribute))

    def _is_own_by_another_name(self, members: dict[str, Any]) -> bool:
        """Whether this is a second name for a module of the user's, as multiprocessing has for `__main__`."""
        return members.get("__name__") in ("__main__", *self.own_modules)

    def _is_made_by_hand(self, name: str, members: dict[str, Any]) -> bool:
        if members.get("__spec__") or "__file__" in members or "." in name:
            return False
        return any(f"'{name}'" in text or f'"{name}"' in text for _, text in self._sources.texts())


def _path_of(members: dict[str, Any]) -> str:
    path = members.get("__file__")
    if path is None and (spec := members.get("__spec__")):  # a package with no __init__.py
        path = next(iter(getattr(spec.submodule_search_locations, "_path", ())), None)
    return path if isinstance(path, str) else ""


def _is_plain_function(value: object) -> bool:
    return type(value) is FunctionType and "<" not in value.__qualname__


def _family(module: str) -> str:
    top = str(module).partition(".")[0]
    return "" if top in sys.stdlib_module_names else top


def _least_public_last(place: tuple[str, str]) -> tuple[int, ...]:
    module, name = place
    return not name.startswith("__std"), module.count("."), name.startswith("_"), len(module)
