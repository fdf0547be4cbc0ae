"""Finds out, a request at a time, what a provider will not take of a conversation."""

import logging
from collections.abc import Sequence

from langchain.agents.structured_output import StructuredOutputValidationError
from langchain_core.messages import AnyMessage

from ..models.errors import is_refusal, overflows_context, refuses_pictures, refuses_reasoning
from ..prompting import omissions
from ..prompting.messages import Omissions, noted, notes_of
from .corrections import FILTERED, endings
from .evidence import unstreamed
from .responses import Response, reply_of
from .steps import Request, Steps

_TURNS_LEFT_OUT = "The model's server refused the conversation, so it is no longer shown %d earlier turn(s)."
_PICTURES_LEFT_OUT = "The model's server refused the conversation, so it is no longer shown earlier pictures."
_log = logging.getLogger("sandcell")


class Recovery:
    """Leaves more and more out of one step's request. That is only kept if the step then gets a reply.

    Unless it `may_lose` pictures and turns, it leaves out only reasoning.
    """

    def __init__(self, messages: Sequence[AnyMessage], may_lose: bool = True) -> None:
        self.omissions = Omissions()
        self.messages = messages  # with those left out
        self._whole = messages
        self._may_lose = may_lose
        self._named = Omissions()  # what the server's words pointed to, unlike what is only being tried
        self._after_failure = omissions.after_failure(messages)
        self._refused: Request | None = None  # the last request before these omissions

    def adapts_to(self, error: Exception, sent: Request) -> bool:
        """Leaves out what the error names, and tells whether there was any such thing."""
        named = [Omissions(reasoning=True)] if refuses_reasoning(error) else []
        named += [Omissions(pictures=True)] if refuses_pictures(error) else []
        for candidate in named:
            is_new = not candidate.keys() <= self.omissions.keys()
            if is_new and self._tries(self.omissions | candidate, sent):
                self._named |= candidate
                return True
        return False

    def adapts_to_refusal(self, sent: Request) -> bool:
        """Leaves out more, for a refusal that does not say what it is about. False if there is no more."""
        return any(self._tries(self._named | candidate, sent) for candidate in self._after_failure)

    def was_needless(self, response: Response) -> Steps[bool]:
        """Says whether the server now takes what it refused, so that a fault had merely passed meanwhile.

        Raises the model's error if that request fails in a way that shows nothing.
        """
        if not self._refused or not _loses(self.omissions) or _is_filtered(response):
            return False
        try:
            return not _is_filtered((yield self._refused.override(model=unstreamed(self._refused.model))))
        except StructuredOutputValidationError:  # so there was a reply
            return True
        except Exception as error:
            if is_refusal(error) or refuses_pictures(error) or overflows_context(error):
                return False
            raise

    def keep(self, response: Response) -> bool:
        """Notes the omissions on the reply, and tells the user of any loss. False if they did not help."""
        if not self.omissions:
            return True
        if _is_filtered(response):
            return False
        response.result[0] = noted(response.result[0], omissions=self.omissions)
        if "pictures" in self.omissions:
            _log.warning(_PICTURES_LEFT_OUT)
        if "turns" in self.omissions:
            _log.warning(_TURNS_LEFT_OUT, len(self.omissions["turns"]))
        return True

    def _tries(self, candidate: Omissions, sent: Request) -> bool:
        """Adopts the omissions and returns True, unless they would change nothing that is sent."""
        if _loses(candidate) and not self._may_lose:
            return False
        messages = omissions.applied(self._whole, candidate)
        if _as_sent(messages) in (_as_sent(self.messages), _as_sent(self._whole)):
            return False
        self.omissions = candidate
        self.messages = messages
        self._refused = sent
        return True


def recovered(request: Request, may_lose: bool = True) -> Steps[Response]:
    """Makes a request for an agent with no `ProtocolMiddleware`, leaving out only what a refusal names."""
    shown: list[AnyMessage] = []
    for message in request.messages:
        if earlier := notes_of(message).get("omissions"):
            shown = omissions.applied(shown, earlier)
        shown.append(message)
    recovery = Recovery(shown, may_lose)
    while True:
        sent = request.override(messages=list(recovery.messages))
        try:
            response: Response = yield sent
            break
        except Exception as error:
            if not recovery.adapts_to(error, sent):
                raise
    if (yield from recovery.was_needless(response)):
        return (yield from recovered(request, may_lose=False))
    recovery.keep(response)
    return response


def _loses(candidate: Omissions) -> bool:
    return "pictures" in candidate or "turns" in candidate


def _is_filtered(response: Response) -> bool:
    return bool(endings(reply_of(response)) & FILTERED)


def _as_sent(messages: Sequence[AnyMessage]) -> list[object]:
    """Reduces messages to what tells two requests apart, which an empty field such as `refusal` does not."""
    return [
        (m.content, getattr(m, "tool_calls", None), {k for k, value in m.additional_kwargs.items() if value})
        for m in messages
    ]
