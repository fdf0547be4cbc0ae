"""The host's end of the one channel to a guest."""

import contextlib
import errno
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from .. import interrupts
from ..backends.jail import START_SECONDS, Jail, NeverSent, NoMounts, TakesDescriptors
from ..backends.remote.failures import class_in, unserved
from ..errors import CannotStart, SandboxError, ServerError
from ..text import printable
from ..wire.frames import FrameError, FrameReader, encode, head_of
from ..wire.messages import (
    VERSION,
    CallRequest,
    GuestConfig,
    Interrupt,
    Message,
    OpenStream,
    Ping,
    Ready,
    StartFailed,
    StreamClosed,
    StreamMessage,
    Unserved,
)

if TYPE_CHECKING:
    from .streams import Streams

TICK = 0.05  # how soon a wait notices that it was cancelled
_SEND_SECONDS = 30
_WORTH_A_WRITE = 1 << 18  # a payload of this size is slower to copy than to send by itself


class ChannelClosed(Exception):
    """The guest ended, stopped reading, or sent something that is not a frame."""


class Silent(ChannelClosed):
    """The guest did not reply by the deadline."""


class Channel:
    """Owns the jail. Several threads may each wait for a reply of their own.

    Whoever waits reads the jail. While there are streams, a thread of the channel's own reads it instead.

    Raises:
        CannotStart: the guest does not start.
    """

    def __init__(self, jail: Jail, config: GuestConfig) -> None:
        self._jail = jail
        self._reader = FrameReader()
        self._ids = itertools.count(1)
        self._inboxes: dict[int, deque[Message]] = {0: deque()}
        self._broken = ""
        self.never_sent: set[int] = set()  # the requests that the guest had ended too early to get
        self.is_for_one_call = False  # so the guest may spare itself the work for a next one
        # One thread at a time reads the jail. The next in line holds the gate, so none can keep it out.
        # The gate is taken first. Both come after every other lock of a sandbox; see turns.py.
        self._gate = threading.Lock()
        self._in_use = threading.Lock()
        self._sending = threading.Lock()  # apart from those, so that an answer never waits for a reader
        self._streams: Streams | None = None
        self._has_reader = False  # the channel's own thread reads, and no other
        self._arrived = threading.Condition()
        try:
            self._start(config)
        except BaseException as error:
            with contextlib.suppress(SandboxError):
                jail.close()
            if isinstance(error, ChannelClosed):
                raise CannotStart(f"The sandbox did not start: {jail.error_output() or error}") from None
            raise

    @property
    def has_ended(self) -> bool:
        return bool(self._broken)

    @property
    def streams(self) -> "Streams":
        """The streams that share this channel. They end with it."""
        with self._arrived:
            if self._streams is None:
                from .streams import Streams

                self._streams = Streams(self._send_for_stream, self._start_reader)
            return self._streams

    @contextlib.contextmanager
    def expecting(self, request: Message) -> Iterator[None]:
        """Gives `request` an id. What comes for it after the block is dropped."""
        request.id = next(self._ids)
        self._inboxes[request.id] = deque()
        try:
            yield
        finally:
            del self._inboxes[request.id]

    def send(self, message: Message) -> None:
        """Sends one message. Raises ChannelClosed."""
        try:
            if len(message.payload) >= _WORTH_A_WRITE:
                return self._write(head_of(message), message.payload)
            self._write(encode(message))
        except ChannelClosed:
            if isinstance(message, CallRequest):
                self.never_sent.add(message.id)
            raise

    @property
    def is_local(self) -> bool:
        """Whether the guest is a process of this machine, and so can be sent a descriptor."""
        return isinstance(self._jail, TakesDescriptors)

    def send_descriptor(self, fd: int) -> None:
        """Sends a local guest a descriptor, on a ping whose reply is dropped. Raises ChannelClosed."""
        self._write(encode(Ping()), fd=fd)

    def await_reply(
        self,
        request_id: int,
        deadline: Callable[[], float],
        handle: Callable[[Message], bool] = lambda message: False,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Message:
        """Waits for the message that ends a request.

        Args:
            deadline: gives the time to wait until, by `time.monotonic`. It may move meanwhile.
            handle: is given each message, and returns True for one that is not the reply, such as a question.
            should_stop: is asked every TICK. Once it returns True, the guest is told to stop the request.

        Raises:
            Silent: the deadline has passed. Otherwise it raises as `receive` does.
        """
        is_stopping = False
        while True:
            if not is_stopping and should_stop():
                self.send(Interrupt(id=request_id))
                is_stopping = True
            if (message := self.receive(request_id)) and not handle(message):
                return message
            if time.monotonic() > deadline():
                raise Silent("it stopped answering")

    def receive(self, request_id: int) -> Message | None:
        """Returns that request's next message, or None within about one TICK.

        Raises:
            ChannelClosed: the guest has ended.
            SandboxError: a server is out of reach, or did not begin the request.
        """
        inbox = self._inboxes[request_id]
        if self._has_reader:
            with self._arrived:
                self._arrived.wait_for(lambda: inbox or self._broken or not self._has_reader, TICK)
        elif not inbox:
            with interrupts.handlers_held_back():  # half a frame would cost the session
                self._take_turn()
                try:
                    if not inbox and not self._broken and not self._has_reader:
                        self._read(TICK)
                finally:
                    self._in_use.release()
        if not inbox and self._broken:
            raise ChannelClosed(self._broken)
        if inbox and isinstance(refusal := inbox[0], Unserved):  # it stays, as no other reply will come
            raise class_in(refusal)(printable(refusal.reason[:1000]))
        return inbox.popleft() if inbox else None

    def close(self) -> None:
        self._broken = "it was closed"
        if self._streams:
            self._streams.end_all()
        self._jail.close()

    def _start(self, config: GuestConfig) -> None:
        with contextlib.suppress(ChannelClosed):  # reading tells more of why
            self.send(config)
        deadline = time.monotonic() + START_SECONDS
        try:
            first = self.await_reply(0, lambda: deadline)
        except Silent:
            raise ChannelClosed(f"it was not ready in {START_SECONDS} s") from None
        del self._inboxes[0]
        if isinstance(first, StartFailed):
            error = NoMounts if first.for_a_mount else CannotStart
            raise error(f"The sandbox did not start: {printable(first.reason[:500])}")
        if not isinstance(first, Ready) or first.version != VERSION:
            raise CannotStart(f"The sandbox did not start: it does not speak version {VERSION} of the wire.")
        self.ready = first

    def _take_turn(self) -> None:
        with self._gate:
            self._in_use.acquire()

    def _start_reader(self) -> None:
        with interrupts.handlers_held_back():
            self._take_turn()
            try:
                if not self._has_reader:
                    threading.Thread(target=self._read_on, name="sandcell-channel", daemon=True).start()
                    self._has_reader = True
            finally:
                self._in_use.release()

    def _read_on(self) -> None:
        """Reads until the channel ends, or has no more streams."""
        streams = self.streams
        while not self._broken:
            try:
                self._read(_SEND_SECONDS, streams)
            except ServerError as error:  # the server is out of reach, and frames have been given up
                streams.end_all()
                for inbox in list(self._inboxes.values()):
                    inbox.append(unserved(0, error))
                self._wake_waiters()
            except Exception as error:  # or the callers would wait for a reader that has gone
                self._broken = self._broken or repr(error)
            if not streams.are_in_use and self._stop_reader():
                break
        if self._broken:
            streams.end_all()
        self._wake_waiters()

    def _stop_reader(self) -> bool:
        self._take_turn()
        self._has_reader = self.streams.are_in_use  # one may have been opened meanwhile
        has_stopped = not self._has_reader
        self._in_use.release()
        return has_stopped

    def _wake_waiters(self) -> None:
        with self._arrived:
            self._arrived.notify_all()

    def _send_for_stream(self, message: Message) -> None:
        try:
            self.send(message)
        except (ChannelClosed, ServerError) as error:
            raise ConnectionResetError(errno.ECONNRESET, f"The sandbox is out of reach: {error}") from None

    def _read(self, seconds: float, streams: "Streams | None" = None) -> None:
        """Reads once: during a turn, or with `streams` on the channel's own thread."""
        try:
            self._reader.feed(self._jail.receive(seconds))
            while message := self._reader.pop():
                if (inbox := self._inboxes.get(message.id)) is not None:
                    inbox.append(message)
                    if self._streams:
                        self._wake_waiters()
                elif streams and isinstance(message, StreamMessage):
                    streams.hear(message)
                elif isinstance(message, OpenStream):  # nothing serves it
                    refusal = StreamClosed(stream=message.stream, errno=errno.ECONNREFUSED)
                    with self._sending:
                        self._jail.send(encode(refusal), _SEND_SECONDS)
        except TimeoutError:
            pass
        except (OSError, EOFError, FrameError) as error:
            self._broken = str(error) or type(error).__name__
            if isinstance(error, NeverSent):
                self.never_sent.update(error.request_ids)

    def _write(self, *parts: bytes, fd: int | None = None) -> None:
        with interrupts.handlers_held_back(), self._sending:  # half a frame would cost the session
            try:
                if self._broken:
                    raise ChannelClosed(self._broken)
                for part in parts:
                    if fd is not None and isinstance(self._jail, TakesDescriptors):
                        self._jail.send_with_descriptor(part, fd, _SEND_SECONDS)
                    else:
                        self._jail.send(part, _SEND_SECONDS)
            except OSError as error:
                raise ChannelClosed(str(error)) from None
