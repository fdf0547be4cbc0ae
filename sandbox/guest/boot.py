"""The first code in a sandbox: makes the modules that the host sent importable, with no files."""

import _imp
import builtins
import gc
import marshal
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

PACKAGE = "sandcell_guest"  # stands for `sandbox`, of which `guest` and `wire` are sent


class SentModules:
    def __init__(self, modules: dict[str, tuple[str, bytes]], cache_tag: str) -> None:
        self._modules = modules
        self._builtins = dict(vars(builtins))  # our own, because a snippet may patch the real ones
        self._bytecode_fits = cache_tag == sys.implementation.cache_tag

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        return ModuleSpec(name, self, is_package=name.partition(".")[2] not in self._modules)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if found := self._modules.get(module.__name__.partition(".")[2]):  # packages hold no code
            code = marshal.loads(found[1]) if self._bytecode_fits else compile(found[0], "", "exec")
            _imp._fix_co_filename(code, f"<{PACKAGE}>")  # type: ignore[attr-defined]
            vars(module)["__builtins__"] = self._builtins
            exec(code, vars(module))


def boot(modules: dict[str, tuple[str, bytes]], cache_tag: str, first_frame: bytes) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - an image brings its own Python
        sys.exit("Sandcell needs Python 3.11 or later inside the sandbox")
    gc.disable()  # importing makes no garbage; `start` turns it on again
    sys.meta_path.insert(0, SentModules(modules, cache_tag))
    __import__(f"{PACKAGE}.guest.start").guest.start.main(first_frame)
