"""Saves modules, functions and classes: the session's own whole, and the libraries' by name."""

import _abc  # type: ignore[import-not-found]
import abc
import builtins
import contextlib
import enum
import functools
import gc
import marshal
import operator
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from ..common.constructors import (
    PickledCall,
    attribute,
    builtin,
    cloudpickle,
    constructor,
    current_load,
    filled,
    imported,
    setter,
)
from ..common.ownership import GUEST
from ..common.scope import Reduction, SaveScope, reduces
from .instances import is_pure_python

Place = tuple[str, int, tuple[str, ...], tuple[str, ...], object]
_MAGIC: bytes = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER  # importlib.util is slow to load
_HEAP_TYPE = 1 << 9
_METHODS_IN_C = (type(str.join), type(object.__init__))
_FUNCTION_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_AT_CREATION = ("__module__", "__slots__", "__orig_bases__", "__type_params__")
_MADE_BY_PYTHON = ("__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__slotnames__")


class OtherPython(Exception):
    """Bytecode is of no use to another version, and there is no text to compile in its place."""


# Modules


@reduces("types", "ModuleType")
def _module(value: ModuleType, scope: SaveScope) -> Reduction:
    members = vars(value)
    name = members.get("__name__")
    if value is members_of_main()["__builtins__"]:
        return sessions_builtins, ()
    if not isinstance(name, str) or sys.modules.get(name) is not value:
        state = {key: each for key, each in members.items() if key not in ("__loader__", "__spec__")}
        return ModuleType, (str(name),), state
    return imported, (name,)  # each global of one that is the user's is a pickle of its own


def members_of_main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def namespaces(scope: SaveScope) -> dict[int, PickledCall]:
    """Returns what stands for each module's globals, by their id."""
    found = {key: PickledCall(vars, module) for key, module in scope.ownership.namespaces.items()}
    theirs = members_of_main()["__builtins__"]
    found[id(vars(theirs))] = PickledCall(vars, theirs)
    found[id(globals()["__builtins__"])] = PickledCall(vars, builtins)
    found[id(sys.modules)] = PickledCall(attribute, "sys", "modules")
    found[id(sys.path)] = PickledCall(
        attribute, "sys", "path"
    )  # which is put right before anything is loaded
    return found


@constructor
def sessions_builtins() -> ModuleType:
    theirs: ModuleType = members_of_main()["__builtins__"]
    return theirs


def empty_module(name: str, file: str | None, folders: list[str] | None) -> ModuleType:
    """Makes one of the user's modules. Its code does not run again: what that does has been done."""
    module = sys.modules[name] = ModuleType(name)
    loader = SourceFileLoader(name, file) if file else None
    spec = ModuleSpec(name, loader, origin=file)
    spec.submodule_search_locations = folders
    spec.has_location = bool(file)
    vars(module).update(__spec__=spec, __loader__=loader, __package__=spec.parent)
    vars(module)["__builtins__"] = vars(members_of_main()["__builtins__"])
    if file:
        module.__file__ = file
    if folders is not None:
        module.__path__ = folders
    return module


# Functions


def is_found_by_name(value: Any, scope: SaveScope) -> bool:
    module = getattr(value, "__module__", None)
    if not isinstance(module, str) or module in scope.ownership.own_modules:
        return False
    found = sys.modules.get(module)
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, value.__qualname__.split("."), found) is value
    return False


@reduces("types", "FunctionType")
def _function(value: FunctionType, scope: SaveScope) -> Reduction:
    is_ours = str(value.__globals__.get("__name__")).startswith(GUEST)
    if not scope.is_own(value):
        if is_found_by_name(value, scope):
            return NotImplemented
        if is_ours:
            return _guests_function(value)
        if place := _place_before_a_patch(value, scope) or next(scope.ownership.places(value), None):
            return dotted_attribute, place
    fields = {name: getattr(value, name) for name in _FUNCTION_FIELDS} | vars(value)
    with contextlib.suppress(NameError):  # from 3.14, they are only worked out now
        fields["__annotations__"] = value.__annotations__
    return filled(
        function_in, (value.__code__, value.__closure__, _globals_of(value, scope)), fill_function, fields
    )


def _globals_of(value: FunctionType, scope: SaveScope) -> object:
    """Returns what stands for a function's globals.

    They may be those of a module that is not in `sys.modules`, and then only the collector knows it.
    """
    space = value.__globals__
    if id(space) in scope.ownership.namespaces or "__loader__" not in space:
        return space
    if ("globals", id(space)) not in scope.seen:
        modules = (each for each in gc.get_referrers(space) if type(each) is ModuleType)
        scope.seen["globals", id(space)] = next(modules, None)
    return PickledCall(vars, module) if (module := scope.seen["globals", id(space)]) else space


def _place_before_a_patch(value: FunctionType, scope: SaveScope) -> tuple[str, str] | None:
    """Returns where a library had a function that a snippet has replaced.

    A load applies such patches last, so the function is still there when it is looked up.
    """
    is_patched = any(value.__name__ == name for _, name in scope.ownership.patched)
    is_named = "<" not in value.__qualname__ and value.__module__ in sys.modules
    return (value.__module__, value.__qualname__) if is_patched and is_named else None


def _guests_function(value: FunctionType) -> Reduction:
    """Reduces a host function, or one that the guest put into a library, to the new sandbox's own."""
    for name, found in vars(members_of_main()["__builtins__"]).items():
        if found is value and name != "_":
            return builtin, (name,)
    for module in "os", "matplotlib.pyplot", "plotly.io":
        for name, found in getattr(sys.modules.get(module), "__dict__", {}).items():
            if found is value:
                return attribute, (module, name)
    raise TypeError(f"the sandbox's own function {value.__name__} cannot be saved")


@reduces("types", "BuiltinFunctionType")
def _builtin_function(value: Any, scope: SaveScope) -> Reduction:
    if (id(value.__self__), value.__name__) in scope.ownership.patched and value.__module__ in sys.modules:
        return attribute, (value.__module__, value.__name__)
    return NotImplemented


@reduces("types", "MethodType")
def _method(value: MethodType, scope: SaveScope) -> Reduction:
    owner = value.__self__
    function = value.__func__
    if type(function) is FunctionType and not scope.is_own(function):
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            for name, member in vars(kind).items():
                is_it = member is function or (type(member) is classmethod and member.__func__ is function)
                if is_it and is_found_by_name(kind, scope):
                    return bound_method, (kind, name, owner)
    return bound, (function, owner)


@reduces("types", "CellType")
def _cell(value: CellType, scope: SaveScope) -> Reduction:
    try:
        return filled(cell, (), fill_cell, (value.cell_contents,))
    except ValueError:
        return cell, ()


@reduces("types", "CodeType")
def _code(value: CodeType, scope: SaveScope) -> Reduction:
    key = "source", value.co_filename
    if key not in scope.seen:  # the memo then keeps one text for all its functions
        scope.seen[key] = scope.sources.text_of(value.co_filename)
    marshalled = marshal.dumps(value, 2)  # later versions write what depends on reference counts
    return code, (_MAGIC, marshalled, value.co_filename, scope.seen[key], _place_of(value))


def _place_of(compiled: CodeType) -> Place:
    """Returns what tells a function from the others of its snippet, under any Python."""
    end = None
    if compiled.co_name == "<lambda>":
        ends = [(line, column) for _, line, _, column in compiled.co_positions() if line and column]
        end = max(ends, default=None)
    arguments = compiled.co_varnames[: compiled.co_argcount]
    return compiled.co_name, compiled.co_firstlineno, arguments, compiled.co_freevars, end


@constructor
def code(magic: bytes, marshalled: bytes, filename: str, source: str | None, place: Place) -> CodeType:
    if source is not None:
        current_load().sources.put(filename, source)
    if magic == _MAGIC:
        loaded: CodeType = marshal.loads(marshalled)
        is_there = loaded.co_filename == filename
        return loaded if is_there else loaded.replace(co_filename=filename)
    matches = _compiled(filename, source or "").get(place, ())
    if len(matches) != 1:
        raise OtherPython(f"{place[0]} was compiled by another version of Python, from no snippet's text")
    return matches[0]


@functools.lru_cache(64)
def _compiled(filename: str, source: str) -> dict[Place, list[CodeType]]:
    from _ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

    def within(outer: CodeType) -> Iterator[CodeType]:
        for constant in outer.co_consts:
            if isinstance(constant, CodeType):
                yield constant
                yield from within(constant)

    found: dict[Place, list[CodeType]] = {}
    for each in within(compile(source.removeprefix("\ufeff"), filename, "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)):
        found.setdefault(_place_of(each), []).append(each)
    return found


@constructor
def function(compiled: CodeType, cells: tuple[CellType, ...] | None) -> FunctionType:
    """Makes a function of `__main__`. Only format 1 calls this."""
    return function_in(compiled, cells, members_of_main())


@constructor
def function_in(
    compiled: CodeType, cells: tuple[CellType, ...] | None, space: dict[str, Any]
) -> FunctionType:
    """Makes a function with its module's own globals, so that it sees later changes to them."""
    space.setdefault("__builtins__", vars(members_of_main()["__builtins__"]))
    return FunctionType(compiled, space, closure=cells)


@setter
def fill_function(made: FunctionType, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(made, name, value)


@constructor
def cell() -> CellType:
    return CellType()


@setter
def fill_cell(made: CellType, contents: tuple[object, ...]) -> None:
    if contents:
        made.cell_contents = contents[0]


@constructor
def dotted_attribute(module: str, names: str) -> object:
    return functools.reduce(getattr, names.split("."), imported(module))


@constructor
def bound(function: Callable[..., object], owner: object) -> MethodType:
    return MethodType(function, owner)


@constructor
def bound_method(kind: type, name: str, owner: object) -> MethodType:
    member = getattr(kind, name)
    return MethodType(getattr(member, "__func__", member), owner)


@reduces("builtins", "classmethod", "staticmethod")
def _wrapped_function(value: Any, scope: SaveScope) -> Reduction:
    return type(value), (value.__func__,)


@reduces("builtins", "property")
def _property(value: property, scope: SaveScope) -> Reduction:
    parts = value.fget, value.fset, value.fdel, value.__doc__
    return new_property, (type(value), *parts), getattr(value, "__dict__", None) or None


@constructor
def new_property(kind: type[property], *parts: Any) -> property:
    property.__init__(made := property.__new__(kind), *parts)
    return made


@reduces("types", "GetSetDescriptorType")
def _descriptor(value: Any, scope: SaveScope) -> Reduction:
    return getattr, (value.__objclass__, value.__name__)


@reduces("typing", "TypeVar")
def _type_variable(value: Any, scope: SaveScope) -> Reduction:
    library = cloudpickle()
    if value.__module__ in scope.ownership.own_modules:
        return library._make_typevar, library._decompose_typevar(value)
    return library._typevar_reduce(value)


@reduces("typing", "NewType")
def _new_type(value: Any, scope: SaveScope) -> Reduction:
    if is_found_by_name(value, scope):
        return NotImplemented
    return type(value), (value.__name__, value.__supertype__), vars(value)


# Classes


@reduces("builtins", "type")
def _class(value: type, scope: SaveScope) -> Reduction:
    """Reduces a class.

    cloudpickle would lose slots, and run a metaclass and `__init_subclass__` a second time.
    """
    if is_found_by_name(value, scope):
        return NotImplemented
    if not value.__flags__ & _HEAP_TYPE:
        return cloudpickle()._class_reduce(value)
    if place := next(scope.ownership.places(value), None):
        return attribute, place
    if any(type(each) in _METHODS_IN_C and each.__objclass__ is value for each in vars(value).values()):
        return NotImplemented  # pickle says that it cannot find it
    if type(value).__name__ == "PyCArrayType" and "_Array_" in value.__name__:  # as in `ctypes.c_int * 2`
        return operator.mul, (vars(value)["_type_"], vars(value)["_length_"])
    if isinstance(value, enum.EnumType):
        return _enum(value)
    if not is_pure_python(type(value), type):  # such as a ctypes structure
        return cloudpickle()._dynamic_class_reduce(value)
    members = {
        name: member
        for name, member in vars(value).items()
        if name not in _MADE_BY_PYTHON and not _is_slot(member, value)
    }
    first = {name: members[name] for name in _AT_CREATION if name in members}
    first["__qualname__"] = value.__qualname__
    registered = [each() for each in _abc._get_dump(value)[0]] if "_abc_impl" in vars(value) else []
    # Its attributes may hold its instances, in a set for one, and those need its methods.
    methods = {name: member for name, member in members.items() if type(member) is FunctionType}
    state = PickledCall(add_methods, value, methods), members, registered
    return filled(blank_class, (type(value), value.__name__, value.__bases__, first), fill_class, state)


def _is_slot(member: object, kind: type) -> bool:
    return type(member) is MemberDescriptorType and member.__objclass__ is kind


@constructor
def blank_class(metaclass: type, name: str, bases: tuple[type, ...], first: dict[str, Any]) -> type:
    made_here = current_load().classes
    ancestors = {kind for base in bases for kind in base.__mro__ if id(kind) in made_here}
    hooks = {kind: vars(kind)["__init_subclass__"] for kind in ancestors if "__init_subclass__" in vars(kind)}
    for kind in hooks:
        type.__delattr__(kind, "__init_subclass__")
    try:
        made: type = type.__new__(metaclass, name, bases, dict(first))
    finally:
        for kind, hook in hooks.items():
            type.__setattr__(kind, "__init_subclass__", hook)
    if isinstance(made, abc.ABCMeta):
        _abc._abc_init(made)
    made_here[id(made)] = made
    return made


@constructor
def add_methods(made: type, methods: dict[str, Any]) -> None:
    for name, method in methods.items():
        type.__setattr__(made, name, method)


@setter
def fill_class(made: Any, state: tuple[None, dict[str, Any], list[type]]) -> None:
    _, members, registered = state
    for name in members.keys() & vars(made).keys() - {*_AT_CREATION, "__doc__", "__abstractmethods__"}:
        type.__delattr__(made, name)  # so that they come in their old order
    add_methods(made, members)
    for subclass in filter(None, registered):
        made.register(subclass)


def _enum(value: Any) -> Reduction:
    """Reduces an enum as cloudpickle does, which suits any Python, with its aliases and attributes too."""
    library = cloudpickle()
    bases, name, qualname, _, *rest = library._enum_getnewargs(value)
    values = {key: member._value_ for key, member in value.__members__.items()}
    members = {
        key: member
        for key, member in library._class_getstate(value)[0].items()
        if key not in values and (key == "_missing_" or not _is_enums_own(key))
    }
    attributes = {
        key: {field: each for field, each in vars(member).items() if not _is_enums_own(field)}
        for key, member in value.__members__.items()
    }
    arguments = bases, name, qualname, values, *rest
    return filled(library._make_skeleton_enum, arguments, fill_enum, (members, attributes))


def _is_enums_own(name: str) -> bool:
    return name in ("__objclass__", "__new__") or (name[0] == name[-1] == "_" and not name.startswith("__"))


@setter
def fill_enum(made: Any, state: tuple[dict[str, Any], dict[str, dict[str, Any]]]) -> None:
    members, attributes = state
    add_methods(made, members)
    for name, fields in attributes.items():
        vars(made[name]).update(fields)
