"""The builtins of the restricted backend, and the checks that can only be made at run time.

They are a second line, behind the kernel lock, and stay out of ordinary code's way.
"""

import ast
import builtins
import contextlib
import os
import sys
from importlib.machinery import FileFinder, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ....wire.messages import GuestConfig
from ...libraries import live_folder
from ..questions import SandboxRefusal
from ..unpatched import deep_recursion, unpatched_builtins
from .imports import ALLOWED
from .language import LanguagePolicy, NotAllowed, attribute_refusal

_AS_THEY_ARE = contextlib.nullcontext()


class ImportNotAllowed(SandboxRefusal, ImportError):
    """A refused import. It is an ImportError, so that code with a fallback takes that."""


class _Getattr:
    """The guarded `getattr`. It can be pickled, as a bound method's pickle calls it."""

    def __init__(self, function: Any) -> None:
        self.__function = function
        self.__name__ = "getattr"

    def __call__(self, *arguments: object) -> Any:
        return self.__function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("getattr",)


class Guards:
    """The guarded `builtins` and `compile` that snippets get."""

    def __init__(self, config: GuestConfig) -> None:
        self._own_folders = tuple(f"{folder}/" for folder in config.writable)
        self._live_folder = f"{live_folder(config.writable)}/"  # its libraries are no snippet's code
        self._imports = ALLOWED.union(config.imports)
        guarded: dict[str, Any] = {
            "__import__": self._import,
            "compile": self.compile,
            "eval": self._evaluator(eval, "eval"),
            "exec": self._evaluator(exec, "exec"),
            "getattr": _Getattr(_checked_getattr),
        }
        self._patched: set[str] = set()
        self.builtins = _builtins_with(guarded, self._patched)
        sys.path_hooks.insert(0, self._workspace_finder)

    def compile(
        self, source: Any, filename: Any, mode: str, flags: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        tree = source
        if not isinstance(source, ast.AST):
            tree = compile(source, filename, mode, ast.PyCF_ONLY_AST)
        if flags & ast.PyCF_ONLY_AST:
            return tree
        with deep_recursion(), unpatched_builtins(self._patched) if self._patched else _AS_THEY_ARE:
            policy = LanguagePolicy()
            tree = policy.visit(tree)
            if policy.errors:
                raise NotAllowed(". ".join(dict.fromkeys(policy.errors)) + ".")
            return compile(tree, filename, mode, flags, *args, **kwargs)

    def _evaluator(self, run: Any, mode: str) -> Any:
        def guarded(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
            caller = sys._getframe(1)
            if globals is None:
                globals = caller.f_globals
                locals = caller.f_locals if locals is None else locals
            globals.setdefault("__builtins__", vars(self.builtins))
            if not isinstance(source, CodeType):
                source = source.lstrip(" \t") if mode == "eval" and isinstance(source, str) else source
                source = self.compile(source, "<string>", mode)
            return run(source, globals, locals)

        guarded.__name__ = mode
        return guarded

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        wanted = [f"{name}.{item}" for item in fromlist or ()]
        allowed = self._may_import(name) or (bool(wanted) and all(map(self._may_import, wanted)))
        # C code fetching a helper, as time.strptime does: it needs no result.
        if fromlist == [] and not allowed:
            __import__(name)
            return None
        if level:
            return __import__(name, globals, locals, fromlist, level)
        top = name.partition(".")[0]
        if not (allowed or self._is_users(top)):
            if (
                top not in sys.stdlib_module_names
                and top not in sys.modules
                and not PathFinder.find_spec(top)
            ):
                raise ModuleNotFoundError(f"No module named {top!r}", name=top)
            raise ImportNotAllowed(
                f"import {name} is not allowed on the restricted backend. "
                "Use the computing parts of the library, or the bubblewrap or docker backend."
            )
        return __import__(name, None, None, fromlist)

    def _may_import(self, name: str) -> bool:
        return name in self._imports or name.partition(".")[0] in self._imports

    def _is_users(self, name: str) -> bool:
        spec = (
            getattr(sys.modules[name], "__spec__", None)
            if name in sys.modules
            else PathFinder.find_spec(name)
        )
        if spec is None:  # a snippet may have made a module by hand
            return name in sys.modules
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or [""]
        return all(place.startswith(self._own_folders) for place in places)

    def _workspace_finder(self, path: str) -> FileFinder:
        """Finds modules in the writable folders, and holds them to the same policy as snippets."""
        folder = f"{os.path.abspath(path)}/"
        is_users = folder.startswith(self._own_folders) and not folder.startswith(self._live_folder)
        if not is_users or not os.path.isdir(path):
            raise ImportError(path)
        guards = self

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> Any:
                return guards.compile(self.get_data(self.path), self.path, "exec")

            def exec_module(self, module: ModuleType) -> None:
                vars(module)["__builtins__"] = vars(guards.builtins)
                super().exec_module(module)

        return FileFinder(path, (Loader, [".py"]))


def _builtins_with(guarded: dict[str, Any], patched: set[str]) -> ModuleType:
    """Returns a copy of the builtins for snippets, which follows patches such as `mock.patch`'s."""
    copy = ModuleType("builtins")
    real = dict(vars(builtins))
    vars(copy).update(real | guarded)

    class Followed(ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            patched.add(name)
            vars(copy)[name] = guarded.get(name, value) if value is real.get(name) else value

        def __delattr__(self, name: str) -> None:
            super().__delattr__(name)
            vars(copy).pop(name, None)

    builtins.__class__ = Followed
    return copy


def _checked_getattr(target: object, name: str, /, *default: object) -> Any:
    name = str.__str__(name) if isinstance(name, str) else name  # a subclass could lie about its text
    if isinstance(name, str) and (refusal := attribute_refusal(name)):
        raise NotAllowed(f"{refusal}.")
    return getattr(target, name, *default)
