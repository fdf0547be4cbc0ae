"""Waits for the reply to a request that runs nothing of the model's, and checks its kind."""

import contextlib
import errno
import time
from collections.abc import Callable

from ..text import printable
from ..wire.messages import CallRequest, Failed, Interrupt, Message
from .channel import Channel, ChannelClosed
from .transfer import Reply

REQUEST_SECONDS = 120


def reply_to(
    request: Message,
    channel: Channel,
    expected: type[Reply],
    handle: Callable[[Message], bool],
    require_open: Callable[[], None],
    disk_mb: int,
) -> Reply | OSError:
    """Returns the reply, or the OSError that the guest met.

    `handle` is as for `Channel.await_reply`. If it or `require_open` raises, the request is stopped.

    Raises:
        ChannelClosed: the guest has ended, or its reply is of another kind.
    """
    seconds = REQUEST_SECONDS + (request.timeout if isinstance(request, CallRequest) else 0)
    deadline = time.monotonic() + seconds

    def should_stop() -> bool:
        require_open()
        return False

    try:
        reply = channel.await_reply(request.id, lambda: deadline, handle, should_stop)
    except ChannelClosed:
        raise
    except BaseException:
        with contextlib.suppress(ChannelClosed):
            channel.send(Interrupt(id=request.id))
        raise
    if isinstance(reply, Failed):
        reason = printable(reply.reason[:200])
        if reply.errno == errno.ENOSPC:
            reason = f"No room within the workspace's {disk_mb} MB; raise disk_mb (--disk-mb)"
        return OSError(reply.errno, reason, printable((reply.path or "")[:500]) or None)
    if not isinstance(reply, expected):
        raise ChannelClosed(f"it answered with {type(reply).__name__}")
    return reply
