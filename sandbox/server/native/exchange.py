"""Passes the messages about one request between the event loop and the thread that serves it."""

import queue
import threading
from collections.abc import Callable

from ...host.channel import TICK
from ...wire import messages as wire
from ...wire.frames import encode


class ClientExchange:
    """One request and the messages about it, until its reply. `post` sends a frame from any thread."""

    def __init__(self, request: wire.Message, size: int, post: Callable[[bytes], None]) -> None:
        self.request = request
        self.size = size
        self._post = post
        self.id = request.id  # the client's; the guest is given another
        self.cancelled = threading.Event()
        self._received: queue.SimpleQueue[wire.Message | None] = queue.SimpleQueue()
        self._tickets: set[int] = set()  # of the questions that the client has yet to answer
        self._pauses_allowed = 0  # a question allows one
        self._is_paused = False

    def cancel(self) -> None:
        self.cancelled.set()

    def receive(self, message: wire.HostAnswer | wire.PauseClock | wire.ResumeClock) -> None:
        """Hands a client's message to the serving thread, or drops it if that is not waiting for it."""
        if isinstance(message, wire.HostAnswer):
            if message.ticket not in self._tickets:
                return
            self._tickets.discard(message.ticket)
        elif isinstance(message, wire.PauseClock):
            if self._is_paused or not (self._tickets and self._pauses_allowed):
                return
            self._pauses_allowed -= 1
            self._is_paused = True
        elif self._is_paused:
            self._is_paused = False
        else:
            return
        self._received.put(message)

    def wake(self) -> None:
        """Makes `next_message` look at its time at once."""
        self._received.put(None)

    def frame_of(self, message: wire.Message) -> bytes:
        message.id = self.id
        return encode(message)

    def send(self, message: wire.Message) -> None:
        self._post(self.frame_of(message))

    def pose(self, question: wire.Question) -> None:
        """Asks the client, whose answer `next_message` will give."""
        self._tickets.add(question.ticket)
        self._pauses_allowed += 1
        self.send(question)

    def ask(self, question: wire.Question, in_time: Callable[[], bool]) -> wire.HostAnswer | None:
        """Asks the client, and returns its answer, or None if the time runs out first."""
        self.pose(question)
        while message := self.next_message(in_time):
            if isinstance(message, wire.HostAnswer) and message.ticket == question.ticket:
                return message
        return None

    def next_message(self, in_time: Callable[[], bool]) -> wire.Message | None:
        """Waits for an answer, or for a pause's start or end. Returns None if the time runs out first."""
        while in_time():
            try:
                if message := self._received.get(timeout=TICK):
                    return message
            except queue.Empty:
                continue
        return None
