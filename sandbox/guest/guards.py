"""The builtins of the restricted backend, and the checks that can only be made at run time.

Under the kernel lock these are a second line, and stay out of ordinary code's way. With no lock
("strict") they are all there is, so modules are seen through views and much more is refused.
"""

import _string  # type: ignore[import-not-found]
import ast
import builtins
import os
import sys
from importlib.machinery import FileFinder, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from . import packages
from .desk import Denied, Refusal
from .errors import with_room
from .language import FORMATTERS, GUARD, NotAllowed, Policy, StrictPolicy, attribute_refusal

_NOT_IN_STRICT = (
    "globals",
    "locals",
    "vars",
    "compile",
    "help",
    "breakpoint",
    "BaseExceptionGroup",
    "ExceptionGroup",
)
# They look up attributes by a name that they are given.
_HIDDEN_IN_STRICT = ("UserString", "main", "clock_settime", "clock_settime_ns")


class ImportNotAllowed(Refusal, ImportError):
    """An ImportError, so that code with a fallback takes it."""


class _Getattr:
    """A bound method pickles as a call to the builtin `getattr`, so its stand-in must pickle too."""

    def __init__(self, function: Any) -> None:
        self.__function, self.__name__ = function, "getattr"

    def __call__(self, *arguments: object) -> Any:
        return self.__function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("getattr",)


class Guards:
    def __init__(self, config: dict[str, Any]) -> None:
        self._strict = config["language"] == "strict"
        self._workspace = config["workspace"]
        self._own_folders = tuple(f"{folder}/" for folder in config["writable"])
        self._imports = (packages.STRICT if self._strict else packages.WIDE) | set(config["imports"])
        self._views: dict[str, ModuleType] = {}
        guarded: dict[str, Any] = {
            GUARD: self._read,
            "__import__": self._import,
            "compile": self.compile,
            "eval": self._evaluator(eval, "eval"),
            "exec": self._evaluator(exec, "exec"),
            "getattr": _Getattr(self._getattr),
        }
        if self._strict:
            guarded |= {name: _refuser(name) for name in _NOT_IN_STRICT}
            guarded |= {
                "open": self._open,
                "setattr": self._writer(setattr),
                "delattr": self._writer(delattr),
            }
        self.builtins = _builtins_with(guarded)
        sys.path_hooks.insert(0, self._workspace_finder)

    def compile(
        self, source: Any, filename: Any, mode: str, flags: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        tree = source if isinstance(source, ast.AST) else ast.parse(source, filename, mode)
        if flags & ast.PyCF_ONLY_AST:
            return tree
        policy = StrictPolicy() if self._strict else Policy()
        with with_room():
            tree = policy.visit(tree)
            if policy.errors:
                raise NotAllowed(". ".join(dict.fromkeys(policy.errors)) + ".")
            return compile(tree, filename, mode, flags, *args, **kwargs)

    def _evaluator(self, run: Any, mode: str) -> Any:
        def guarded(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
            caller = sys._getframe(1)
            if globals is None:
                globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
            elif self._strict:  # the snippet could take the builtins out of its dictionary, or swap them
                raise NotAllowed(f"{mode}() with a namespace is not allowed here. Pass only the text.")
            if self._strict and caller.f_builtins is not vars(self.builtins):  # called by a library
                raise NotAllowed(f"{mode}() must be called directly here.")
            globals.setdefault("__builtins__", vars(self.builtins))
            if not isinstance(source, CodeType):
                source = source.lstrip(" \t") if mode == "eval" and isinstance(source, str) else source
                source = self.compile(source, "<string>", mode)
            return run(source, globals, locals)

        guarded.__name__ = mode
        return guarded

    def _getattr(self, target: object, name: str, /, *default: object) -> Any:
        try:
            return self._read(target, self._checked_name(name))
        except AttributeError:
            if default:
                return default[0]
            raise

    def _writer(self, write: Any) -> Any:
        return lambda target, name, *value: write(target, self._checked_name(name), *value)

    def _checked_name(self, name: str) -> str:
        name = str.__str__(name) if isinstance(name, str) else name  # a subclass could lie about its text
        if isinstance(name, str) and (refusal := attribute_refusal(name, self._strict)):
            raise NotAllowed(f"{refusal}.")
        return name

    def _read(self, target: Any, name: str, only_check: bool = False) -> Any:
        value = getattr(target, name)
        if not self._strict:
            return value
        owner = target if isinstance(target, type) else type(target)
        if name.startswith("_") and not name.startswith("__") and not isinstance(target, tuple):
            # Private attributes are for the snippet's own classes, as long as no library's lies beneath.
            bases = type.__dict__["__mro__"].__get__(owner)
            if issubclass(owner, super) or any(
                base.__module__ not in ("__main__", "builtins") for base in bases
            ):
                raise NotAllowed(f"the private attribute {name} belongs to a library. Use its public ones.")
        if isinstance(value, ModuleType) or (name == "obj" and isinstance(target, AttributeError)):
            raise NotAllowed(
                f"the attribute {name} gives an object that is not checked. Import what you need."
            )
        if name in FORMATTERS and (
            value is getattr(str, name) or isinstance(getattr(value, "__self__", 0), str)
        ):
            if only_check:
                raise NotAllowed(f"{name} can only be called here.")
            return _safe_formatter(name, value)
        return target if only_check else value

    def _open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = os.path.realpath(os.fsdecode(file))
        if len(args) > 4 or "opener" in kwargs or not path.startswith(f"{self._workspace}/"):
            raise Denied(f"{os.fsdecode(file)} is outside the workspace.")
        return open(path, mode, *args, **kwargs)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        wanted = [f"{name}.{item}" for item in fromlist or ()]
        allowed = self._may_import(name) or (bool(wanted) and all(map(self._may_import, wanted)))
        # C code fetching a helper, as time.strptime does: it needs no result.
        if fromlist == [] and not allowed:
            __import__(name)
            return None
        if level and not self._strict:
            return __import__(name, globals, locals, fromlist, level)
        top = name.partition(".")[0]
        if level or not (allowed or self._is_users(top)):
            if (
                top not in sys.stdlib_module_names
                and top not in sys.modules
                and not PathFinder.find_spec(top)
            ):
                raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            offered = (
                ", ".join(sorted(self._imports)) if self._strict else "the computing parts of the library"
            )
            raise ImportNotAllowed(
                f"import {name} is not allowed on the restricted backend, which has no network. "
                f"Use {offered}, or the bubblewrap or docker backend."
            )
        module = __import__(name, None, None, fromlist)
        return self._view(module) if self._strict and not self._is_users(top) else module

    def _may_import(self, name: str) -> bool:
        return name in self._imports or (not self._strict and name.partition(".")[0] in self._imports)

    def _is_users(self, name: str) -> bool:
        spec = (
            getattr(sys.modules[name], "__spec__", None)
            if name in sys.modules
            else PathFinder.find_spec(name)
        )
        if spec is None:  # under the lock, a snippet may have made a module by hand
            return name in sys.modules and not self._strict
        if self._strict and name in sys.stdlib_module_names:
            return False
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or [""]
        return all(place.startswith(self._own_folders) for place in places)

    def _view(self, module: ModuleType) -> ModuleType:
        """A module's public names, without the modules that it imported for its own use."""
        if module.__name__ not in self._views:
            # Named so that `from view import x` cannot fall back on sys.modules["module.x"].
            view = self._views[module.__name__] = ModuleType(f"restricted {module.__name__}")
            for name in getattr(module, "__all__", dir(module)):
                value = getattr(module, name)
                if not (name.startswith("_") or name in _HIDDEN_IN_STRICT or isinstance(value, ModuleType)):
                    setattr(view, name, value)
            if module.__name__ == "collections":
                view.__dict__["abc"] = self._view(sys.modules["collections.abc"])
        return self._views[module.__name__]

    def _workspace_finder(self, path: str) -> FileFinder:
        """Modules in the writable folders are snippets by another route, and meet the same policy."""
        if not f"{os.path.abspath(path)}/".startswith(self._own_folders) or not os.path.isdir(path):
            raise ImportError(path)
        guards = self

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> Any:
                return guards.compile(self.get_data(self.path), self.path, "exec")

            def exec_module(self, module: ModuleType) -> None:
                vars(module)["__builtins__"] = vars(guards.builtins)
                super().exec_module(module)

        return FileFinder(path, (Loader, [".py"]))


def _builtins_with(guarded: dict[str, Any]) -> ModuleType:
    """A copy for snippets, as libraries need the real ones. It follows patches such as `mock.patch`'s."""
    copy, real = ModuleType("builtins"), dict(vars(builtins))
    vars(copy).update(real | guarded)

    class Followed(ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            vars(copy)[name] = guarded.get(name, value) if value is real.get(name) else value

        def __delattr__(self, name: str) -> None:
            super().__delattr__(name)
            vars(copy).pop(name, None)

    builtins.__class__ = Followed
    return copy


def _refuser(name: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> None:
        raise NotAllowed(f"{name}() is not allowed with no kernel lock. Use the docker backend for it.")

    return refuse


def _safe_formatter(name: str, method: Any) -> Any:
    """str.format follows attributes that its template names, where no guard sees them."""

    def check(template: str) -> None:
        for _, field, specification, _ in _string.formatter_parser(template):
            if field and any(
                is_attribute for is_attribute, _ in _string.formatter_field_name_split(field)[1]
            ):
                raise NotAllowed(f"{name}() may not read the attribute in {{{field}}}. Use an f-string.")
            if specification:
                check(specification)

    def formatter(*args: Any, **kwargs: Any) -> Any:
        check(args[0] if method is getattr(str, name) else method.__self__)
        return method(*args, **kwargs)

    return formatter
