"""The first code in a sandbox: makes the modules that the host sent importable, with no files."""

import _imp
import builtins
import gc
import sys
from importlib.machinery import ModuleSpec
from marshal import dumps, loads
from types import ModuleType

PACKAGE = "sandcell_guest"  # stands for `sandbox`, of which `guest` and `wire` are sent
globals()["__builtins__"] = dict(vars(builtins))  # the guest's own, because a snippet may patch the real ones


class SentModules:
    """An import hook that loads the guest's modules from the bytecode that the host sent."""

    __module__ = PACKAGE  # or a saved session would take it for a snippet's class

    def __init__(self, modules: dict[str, bytes]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != PACKAGE:
            return None
        return ModuleSpec(name, self, is_package=name.partition(".")[2] not in self._modules)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if found := self._modules.get(module.__name__.partition(".")[2]):  # packages hold no code
            code = loads(found)
            _imp._fix_co_filename(code, f"<{PACKAGE}>")  # type: ignore[attr-defined]
            vars(module)["__builtins__"] = __builtins__
            exec(code, vars(module))


def boot(modules: dict[str, bytes], cache_tag: str, earlier: bytes = b"") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - an image brings its own Python
        sys.exit("Sandcell needs Python 3.11 or later inside the sandbox")
    gc.disable()  # importing makes no garbage; `start` turns it on again
    if earlier:
        modules, cache_tag = loads(earlier)
    compiled = b""
    if cache_tag != sys.implementation.cache_tag:  # the bytecode is another Python's
        sys.stdout.buffer.write(b"\0\0\0\x16\0\0\0\0" + b'{"op":"SourcesWanted"}')
        sources = loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline() or sys.exit())))
        modules = {name: dumps(compile(source, "", "exec")) for name, source in sources.items()}
        compiled = dumps((modules, sys.implementation.cache_tag))
    sys.meta_path.insert(0, SentModules(modules))
    __import__(f"{PACKAGE}.guest.start").guest.start.main(compiled)
