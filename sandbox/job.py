"""A command that runs in the sandbox beside the calls."""

import errno
import time
from collections.abc import Iterator

from .errors import SandboxClosed
from .host import job_commands, observation
from .host.connection import Connection, Restarted
from .host.job_tracker import JobRecord
from .limits import Limits
from .text import printable
from .wire import messages as wire

_PIECE = 1 << 16  # what a pipe holds
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.05


class Job:
    """A command that keeps running beside later calls.

    `Sandbox.start` and `Sandbox.jobs` return these. Any thread may use one, and it waits for no call.

    Attributes:
        id: a random name, which no other job has.
        number: what the terminal calls it, as in `job read 1`. Each new sandbox counts from 1.
        command: the start of its text.
    """

    def __init__(self, connection: Connection, limits: Limits, record: JobRecord) -> None:
        self._connection = connection
        self._limits = limits
        self._record = record
        self.id = record.status.key
        self.number = record.status.number
        self.command = record.status.command[: wire.MAX_JOB_LABEL]

    @property
    def ending(self) -> wire.JobEnding | None:
        """Why it has ended, such as "exited", "memory" or "rewind", or None while it runs."""
        self.poll()
        return self._record.status.ending

    def describe(self) -> str:
        """Says in a sentence that it runs, or how it has ended."""
        self.poll()
        return printable(job_commands.describe(self._record.status, self._limits))

    def poll(self) -> int | None:
        """Returns its exit status, or None while it runs. A job that did not end by itself has 137."""
        if not self._record.status.ending:
            self._ask("poll")
        return job_commands.exit_status(self._record.status)

    def wait(self, timeout: float | None = None) -> int:
        """Returns its exit status once it has ended. After `timeout` seconds, raises TimeoutError."""
        for _ in _tries(timeout):
            if (status := self.poll()) is not None:
                return status
        raise TimeoutError(f"Job {self.number} is still running after {timeout:g} s.")

    def read(self) -> str:
        """Returns what it has printed since the last read. Beyond `output_chars`, the middle is left out."""
        return observation.text_of(self._ask("read").output[:2], self._limits.output_chars)

    def write(self, text: str | bytes) -> None:
        """Adds to its standard input.

        Raises:
            BrokenPipeError: it has ended, or its input is closed.
            TimeoutError: it has read nothing for as long as a call may take.
        """
        if not isinstance(text, str | bytes):
            raise TypeError(f"write takes text or bytes, not {type(text).__name__}.")
        rest = memoryview(text.encode(errors="surrogateescape") if isinstance(text, str) else text)
        while rest:
            rest = rest[self._write_some(bytes(rest[:_PIECE])) :]

    def close_input(self) -> None:
        """Lets it read the end of its standard input."""
        self._ask("close_input")

    def kill(self) -> None:
        """Ends it and every process that it has started. A job that has ended stays as it is."""
        self._ask("kill")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other._record is self._record

    def __hash__(self) -> int:
        return hash(self._record)

    def __repr__(self) -> str:
        return f"<Job {self.number} {self.command[:60]!r}: {self._record.status.ending or 'running'}>"

    def _write_some(self, data: bytes) -> int:
        for _ in _tries(self._limits.timeout):
            reply = self._ask("write", data)
            if not reply.jobs:
                raise BrokenPipeError(errno.EPIPE, self.describe())
            if reply.written > 0:
                return reply.written
        raise TimeoutError(f"Job {self.number} has not read its input for {self._limits.timeout:g} s.")

    def _ask(self, action: wire.JobAction, payload: bytes = b"") -> wire.JobReply:
        connection = self._connection
        key = self._record.status.key
        connection.require_own()
        try:
            with connection.look():
                reply = connection.ask(
                    wire.JobRequest(action=action, key=key, payload=payload), wire.JobReply
                )
        except (SandboxClosed, Restarted):
            reply = wire.JobReply(jobs=[])
        connection.jobs.hear(connection.channel, reply.jobs)
        if not reply.jobs:
            connection.jobs.lose(key)
        elif job_commands.exit_status(self._record.status) == 0:
            connection.jobs.untold.pop(key, None)
        return reply


def list_jobs(connection: Connection, limits: Limits) -> list[Job]:
    with connection.look():
        reply = connection.ask_retrying(wire.JobRequest(action="list"), wire.JobReply)
    return [Job(connection, limits, each) for each in connection.jobs.hear(connection.channel, reply.jobs)]


def _tries(seconds: float | None) -> Iterator[None]:
    """Yields at once, then at growing intervals, and a last time when the seconds are up."""
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    pause = _FIRST_PAUSE
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield
