"""Saves the session in a fork, so that nothing which pickling does can reach the live one.

If the fork crashes, hangs or runs out of memory, the entry that it was at is left out, and another begins.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import marshal
import os
import resource
import sys
from os import _exit, close, pipe, read, write
from typing import Any

from ....wire.blocking import send
from ....wire.messages import Forked
from ...linux import descriptors
from .. import errors
from ..questions import own_line
from ..rollback.standby import fork_quietly, reap
from . import activity, duck, files, makers, tables
from .blocks import BlockWriter
from .scope import Before, Key, Scope
from .surroundings import Surroundings
from .writing import PATIENCE, Experience, Writer

_DEEPEST, _STACK_BYTES = 100_000, 120 << 20  # a chain of objects takes several levels for each
_ENDINGS = {
    _signal.SIGALRM: f"TimeoutError: pickling it made no progress for {PATIENCE:g} s",
    _signal.SIGKILL: "MemoryError: pickling it did not fit within the limits",
}


class Saving:
    """It lasts from one save to the next."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._experience = Experience()

    def run(self, before: Before, fds: list[int], left_out: list[str]) -> dict[str, object]:
        """Returns each stream's block numbers, the variables' names, why any is missing, and what else is."""
        surroundings, variables = self._surroundings, vars(sys.modules["__main__"])
        surroundings.homes.refresh()
        scope = Scope(surroundings.config, surroundings.sources, surroundings.homes, before)
        scope.reductions = tables.reduce_queries()
        scope.open_fds = fds
        left_out = activity.describe(surroundings.homes) + left_out
        earlier = {name: reason for name, reason in errors.MISSING.items() if name not in variables}
        failures: dict[Key, str] = {}
        while not (report := self._in_fork(scope, failures)):
            pass
        failures = {Key(*key): reason for key, reason in report["failures"]}
        self._experience.failed = {*failures, Key("last", "", "_")} if report["lost_last"] else set(failures)
        self._experience.large = {Key(*key) for key in report["large"]}
        if report["used_cloudpickle"]:  # so that the next fork has it
            makers.cloudpickle()
        missing = {key.name: reason for key, reason in failures.items() if key.kind == "variable"}
        left_out += [key.phrase() for key in failures if key.kind not in ("variable", "order")]
        return {
            "streams": report["streams"],
            "names": report["names"],
            "missing": earlier | missing,
            "already_missing": list(earlier),
            "left_out": left_out + report["left_out"],
        }

    def _in_fork(self, scope: Scope, failures: dict[Key, str]) -> dict[str, Any] | None:
        """Returns the fork's report, or None if it died of an entry, which is then added to `failures`."""
        pid = 0
        told, teller = pipe()
        try:
            gc.disable()  # in the fork, a finalizer could remove the session's files
            try:
                if not (pid := fork_quietly()):
                    self._work(scope, failures, teller)
            finally:
                close(teller)
                if scope.before.collects:
                    gc.enable()
            last = _last_word(told)
            pid, status = 0, reap(pid)
        finally:
            close(told)
            if pid:  # the save was interrupted. The supervisor sees to what is left
                os.kill(pid, _signal.SIGKILL)
            if "duckdb" in sys.modules:
                duck.remove_scratch_file(scope.config.writable[1])
        if type(last) is dict:
            return last
        if type(last) is not tuple or (key := Key(*last)) in failures:
            raise RuntimeError(last if type(last) is str else "the process that was saving them ended")
        ending = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
        failures[key] = _ENDINGS.get(ending, "RuntimeError: pickling it crashed the process")
        if ending == _signal.SIGALRM and key.kind == "variable":
            self._experience.hung[key] = id(vars(scope.main).get(key.name))
        return None

    def _work(self, scope: Scope, failures: dict[Key, str], teller: int) -> None:
        """In the fork. It never returns."""

        def tell(word: object) -> None:
            data = marshal.dumps(word)  # type: ignore[arg-type]
            rest = memoryview(len(data).to_bytes(4) + data)
            while rest:
                rest = rest[write(teller, rest) :]

        try:
            # A library may have closed some at the fork, as matplotlib does its fonts.
            scope.open_fds = [fd for fd in scope.open_fds if fd != teller and descriptors.is_open(fd)]
            send(line := own_line(), Forked(pid=os.getpid()))
            scope.open_files = files.part_from_session(scope.open_fds)
            _prepare_process(scope.before)
            writer = Writer(scope, self._experience, failures, lambda key: tell(key and tuple(key)))
            streams, keys = writer.write(BlockWriter(line), self._surroundings)
            report = {
                "streams": streams,
                "names": [key.name for key in keys if key.kind == "variable"],
                "failures": [(tuple(key), reason) for key, reason in failures.items()],
                "lost_last": writer.lost_last,
                "large": [tuple(key) for key in writer.large],
                "left_out": scope.left_out + files.bare_descriptors(scope),
                "used_cloudpickle": makers.has_cloudpickle(),
            }
            tell(report)
        except BaseException as error:
            tell(f"{type(error).__name__}: {error}")
        finally:
            _exit(0)


def _prepare_process(before: Before) -> None:
    _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGALRM])
    sys.settrace(None)
    sys.setprofile(None)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_STACK, (_STACK_BYTES, resource.getrlimit(resource.RLIMIT_STACK)[1])
        )
        sys.setrecursionlimit(_DEEPEST)
    generator, state = before.random
    if generator:  # a fork reseeds it
        generator.setstate(state)


def _last_word(fd: int) -> object:
    """Reads until the fork has ended, and returns the last thing that it said in full."""
    data, last = bytearray(), None
    while chunk := read(fd, 1 << 16):
        data += chunk
        while len(data) >= (end := 4 + int.from_bytes(data[:4])):
            last = bytes(data[4:end])
            del data[:end]
    return last and marshal.loads(last)
