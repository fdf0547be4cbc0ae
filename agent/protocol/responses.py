"""Turns a model's reply into what the graph acts on: calls, a correction or the answer."""

from collections.abc import Sequence
from typing import Any, cast

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

from ..prompting.history import as_written
from ..prompting.messages import noted, notes_of, rewritten, with_metadata
from ..prompting.sizes import shortened
from .corrections import (
    MALFORMED,
    cut_off_reason,
    endings,
    new_id,
    no_such_tool,
    refused,
    unread,
    vetted,
    why_cut_off,
)
from .dialects import Tools, tool_named
from .replies import BAD_JSON, read_reply

Response = ModelResponse[Any]
_UNFINISHED = {
    "length": "[The reply was cut off at the model's length limit.]",
    "error": "[The reply was cut off: the model's server ended it early.]",
}


def reply_of(response: Response) -> AIMessage:
    return cast(AIMessage, response.result[0])


def has_calls(reply: AIMessage) -> bool:
    return bool(reply.tool_calls or reply.invalid_tool_calls)


def is_only_a_call(reply: AIMessage, tools: Tools) -> bool:
    """Says whether the text is a call with no word before or after it, which leaves nothing to illustrate."""
    reading = read_reply(reply.text, tools)
    return bool(reading.tool) and not reading.text and reply.text.rstrip().endswith(("```", "~~~"))


def interpreted(reply: AIMessage, tools: Tools, in_text: bool, earlier: Sequence[AnyMessage]) -> Response:
    """Turns the reply to some messages into calls, a correction or the answer.

    `in_text` says that the model was asked to write its calls as text, where a bare code block is one.
    """
    if has_calls(reply):
        response = vetted(ModelResponse([reply]))
        return response if response.result[1:] else _named(reply_of(response), tools)
    if endings(reply) & MALFORMED:
        return unread(reply, BAD_JSON)
    reason = cut_off_reason(reply)
    quotable = [] if in_text else [(call["name"], call["args"]) for call in _quotable_calls(earlier)]
    reading = read_reply(reply.text, tools, cut_off=bool(reason), fences=in_text, quotable=quotable)
    if reason == "error" and (reading.problem or reading.tool):
        return unread(reply, why_cut_off(reason))
    if reading.problem:
        return unread(rewritten(reply, [], reading.text), reading.problem)
    if reading.tool:  # the call is whole, even if what followed it was cut off
        call = ToolCall(name=reading.tool, args=reading.arguments, id=new_id(), type="tool_call")
        return _named(noted(rewritten(reply, [call], reading.text), from_text=True), tools)
    if reason:
        return incomplete(reply, f"{reading.text}\n\n{_UNFINISHED[reason]}", reason)
    return ModelResponse([rewritten(reply, [], reading.text)])


def incomplete(reply: AIMessage, text: str, why: str) -> Response:
    return ModelResponse([noted(with_metadata(rewritten(reply, [], text), incomplete=why), vetted=True)])


def at_step_limit(reply: AIMessage, turn: Sequence[AnyMessage], max_steps: int) -> Response:
    results = [message for message in turn if isinstance(message, ToolMessage)]
    worked = [result for result in results if result.status == "success"]
    found = dict.fromkeys(shortened(result.text, 500) for result in [*worked[-3:], *results[-1:]])
    text = f"Stopped at the step limit ({max_steps}) with no final answer. The latest results:"
    return incomplete(reply, "\n\n".join([text, *found]), "step_limit")


def _quotable_calls(messages: Sequence[AnyMessage]) -> list[ToolCall]:
    """Lists the native calls that succeeded. A model that makes those would make one to run it again."""
    results = [message for message in messages if isinstance(message, ToolMessage)]
    succeeded = {result.tool_call_id for result in results if result.status == "success"}
    return [
        call
        for message in as_written(messages)
        if isinstance(message, AIMessage) and not notes_of(message).get("from_text")
        for call in message.tool_calls
        if call["id"] in succeeded
    ]


def _named(reply: AIMessage, tools: Tools) -> Response:
    """Puts decorated names right, and corrects a reply that calls a tool which does not exist."""
    calls: list[ToolCall] = [{**call, "name": tool_named(call["name"], tools)} for call in reply.tool_calls]
    if unknown := [call["name"] for call in calls if call["name"] not in tools]:
        return refused(reply, calls, no_such_tool(unknown[0], tools))
    return ModelResponse([noted(reply.model_copy(update={"tool_calls": calls}), vetted=True)])
