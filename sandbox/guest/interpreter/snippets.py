"""The process that runs snippets: one namespace, and one reply to each."""

import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import contextlib
import io
import os
import select
import sys
from _ast import AST, Expr, Expression, Module, PyCF_ALLOW_TOP_LEVEL_AWAIT, PyCF_ONLY_AST
from os import _exit, dup2, getpid
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from ...wire.blocking import receive, send
from ...wire.frames import FrameReader, encode
from ...wire.messages import (
    LINK_FD,
    ORDERS_FD,
    Clip,
    CloseFiles,
    Finished,
    GuestConfig,
    LoadVariables,
    MakeCheckpoint,
    MakeStandby,
    RunHelper,
    RunPython,
    SaveAgain,
    SaveVariables,
)
from .. import libraries
from . import activity, errors, helpers, hooks, standard_input
from .functions import host_function, offered
from .modules import stale
from .modules.sources import Sources
from .rollback.handles import OpenFiles
from .rollback.standby import Standby
from .unpatched import deep_recursion, unpatched_builtins, without_workspace

if TYPE_CHECKING:
    from .state.requests import StateRequests

_CO_COROUTINE = 0x80
_IDLE_MILLISECONDS = 3
_FIRST_IDLE_MILLISECONDS = 40
_LAST_MILLISECONDS = 100
_NO_FUNCTIONS = contextlib.nullcontext()


class Interpreter:
    """Answers the supervisor's requests, and forks a standby after each that can change the session."""

    def __init__(self, config: GuestConfig) -> None:
        self._config = config
        self._module = sys.modules["__main__"] = ModuleType("__main__")
        self._builtins: ModuleType = builtins
        self._compile: Any = compile
        self._sources = Sources()
        self._running = False
        self._runner: Any = None  # for top-level await; it lasts, as tasks and queues belong to one loop
        self._output = os.dup(1), os.dup(2)
        self._open_files = OpenFiles(max(self._output) + 1)
        self._abandoned: list[object] = []  # closing these would touch descriptors that are gone
        hooks.install(config, self._sources)
        self._live_folder = libraries.live_folder(config.writable)
        stale.follow_imports(config.writable, [*config.site_packages, *config.foreign, self._live_folder])
        self._first_path = sys.path
        self._first_environment = dict(os.environ._data)  # type: ignore[attr-defined]
        self._known_state: StateRequests | None = None
        if config.guards_folder:
            from .restricted.guards import Guards

            guards = Guards(config)
            self._builtins = guards.builtins
            self._compile = guards.compile
        for name, doc in config.functions.items():
            setattr(self._builtins, name, host_function(name, doc, config.memory))

    def serve(self) -> None:
        standby = Standby(self._open_files)
        reader = FrameReader()
        link = select.poll()
        link.register(LINK_FD, select.POLLIN)
        _signal.signal(_signal.SIGINT, self._interrupt)
        warm_up_after = _FIRST_IDLE_MILLISECONDS
        while True:
            if not link.poll(warm_up_after):
                self._warm_up()
            warm_up_after = _IDLE_MILLISECONDS
            woken = False
            match request := receive(LINK_FD, reader):
                case RunPython():
                    send(LINK_FD, self._answer(request))
                    if request.is_last:  # the end comes first, unless the supervisor has trouble to mend
                        link.poll(_LAST_MILLISECONDS)
                case MakeStandby():
                    pass  # that is done below
                case RunHelper():
                    self._restore_main()
                    send(LINK_FD, helpers.run(request))
                case MakeCheckpoint():
                    self._open_files.flush()
                    with contextlib.suppress(OSError):  # the supervisor sees that no mark came
                        woken = standby.mark(request.regions)
                    if not woken:
                        send(LINK_FD, Finished(is_busy=bool(activity.describe() or self._pending_in_loop())))
                case SaveVariables():
                    finished = self._save(request)
                    finished.keeps_standby = standby.is_alive()
                    send(LINK_FD, finished)
                    if finished.keeps_standby:
                        continue
                case LoadVariables():
                    send(LINK_FD, self._state().load(request))
                case SaveAgain():
                    standby.reap(request.killed)
                case CloseFiles():
                    self._open_files.flush()
                    self._open_files.writers.close()
                    send(LINK_FD, Finished())
            if not woken:
                woken = standby.save(just_flushed=isinstance(request, RunPython))
            if woken:
                standby.report_left_out(self._pending_in_loop())
                self._abandoned.append(self._runner)
                reader = FrameReader()
                self._runner = None

    def _restore_main(self) -> None:
        sys.modules["__main__"] = self._module
        vars(self._module)["__builtins__"] = self._builtins

    def _state(self) -> "StateRequests":
        self._restore_main()
        self._open_files.flush()
        if not self._known_state:
            with unpatched_builtins(), deep_recursion(), without_workspace():
                from .state.requests import StateRequests
            self._known_state = StateRequests(
                self._config, self._sources, self._first_path, self._first_environment
            )
        return self._known_state

    def _save(self, request: SaveVariables) -> Finished:
        state = self._state()
        _signal.signal(_signal.SIGINT, self._interrupt)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
        try:
            try:
                self._running = True
                return state.save(request, list(self._open_files.descriptors()), self._pending_in_loop())
            finally:
                self._running = False
        except KeyboardInterrupt:
            return Finished(status="error")

    def _pending_in_loop(self) -> list[str]:
        """Names what top-level `await` has left pending in its loop."""
        return activity.describe_loop(self._runner.get_loop()) if self._runner else []

    def _warm_up(self) -> None:
        """Touches a call's pages while nobody waits, as the first touch of each after a fork copies it."""
        reader = FrameReader()
        reader.feed(encode(RunPython(code="", timeout=1)))
        reader.pop()
        tree = compile("value = abs(1 * 2)", "", "exec", PyCF_ONLY_AST)
        eval(self._compile(tree, "", "exec"), {"abs": abs})
        self._open_files.flush()
        encode(Finished())

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._running:
            raise KeyboardInterrupt

    def _answer(self, request: RunPython) -> Finished:
        functions = request.functions
        with offered(vars(self._builtins), functions, self._config.memory) if functions else _NO_FUNCTIONS:
            return self._run_with_input(request) if request.payload else self._run(request.code)

    def _run_with_input(self, request: RunPython) -> Finished:
        with contextlib.ExitStack() as stack:
            try:
                folder = self._config.writable[1]
                stack.enter_context(
                    standard_input.given(vars(request).pop("payload"), folder, self._builtins)
                )
            except OSError as error:
                return Finished(
                    status="error", hint=f"Nothing ran, as stdin could not be stored: {error.strerror}."
                )
            finished = self._run(request.code)
        if finished.exception == "EOFError":  # the usual hint says that there is never any input
            finished.hint = ""
        return finished

    def _run(self, source: str) -> Finished:
        pid = getpid()
        threads = _thread._count()
        self._prepare()
        finished = Finished()
        try:
            try:
                self._running = True
                value = self._evaluate(source)
                if value is not None:
                    vars(self._builtins)["_"] = value
                    finished.value = Clip.of(repr(value), self._config.output_chars)
                    hooks.keep_rich_form(value)
            finally:
                self._running = False
        except BaseException as error:
            finished = errors.report(error, self._config)
            if isinstance(error, KeyboardInterrupt):
                self._cancel_tasks()
        if getpid() != pid:  # a child that the snippet forked has run to the end
            if text := finished.error:
                os.write(2, (text.head + text.tail).encode(errors="replace"))
            _exit(finished.exit_code or int(finished.status != "ok"))
        hooks.save_figures()
        if modules := stale.find(source, vars(self._module), self._config.workspace):
            finished.stale = modules
        for stream in (sys.stdout, sys.stderr):
            try:  # noqa: SIM105 - `suppress` would be more pages to copy in every call
                stream.flush()
            except Exception:
                pass
        if self._open_files.flush():
            finished.holds_files = True
        if sys.stdout is None or isinstance(sys.stdout, io.StringIO):
            finished.redirected = True
        if _thread._count() > threads:
            finished.new_threads = True
        return finished

    def _prepare(self) -> None:
        """Restores the interrupt handler and the output streams, and lets a file just written be imported."""
        _signal.signal(_signal.SIGINT, self._interrupt)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
        for fd, name in enumerate(("stdout", "stderr"), 1):
            dup2(self._output[fd - 1], fd)
            if getattr(getattr(sys, name), "closed", False):
                raw = io.FileIO(fd, "w", closefd=False)
                setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
        vars(self._module)["__builtins__"] = self._builtins
        sys.path_importer_cache.pop(self._config.workspace, None)
        libraries.enter_live(self._live_folder)

    def _evaluate(self, source: str) -> object:
        name = self._sources.add(source)
        tree = compile(source.removeprefix("\ufeff"), name, "exec", PyCF_ONLY_AST)
        assert isinstance(tree, Module)
        parts: list[tuple[AST, str]] = [(tree, "exec")]
        if tree.body and isinstance(last := tree.body[-1], Expr):
            tree.body.pop()
            parts = [*parts[: len(tree.body)], (Expression(last.value), "eval")]
        # Both are compiled first: if either is refused, nothing runs.
        codes = [self._compile(part, name, mode, PyCF_ALLOW_TOP_LEVEL_AWAIT) for part, mode in parts]
        if any(code.co_flags & _CO_COROUTINE for code in codes):
            return self._run_in_loop(codes)
        for code in codes:
            value = eval(code, vars(self._module))
        return value

    def _run_in_loop(self, codes: list[CodeType]) -> object:
        async def run() -> object:
            for code in codes:
                value = eval(code, vars(self._module))
                value = await value if code.co_flags & _CO_COROUTINE else value
            return value

        with without_workspace():
            import asyncio
            import contextvars

        self._runner = self._runner or asyncio.Runner()
        loop = self._runner.get_loop()
        asyncio.set_event_loop(loop)
        context = contextvars.copy_context()
        try:
            return loop.run_until_complete(loop.create_task(run(), context=context))
        finally:  # numpy's and decimal's settings live there, and must last as in a snippet with no await
            for variable, setting in context.items():
                variable.set(setting)

    def _cancel_tasks(self) -> None:
        if self._runner and (tasks := sys.modules["asyncio"].all_tasks(self._runner.get_loop())):
            for task in tasks:
                task.cancel()
            self._runner.get_loop().run_until_complete(sys.modules["asyncio"].wait(tasks))


def main(config: GuestConfig) -> None:
    for fd in range(LINK_FD, ORDERS_FD + 1):
        os.set_inheritable(fd, False)
    os.chdir(config.workspace)
    sys.argv = [""]
    sys.dont_write_bytecode = True
    interpreter = Interpreter(config)
    sys.path = ["", *sys.path]
    interpreter.serve()
