"""Fits the standard library and the data libraries to life in a sandbox."""

import _socket
import builtins
import contextlib
import os
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ...wire.messages import FilesystemConfig, GuestConfig
from ..linux import kernel
from . import seeds
from .commands import programs
from .modules.sources import Sources
from .questions import Denied
from .rollback import shared_memory, standby
from .unpatched import without_workspace

_RICH_FORMS = ("_repr_png_", "_repr_jpeg_", "_repr_svg_", "_repr_html_", "_repr_mimebundle_")


class _AfterImport:
    """Adjusts a module when a snippet first imports it, so that starting up imports none of them."""

    def __init__(self, hooks: dict[str, Callable[[Any], None]], workspace: str) -> None:
        self._hooks = hooks
        self._workspace = f"{workspace}/"

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: Any) -> None:
            execute(module)
            if not (spec.origin or "").startswith(self._workspace):  # not a user's file of that name
                self._hooks[name](module)

        spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec


def set_environment(layout: FilesystemConfig) -> None:
    """Sets the variables that libraries read as they load."""
    os.environ["MPLBACKEND"] = "agg"
    os.environ["SANDCELL_WORKSPACE"] = layout.workspace
    if layout.readable is not None:
        os.environ["JOBLIB_MULTIPROCESSING"] = "0"  # its workers need named semaphores; so it stays quiet


@contextlib.contextmanager
def late_bound_os() -> Iterator[None]:
    """Has a template's preloads follow the functions of `os` that an interpreter later replaces."""
    names = (*programs.REPLACED, *standby.WAITS)

    def following(name: str) -> Callable[..., Any]:
        def call(*arguments: object, **options: object) -> Any:
            now = getattr(os, name)
            return (real[name] if now is call else now)(*arguments, **options)

        return call

    real = {name: getattr(os, name) for name in names}
    vars(os).update({name: following(name) for name in names})
    try:
        yield
    finally:
        vars(os).update(real)


def load_ahead() -> None:
    """Imports in a template what each of its sandboxes would otherwise import."""
    if "numpy" in sys.modules:
        __import__(f"{__package__}.display.frames")
        __import__(f"{__package__}.state.requests")


def install(config: GuestConfig, sources: Sources) -> None:
    """Adjusts the builtins now, and each library when it is imported."""
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # the usual ones close standard input
    vars(builtins)["display"] = _later("values", "display")
    site.sethelper()
    sources.follow_imports(config.writable)
    sys.set_int_max_str_digits(0)  # the time limit already bounds what a long number can cost
    hooks = {
        "linecache": sources.hand_to,
        "mmap": shared_memory.follow_mappings,
        "random": seeds.follow_random,
        "numpy.random": seeds.follow_numpy,
    }
    hooks |= {
        "numpy": _later("frames", "fit_numpy"),
        "pandas": _later("frames", "fit_pandas", config.output_chars),
        "polars": _later("frames", "fit_polars", config.output_chars),
        "openpyxl": _later("workbooks", "fit_openpyxl"),
        "matplotlib.figure": _later("fonts", "install"),
        "matplotlib.pyplot": _later("figures", "install"),
        "PIL.Image": _later("values", "fit_pillow"),
        "plotly.io": _later("values", "fit_plotly"),
        "IPython.display": _later("values", "fit_ipython"),
    }
    if "mmap" in sys.builtin_module_names:  # no hook sees its import
        __import__("mmap")
    _fit_to_boundary(config, hooks)


def install_for_scripts(config: GuestConfig) -> None:
    """Adjusts only what the policy and the boundary need, for a program that must behave as anywhere else."""
    _fit_to_boundary(config, {})


def _fit_to_boundary(config: GuestConfig, more_hooks: dict[str, Callable[[Any], None]]) -> None:
    programs.check_os()
    set_environment(config)
    hooks = {"subprocess": programs.check_subprocess, "multiprocessing": _prefer_fork, **more_hooks}
    if config.readable is not None:
        hooks["multiprocessing.synchronize"] = _use_private_semaphores
        hooks["multiprocessing.heap"] = lambda heap: setattr(heap.Arena, "_dir_candidates", [])
    if config.socket_families is not None and _socket.AF_UNIX not in config.socket_families:
        hooks["multiprocessing.managers"] = _refuse_managers
    for name in filter(sys.modules.__contains__, hooks):
        hooks[name](sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(hooks, config.workspace))


def keep_rich_form(value: object) -> None:
    """Saves the picture or HTML of a snippet's last value, if it has one."""
    if (kind := type(value)).__module__ != "builtins" and any(hasattr(kind, name) for name in _RICH_FORMS):
        _keep_last(value)


def save_figures() -> None:
    if figures := sys.modules.get(f"{__package__}.display.figures"):
        figures.save_changed()


def _later(module: str, function: str, *more: object) -> Callable[..., None]:
    """Returns a function of a module in `display`, which is not loaded until the function is called."""

    def call(*arguments: object, **options: object) -> None:
        with without_workspace():
            loaded = __import__(f"{__package__}.display.{module}", fromlist=[function])
        getattr(loaded, function)(*arguments, *more, **options)

    return call


_keep_last = _later("values", "keep_last")


def _prefer_fork(multiprocessing: Any) -> None:
    """Makes "fork" the default, as only a fork knows the snippets' functions. Python 3.14 has another."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")


def _use_private_semaphores(synchronize: Any) -> None:
    """Has multiprocessing use nameless semaphores, as named ones live in the host's closed /dev/shm."""
    import ctypes
    import mmap
    import types

    real = synchronize._multiprocessing.SemLock
    pages: list[mmap.mmap] = []  # never unmapped: a child may be using them
    slots: list[int] = []
    os.register_at_fork(after_in_child=slots.clear)  # or parent and child would hand out the same slot

    def create(kind: int, value: int, maximum: int, name: str, unlink: bool) -> Any:
        if not unlink:
            raise Denied("Only the 'fork' start method works on the restricted backend.")
        if not slots:
            pages.append(mmap.mmap(-1, 4096))
            start = ctypes.addressof(ctypes.c_char.from_buffer(pages[-1]))
            slots.extend(range(start, start + 4096, 128))
        kernel.call("sem_init", address := slots.pop(), 1, value)
        return real._rebuild(address, kind, maximum, None)

    synchronize._multiprocessing = types.SimpleNamespace(SemLock=create)


def _refuse_managers(managers: Any) -> None:
    def start(*args: object, **kwargs: object) -> None:
        raise Denied(
            "multiprocessing.Manager needs Unix sockets, which are closed in this sandbox. "
            "Use Pool.map, Queue, Value or Array."
        )

    managers.BaseManager.start = start
