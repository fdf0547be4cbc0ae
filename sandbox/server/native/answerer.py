"""Answers a snippet's questions at a server: with the client's help, and with the server's own functions."""

import contextlib
import functools
import queue
import shlex
import threading
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from ...host.channel import TICK, ChannelClosed
from ...host.decision import Decision
from ...host.function_calls import Abandoned, FunctionCalls
from ...host.questions import Questions
from ...host.running import RunningCall
from ...wire import messages as wire
from ...wire.frames import MAX_FRAME, head_of
from .exchange import ClientExchange

_MAX_PAUSED = 600  # seconds for which a client may stop one call's clock, to ask a person
_MAX_OPEN = 512  # questions that the client has yet to answer
_MISFIT = "The client's answer does not fit the question."


def always_approve(approval: object) -> bool:
    """Says yes. The person who approves is at the client, which sends nothing that they declined."""
    return True


def judge_again(
    questions: Questions, question: wire.CheckCommand, answer: wire.Allowed
) -> wire.Allowed | wire.Refused:
    """Gives the server's policy the last word on a command that the client has allowed."""
    words = question.words
    if answer.script != (words if isinstance(words, str) else shlex.join(words)):  # a person's edit
        question = wire.CheckCommand(words=answer.script, expanded=question.expanded)
    return questions.check(question, always_approve)


class _Open(NamedTuple):
    size: int
    on_answer: Callable[[wire.AnswerBody], object]


class RemoteAnswerer:
    """Answers one call's questions, of which many may be open at once.

    A thread of its own passes on the client's answers, in order.
    """

    def __init__(self, call: RunningCall, exchange: ClientExchange, own_functions: Container[str]) -> None:
        self._call = call
        self._exchange = exchange
        self._own_functions = own_functions
        self._questions = Questions(call.rules)
        self._functions = FunctionCalls(call, self._decide_own_function)
        self._open: dict[int, _Open] = {}
        self._posing = threading.Lock()
        self._is_over = False
        self._failure: Exception | None = None
        self._listener = threading.Thread(target=self._listen, name="sandcell-answers", daemon=True)
        self._listener.start()

    def hear(self, question: wire.Question) -> None:
        match question.body:
            case wire.CallFunction(name=name) if name in self._own_functions:
                self._functions.hear(question)
            case wire.AboutCall(call=number) if self._functions.has(number):
                self._functions.hear(question)
            case body:
                self._pose(question, functools.partial(self._pass_on, question.ticket, body))

    def attend(self) -> None:
        self._functions.check()
        if self._failure:
            raise self._failure

    def finish(self, waits: bool) -> None:
        self._is_over = True
        self._exchange.wake()
        self._listener.join()  # it may have stopped the guest's clock, and must not do so in the next call
        self._functions.finish(waits)

    def _pose(self, question: wire.Question, on_answer: Callable[[wire.AnswerBody], object]) -> None:
        size = len(head_of(question)) + len(question.payload)
        with self._posing:
            sizes = [each.size for each in list(self._open.values())]
            if len(sizes) < _MAX_OPEN and sum(sizes) + size <= MAX_FRAME:
                self._open[question.ticket] = _Open(size, on_answer)
                return self._exchange.pose(question)
        on_answer(wire.Refused(reason="Too many questions are waiting for the client."))

    def _listen(self) -> None:
        pause_left: float = _MAX_PAUSED
        try:
            while message := self._exchange.next_message(lambda: not self._is_over):
                if isinstance(message, wire.PauseClock) and self._call.in_time():
                    began = time.monotonic()
                    with self._call.paused():
                        self._await_person(began + pause_left)
                    pause_left -= time.monotonic() - began
                elif isinstance(message, wire.HostAnswer):
                    self._take(message)
        except Exception as error:
            self._failure = None if isinstance(error, ChannelClosed) else error

    def _await_person(self, deadline: float) -> None:
        def goes_on() -> bool:
            is_wanted = bool(self._open) and not self._is_over and self._call.in_time()
            return is_wanted and time.monotonic() < deadline

        while isinstance(message := self._exchange.next_message(goes_on), wire.HostAnswer):
            self._take(message)

    def _take(self, answer: wire.HostAnswer) -> None:
        if (question := self._open.pop(answer.ticket, None)) and self._call.in_time():
            answer.body.payload = answer.payload
            question.on_answer(answer.body)

    def _pass_on(self, ticket: int, question: wire.QuestionBody, answer: wire.AnswerBody) -> None:
        if isinstance(question, wire.CheckCommand) and isinstance(answer, wire.Allowed):
            answer = judge_again(self._questions, question, answer)
        elif not isinstance(answer, wire.Refused) and (
            isinstance(answer, wire.Allowed) or not isinstance(question, wire.FunctionQuestion)
        ):
            answer = wire.Refused(reason=_MISFIT)
        self._call.reply(ticket, answer)

    def _decide_own_function(self, ticket: int, tool: str, text: str) -> Decision:
        """Lets the client's policy and person decide first, as they do on a command."""
        answers: queue.SimpleQueue[wire.AnswerBody] = queue.SimpleQueue()
        body = wire.CheckFunction(name=tool.removesuffix("()"), arguments=text)
        self._pose(wire.Question(ticket=ticket, body=body), answers.put)
        while not self._is_over:
            with contextlib.suppress(queue.Empty):
                if isinstance(answer := answers.get(timeout=TICK), wire.Allowed):
                    return self._questions.decide_function(tool, answer.script, always_approve)
                reason = answer.reason if isinstance(answer, wire.Refused) else _MISFIT
                self._questions.log_refusal(tool, decision := Decision("declined", text, refusal=reason))
                return decision
        raise Abandoned
