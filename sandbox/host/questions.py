"""Decides what a running snippet asks of the host: may this command run, and may this function be called."""

import itertools
import shlex

from ..approval import Approver
from ..wire.messages import Allowed, CheckCommand, CheckFunction, Refused
from .decision import Decision, Rules

# A loop asks for nothing, and the log is on the host's disk, so one snippet's share of it is bounded.
_MAX_REFUSALS_LOGGED = 100
_REFUSAL_CHARS = 1000
_MAX_COMMAND_CHARS = 4_000_000
_LINE_CHARS = 200


class Questions:
    """Answers the questions of one snippet, and counts them against its budgets."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._function_calls = itertools.count(1)
        self._refusals = itertools.count(1)
        self._command_chars = 0

    def check(self, question: CheckCommand | CheckFunction, approve: Approver | None) -> Allowed | Refused:
        """Decides on something that is run elsewhere, so that only the snippet sees how it ends."""
        if isinstance(question, CheckFunction):
            tool = f"{question.name[:100]}()"
            decision = self.decide_function(tool, question.arguments, approve)
        else:
            tool = "terminal"
            decision = self._decide_command(question, approve)
            if decision.refusal:
                self.log_refusal(tool, decision)
        if decision.refusal:
            return Refused(reason=decision.refusal)
        with self._rules.audit.record(self._rules.backend, tool, decision.text, decision.verdict) as log:
            log("delegated")
        return Allowed(script=decision.to_run, checks_later=decision.checks_later, trust=decision.trust)

    def _decide_command(self, question: CheckCommand, approve: Approver | None) -> Decision:
        words = question.words
        text, argv = (words, None) if isinstance(words, str) else (shlex.join(words), words)
        if self._rules.audit.path and self._command_chars > _MAX_COMMAND_CHARS:
            return Decision(
                "refused", text, refusal="This snippet's commands have filled its share of the log."
            )
        decision = self._rules.decide("terminal", text, approve, argv, question.expanded)
        self._command_chars += 0 if decision.refusal else len(decision.text) + _LINE_CHARS
        return decision

    def decide_function(self, tool: str, text: str, approve: Approver | None) -> Decision:
        """Counts the call, and logs a refusal."""
        if next(self._function_calls) > (budget := self._rules.limits.function_calls):
            decision = Decision("refused", text, refusal=f"A snippet may make {budget} host calls.")
        else:
            decision = self._rules.decide(tool, text, approve)
        if decision.refusal:
            self.log_refusal(tool, decision)
        return decision

    def log_refusal(self, tool: str, decision: Decision) -> None:
        if (refusals := next(self._refusals)) > _MAX_REFUSALS_LOGGED:
            return
        text = decision.text
        if len(text) > _REFUSAL_CHARS:
            text = f"{text[:_REFUSAL_CHARS]} [{len(text) - _REFUSAL_CHARS:,} more characters]"
        if refusals == _MAX_REFUSALS_LOGGED:
            text += " [this snippet's later refusals are not logged]"
        with self._rules.audit.record(self._rules.backend, tool, text, decision.verdict) as log:
            log("denied")
