"""The supervisor's event loop. Nothing here blocks on a peer, so no peer can stall the limits."""

import os
import select
import time
from collections import deque
from collections.abc import Callable

from ...wire.frames import FrameError, FrameReader, encode, head_of
from ...wire.messages import Message

_FOR_EVER = float("inf")
_LONGEST_WAIT = 2_000_000  # poll counts milliseconds in 31 bits


class Loop:
    """Calls a handler for each descriptor that is ready."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[int], object]] = {}

    def watch(self, fd: int, handler: Callable[[int], object], events: int = select.POLLIN) -> None:
        self._poll.register(fd, events)
        self._handlers[fd] = handler

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def close(self, fd: int) -> None:
        self.forget(fd)
        os.close(fd)

    def run_once(self, seconds: float) -> bool:
        """Waits once, for up to `seconds`, which may be infinite. Returns whether anything came."""
        if seconds < _LONGEST_WAIT:
            ready = self._poll.poll(seconds * 1000 if seconds > 0 else 0)
        else:
            ready = self._poll.poll(None if seconds == _FOR_EVER else _LONGEST_WAIT * 1000)
        if len(ready) == 1:
            fd, events = ready[0]
            self._handlers[fd](events)
            return True
        for fd, events, handler in [(fd, events, self._handlers[fd]) for fd, events in ready]:
            if self._handlers.get(fd) is handler:  # an earlier handler may have closed it
                handler(events)
        return bool(ready)

    def until(self, done: Callable[[], object], seconds: float) -> bool:
        """Runs until `done` is true or the time is up. Returns whether it is true."""
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            self.run_once(left)
        return bool(done())


class Link:
    """Frames over a pair of descriptors. `on_end` is called when the peer leaves or sends nonsense."""

    def __init__(
        self,
        loop: Loop,
        read_fd: int,
        write_fd: int,
        on_message: Callable[[Message], None],
        on_end: Callable[[], None],
        read: Callable[[int, int], bytes] = os.read,
    ) -> None:
        self._read = read
        self._loop = loop
        self._read_fd = read_fd
        self._write_fd = write_fd
        self._on_message = on_message
        self._on_end = on_end
        self._reader = FrameReader()
        self._outbox: deque[memoryview] = deque()
        self._behind: deque[Message] = deque()  # these enter the outbox one at a time, when it is empty
        self.is_open = True
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.watch(read_fd, self._receive)

    def send(self, message: Message) -> None:
        if not self.is_open:
            return
        head = head_of(message)
        written = 0
        if not self._outbox and not message.payload:  # nearly always, it all goes at once
            try:  # noqa: SIM105 - `suppress` would cost as much as this saves
                written = os.write(self._write_fd, head)
            except OSError:
                pass
        if written < len(head):
            self._outbox.append(memoryview(head)[written:])
            if message.payload:
                self._outbox.append(memoryview(message.payload))
            self._flush(0)

    def send_behind(self, message: Message) -> None:
        """Sends a message once nothing else waits. Such messages keep their order among themselves."""
        if self.is_open:
            self._behind.append(message)
            if not self._outbox:
                self._flush(0)

    def drain(self) -> None:
        """Hears what a peer that has ended left in the pipe."""
        while self.is_open and self._receive(0):
            pass

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.close(self._read_fd)
            self._loop.close(self._write_fd)

    def _flush(self, events: int) -> None:
        try:
            while self._outbox or self._behind:
                if not self._outbox:
                    self._outbox.append(memoryview(encode(self._behind.popleft())))
                first = self._outbox[0]
                if (written := os.write(self._write_fd, first)) < len(first):
                    self._outbox[0] = first[written:]
                    break
                self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self._behind.clear()
            self._outbox.clear()  # the reading side reports the end
        if self._outbox:
            self._loop.watch(self._write_fd, self._flush, select.POLLOUT)
        else:
            self._loop.forget(self._write_fd)

    def _receive(self, events: int) -> bool:
        try:
            data = self._read(self._read_fd, self._reader.wanted)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._reader.feed(data)
        try:
            while self.is_open and (message := self._reader.pop()):
                self._on_message(message)
        except FrameError:
            data = b""
        if not data:
            self.close()
            self._on_end()
        return bool(data)
