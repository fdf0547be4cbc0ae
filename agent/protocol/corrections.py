"""What a model is told when its call cannot run, or is getting it nowhere."""

import difflib
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import AIMessage, AnyMessage, ToolCall

from ..prompting.history import result_for, steps_of_turn
from .replies import BAD_JSON, CUT_OFF

_UNFINISHED = {"length", "max_tokens", "incomplete", "content_filter"}


def new_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral's servers take nine letters and digits, and nothing else


def was_cut_off(reply: AIMessage) -> bool:
    keys = ("finish_reason", "normalized_finish_reason", "stop_reason", "done_reason")
    return any(str(reply.response_metadata.get(key)).lower() in _UNFINISHED for key in keys)


def refused(reply: AIMessage, calls: list[ToolCall], problem: str) -> ModelResponse[Any]:
    """The reply with its calls already answered, which sends the graph straight back to the model."""
    reply = with_calls(reply, calls)
    return ModelResponse([reply, *(result_for(call, problem) for call in calls)])


def with_calls(reply: AIMessage, calls: list[ToolCall], **changes: Any) -> AIMessage:
    extras = {key: value for key, value in reply.additional_kwargs.items() if key != "tool_calls"}
    return reply.model_copy(
        update={"tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras, **changes}
    )


def vetted(response: ModelResponse[Any]) -> ModelResponse[Any]:
    """LangChain would complete a cut-off call and run it, and would end the run at a malformed one."""
    reply = response.result[-1] if response.result else None
    if not isinstance(reply, AIMessage) or not (reply.tool_calls or reply.invalid_tool_calls):
        return response
    malformed = [
        ToolCall(name=call["name"] or "python", args={}, id=call["id"]) for call in reply.invalid_tool_calls
    ]
    calls = [*reply.tool_calls, *malformed]
    # Some servers give no ids, or one for all.
    if len({call["id"] for call in calls if call["id"]}) < len(calls):
        calls = [ToolCall(name=call["name"], args=call["args"], id=new_id()) for call in calls]
    # None of the calls runs, since a later one may rest on an earlier one.
    if was_cut_off(reply) or malformed or reply.response_metadata.get("broken_call"):
        return refused(reply, calls, CUT_OFF if was_cut_off(reply) else BAD_JSON)
    if calls != reply.tool_calls:
        response.result[-1] = with_calls(reply, calls)
    return response


def no_such_tool(name: str, tools: Collection[str]) -> str:
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.lower(), tools, 1))
    return f"There is no tool named {name!r}, so nothing ran.{guess} The tools are: {', '.join(tools)}."


def repetition(messages: Sequence[AnyMessage]) -> str:
    """A note if the latest call has been made before in this turn, with the same result."""
    *earlier, (call, result) = steps_of_turn(messages)
    if not any(
        (c["name"], c["args"], r.status) == (call["name"], call["args"], result.status)
        and (r.status == "error" or r.text == result.text)
        for c, r in earlier
    ):
        return ""
    if result.status == "error":
        return "[sandcell] You repeated a call that already failed. Try a different way, or say why not."
    return "[sandcell] You repeated a call. If its result answers the question, give the final answer."
