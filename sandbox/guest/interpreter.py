"""The process that runs snippets: one namespace, and one reply to each."""

import _signal  # type: ignore[import-not-found]
import _thread
import ast
import builtins
import contextlib
import io
import linecache
import os
import select
import sys
from types import CodeType, FrameType, ModuleType
from typing import Any

from . import errors, hooks
from .capture import clip
from .desk import LINK_FD, ORDERS_FD, receive, send
from .frames import FrameReader, Message, encode
from .standby import Standby

_CO_COROUTINE = 0x80
_IDLE_MILLISECONDS = 3
_exit, _getpid = os._exit, os.getpid


class Interpreter:
    def __init__(self, config: Message) -> None:
        self._config = config
        self._module = sys.modules["__main__"] = ModuleType("__main__")
        self._builtins: ModuleType = builtins
        self._compile: Any = compile
        self._count = 0
        self._running = False
        self._runner: Any = None  # for top-level await; it lasts, as tasks and queues belong to one loop
        self._output = os.dup(1), os.dup(2)
        hooks.install(config)
        if config["language"]:
            from .guards import Guards

            guards = Guards(config)
            self._builtins, self._compile = guards.builtins, guards.compile
        for name, doc in config["functions"].items():
            setattr(self._builtins, name, hooks.host_function(name, doc))

    def serve(self) -> None:
        standby = Standby(max(self._output) + 1)
        reader = FrameReader()
        link = select.poll()
        link.register(LINK_FD, select.POLLIN)
        _signal.signal(_signal.SIGINT, self._interrupt)
        while True:
            while standby.save():
                reader = FrameReader()
                errors.ABANDONED.append(self._runner)  # closing it would touch descriptors that are gone
                self._runner = None
            if not link.poll(_IDLE_MILLISECONDS):
                self._warm_up()
            request = receive(LINK_FD, reader)
            if request["op"] == "run":
                send(LINK_FD, self._run(request["code"]))
            else:
                standby.bury(request["killed"])

    def _warm_up(self) -> None:
        """After a fork, the first touch of each page copies it. This touches most while nobody is waiting."""
        reader = FrameReader()
        reader.feed(encode({"op": "run"}))
        reader.pop()
        tree = compile("value = abs(1 * 2)", "", "exec", ast.PyCF_ONLY_AST)
        eval(self._compile(tree, "", "exec"), {"abs": abs})

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._running:
            raise KeyboardInterrupt

    def _run(self, source: str) -> Message:
        pid, threads = _getpid(), _thread._count()
        self._prepare()
        reply: Message = {"op": "done", "status": "ok"}
        limit = self._config["output_chars"]
        try:
            try:
                self._running = True
                value = self._evaluate(source)
                if value is not None:
                    vars(self._builtins)["_"] = value
                    reply["value"] = clip(repr(value), limit)
            finally:
                self._running = False
        except BaseException as error:
            reply |= errors.report(error, self._config)
            if isinstance(error, KeyboardInterrupt):
                self._cancel_tasks()
        if _getpid() != pid:  # a child that the snippet forked has run to the end
            os.write(2, reply.get("error", "").encode(errors="replace"))
            _exit(reply.get("exit_code", 0 if reply["status"] == "ok" else 1))
        if "error" in reply:
            reply["error"] = clip(reply["error"], limit)
        hooks.save_figures()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        redirected = sys.stdout is None or isinstance(sys.stdout, io.StringIO)
        return {**reply, "redirected": redirected, "new_threads": _thread._count() > threads}

    def _prepare(self) -> None:
        """Undoes what would leave this call deaf or dumb, and lets it import a file just written."""
        _signal.signal(_signal.SIGINT, self._interrupt)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGINT])
        for fd, name in enumerate(("stdout", "stderr"), 1):
            os.dup2(self._output[fd - 1], fd)
            if getattr(getattr(sys, name), "closed", False):
                raw = io.FileIO(fd, "w", closefd=False)
                setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
        vars(self._module)["__builtins__"] = self._builtins
        sys.path_importer_cache.pop(self._config["workspace"], None)

    def _evaluate(self, source: str) -> object:
        self._count += 1
        name = f"<snippet {self._count}>"
        lines = io.StringIO(source + "\n", newline=None).readlines()
        linecache.cache[name] = (len(source), None, lines, name)
        tree = compile(source.removeprefix("\ufeff"), name, "exec", ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        parts: list[tuple[ast.AST, str]] = [(tree, "exec")]
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            tree.body.pop()
            parts = [*parts[: len(tree.body)], (ast.Expression(last.value), "eval")]
        # Both are compiled first: if either is refused, nothing runs.
        codes = [self._compile(part, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for part, mode in parts]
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

        with errors.without_workspace():
            import asyncio

        self._runner = self._runner or asyncio.Runner()
        loop = self._runner.get_loop()
        asyncio.set_event_loop(loop)
        return loop.run_until_complete(run())

    def _cancel_tasks(self) -> None:
        if self._runner and (tasks := sys.modules["asyncio"].all_tasks(self._runner.get_loop())):
            for task in tasks:
                task.cancel()
            self._runner.get_loop().run_until_complete(sys.modules["asyncio"].wait(tasks))


def main(config: Message) -> None:
    for fd in range(LINK_FD, ORDERS_FD + 1):
        os.set_inheritable(fd, False)
    os.chdir(config["workspace"])
    sys.argv, sys.dont_write_bytecode = [""], True
    interpreter = Interpreter(config)
    sys.path.insert(0, "")
    interpreter.serve()
