"""A sandbox's earlier states: checkpoints in the guest, and moves of its variables to a new interpreter."""

import contextlib
import errno
import functools
import weakref
from collections.abc import Iterator

from ..errors import CheckpointFailed, SandboxError
from ..limits import Limits
from ..mark import Mark
from ..wire import messages as wire
from .channel import Channel
from .connection import Connection, Restarted
from .observation import describe_stop

_SECONDS = 120


def checkpoint(guest: Connection, limits: Limits) -> Mark:
    with _explained("take a checkpoint", limits):
        reply = guest.ask_retrying(wire.MakeCheckpoint(timeout=_SECONDS), wire.Message)
    if isinstance(reply, wire.CheckpointMade):
        guest.has_had_marks = True
        return Mark(
            guest.channel,
            reply.number,
            reply.was_busy,
            functools.partial(_release, weakref.ref(guest), guest.channel, reply.number),
        )
    stop = reply.stop if isinstance(reply, wire.HelperEnded) else None
    reason = describe_stop(stop, limits, _SECONDS) if stop else "The interpreter could not fork."
    raise CheckpointFailed(f"Cannot take a checkpoint. {reason}")


def rewind(guest: Connection, limits: Limits, mark: Mark) -> None:
    if not isinstance(mark, Mark):
        raise TypeError(f"rewind takes what checkpoint returned, not {type(mark).__name__}.")
    if mark.released:
        raise CheckpointFailed("The mark was released.")
    if mark.owner is not guest.channel:
        raise CheckpointFailed("The mark is another sandbox's, or is from before this one was started anew.")
    with _explained("rewind", limits):
        guest.ask(wire.Rewind(number=mark.number), wire.Done)
    guest.put_packages_back()


def move_to_new_interpreter(guest: Connection, limits: Limits) -> list[str] | None:
    """Returns the variables, and whatever else, that stayed behind, or None if all did."""
    import tempfile

    from . import archive
    from .saver import Saver

    saver = Saver(guest, limits, seconds=60)
    with tempfile.TemporaryFile() as file:
        try:
            archive.write(file, saver.save_variables)
        except (SandboxError, OSError):
            guest.ask(wire.Reset(terminal=False), wire.Done)
            return None
        guest.ask(wire.Reset(terminal=False), wire.Done)
        with archive.opened(file) as (state, blocks):
            restored = saver.load_variables(state, blocks)
    return [*restored.missing, *restored.left_out]


def _release(owner: "weakref.ref[Connection]", channel: Channel, number: int) -> None:
    if (guest := owner()) and not guest.closed:
        with contextlib.suppress(Restarted), guest.turn():
            if guest.channel is channel:
                guest.ask(wire.ReleaseCheckpoint(number=number), wire.Done)


@contextlib.contextmanager
def _explained(action: str, limits: Limits) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror
        if error.errno == errno.ENOSPC:
            reason = f"The files and their copies exceed disk_mb, {limits.disk_mb} MB. Release a mark"
        raise CheckpointFailed(f"Cannot {action}. {reason}.") from None
