"""Finds out, a request at a time, what a provider will not take of a conversation."""

from collections.abc import Sequence

from langchain_core.messages import AnyMessage

from ..models.errors import is_refusal, refuses_pictures, refuses_reasoning
from ..prompting import omissions
from ..prompting.messages import Omissions


class Recovery:
    """For one step. What it leaves out is only kept if the step then gets a reply."""

    def __init__(self, messages: Sequence[AnyMessage]) -> None:
        self.omissions = Omissions()
        self.messages = messages  # with those left out
        self._whole = messages
        self._named = Omissions()  # what the server's words pointed to, unlike what is only being tried
        self._after_failure = omissions.after_failure(messages)

    def adapts_to(self, error: Exception) -> bool:
        """Leaves out more, and tells whether there was more that may be the error's cause."""
        named = [Omissions(reasoning=True)] if refuses_reasoning(error) else []
        named += [Omissions(pictures=True)] if refuses_pictures(error) else []
        for candidate in named:
            if not candidate.keys() <= self.omissions.keys() and self._tries(self.omissions | candidate):
                self._named |= candidate
                return True
        return is_refusal(error) and self.adapts_to_refusal()

    def adapts_to_refusal(self) -> bool:
        """The same, for a refusal that does not say what it is about."""
        return any(self._tries(self._named | candidate) for candidate in self._after_failure)

    def _tries(self, candidate: Omissions) -> bool:
        """Takes it, unless that would change nothing that is sent."""
        messages = omissions.applied(self._whole, candidate)
        if _as_sent(messages) in (_as_sent(self.messages), _as_sent(self._whole)):
            return False
        self.omissions, self.messages = candidate, messages
        return True


def _as_sent(messages: Sequence[AnyMessage]) -> list[object]:
    """What tells two requests apart. An empty field, such as every reply's `refusal`, does not."""
    return [
        (m.content, getattr(m, "tool_calls", None), {k for k, value in m.additional_kwargs.items() if value})
        for m in messages
    ]
