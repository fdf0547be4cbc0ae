"""The supervisor's end of the channel: requests in, the running call's clock, and its snippet's questions."""

import errno
import os
import sys
import time
from collections import deque
from collections.abc import Callable

from ...wire.frames import FrameError
from ...wire.messages import (
    PIECES_AHEAD,
    CallFunction,
    CallRequest,
    CheckCommand,
    EndCall,
    Failed,
    GetBlock,
    GetPiece,
    HostAnswer,
    Interrupt,
    JobRequest,
    ListFiles,
    ListLibraries,
    LoadVariables,
    MeasureUsage,
    Message,
    OutputChunk,
    PauseClock,
    PutBlock,
    PutPiece,
    Question,
    QuestionBody,
    ReadFile,
    Refused,
    ResumeClock,
    RunPython,
    SaveVariables,
    Stream,
    StreamMessage,
    WriteFiles,
)
from .loop import Link, Loop
from .snapshots import Snapshots

_QUESTIONS: dict[type, tuple[type, ...]] = {
    RunPython: (CheckCommand, CallFunction, PutPiece, GetPiece, EndCall),
    SaveVariables: (PutBlock,),
    LoadVariables: (GetBlock,),
}


class HostChannel:
    """Queues the host's requests, keeps the running call's deadline, and passes on its questions.

    `answer_now` gets the requests that need not wait for a running call.
    """

    def __init__(self, loop: Loop, answer_now: Callable[[Message], None]) -> None:
        self.snapshots = Snapshots(incoming := os.dup(0))
        self._link = Link(loop, incoming, os.dup(1), self._hear, sys.exit, self.snapshots.read)
        self._answer_now = answer_now
        self.requests: deque[Message] = deque()
        self.deadline = self._time_left = 0.0
        self._call: CallRequest | None = None
        self._interrupted = 0  # the last call that the host gave up on
        self._callers: dict[int, Callable[[Message], None]] = {}
        self._tickets = 0

    @property
    def gave_up(self) -> bool:
        return self._call is not None and self._interrupted == self._call.id

    def send(self, message: Message) -> None:
        try:
            self._link.send(message)
        except FrameError as error:
            self._link.send(Failed(id=message.id, errno=errno.E2BIG, reason=str(error)))

    def send_behind(self, message: Message) -> None:
        """Sends a stream's message, which every reply may overtake."""
        self._link.send_behind(message)

    def begin(self, call: CallRequest) -> None:
        self._call = call
        self.deadline = time.monotonic() + call.timeout

    def end(self) -> None:
        if isinstance(self._call, LoadVariables):
            self.snapshots.close()
        self._call = None
        for caller in self._callers.values():
            caller(Refused(reason="The call has ended."))
        self._callers.clear()

    def stream(self, name: Stream, text: str) -> bool:
        """Sends a piece of output, if the running call asked for that. Returns whether it did."""
        if not (self._call and self._call.stream):
            return False
        self._link.send(OutputChunk(id=self._call.id, text=text, stream=name))
        return True

    def ask(self, caller: Link, question: Message) -> None:
        """Passes a question on to the host, if the running kind of call may ask it.

        A helper may ask nothing, even if a snippet has got its own code to run there.
        """
        max_open = PIECES_AHEAD if isinstance(question, GetPiece) else 1
        if (
            type(question) not in _QUESTIONS.get(type(self._call), ())
            or list(self._callers.values()).count(caller.send) >= max_open
        ):
            return caller.send(Refused(reason="This only works while a snippet is running."))
        assert isinstance(question, QuestionBody)
        self.forward(question, caller.send)

    def forward(self, question: QuestionBody, on_answer: Callable[[Message], None]) -> None:
        """Sends a question to the host, and later gives its answer to `on_answer`."""
        if not self._call:
            return on_answer(Refused(reason="The call has ended."))
        self._tickets += 1
        self._callers[self._tickets] = on_answer
        payload = vars(question).pop("payload", b"")
        self._link.send(Question(id=self._call.id, ticket=self._tickets, body=question, payload=payload))

    def _hear(self, message: Message) -> None:
        match message:
            case CallRequest():
                self.requests.append(message)
            case Interrupt():
                self._interrupted = message.id
            case PauseClock():
                self._time_left = self.deadline - time.monotonic()
                self.deadline = float("inf")
            case ResumeClock():
                self.deadline = time.monotonic() + self._time_left
            case HostAnswer():
                if caller := self._callers.pop(message.ticket, None):
                    message.body.payload = message.payload
                    caller(message.body)
            case ReadFile() | ListFiles() | ListLibraries() | WriteFiles(at_once=True) | StreamMessage():
                self._answer_now(message)
            case JobRequest() | MeasureUsage():
                self._answer_now(message)
            case _:
                self.requests.append(message)
