"""Whoever waits for a call: it is shown the live output, and is asked the call's questions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..approval import Approver
from ..text import printable
from ..wire import messages as wire
from .decision import Rules
from .job_tracker import Checker
from .observation import LIVE_CUT
from .running import Answerer, RunningCall

OnOutput = Callable[[str], object]
OnStream = Callable[[wire.Stream, str], object]


class Caller(Protocol):
    """The code that made a call, in this process or at a server's client."""

    @property
    def approve(self) -> Approver | None: ...

    @property
    def wants_output(self) -> bool: ...

    def show(self, stream: wire.Stream, text: str) -> None:
        """Takes live output. No text means that the stream goes on unseen."""

    def answerer(self, call: RunningCall) -> Answerer:
        """Makes what answers the questions of that call's code."""

    def job_checker(self, rules: Rules, may_ask: bool) -> Checker:
        """Makes what decides on a job's programs after its call, with a person's help if it `may_ask`."""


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

    def answerer(self, call: RunningCall) -> Answerer:
        from .answerer import LocalAnswerer

        return LocalAnswerer(call, self.approve)

    def job_checker(self, rules: Rules, may_ask: bool) -> Checker:
        from .questions import Questions

        questions = Questions(rules)
        approve = self.approve if may_ask else None
        return lambda asked: questions.check(wire.CheckCommand(words=asked.words, expanded=True), approve)
