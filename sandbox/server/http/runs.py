"""A request that changes a session. It runs apart from its connection, so that a retry can join it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable

from ...box import Sandbox
from ...errors import CheckpointFailed, JobNotStarted
from ...wire.messages import Stream
from ..refusals import RequestRefused
from ..session import ServerSession
from ..workers import in_thread
from . import errors, keys
from .models import OutputEvent, Reply

Work = Callable[[Sandbox, "Run"], Awaitable[Reply]]
_KEPT_BYTES = 16 << 20  # of one token's replies
_OVERHEAD = 2000  # bytes of memory that a run costs beside its texts
_NOTHING_DONE = (RequestRefused, JobNotStarted, CheckpointFailed)


class Run:
    """One request's output so far, and at last its reply.

    Args:
        key, fingerprint: the digests of its idempotency key and of the request, if it has a key.
        is_atomic: whether any failure of its work leaves everything as it was.
    """

    def __init__(self, key: bytes | None, fingerprint: bytes = b"", is_atomic: bool = False) -> None:
        self.fingerprint = fingerprint
        self._key = key
        self._is_atomic = is_atomic
        self._task: asyncio.Task[object] | None = None
        self.cancel = threading.Event()
        self.has_begun = False
        self.reply: Reply | None = None
        self._output: list[tuple[Stream, str]] = []  # which `output_chars` bounds
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @property
    def size(self) -> int:
        return (
            _OVERHEAD
            + len(self.reply.body if self.reply else b"")
            + sum(100 + len(text) for _, text in self._output)
        )

    async def perform(self, session: ServerSession, work: Work) -> None:
        """Does the work in the session's turn, unless the key has been used before."""
        if self.reply:  # its client has left already
            return
        self._task = asyncio.current_task()
        try:
            async with session.use() as box, session.turn:
                session.check_room(0)
                if self._key:
                    await in_thread(keys.claim, session.folder, self._key, self.fingerprint)
                self.has_begun = True
                self._announce()
                try:
                    self.reply = await work(box, self)
                except Exception as error:
                    if self._is_atomic or isinstance(error, _NOTHING_DONE):
                        self.has_begun = False
                        if self._key and not session.has_ended:
                            await in_thread(keys.release, session.folder, self._key, self.fingerprint)
                    raise
        except Exception as error:
            self.reply = errors.reply_to(error)
        finally:
            self._task = None
        self._announce()

    def leave(self) -> None:
        """Stops the call, or gives up its place in the queue, as its client has gone."""
        if self._key or self.reply:  # with a key, the client may come back for the reply
            return
        self.cancel.set()
        if not self.has_begun:
            self.reply = errors.reply_to(RequestRefused("The connection closed before the request began."))
            self._announce()
            if self._task:
                self._task.cancel()

    def show(self, stream: Stream, text: str) -> None:
        """Adds live output, from any thread."""
        self._loop.call_soon_threadsafe(self._add, stream, text)

    async def begun(self) -> None:
        """Waits until it has begun, or has been refused."""
        while not (self.has_begun or self.reply):
            await self._changed.wait()

    async def finished(self) -> Reply:
        while not self.reply:
            await self._changed.wait()
        return self.reply

    async def follow(self, quiet_seconds: float) -> AsyncIterator[OutputEvent | None]:
        """Yields all its output from the start, until it has finished. None stands for a quiet spell."""
        shown = 0
        while shown < len(self._output) or not self.reply:
            if shown < len(self._output):
                stream, text = self._output[shown]
                shown += 1
                yield OutputEvent(stream=stream, text=text)
                continue
            changed = self._changed
            try:
                async with asyncio.timeout(quiet_seconds):
                    await changed.wait()
            except TimeoutError:
                yield None

    def _add(self, stream: Stream, text: str) -> None:
        self._output.append((stream, text))
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class KeyedRuns:
    """One token's runs that have an idempotency key: all that are under way, and the latest of the rest."""

    def __init__(self) -> None:
        self._running: dict[tuple[ServerSession, bytes], Run] = {}
        self._finished: dict[tuple[ServerSession, bytes], Run] = {}  # oldest first
        self._size = 0

    def find(self, session: ServerSession, key: bytes) -> Run | None:
        return self._running.get((session, key)) or self._finished.get((session, key))

    def add(self, session: ServerSession, key: bytes, run: Run) -> None:
        self._running[session, key] = run

    def finish(self, session: ServerSession, key: bytes) -> None:
        run = self._running.pop((session, key))
        if not run.has_begun or session.has_ended:  # a retry may fare better, or goes to a new session
            return
        session.on_end.add(self._forget)
        self._finished[session, key] = run
        self._size += run.size
        while self._size > _KEPT_BYTES and len(self._finished) > 1:
            self._size -= self._finished.pop(next(iter(self._finished))).size

    def _forget(self, ended: ServerSession) -> None:
        for session, key in list(self._finished):
            if session is ended:
                self._size -= self._finished.pop((session, key)).size
