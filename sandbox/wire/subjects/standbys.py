"""What passes only between the supervisor and the interpreter, beside calls and Finished."""

from collections.abc import Sequence

from .base import Message
from .calls import Handle

LINK_FD, QUESTIONS_FD, ORDERS_FD = 3, 4, 5  # the interpreter's descriptors
# The orders that a sleeping standby reads. The first is followed by how many threads it may have lost.
TAKE_OVER = b"t"
DETACH = b"d."


class StandbyMade(Message):
    """Tells the supervisor of the interpreter's new standby."""

    pid: int  # 0 if the fork failed
    fragile: bool = False
    handles: Sequence[Handle] = ()  # from an interpreter that has just taken over
    is_stranded: bool = False  # likewise
    left_out: Sequence[str] = ()  # likewise


class MakeStandby(Message):
    """Has an interpreter that is new, or has just taken over, fork a standby. Answered by StandbyMade."""


class DetachStandby(Message):
    """Asks that the standby leave the interpreter's family, as the snippet waits for "any child"."""


class StandbyMoved(Message):
    pid: int


class ForkStandby(Message):
    """Has a mark fork a standby. It goes over the mark's own socket."""


class Forked(Message):
    """Gives the pid of a new fork: a mark, a mark's standby, a save's fork, or a template's sandbox."""

    pid: int


class SaveAgain(Message):
    """Has the interpreter fork another standby, as the last was killed with the snippet's processes."""

    killed: Sequence[int]  # children that the supervisor has ended


class CloseFiles(Message):
    """Has the interpreter close its files, as the session is about to end. Answered by Finished."""
