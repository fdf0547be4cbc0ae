"""Runs a judged program in a fork, as `python program.py` would run it in a new process."""

import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import contextlib
import ctypes
import gc
import io
import os
import site
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from os import _exit
from types import CodeType, ModuleType
from typing import Any, NoReturn

from ...wire.messages import PROGRAM_FILE, CaseOutcome, GuestConfig
from ..linux import kernel
from . import hooks
from .questions import SandboxRefusal

# If the program names one of these, it is imported once for all the cases. Importing them changes nothing.
_LOADED_AHEAD = """
    array atexit bisect cmath copy dataclasses datetime decimal fractions hashlib heapq json math numbers
    queue random statistics string textwrap threading traceback unittest
"""
_OUR_FILES = f"<{__package__.partition('.')[0]}>"
_flush_c_streams = kernel.libc.fflush


class Script:
    """One program, compiled and ready. Making it runs none of its code."""

    def __init__(self, config: GuestConfig, source: bytes, reseed: Callable[[], None]) -> None:
        os.chdir(config.workspace)
        self._source = source
        self._reseed = reseed
        self._path = f"{config.workspace}/{PROGRAM_FILE}"
        self._builtins: ModuleType = builtins
        self._compile: Any = compile
        site.setquit()
        site.setcopyright()
        site.sethelper()
        hooks.install_for_scripts(config)
        if config.guards_folder:
            from .restricted.guards import Guards

            guards = Guards(config)
            self._builtins = guards.builtins
            self._compile = guards.compile
        self._code = self._compile_quietly()
        if self._code and os.listdir() == [PROGRAM_FILE]:  # another file may stand in for a module
            for name in filter(self._code.co_names.__contains__, _LOADED_AHEAD.split()):
                __import__(name)
        sys.argv = [PROGRAM_FILE]
        sys.dont_write_bytecode = True
        _open_standard_streams()
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        _hide_our_frames()
        gc.freeze()  # the collector would otherwise unshare these pages in every fork
        sys.modules["__main__"] = self._new_main()  # not frozen, as a fork's collector must free it

    def run(self, test: str | None, tell: Callable[[CaseOutcome], None]) -> NoReturn:
        """Runs the program, and then `test` among its variables. Call it in a new fork, which it ends."""
        self._reseed()
        _shut_down(self._execute(vars(sys.modules["__main__"]), test, tell))

    def _compile_quietly(self) -> CodeType | None:
        """Returns None if the compiler has anything to say, which each case must then hear for itself."""
        with contextlib.suppress(Exception), warnings.catch_warnings(record=True) as warned:
            code: CodeType = self._compile(self._source, self._path, "exec")
            return None if warned else code
        return None

    def _new_main(self) -> ModuleType:
        main = ModuleType("__main__")
        vars(main).update(
            __loader__=SourceFileLoader("__main__", self._path),
            __annotations__={},
            __builtins__=self._builtins,
            __file__=self._path,
            __cached__=None,
        )
        return main

    def _execute(self, names: dict[str, Any], test: str | None, tell: Callable[[CaseOutcome], None]) -> int:
        """Returns the exit status, or the negated number of a signal to die of."""
        is_testing = False
        try:
            try:
                checks = None if test is None else self._compile(test, "<test>", "exec")
                exec(self._code or self._compile(self._source, self._path, "exec"), names)
                if checks:
                    is_testing = True
                    exec(checks, names)
                    tell("test_passed")
            finally:
                _flush(sys.stderr, sys.stdout)
        except SystemExit as error:
            return _exit_status(error)
        except BaseException as error:
            if isinstance(error, MemoryError):
                tell("out_of_memory")
            elif isinstance(error, SandboxRefusal):
                tell("denied")
            elif is_testing and isinstance(error, AssertionError):
                tell("test_failed")
            return _print_traceback(error)
        return 0


def _open_standard_streams() -> None:
    """Makes the streams buffered, as the guest's own Python was started with `-u`."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        mode = "w" if fd else "r"
        buffer: Any = open(fd, f"{mode}b", closefd=False)  # noqa: SIM115 - it lasts as long as the process
        buffer.raw.name = f"<{name}>"
        errors = "backslashreplace" if name == "stderr" else "surrogateescape"
        stream = io.TextIOWrapper(buffer, "utf-8", errors, "\n", line_buffering=name == "stderr")
        vars(stream)["mode"] = mode
        vars(sys).update({name: stream, f"__{name}__": stream})


def _hide_our_frames() -> None:
    """Keeps the frames beneath the program from using up its recursion limit."""
    get_limit = sys.getrecursionlimit
    set_limit = sys.setrecursionlimit
    limit = get_limit()
    ours = 1
    while True:  # only a limit above the present depth is accepted, and no program runs deeper than this
        try:
            set_limit(ours)
            set_limit(limit)
            break
        except RecursionError:
            ours += 1
    most = (1 << 31) - 1

    def getrecursionlimit() -> int:
        return limit

    def setrecursionlimit(new_limit: int, /) -> None:
        nonlocal limit
        is_valid = isinstance(new_limit, int) and 0 < new_limit <= most
        set_limit(min(new_limit + ours, most) if is_valid else new_limit)
        limit = new_limit

    setrecursionlimit(limit)
    vars(sys).update(getrecursionlimit=getrecursionlimit, setrecursionlimit=setrecursionlimit)


def _exit_status(error: SystemExit) -> int:
    if error.code is None or isinstance(error.code, int):
        code = error.code or 0
        return code & 0xFF if -sys.maxsize - 1 <= code <= sys.maxsize else 0xFF  # it must fit a C long
    with contextlib.suppress(Exception):
        print(error.code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> int:
    """Hands the error to `sys.excepthook`, and returns the exit status."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == _OUR_FILES:
        frames = frames.tb_next
    error.__traceback__ = frames
    try:
        sys.excepthook(type(error), error, frames)
    except SystemExit as ending:
        return _exit_status(ending)
    except BaseException as another:
        sys.__excepthook__(type(another), another, another.__traceback__)
    return -_signal.SIGINT if type(error) is KeyboardInterrupt else 1


def _flush(*streams: Any) -> bool:
    """Flushes the streams that are open. Returns False if one fails."""
    is_whole = True
    for stream in streams:
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            is_whole = False
    return is_whole


def _shut_down(status: int) -> NoReturn:
    """Ends the process as Python does.

    Python's own way frees every module, which in a fork means copying nearly every page. So that is only done
    if something is left that could tell the difference.
    """
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    if atexit := sys.modules.get("atexit"):
        atexit._run_exitfuncs()
    is_flushed = _flush(sys.stdout, sys.stderr)
    if status < 0:
        _signal.signal(-status, _signal.SIG_DFL)
        _signal.raise_signal(-status)
    if is_flushed and not _thread._count():
        # As in Python, this puts each file before its buffer, so that it is flushed before that is closed.
        if gc.isenabled():
            gc.collect()
        sys.stdin = sys.__stdin__
        sys.stdout = sys.__stdout__
        sys.stderr = sys.__stderr__
        sys.modules.pop("__main__", None)
        gc.collect()  # the program's variables go, and their finalizers run
        if not any(hasattr(kind, "__del__") for kind in set(map(type, gc.get_objects()))):
            _flush(sys.stdout, sys.stderr)
            _flush_c_streams(None)
            _exit(status)
    ctypes.pythonapi.Py_Exit(status)
    _exit(status)
