"""Checkpoints and saved sessions."""

from collections.abc import Mapping, Sequence

from ..records import Record
from .base import Message
from .calls import CallRequest, TerminalState

MAX_MARKS = 32
BLOCK_SIZE = 4 << 20
LEAST_MAPPED = 1 << 20  # a smaller buffer is copied to each twin
SNAPSHOT_NAME = "sandcell-snapshot"
WANTS_SNAPSHOT = b"s"  # on the interpreter's socket for questions, where any other byte asks for a new socket
MALLOC_HEADER = 16  # how far into a page glibc starts a large allocation, and so a snapshot each buffer


class Region(Record):
    """Memory that a fork shares, where all the rest is copied."""

    address: int
    size: int
    writable: bool
    path: str  # of the file behind it, if that has a name
    inode: int
    offset: int


class MakeCheckpoint(CallRequest):
    """Makes a checkpoint. Answered by CheckpointMade, or by HelperEnded if the interpreter failed."""

    regions: Sequence[Region] = ()  # the supervisor adds them


class CheckpointMade(Message):
    number: int
    was_busy: bool = False  # something was running that no rewind brings back


class Rewind(Message):
    number: int


class ReleaseCheckpoint(Message):
    number: int


class SaveVariables(CallRequest):
    """Pickles the variables into PutBlocks. Its payload is cloudpickle's source. Answered by HelperEnded."""

    key: str = ""  # for fingerprints, in hexadecimal
    known: Sequence[
        str
    ] = ()  # the fingerprints of the blocks that need not be sent. They have the first numbers


class MappedStream(Record):
    """Where a stream lies in the snapshot, whose descriptor the host has sent ahead."""

    number: int
    offset: int
    size: int


class LoadVariables(CallRequest):
    """Loads the variables by GetBlocks. Its payload is cloudpickle's source. Answered by HelperEnded."""

    names: Sequence[str]
    streams: Sequence[Sequence[int]]  # each one's blocks
    missing: Mapping[str, str]
    path: Sequence[str]
    version: int  # of the saved format
    without_largest: int = 0  # how many pickles to leave out, after a load that did not fit
    with_trials: bool = False  # after one that crashed or hung: forks first find out at which objects
    mapped: Sequence[MappedStream] = ()  # these have no blocks
    reseeds: bool = False  # the generators that nobody seeded are seeded afresh


class SetTerminal(Message):
    state: TerminalState
