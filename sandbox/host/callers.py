"""Whoever waits for a call: it is shown the live output, and is asked the call's questions."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..approval import Approval, Approver
from ..text import printable
from ..wire import messages as wire
from .connection import Connection
from .observation import LIVE_CUT
from .questions import Questions

OnOutput = Callable[[str], object]
OnStream = Callable[[wire.Stream, str], object]


class RunningCall(Protocol):
    """What a caller needs of the call that asks it a question."""

    connection: Connection

    def in_time(self) -> bool:
        """Returns False once the call is cancelled or past its deadline."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Stops the clock, here and in the guest, while a person is asked."""


class Caller(Protocol):
    """The code that made a call, in this process or at a server's client."""

    @property
    def approve(self) -> Approver | None: ...

    @property
    def wants_output(self) -> bool: ...

    def show(self, stream: wire.Stream, text: str) -> None:
        """Takes live output. No text means that the stream goes on unseen."""

    def answer(
        self, question: wire.Question, questions: Questions, call: RunningCall
    ) -> wire.AnswerBody | None:
        """Answers a question of the running code. Returns None if the call's time ran out first."""


@dataclass
class LocalCaller:
    """A caller in this process, with the callbacks that it gave."""

    approve: Approver | None = None
    on_output: OnOutput | None = None
    on_stream: OnStream | None = None

    @property
    def wants_output(self) -> bool:
        return bool(self.on_output or self.on_stream)

    def show(self, stream: wire.Stream, text: str) -> None:
        if self.on_output:
            self.on_output(printable(text) or LIVE_CUT)
        if self.on_stream and text:
            self.on_stream(stream, text)

    def answer(
        self, question: wire.Question, questions: Questions, call: RunningCall
    ) -> wire.AnswerBody | None:
        approve = self.approve

        def ask(approval: Approval) -> bool | str:
            with call.paused():
                return approve(approval) if approve else False

        is_function = isinstance(question.body, wire.CallFunction)
        with call.connection.function_access.given() if is_function else contextlib.nullcontext():
            return questions.answer(question.body, ask if approve else None, call.in_time)
