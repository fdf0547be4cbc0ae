"""Leaves out of a conversation what its provider will not take. The stored messages stay whole."""

import itertools
from collections.abc import Iterator, Sequence

from langchain_core.messages import AIMessage, AnyMessage, SystemMessage

from .history import ASIDE, is_question, told_in
from .messages import Omissions, noted, notes_of, prefixed
from .portable import PortableMessages

_ATTACHMENTS = ("image", "image_url", "input_image", "media", "file", "document", "audio", "video")
_NO_PICTURE = {"type": "text", "text": "[sandcell] Not shown, as the model's server refused it."}
_TURNS_LEFT_OUT = (
    "[sandcell] Some earlier messages are left out, as the model's server refused them. "
    "What their steps did in the sandbox still holds."
)


def applied(messages: Sequence[AnyMessage], omissions: Omissions) -> list[AnyMessage]:
    shown = _without_turns(messages, omissions)
    if omissions.get("reasoning"):
        shown = list(map(PortableMessages().of, shown))
    if omissions.get("pictures"):
        asked = _run_start(shown)  # an answer that had not seen the question's own picture would be a guess
        shown = [
            message if index >= asked and is_question(message) else _without_pictures(message)
            for index, message in enumerate(shown)
        ]
    return shown


def after_failure(messages: Sequence[AnyMessage]) -> Iterator[Omissions]:
    """Yields ever larger omissions to try, if the turn before failed and this one has had no reply.

    Two failures in a row suggest that the cause lies in the messages, whatever the server says of it.
    """
    start = _run_start(messages)
    if any(isinstance(message, AIMessage) for message in messages[start:]):
        return
    starts = [index for index in range(start) if is_question(messages[index])]
    turns = [messages[begin:end] for begin, end in itertools.pairwise([*starts, start])]
    if not (failed := len(list(itertools.takewhile(_has_failed, reversed(turns))))):
        return
    yield Omissions(reasoning=True)
    yield Omissions(reasoning=True, pictures=True)
    ids = [str(turn[0].id) for turn in turns]
    told = told_in([turn[0] for turn in turns[-failed:]])
    briefing = "\n".join(filter(None, [told.get("date"), told.get("files")]))
    yield Omissions(turns=ids[-failed:], briefing=briefing)
    for count in failed, failed + 1, failed + 4, len(turns):  # a file's first lines may be the cause too
        yield Omissions(turns=ids[-count:], briefing="")


def _run_start(messages: Sequence[AnyMessage]) -> int:
    """Returns the index of the question that the graph was run with.

    Middleware may have added others since.
    """
    questions = [index for index, message in enumerate(messages) if is_question(message)]
    briefed = [index for index in questions if "opens_run" in notes_of(messages[index])]
    return max(briefed or questions, default=0)


def _has_failed(turn: Sequence[AnyMessage]) -> bool:
    replies = [message for message in turn if isinstance(message, AIMessage) and message.id != ASIDE]
    if not replies:  # unless it was put to the model by itself, it is a part of the next question
        return "opens_run" in notes_of(turn[0])
    is_calling = bool(replies[-1].tool_calls)
    return is_calling or replies[-1].response_metadata.get("incomplete") == "error"


def _without_turns(messages: Sequence[AnyMessage], omissions: Omissions) -> list[AnyMessage]:
    ids = set(omissions.get("turns", ()))
    is_left_out = False
    shown = []
    notice = "\n".join(filter(None, [_TURNS_LEFT_OUT, omissions.get("briefing")]))
    for message in messages:
        if is_question(message):
            follows_a_gap = is_left_out
            is_left_out = message.id in ids
            if follows_a_gap:
                message = prefixed(message, notice)
        if not is_left_out or isinstance(message, SystemMessage):
            shown.append(message)
    return shown


def _without_pictures(message: AnyMessage) -> AnyMessage:
    if notes_of(message).get("figures"):
        message = noted(message, figures=[])  # so that they count towards no limit
    if isinstance(message.content, str):
        return message
    blocks = [
        dict(_NO_PICTURE) if isinstance(block, dict) and block.get("type") in _ATTACHMENTS else block
        for block in message.content
    ]
    return message.model_copy(update={"content": blocks})
