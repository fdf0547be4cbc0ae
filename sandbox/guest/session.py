"""The supervisor's side of the interpreter and its standby. What they say is a snippet's word, no more."""

import _socket
import contextlib
import os
from collections.abc import Callable

from . import interpreter, processes
from .capture import Capture
from .children import Children, send_fd
from .frames import Message
from .loop import Link, Loop
from .standby import DETACH, TAKE_OVER

_MOST_CALLERS = 256


class Session:
    def __init__(
        self,
        loop: Loop,
        children: Children,
        config: Message,
        output: list[Capture],
        on_request: Callable[[Link, Message], None],
    ) -> None:
        self._loop, self._children, self._on_request = loop, children, on_request
        self._ours, self._theirs = _socket.socketpair()
        self._desk, self._their_desk = _socket.socketpair()
        self._sockets = self._ours, self._theirs, self._desk, self._their_desk
        self._orders_out, self._orders = os.pipe()
        os.set_blocking(self._orders, False)
        self._desk.setblocking(False)
        self._callers: set[Link] = set()
        self.reply: Message | None = None
        self.standby = self._retired = 0
        self._previous: int | None = None  # the standby from before a snippet whose state is not yet accepted
        self._saving = True  # until the word that a new standby is there
        self.fragile = False  # the saved state holds threads or pipes, which a rollback cannot bring back
        fds = [*(capture.write_fd for capture in output), self._theirs.fileno(), self._their_desk.fileno()]
        self.pid = children.spawn(lambda: interpreter.main(config), [*fds, self._orders_out])
        self._connect()
        loop.watch(self._desk.fileno(), self._admit_caller)

    @property
    def exit_code(self) -> int | None:
        return self._children.exit_code(self.pid)

    @property
    def standbys(self) -> tuple[int, ...]:
        return self.standby, self._previous or 0, self._retired

    def run(self, request: Message) -> None:
        self.reply = None
        self._link.send({"op": "run", "code": request["code"]})

    def await_standby(self) -> None:
        self._loop.until(lambda: not self._saving or self.exit_code is not None, 0.4)

    def commit(self) -> None:
        """Accepts the state that the last snippet left, so the standby from before it goes."""
        if self._previous is not None:
            self._retired, self._previous = self._previous, None
            if self._is_child(self._retired):
                processes.kill([self._retired])

    def kill_call(self, earlier: set[int]) -> None:
        """Ends the processes that the last snippet started, and has the standby made anew without them."""
        killed = self._children.kill({self.pid}, earlier - {self.pid} | {self._previous or 0})
        self.standby, self._saving = 0, True
        self._link.send({"op": "save", "killed": list(killed)})
        self.await_standby()

    def roll_back(self) -> bool:
        """Kills all but the last accepted standby, which takes over. False if none does."""
        if self._previous is None:
            self.await_standby()
        heir = self.standby if self._previous is None else self._previous
        self._children.kill(spare={heir})
        if not self._is_child(heir):
            return False
        self._link.close()
        for socket in self._sockets:  # half-said things
            with contextlib.suppress(BlockingIOError):
                while socket.recv(1 << 20, _socket.MSG_DONTWAIT):
                    pass
        self._children.forget(self.pid)
        self.pid, self.standby, self._previous, self._saving = heir, 0, None, True
        self._children.follow(self.pid)
        self._connect()
        self._order(TAKE_OVER)
        self.await_standby()  # its own standby is the proof that it woke
        return self.exit_code is None

    def close(self) -> None:
        self._children.kill()
        self._children.forget(self.pid)
        self._loop.forget(self._desk.fileno())
        for link in (self._link, *self._callers):
            link.close()
        for socket in self._sockets:
            socket.close()
        os.close(self._orders)
        os.close(self._orders_out)

    def _connect(self) -> None:
        fd = self._ours.fileno()
        self._link = Link(self._loop, os.dup(fd), os.dup(fd), self._hear, self._kill_interpreter)

    def _kill_interpreter(self) -> None:
        if self.exit_code is None:
            processes.kill([self.pid])

    def _hear(self, message: Message) -> None:
        if message["op"] == "done" and self.reply is None:
            # The interpreter is forking already, while we check the limits.
            self.reply, self._previous, self.standby, self._saving = message, self.standby, 0, True
        elif message["op"] == "standby" and type(message.get("pid")) is int:
            self.standby, self._saving = message["pid"], False
            self.fragile = bool(message.get("fragile", self.fragile))
        elif message["op"] == "detach":
            self._order(DETACH)

    def _order(self, order: bytes) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._orders, order)

    def _is_child(self, pid: int) -> bool:
        """Checked before any signal, because the pid is only what the interpreter told us."""
        fields = processes.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return (
            pid != self.pid
            and bool(fields)
            and fields[0] != b"Z"
            and int(fields[1]) in (self.pid, os.getpid())
        )

    def _admit_caller(self, events: int) -> None:
        """Each question for the host gets a socket of its own, so threads and workers cannot mix them up."""
        ours, theirs = _socket.socketpair()
        with contextlib.suppress(OSError):
            self._desk.recv(1)
            if len(self._callers) < _MOST_CALLERS:
                link: Link = Link(
                    self._loop,
                    os.dup(ours.fileno()),
                    os.dup(ours.fileno()),
                    lambda message: self._on_request(link, message),
                    lambda: self._callers.discard(link),
                )
                self._callers.add(link)
            send_fd(self._desk, theirs.fileno())
        ours.close()
        theirs.close()
