"""What a client and a server say to each other, beyond the guest's wire.

They speak over a WebSocket at PATH. The client sends Open or Resume, and gets Opened, Resumed or Rejected.
Each message after those is an Outbox's: how many frames its sender has received, and then one frame or none.

The server takes no client's word for a verdict. The `script` of RunShell and of Allowed is the command as it
was written, and the server judges it again.
"""

import struct
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from ...packages.environments import Environment
from ...text import printable
from ...wire import messages as wire
from ...wire.frames import _LENGTHS, FrameError, FrameReader
from ...wire.records import Record

FOLDER = "/sandbox"
PATH = f"{FOLDER}/1.{wire.VERSION}"  # the first number is this protocol's own version
ENDED = 4000  # a WebSocket's closing code: the link is no more. The reason is how many frames it took
_COUNT = struct.Struct(">Q")
_OVERHEAD = 100  # bytes of memory that a frame costs beside its own


class PolicyFields(Record):
    allow: Sequence[str] | None
    also: Sequence[str]
    ask: Sequence[str]
    writes: bool


class Open(wire.Message):
    limits: Mapping[str, float]
    policy: PolicyFields
    functions: Mapping[str, str]
    packages: Sequence[str]
    imports: Sequence[str]
    time_zone: str | None = None
    hosts: Sequence[str] = ()  # those of the server's list that the client wants to reach
    python_environment: Environment | None = None  # a project's, or a build's
    session: str | None = None  # one whose link has ended; if the server has kept it, it is opened again
    name: str | None = None  # of a session that outlasts its clients. `session` is then a link to it
    create: bool = True  # whether to make the named session if there is none


class Noted(wire.Message):
    """Notes that come before a reply: what the server did first, or what the session has lost."""

    notes: Sequence[str]
    is_loss: bool = False  # changes that the client was told of are gone

    def printable_notes(self) -> list[str]:
        """Gives the notes bounded and safe to show, as a server's text is not trusted."""
        return [printable(note[:2000]) for note in self.notes[:12]]


class NeverRan(wire.Message):
    """Says that a call had not reached a guest that has died. It comes before the link ends."""


class Reopened(wire.Ready):
    """What the client's own channel is told in place of Ready, when the server had kept the session."""

    noted: Noted


class NamedFacts(Record):
    id: str
    is_new: bool
    shared: Mapping[str, str]  # a stamp for each file or folder that a client has shared


class Opened(wire.Message):
    session: str
    backend: str
    workspace: str
    limits: Mapping[str, float]  # what was asked for, within the server's
    max_seconds: float  # of one call
    max_bytes: int  # of one message
    policy: PolicyFields  # the server's
    withheld: Sequence[str]
    functions: Mapping[str, str]  # the server's own, each with its description
    network: str = ""  # what may be reached, in words for a model; empty if nothing may
    reopened: Noted | None = None  # for a session that the server had kept
    named: NamedFacts | None = None


class Resume(wire.Message):
    session: str
    received: int
    to_end: bool = False  # the client is closing, so a session whose link has ended is not to be kept


class Resumed(wire.Message):
    received: int


class Rejected(wire.Message):
    reason: str
    is_gone: bool = False  # there is no such session, or its link has ended


class End(wire.Message):
    """The server removes the session unless it has a name, and then closes with ENDED."""


class Delete(wire.Message):
    """Comes in place of Open, and removes a named session. Answered by Done or Rejected."""

    name: str


class KeepTurn(wire.Message):
    """Says whether a named session's turn stays with this client between its requests. It has no reply."""

    keeps: bool


class Began(wire.Message):
    """Says that a call has waited for other clients', so that its time starts only now."""


class Flush(wire.Message):
    """Has the server store a named session's changes. Answered by Done."""

    shared: Mapping[str, str]  # new stamps, as in NamedFacts
    is_closing: bool = False  # so it is not worth waiting for another client's call
    untold: Noted | None = None  # what the closing client has told nobody, for the next one


class Outbox:
    """One end's account of a session, with which a new connection goes on just where the last one broke."""

    def __init__(self, received: int = 0, confirmed: int = 0, frames: Iterable[bytes] = ()) -> None:
        self.received = received  # frames from the other end
        self.confirmed = self.sent = confirmed  # frames of ours that it is known to have
        self.frames = deque(frames)  # the rest
        self.size = sum(len(frame) + _OVERHEAD for frame in self.frames)

    def add(self, frame: bytes) -> None:
        self.frames.append(frame)
        self.size += len(frame) + _OVERHEAD

    def next_message(self) -> bytes | None:
        if (index := self.sent - self.confirmed) == len(self.frames):
            return None
        self.sent += 1
        return self.receipt() + self.frames[index]

    def receipt(self) -> bytes:
        return _COUNT.pack(self.received)

    def frame_in(self, message: bytes) -> bytes:
        """Returns the message's frame, or b"" for a receipt. The caller counts it. Raises FrameError."""
        if len(message) < _COUNT.size or (count := _COUNT.unpack_from(message)[0]) > self.sent:
            raise FrameError("a message does not begin with a possible count")
        self._confirm(count)
        return message[_COUNT.size :]

    def resume(self, theirs: int) -> None:
        """Goes back to the first frame that the other end lacks, given how many it has. Raises FrameError."""
        if not self.confirmed <= theirs <= self.confirmed + len(self.frames):
            raise FrameError("the two ends disagree on what was sent")
        self._confirm(theirs)
        self.sent = theirs

    def withdraw(self, count: int) -> None:
        """Drops the first frames, so that they are never sent. Call it straight after `resume`."""
        for _ in range(count):
            self.size -= len(self.frames.popleft()) + _OVERHEAD

    def _confirm(self, count: int) -> None:
        if count > self.confirmed:
            self.withdraw(count - self.confirmed)
            self.confirmed = count


def length_of(frame: bytes) -> int:
    """Returns a frame's whole length, given its first bytes."""
    return _LENGTHS.size + int(sum(_LENGTHS.unpack_from(frame)))


def decode(frame: bytes | str | None) -> wire.Message:
    """Returns the message in one whole frame. Raises FrameError."""
    reader = FrameReader()
    reader.feed(frame if isinstance(frame, bytes) else b"")
    if (message := reader.pop()) is None:
        raise FrameError("a message is not a whole frame")
    return message
