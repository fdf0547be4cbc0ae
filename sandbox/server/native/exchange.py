"""Passes the messages about one request between the event loop and the thread that serves it."""

import queue
import threading
import time
from collections.abc import Callable

from ...host.channel import TICK
from ...wire import messages as wire
from ...wire.frames import encode

_MOST_PAUSED = 600  # seconds for which a client may stop one call's clock, to ask a person


class ClientExchange:
    """One request and the messages about it, until its reply. `post` sends a frame from any thread."""

    def __init__(self, request: wire.Message, size: int, post: Callable[[bytes], None]) -> None:
        self.request = request
        self.size = size
        self._post = post
        self.id = request.id  # the client's; the guest is given another
        self.cancelled = threading.Event()
        self._received: queue.SimpleQueue[wire.Message] = queue.SimpleQueue()
        self._ticket: int | None = None  # of the question that the client has yet to answer
        self._awaited: type | None = None  # a question allows one pause, and then its end
        self._pause_left: float = _MOST_PAUSED

    def cancel(self) -> None:
        self.cancelled.set()

    def receive(self, message: wire.HostAnswer | wire.PauseClock | wire.ResumeClock) -> None:
        """Hands a client's message to the serving thread, or drops it if that is not waiting for it."""
        if isinstance(message, wire.HostAnswer):
            if message.ticket != self._ticket:
                return
            self._ticket = self._awaited = None
        elif type(message) is self._awaited:
            self._awaited = wire.ResumeClock if isinstance(message, wire.PauseClock) else None
        else:
            return
        self._received.put(message)

    def frame_of(self, message: wire.Message) -> bytes:
        message.id = self.id
        return encode(message)

    def send(self, message: wire.Message) -> None:
        self._post(self.frame_of(message))

    def ask(
        self,
        question: wire.Question,
        in_time: Callable[[], bool],
        off_the_clock: Callable[[Callable[[], None]], None] | None = None,
    ) -> wire.HostAnswer | None:
        """Asks the client, and returns its answer, or None if the time runs out first.

        `off_the_clock` runs its argument with the call's clock stopped.
        """
        self._ticket = question.ticket
        self._awaited = wire.PauseClock
        self.send(question)
        early: list[wire.Message] = []  # an answer that came in place of the pause's end

        def await_person() -> None:
            began = time.monotonic()
            received = self._next(lambda: in_pause_time(began))
            self._pause_left -= time.monotonic() - began
            early.extend(filter(None, [received]))

        def in_pause_time(began: float) -> bool:
            return not self.cancelled.is_set() and time.monotonic() < began + self._pause_left

        try:
            while message := early.pop() if early else self._next(in_time):
                if isinstance(message, wire.HostAnswer) and message.ticket == question.ticket:
                    return message
                if isinstance(message, wire.PauseClock) and off_the_clock:
                    off_the_clock(await_person)
            return None
        finally:
            self._ticket = self._awaited = None

    def _next(self, in_time: Callable[[], bool]) -> wire.Message | None:
        while in_time():
            try:
                return self._received.get(timeout=TICK)
            except queue.Empty:
                continue
        return None
