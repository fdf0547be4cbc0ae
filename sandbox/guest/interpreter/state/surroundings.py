"""What must be in place before unpickling: the folder, the environment, the path and the modules."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from ....wire.messages import GuestConfig
from ..modules import stale
from ..modules.sources import Sources
from .definitions import empty_module
from .entries import is_variable
from .homes import Homes


class Surroundings:
    def __init__(
        self, config: GuestConfig, sources: Sources, path: list[str], environment: dict[bytes, bytes]
    ) -> None:
        self.config, self.sources = config, sources
        self.homes = Homes(config, sources)
        self._path, self._environment = path, environment  # as they were before any snippet

    def describe(self) -> dict[str, Any]:
        """Returns only plain values."""
        first = {os.fsdecode(name): os.fsdecode(value) for name, value in self._environment.items()}
        variables = vars(sys.modules["__main__"])
        modules = {
            name: value.__name__
            for name, value in variables.items()
            if type(value) is ModuleType
            and is_variable(name)
            and sys.modules.get(vars(value).get("__name__", "")) is value
        }
        tops = tuple(f"{module}." for module in modules.values())  # `import a.b` binds only `a`
        facts = {
            "snippets": self.sources.count,
            "environment": {name: value for name, value in os.environ.items() if first.get(name) != value},
            "unset": [name for name in first if name not in os.environ],
            "path": [os.fspath(each) for each in sys.path if isinstance(each, str | os.PathLike)],
            "first_path": self._path,
            "imported_from": stale.digests(),
            "own_modules": [
                (name, vars(module).get("__file__"), _package_folders(module))
                for name, module in self.homes.own_modules.items()
                if name != "__main__"
            ],
            "modules": modules,
            "submodules": [name for name in sys.modules if name.startswith(tops) and "._" not in name],
            "assigned": sorted(self.homes.patches.assigned),
            "mutated": sorted(self.homes.patches.mutated),
        }
        with contextlib.suppress(OSError):
            facts["folder"] = os.getcwd()
        return facts

    def prepare(self, facts: dict[str, Any]) -> None:
        """Takes what `describe` gave, or the fewer facts of format 1."""
        self.sources.count = max(self.sources.count, facts.get("snippets", 0))
        os.environ.update(facts.get("environment", {}))
        for name in facts.get("unset", ()):
            os.environ.pop(name, None)
        with contextlib.suppress(OSError):
            os.chdir(os.path.join(self.config.workspace, facts.get("folder", ".")))
        if "path" in facts:
            sys.path[:] = self._path_here(facts["path"], facts["first_path"])
        for name, file, folders in facts.get("own_modules", ()):
            self.homes.own_modules[name] = empty_module(name, file, folders)
        stale.adopt(facts.get("imported_from", {}))
        self.homes.patches.assigned.update(facts.get("assigned", ()))
        self.homes.patches.mutated.update(facts.get("mutated", ()))
        for name, module in facts.get("modules", {}).items():  # for the session's code that unpickling runs
            with contextlib.suppress(Exception):  # its own pickle says why
                __import__(module)
                vars(sys.modules["__main__"])[name] = sys.modules[module]

    def import_submodules(self, facts: dict[str, Any]) -> None:
        for name in facts.get("submodules", ()):
            if name not in sys.modules and name.partition(".")[0] in sys.modules and "._" not in name:
                with contextlib.suppress(Exception):
                    __import__(name)

    def _path_here(self, path: list[str], first: list[str]) -> list[str]:
        """In another image, its own folders stand where those of the first one began."""
        if first == self._path:
            return path
        start = next((at for at, each in enumerate(path) if each in first), len(path))
        return [*path[:start], *self._path, *(each for each in path[start:] if each not in first)]


def _package_folders(module: ModuleType) -> list[str] | None:
    return list(module.__path__) if "__path__" in vars(module) else None
