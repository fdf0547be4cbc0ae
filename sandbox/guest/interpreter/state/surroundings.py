"""What must be in place before unpickling: the folder, the environment, the path and the modules."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from ....wire.messages import GuestConfig
from ...libraries import IN_TEMPLATES, LIBRARIES, with_venv, without_packages
from ..modules import stale
from ..modules.sources import Sources
from .common.ownership import Ownership
from .entries import is_variable
from .reducers.definitions import empty_module

_SET_BY_SKLEARN = (b"KMP_DUPLICATE_LIB_OK", b"KMP_INIT_AT_FORK")


class Surroundings:
    """Describes the process around the variables for a save, and sets it up again before a load."""

    def __init__(
        self, config: GuestConfig, sources: Sources, path: list[str], environment: dict[bytes, bytes]
    ) -> None:
        self.config = config
        self.sources = sources
        self.ownership = Ownership(config, sources)
        # As they were before any snippet:
        self._path = path
        self._environment = environment

    def describe(self) -> dict[str, Any]:
        """Returns the folder, the environment, the path and the modules, as plain values."""
        first = {os.fsdecode(name): os.fsdecode(value) for name, value in self._environment.items()}
        first = without_packages(first)
        now = without_packages(os.environ)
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
            "environment": {name: value for name, value in now.items() if first.get(name) != value},
            "unset": [name for name in first if name not in os.environ],
            "path": [os.fspath(each) for each in sys.path if isinstance(each, str | os.PathLike)],
            "first_path": self._path,
            "imported_from": stale.digests(),
            "own_modules": [
                (name, vars(module).get("__file__"), _package_folders(module))
                for name, module in self.ownership.own_modules.items()
                if name != "__main__"
            ],
            "modules": modules,
            "submodules": [name for name in sys.modules if name.startswith(tops) and "._" not in name],
            "assigned": sorted(self.ownership.patches.assigned),
            "mutated": sorted(self.ownership.patches.mutated),
        }
        with contextlib.suppress(OSError):
            facts["folder"] = os.getcwd()
        return facts

    def libraries(self) -> list[str]:
        """Returns the loaded libraries that a template can import ahead of a load, to the same effect.

        It cannot if the session has changed what they read as they load, or has a module in another's place.
        """
        now = os.environ._data  # type: ignore[attr-defined]
        changed = {name for name, _ in now.items() ^ self._environment.items()}.difference(_SET_BY_SKLEARN)
        users = {*self.ownership.own_modules, *self.ownership.mounted_modules} - {"__main__"}
        if changed or not users.isdisjoint([*LIBRARIES, *sys.stdlib_module_names]):
            return []
        found = [name for name in IN_TEMPLATES if sys.modules.get(name)]
        if matplotlib := sys.modules.get("matplotlib"):
            with contextlib.suppress(Exception):
                has_styles = os.path.exists(f"{matplotlib.get_configdir()}/stylelib")
                if matplotlib.matplotlib_fname().startswith(matplotlib.get_data_path()) and not has_styles:
                    return found
        return [name for name in found if not name.startswith(("matplotlib", "seaborn"))]

    def prepare(self, facts: dict[str, Any]) -> None:
        """Puts in place what `describe` gave, or the fewer facts of format 1."""
        self.sources.count = max(self.sources.count, facts.get("snippets", 0))
        os.environ.update(with_venv(facts.get("environment", {})))
        for name in facts.get("unset", ()):
            os.environ.pop(name, None)
        with contextlib.suppress(OSError):
            os.chdir(os.path.join(self.config.workspace, facts.get("folder", ".")))
        if "path" in facts:
            sys.path[:] = self._path_here(facts["path"], facts["first_path"])
        for name, file, folders in facts.get("own_modules", ()):
            self.ownership.own_modules[name] = empty_module(name, file, folders)
        stale.adopt(facts.get("imported_from", {}))
        self.ownership.patches.assigned.update(facts.get("assigned", ()))
        self.ownership.patches.mutated.update(facts.get("mutated", ()))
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
        """Returns the saved `sys.path`, with this image's own folders in place of those of the first."""
        if first == self._path:
            return path
        start = next((at for at, each in enumerate(path) if each in first), len(path))
        return [*path[:start], *self._path, *(each for each in path[start:] if each not in first)]


def _package_folders(module: ModuleType) -> list[str] | None:
    return list(module.__path__) if "__path__" in vars(module) else None
