"""What passes only between the supervisor and the interpreter, beside calls and Finished."""

from collections.abc import Sequence

from .base import Message
from .calls import Handle

LINK_FD, QUESTIONS_FD, ORDERS_FD = 3, 4, 5  # the interpreter's descriptors
# The orders that a sleeping standby reads. The first is followed by how many threads it may have lost.
TAKE_OVER, DETACH = b"t", b"d."


class StandbyMade(Message):
    pid: int  # 0 if the fork failed
    fragile: bool = False
    handles: Sequence[Handle] = ()  # from an interpreter that has just taken over
    is_stranded: bool = False  # likewise
    left_out: Sequence[str] = ()  # likewise


class MakeStandby(Message):
    """Has an interpreter that is new, or has just taken over, fork a standby. Answered by StandbyMade."""


class DetachStandby(Message):
    """The snippet waits for "any child", so the standby must leave its family."""


class StandbyMoved(Message):
    pid: int


class ForkStandby(Message):
    """To a mark, on its own line."""


class Forked(Message):
    """On a mark's line: the mark, then each standby that it forks. Also a template's new sandbox.

    And the fork that saves the variables, on its own line.
    """

    pid: int


class SaveAgain(Message):
    killed: Sequence[int]  # children that the supervisor has ended


class CloseFiles(Message):
    """The session is about to end. Answered by Finished."""
