"""Answers what a running snippet asks of the host: may this command run, and what does this function give."""

import contextvars
import json
import shlex
import threading
from collections.abc import Callable

from ..approval import Approver
from ..wire.messages import (
    Allowed,
    AnswerBody,
    CallFunction,
    CheckCommand,
    QuestionBody,
    Raised,
    Refused,
    Returned,
)
from .channel import TICK
from .decision import Decision, Rules
from .functions import HostFunction

# A loop asks for nothing, and the log is on the host's disk, so one snippet's share of it is bounded.
_MOST_REFUSALS_LOGGED, _REFUSAL_CHARS = 100, 1000
_MOST_COMMAND_CHARS, _LINE_CHARS = 4_000_000, 200


class Questions:
    """Those of one snippet."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._function_calls = self._refusals = self._command_chars = 0

    def answer(
        self, question: QuestionBody, approve: Approver | None, in_time: Callable[[], bool]
    ) -> AnswerBody | None:
        """None if the call's time ran out first."""
        function = None
        if isinstance(question, CheckCommand):
            tool, decision = "terminal", self._decide_command(question, approve)
        elif (
            isinstance(question, CallFunction)
            and (function := self._rules.functions.get(question.name))
            and (text := _plain(question.arguments))
        ):
            tool = f"{function.name}()"
            decision = self._decide_function(tool, text, approve)
        else:
            return Refused(reason="The host does not offer that.")
        if decision.refusal:
            self._log_refusal(tool, decision)
            return Refused(reason=decision.refusal)
        with self._rules.audit.record(self._rules.backend, tool, decision.text, decision.verdict) as log:
            if not function:
                log("delegated")  # the snippet runs it, and only the snippet sees how it ends
                return Allowed(
                    script=decision.to_run, checks_later=decision.checks_later, trust=decision.trust
                )
            answer = _call(function, decision.to_run, in_time)
            log("timeout" if answer is None else "ok" if isinstance(answer, Returned) else "error")
            return answer

    def _decide_command(self, question: CheckCommand, approve: Approver | None) -> Decision:
        words = question.words
        text, argv = (words, None) if isinstance(words, str) else (shlex.join(words), words)
        if self._rules.audit.path and self._command_chars > _MOST_COMMAND_CHARS:
            return Decision(
                "refused", text, refusal="This snippet's commands have filled its share of the log."
            )
        decision = self._rules.decide("terminal", text, approve, argv, question.expanded)
        self._command_chars += 0 if decision.refusal else len(decision.text) + _LINE_CHARS
        return decision

    def _decide_function(self, tool: str, text: str, approve: Approver | None) -> Decision:
        self._function_calls += 1
        if self._function_calls > (budget := self._rules.limits.function_calls):
            return Decision("refused", text, refusal=f"A snippet may make {budget} host calls.")
        return self._rules.decide(tool, text, approve)

    def _log_refusal(self, tool: str, decision: Decision) -> None:
        self._refusals += 1
        if self._refusals > _MOST_REFUSALS_LOGGED:
            return
        text = decision.text
        if len(text) > _REFUSAL_CHARS:
            text = f"{text[:_REFUSAL_CHARS]} [{len(text) - _REFUSAL_CHARS:,} more characters]"
        if self._refusals == _MOST_REFUSALS_LOGGED:
            text += " [this snippet's later refusals are not logged]"
        with self._rules.audit.record(self._rules.backend, tool, text, decision.verdict) as log:
            log("denied")


def _plain(arguments: str) -> str | None:
    """In our own spelling, so that a person approves exactly what the function gets."""
    try:
        match json.loads(arguments):
            case {"args": list(args), "kwargs": dict(kwargs)}:
                return json.dumps({"args": args, "kwargs": kwargs}, ensure_ascii=False)
    except (ValueError, RecursionError):
        pass
    return None


def _call(function: HostFunction, arguments: str, in_time: Callable[[], bool]) -> Returned | Raised | None:
    answers: list[Returned | Raised] = []

    def work() -> None:
        try:
            answers.append(Returned(value=function.call(**json.loads(arguments))))
        except BaseException as error:
            answers.append(Raised(error=f"{function.name}() failed: {type(error).__name__}: {error}"[:2000]))

    # On a thread of its own, so that a function that hangs cannot hold the call past its timeout.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    while thread.is_alive() and in_time():
        thread.join(TICK)
    return answers[0] if answers else None
