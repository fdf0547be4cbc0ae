"""The tries at one question: when another starts, and which one goes on."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from langchain_core.messages import AnyMessage, ToolMessage

from sandbox import SandboxError

from ..prompting.history import question_text, turn_start
from ..sessions import marks
from ..sessions.session import AgentSession, Bookmark
from .answers import Value, value_of
from .branches import Branches, CannotGoBack
from .progress import Stop
from .votes import groups_of, is_hopeless, is_settled

_log = logging.getLogger("sandcell")


@dataclass
class EndedTry:
    number: int
    messages: list[AnyMessage]  # the whole conversation, up to its answer
    structured_response: object
    value: Value | None  # None if it has no answer
    end: Bookmark | None = None


class Contest:
    """One run's tries. They share one sandbox, which is rewound between them."""

    def __init__(self, session: AgentSession, most: int, opening: Sequence[AnyMessage]) -> None:
        self.number = 1  # of the try that the sandbox is in
        self.stopped: Stop | None = None  # why no other try may start
        self.branches = Branches(session)
        self._session = session
        self._most = most
        self._question = question_text(opening[turn_start(opening)]) if opening else ""
        self._earlier_states = marks.states_in(opening)
        self._ended: list[EndedTry] = []
        self._start: Bookmark | None = None
        self._shown = list(opening)  # the graph's messages
        self._shown_end: Bookmark | None = None  # their state, while the sandbox is in another
        self._lock = threading.Lock()  # a cancelled run may have left a thread in here

    def begin(self) -> None:
        """Marks the state that every try starts from."""
        with self._lock:
            try:
                self._start = self.branches.mark()
            except CannotGoBack as refusal:
                self.stopped = refusal.reason

    def may_lose(self) -> bool:
        """Says whether another try can still take the place of this one."""
        self.stopped = self.stopped or self.branches.obstacle()
        return not self.stopped

    def show(self, messages: Sequence[AnyMessage]) -> None:
        """Notes the messages that the graph now has, which are those of the sandbox's present state."""
        self._shown = list(messages)
        self._shown_end = None

    def end_try(self, messages: list[AnyMessage], structured_response: object) -> EndedTry | None:
        """Takes a try's answer. Returns the try that goes on, or None if the next one has started."""
        with self._lock:
            value = self._value(messages, structured_response)
            _log.debug("Try %d answered %r: %s", self.number, messages[-1].text, value)
            self._ended.append(last := EndedTry(self.number, messages, structured_response, value))
            if not self.may_lose():
                return last
            if self.number == self._most:
                self.stopped = "limit"
            elif is_settled(self._groups(), self.number, self._most):
                self.stopped = "settled"
            elif is_hopeless(self._groups(), self.number):
                self.stopped = "unanswered"
            else:
                try:
                    self._start_next(last)
                    return None
                except CannotGoBack as refusal:
                    self.stopped = refusal.reason
            return self._go_to_winner() or last

    def give_up_try(self) -> EndedTry | None:
        """Ends the tries after a model's error. Returns an earlier try with an answer, if one can go on."""
        with self._lock:
            if not (self._groups() and self.may_lose()):
                return None
            self.stopped = "model_error"
            self._ended.append(EndedTry(self.number, self._shown, None, None))
            return self._go_to_winner()

    def agreeing_with(self, chosen: EndedTry) -> int:
        return next((len(group) for group in self._groups() if chosen.number - 1 in group), 0)

    def return_to_shown(self) -> None:
        """Brings the sandbox back to the graph's messages, when the run fails between two tries."""
        with self._lock, contextlib.suppress(CannotGoBack, SandboxError):  # the next run finds that out
            if self._shown_end:
                self.branches.go_to(self._shown_end)

    def close(self) -> None:
        """Frees the bookmarks, and removes the states of the tries that do not go on from the store."""
        with self._lock:
            self.branches.keep_only()
            if start := self._start:
                self._start = None
                left = {state for each in self._ended for state in marks.states_in(each.messages)}
                kept = {start.state, *self._earlier_states, *marks.states_in(self._shown)}
                self._session.forget(left - kept)

    def _start_next(self, last: EndedTry) -> None:
        assert self._start
        last.end = self.branches.mark()
        self._shown_end = self._shown_end or last.end
        # Of tries that agree, only the earliest can go on. With no answer at all, the first does.
        candidates = [self._ended[group[0]].end for group in self._groups() or [[0]]]
        self.branches.keep_only(self._start, self._shown_end, last.end, *candidates)
        self.branches.go_to(self._start)
        self.number += 1

    def _go_to_winner(self) -> EndedTry | None:
        groups = self._groups()
        winner = self._ended[groups[0][0] if groups else 0]
        if winner.number != self.number:
            assert winner.end
            try:
                self.branches.go_to(winner.end)
            except CannotGoBack as refusal:
                self.stopped = refusal.reason
                return None
        return winner

    def _groups(self) -> list[list[int]]:
        return groups_of([each.value for each in self._ended])

    def _value(self, messages: Sequence[AnyMessage], structured_response: object) -> Value | None:
        if not is_an_answer(messages[-1]):
            return None
        if structured_response is not None:
            return Value(data=structured_response)
        results = [m.artifact for m in messages[turn_start(messages) :] if isinstance(m, ToolMessage)]
        last = results[-1] if results and isinstance(results[-1], dict) else {}
        printed = f"{last['stdout']}\n{last['value'] or ''}" if {"stdout", "value"} <= last.keys() else ""
        return value_of(messages[-1].text, self._question, printed)


def is_an_answer(last: AnyMessage) -> bool:
    return bool(last.text.strip()) and not last.response_metadata.get("incomplete")
