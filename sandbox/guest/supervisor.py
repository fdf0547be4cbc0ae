"""Owns the channel, the deadline and the output. It never runs a snippet, so it outlives any."""

import errno
import gc
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from types import ModuleType

from . import packages, processes, terminal
from .capture import Capture
from .children import Children
from .files import Files, remove_tree
from .frames import FrameError, Message
from .ledger import Ledger
from .loop import Link, Loop
from .session import Session
from .watchdog import Watchdog

_GRACE = 0.3  # seconds for an interrupted snippet to unwind before it is killed
_BUSY_CHECK, _IDLE_CHECK = 0.01, 0.25
_MOST_FILES = 10_000
_SNIPPETS_WORDS = (
    "status",
    "value",
    "error",
    "exit_code",
    "hint",
    "redirected",
    "exception",
    "undefined_name",
)


class Supervisor:
    def __init__(self, config: Message) -> None:
        self._config = config
        self._loop = Loop()
        self._host = Link(self._loop, os.dup(0), os.dup(1), self._hear, sys.exit)
        self._queue: deque[Message] = deque()
        self._call: Message | None = None
        self._deadline = self._time_left = 0.0
        self._interrupted = 0  # the last call that the host gave up on
        self._callers: dict[int, Link] = {}
        self._tickets = 0
        self._between: Message = {}  # what happened between calls, to be told with the next
        self._folder = config["workspace"]
        self._files = Files(config["workspace"], config["writable"], config["mounts"])
        self._ledger = Ledger(config["writable"], [*config["mounts"], *config["foreign"]])
        self._watchdog = Watchdog(config, self._ledger, lambda: self._session.standbys)
        self.children = Children(self._loop, config, self._watchdog.may_fork)
        self._output = [self._capture(), self._capture()]
        self._session = self._new_session()

    def serve(self) -> None:
        self._host.send({"op": "ready", "id": 0})
        while True:
            if self._loop.until(lambda: self._queue, _IDLE_CHECK):
                self._answer(self._queue.popleft())
                self._session.commit()
            else:
                self._recover_between_calls(self._watchdog.breach_while_idle())

    def _answer(self, request: Message) -> None:
        try:
            reply = getattr(self, f"_do_{request['op']}")(request)
        except OSError as error:
            reply = {"errno": error.errno, "strerror": error.strerror, "path": request.get("path")}
        payload = reply.pop("payload", b"")
        try:
            self._host.send({**reply, "op": "reply", "id": request["id"]}, payload)
        except FrameError as error:
            self._host.send(
                {"op": "reply", "id": request["id"], "errno": errno.E2BIG, "strerror": str(error)}
            )

    def _do_python(self, request: Message) -> Message:
        self._recover_between_calls(None)
        session, earlier = self._session, self._watchdog.pids

        def ended() -> bool:
            return session.reply is not None or session.exit_code is not None

        session.run(request)
        cause = self._wait(request, ended)
        if cause in ("timeout", "interrupted", "processes") and not ended():
            processes.kill([session.pid], signal.SIGINT)
            self._loop.until(ended, _GRACE)
        said = session.reply or {}
        if self._watchdog.refused_a_fork() and said:
            cause = cause or "processes"
        reply: Message = {key: said[key] for key in _SNIPPETS_WORDS if key in said}
        # Threads of an interrupted snippet are its work going on.
        survives = bool(said) and cause not in ("memory", "disk") and not (cause and said.get("new_threads"))
        if not said and not cause:
            cause = "memory" if self._watchdog.kernel_killed_for_memory() else "crashed"
            reply |= {
                "exit_code": session.exit_code,
                "ending": processes.describe_exit(session.exit_code or 0),
            }
        if survives and (cause or self._trouble()):
            session.await_standby()  # until it is known, it may be what looks like trouble
            if cause := cause or self._trouble():
                session.kill_call(earlier)
                self._ledger.shrink(self._config["disk"], self._files)
                survives = not self._trouble()
        if survives:
            reply["state"] = "kept"  # `serve` commits it, once the reply is on its way
        else:
            reply["fragile"] = session.fragile or len(earlier) > 1
            reply["state"] = self._roll_back()
        return self._finish(reply, cause, self._output)

    def _do_shell(self, request: Message) -> Message:
        self._recover_between_calls(None)
        session = self._session
        session.await_standby()
        earlier = self._watchdog.pids | {session.pid, *session.standbys}
        output = [self._capture(), self._capture()]
        folder = Capture(self._loop, 4096, lambda text: None)
        try:
            pid = self.children.spawn(
                lambda: terminal.run(request["script"], self._folder, self._config["workspace"]),
                [capture.write_fd for capture in (*output, folder)],
            )
            cause = self._wait(request, lambda: self.children.exit_code(pid) is not None)
            self.children.kill(earlier, earlier)
            code = self.children.exit_code(pid)
            self.children.forget(pid)
            self._folder = folder.take()[0] or self._folder
            cause = cause or self._watchdog.breach(call_ended=True)
            if self._watchdog.refused_a_fork():
                cause = cause or "processes"
            if code and not cause and self._watchdog.kernel_killed_for_memory():
                cause = "memory"
            if cause:
                self._ledger.shrink(self._config["disk"], self._files)
                self._recover_between_calls(self._watchdog.breach())
            code = 128 - code if code and code < 0 else code
            reply = {"status": "error" if code else "ok", "exit_code": code, "state": "kept"}
            return self._finish(reply, cause, output)
        finally:
            for capture in (*output, folder):
                capture.close()

    def _do_reset(self, request: Message) -> Message:
        self._restart()
        self._folder, self._between = self._config["workspace"], {}
        for capture in self._output:
            capture.take()
        return {}

    def _do_read(self, request: Message) -> Message:
        data, size = self._files.read(request["path"], request["offset"], request["size"])
        return {"payload": data, "size": size}

    def _do_write(self, request: Message) -> Message:
        self._ledger.refresh()
        freed = sum(
            self._ledger.cost(os.path.join(self._config["workspace"], p)) for p in request["replaces"]
        )
        if self._ledger.used - freed + request["needs"] > self._config["disk"]:
            raise OSError(errno.ENOSPC, "No room")
        data = memoryview(request["payload"])
        try:
            for piece in request["pieces"]:
                request["path"] = piece["path"]
                self._files.write(piece, data[: piece["size"]])
                data = data[piece["size"] :]
        finally:
            self._ledger.refresh()
            self._ledger.take_changes("")  # the user's own files are no call's work
        return {}

    def _do_ping(self, request: Message) -> Message:
        return {}

    def _do_list(self, request: Message) -> Message:
        return {"files": self._files.listing()}

    def _do_packages(self, request: Message) -> Message:
        return {"packages": packages.notable(self._config)}

    def _wait(self, request: Message, ended: Callable[[], bool]) -> str | None:
        """Until the call ends, or must be stopped; then says why."""
        self._call = request
        self._deadline = time.monotonic() + request["timeout"]
        next_check = time.monotonic() + _BUSY_CHECK
        while not ended():
            now = time.monotonic()
            if self._interrupted >= request["id"]:
                return "interrupted"
            if now >= self._deadline:
                return "timeout"
            if now >= next_check:
                if breach := self._watchdog.breach():
                    return breach
                next_check = now + min(max(_BUSY_CHECK, 5 * (time.monotonic() - now)), _IDLE_CHECK)
            self._loop.turn(min(next_check, self._deadline) - time.monotonic())
        return None

    def _trouble(self) -> str | None:
        return self._watchdog.breach(call_ended=True) or ("processes" if self._watchdog.full else None)

    def _finish(self, reply: Message, cause: str | None, output: list[Capture]) -> Message:
        stdout, stderr = (capture.take() for capture in output)
        self._call = None
        for caller in self._callers.values():
            caller.send({"op": "answer", "refusal": "The call has ended."})
        self._callers.clear()
        files = self._ledger.take_changes(self._config["workspace"])
        between, self._between = self._between, {}
        return {
            **reply,
            "cause": cause,
            "between": between,
            "stdout": stdout,
            "stderr": stderr,
            "files": files[:_MOST_FILES],
            "file_count": len(files),
        }

    def _recover_between_calls(self, breach: str | None) -> None:
        if breach or self._session.exit_code is not None:
            state = self._roll_back()
            if self._between.get("state") != "lost":
                self._between = {"cause": breach or "crashed", "state": state}

    def _roll_back(self) -> str:
        survived = self._session.roll_back()
        self._ledger.shrink(self._config["disk"], self._files)
        if survived and not self._watchdog.breach():
            return "rolled_back"
        self._restart()
        return "lost"

    def _restart(self) -> None:
        self._session.close()
        self._session = self._new_session()

    def _new_session(self) -> Session:
        return Session(self._loop, self.children, self._config, self._output, self._ask_host)

    def _capture(self) -> Capture:
        return Capture(self._loop, self._config["output_chars"], self._stream)

    def _stream(self, text: str) -> None:
        if self._call and self._call["stream"]:
            self._host.send({"op": "output", "id": self._call["id"], "text": text})

    def _ask_host(self, caller: Link, question: Message) -> None:
        if not self._call or self._call["op"] != "python" or caller in self._callers.values():
            return caller.send({"op": "answer", "refusal": "This only works while a snippet is running."})
        self._tickets += 1
        self._callers[self._tickets] = caller
        del question["payload"]
        self._host.send({"op": "question", "id": self._call["id"], "ticket": self._tickets, "body": question})

    def _hear(self, message: Message) -> None:
        if message["op"] == "interrupt":
            self._interrupted = message["id"]
        elif message["op"] == "pause":  # a person is being asked
            self._time_left, self._deadline = self._deadline - time.monotonic(), float("inf")
        elif message["op"] == "resume":
            self._deadline = time.monotonic() + self._time_left
        elif message["op"] == "answer":
            if caller := self._callers.pop(message["ticket"], None):
                caller.send({**message["body"], "op": "answer"})
        else:
            self._queue.append(message)


def _prepare_folders(config: Message) -> None:
    if config["binds"]:
        from . import binds

        try:
            binds.enter(config)
        except OSError as error:
            sys.exit(
                f"the restricted backend needs user namespaces for a mount ({error.strerror}). "
                "Share the folder with files= (--file), or use bubblewrap or docker."
            )
    for folder in config["writable"] if config["own_folder"] else ():
        os.mkdir(folder)
    for mount in config["mounts"]:
        if not os.access(mount, os.R_OK | (os.X_OK if os.path.isdir(mount) else 0)):
            sys.exit(f"the sandbox's user may not read the mount {os.path.basename(mount)}")


def _load_guards(folder: str) -> None:
    """Before the lock, so that RestrictedPython's folder need not be open to snippets."""
    # Only its transformer: the rest imports `random` and more, which every standby's fork would pay for.
    package = sys.modules["RestrictedPython"] = ModuleType("RestrictedPython")
    package.__path__ = [folder]
    __import__(f"{__package__}.guards")


def _forget_the_hosts_signals() -> None:
    """Blocked and ignored signals are inherited, from a server's thread or from `nohup`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these itself
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def main(config: Message) -> None:
    _forget_the_hosts_signals()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit())
    supervisor = None
    if config["own_folder"]:
        os.mkdir(config["own_folder"], 0o700)
    try:
        _prepare_folders(config)
        if config["language"]:
            _load_guards(config["guards_folder"])
        gc.freeze()  # the collector would otherwise unshare these pages in every fork
        supervisor = Supervisor(config)
        supervisor.serve()
    finally:
        if supervisor:
            supervisor.children.kill()
        if config["own_folder"]:
            remove_tree(config["own_folder"])
        if isinstance(ending := sys.exception(), SystemExit) and not ending.code:
            os._exit(0)
