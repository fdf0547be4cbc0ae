"""Answers a snippet's questions for a caller in this process."""

import queue
import threading

from ..approval import Approval, Approver
from ..wire import messages as wire
from .channel import TICK
from .decision import Decision
from .function_calls import Abandoned, FunctionCalls
from .questions import Questions
from .running import RunningCall

_Answers = queue.SimpleQueue[bool | str]


class LocalAnswerer:
    """Answers one call's questions.

    Host functions run on threads of their own, but `approve` only on the call's, one at a time.
    """

    def __init__(self, call: RunningCall, approve: Approver | None) -> None:
        self._call = call
        self._approve = approve
        self._questions = Questions(call.rules)
        self._functions = FunctionCalls(call, self._decide_function)
        self._approvals: queue.SimpleQueue[tuple[Approval, _Answers]] = queue.SimpleQueue()
        self._is_over = threading.Event()

    def hear(self, question: wire.Question) -> None:
        if isinstance(question.body, wire.CheckCommand | wire.CheckFunction):
            answer = self._questions.check(question.body, self._ask if self._approve else None)
            self._call.reply(question.ticket, answer)
        else:
            self._functions.hear(question)

    def attend(self) -> None:
        self._functions.check()
        while not self._approvals.empty() and self._call.in_time():
            approval, answers = self._approvals.get()
            answers.put(self._ask(approval))

    def finish(self, waits: bool) -> None:
        self._is_over.set()
        self._functions.finish(waits)

    def _ask(self, approval: Approval) -> bool | str:
        with self._call.paused():
            return self._approve(approval) if self._approve else False

    def _decide_function(self, ticket: int, tool: str, text: str) -> Decision:
        return self._questions.decide_function(tool, text, self._have_asked if self._approve else None)

    def _have_asked(self, approval: Approval) -> bool | str:
        answers: _Answers = queue.SimpleQueue()
        self._approvals.put((approval, answers))
        while not self._is_over.is_set():
            try:
                return answers.get(timeout=TICK)
            except queue.Empty:
                continue
        raise Abandoned
