"""Asks things of a session's guest beside its calls, without counting as a use of the session."""

import contextlib
import time

from ..box import Sandbox
from ..errors import SandboxError
from ..host.channel import ChannelClosed
from ..wire import messages as wire

_REPLY_SECONDS = 5


def running_jobs(box: Sandbox) -> list[wire.JobStatus]:
    reply = _ask(box, wire.JobRequest(action="watch"))
    return [job for job in reply.jobs if not job.ending] if isinstance(reply, wire.JobReply) else []


def kill_jobs(box: Sandbox) -> None:
    for job in running_jobs(box):
        _ask(box, wire.JobRequest(action="kill", key=job.key))


def _ask(box: Sandbox, request: wire.Message) -> wire.Message | None:
    """Returns the reply, or None if the guest has ended or is slow. The next call finds that out."""
    channel = box.core.connection.channel
    deadline = time.monotonic() + _REPLY_SECONDS
    with contextlib.suppress(ChannelClosed, SandboxError), channel.expecting(request):
        channel.send(request)
        return channel.await_reply(request.id, lambda: deadline)
    return None
