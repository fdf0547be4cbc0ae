"""Keeps what was worked out for one request, so that the next costs only what it adds to the conversation."""

import copy
import operator
from collections.abc import Sequence

from langchain_core.messages import AIMessage, AnyMessage

from . import compaction, history, omissions
from .messages import Compaction, notes_of
from .portable import PortableMessages
from .sizes import Count, size_of


class _SeenMessages:
    """Messages as they were, to tell whether a later list only adds to them."""

    def __init__(self) -> None:
        self.messages: list[AnyMessage] = []
        self._watched: list[AnyMessage] = []
        self._contents: list[object] = []

    def add(self, messages: Sequence[AnyMessage], made: Sequence[AnyMessage] = ()) -> None:
        """Remembers messages, and in `made` the copies of them that other middleware gets to see."""
        watched = list({id(message): message for message in (*messages, *made)}.values())
        self.messages += messages
        self._watched += watched
        self._contents += copy.deepcopy(_contents(watched))

    def is_prefix_of(self, messages: Sequence[AnyMessage]) -> bool:
        are_same = len(messages) >= len(self.messages) and all(map(operator.is_, messages, self.messages))
        return are_same and _contents(self._watched) == self._contents


def _contents(messages: Sequence[AnyMessage]) -> list[object]:
    """Lists the parts of messages that middleware may change in place, to redact or to shorten them."""
    return [(fields["content"], fields.get("tool_calls")) for fields in map(vars, messages)]


class BriefedMessages:
    """A cache for `history.briefed`. No later message changes what stands before a reply."""

    def __init__(self) -> None:
        self._seen = _SeenMessages()
        self._shown = list[AnyMessage]()
        self._with_figures = False

    def of(self, messages: Sequence[AnyMessage], with_figures: bool) -> list[AnyMessage]:
        if with_figures != self._with_figures or not self._seen.is_prefix_of(messages):
            self._seen = _SeenMessages()
            self._shown = []
            self._with_figures = with_figures
        start = len(self._seen.messages)
        replies = (i for i in reversed(range(start, len(messages))) if isinstance(messages[i], AIMessage))
        end = next(replies, start)
        settled = history.briefed(messages[start:end], with_figures)
        self._seen.add(messages[start:end], settled)
        self._shown += settled
        return [*self._shown, *history.briefed(messages[end:], with_figures)]


class ShownMessages:
    """The messages that a compaction has left and those since, each measured and put in a form once."""

    def __init__(self, messages: Sequence[AnyMessage], count: Count) -> None:
        self._count = count
        self._size = 0
        self._messages: list[AnyMessage] = []
        self._figures: list[str] = []
        self._forms: dict[bool, tuple[history.NativeForm | history.TextForm, int]] = {}
        self.extend(messages)

    def extend(self, messages: Sequence[AnyMessage]) -> None:
        self._messages += messages
        self._size += size_of(messages, self._count)
        self._figures += compaction.figures_in(messages)

    def fits(self, budget: int) -> bool:
        return self._size <= budget and compaction.are_few(self._figures)

    def in_form(self, in_text: bool) -> list[AnyMessage]:
        form, done = self._forms.get(in_text) or (history.TextForm() if in_text else history.NativeForm(), 0)
        for message in self._messages[done:]:
            form.add(message)
        self._forms[in_text] = form, len(self._messages)
        return list(form.shown)


class ConversationView:
    """A conversation as one model can take it, with its steps' notes, and what the compaction shows of it."""

    def __init__(self, max_steps: int, count: Count, portable: PortableMessages) -> None:
        self._seen = _SeenMessages()
        self._notes = history.StepNotes(max_steps)
        self._count = count
        self._portable = portable
        self.messages: list[AnyMessage] = []
        self.compaction: Compaction | None = None
        self.end = 0  # of the messages that the compaction stands for
        self.shown = ShownMessages([], count)

    def can_take(self, messages: Sequence[AnyMessage]) -> bool:
        return self._seen.is_prefix_of(messages)

    def take(self, messages: Sequence[AnyMessage]) -> None:
        """Takes in the new messages. The list must begin with those that the view already has."""
        start = len(self._seen.messages)
        self._seen.add(messages[start:])
        for message in messages[start:]:
            self._notes.add(self._portable.of(message))
        only_adds = True
        for message in (news := self._notes.shown[start:]):
            notes = notes_of(message)
            if "omissions" in notes:
                self.messages = omissions.applied(self.messages, notes["omissions"])
            only_adds = only_adds and "omissions" not in notes and "compaction" not in notes
            self.messages.append(message)
        if only_adds:
            self.shown.extend(news)
        else:
            self.end, self.compaction = compaction.latest(self.messages)
            self.shown = ShownMessages(
                compaction.compacted(self.messages, self.end, self.compaction), self._count
            )
