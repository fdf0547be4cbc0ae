"""What passes between a running call and whoever answers its code's questions."""

import contextlib
from typing import Protocol

from ..wire import messages as wire
from .connection import Connection
from .decision import Rules


class RunningCall(Protocol):
    """The call whose code asks. Any thread may use its methods."""

    connection: Connection
    rules: Rules

    def in_time(self) -> bool:
        """Returns False once the call is cancelled or past its deadline."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Stops the clock, here and in the guest, while a person is asked. One thread at a time."""

    def reply(self, ticket: int, answer: wire.AnswerBody) -> None:
        """Answers a question of the running code. Raises ChannelClosed."""


class Answerer(Protocol):
    """Answers one call's questions. The call's own thread uses it."""

    def hear(self, question: wire.Question) -> None:
        """Replies now, or later from another thread."""

    def attend(self) -> None:
        """Does what other threads have left to this one, and raises what they could not."""

    def finish(self, waits: bool) -> None:
        """Ends it. With `waits`, a host function that runs still gets the rest of the call's time."""
