"""Puts each message in a form that any provider takes, whoever wrote it and whatever it holds."""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

from .messages import EMPTY_REPLY, MessageT, call_ids_in, notes_of, rewritten

_UNSENDABLE = re.compile("[\0\ud800-\udfff]")  # UTF-8 has no lone surrogate, and some servers take no NUL
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_LONGEST_NAME = 64
_OUR_METADATA = ("sandcell", "incomplete")


def sendable(value: Any) -> Any:
    """Returns a JSON value, with an escape in place of each character that cannot be sent."""
    if isinstance(value, str):
        return _UNSENDABLE.sub(lambda match: ascii(match[0])[1:-1], value)
    if isinstance(value, list):
        return [sendable(each) for each in value]
    if isinstance(value, dict):
        return {sendable(key): sendable(each) for key, each in value.items()}
    return value


def with_sendable_text(message: MessageT) -> MessageT:
    names = ("content", "tool_calls", "invalid_tool_calls", "additional_kwargs")
    fields = {name: value for name in names if (value := getattr(message, name, None))}
    return message if (escaped := sendable(fields)) == fields else message.model_copy(update=escaped)


def _plain(reply: AIMessage) -> AIMessage:
    """Returns the reply's words and calls, without its provider's reasoning, signatures and ids."""
    text = reply.text if reply.text.strip() else "" if reply.tool_calls else EMPTY_REPLY
    metadata = {key: value for key, value in reply.response_metadata.items() if key in _OUR_METADATA}
    fields = {"content": str(text), "additional_kwargs": {}, "response_metadata": metadata}
    return reply.model_copy(update=fields)


class PortableMessages:
    """Converts a conversation's messages, given in order. Most come back as they are."""

    def __init__(self, reader: str | None = None, tools: Collection[str] = ()) -> None:
        """Prepares for `reader`, the model that will be sent them, named as in a reply's `written_by`.

        With none, every reply is taken for another provider's.
        """
        self._reader = reader
        self._tools = tools
        self._ids: set[str | None] = set()
        self._unanswered: list[tuple[str | None, ToolCall]] = []  # each after the id that it had

    def of(self, message: AnyMessage) -> AnyMessage:
        message = with_sendable_text(message)
        if isinstance(message, AIMessage):
            message = self._reply(message)
        elif isinstance(message, ToolMessage):
            message = self._result(message)
        if _is_blank(message):
            return message.model_copy(update={"content": EMPTY_REPLY if message.type == "ai" else "(empty)"})
        return message

    def _reply(self, reply: AIMessage) -> AIMessage:
        is_foreign = not self._reader or notes_of(reply).get("written_by", self._reader) != self._reader
        self._unanswered = [(call["id"], self._call(call, is_foreign)) for call in reply.tool_calls]
        calls = [call for _, call in self._unanswered]
        blocks_agree = call_ids_in(reply) in ([], [call["id"] for call in calls])
        if calls != reply.tool_calls or reply.invalid_tool_calls or not blocks_agree:
            reply = rewritten(reply, []).model_copy(update={"tool_calls": calls})
        return _plain(reply) if is_foreign else reply

    def _call(self, call: ToolCall, is_foreign: bool) -> ToolCall:
        name = call["name"]
        call_id = call["id"]
        if name not in self._tools:
            name = _NOT_IN_A_NAME.sub("_", name)[:_LONGEST_NAME] or "unnamed"
        if is_foreign or not call_id or call_id in self._ids:
            # Nine letters and digits suit every server, and the same messages always give the same ones.
            call_id = hashlib.sha256(f"{len(self._ids)} {call_id}".encode()).hexdigest()[:9]
        self._ids.add(call_id)
        return {**call, "name": name, "id": call_id}

    def _result(self, result: ToolMessage) -> ToolMessage:
        for index, (former_id, call) in enumerate(self._unanswered):
            if former_id == result.tool_call_id or not former_id:
                del self._unanswered[index]
                if call["id"] == result.tool_call_id and result.name in (None, call["name"]):
                    return result
                return result.model_copy(update={"tool_call_id": call["id"], "name": call["name"]})
        return result


def _is_blank(message: AnyMessage) -> bool:
    if getattr(message, "tool_calls", None) or message.text.strip():
        return False
    blocks = [] if isinstance(message.content, str) else message.content
    return all(isinstance(block, str) or block.get("type") == "text" for block in blocks)
