"""Finds the replies whose calls must not run, and tells the model why."""

import difflib
import uuid
from collections.abc import Collection
from typing import Any, Literal

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import AIMessage, ToolCall

from ..models.streams import is_blocked
from ..prompting.messages import noted, notes_of, result_for, rewritten, with_metadata
from .replies import BAD_JSON, CUT_OFF

CutOffReason = Literal["length", "error"]
BROKE_OFF = "The server ended your reply early, so nothing ran. Send it again."
_ENDING_KEYS = ("finish_reason", "normalized_finish_reason", "stop_reason", "done_reason", "status")
_AT_LENGTH = {
    "length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded",
    "incomplete",
}  # fmt: skip
FILTERED = {
    "content_filter", "safety", "image_safety", "recitation", "prohibited_content", "blocklist", "spii",
    "sensitive", "refusal",
}  # fmt: skip
_IN_ERROR = FILTERED | {
    "error", "failed", "abort", "aborted", "cancelled", "insufficient_system_resource", "network_error",
}  # fmt: skip
MALFORMED = {"malformed_function_call", "unexpected_tool_call"}  # Gemini holds such a call back


def new_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral's servers take nine letters and digits, and nothing else


def endings(reply: AIMessage) -> set[str]:
    facts = reply.response_metadata
    found = {str(ending).lower() for key in _ENDING_KEYS if (ending := facts.get(key))}
    return found | {"content_filter"} if is_blocked(facts) else found


def cut_off_reason(reply: AIMessage) -> CutOffReason | None:
    """Returns the reason why the model did not get to finish the reply, or None."""
    return "error" if endings(reply) & _IN_ERROR else "length" if endings(reply) & _AT_LENGTH else None


def why_cut_off(reason: CutOffReason) -> str:
    return CUT_OFF if reason == "length" else BROKE_OFF


def refused(reply: AIMessage, calls: list[ToolCall], problem: str) -> ModelResponse[Any]:
    """Returns the reply with its calls already answered, which sends the graph straight back to the model."""
    reply = noted(rewritten(reply, calls), vetted=True)
    return ModelResponse([reply, *(result_for(call, problem) for call in calls)])


def unread(reply: AIMessage, problem: str) -> ModelResponse[Any]:
    """Corrects a reply that has no call. Only a call keeps the graph going, so it is given an empty one."""
    call = ToolCall(name="python", args={}, id=new_id(), type="tool_call")
    return refused(noted(reply, unread=True), [call], problem)


def vetted(response: ModelResponse[Any]) -> ModelResponse[Any]:
    """Refuses calls that are cut off or malformed. LangChain would run the first and stop at the second."""
    reply = response.result[0] if response.result else None
    if not isinstance(reply, AIMessage) or notes_of(reply).get("vetted"):
        return response
    reason = cut_off_reason(reply)
    if not (reply.tool_calls or reply.invalid_tool_calls):
        return ModelResponse([with_metadata(reply, incomplete=reason)]) if reason else response
    malformed = [
        ToolCall(name=call["name"] or "python", args={}, id=call["id"]) for call in reply.invalid_tool_calls
    ]
    calls: list[ToolCall] = []
    for call in (*reply.tool_calls, *malformed):  # some servers give no ids, or one for all
        is_own = call["id"] and all(call["id"] != other["id"] for other in calls)
        calls.append(call if is_own else {**call, "id": new_id()})
    # None of the calls runs, since a later one may rest on an earlier one.
    if reason or malformed or reply.response_metadata.get("broken_call"):
        return refused(reply, calls, why_cut_off(reason) if reason else BAD_JSON)
    if calls != reply.tool_calls:
        response.result[0] = rewritten(reply, calls)
    return response


def no_such_tool(name: str, tools: Collection[str]) -> str:
    guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.lower(), tools, 1))
    return f"There is no tool named {name!r}, so nothing ran.{guess} The tools are: {', '.join(tools)}."
