"""Asks things of a session's guest beside its calls, without counting as a use of the session."""

import contextlib
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from ..box import Sandbox
from ..errors import SandboxError
from ..host.channel import Channel, ChannelClosed
from ..wire import messages as wire

_REPLY_SECONDS = 5


class SessionReading(NamedTuple):
    memory_bytes: int | None  # None if the guest did not say
    jobs: Sequence[str] = ()  # the commands of those that run


class SessionMeter:
    """Adds up the processor time of each guest that a session has had, as far as it was read."""

    def __init__(self, cpu_seconds: float = 0) -> None:
        self.cpu_seconds = self._of_earlier_guests = cpu_seconds
        self._channel: weakref.ref[Channel] | None = None  # of the guest that was read last

    def read(self, box: Sandbox) -> SessionReading:
        connection = box.core.connection
        channel = connection.channel
        if not isinstance(usage := _ask(box, wire.MeasureUsage()), wire.UsageMeasured):
            return SessionReading(None)
        if not self._channel or self._channel() is not channel:
            self._channel = weakref.ref(channel)
            self._of_earlier_guests = self.cpu_seconds
        self.cpu_seconds = max(self.cpu_seconds, self._of_earlier_guests + usage.cpu_seconds)
        jobs = _running_jobs(box) if connection.jobs.are_running else []
        return SessionReading(usage.memory_bytes, [job.command for job in jobs])


def _running_jobs(box: Sandbox) -> list[wire.JobStatus]:
    reply = _ask(box, wire.JobRequest(action="watch"))
    return [job for job in reply.jobs if not job.ending] if isinstance(reply, wire.JobReply) else []


def kill_jobs(box: Sandbox) -> None:
    for job in _running_jobs(box):
        _ask(box, wire.JobRequest(action="kill", key=job.key))


def _ask(box: Sandbox, request: wire.Message) -> wire.Message | None:
    """Returns the reply, or None if the guest has ended or is slow. The next call finds that out."""
    channel = box.core.connection.channel
    deadline = time.monotonic() + _REPLY_SECONDS
    with contextlib.suppress(ChannelClosed, SandboxError), channel.expecting(request):
        channel.send(request)
        return channel.await_reply(request.id, lambda: deadline)
    return None
