"""The supervisor's side of the interpreter and its standbys. A snippet can forge all that they say."""

import _socket
import contextlib
import os
import select
import time
from collections.abc import Callable, Sequence

from ...wire.messages import (
    DETACH,
    TAKE_OVER,
    WANTS_SNAPSHOT,
    CallRequest,
    CloseFiles,
    DetachStandby,
    Finished,
    Forked,
    ForkStandby,
    Handle,
    MakeStandby,
    Message,
    RunHelper,
    SaveAgain,
    SaveVariables,
    StandbyMade,
    StandbyMoved,
)
from ..linux import descriptors, processes
from .capture import Capture
from .case_starter import RunScript
from .children import Children
from .loop import Link, Loop
from .rollback import NOBODY, Rollback
from .snapshots import Snapshots

_MAX_CALLERS = 256
_FORK_SECONDS = 2
_WAKE_SECONDS = 10
_CLOSE_SECONDS = 2


class UntrustedCode:
    """The untrusted code that the supervisor starts in its children."""

    def __init__(
        self,
        interpreter: Callable[[], object],
        helper: Callable[[RunHelper], object],
        script: Callable[[bytes], RunScript],
        prove_once: Callable[[Callable[[], bool]], bool],
    ) -> None:
        self.interpreter = interpreter
        self.helper = helper
        self.script = script  # given a judged program's source, of which it runs nothing yet
        self.prove_once = prove_once  # given a proof that they work, which siblings need not repeat


class MarkProcess:
    """The process of a checkpoint, which the interpreter forked and the supervisor adopted."""

    def __init__(
        self, pid: int, line: Link, children: Children, peak_threads: int, is_stranded: bool
    ) -> None:
        self.pid = pid
        self.line = line
        self._children = children
        self.peak_threads = peak_threads
        self.is_stranded = is_stranded

    @property
    def is_alive(self) -> bool:
        return self.line.is_open and self.pid in self._children.protected


class InterpreterProcess:
    """Starts the interpreter, sends it requests, and replaces it with a standby when it is lost.

    Its sockets, like the marks, outlast each interpreter.
    """

    def __init__(
        self,
        loop: Loop,
        children: Children,
        programs: UntrustedCode,
        output: list[Capture],
        on_question: Callable[[Link, Message], None],
        snapshots: Snapshots,
    ) -> None:
        self._snapshots = snapshots
        self._loop = loop
        self._children = children
        self._on_question = on_question
        self.on_replaced: Callable[[], object] = lambda: None  # at a rollback, a rewind or a reset
        self._ours, theirs = _socket.socketpair()
        self._questions, their_questions = _socket.socketpair()
        self._sockets = self._ours, theirs, self._questions, their_questions
        self.questions_fd = their_questions.fileno()  # a judged program asks through it too
        self._their_orders, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        self._questions.setblocking(False)
        self._callers: set[Link] = set()
        self._forked: tuple[Link, int] | None = None
        self.pid: int  # NOBODY until it is started
        self.peak_threads: int
        self._prove_once = programs.prove_once
        self._request: CallRequest | CloseFiles | None = None
        self.finished: Finished | None = None
        # What the last rollback could not bring back:
        self.handles: Sequence[Handle] = ()
        self.left_out: Sequence[str] = ()
        self.was_fragile = False
        fds = [*(capture.write_fd for capture in output), theirs.fileno(), their_questions.fileno()]
        self._spawn: Callable[[], int] = lambda: children.spawn(
            programs.interpreter, [*fds, self._their_orders]
        )
        self._begin_empty()
        loop.watch(self._questions.fileno(), self._admit_caller)

    @property
    def exit_code(self) -> int | None:
        return self._children.exit_code(self.pid) if self.pid else None

    def start(self) -> None:
        """Starts the process, unless there is one."""
        if not self.pid:
            self.pid = self._spawn()

    def end_saver(self) -> bool:
        """Kills the fork that saves the variables, and waits until its memory is free. False if none runs."""
        if not isinstance(self._request, SaveVariables) or self.finished or not self._forked:
            return False
        pid = self._forked[1]
        self._forked = None
        if processes.living_parent(pid) != self.pid or pid in self.rollback.standbys:
            return False
        processes.kill([pid])
        deadline = time.monotonic() + _WAKE_SECONDS
        while processes.living_parent(pid) and time.monotonic() < deadline:
            self._loop.run_once(0.005)
        return True

    def has_ended(self) -> bool:
        """Whether the last request has ended, or the interpreter has."""
        return self.finished is not None or self.exit_code is not None

    def run(self, request: CallRequest | CloseFiles) -> None:
        self.start()
        self.finished = self._forked = None
        self._request = request
        self.rollback.run()
        self._link.send(request)

    def await_standby(self, seconds: float = _FORK_SECONDS) -> bool:
        """Waits until the standby that is being forked is there. Returns False if it has not come."""
        self._loop.until(lambda: not self.rollback.is_forking or self.exit_code is not None, seconds)
        return not self.rollback.is_forking

    def works(self) -> bool:
        return self._prove_once(self._can_fork)

    def _can_fork(self) -> bool:
        """Has a first standby made, which proves that forks work and that processes can be seen."""
        self.start()
        self.rollback.roll_back()
        self._make_standby()
        return self.rollback.accepted in (process.pid for process in processes.descendants(os.getpid()))

    def commit(self) -> None:
        if (retired := self.rollback.commit()) and self._is_standby(retired):
            processes.kill([retired])

    def kill_call(self, earlier: set[int]) -> None:
        """Ends the processes that the last snippet started, and has the standby made anew without them."""
        killed = self._children.kill({self.pid}, earlier - {self.pid} | {self.rollback.accepted})
        self.rollback.save_again()
        self._link.send(SaveAgain(killed=list(killed)))
        self.await_standby()

    def roll_back(self, meanwhile: Callable[[], None] = lambda: None) -> bool:
        """Kills all but the accepted standby, which takes over. False if none does."""
        if not self.rollback.is_judging:
            self.await_standby()
        successor = self.rollback.roll_back()
        self._children.kill(spare={successor})
        meanwhile()
        if self.rollback.has_forked and not self._is_standby(successor):
            return False
        self._disconnect()
        self.handles = self.left_out = ()
        self.was_fragile = self.rollback.fragile
        if self.rollback.has_forked:
            self.pid = successor
            self._children.follow(successor)
            self._order(TAKE_OVER + bytes([min(self.peak_threads - 1, 255)]))
        else:
            self.pid = self._spawn()
            self.peak_threads = 1
        self._connect()
        self._make_standby()
        return self.exit_code is None and not self.rollback.is_forking

    def take_mark(self) -> MarkProcess | None:
        """Returns the mark that the interpreter forked for a MakeCheckpoint, if it did."""
        if not (forked := self._await_fork(_FORK_SECONDS)):
            return None
        self._callers.discard(forked[0])
        self._children.protected.add(forked[1])
        return MarkProcess(forked[1], forked[0], self._children, self.peak_threads, self.is_stranded)

    def adopt_from(self, mark: MarkProcess) -> bool:
        """Has the mark fork a standby, for `roll_back` to wake. False, and nothing changes, if it cannot."""
        self._forked = None
        mark.line.send(ForkStandby())
        if not (forked := self._await_fork(_WAKE_SECONDS)) or forked[0] is not mark.line:
            return False
        self.rollback.rewind(forked[1])
        self.peak_threads = mark.peak_threads
        self.is_stranded = mark.is_stranded
        return True

    def release(self, mark: MarkProcess) -> None:
        if mark.pid in self._children.protected:
            processes.kill([mark.pid])
            self._loop.until(lambda: mark.pid not in self._children.protected, _WAKE_SECONDS)
        mark.line.close()

    def close_files(self) -> None:
        """Has the interpreter close its files, as a script's end would: an open archive is not whole."""
        self.run(CloseFiles())
        self._loop.until(self.has_ended, _CLOSE_SECONDS)

    def restart(self) -> None:
        self._children.kill()
        self._disconnect()
        for link in self._callers:
            link.close()
        self._callers.clear()
        self._begin_empty()
        self.start()

    def _begin_empty(self) -> None:
        self.rollback = Rollback()
        self.peak_threads = 1  # that this state has had; a fork has lost all but one
        self.is_stranded = False
        self.pid = NOBODY
        self._connect()

    def _make_standby(self) -> None:
        self._link.send(MakeStandby())
        self.await_standby(_WAKE_SECONDS)  # its own standby is the proof that it woke

    def _disconnect(self) -> None:
        self.on_replaced()
        self._link.close()
        if self.pid:
            self._children.forget(self.pid)
        for socket in self._sockets:  # half-said things
            with contextlib.suppress(BlockingIOError):
                while socket.recv(1 << 20, _socket.MSG_DONTWAIT):
                    pass
        while select.select([self._their_orders], [], [], 0)[0]:
            os.read(self._their_orders, 1 << 16)

    def _await_fork(self, seconds: float) -> tuple[Link, int] | None:
        self._loop.until(lambda: self._forked, seconds)
        forked = self._forked
        self._forked = None
        is_orphan = forked and forked[1] != self.pid and processes.living_parent(forked[1]) == os.getpid()
        return forked if is_orphan else None

    def _hear_caller(self, link: Link, message: Message) -> None:
        if isinstance(message, Forked):
            self._forked = link, message.pid
        else:
            self._on_question(link, message)

    def _connect(self) -> None:
        fd = self._ours.fileno()
        self._link = Link(self._loop, os.dup(fd), os.dup(fd), self._hear, self._kill_interpreter)

    def _kill_interpreter(self) -> None:
        if self.pid and self.exit_code is None:
            processes.kill([self.pid])

    def _hear(self, message: Message) -> None:
        match message:
            case Finished() if self.rollback.finish():
                self.finished = message  # it is forking already, while we check the limits
                if vars(message).pop("keeps_standby", False) and isinstance(self._request, SaveVariables):
                    self.rollback.saved(self.rollback.accepted, self.rollback.fragile)
            case StandbyMade():
                self.rollback.saved(message.pid, message.fragile)
                self.handles = message.handles or self.handles
                self.left_out = message.left_out or self.left_out
                self.is_stranded |= message.is_stranded
            case StandbyMoved():
                self.rollback.moved(message.pid)
            case DetachStandby():
                self._order(DETACH)

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._orders, order)

    def _is_standby(self, pid: int) -> bool:
        """Whether the pid can be a standby's. Ask before any signal, as the interpreter may have lied."""
        return pid != self.pid and processes.living_parent(pid) in (self.pid, os.getpid())

    def _admit_caller(self, events: int) -> None:
        """Gives a question for the host a socket of its own, so threads and workers cannot mix theirs up."""
        ours, theirs = _socket.socketpair()
        with contextlib.suppress(OSError):
            given = self._snapshots.fd if self._questions.recv(1) == WANTS_SNAPSHOT else None
            if given is None and len(self._callers) < _MAX_CALLERS:
                link: Link = Link(
                    self._loop,
                    os.dup(ours.fileno()),
                    os.dup(ours.fileno()),
                    lambda message: self._hear_caller(link, message),
                    lambda: self._callers.discard(link),
                )
                self._callers.add(link)
            descriptors.send(self._questions, theirs.fileno() if given is None else given)
        ours.close()
        theirs.close()
