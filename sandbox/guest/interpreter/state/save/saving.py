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

from .....wire.blocking import send
from .....wire.messages import Forked, SaveVariables
from ....linux import descriptors
from ... import activity, errors, seeds
from ...questions import new_question_socket
from ...rollback.standby import fork_quietly, reap
from ..common import constructors, fingerprints
from ..common.blocks import BlockWriter
from ..common.scope import BeforeSave, EntryKey, SaveScope
from ..reducers import duck, files, tables
from ..surroundings import Surroundings
from .writing import STALL_SECONDS, EarlierSaves, EntryWriter

_DEEPEST = 100_000  # a chain of objects takes several levels for each
_STACK_BYTES = 120 << 20
_ENDINGS = {
    _signal.SIGALRM: f"TimeoutError: pickling it made no progress for {STALL_SECONDS:g} s",
    _signal.SIGKILL: "MemoryError: pickling it did not fit within the limits",
}


class Saving:
    """Runs each save, and remembers from one to the next which entries failed or were large."""

    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._earlier_saves = EarlierSaves()

    def run(
        self, request: SaveVariables, before: BeforeSave, fds: list[int], left_out: list[str]
    ) -> dict[str, object]:
        """Returns each stream's block numbers, the variables' names, why any is missing, and what else is."""
        surroundings = self._surroundings
        variables = vars(sys.modules["__main__"])
        surroundings.ownership.refresh()
        scope = SaveScope(surroundings.config, surroundings.sources, surroundings.ownership, before)
        scope.reductions = tables.reduce_queries()
        scope.open_fds = fds
        tracers = ["a trace or profile function"] if sys.gettrace() or sys.getprofile() else []
        hooks = sorted(surroundings.ownership.patches.hooks)
        left_out = [*activity.describe(), *tracers, *hooks, *left_out]
        earlier = {name: reason for name, reason in errors.MISSING.items() if name not in variables}
        failures: dict[EntryKey, str] = {}
        if request.known:  # so that each fork has it
            fingerprints.library()
        while not (report := self._in_fork(request, scope, failures)):
            pass
        failures = {EntryKey(*key): reason for key, reason in report["failures"]}
        self._earlier_saves.failed = (
            {*failures, EntryKey("last", "", "_")} if report["lost_last"] else set(failures)
        )
        self._earlier_saves.large = {EntryKey(*key) for key in report["large"]}
        if report["used_cloudpickle"]:  # so that the next fork has it
            constructors.cloudpickle()
        missing = {key.name: reason for key, reason in failures.items() if key.kind == "variable"}
        left_out += [key.phrase() for key in failures if key.kind not in ("variable", "order")]
        return {
            "streams": report["streams"],
            "names": report["names"],
            "libraries": report["libraries"],
            "missing": earlier | missing,
            "already_missing": list(earlier),
            "left_out": left_out + report["left_out"],
        }

    def _in_fork(
        self, request: SaveVariables, scope: SaveScope, failures: dict[EntryKey, str]
    ) -> dict[str, Any] | None:
        """Returns the fork's report, or None if it died of an entry, which is then added to `failures`."""
        pid = 0
        read_end, write_end = pipe()
        try:
            gc.disable()  # in the fork, a finalizer could remove the session's files
            try:
                if not (pid := fork_quietly()):
                    self._work(request, scope, failures, write_end)
            finally:
                close(write_end)
                if scope.before.collects:
                    gc.enable()
            last = _last_message(read_end)
            status = reap(pid)
            pid = 0
        finally:
            close(read_end)
            if pid:  # the save was interrupted. The supervisor sees to what is left
                os.kill(pid, _signal.SIGKILL)
            if "duckdb" in sys.modules:
                duck.remove_scratch_file(scope.config.writable[1])
        if type(last) is dict:
            return last
        if type(last) is not tuple or (key := EntryKey(*last)) in failures:
            raise RuntimeError(last if type(last) is str else "the process that was saving them ended")
        ending = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
        failures[key] = _ENDINGS.get(ending, "RuntimeError: pickling it crashed the process")
        if ending == _signal.SIGALRM and key.kind == "variable":
            self._earlier_saves.hung[key] = id(vars(scope.main).get(key.name))
        return None

    def _work(
        self, request: SaveVariables, scope: SaveScope, failures: dict[EntryKey, str], write_end: int
    ) -> None:
        """Pickles the session in the fork, and never returns."""

        def tell(word: object) -> None:
            data = marshal.dumps(word)  # type: ignore[arg-type]
            rest = memoryview(len(data).to_bytes(4) + data)
            while rest:
                rest = rest[write(write_end, rest) :]

        try:
            # A library may have closed some at the fork, as matplotlib does its fonts.
            scope.open_fds = [fd for fd in scope.open_fds if fd != write_end and descriptors.is_open(fd)]
            send(line := new_question_socket(), Forked(pid=os.getpid()))
            scope.open_files = files.reopen_read_only(scope.open_fds)
            _prepare_process(scope.before)
            writer = EntryWriter(scope, self._earlier_saves, failures, lambda key: tell(key and tuple(key)))
            streams, keys = writer.write(BlockWriter(line, request), self._surroundings)
            report = {
                "streams": streams,
                "names": [key.name for key in keys if key.kind == "variable"],
                "failures": [(tuple(key), reason) for key, reason in failures.items()],
                "libraries": self._surroundings.libraries(),
                "lost_last": writer.lost_last,
                "large": [tuple(key) for key in writer.large],
                "left_out": scope.left_out + files.bare_descriptors(scope),
                "used_cloudpickle": constructors.has_cloudpickle(),
            }
            tell(report)
        except BaseException as error:
            tell(f"{type(error).__name__}: {error}")
        finally:
            _exit(0)


def _prepare_process(before: BeforeSave) -> None:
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
        seeds.put_back(generator.setstate, state)


def _last_message(fd: int) -> object:
    """Reads until the fork has ended, and returns the last thing that it said in full."""
    data = bytearray()
    last = None
    while chunk := read(fd, 1 << 16):
        data += chunk
        while len(data) >= (end := 4 + int.from_bytes(data[:4])):
            last = bytes(data[4:end])
            del data[:end]
    return last and marshal.loads(last)
