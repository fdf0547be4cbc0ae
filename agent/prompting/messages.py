"""Small changes to a message, and the notes that are kept on one.

What a model was told beside a message is stored with that message, where no provider sends it on. So any
process that has the messages can send the conversation again exactly as it was first sent.
"""

from typing import Any, TypedDict, TypeVar, Unpack, cast

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

MessageT = TypeVar("MessageT", bound=BaseMessage)
EMPTY_REPLY = "(My reply was empty.)"  # stands for one, as servers refuse a blank message
_KEY = "sandcell"
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "invalid_tool_call", "tool_call_chunk")


class Compaction(TypedDict):
    """The summary and the kept messages that replace all before a reply, from that reply on."""

    kept: list[str]  # the ids of the questions and replies that stay, each with what followed it
    summary: str  # of the turns that do not
    rough: bool  # the summary had to be cut, so the next turn makes it anew from the messages
    result_chars: int | None  # what the results that stay are shortened to
    inventory: str  # the sandbox's variables and files at the time


class Omissions(TypedDict, total=False):
    """The parts of earlier messages that are left out from a reply on, as the provider refused them."""

    reasoning: bool  # with signatures, and all else of a reply that is its provider's own
    pictures: bool
    turns: list[str]  # the ids of their questions
    briefing: str  # what those turns told of the date and the files


class StateMark(TypedDict):
    """The state that the sandbox was in."""

    state: str
    graph: str  # which agent's, if several share the messages


class MessageNotes(TypedDict, total=False):
    """The notes that Sandcell keeps in a message's metadata. The keys are a stored format."""

    # On a question:
    sandbox_id: str
    opens_run: bool  # it is what the graph was run with, and was not added on the way
    preface: str  # all that was put before it
    date: str  # the parts of the preface that are only told when they change
    files: str
    cells: str  # the part of the preface that a model with tool calling is not shown
    # On a reply:
    vetted: bool  # its calls have been checked
    unread: bool  # it was no call and no answer; its call only carries the correction
    from_text: bool  # its call was read from its text
    structured: bool  # its call is the structured answer
    commands: dict[str, str]  # by a call's id, the command for which Sandcell wrote that call's snippet
    sees_figures: bool
    in_text_with: str  # the model, if it was spoken to in the text protocol
    written_by: str  # the client and the family of the model
    compaction: Compaction
    omissions: Omissions
    # On a reply or a result:
    mark: StateMark
    # On a result:
    figures: list[str]  # PNG or JPEG files in base64


def notes_of(message: BaseMessage) -> MessageNotes:
    return cast(MessageNotes, message.response_metadata.get(_KEY, {}))


def noted(message: MessageT, **notes: Unpack[MessageNotes]) -> MessageT:
    return with_metadata(message, **{_KEY: {**notes_of(message), **notes}})


def without_notes(message: MessageT) -> MessageT:
    return with_metadata(message, **{_KEY: {}})


def with_metadata(message: MessageT, **metadata: object) -> MessageT:
    return message.model_copy(update={"response_metadata": {**message.response_metadata, **metadata}})


def joined(first: str | list[Any], second: str | list[Any], gap: str = "\n\n") -> str | list[Any]:
    """Joins the contents of two messages."""
    if isinstance(first, str) and isinstance(second, str):
        return gap.join(filter(None, [first, second]))
    parts = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in (first, second) if c)
    return [block for part in parts for block in part]


def prefixed(message: MessageT, text: str) -> MessageT:
    return message.model_copy(update={"content": joined(text, message.content)}) if text else message


def suffixed(message: MessageT, text: str, gap: str = "\n") -> MessageT:
    return message.model_copy(update={"content": joined(message.content, text, gap)}) if text else message


def rewritten(reply: AIMessage, calls: list[ToolCall], text: str | None = None) -> AIMessage:
    """Returns the reply with other calls, and perhaps other words.

    Reasoning and signatures stay as they were.
    """
    content = reply.content
    if isinstance(content, list):  # some providers keep each call in the content too
        ids = {call["id"] for call in calls}
        content = [b for b in content if _kind(b) not in _CALL_BLOCKS or _call_id(b) in ids]
    if text is not None and text != reply.text:
        content = text if isinstance(content, str) else _with_text(content, text)
    extras = {k: v for k, v in reply.additional_kwargs.items() if k not in ("tool_calls", "function_call")}
    return reply.model_copy(
        update={
            "content": content,
            "tool_calls": calls,
            "invalid_tool_calls": [],
            "additional_kwargs": extras,
        }
    )


def call_ids_in(reply: AIMessage) -> list[object]:
    """Returns the ids of the calls that the reply also has in its content."""
    blocks = [] if isinstance(reply.content, str) else reply.content
    return [_call_id(block) for block in blocks if _kind(block) in _CALL_BLOCKS]


def result_for(call: ToolCall, error: str) -> ToolMessage:
    return ToolMessage(error, tool_call_id=call["id"] or "", name=call["name"], status="error")


def _kind(block: str | dict[Any, Any]) -> object:
    return "text" if isinstance(block, str) else block.get("type")


def _call_id(block: Any) -> object:
    return block.get("call_id") or block.get("id")


def _with_text(blocks: list[Any], text: str) -> list[Any]:
    fields = {k: v for b in blocks if isinstance(b, dict) and _kind(b) == "text" for k, v in b.items()}
    words = [{**fields, "type": "text", "text": text}] if text else []  # providers refuse an empty block
    at = next((i for i, block in enumerate(blocks) if _kind(block) == "text"), len(blocks))
    return [*blocks[:at], *words, *(block for block in blocks[at:] if _kind(block) != "text")]
