"""What the host knows of a sandbox's jobs, and what it does for them between calls."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import SandboxError
from ..wire import messages as wire
from ..wire.frames import encode
from .channel import Channel, ChannelClosed

if TYPE_CHECKING:
    from .streams import Stream

Checker = Callable[[wire.JobCheck], wire.Allowed | wire.Refused]
_WATCH_SECONDS = 1
_SAVE_SECONDS = 5  # between two saves for what a running job writes
_REPLY_SECONDS = 120


class JobRecord:
    """The last that was heard of one job."""

    def __init__(self, status: wire.JobStatus) -> None:
        self.status = status


class JobTracker:
    """Follows the jobs of each guest in turn. While any runs, a thread looks at them every second.

    `on_writes` is called on that thread when jobs may have changed files. Its object is held weakly.
    """

    def __init__(self, on_writes: Callable[[], None]) -> None:
        self._on_writes = weakref.WeakMethod(on_writes)
        self._lock = threading.Lock()
        self._records: weakref.WeakValueDictionary[str, JobRecord] = weakref.WeakValueDictionary()
        self._running: dict[str, JobRecord] = {}
        self._checkers: dict[str, Checker] = {}
        self._channel: Channel | None = None
        self._ended = threading.Event()  # the guest has, which the watching thread waits for
        self.is_watching = False
        self.untold: dict[str, wire.JobStatus] = {}  # the ends that no result or `Job` has told of yet

    @property
    def are_running(self) -> bool:
        return bool(self._running)

    def running_keys(self) -> set[str]:
        with self._lock:
            return set(self._running)

    def hear(self, channel: Channel, statuses: Sequence[wire.JobStatus]) -> list[JobRecord]:
        """Takes what the guest has said of some jobs."""
        records = []
        with self._lock:
            for status in statuses[: wire.MAX_LISTED_JOBS]:
                record = self._records.setdefault(status.key, JobRecord(status))
                if not record.status.ending:  # two threads' replies may cross
                    record.status = status
                if record.status.ending:
                    self._note_end(status.key)
                elif len(self._running) < wire.MAX_LISTED_JOBS:
                    self._running[status.key] = record
                records.append(record)
            if self._running:
                self._channel = channel
                if not self.is_watching:
                    self.is_watching = True
                    threading.Thread(target=self._watch, name="sandcell-jobs", daemon=True).start()
        return records

    def lose(self, key: str) -> None:
        """Notes that a job has ended with its guest."""
        with self._lock:
            if record := self._running.get(key):
                record.status.ending = "gone"
            self._note_end(key)

    def _note_end(self, key: str) -> None:
        self._checkers.pop(key, None)
        if (record := self._running.pop(key, None)) and len(self.untold) < wire.MAX_LISTED_JOBS:
            self.untold[key] = record.status

    def lose_all(self) -> None:
        for key in list(self._running):
            self.lose(key)
        self._checkers.clear()
        if self.is_watching:
            self._ended.set()

    def take_untold(self) -> list[wire.JobStatus]:
        with self._lock:
            untold = self.untold
            self.untold = {}
        return list(untold.values())

    def refresh(self) -> int:
        """Asks the guest how its jobs are. Returns its count of changes to files, or 0 if it is away."""
        if not (self._running and (channel := self._channel)):
            return 0
        expected = set(self._running)
        deadline = time.monotonic() + _REPLY_SECONDS
        request = wire.JobRequest(action="watch")
        try:
            with channel.expecting(request):
                channel.send(request)
                reply = channel.await_reply(request.id, lambda: deadline)
        except (ChannelClosed, SandboxError):
            if not channel.has_ended:
                return 0
            reply = wire.JobReply(jobs=[])
        if not isinstance(reply, wire.JobReply):
            return 0
        self.hear(channel, reply.jobs)
        for key in expected.difference(status.key for status in reply.jobs):
            self.lose(key)
        return reply.file_changes

    def commands_running(self) -> list[str]:
        self.refresh()
        return [record.status.command for record in list(self._running.values())]

    def check_with(self, channel: Channel, key: str, checker: Checker) -> None:
        """Has `checker` decide on the programs of a job that is about to start."""
        self._checkers[key] = checker
        channel.streams.serve(wire.JobCheck, self._answer)

    def _answer(self, stream: "Stream", question: wire.JobCheck) -> None:
        # Taken out meanwhile, so that a job has one question open, whatever its guest sends.
        if not (checker := self._checkers.pop(question.key, None)):
            return
        stream.accept()
        try:
            answer = checker(question)
        finally:
            self._checkers[question.key] = checker
        stream.sendall(encode(answer))

    def _watch(self) -> None:
        saved_changes = 0
        saved_at = time.monotonic()
        while True:
            self._ended.wait(_WATCH_SECONDS)
            self._ended.clear()
            changes = self.refresh()
            is_over = not self._running
            if is_over or (changes != saved_changes and time.monotonic() > saved_at + _SAVE_SECONDS):
                self._tell_of_writes()
                saved_changes = changes
                saved_at = time.monotonic()
            with self._lock:
                if is_over and not self._running:
                    self.is_watching = False
                    self._channel = None
                    return

    def _tell_of_writes(self) -> None:
        if on_writes := self._on_writes():
            with contextlib.suppress(SandboxError):  # the next save has them
                on_writes()
