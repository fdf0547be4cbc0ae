"""The supervisor's side of the interpreter and its standbys. What they say is a snippet's word, no more."""

import _socket
import contextlib
import os
from collections.abc import Callable, Sequence

from ...wire.messages import (
    DETACH,
    TAKE_OVER,
    CloseFiles,
    DetachStandby,
    Finished,
    Handle,
    Message,
    RunHelper,
    RunPython,
    SaveAgain,
    StandbyMade,
    StandbyMoved,
)
from ..linux import descriptors, processes
from .capture import Capture
from .children import Children
from .loop import Link, Loop
from .rollback import Rollback

_MOST_CALLERS = 256
_FORK_SECONDS, _WAKE_SECONDS, _CLOSE_SECONDS = 0.4, 10, 2


class Programs:
    """The untrusted code that the supervisor starts in its children."""

    def __init__(self, interpreter: Callable[[], object], helper: Callable[[RunHelper], object]) -> None:
        self.interpreter, self.helper = interpreter, helper


class Session:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        programs: Programs,
        output: list[Capture],
        on_question: Callable[[Link, Message], None],
    ) -> None:
        self._loop, self._children, self._on_question = loop, children, on_question
        self._ours, theirs = _socket.socketpair()
        self._questions, their_questions = _socket.socketpair()
        self._sockets = self._ours, theirs, self._questions, their_questions
        self._their_orders, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        self._questions.setblocking(False)
        self._callers: set[Link] = set()
        self.rollback = Rollback()
        self.finished: Finished | None = None
        # What the last rollback could not bring back:
        self.handles: Sequence[Handle] = ()
        self.was_fragile = False
        fds = [*(capture.write_fd for capture in output), theirs.fileno(), their_questions.fileno()]
        self.pid = children.spawn(programs.interpreter, [*fds, self._their_orders])
        self._connect()
        loop.watch(self._questions.fileno(), self._admit_caller)

    @property
    def exit_code(self) -> int | None:
        return self._children.exit_code(self.pid)

    def has_ended(self) -> bool:
        """Whether the last thing sent to the interpreter has."""
        return self.finished is not None or self.exit_code is not None

    def run(self, request: RunPython | RunHelper | CloseFiles) -> None:
        self.finished = None
        self.rollback.run()
        self._link.send(request)

    def await_standby(self, seconds: float = _FORK_SECONDS) -> None:
        self._loop.until(lambda: not self.rollback.is_forking or self.exit_code is not None, seconds)

    def is_sound(self) -> bool:
        """Waits for the first standby, which proves that forks work and that processes can be seen."""
        self.await_standby(_WAKE_SECONDS)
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

    def roll_back(self) -> bool:
        """Kills all but the accepted standby, which takes over. False if none does."""
        if not self.rollback.is_judging:
            self.await_standby()
        heir = self.rollback.roll_back()
        self._children.kill(spare={heir})
        if not self._is_standby(heir):
            return False
        self._link.close()
        for socket in self._sockets:  # half-said things
            with contextlib.suppress(BlockingIOError):
                while socket.recv(1 << 20, _socket.MSG_DONTWAIT):
                    pass
        self._children.forget(self.pid)
        self.pid, self.handles, self.was_fragile = heir, (), self.rollback.fragile
        self._children.follow(self.pid)
        self._connect()
        self._order(TAKE_OVER)
        self.await_standby(_WAKE_SECONDS)  # its own standby is the proof that it woke
        return self.exit_code is None and not self.rollback.is_forking

    def close_files(self) -> None:
        """As a script's end would: an archive is not whole until it is closed."""
        self.run(CloseFiles())
        self._loop.until(self.has_ended, _CLOSE_SECONDS)

    def close(self) -> None:
        self._children.kill()
        self._children.forget(self.pid)
        self._loop.forget(self._questions.fileno())
        for link in (self._link, *self._callers):
            link.close()
        for socket in self._sockets:
            socket.close()
        os.close(self._orders)
        os.close(self._their_orders)

    def _connect(self) -> None:
        fd = self._ours.fileno()
        self._link = Link(self._loop, os.dup(fd), os.dup(fd), self._hear, self._kill_interpreter)

    def _kill_interpreter(self) -> None:
        if self.exit_code is None:
            processes.kill([self.pid])

    def _hear(self, message: Message) -> None:
        match message:
            case Finished() if self.rollback.finish():  # it is forking already, while we check the limits
                self.finished = message
            case StandbyMade():
                self.rollback.saved(message.pid, message.fragile)
                self.handles = message.handles or self.handles
            case StandbyMoved():
                self.rollback.moved(message.pid)
            case DetachStandby():
                self._order(DETACH)

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._orders, order)

    def _is_standby(self, pid: int) -> bool:
        """Checked before any signal, because the pid is only what the interpreter told us."""
        return pid != self.pid and processes.living_parent(pid) in (self.pid, os.getpid())

    def _admit_caller(self, events: int) -> None:
        """Each question for the host gets a socket of its own, so threads and workers cannot mix them up."""
        ours, theirs = _socket.socketpair()
        with contextlib.suppress(OSError):
            self._questions.recv(1)
            if len(self._callers) < _MOST_CALLERS:
                link: Link = Link(
                    self._loop,
                    os.dup(ours.fileno()),
                    os.dup(ours.fileno()),
                    lambda message: self._on_question(link, message),
                    lambda: self._callers.discard(link),
                )
                self._callers.add(link)
            descriptors.send(self._questions, theirs.fileno())
        ours.close()
        theirs.close()
