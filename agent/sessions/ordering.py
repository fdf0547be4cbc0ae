"""Runs a reply's sandbox calls in the order written.

LangChain starts them all at once. Only the first runs; the others return nothing and are sent again from
`before_model`. Unlike waiting on a lock, this cannot hang on an approval.
"""

from collections.abc import Sequence

from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

TOOL_NAMES = ("python", "terminal")


def latest_step(messages: Sequence[AnyMessage]) -> tuple[list[ToolCall], list[ToolMessage]]:
    """Returns the calls of the latest reply, and the results that have come since."""
    results: list[ToolMessage] = []
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            return message.tool_calls, results
        if isinstance(message, ToolMessage):
            results.insert(0, message)
    return [], results


def calls_are_waiting(messages: Sequence[AnyMessage]) -> bool:
    return bool(messages and isinstance(messages[-1], ToolMessage) and _unanswered(messages))


def must_wait(call: ToolCall, messages: Sequence[AnyMessage]) -> bool:
    return call["id"] in _unanswered(messages)[1:]


def _unanswered(messages: Sequence[AnyMessage]) -> list[str | None]:
    calls, results = latest_step(messages)
    answered = {result.tool_call_id for result in results}
    return [call["id"] for call in calls if call["name"] in TOOL_NAMES and call["id"] not in answered]
